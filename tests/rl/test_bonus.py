"""Bonuses, branches and trimmed batches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Doors, prepared, request, same

from beliefrl.core.trials import joined, with_length
from beliefrl.nets.normaliser import Normaliser
from beliefrl.rl.bonus import Bonus, BonusConfig, Surprise
from beliefrl.training.setup import plan

KEY = jax.random.key(0)
BEBOLD = BonusConfig(kind="bebold")
SMALL = {"run.trials_per_iteration": 8, "ppo.minibatches": 1, "ppo.epochs": 1}


@pytest.fixture(scope="module")
def curious():
    """On Doors, whose observations are real numbers."""
    settings = {"bonus.kind": "curiosity", "core.levels": "control", "recall.episodic": True}
    learner, state, trials = prepared("varibad", Doors(), settings, count=16)
    return learner, state, jax.device_get(trials)


def new_bonus(learner, config=BEBOLD, seed=0):
    return Bonus(np.random.default_rng(seed), config, learner.spec, 1)


def each_step(trials):
    """(row, time, the times of its episode so far)"""
    for row, time in np.argwhere(trials.valid):
        ends = np.flatnonzero(trials.steps.episode_end[row, :time])
        yield row, time, np.arange(ends[-1] + 1 if len(ends) else 0, time + 1)


def test_bebold_pays_once_an_episode_for_each_state(curious):
    learner, state, trials = curious
    features, steps = state.policy.normaliser, trials.steps
    bonus = new_bonus(learner)
    # Noise far below the resolution must not make a state new.
    noisy = steps._replace(next_observation=steps.next_observation + np.float32(1e-5))
    paid = jax.jit(Bonus.bebold)(bonus, features, trials._replace(steps=noisy))
    before, after = (
        np.asarray(bonus.novelty(features.state(x)))
        for x in (steps.observation, noisy.next_observation)
    )
    expected, repeats = np.zeros(paid.shape), 0
    for row, time, so_far in each_step(trials):
        place = steps.next_observation[row, time]
        if place not in steps.observation[row, so_far]:
            expected[row, time] = max(after[row, time] - before[row, time] / 2, 0)
            repeats += expected[row, time] > 0 and place in steps.next_observation[row, : so_far[0]]
    assert repeats and (expected[trials.valid] == 0).any()
    np.testing.assert_allclose(paid[trials.valid], expected[trials.valid], rtol=1e-5)


def test_novelty_falls_where_the_agent_has_been(curious):
    learner, state, trials = curious
    features, bonus = state.policy.normaliser, new_bonus(learner)
    seen, far = features.state(trials.steps.next_observation[trials.valid]), jnp.array([8.0])
    first, step = bonus.novelty(seen).mean(), jax.jit(Bonus.update_rnd)
    for _ in range(30):
        bonus, _ = step(bonus, features, trials, KEY)
    assert bonus.novelty(seen).mean() < min(first, bonus.novelty(far)) / 5


def test_curiosity_is_the_error_times_the_distance_to_the_episode_so_far(curious):
    learner, _, trials = curious
    steps, config = trials.steps, BonusConfig(kind="curiosity", state_error=2, reward_error=3)
    errors = dict(
        zip(("state", "reward"), np.random.default_rng(0).random((2, 16, 12)), strict=True)
    )
    unscaled = Normaliser.create((0,), (3,))
    paid = new_bonus(learner, config).curiosity(unscaled, trials, Surprise(errors, lambda x: x))
    for row, time, so_far in each_step(trials):
        distance = np.abs(steps.observation[row, so_far] - steps.next_observation[row, time]).min()
        error = 2 * errors["state"][row, time] + 3 * errors["reward"][row, time]
        assert paid[row, time] == pytest.approx(error * distance, rel=1e-5)


def test_curiosity_uses_the_belief_before_a_step_and_pays_nothing_for_a_stored_key(curious):
    _, state, trials = curious
    policy, steps = state.policy, trials.steps

    @jax.jit
    def earned(policy, trials):
        surprise = policy.surprise(trials.extras.memory, trials.steps)
        return state.bonus.curiosity(policy.normaliser, trials, surprise), surprise.errors

    paid, errors = earned(policy, trials)
    stayed = (steps.observation == steps.next_observation)[..., 0]
    assert (paid[trials.valid & stayed] == 0).all() and (paid[trials.valid & ~stayed] > 0).all()
    step = policy.normaliser.of_steps(jax.tree.map(lambda x: x[0, :1], steps))
    predicted = policy.belief_model.terms["state"].network(
        policy.belief(policy.start()).mean[None], step
    )[0]
    error = errors["state"][0, 0]
    assert np.isclose(error, ((predicted - step["change"]) ** 2).mean(), rtol=1e-4)


def test_the_bonus_keeps_its_share_at_any_scale_and_fades(curious):
    learner, state, trials = curious
    earned, reward = 1.0 * (np.arange(12) % 2) * np.ones((16, 1)), trials.steps.reward
    config = BonusConfig(kind="curiosity", episodic=False)

    def rewards(reward_scale=1, bonus_scale=1, progress=0):
        scaled = trials._replace(steps=trials.steps._replace(reward=reward_scale * reward))
        bonus, surprise = new_bonus(learner, config), Surprise({"state": bonus_scale * earned})
        _, payment, _ = bonus.intrinsic_reward(
            state.policy.normaliser, scaled, progress, KEY, surprise
        )
        return payment.added_to(scaled).steps.reward

    np.testing.assert_allclose(rewards(), reward + earned * trials.valid / 4, atol=1e-6)
    np.testing.assert_allclose(rewards(1000, 1e-3), rewards(), atol=1e-6)
    np.testing.assert_allclose(rewards(progress=1), reward, atol=1e-6)


def test_only_the_exploration_branch_feels_the_bonus_and_each_keeps_its_own_trials():
    settings = SMALL | {"branches.exploit_share": 0.25, "belief.policy_gradient": False}
    settings |= {
        "core.levels": "control",
        "core.cell": "gru",
        "ppo.clip": 1e-4,
        "policy.output_gain": 1,
    }
    setup = plan("bimrl", Doors(), "default", 0, settings)
    learner, state = setup.learner, setup.learner.init(np.random.default_rng(0))
    batches = [setup.collector.collect(x, request(count)) for x, count in learner.players(state)]
    update, trials = jax.jit(learner.update), joined(batches)
    after, metrics = update(state, trials, KEY)
    other = state.replace(bonus=new_bonus(learner, seed=1))
    with_other_bonus = update(other, trials, KEY)[0]
    assert metrics["policy/clipped"] == metrics["exploitation/policy/clipped"] == 0
    assert set(after.policy.other_branch) == {"actor_critic", "control"}
    assert not same(after.policy.other_branch, state.policy.other_branch)
    assert same(after.policy.other_branch, with_other_bonus.policy.other_branch)
    assert not same(after.policy.control, with_other_bonus.policy.control)
    assert same(after.policy.belief_model, with_other_bonus.policy.belief_model)
    for buffer, batch, size in zip(
        (after.belief.buffer, after.other_buffer), batches, (6, 2), strict=True
    ):
        assert buffer.size == size
        assert same(jax.tree.map(lambda leaf, n=size: leaf[:n], buffer.rows.steps), batch.steps)


@pytest.mark.slow
def test_trimming_padding_changes_no_loss():
    learner, state, trials = prepared("rl2", Doors(max_episode_steps=100), {"bonus.kind": "bebold"})
    short = with_length(trials, int(trials.valid.sum(axis=1).max()))
    assert short.valid.shape[1] < 100 and short.valid.sum() == trials.valid.sum()
    whole, cut = (
        jax.tree.map(float, jax.jit(learner.update)(state, x, KEY)[1]) for x in (trials, short)
    )
    assert cut == pytest.approx(whole, rel=1e-3, abs=1e-6)
