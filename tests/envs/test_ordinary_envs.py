"""Ordinary environments and moments that must work, or be refused for their real cause."""

import json
import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same_run, flags
from host_envs import HostDoors, doors

import beliefrl
from beliefrl.deploy.agent import load_stepwise
from beliefrl.envs.host.derived import derived_from
from beliefrl.store import agents
from beliefrl.store.folder import Folder
from beliefrl.training import memory_limits as memory
from beliefrl.training.setup import plan

HERE = {"run.workers": 0}
SHORT = HERE | {"run.frames": 160, "run.trials_per_iteration": 8, "run.evaluations": 2}
SHORT |= {"run.evaluation_trials": 8}


class Plain(gym.Env):
    observation_space, action_space, ends_at = spaces.Box(-1, 1, (1,)), spaces.Discrete(2), 5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.seen(), {}

    def step(self, action):
        self.time += 1
        return self.seen(), self.reward(), *self.ends(), {}

    def seen(self):
        return np.zeros(self.observation_space.shape, self.observation_space.dtype)

    def reward(self):
        return 1.0

    def ends(self):
        return False, self.time >= self.ends_at


def variant(**attributes):
    return type("Variant", (Plain,), attributes)


def test_empty_parts_of_an_observation_are_trained_on_and_exported(tmp_path):
    parts = {
        "none": spaces.Box(0, 1, (0,)),
        "nothing": spaces.Dict({}),
        "x": spaces.Box(0, 1, (1,)),
    }
    seen = {"none": np.zeros(0, "f"), "nothing": {}, "x": np.ones(1, "f")}
    env = variant(observation_space=spaces.Dict(parts), seen=lambda self: seen.copy(), goal=None)
    assert not beliefrl.check_env(env, config=HERE).mistakes
    run = beliefrl.train("varibad", env, out=tmp_path / "run", config=SHORT, progress=False)
    assert beliefrl.evaluate(run).trial_return == 10 and beliefrl.report(run).is_file()
    beliefrl.export(run, out=tmp_path / "export")
    (agent := beliefrl.load(run)).new_task()
    assert agent.act(seen) in (0, 1)


def test_an_observation_with_no_numbers_serves_a_bandit(tmp_path):
    env = variant(observation_space=spaces.Box(0, 1, (0,)))
    run = beliefrl.train("varibad", env, out=tmp_path / "run", config=SHORT, progress=False)
    assert beliefrl.evaluate(run).trial_return == 10 and beliefrl.report(run).is_file()
    assert beliefrl.export(run, out=tmp_path / "export").is_dir()


def test_an_empty_goal_is_not_taken_for_the_task():
    class Reach(Plain):
        def __init__(self):
            self.goal = np.zeros(0)

        def reset(self, **given):
            result = super().reset(**given)
            self.goal = self.np_random.random(1)
            return result

    def said(episodes):
        return str(beliefrl.check_env(Reach, config=HERE | {"env.episodes_per_trial": episodes}))

    assert "each reset draws goal" in said(2) and "--episodes-per-trial 1" in said(2)
    assert said(1) == "No mistakes found."


def falls(self):
    return self.np_random.random() < 0.5, False


@pytest.mark.parametrize(
    ("attributes", "limit"),
    [
        ({"ends_at": 777}, 777),
        ({"ends": lambda self: (self.time == 9, False)}, 9),
        ({"ends": falls, "max_episode_length": 200}, 200),
        ({"ends": falls}, None),
        ({"ends": lambda self: falls(self)[::-1]}, None),
        ({"ends_at": np.inf, "horizon": 24}, None),
    ],
)
def test_an_undeclared_time_limit_is_found_where_there_is_one(attributes, limit):
    env = variant(**attributes)
    if limit is None:
        assert "no time limit" in beliefrl.check_env(env, config=HERE).mistakes[0]
    else:
        setup = plan("memoryless", env, "default", 0, HERE)
        assert setup.record.spec.max_episode_steps == limit


@pytest.mark.parametrize("name", ["ends_at", "max_episode_steps"])
def test_a_limit_from_other_tasks_cuts_no_episode_short(tmp_path, name):
    family = beliefrl.TaskFamily(
        lambda steps: variant(**{"ends_at": 99, name: steps})(), train_tasks=[5, 7], test_tasks=[25]
    )
    with pytest.raises(beliefrl.UsageError, match="went on after 7 steps"):
        beliefrl.train("memoryless", family, out=tmp_path / "run", config=SHORT)


@pytest.mark.parametrize("reward", [np.ones(2), None, {"cost": 1}])
def test_a_reward_that_is_not_one_number_is_named(reward):
    (mistake,) = beliefrl.check_env(variant(reward=lambda self: reward), config=HERE).mistakes
    assert "The reward must be one number" in mistake


