"""Simulators that step many environments in one call."""

from contextlib import closing
from functools import partial

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import request, same

import beliefrl
from beliefrl.collection.host import HostCollector
from beliefrl.collection.plain_loop import PlainLoopCheck
from beliefrl.core.method import RunConfig
from beliefrl.envs.labelling import Labeller
from beliefrl.envs.registry import find_env
from beliefrl.errors import EnvironmentFailure
from beliefrl.training.setup import host_options, make_collector, plan

SIZE, LIMIT = 4, 6


class Drift(gymnasium.Env):
    """Episodes end at random times. Each step's chance, reward and info depend on all before."""

    observation_space = spaces.Dict(
        place=spaces.Box(-99, 99, (2,)), side=spaces.Discrete(2, start=1)
    )
    action_space = spaces.Box(-2, 2, (1,))

    def __init__(self, wind=0.0, limit=LIMIT):
        self.wind, self.limit = wind, limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.normal(size=2), 0
        return self.seen(), {"far": False}

    def step(self, action):
        self.place, self.time = self.place + self.wind + action[0] / 4, self.time + 1
        reward = np.nan if self.wind > 9 and self.time == 2 else self.place[0]
        ended, far = self.np_random.random() < 0.2, bool(self.place[0] > 1)
        return self.seen(), reward, ended, self.time == self.limit, {"far": far, "success": far}

    def seen(self):
        return {"place": self.place.astype(np.float32), "side": 1 + int(self.place[1] > 0)}


def labels(observation, reward, info):
    return {"far": bool(info["far"]), "left": observation["side"] == 1}


def family(make, **more):
    more = {"episodes_per_trial": 3, "batch_size": SIZE} | more
    return beliefrl.TaskFamily(make, lambda rng: rng.uniform(-0.5, 0.5), **more)


def vector(tasks, kind=SyncVectorEnv, limit=LIMIT, **options):
    return kind([partial(Drift, wind, limit) for wind in tasks], **options)


def collector(env, workers=0):
    return closing(make_collector(env, RunConfig(workers=workers)))


@pytest.fixture(scope="module")
def policy():
    single = family(Drift, batch_size=None, max_episode_steps=LIMIT)
    settings = {"run.workers": 0, "policy.output_gain": 1, "policy.layers": [8]}
    with closing(plan("rl2", single, "default", 0, settings)) as setup:
        return setup.learner.init(np.random.default_rng(0)).policy


def assert_as_single(batched, policy, monkeypatch, workers=0):
    single = HostCollector(
        family(Drift, batch_size=None, max_episode_steps=LIMIT), host_options(RunConfig(workers=0))
    )
    with collector(batched, workers) as ours, closing(single):
        monkeypatch.setattr(single, "tickets", ours.tickets)
        assert vars(ours.spec).items() >= {"max_episode_steps": LIMIT, "task_size": 1}.items()
        for each in (ours, single):
            each.label_with(Labeller(labels, ("far", "left")))
        for seed in range(2):
            found, expected = (x.collect(policy, request(10, seed)) for x in (ours, single))
            assert same(found, expected)
        assert expected.steps.terminated.any() and expected.steps.truncated.any()
        assert expected.info["success"].any() and len(set(expected.valid.sum(axis=1))) > 2


@pytest.mark.parametrize("own_limit", [LIMIT, None])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_autoreset_mode_gives_the_trials_of_single_environments(
    mode, own_limit, policy, monkeypatch
):
    make = partial(vector, limit=own_limit, autoreset_mode=mode)
    batched = family(make, max_episode_steps=None if own_limit else LIMIT)
    assert_as_single(batched, policy, monkeypatch)


def test_processes_of_its_own_and_set_task_give_them_too(policy, monkeypatch):
    batched = family(
        partial(vector, kind=AsyncVectorEnv), set_task=lambda x, tasks: x.set_attr("wind", tasks)
    )
    assert_as_single(batched, policy, monkeypatch, workers=2)


@pytest.mark.parametrize("own_limit", [LIMIT, None])
def test_a_stable_baselines_vec_env_gives_them_too(own_limit, policy, monkeypatch):
    kind = pytest.importorskip("stable_baselines3.common.vec_env").DummyVecEnv
    batched = family(partial(vector, kind=kind, limit=own_limit), max_episode_steps=LIMIT)
    assert_as_single(batched, policy, monkeypatch)


def test_a_native_vector_trains_as_an_object_and_stays_open(tmp_path):
    envs = gymnasium.make_vec("CartPole-v1", 8, "vector_entry_point", max_episode_steps=20)
    settings = {"run.frames": 1500, "run.trials_per_iteration": 12, "run.evaluations": 1}
    run = beliefrl.train("memoryless", envs, out=tmp_path / "run", config=settings, progress=False)
    evaluation = beliefrl.evaluate(run, trials=8)
    assert run.finished and not envs.closed
    assert all(8 <= x <= 20 for x in evaluation.episode_returns)


