"""Action masks, and actions that are more than one array."""

import itertools
import runpy
from contextlib import closing
from functools import partial

import gymnasium
import host_envs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from masked_envs import ByInfo, ByMethod, InObservation
from scipy import stats

import beliefrl
from beliefrl.core.method import RunConfig
from beliefrl.envs.spaces import random_action
from beliefrl.envs.spec import describe_actions
from beliefrl.nets.distributions import Categorical, Gaussian, Hybrid, JointCategorical, joint_mask
from beliefrl.training.setup import make_collector

SHORT = {"run.frames": 300, "run.trials_per_iteration": 8, "run.evaluations": 1, "run.workers": 0}
SHORT |= {"run.evaluation_trials": 8}
LIVELY = {"policy.output_gain": 1, "policy.layers": 8, "ppo.orthogonal": 0}
MIXED = spaces.Dict(
    gear=spaces.Discrete(3, start=-1),
    rest=spaces.Tuple((spaces.Box(2, 5, (2,)), spaces.MultiBinary(2))),
)


def family(kind, *counts):
    return beliefrl.TaskFamily(lambda task: kind(counts), train_tasks=[0], max_episode_steps=5)


def both_agents(tmp_path, method, family, settings):
    config = SHORT | settings
    run = beliefrl.train(method, family, out=tmp_path / "run", config=config, progress=False)
    folder = beliefrl.export(run, out=tmp_path / "export")
    return beliefrl.load(run), runpy.run_path(str(folder / "agent.py"))["Agent"]()


@pytest.mark.parametrize(
    ("method", "kind", "counts", "settings"),
    [
        ("rl2", ByMethod, (2, 4), LIVELY),
        ("memoryless", InObservation, (2, 4), LIVELY),
        ("rl2-off-policy", ByInfo, (4,), {"replay.warmup_frames": 50, "td.updates": 2}),
    ],
)
def test_no_agent_plays_a_forbidden_action(tmp_path, method, kind, counts, settings):
    agents, env = both_agents(tmp_path, method, family(kind, *counts), settings), kind(counts)
    for seed in range(12):
        (observation, _), ended = env.reset(seed=seed), False
        [agent.new_task() for agent in agents]
        while not ended:
            given = {} if kind is InObservation else {"action_mask": env.mask()}
            loaded, exported = (agent.act(observation, **given) for agent in agents)
            assert np.array_equal(loaded, exported)
            observation, reward, ended, *_ = env.step(exported)
            [agent.observe(observation, reward, ended) for agent in agents]
    agents[1].new_task()
    with pytest.raises(beliefrl.UsageError, match="allows no action"):
        agents[0].act(observation, action_mask=np.zeros(sum(counts)))
    if kind is not InObservation:
        with pytest.warns(UserWarning, match="trained with an action mask"):
            agents[1].act(observation)


@pytest.mark.parametrize("kind", [ByMethod, ByInfo, InObservation])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_random_actions_are_uniform_among_the_allowed(kind, mode):
    env = family(kind, 4)
    if mode is not None:
        make = partial(SyncVectorEnv, [kind] * 24, autoreset_mode=mode)
        env = beliefrl.TaskFamily(
            lambda tasks: make(), train_tasks=[0], max_episode_steps=5, batch_size=24
        )
    with closing(make_collector(env, RunConfig(workers=0))) as collector:
        # 3.5 steps, each of which costs 1.5 on average.
        assert np.mean(collector.references()["random"]) == pytest.approx(-5.25, abs=0.9)


def test_a_stable_baselines_vec_env_gives_its_masks():
    kind = pytest.importorskip("stable_baselines3.common.vec_env").DummyVecEnv
    for rows in (ByMethod, ByInfo, InObservation):
        env = beliefrl.TaskFamily(
            lambda tasks, rows=rows: kind([rows] * 24),
            train_tasks=[0],
            max_episode_steps=5,
            batch_size=24,
        )
        with closing(make_collector(env, RunConfig(workers=0))) as collector:
            assert np.mean(collector.references()["random"]) == pytest.approx(-5.25, abs=0.9)


class CompiledSquares(beliefrl.CompiledEnv):
    """The best option pays 0, and a forbidden one would pay far more."""

    max_episode_steps, episodes_per_trial = 5, 2
    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(4))
    action_space = spaces.Discrete(4)

    def sample_task(self, key):
        return jnp.zeros(1)

    def reset(self, task, key):
        mask = jax.random.permutation(key, 4) < 2
        return mask, {"action_mask": mask}

    def step(self, task, state, action, key):
        return *self.reset(task, key), jnp.where(state[action], -1.0 * action, 1e4), False, {}


