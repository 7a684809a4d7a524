import itertools
import runpy
from contextlib import closing

import host_envs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Doors, request
from scipy.integrate import quad
from scipy.stats import norm

import beliefrl
from beliefrl.agents.relabelling import belief_rewards, drawn_steps, transitions, transitions_from
from beliefrl.core.policy import Belief, Percept
from beliefrl.envs.compiled import grid_values
from beliefrl.logs import rewards
from beliefrl.logs.config import DataConfig
from beliefrl.logs.reading import read_logs
from beliefrl.nets.distributions import TanhGaussian
from beliefrl.nets.values import LayersConfig
from beliefrl.rl import algorithm as td
from beliefrl.rl.dqn import DQN, DQNConfig
from beliefrl.rl.sac import SAC, SACConfig
from beliefrl.store.step_log import read_step_log, save_pieces, unpadded
from beliefrl.training.setup import plan
from beliefrl.training.stopping import Stopper


def test_the_squashed_density_integrates_to_one_and_holds_at_the_bounds():
    policy = TanhGaussian(jnp.array([0.4]), jnp.log(jnp.array([0.7])))
    noise = jnp.linspace(-6, 6, 4001)[:, None]
    actions, log_prob = (
        jax.vmap(policy.sample)(noise)[:, 0],
        jax.vmap(policy.log_prob_of_sample)(noise),
    )
    assert np.trapezoid(np.exp(log_prob), actions) == pytest.approx(1, abs=1e-3)

    def exact(mean):
        return norm.logpdf(0.3) + 2 * np.log(np.cosh(mean + 0.3))

    def ours(mean):
        return TanhGaussian(mean[None], jnp.zeros(1)).log_prob_of_sample(jnp.array([0.3]))

    for mean in (-20.0, 0.5, 20.0):
        value, slope = jax.value_and_grad(ours)(jnp.array(mean))
        assert value == pytest.approx(exact(mean), rel=1e-5)
        assert slope == pytest.approx((exact(mean + 1e-5) - exact(mean - 1e-5)) / 2e-5, rel=1e-4)


def fitted(algorithm, batch):
    rng, batch = np.random.default_rng(0), jax.device_put(batch)
    state, update = algorithm.init(rng, batch.inputs.shape[1]), jax.jit(algorithm.update)
    for index in range(10):
        rows = rng.integers(len(batch.reward), size=(200, 64))
        batches = jax.tree.map(lambda leaf, rows=rows: leaf[rows], batch)
        state, _ = update(state, batches, jax.random.key(index), td.Stage(index / 10))
    return state.networks


def settings(**more):
    return td.TDConfig(learning_rate=1e-2, target_rate=0.1, **more), LayersConfig(layers=(32,))


@pytest.mark.parametrize("gap", [0, 0.5])
def test_dqn_finds_the_values_of_value_iteration(gap):
    rng = np.random.default_rng(1)
    following, reward, discount = (
        rng.integers(4, size=(4, 6)),
        rng.normal(size=(4, 6)),
        0.7 * (rng.random((4, 6)) < 0.8),
    )
    exact = np.zeros((4, 6))
    for _ in range(100):
        exact = reward + discount * exact.max(axis=1)[following]
    state, *action = np.indices((4, 2, 3)).reshape(3, -1)
    batch = td.Batch(
        np.eye(4)[state],
        np.stack(action, 1),
        reward.ravel(),
        np.eye(4)[following.ravel()],
        discount.ravel(),
    )
    values = fitted(DQN(*settings(), DQNConfig(gap=gap), (2, 3)), batch)["policy"](jnp.eye(4))
    best = exact.max(axis=1, keepdims=True)
    np.testing.assert_allclose(values, best + (exact - best) / (1 - gap), atol=0.02)


