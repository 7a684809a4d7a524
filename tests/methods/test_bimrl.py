"""BIMRL's cell, memories, vision and lookahead, each against another route."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Doors, prepared, same
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import correlate
from scipy.special import log_softmax, softmax

import beliefrl
from beliefrl.methods.bimrl.hebbian import Plasticity
from beliefrl.methods.bimrl.lookahead import LookaheadConfig, ValueModel, futures
from beliefrl.methods.bimrl.recall import Recall, RecallConfig, Slots
from beliefrl.nets.modular import ModularCell, lowest
from beliefrl.nets.normaliser import one_hot_features
from beliefrl.nets.observations import GridEncoder
from beliefrl.rl.episodes import EpisodeGrid

KEY = jax.random.key(0)
FULL = {
    "core.levels": "control value world",
    "recall.episodic": True,
    "recall.hebbian": "elementwise",
    "recall.reconstruction_weight": 0.5,
    "lookahead.targets": "state reward action",
    "belief.policy_gradient": False,
    "belief.beliefs": None,
    "belief.transitions": None,
    "belief.reduction": "sum",
    "ppo.epochs": 1,
    "ppo.minibatches": 1,
    "ppo.clip": 1e-4,
    "policy.output_gain": 1,
}


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.fixture(scope="module")
def full():
    """(learner, state, trials whose episodes differ in length)"""
    learner, state, trials = prepared("bimrl", Doors(), FULL, count=6)
    assert len({tuple(row) for row in np.asarray(trials.steps.episode_end)}) > 2
    return learner, state, jax.device_get(trials)


@given(st.lists(st.integers(0, 3), min_size=5, max_size=5), st.integers(0, 5))
def test_the_lowest_are_those_of_a_stable_sort(scores, count):
    chosen = np.flatnonzero(lowest(np.float32(scores), count))
    assert chosen.tolist() == sorted(np.argsort(scores, kind="stable")[:count])


def perturbed_cell(competes=True):
    cell = ModularCell(np.random.default_rng(0), 5, 6, (4, 8), 3, 10, competes)
    return jax.tree.map(lambda x: x + 0.3 * normal(1, *x.shape), cell)


@jax.jit
def stepped(cell, hidden, x):
    """(which modules rest, the gradient of the new state's size)"""
    gradient = jax.grad(lambda cell: (cell.step(hidden, x)[1] ** 2).sum())(cell)
    return (cell.step(hidden, x)[1] == hidden).reshape(4, 8).all(axis=1), gradient


def test_the_module_that_attends_least_to_the_input_rests_and_gets_no_gradient():
    cell, hidden, rested = perturbed_cell(), normal(0, 32), set()
    for seed in range(8):
        x = normal(seed, 11)
        resting, gradient = stepped(cell, hidden, x)
        keys = cell.to_key(np.stack([x[:5], cell.from_above(x[5:]), np.zeros(5)]))
        on_zeros = [
            softmax(keys @ (h @ q + bias) / 4)[-1]
            for h, q, bias in zip(hidden.reshape(4, 8), cell.to_query, cell.query_bias, strict=True)
        ]
        assert np.flatnonzero(resting).tolist() == [np.argmax(on_zeros)]
        for weights in (gradient.recurrent, gradient.from_input, gradient.query_bias[:, None]):
            assert (np.any(np.asarray(weights), axis=(1, 2)) != resting).all()
        rested.add(int(resting.argmax()))
    assert len(rested) > 2


def test_without_competition_the_input_never_chooses():
    cell, hidden = perturbed_cell(competes=False), normal(0, 32)
    rested = {int(stepped(cell, hidden, normal(seed, 11))[0].argmax()) for seed in range(8)}
    ranks = np.einsum("ms,msk,k->m", hidden.reshape(4, 8), cell.to_query, cell.to_key.bias)
    assert rested == {ranks.argmax()}


@pytest.mark.parametrize("holds", ["output", "outcome"])
def test_untrained_stores_give_back_what_was_written_at_the_same_place(holds):
    config = RecallConfig(
        episodic=True, hebbian="elementwise", holds=holds, kept_share=1, key_size=96
    )
    sizes = {"state": 48, "next_state": 48, "action": 6, "belief": 1, "hidden": 4, "output": 16}
    recall, belief = Recall(np.random.default_rng(0), config, sizes, 6), np.zeros((6, 1))
    step = {"state": normal(0, 6, 48), "next_state": normal(1, 6, 48), "action": np.eye(6)}
    slots = recall.slots(step, belief, normal(2, 6, 16))
    cues = recall.cues(step["state" if holds == "outcome" else "next_state"], belief)
    weights = recall.consolidate(jnp.zeros((96, 16)), slots, np.ones(6), np.ones(6, bool))
    recalled = cues.hebbian @ weights @ slots.lasting_value.T
    for likeness in (recalled, cues.episodic[:, 0] @ slots.key.T):
        assert likeness.argmax(axis=1).tolist() == [*range(6)]


def test_levels_and_decoders_take_settings_of_their_own():
    own = {"core.world.modules": 2, "core.world.active": 1, "core.value.module_size": 3}
    own |= {"lookahead.single_step": "state value", "lookahead.value_reads_reward": True}
    own |= {"lookahead.action_weight": 0.25, "lookahead.weight": 2}
    _, state, trials = prepared("bimrl", Doors(), FULL | own, count=6)
    policy, model = state.policy, state.policy.belief_model
    hidden = trials.extras.memory.core.levels
    assert {k: x.shape[-1] for k, x in hidden.items()} == {"control": 32, "value": 12, "world": 16}
    decoders = policy.world.decoders | {"value": policy.value.decoder}
    assert {k for k, x in decoders.items() if not x.heads} == {"state", "value"}
    assert "reward" in policy.value.decoder.trunk.embedding.layers
    weights = {}

    def note_weights():
        terms = model.losses(policy.normaliser, trials, model.draw(trials, KEY), [policy.world])
        weights.update({name: weight for name, (weight, _) in terms.items()})

    jax.eval_shape(note_weights)
    assert (weights["loss/action_ahead"], weights["loss/state_ahead"]) == (0.5, 2)


@pytest.mark.slow
def test_memories_recall_the_answers_of_the_first_episode(tmp_path):
    run = beliefrl.train("bimrl", "associations", out=tmp_path, frames=150_000, progress=False)
    first, second = beliefrl.evaluate(run, trials=256).episode_returns
    assert first < 2.4 and second > 7


@pytest.mark.parametrize("rule", ["matrix", "elementwise"])
@pytest.mark.parametrize("length", [2, 8])
def test_consolidation_follows_its_rule_on_the_most_used_slots(rule, length):
    config = RecallConfig(episodic=True, hebbian=rule, key_size=5, plasticity=0.05, ceiling=0.7)
    sizes = {"state": 2, "belief": 2, "hidden": 4, "output": 3}
    recall = Recall(np.random.default_rng(0), config, sizes, capacity=8)
    recall = jax.tree.map(lambda x: x + 0.5 * normal(1, *x.shape), recall)
    keys, values, usage = normal(2, 8, 5), normal(3, 8, 3), np.abs(normal(4, 8))
    kept = np.argsort(-usage[:length] / (length - np.arange(length)))[:4]
    k, v, w = keys[kept], values[kept], np.zeros((5, 3))
    a, b = map(np.asarray, (recall.hebbian.plasticity.growth, recall.hebbian.plasticity.decay))
    for _ in range(4):
        if rule == "matrix":
            w = w + 0.05 * (a @ (0.7 - w).T @ k.T @ v - k.T @ k @ w @ b.T)
        else:
            w = w + 0.05 * (a * (0.7 - w) * (k.T @ v) - b * (k.T @ k @ w))
    slots = Slots(keys, values, keys, values)
    actual = recall.consolidate(jnp.zeros((5, 3)), slots, usage, np.arange(8) < length)
    np.testing.assert_allclose(actual, w, atol=1e-5)


def test_the_matrix_rule_s_first_step_has_rank_one():
    rule = Plasticity(np.random.default_rng(0), "matrix", (5, 3), rate=0.5, ceiling=0.1)
    keys, values = normal(0, 4, 5), normal(1, 4, 3)
    expected = 0.5 * 0.1 * np.outer(rule.growth.sum(axis=1), (keys.T @ values).sum(axis=0))
    np.testing.assert_allclose(rule(jnp.zeros((5, 3)), keys, values, steps=1), expected, atol=1e-8)


@pytest.mark.parametrize("attends", [False, True])
def test_vision_matches_scipy_s_correlation(attends):
    vision = GridEncoder(np.random.default_rng(0), (5, 4), 5 * 4 * 3, context=2 * attends)
    state, context = normal(0, 60), normal(1, 2)
    cells = np.asarray(vision.of_cell(state.reshape(5, 4, 3)))
    kernels = np.asarray(vision.of_window.weight).T.reshape(12, 3, 3, 8)
    seen = np.stack([correlate(cells, kernel, "valid").ravel() for kernel in kernels], axis=1)
    read = np.maximum(seen, 0)
    if attends:
        waves = [
            [np.cos(np.pi * u * i / 3) * np.cos(np.pi * v * j / 2) for u in (1, 2) for v in (1, 2)]
            for i in (1, 2, 3)
            for j in (1, 2)
        ]
        queries = np.asarray(vision.to_queries(context)).reshape(4, 8)
        weights = softmax(queries @ np.hstack([seen[:, :4], waves]).T, axis=1)
        read = weights @ np.hstack([seen[:, 4:], waves])
    expected = np.tanh(vision.to_sight(read.ravel()))
    np.testing.assert_allclose(vision.encode(state, [context]), expected, atol=1e-4)


def test_a_grid_s_cells_are_encoded_as_its_entries_would_be():
    raw = np.float32([1, 0.5, 2, 0, -3, 1])
    expected = [0, 1, 5, 0, 0, 1, 1, 0, -30, 0, 1, 0]
    assert one_hot_features(raw, 10 * raw, (2, 0, 3) * 2).tolist() == expected


def changed(before, after):
    fields = ("actor_critic", "belief_model", "control", "recall", "value", "world")
    return {name for name in fields if not same(getattr(before, name), getattr(after, name))}


def test_each_loss_reaches_only_its_own_parts_and_ppo_starts_at_ratio_one(full):
    learner, state, trials = full
    policy = state.policy

    @jax.jit
    def one_by_one(state, trials):
        batch = learner.targets(policy, trials, trials, state.ppo.return_moments)
        return (
            *learner.ppo_update(state, trials, batch, KEY),
            learner.improve_value_level(state, trials, batch, KEY)[0],
            learner.pretrain(state, trials, KEY)[0],
        )

    by_ppo, metrics, by_value, by_belief = one_by_one(state, trials)
    assert changed(policy, by_ppo.policy) == {"actor_critic", "control", "recall"}
    assert changed(policy, by_value.policy) == {"value"}
    assert changed(policy, by_belief.policy) == {"belief_model", "world"}
    assert not same(policy.world.level, by_belief.policy.world.level)
    assert not same(policy.value.level, by_value.policy.value.level)
    assert metrics["policy/clipped"] == 0 and metrics["loss/recall"] > 0
    assert np.isfinite(list(metrics.values())).all()


def test_plasticity_gets_gradient_only_after_a_consolidation(full):
    _, state, trials = full
    episode = trials.extras.memory.clock[..., 1]

    @jax.jit
    @jax.grad
    def gradient(policy, counted):
        return (policy.replay_control(trials)[0] * counted[..., None]).sum()

    first, later = (
        gradient(state.policy, trials.valid & x).recall for x in (episode == 0, episode > 0)
    )
    # The first step of every episode reads an empty store.
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((first, later)))
    assert first.to_key.weight.any()
    assert not any(leaf.any() for leaf in jax.tree.leaves(first.hebbian.plasticity))
    assert all(leaf.any() for leaf in jax.tree.leaves(later.hebbian.plasticity))


