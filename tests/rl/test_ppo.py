from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Doors, prepared, same
from hypothesis import given
from hypothesis import strategies as st

from beliefrl.core.policy import Percept
from beliefrl.core.trials import blank_trials
from beliefrl.nets.normaliser import RunningMeanStd
from beliefrl.rl import policy_gradient, ppo

KEY = jax.random.key(0)
RAW = {"ppo.normalise_rewards": False, "ppo.discount": 0.9, "ppo.gae_lambda": 1}


@given(st.integers(0, 10_000), st.floats(0, 1), st.floats(0, 1))
def test_advantages_are_the_weighted_mean_of_n_step_returns(seed, discount, gae_lambda):
    rng = np.random.default_rng(seed)
    reward, value, final = rng.normal(size=(3, 8))
    cut = np.append(rng.random(7) < 0.3, True)
    expected = np.zeros(8)
    for t in range(8):
        last = t + int(cut[t:].argmax())
        for end in range(t, last + 1):
            onward = final[end] if end == last else value[end + 1]
            n = end - t + 1
            n_step = reward[t : end + 1] @ discount ** np.arange(n) + discount**n * onward
            expected[t] += gae_lambda ** (n - 1) * (1 if end == last else 1 - gae_lambda) * n_step
    arrays = (jnp.array(x[None]) for x in (reward, value, cut, final))
    actual = jax.jit(policy_gradient.advantages)(*arrays, discount, gae_lambda)[0]
    np.testing.assert_allclose(actual, expected - value, atol=1e-4)


def test_clipping_removes_only_the_gain_from_moving_too_far():
    ratio, advantage = jnp.array([1.5, 1.5, 0.5, 0.5, 1.1]), jnp.array([1.0, -1.0, 1.0, -1.0, 2.0])
    loss = policy_gradient.clipped_surrogate(jnp.log(ratio), advantage, 0.2)
    np.testing.assert_allclose(loss, [-1.2, 1.5, -0.5, 0.8, -2.2], rtol=1e-6)
    value_loss = policy_gradient.clipped_huber(
        jnp.array([3.0, -0.5]), jnp.zeros(2), jnp.array([3.0, 0.0]), 0.2
    )
    np.testing.assert_allclose(value_loss, [(2.8 - 0.5) / 2, 0.125 / 2], rtol=1e-6)


def test_each_epoch_uses_every_row_once():
    rows = np.asarray(ppo._minibatch_rows(KEY, 24, epochs=3, minibatches=4)).reshape(3, 24)
    assert (np.sort(rows) == np.arange(24)).all()
    assert len({tuple(epoch) for epoch in rows}) == 3


@pytest.mark.parametrize(
    ("method", "settings", "encoder_moves"),
    [
        ("varibad", {"belief.policy_gradient": False, "policy.inputs": "state sample"}, False),
        ("varibad", {"belief.policy_gradient": True}, True),
        ("rl2", {}, True),
        ("rl2", {"encoder.progress_embedding": 4}, True),
    ],
)
def test_ppo_starts_at_ratio_one_and_trains_the_encoder_only_where_it_should(
    method, settings, encoder_moves
):
    # With no step size for the belief model, only PPO can move the encoder.
    if method == "varibad":
        settings = settings | {"belief.learning_rate": 1e-50}
    once = {"ppo.epochs": 1, "ppo.minibatches": 1, "ppo.clip": 1e-4, "policy.output_gain": 1}
    learner, state, trials = prepared(method, Doors(), settings | once)
    after, metrics = jax.jit(learner.update)(state, trials, KEY)
    assert metrics["policy/clipped"] == 0
    assert not same(after.policy.actor_critic, state.policy.actor_critic)
    assert same(after.policy.belief_model, state.policy.belief_model) != encoder_moves


@pytest.mark.parametrize(
    ("detached", "inputs", "head_moves"),
    [(False, "belief memory", True), (True, "belief sample memory", False), (True, "belief", True)],
)
def test_a_detached_belief_is_left_to_the_elbo_while_ppo_trains_the_memory(
    detached, inputs, head_moves
):
    settings = {"belief.learning_rate": 1e-50, "belief.detached": detached, "policy.inputs": inputs}
    learner, state, trials = prepared("varibad", Doors(), settings)
    before = state.policy.belief_model
    after = jax.jit(learner.update)(state, trials, KEY)[0].policy.belief_model
    assert not same(after.history, before.history)
    assert same(after.posterior, before.posterior) != head_moves