def test_sac_finds_the_soft_optimum():
    # One state, paid 2 a for ever: the best policy is proportional to exp(2 a / alpha).
    action, ones = np.linspace(-1, 1, 201)[:, None], np.ones((201, 1))
    batch = td.Batch(ones, action, 2 * action[:, 0], ones, np.full(201, 0.5))
    networks = fitted(SAC(*settings(), SACConfig(temperature=1, target_entropy=None), 1), batch)
    value = np.log(quad(lambda a: np.exp(2 * a), -1, 1)[0]) / (1 - 0.5)
    assert np.abs(networks["critic"](ones, action) - (2 * action.T + 0.5 * value)).max() < 0.06
    samples = jax.vmap(networks["policy"](jnp.ones(1)).sample)(
        norm.ppf(np.linspace(0.001, 0.999, 999))[:, None]
    )
    assert samples.mean() == pytest.approx(1 / np.tanh(2) - 1 / 2, abs=0.04)


@pytest.mark.parametrize("conservative", [0, 1])
def test_the_conservative_penalty_keeps_an_agent_to_the_logged_actions(conservative):
    config, ones = settings(conservative=conservative), np.ones((100, 1))
    action = np.linspace(-0.6, -0.2, 100)[:, None]
    batch = td.Batch(ones, action, action[:, 0] - 3, ones, np.zeros(100))
    actor = fitted(SAC(*config, SACConfig(temperature=0.01, target_entropy=None), 1), batch)[
        "policy"
    ]
    assert (-0.6 <= actor(jnp.ones(1)).sample(jnp.zeros(1))[0] <= -0.2) == bool(conservative)
    batch = batch._replace(action=1.0 * (action > -0.4))
    assert (
        fitted(DQN(*config, DQNConfig(), (3,)), batch)["policy"](jnp.ones(1)).argmax() < 2
    ) == bool(conservative)


def played(env, changes):
    setup = plan("varibad-off-policy", env, "default", 0, changes)
    policy = setup.learner.init(np.random.default_rng(0)).policy
    return (
        setup,
        policy,
        jax.device_get(
            setup.collector.collect(policy, request(16, tasks=setup.record.spec.train_tasks or 1))
        ),
    )


@pytest.mark.parametrize("inputs", ["state belief", "state clock belief"])
def test_relabelled_states_are_those_that_the_agent_has_online(inputs):
    changes = {"policy.inputs": inputs, "td.discount": 0.5, "td.normalise_rewards": False}
    _, policy, trials = played(Doors(), changes)
    policy, batch = jax.jit(transitions)(policy, trials, jax.random.key(0))
    assert (trials.steps.reward > 0).any() and trials.steps.truncated.any()

    @jax.jit
    def seen(memory, observation):
        no_noise = 0 * policy.noise(jax.random.key(0), ())
        return policy.joined(policy.inputs(memory, Percept(observation), no_noise))

    observe = jax.jit(lambda *given: policy.observe(*given))
    batch = jax.device_get(batch)
    for row, length in enumerate(trials.valid.sum(axis=1)):
        memory, into_episode = policy.start(), 0
        for time in range(length):
            step = jax.tree.map(lambda leaf, at=(row, time): leaf[at], trials.steps)
            np.testing.assert_allclose(
                batch.inputs[row, time], seen(memory, step.observation), atol=1e-4
            )
            memory, into_episode = observe(memory, step), into_episode + 1
            resets = step.terminated or (step.truncated and "clock" in inputs)
            if resets and time == length - 1:
                assert batch.discount[row, time] == 0
                continue
            following = np.zeros(1) if resets else step.next_observation
            np.testing.assert_allclose(
                batch.next_inputs[row, time], seen(memory, following), atol=1e-4
            )
            assert batch.discount[row, time] == pytest.approx(
                0.5 ** (5 - into_episode if step.terminated else 1)
            )
            into_episode *= not step.episode_end