def test_a_batch_its_replay_and_each_trial_alone_agree(full):
    _, state, trials = full
    policy, noted = state.policy, trials.extras.memory.core.levels
    replayed, _ = jax.jit(type(policy).replay_control)(policy, trials)
    np.testing.assert_allclose(replayed[trials.valid], noted["control"][trials.valid], atol=1e-5)
    observe = jax.jit(type(policy).observe)
    for row, length in enumerate(trials.valid.sum(axis=1)):
        memory = policy.start()
        for time in range(length):
            for name, hidden in memory.core.levels.items():
                np.testing.assert_allclose(hidden, noted[name][row, time], atol=1e-5)
            step = jax.tree.map(lambda leaf, at=(row, time): leaf[at], trials.steps)
            memory = observe(policy, memory, step)
            assert (memory.core.stores.count == 0) == step.episode_end


def test_the_reconstruction_loss_reads_the_stores_as_they_end():
    config = RecallConfig(episodic=True, hebbian="elementwise", key_size=5)
    recall = Recall(
        np.random.default_rng(0), config, {"state": 2, "belief": 1, "hidden": 4, "output": 3}, 4
    )
    state, belief, output = normal(0, 8, 2), normal(1, 8, 1), normal(2, 8, 3)
    ends, valid = np.isin(np.arange(8), (3, 6)), np.arange(8) < 7
    spec = SimpleNamespace(episodes_per_trial=2, max_episode_steps=4)
    cues, slots = recall.cues(state, belief), recall.slots({"next_state": state}, belief, output)
    _, at_end = jax.jit(Recall.replay)(recall, cues, slots, EpisodeGrid.of(ends, valid, spec))
    read, write, stores = jax.jit(Recall.read), jax.jit(Recall.write), recall.start()
    steps = [jax.tree.map(lambda leaf, t=t: leaf[t], (cues, slots)) for t in range(7)]
    for (cue, slot), ended in zip(steps, ends, strict=False):
        stores = write(recall, stores, slot, read(recall, stores, cue)[1], ended)
    expected = [read(recall, stores._replace(count=jnp.float32(3)), cue)[0] for cue, _ in steps]
    np.testing.assert_allclose(at_end[:7], expected, atol=1e-5)