@pytest.mark.parametrize(("method", "crosses"), [("varibad", True), ("memoryless", False)])
def test_a_reward_in_episode_two_reaches_episode_one_only_with_memory(method, crosses):
    learner, state, trials = prepared(method, "gridworld", RAW)
    richer = trials._replace(
        steps=trials.steps._replace(reward=trials.steps.reward.at[:, 16].add(1))
    )
    targets = jax.jit(
        lambda policy, trials, returns: learner.targets(policy, trials, trials, returns)
    )
    before, after = (
        targets(state.policy, t, RunningMeanStd.unit(1)).target for t in (trials, richer)
    )
    expected = 0.9 ** (16 - np.arange(15)) * crosses
    np.testing.assert_allclose((after - before)[0, :15], expected, atol=1e-5)


@pytest.mark.parametrize(("inputs", "bootstraps"), [("state memory", True), ("state clock", False)])
def test_a_time_limit_bootstraps_from_the_true_final_state(inputs, bootstraps):
    learner, state, trials = prepared("rl2", Doors(), RAW | {"policy.inputs": inputs}, count=32)
    policy, ends = state.policy, np.asarray(trials.trial_end)
    last = jax.tree.map(lambda leaf: leaf[ends], (trials.steps, trials.extras.memory))
    percept = Percept(last[0].next_observation)
    no_noise = 0 * policy.noise(jax.random.key(0), percept.observation.shape[:-1])
    final = policy.inputs(jax.vmap(policy.observe)(last[1], last[0]), percept, no_noise)
    value = policy.actor_critic(policy.scaled(final))[1]
    assert last[0].truncated.any() and last[0].terminated.any() and (value != 0).all()
    expected = last[0].reward + 0.9 * value * last[0].truncated * bootstraps
    actual = learner.targets(policy, trials, trials, RunningMeanStd.unit(1)).target[ends]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_ending_an_episode_early_brings_later_rewards_no_closer():
    learner, state, trials = prepared("varibad", Doors(), RAW, count=32)
    steps, ends = trials.steps, np.asarray(trials.steps.episode_end)
    second_starts = np.pad(ends & (ends.cumsum(axis=1) == 1), ((0, 0), (1, 0)))[:, :-1]
    richer = trials._replace(steps=steps._replace(reward=steps.reward + second_starts))
    targets = jax.jit(
        lambda policy, trials, returns: learner.targets(policy, trials, trials, returns)
    )
    before, after = (
        targets(state.policy, t, RunningMeanStd.unit(1)).target for t in (trials, richer)
    )
    assert set(second_starts.argmax(axis=1)) == {2, 3, 4}
    np.testing.assert_allclose((after - before)[:, 0], 0.9**4, atol=1e-5)


def test_an_update_does_not_depend_on_the_scale_of_rewards():
    results = []
    for scale in (1.0, 1024.0, 1 / 1024):
        # The batch that measures the scales is played before they are known, so it is played blind.
        env = Doors(reward_scale=scale)
        learner, state, trials = prepared("varibad", env, count=32, blind_start=True)
        results.append(jax.tree.map(float, jax.jit(learner.update)(state, trials, KEY)[1]))
    assert results[1] == pytest.approx(results[0], rel=1e-3, abs=1e-6)
    assert results[2] == pytest.approx(results[0], rel=1e-3, abs=1e-6)


def test_large_rewards_can_count_by_their_logarithm():
    spec = SimpleNamespace(observation_categories=(0,), action_categories=(0,), task_size=0)
    trials = blank_trials(spec, 4, length=1)
    trials.valid[:] = trials.steps.terminated[:] = True
    trials.steps.reward[:, 0] = 0.001, 1, 100, -100
    config, none = ppo.PPOConfig(logarithmic_above=0.1, normalise_rewards=False), np.zeros((4, 1))
    _, target = ppo.estimate(config, trials, None, none, None, none)
    np.testing.assert_allclose(target[:, 0], [0.01, *np.log([20, 2000, 1 / 2000])], rtol=1e-3)


def test_the_learning_rate_anneals_to_nothing():
    learner, state, trials = prepared(
        "memoryless", Doors(), {"ppo.final_rate": 0, "run.frames": 1000}
    )
    after, _ = jax.jit(learner.update)(state.replace(frames=jnp.float32(1000)), trials, KEY)
    assert same(after.policy.actor_critic, state.policy.actor_critic)


def test_the_hidden_task_does_not_reach_an_update():
    learner, state, trials = prepared("varibad", Doors())
    update = jax.jit(learner.update)
    other = trials._replace(task=-trials.task + 3, task_id=trials.task_id + 1)
    assert same(update(state, trials, KEY)[0].policy, update(state, other, KEY)[0].policy)