def test_a_varied_attribute_that_others_derive_from_is_warned_of():
    def warnings(*vary):
        return str(beliefrl.check_env("gym:CartPole-v1", config=HERE | {"env.vary": vary}))

    assert "derives polemass_length from length" in warnings("length=0.3..0.8")
    assert "derives polemass_length, total_mass from masspole" in warnings("masspole=0.1..0.3")
    assert "derives" not in warnings("gravity=5..15", "force_mag=5..15")

    class Tank:
        def __init__(self):
            radius = 2
            self.radius, self.height = radius, 3
            area = radius**2
            self.fill(area)
            self.level = self.volume = area * self.height

        def fill(self, area):
            self.rim = self.height + 1

        def reset(self):
            self.level = 0

    assert derived_from(Tank, "radius") == {"volume"}
    assert derived_from(Tank, "height") == {"volume", "rim"}


NOISY = """
import atexit, ctypes, gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv
print("importing")
atexit.register(print, "leaving")

class Noisy(PendulumEnv):
    def step(self, action):
        print("stepping")
        ctypes.CDLL(None).puts(b"in C")
        return super().step(action)

gym.register("Noisy-v0", Noisy, max_episode_steps=3)
"""


def test_a_module_in_the_working_directory_is_found_and_its_prints_are_no_result(tmp_path):
    (tmp_path / "mine.py").write_text(NOISY)

    def output(*arguments):
        # As the installed command is, without the working directory on the path.
        command = [sys.executable, "-P", "-m", "beliefrl", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 and "in C" in done.stderr and "stepping" in done.stderr
        return done.stdout

    assert (
        output("train", "memoryless", "gym:mine:Noisy-v0", "--out", "run", *flags(SHORT)) == "run\n"
    )
    assert json.loads(output("evaluate", "run", "--json"))["trials"] == 32


def test_a_run_stopped_before_training_has_its_untrained_agent(tmp_path, capsys):
    run = beliefrl.train("rl2", "bandit", out=tmp_path, max_seconds=1e-3, progress=False)
    evaluation = beliefrl.evaluate(run, trials=4000)
    assert evaluation.interval[0] - 0.1 < 5 < evaluation.interval[1] + 0.1
    assert "; 0 frames of training" in evaluation.protocol
    beliefrl.load(run)
    assert "untrained" in capsys.readouterr().err


@pytest.mark.parametrize("reader", ["load_facts", "load_tree"])
def test_the_best_agent_loads_while_training_replaces_it(tmp_path, tiny_run, monkeypatch, reader):
    folder = Folder(shutil.copytree(tiny_run, tmp_path / "run"))
    best, second, *_ = folder.ranked_agents()
    module = agents if reader == "load_tree" else sys.modules[Folder.__module__]
    read = getattr(module, reader)

    def after_a_removal(*arguments):
        best.unlink(missing_ok=True)
        return read(*arguments)

    monkeypatch.setattr(module, reader, after_a_removal)
    found, expected = (
        load_stepwise(folder.path, x, None).policy for x in ("best", int(second.stem))
    )
    assert agents.policy_hash(found) == agents.policy_hash(expected)


@pytest.mark.parametrize("evaluations", [1, 2])
def test_a_failing_evaluation_loses_no_iteration(tmp_path, evaluations):
    broken = []

    def make(task):
        if task["side"] == 2 and broken and (tmp_path / "run" / "run.json").exists():
            raise KeyError("sensor")
        return HostDoors(task)

    family = doors(make, sample_test_task=lambda rng: {"side": 2})
    given = {"config": SHORT | {"run.frames": 600, "run.evaluations": evaluations}}
    whole = beliefrl.train("memoryless", family, out=tmp_path / "whole", **given)
    broken.append(True)
    with pytest.raises(beliefrl.TrainingError, match="sensor"):
        beliefrl.train("memoryless", family, out=tmp_path / "run", **given)
    run = beliefrl.Run(tmp_path / "run", family)
    assert run.frames == min(Folder(whole).evaluated_agents()) and not run.finished
    broken.clear()
    assert_same_run(beliefrl.resume(run), whole)
    assert run.finished


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ({"action_space": spaces.Discrete(200_000)}, "action space has 200,000 discrete values"),
        ({"observation_space": spaces.Discrete(10**6)}, "1,000,000 discrete values"),
        ({"observation_space": spaces.Box(0, 1, (100_000,))}, "GB of memory"),
        ({"action_space": spaces.Discrete(2 * 10**6)}, "the most is 1,048,576"),
        ({"max_episode_steps": 60_000}, "the most is 100,000"),
    ],
)
def test_check_env_and_train_refuse_the_same_sizes(tmp_path, monkeypatch, space, cause):
    monkeypatch.setattr(memory, "total_memory", lambda: 6e9)
    env = variant(**space)
    assert cause in beliefrl.check_env(env, config=HERE).mistakes[0]
    with pytest.raises(beliefrl.UsageError, match=cause):
        beliefrl.train("varibad", env, out=tmp_path / "run", config=HERE)
    assert not (tmp_path / "run").exists()


def test_an_update_too_large_for_memory_is_refused_before_it_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda: 2e8)
    env = variant(observation_space=spaces.Discrete(5000))
    with pytest.raises(beliefrl.UsageError, match="5,000 discrete values"):
        beliefrl.train("dqn", env, out=tmp_path, config=HERE, progress=False)
    assert (tmp_path / "run.json").exists()
