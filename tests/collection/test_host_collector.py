import ctypes
import os
import subprocess
import sys
import time
from contextlib import closing

import cloudpickle
import host_envs
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from helpers import Doors, Scripted, assert_same_run, request
from host_envs import HostDoors, doors

import beliefrl
from beliefrl.envs.host import members
from beliefrl.envs.host.shares import Dealer
from beliefrl.envs.spaces import observation_to_vector, shrink_images
from beliefrl.training.setup import plan

SIDES = [{"side": -1.0}, {"side": 1.0}]
SHORT = {
    "run.frames": 1500,
    "run.trials_per_iteration": 8,
    "run.evaluations": 2,
    "run.evaluation_trials": 8,
}


def collect(env, policy, settings=None, count=8, tasks=1):
    with closing(plan("memoryless", env, "default", 0, settings or {}).collector) as collector:
        return collector.collect(policy, request(count, tasks=tasks)), collector


def workers():
    return [p for p in psutil.Process().children() if "beliefrl.envs.host.worker" in p.cmdline()]


@pytest.mark.parametrize("method", ["varibad", "oracle"])
def test_one_environment_written_both_ways_gives_the_same_trials(method):
    class Listed(Doors):
        def tasks(self, split):
            return SIDES

    compiled = plan(method, Listed(), "default", 0, {})
    host = plan(
        method, doors(sample_task=None, train_tasks=SIDES), "default", 0, {"run.workers": 2}
    )
    policy = compiled.learner.init(np.random.default_rng(0)).policy
    with closing(host.collector):
        one, other = (
            setup.collector.collect(policy, request(16, tasks=2)) for setup in (compiled, host)
        )
    assert len(set(one.valid.sum(axis=1).tolist())) > 2 and one.steps.reward.any()
    assert jax.tree.structure(one) == jax.tree.structure(other)
    for left, right in zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True):
        assert left.dtype == right.dtype
        np.testing.assert_allclose(np.asarray(left, float), np.asarray(right, float), atol=1e-6)


@pytest.mark.parametrize("kind", [host_envs.NoisyDoors, host_envs.GloballyNoisyDoors])
def test_any_number_of_workers_and_a_resume_give_the_same_run(tmp_path, kind):
    def train(name, count, **limit):
        settings = SHORT | {"run.workers": count}
        return beliefrl.train(
            "memoryless", doors(kind), out=tmp_path / name, config=settings, **limit
        )

    np.random.seed(5)
    alone = train("alone", 0)
    assert np.random.random() == np.random.RandomState(5).random()
    assert_same_run(train("three", 3), alone)
    (tmp_path / "three" / "checkpoints" / f"{alone.frames:012d}.safetensors").unlink()
    assert_same_run(beliefrl.resume(tmp_path / "three", env=doors(kind)), alone)
    assert not workers()


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(
            np.array([0.1, -np.inf, 3, 2]), np.array([0.3, -7, np.inf, 2]), dtype=np.float64
        ),
        spaces.Box(-2, 5, (2, 2), np.int32),
        spaces.Box(0, 1e-3, ()),
        spaces.Discrete(3, start=-5),
        spaces.MultiDiscrete([[2, 3]], start=[[4, -1]]),
    ],
    ids=str,
)
def test_the_environment_gets_only_legal_actions(space):
    setup = plan("memoryless", host_envs.every_space(space), "default", 0, {"run.workers": 0})
    policy = setup.learner.init(np.random.default_rng(0)).policy
    trials = setup.collector.collect(policy, request(32, tasks=2))
    assert trials.steps.observation.shape == (32, 6, 16 * 16 * 3 + 4 + 5)
    assert len(np.unique(trials.steps.reward)) > 2 and trials.task.shape == (32, 0)


