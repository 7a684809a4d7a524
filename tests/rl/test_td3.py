"""The equations and the replay of DrQ-v2 and MQL."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import request, same
from hypothesis import given
from hypothesis import strategies as st
from screens import PIXELS, dots

from beliefrl.core.policy import Percept
from beliefrl.envs.images import find_parts, picture_shape
from beliefrl.envs.spaces import shrink_images
from beliefrl.envs.spec import Spec, describe_actions, describe_observations
from beliefrl.errors import UsageError
from beliefrl.logs.given_episodes import as_trial
from beliefrl.methods.drqv2 import DRQV2
from beliefrl.methods.mql import (
    MQL,
    effective_share,
    fit_classifier,
    odds_of_new,
    onto_chances,
    proximal_weight,
)
from beliefrl.nets.convolution import random_shift
from beliefrl.nets.gru import GRU, fast_last_summary
from beliefrl.nets.sequences import last_summary
from beliefrl.nets.window_encoder import EncodedWindow
from beliefrl.rl.algorithm import Stage
from beliefrl.rl.replay import Replay
from beliefrl.rl.td3 import Proximal, perturbed
from beliefrl.settings.tree import override
from beliefrl.store.agents import policy_hash
from beliefrl.training.setup import plan

KEY, NOW = jax.random.key(0), Stage(0.0, 0.2)


def learner_for(observations, settings, method=MQL, actions=1, bounds=(-1, 1)):
    spec = Spec(
        observation_space=describe_observations(observations),
        action_space=describe_actions(spaces.Box(*bounds, (actions,))),
        episodes_per_trial=2,
        max_episode_steps=15,
        task_size=0,
    )
    return method.build(override(method.defaults(spec), settings), spec)


def counting(learner, lengths, terminated=False, rewards=None):
    """A trial whose observations count up, with a gap of 100 between episodes."""
    episodes = [
        {
            "observations": 100.0 * number + np.arange(length + 1)[:, None],
            "actions": np.zeros((length, 1)),
            "rewards": np.ones(length) if rewards is None else rewards[:length],
            "terminated": terminated,
        }
        for number, length in enumerate(lengths)
    ]
    return as_trial(episodes, learner.spec)


LINE = spaces.Box(-np.inf, np.inf, (1,))


def test_every_shift_is_one_of_the_81_padded_crops_and_all_occur():
    image = np.random.default_rng(0).integers(256, size=(12, 10, 6), dtype=np.uint8)
    padded = np.pad(image, ((4, 4), (4, 4), (0, 0)), "edge")
    crops = {padded[y : y + 12, x : x + 10].tobytes() for y in range(9) for x in range(9)}
    shifted = np.asarray(random_shift(np.repeat(image[None], 1500, axis=0), 4, KEY))
    assert len(crops) == 81 and {one.tobytes() for one in shifted} == crops


def test_a_clamped_action_still_has_a_gradient_of_one():
    action, slope = jax.value_and_grad(perturbed)(jnp.float32(0.9), jnp.float32(5), 0.3)
    assert 0.9999 < action < 1 and slope == 1
    assert perturbed(jnp.float32(0.1), jnp.float32(-5), 0.3) == pytest.approx(-0.2)


@pytest.mark.parametrize(
    ("start", "terminated", "expected"),
    [(0, True, 12.67309), (13, True, 1.99), (13, False, 11.791)],
)
def test_n_step_targets_stop_at_a_terminal_and_pass_a_time_limit(start, terminated, expected):
    learner = learner_for(LINE, {"td.normalise_rewards": False, "context.steps": 0})
    replay, nets = learner.new_replay(), learner.init(np.random.default_rng(0)).networks
    replay.add(counting(learner, [15, 15], terminated))
    nets = nets.replace(target_critic=lambda seen, action: jnp.array([[10.0], [17.0]]))
    target = learner.algorithm.target(nets, replay.batch(np.array([start]), 3, 0.99), KEY, NOW)
    assert target[0] == pytest.approx(expected, rel=1e-6)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 3), st.integers(1, 4))
def test_the_replay_agrees_with_a_plain_loop_even_after_it_wraps(lengths, repeat, count):
    settings = {"acting.repeat": repeat, "context.steps": 2, "replay.rows": 23}
    learner, rewards = learner_for(LINE, settings), np.arange(1.0, 10) ** 2
    replay = learner.new_replay()
    for _ in range(8):
        replay.add(counting(learner, lengths, rewards=rewards))
    steps = replay.batch(replay.draw(np.random.default_rng(0), 64), count, 0.5)
    rows = [
        100 * number + time
        for number, length in enumerate(lengths)
        for time in [*range(0, length, repeat), length]
    ]
    for now, reward, discount, following in zip(
        *(
            zip(steps.inputs.vector[..., 0], steps.inputs.present, strict=True),
            steps.reward,
            steps.discount,
            steps.next_inputs.vector[:, -1, 0],
        ),
        strict=True,
    ):
        episode, time = divmod(int(now[0][-1]), 100)
        stop = min(lengths[episode], time + count * repeat)
        assert time < stop and following == 100 * episode + stop
        assert reward == sum(rewards[t] * 0.5 ** ((t - time) // repeat) for t in range(time, stop))
        assert discount == 0.5 ** -((time - stop) // repeat)
        assert now[0][now[1] > 0].tolist() == rows[: rows.index(now[0][-1]) + 1][-3:]


def test_the_replay_is_hardly_larger_than_its_images():
    learner = learner_for(spaces.Box(0, 255, (84, 84, 3), np.uint8), {}, DRQV2, actions=6)
    assert learner.config.pixels.stack == 3
    assert Replay.row_bytes(learner.layout) < 1.01 * 84 * 84 * 3


@pytest.mark.parametrize(
    ("space", "stored"),
    [
        (spaces.Box(0, 255, (16, 20, 6), np.uint8), lambda x: x),
        (spaces.Box(0, 255, (6, 16, 20), np.uint8), lambda x: x.transpose(2, 0, 1)),
        (spaces.Box(0, 255, (2, 16, 20, 3), np.uint8), lambda x: np.stack(np.split(x, 2, -1))),
        (spaces.Box(-1, 1, (16, 20, 6)), lambda x: x / 127.5 - 1),
    ],
)
def test_images_in_any_usual_form_become_the_same_bytes(space, stored):
    image = np.random.default_rng(0).integers(256, size=(16, 20, 6))
    (part,) = find_parts(describe_observations(space))
    assert (part.picture(stored(image).astype(np.float32).ravel(), np) == image).all()


def test_a_mask_is_read_at_full_contrast_beside_a_colour_image():
    parts = {
        "mask": spaces.Box(0, 1, (64, 64), np.uint8),
        "rgb": spaces.Box(0, 255, (64, 64, 3), np.uint8),
    }
    images = find_parts(shrink_images(describe_observations(spaces.Dict(parts)), 42))
    assert picture_shape(images) == (42, 42, 4) and images[0].shades == (0, 1)


def test_a_context_skips_its_padding():
    rng = np.random.default_rng(0)
    gru, x = GRU(rng, 3, 4, 5), jnp.asarray(rng.normal(size=(3, 5, 3)), jnp.float32)
    present = np.arange(5)[None] >= np.array([[0], [3], [5]])
    expected = np.zeros((3, 4), np.float32)
    for row, time in np.argwhere(present):
        expected[row] = gru.step(expected[row], x[row, time])[0]
    for last in (last_summary, fast_last_summary):
        np.testing.assert_allclose(last(gru, x, present), expected, atol=1e-6)


def test_pooled_rows_have_no_order_and_a_repeated_action_has_a_gradient():
    parts = spaces.Dict(poses=spaces.Box(-9, 9, (4, 3)), past=spaces.Box(-1, 1, (3, 5)))
    settings = {"inputs.pooled": "poses", "inputs.past_actions": "past", "context.steps": 0}
    learner = learner_for(parts, settings | {"inputs.action_groups": "3 2"}, actions=5)
    rng = np.random.default_rng(0)
    state = learner.init(rng)
    policy, critic = learner.policy(state), state.networks.critic
    past, poses = rng.uniform(-1, 1, (3, 5)), rng.normal(size=(4, 3))

    def seen(poses):
        observation = jnp.asarray(np.append(poses, past), jnp.float32)
        return policy.encoder(policy.window(policy.start(), observation))

    action = jnp.asarray(past[-1:], jnp.float32)
    value = critic(seen(poses), action)
    np.testing.assert_allclose(critic(seen(poses[::-1]), action), value, atol=1e-6)
    assert not np.allclose(critic(seen(poses + 1), action), value, atol=1e-4)
    distances = critic.context(seen(poses), action)[0, :18].reshape(3, 6)[:, 5]
    norms = [np.linalg.norm(x, axis=1) for x in np.split(past - past[-1], [3], axis=1)]
    np.testing.assert_allclose(distances, np.mean(norms, axis=0), atol=1e-5)
    assert np.isfinite(jax.grad(lambda a: critic(seen(poses), a).sum())(action)).all()


def test_the_critic_compares_past_actions_on_the_scale_of_the_action():
    parts = spaces.Dict(past=spaces.Box(0, 10, (3, 1)))
    settings = {"inputs.past_actions": "past", "context.steps": 0}
    learner = learner_for(parts, settings, bounds=(0, 10))
    state = learner.init(np.random.default_rng(0))
    policy = learner.policy(state)
    seen = policy.encoder(policy.window(policy.start(), jnp.array([0.0, 5.0, 10.0])))
    distances = state.networks.critic.context(seen, jnp.ones((1, 1)))[0, 1::2]
    np.testing.assert_allclose(distances, [2, 1, 0], atol=1e-5)


def test_inertia_keeps_a_share_of_the_newest_action_and_shrinks_the_noise():
    parts = spaces.Dict(past=spaces.Box(-1, 1, (3, 5)), place=spaces.Box(-1, 1, (2,)))
    settings = {"inputs.past_actions": "past", "inputs.action_groups": "3 2", "context.steps": 0}
    settings |= {"acting.random_frames": 0, "acting.noise": 0.1}
    rng = np.random.default_rng(0)
    past, noise = rng.uniform(-1, 1, (3, 5)), jnp.asarray(rng.normal(size=5), jnp.float32)
    percept = Percept(jnp.asarray(np.append(past, [0, 0]), jnp.float32))

    def policy_with(changes):
        learner = learner_for(parts, settings | changes, actions=5)
        return learner.policy(learner.init(np.random.default_rng(0)))

    def action(changes):
        return (policy := policy_with(changes)).act(policy.start(), percept, noise)[0]

    kept = np.array([0.9, 0.9, 0.9, 0.25, 0.25])
    expected = kept * past[-1] + (1 - kept) * action({})
    np.testing.assert_allclose(action({"inputs.inertia": "0.9 0.25"}), expected, atol=1e-6)
    with pytest.raises(UsageError, match="one share for each action group: 2"):
        action({"inputs.inertia": "0.9"})
    assert len({policy_hash(policy_with({"inputs.inertia": x})) for x in ("0.9 0", "0.8 0")}) == 2
    steady = {"inputs.inertia": "0.9 0.25"}
    for missing in ({"inputs.past_actions": "none"}, {"inputs.ignored": "past"}):
        with pytest.raises(UsageError, match=r"needs inputs\.past_actions"):
            action(steady | missing)
    learner = learner_for(parts, settings | steady, actions=5)
    wide = describe_actions(spaces.Box(-2, 2, (5,)))
    with pytest.raises(UsageError, match="from -1 to 1"):
        learner.config.layout(dataclasses.replace(learner.spec, action_space=wide))


@pytest.fixture(scope="module")
def played():
    """(learner, state, trials, replay) with images, a context and repeated actions."""
    setup = plan("drqv2", dots(), "default", 0, PIXELS | {"acting.random_frames": 0})
    learner = setup.learner
    state, replay = learner.init(np.random.default_rng(0)), learner.new_replay()
    trials = setup.collector.collect(learner.policy(state), request(4, tasks=2))
    setup.close()
    replay.add(trials)
    return learner, jax.jit(learner.measure)(state, trials, KEY)[0], trials, replay


def test_acting_and_replay_see_the_same_at_every_decision(played):
    learner, state, trials, replay = played
    policy = learner.policy(state)
    assert trials.steps.terminated.any() and trials.steps.truncated.any()

    @jax.jit
    def summary(window):
        return policy.actor.context.summary(policy.encoder(window))

    observe, window, acted = eqx.filter_jit(policy.observe), eqx.filter_jit(policy.window), []
    act = jax.jit(lambda memory, x: policy.act(memory, Percept(x), jnp.ones(1))[0])
    for trial, length in enumerate(trials.valid.sum(axis=1)):
        memory = policy.start()
        for time in range(length):
            step = jax.tree.map(lambda leaf, at=(trial, time): leaf[at], trials.steps)
            if memory.held_for:
                assert (
                    act(memory, step.observation)
                    == step.action
                    == trials.steps.action[trial, time - 1]
                )
            else:
                acted.append(summary(window(memory, step.observation)))
            memory = observe(memory, step)
    for name, replayed in summary(replay.window(replay.decisions())).items():
        np.testing.assert_allclose(np.concatenate([x[name] for x in acted]), replayed, atol=1e-4)
        assert np.ptp(replayed, axis=0).max() > 0.1


def test_each_loss_moves_only_its_own_networks(played):
    learner, state, _, replay = played
    nets, batch = state.networks, replay.batch(replay.decisions()[:8], 3, 0.99)

    @jax.jit
    def both(nets):
        judged, seen, _ = learner.algorithm.improve_critic(nets, batch, batch.reward, KEY, NOW)
        return judged, learner.algorithm.improve_actor(nets, seen, KEY, NOW)

    names = ("encoder", "critic", "actor", "target_critic")
    changed = [
        [x for x in names if not same(getattr(new, x), getattr(nets, x))] for new in both(nets)
    ]
    assert changed == [["encoder", "critic"], ["actor"]]


def test_a_blind_actor_ignores_images_until_its_trunk_may_learn():
    settings = {"pixels.blind_frames": 9, "pixels.stack": 1, "pixels.channels": 2}
    learner = learner_for(
        spaces.Dict(image=spaces.Box(0, 255, (16, 16), np.uint8), x=LINE), settings, DRQV2
    )
    rng = np.random.default_rng(0)
    nets = learner.init(rng).networks
    seen = EncodedWindow(jnp.asarray(rng.normal(size=(4, 2)), jnp.float32), jnp.ones((4, 1)), {})
    improve = jax.jit(learner.algorithm.improve_actor)
    blind, seeing = (
        improve(nets, seen, KEY, Stage(0.0, trunk_learns=x)).actor(seen) for x in (0.0, 1.0)
    )
    assert np.ptp(blind) == 0 < np.ptp(seeing) and blind[0] != nets.actor(seen)[0]


@pytest.mark.parametrize("weight", [0, 0.1])
def test_the_penalty_brings_a_saturated_actor_back(weight):
    learner = learner_for(LINE, {"context.steps": 0, "td.saturation": weight})
    nets = learner.init(np.random.default_rng(0)).networks
    # An indifferent critic: Adam would magnify even the rounding error in a flat tanh's slope.
    nets = nets.replace(critic=jax.tree.map(jnp.zeros_like, nets.critic))
    stuck = eqx.tree_at(lambda x: x.network.layers[-1].bias, nets.actor, jnp.array([20.0]))
    seen = EncodedWindow(None, jnp.ones((4, 1)), {})
    improve = jax.jit(learner.algorithm.improve_actor)
    moved = improve(nets.replace(actor=stuck), seen, KEY, NOW).actor
    assert (moved.unsquashed(seen) < stuck.unsquashed(seen)).all() == bool(weight)


def test_td3_moves_its_actor_and_targets_only_at_every_second_update():
    learner = learner_for(LINE, {"context.steps": 0, "td.target_rate": 0.25})
    replay, start = learner.new_replay(), learner.init(np.random.default_rng(0)).networks
    replay.add(counting(learner, [9]))
    update, batch = jax.jit(learner.algorithm.step), replay.batch(np.arange(9), 1, 0.9)
    first = update(start, batch, KEY, NOW)[0]
    assert same((first.actor, first.target_critic), (start.actor, start.target_critic))
    second = update(first, batch, KEY, NOW)[0]
    for name in ("actor", "critic"):
        old, new, slow = (
            jax.tree.leaves(x)[0]
            for x in (
                getattr(start, name),
                getattr(second, name),
                getattr(second, f"target_{name}"),
            )
        )
        assert not np.array_equal(old, new)
        np.testing.assert_allclose(slow, 0.75 * old + 0.25 * new, atol=1e-6)


def test_propensity_weights_and_their_effective_size():
    logits = jnp.array([-3.0, 0, 1, 3])
    odds = odds_of_new(logits, 1)
    np.testing.assert_allclose(odds, [np.e, 1, 1 / np.e, 0], rtol=1e-6)
    pull = proximal_weight(effective_share(odds))
    assert pull == pytest.approx(0.5103, abs=1e-4)
    assert proximal_weight(effective_share(jnp.ones(4))) == pytest.approx(0.1)
    mapped = onto_chances(odds, logits)
    np.testing.assert_allclose(mapped[::3], 1 / (1 + np.exp([-3, 3])), rtol=1e-5)


def test_the_classifier_finds_the_ratio_of_two_gaussians():
    rng = np.random.default_rng(0)
    weights, bias = fit_classifier(*rng.normal([[[0]], [[1]]], 1, (2, 40_000, 1)), 1.0)
    np.testing.assert_allclose([weights[0], bias], [-1, 0.5], atol=0.03)


def test_a_row_without_weight_changes_no_gradient_and_the_anchor_pulls():
    learner = learner_for(LINE, {"context.steps": 2, "td3.delay": 1, "td.normalise_rewards": False})
    replay, nets = learner.new_replay(), learner.init(np.random.default_rng(0)).networks
    replay.add(counting(learner, [9]))
    anchor = jax.tree.map(lambda x: x + 1, nets)
    frozen = dataclasses.replace(learner.algorithm.td, learning_rate=0)
    algorithm = dataclasses.replace(learner.algorithm, td=frozen)

    @jax.jit
    def gradients(rows, pull):
        proximal = Proximal(jnp.array([2.7, 1, 0.4, 0]), pull, anchor)
        moved = algorithm.step(nets, rows, KEY, Stage(0.0, proximal=proximal))[0]
        # After one step, Adam's first moment is a tenth of the gradient.
        return 10 * jnp.concatenate(
            [x.ravel() for x in jax.tree.leaves((moved.actor_adam.mu, moved.critic_adam.mu))]
        )

    plain, weightless, weighted = (
        gradients(replay.batch(np.array(rows), 1, 0.9), 0.0)
        for rows in ([0, 1, 2, 3], [0, 1, 2, 8], [0, 1, 8, 3])
    )
    assert (plain == weightless).all() and not np.allclose(plain, weighted, atol=1e-3)
    pulled = gradients(replay.batch(np.arange(4), 1, 0.9), 0.25)
    np.testing.assert_allclose(pulled - plain, -0.5, atol=1e-4)
