import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from beliefrl.core.trials import Transition
from beliefrl.envs.spec import Spec, describe_actions, describe_observations
from beliefrl.nets.keyed import KeyedMemory, SlotReader
from beliefrl.nets.linear_recurrence import LinearRecurrence
from beliefrl.nets.normaliser import Normaliser
from beliefrl.nets.pooling import Pooling
from beliefrl.nets.sequences import SequenceModel, SideBySide

RNG = np.random.default_rng


@pytest.mark.parametrize(("steps", "cut"), [(1, None), (23, None), (23, 5)])
def test_parallel_scans_give_the_values_and_gradients_of_stepping(steps, cut):
    model = SideBySide(LinearRecurrence(RNG(0), 3, 4, 20), Pooling(RNG(1), 3, 5))
    x, weights = (RNG(2).normal(size=(2, steps, n)).astype(np.float32) for n in (3, 9))

    def measured(unroll):
        def loss(model, x):
            return (weights * (summaries := unroll(model, x, cut))).sum(), summaries

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1), has_aux=True))(model, x))

    for fast, stepped in zip(
        *map(measured, (SideBySide.unroll, SequenceModel.unroll)), strict=True
    ):
        np.testing.assert_allclose(fast, stepped, atol=2e-5)


def test_pooling_ignores_the_order_and_the_recurrence_does_not():
    model = SideBySide(LinearRecurrence(RNG(0), 3, 4, 20), Pooling(RNG(1), 3, 6))
    x = RNG(2).normal(size=(12, 3)).astype(np.float32)
    one, other = jax.jit(SideBySide.unroll)(model, np.stack([x, x[::-1]]))[:, -1]
    np.testing.assert_allclose(one[4:], other[4:], atol=1e-5)
    assert np.abs(one[:4] - other[:4]).max() > 0.1


def keyed(observations, actions, steps):
    spec = Spec(
        observation_space=describe_observations(observations),
        action_space=describe_actions(actions),
        episodes_per_trial=1,
        max_episode_steps=steps,
        task_size=0,
    )
    normaliser = Normaliser.create(spec.observation_categories, spec.action_categories)
    observations.seed(0), actions.seed(0)
    seen, chosen = (
        np.float32([np.ravel(x.sample()) for _ in range(steps + 1)])
        for x in (observations, actions)
    )
    reward, ends = RNG(0).normal(size=steps).astype(np.float32), np.zeros(steps, bool)
    played = Transition(seen[:-1], chosen[:-1], reward, seen[1:], ends, ends)
    return KeyedMemory(RNG(1), spec, normaliser.sizes["state"]), normaliser, played


def recalled_along(memory, normaliser, played, after=False):
    batch = jax.tree.map(lambda x: x[None], played)
    return jax.jit(lambda: memory.recall_along(normaliser, batch, after))()[:, 0].swapaxes(0, 1)


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (spaces.Discrete(1), spaces.MultiDiscrete([2, 3])),
        (spaces.MultiDiscrete([2, 3]), spaces.Discrete(3)),
        (spaces.Box(-1, 1, (2,)), spaces.Discrete(2)),
        (spaces.MultiDiscrete([3] * 6), spaces.Discrete(6)),
    ],
)
def test_keyed_slots_are_the_same_in_blocks_as_step_by_step(observations, actions):
    memory, normaliser, played = keyed(observations, actions, 70)

    def step(tables, at):
        written = memory.write(tables, normaliser, at)
        before = memory.recall(tables, normaliser, at.observation)
        return written, (before, memory.recall(written, normaliser, at.next_observation))

    stepped = jax.lax.scan(step, memory.start(), played)[1]
    assert stepped[0].shape[1] == memory.size
    for after in (False, True):
        found = recalled_along(memory, normaliser, played, after)
        np.testing.assert_allclose(found, stepped[after], atol=1e-5)


def test_a_slot_holds_the_count_and_the_shrunk_mean_of_its_own_state_and_action():
    memory, normaliser, played = keyed(spaces.Discrete(4), spaces.Discrete(3), 60)
    last = recalled_along(memory, normaliser, played)[-1]
    here = played.observation[:-1, 0] == played.observation[-1, 0]
    for action in range(3):
        rewards = played.reward[:-1][here & (played.action[:-1, 0] == action)]
        expected = [2 / (1 + len(rewards)) - 1, rewards.sum() / (1 + len(rewards))]
        np.testing.assert_allclose(last[:2, action], expected, atol=1e-5)


def test_the_reader_treats_all_actions_alike():
    reader, slots, context = SlotReader(RNG(0), 5, 2), RNG(1).normal(size=(5, 7)), jnp.ones(2)
    reader = eqx.tree_at(
        lambda x: x.to_score, reader, jnp.linspace(-0.1, 0.1, len(reader.to_score))
    )
    order = RNG(2).permutation(7)
    (scores, overview), (shuffled, same) = (reader(x, context) for x in (slots, slots[:, order]))
    assert np.ptp(scores) > 0.01
    np.testing.assert_allclose(scores[order], shuffled, atol=1e-5)
    np.testing.assert_allclose(overview, same, atol=1e-6)