def predictions(decoder, context, steps):
    """For one context and one run of steps, without any batching."""
    first, *later = ({name: x[None] for name, x in step.items()} for step in steps)
    out = decoder.trunk(context[None], first)[0, 0]
    made, hidden = [out[: decoder.outputs]], jnp.tanh(out[decoder.outputs :])
    for head, step in zip(decoder.heads, later, strict=False):
        hidden, _ = decoder.gru.step(hidden, decoder.embedding(step)[0])
        made.append(head(hidden))
    return made


def runs_of_steps(features, trials, row):
    """(j, the features of steps j to j + 2 as far as the trial goes)"""
    length = trials.valid[row].sum()
    inputs = jax.device_get(features.of_steps(jax.tree.map(lambda x: x[row], trials.steps)))
    steps = [{name: x[j] for name, x in inputs.items()} for j in range(length)]
    return [(j, steps[j : j + 3]) for j in range(length)]


def test_lookahead_losses_equal_a_loop_and_ignore_padding(full):
    _, state, trials = full
    policy = state.policy
    world = jax.tree.map(lambda x: x + 0.2 * normal(0, *x.shape), policy.world)
    lengths = trials.valid.sum(axis=1)
    two = jax.tree.map(lambda leaf: leaf[np.array([lengths.argmin(), lengths.argmax()])], trials)
    draw = policy.belief_model.draw(two, KEY)
    draw = draw._replace(noise=0 * draw.noise)

    @jax.jit
    def losses(world, trials, draw):
        terms = policy.belief_model.losses(policy.normaliser, trials, draw, [world])
        return {name: x for name, (_, x) in terms.items() if name.endswith("ahead")}

    agent, expected = policy.replace(world=world), {}
    observe, predict = jax.jit(lambda *given: agent.observe(*given)), jax.jit(predictions)
    for row in range(2):
        memory, runs = agent.start(), runs_of_steps(policy.normaliser, two, row)
        for t in range(len(runs) + 1):
            context = world.context(agent.belief(memory).mean, memory.core.levels["world"])
            for name, decoder in world.decoders.items():
                for _, steps in runs:
                    made = jax.device_get(predict(decoder, context, steps))
                    for k, (x, step) in enumerate(zip(made, steps, strict=True)):
                        target = step["next_state" if name == "state" else name]
                        loss = (
                            -log_softmax(x) @ target
                            if name == "action"
                            else np.mean((x - target) ** 2)
                        )
                        expected[f"loss/{name}_ahead"] = (
                            expected.get(f"loss/{name}_ahead", 0) + 0.8**k * loss / 2
                        )
            at = (row, t % len(runs))
            memory = observe(memory, jax.tree.map(lambda x, at=at: x[at], two.steps))
    assert jax.tree.map(float, losses(world, two, draw)) == pytest.approx(expected, rel=1e-4)

    def soiled(leaf):
        return np.where(two.valid.reshape(2, -1, *[1] * (leaf.ndim - 2)), leaf, leaf.dtype.type(2))

    assert same(
        losses(world, two._replace(steps=jax.tree.map(soiled, two.steps)), draw),
        losses(world, two, draw),
    )
    doubled = jax.tree.map(
        lambda leaf: jnp.concatenate([leaf, leaf]), (two, draw._replace(key=None))
    )
    assert jax.tree.map(
        float, losses(world, doubled[0], doubled[1]._replace(key=KEY))
    ) == pytest.approx(expected, rel=1e-4)