def test_belief_rewards_are_the_decoded_mean_in_the_environments_units():
    changes = {
        "decoder.reward_heads": "state",
        "decoder.state": "none",
        "encoder.latent_size": 1,
        "belief.latent": "stochastic",
    }
    _, policy, trials = played("gridworld", changes)
    steps, network = (
        jax.tree.map(lambda leaf: leaf[:1, :2], trials.steps),
        policy.belief_model.terms["reward"].network,
    )
    belief = Belief(jnp.array([[[2.0], [-1.0]]]), jnp.array([[[0.5], [9.0]]]))
    actual = belief_rewards(policy, belief, steps, 20_000, jax.random.key(0))[0]
    for time, (x, y) in enumerate(steps.next_observation[0].astype(int)):
        latents = belief.mean[0, time, 0] + belief.std[0, time, 0] * norm.ppf(
            (np.arange(2000) + 0.5) / 2000
        )
        chance = jax.nn.sigmoid(network(latents[:, None])[:, 5 * x + y]).mean()
        assert actual[time] == pytest.approx(1.1 * float(chance) - 0.1, abs=3e-3)
    for logit, expected in ((-50, -0.1), (50, 1)):
        sure = jax.tree.map(
            lambda x, y=logit: x * 0 + y if x is network.layers[-1].bias else x, policy
        )
        np.testing.assert_allclose(
            belief_rewards(sure, belief, steps, 2, jax.random.key(0)), expected, atol=1e-6
        )


@pytest.mark.parametrize("env", ["gridworld", "semicircle", "point-robot", "ant-semicircle"])
def test_relabelling_a_log_with_its_own_task_gives_its_rewards(tmp_path, env):
    changes = {"env.varied_starts": True, "env.max_episode_steps": 15, "run.workers": 0}
    with closing(
        setup := plan(
            "memoryless",
            env,
            "default",
            0,
            changes | ({} if env == "gridworld" else {"run.train_tasks": 21}),
        )
    ):
        policy = setup.learner.init(np.random.default_rng(0)).policy
        save_pieces(
            tmp_path / "steps", [unpadded(setup.collector.collect(policy, request(42, tasks=21)))]
        )
    logs = read_step_log([tmp_path / "steps"], setup.record.spec)
    relabel = rewards.from_environment(setup.env, logs, setup.record.spec.task_size)
    tasks = np.repeat(logs.episode_task, logs.lengths)
    np.testing.assert_allclose(relabel(tasks, logs.steps).reward, logs.steps.reward, atol=1e-6)
    assert np.abs(relabel((tasks + 1) % 21, logs.steps).reward - logs.steps.reward).max() > 0.5
    assert len(np.unique(logs.steps.observation[logs.borders[:-1]], axis=0)) > 15


def test_thompson_sampling_on_the_grid_matches_enumeration():
    goals, steps = grid_values.goals(3), 4

    def found_by(goal, possible, episodes):
        """The chance of having found the goal, by each episode."""
        total = np.zeros(episodes)
        for (x, y), across in itertools.product(possible, (True, False)) if episodes else ():
            way = {(i, 0 if across else y) for i in range(x + 1)} | {
                (x if across else 0, j) for j in range(y + 1)
            }
            total += 1 if goal in way else [0, *found_by(goal, possible - way, episodes - 1)]
        return total / (2 * len(possible))

    exact = np.mean(
        [found_by(goal, set(goals), 3) * (steps + 1 - sum(goal)) for goal in goals], axis=0
    )
    np.testing.assert_allclose(grid_values.thompson_hits(3, 3, steps), exact, rtol=0.01)


@pytest.mark.slow
def test_collect_keeps_the_whole_log_and_goes_on_where_it_stopped(tmp_path, monkeypatch):
    def collect(name, **more):
        settings = {"env.size": 3, "env.max_episode_steps": 6}
        out = beliefrl.collect(
            "gridworld", out=tmp_path / name, frames=30_000, config=settings, **more
        )
        return read_logs(out, DataConfig())

    logs = collect("whole.npz", replaying=0.25)
    assert len(logs.steps.reward) == 30_000 and logs.parameters.tolist() == [
        list(x) for x in grid_values.goals(3)
    ]
    ends = logs.steps.next_observation[logs.borders[1:] - 1].reshape(5, -1, 2)
    at_goal = (ends[:, :, None] == logs.parameters).all(axis=-1)
    own = at_goal[range(5), :, range(5)]
    assert own[:, :100].mean() < 0.25 and at_goal[:, -200:].any(axis=-1).mean() > 0.9
    assert own[:, -200:].mean() == pytest.approx(0.75 * 0.92, abs=0.06)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        calls = itertools.count()
        patch.setattr(Stopper, "reason", lambda self: "a test" if next(calls) > 12 else None)
        collect("broken.parquet", replaying=0.25)
    with pytest.raises(beliefrl.UsageError, match="other settings"):
        collect("broken.parquet")
    assert collect("broken.parquet", replaying=0.25).fingerprint() == logs.fingerprint()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken.parquet", "whole.npz"]