def test_an_env_pool_is_seeded_anew_for_each_batch():
    envpool = pytest.importorskip("envpool")
    pool = find_env(lambda: envpool.make_gymnasium("CartPole-v1", num_envs=SIZE))
    with closing(plan("memoryless", pool, "default", 0, {"run.workers": 0})) as setup:
        policy = setup.learner.init(np.random.default_rng(0)).policy
        first, other, again = (setup.collector.collect(policy, request(8, x)) for x in (0, 1, 0))
    assert same(first, again) and setup.record.spec.max_episode_steps == 500
    starts = np.concatenate([x.steps.observation[:, 0, 0] for x in (first, other)])
    assert len(set(starts)) == 16 and (first.steps.reward == first.valid).all()


def test_a_failure_names_its_row_or_else_its_batch(policy):
    def broken(tasks):
        envs = vector(tasks)
        if tasks[0] == 5:
            envs.step = lambda actions: 1 / 0
        return envs

    for wind, place in ((10, r"task 10, with seed \d+, at step 2"), (5, r"tasks 5, 5, .* step 1")):
        tasks = {"train_tasks": [0, 0.1], "test_tasks": [wind], "batch_size": SIZE}
        with (
            collector(beliefrl.TaskFamily(broken, **tasks, episodes_per_trial=3)) as playing,
            pytest.raises(EnvironmentFailure, match=place),
        ):
            playing.collect(policy, request(4)._replace(split="test"))


def test_a_certificate_replays_whole_batches(policy):
    with collector(family(vector)) as playing, closing(PlainLoopCheck(playing, "train")) as check:
        trials = playing.collect(policy, request(6))
        check.replay(request(6), trials, 6)
        steps = trials.steps._replace(reward=trials.steps.reward + 0.01)
        with pytest.raises(beliefrl.UsageError, match="came out otherwise"):
            check.replay(request(6), trials._replace(steps=steps), 6)


def mislabelled(tasks):
    envs = gymnasium.vector.VectorWrapper(vector(tasks, autoreset_mode=AutoresetMode.SAME_STEP))
    return Opaque(envs, AutoresetMode.NEXT_STEP)


class Opaque(gymnasium.vector.VectorEnv):
    """As one written from scratch would be."""

    def __init__(self, envs, mode=AutoresetMode.NEXT_STEP, seeds=True):
        self.metadata, self.num_envs, self.step = {"autoreset_mode": mode}, SIZE, envs.step
        self.single_observation_space = Drift.observation_space
        self.single_action_space = Drift.action_space
        envs.reset(seed=0)
        self.reset = lambda seed=None: envs.reset(seed=seed if seeds else None)


def normalised(tasks):
    return gymnasium.wrappers.vector.NormalizeReward(vector(tasks))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (lambda: family(lambda task: vector([task] * 3), batch_size=None), "batch_size=3"),
        (lambda: family(lambda tasks: vector(tasks[:3])), "built 3 environments"),
        (lambda: family(lambda tasks: Drift()), "not a Drift"),
        (
            lambda: family(lambda tasks: Opaque(vector(tasks), None)),
            "autoreset mode of this Opaque",
        ),
        (lambda: family(mislabelled, max_episode_steps=LIMIT), "mode that it really has"),
        (lambda: family(lambda tasks: Opaque(vector(tasks), seeds=False)), "ignores the seed"),
        (lambda: family(lambda x: Opaque(vector(x)), max_episode_steps=3), "one environment alone"),
        (lambda: family(lambda x, envs=vector([0] * SIZE): envs), "never reach it"),  # noqa: B008
        (lambda: family(normalised), "running statistics"),
    ],
)
def test_what_would_give_wrong_trials_is_refused_by_name(given, cause):
    with pytest.raises(beliefrl.UsageError, match=cause):
        plan("memoryless", given(), "default", 0, {"run.workers": 0})


def test_a_gymnax_limit_that_is_declared_as_a_float_stays_one():
    pytest.importorskip("gymnax")
    assert plan("memoryless", "gymnax:BernoulliBandit-misc", "default", 0, {}).collector.spec


def test_a_gymnax_environment_plays_as_its_own_step_does_with_the_drawn_parameters():
    gymnax = pytest.importorskip("gymnax")
    settings = {"env.vary": ["g=2..8"], "env.vary_test": ["g=11,14"], "env.max_episode_steps": 5}
    setup = plan("memoryless", "gymnax:Pendulum-v1", "default", 0, settings)
    policy = setup.learner.init(np.random.default_rng(0)).policy
    trials = jax.device_get(setup.collector.collect(policy, request(4)))
    held_out = setup.collector.collect(policy, request(8, tasks=8)._replace(split="test"))
    assert set(held_out.task[:, 0].tolist()) == {11, 14} and len(set(trials.task[:, 0])) == 4
    assert trials.steps.truncated[:, [4, 9]].all() and not trials.steps.terminated.any()
    (env, params), key = gymnax.make("Pendulum-v1"), jax.random.key(0)
    for (g,), (cos, sin, speed), action, expected in zip(
        trials.task, *(x[:, 0] for x in (*trials.steps[:2], trials.steps[3])), strict=True
    ):
        state = env.reset(key)[1].replace(theta=np.arctan2(sin, cos), theta_dot=speed)
        reached = env.step(key, state, 2 * action, params.replace(g=g))[0]
        np.testing.assert_allclose(reached, expected, atol=1e-5)
