import sys

import gymnasium
import host_envs
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Doors, refusal
from host_envs import HostDoors, NoisyDoors, doors

import beliefrl
from beliefrl.cli.main import main

HERE = {"run.workers": 0}


class Redrawn(HostDoors):
    def reset(self, **given):
        result = super().reset(**given)
        self.side = self.np_random.choice([-1, 1])
        return result


class RedrawnOld(host_envs.WithResetTask):
    def reset(self):
        self.reset_task(self.rng.uniform())
        return super().reset()


class Narrow(HostDoors):
    observation_space = spaces.Box(-1, 1, (1,))


class Reused(HostDoors):
    def step(self, action):
        array = self.place
        array[:], *rest = super().step(action)
        self.place = array
        return array, *rest


class NotFinite(HostDoors):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.inf if reward else 0.0, *rest


class Unseeded(HostDoors):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + np.random.default_rng().normal(), *rest


class Telling(HostDoors):
    def reset(self, **given):
        return super().reset(**given)[0] + self.side, {}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (doors(Redrawn), "redrawn on reset: side"),
        (RedrawnOld, "redrawn on reset: get_task()"),
        (doors(sample_task=lambda rng: {"side": 1}), "draws were all the same"),
        (doors(lambda task: HostDoors({"side": 1})), "side had no effect"),
        (doors(host_envs.GloballyNoisyDoors), "global random generator"),
        (
            doors(sample_task=lambda rng: {"side": np.random.choice([-1, 1])}),
            "sample_task draws from",
        ),
        (doors(Unseeded), "gave different results"),
        (doors(Narrow), "outside observation_space"),
        (doors(Reused), "array is reused"),
        (doors(NotFinite), "not finite"),
        (doors(max_episode_steps=None), "no time limit"),
        (doors(lambda task: 1 / 0), "ZeroDivisionError"),
    ],
)
def test_each_mistake_is_found_alone(family, expected):
    (mistake,) = beliefrl.check_env(family, config=HERE).mistakes
    assert expected in mistake


@pytest.mark.parametrize(
    "env", [doors(), doors(NoisyDoors), host_envs.WithSetTask, Doors(), "gridworld"]
)
def test_a_sound_family_has_no_findings(env):
    assert str(beliefrl.check_env(env, config=HERE)) == "No mistakes found."


def test_a_task_in_the_first_observation_is_only_a_warning():
    result = beliefrl.check_env(doors(Telling), config=HERE)
    assert not result.mistakes and "first observation" in result.warnings[0]


def test_training_makes_the_cheap_checks(tmp_path, capsys):
    with pytest.raises(beliefrl.UsageError, match="redrawn on reset"):
        beliefrl.train("rl2", doors(Redrawn), out=tmp_path / "run", config=HERE)
    assert not (tmp_path / "run").exists()
    beliefrl.train(
        "memoryless", doors(Narrow), out=tmp_path / "run", config=HERE, max_memory_gb=0.01
    )
    assert "Warning: An observation is outside" in capsys.readouterr().err


def test_a_varied_name_without_effect_is_reported(capsys):
    main(["check-env", "gym:Pendulum-v1", "--vary", "g=2..15", "--vary", "screen_dim=100..500"])
    assert "Warning: Changing screen_dim had no effect" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="1"):
        main(["check-env", "gym:Pendulum-v1", "--vary", "screen_dim=100..500"])
    assert "Mistake: The tasks do not differ in behaviour: screen_dim" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("gym:Pendulum-v1 --vary gravity=1..2", "Choose from: dt, g, isopen, l, m, max_speed"),
        ("gym:Pendulum-v1 --vary g=5..2", "A range is two numbers"),
        ("gym:Pendulum-v1 --vary g", "name=low..high"),
        ("gym:Pendulum-v1 --vary g=1..2 --vary-test m=1..2", "--vary must give it too"),
        ("gym:Pendulm-v1", "Did you mean: `Pendulum`"),
        ("Pendulum-v1", "gym:Pendulum-v1"),
        ("gridworld --vary size=3..5", "only with a gym:ID"),
        ("cheetah-vel", "pip install '.[mujoco]'"),
    ],
)
def test_wrong_families_are_refused(tmp_path, capsys, monkeypatch, arguments, expected):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    assert expected in refusal(
        capsys, "train", "rl2", *arguments.split(), "--out", tmp_path / "run"
    )


def test_a_time_limit_that_the_environment_overrules_is_reported():
    family = beliefrl.TaskFamily(
        lambda g: gymnasium.make("Pendulum-v1", g=g, max_episode_steps=5),
        lambda rng: rng.uniform(2, 9),
        max_episode_steps=9,
    )
    assert "ends episodes after 5" in str(beliefrl.check_env(family))


def test_an_environment_whose_copy_would_differ_is_refused():
    with pytest.raises(beliefrl.UsageError, match="Give a function that makes it"):
        beliefrl.check_env(gymnasium.make("HalfCheetah-v5"))