def test_an_image_is_averaged_over_blocks():
    image = np.random.default_rng(0).integers(256, size=(64, 32, 3), dtype=np.uint8)
    space = shrink_images({"kind": "box", "shape": [64, 32, 3]}, 16)
    expected = image.reshape(16, 4, 16, 2, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(observation_to_vector(space, image), expected.ravel(), rtol=1e-6)


@pytest.mark.parametrize(
    "env", [host_envs.WithResetTask, host_envs.WithSetTask(), "host_envs:WithTaskIndex"]
)
def test_old_conventions_work_unchanged(env):
    policy = Scripted(jnp.array([[0.0], [0], [0], [1], [0], [0]]))
    (trials, collector), (again, _) = (
        collect(env, policy, {"run.workers": n}, tasks=4) for n in (0, 2)
    )
    assert collector.warnings == [] and len(np.unique(trials.task)) >= 4
    np.testing.assert_array_equal(trials.steps.reward[:, :4], np.repeat(trials.task, 4, axis=1))
    assert np.flatnonzero(trials.steps.truncated[0]).tolist() == [2]
    assert np.flatnonzero(trials.steps.terminated[0]).tolist() == [3]
    assert all(map(np.array_equal, trials.steps, again.steps))


def test_vary_reaches_arguments_and_attributes_and_holds_out():
    settings = {"env.vary": "g=2..4 m=1,3", "env.vary_test": "g=8..9", "env.max_episode_steps": 2}
    setup = plan("memoryless", "gym:Pendulum-v1", "default", 0, settings | {"run.workers": 0})
    for split, (low, high) in (("train", (2, 4)), ("test", (8, 9))):
        trials = setup.collector.collect(
            Scripted(jnp.ones((4, 1))), request(16)._replace(split=split)
        )
        g, m = trials.task.T
        assert low <= g.min() < g.max() <= high and set(m) == {1, 3}
        _, sine, speed = trials.steps.observation[:, 0].T
        expected = speed + 0.05 * (1.5 * g * sine + 3 * 2 / m)
        np.testing.assert_allclose(trials.steps.next_observation[:, 0, 2], expected, atol=1e-5)


def raises():
    raise KeyError("sensor")


@pytest.mark.parametrize(
    ("trouble", "count", "expected"),
    [
        (raises, 0, r"in raises\n.*KeyError: 'sensor'"),
        (raises, 2, r"in raises\n.*KeyError: 'sensor'"),
        (lambda: time.sleep(60), 0, r"in step.*hung for over 1 s"),
        (lambda: time.sleep(60), 2, r"hung for over 1 s.*in step"),
        (lambda: os._exit(7), 2, "died with exit code 7"),
        (lambda: ctypes.string_at(0), 2, r"died of signal SIGSEGV.*in step"),
        (lambda: float("nan"), 2, "reward is nan"),
    ],
)
def test_a_failing_environment_is_placed_and_the_run_is_kept(tmp_path, trouble, count, expected):
    out, fixed = tmp_path / "run", tmp_path / "fixed"

    class Failing(HostDoors):
        time = 0

        def step(self, action):
            observation, reward, *rest = super().step(action)
            self.time += 1
            if (
                self.time == 3
                and self.side == 1
                and any(out.glob("checkpoints/*"))
                and not fixed.exists()
            ):
                reward = trouble()
            return observation, reward, *rest

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    settings = SHORT | {"run.workers": count, "run.env_timeout": 1}
    place = r"(?s)on task \{'side': 1\}, with seed \d+, at step 3 of the trial.*"
    with pytest.raises(beliefrl.TrainingError, match=place + expected):
        beliefrl.train("memoryless", doors(Failing), out=out, config=settings, progress=False)
    assert not workers() and beliefrl.Run(out).frames >= 750
    fixed.touch()
    assert beliefrl.resume(out, env=doors(Failing), progress=False).finished


SCRIPT = """
import pathlib, time, gymnasium as gym, beliefrl
from gymnasium.envs.classic_control import PendulumEnv
print("started", flush=True)

class Stuck(PendulumEnv):
    def step(self, action):
        if any(pathlib.Path("run").glob("checkpoints/*")):
            pathlib.Path("stuck").touch()
            time.sleep(600)
        return super().step(action)

gym.register("Stuck-v0", Stuck, max_episode_steps=4)
family = beliefrl.TaskFamily(lambda g: gym.make("Stuck-v0", g=g), lambda rng: rng.uniform(2, 9))
config = {"run.workers": 2, "run.trials_per_iteration": 8}
beliefrl.train("memoryless", family, out="run", frames=2000, config=config)
"""


@pytest.mark.slow
def test_an_unguarded_script_runs_once_and_its_workers_die_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    process = subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    while not (tmp_path / "stuck").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    children = psutil.Process(process.pid).children()
    assert len(children) == 2
    assert not any("jaxlib" in mapped.path for child in children for mapped in child.memory_maps())
    process.kill()
    # The workers share this pipe, so it ends only when they have.
    assert process.communicate(timeout=10)[0].count("started") == 1


def test_a_suspended_job_has_not_hung(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(members.time, "monotonic", lambda: now[0])
    watch, verdicts = members._Watch(np.zeros(2, int), 60), []
    for now[0] in (3600, 3620, 3640):
        verdicts.append(watch.hung())
    assert verdicts == [False, False, True]


def test_workers_get_equal_loads_and_keep_their_classes():
    dealer, costs = Dealer(2), {"a": 5.0, "b": 1.0, "c": 2.0, "d": 2.0}
    dealer.learn(costs)
    for names, drift in (("abcd", 1.0), ("dcab", 1.02), ("badc", 0.97)):
        dealer.learn(costs | {"a": 5 * drift})
        shares = dealer.deal(4, list(names))
        assert [sorted(names[trial] for trial in share) for share in shares] == [["a"], [*"bcd"]]