def test_collect_on_a_python_environment_plays_only_training_tasks(tmp_path):
    sides = [{"side": -1.0}, {"side": 1.0}]
    family = host_envs.doors(sample_task=None, train_tasks=sides, test_tasks=[{"side": 0.5}])
    out = beliefrl.collect(
        family, out=tmp_path / "logs.csv", frames=4000, config={"run.workers": 0}
    )
    assert read_logs(out, DataConfig()).parameters.tolist() == [[-1], [1]]
    assert all(task["late_return"] > 0.7 for task in beliefrl.data_info(out).by_task.values())


@pytest.mark.slow
def test_off_policy_varibad_goes_back_to_the_door_that_pays(tmp_path):
    changes = {
        "run.evaluations": 1,
        "policy.layers": 32,
        "td.learning_rate": 3e-3,
        "decoder.state": "none",
        "td.discount": 0.9,
    }
    run = beliefrl.train(
        "varibad-off-policy", Doors(), out=tmp_path / "run", frames=50_000, config=changes
    )
    first, *later = beliefrl.evaluate(run).episode_returns
    assert abs(first) < 0.15 and min(later) > 0.9


def test_sac_learns_one_task_and_exports(tmp_path):
    changes = {"env.dense": True, "env.episodes_per_trial": 1, "env.max_episode_steps": 30}
    changes |= {"run.train_tasks": 1, "run.evaluations": 1, "policy.layers": "32 32"}
    changes |= {"run.trials_per_iteration": 8, "td.learning_rate": 3e-3, "td.discount": 0.8}
    run = beliefrl.train("sac", "point-robot", out=tmp_path / "run", frames=6000, config=changes)
    assert beliefrl.evaluate(run, split="train").trial_return > -8
    exported = runpy.run_path(str(beliefrl.export(run, out=tmp_path / "export") / "agent.py"))[
        "Agent"
    ]()
    for agent in (exported, loaded := beliefrl.load(run)):
        agent.new_task()
    np.testing.assert_allclose(exported.act([0.3, 0.6]), loaded.act([0.3, 0.6]), atol=1e-5)


def test_targets_over_several_steps_match_a_loop_and_stop_at_an_episodes_end():
    settings = {"td.normalise_rewards": False, "td.discount": 0.5}
    setup = plan("rl2-off-policy", Doors(), "default", 0, settings)
    policy = setup.learner.init(np.random.default_rng(0)).policy
    trials = jax.device_get(setup.collector.collect(policy, request(4)))
    # Each action is replaced by its place, which then tells where a transition came from.
    names = np.arange(trials.valid.size).reshape(trials.valid.shape)
    marked = trials._replace(steps=trials.steps._replace(action=np.float32(names)[..., None]))
    first = drawn_steps(marked, jax.random.key(0), (64,))
    batch = jax.jit(transitions_from, static_argnums=3)(policy, marked, first, 2, None)
    steps, ends = trials.steps, trials.steps.episode_end
    for place, reward, discount in zip(
        batch.action[:, 0], batch.reward, batch.discount, strict=True
    ):
        row, time = divmod(int(place), trials.valid.shape[1])
        last = time + (not ends[row, time])
        expected = steps.reward[row, time] + 0.5 * (last > time) * steps.reward[row, last]
        age = last - max([0, *np.flatnonzero(ends[row, :last]) + 1])
        kept = 0.5 ** (1 + last - time + (3 - age) * steps.terminated[row, last])
        assert trials.valid[row, time] and reward == pytest.approx(expected)
        assert discount == pytest.approx(kept * (not trials.trial_end[row, last]))