def test_a_compiled_family_is_played_within_its_mask(tmp_path):
    env, config = CompiledSquares(), SHORT | LIVELY
    run = beliefrl.train("memoryless", env, out=tmp_path / "run", config=config, progress=False)
    evaluation = beliefrl.evaluate(run, env=env, trials=64)
    assert evaluation.trial_return < 0
    assert evaluation.references["random"] == pytest.approx(-15, abs=1)


def test_checks_keep_to_a_mask_and_name_one_that_does_not_fit():
    class Short(ByMethod):
        def action_masks(self):
            return [True] * 3

        def step(self, action):
            return super().step(self.open[0].argmax())

    assert not beliefrl.check_env(family(ByMethod, 4), config={"run.workers": 0}).mistakes
    (mistake,) = beliefrl.check_env(family(Short, 4), config={"run.workers": 0}).mistakes
    assert "mask has 3 entries" in mistake


def test_an_agent_trained_without_the_mask_goes_on_without_it_and_says_so():
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi-"))
    env = beliefrl.TaskFamily(lambda task: gymnasium.make(taxi), train_tasks=[0])
    with closing(make_collector(env, RunConfig(workers=0), masks=False)) as collector:
        assert collector.spec.observation_categories == (500,)
        assert any("action mask" in warning for warning in collector.warnings)
    with closing(make_collector(env, RunConfig(workers=0))) as collector:
        assert collector.spec.mask == slice(1, 7)


def test_a_masked_random_action_gives_each_allowed_option_an_equal_share():
    space, uniform = describe_actions(spaces.MultiDiscrete([4, 2])), np.arange(600) / 600 + 1e-4
    mask = np.tile([1, 0, 1, 1, 0, 1], (600, 1))
    chosen = random_action(space, np.stack([uniform] * 2, axis=1), np, mask).astype(int)
    assert np.bincount(chosen[:, 0]).tolist() == [200, 0, 200, 200] and chosen[:, 1].all()


@pytest.mark.parametrize(
    "actions",
    [
        MIXED,
        pytest.param(spaces.Tuple((spaces.Discrete(2), spaces.MultiBinary((1, 2)))), id="Tuple"),
    ],
)
def test_composite_actions_reach_the_environment_and_the_user_in_their_own_form(tmp_path, actions):
    tasks = host_envs.every_space(actions)
    agents, env = both_agents(tmp_path, "memoryless", tasks, LIVELY), tasks.make_env("a")
    observation = env.reset(seed=0)[0]
    [agent.new_task() for agent in agents]
    for _ in range(3):
        loaded, exported = (agent.act(observation) for agent in agents)
        assert actions.contains(loaded) and actions.contains(exported)
        np.testing.assert_allclose(*(spaces.flatten(actions, x) for x in (loaded, exported)), 1e-5)
        observation, reward, *_ = env.step(loaded)
        [agent.observe(observation, reward, False, action=loaded) for agent in agents]


def test_the_joint_and_the_hybrid_distribution_match_scipy():
    logits, counts = np.random.default_rng(0).normal(size=6).astype(np.float32), (2, 3)
    pairs, chances = np.float32([*itertools.product(range(2), range(3))]), np.exp(logits)
    joint = JointCategorical(jnp.tile(logits, (6, 1)), counts)
    np.testing.assert_allclose(np.exp(joint.log_prob(pairs)), chances / chances.sum(), 1e-5)
    assert np.array_equal(joint.sample(100 * jnp.eye(6)), pairs)
    assert joint_mask(jnp.array([0, 1, 1, 0, 1]), counts).tolist() == [0, 0, 0, 1, 0, 1]
    reals = Gaussian(jnp.array([0.5]), jnp.log(jnp.array([2.0])))
    hybrid = Hybrid(Categorical(jnp.asarray(logits), (6,)), reals, (0, 6))
    action = hybrid.sample(jnp.array([0, 0, 0, 100, 0, 0, 1.0]))
    assert action.tolist() == [2.5, 3]
    expected = stats.norm.logpdf(2.5, 0.5, 2) + np.log(chances[3] / chances.sum())
    assert hybrid.log_prob(action) == pytest.approx(expected, abs=1e-5)
    assert hybrid.entropy() == pytest.approx(stats.norm.entropy(0, 2) + stats.entropy(chances))