def test_uniform_action_logits_cost_a_known_amount(full):
    _, state, trials = full
    world, features = jax.tree.map(jnp.zeros_like, state.policy.world), state.policy.normaliser
    ahead = futures(features, trials, np.zeros((6, 1), int), 2)
    errors = jax.jit(type(world).errors)(world, jnp.ones((6, 1, 24)), ahead, features)
    np.testing.assert_allclose(errors["action"], 2.44 * np.log(3), rtol=1e-5)


@pytest.mark.parametrize("kind", ["return", "critic", "clipped_huber"])
def test_value_losses_equal_a_loop(full, kind):
    _, state, trials = full
    features, level = state.policy.normaliser, state.policy.value.level
    model = ValueModel(np.random.default_rng(0), LookaheadConfig(value=kind), level, features.sizes)
    hidden, (returns, critic) = normal(0, 6, 1, 32), 2 * normal(1, 2, 6, 12) * trials.valid[None]
    ahead = futures(features, trials, np.tile(np.arange(12), (6, 1)), 2)
    actual = jax.jit(ValueModel.errors)(model, hidden, ahead, returns, critic)
    row = trials.valid.sum(axis=1).argmin()
    expected, predict = np.zeros(12), jax.jit(predictions)

    def huber(x):
        return x**2 / 2 if abs(x) < 1 else abs(x) - 0.5

    for j, steps in runs_of_steps(features, trials, row):
        for k, (value,) in enumerate(
            jax.device_get(predict(model.decoder, level.output(hidden[row, 0]), steps))
        ):
            target, old = (np.append(x[row], 0)[j + k + 1] for x in (returns, critic))
            near = np.clip(value, old - 0.2, old + 0.2)
            expected[j] += {
                "return": (value - target) ** 2,
                "critic": (value - old) ** 2,
                "clipped_huber": max(huber(value - target), huber(near - target)) / 2,
            }[kind]
    np.testing.assert_allclose(actual[row, 0], expected, rtol=1e-4, atol=1e-6)
