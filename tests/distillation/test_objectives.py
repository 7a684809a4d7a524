import itertools
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import same
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from beliefrl import UsageError
from beliefrl.core.policy import Percept
from beliefrl.core.trials import blank_trials
from beliefrl.distillation import paths, relaxations
from beliefrl.distillation.bit_models import Autoregressive, LabelsThenBits
from beliefrl.distillation.controller import Blueprint, signed_digits
from beliefrl.distillation.learner import Distiller, codes_of
from beliefrl.distillation.mixture import Mixture, MixtureConfig, soft_clip
from beliefrl.distillation.priorities import Priorities
from beliefrl.distillation.teaching import configured
from beliefrl.distillation.unrolling import network_model
from beliefrl.envs.spec import Spec, describe_actions, describe_observations
from beliefrl.methods.registry import built_in, preset_config
from beliefrl.rl.buffer import Buffer
from beliefrl.rl.optimiser import Adam, Tracked, adam_state, descend_tracking
from beliefrl.settings.tree import override
from beliefrl.verify.labels import Labels

RNG = np.random.default_rng
SMALL = {"latent.bits": 2, "latent.layers": [16], "latent.encoder_layers": [8]}
SMALL |= {"replay.capacity": 2048, "steps.batch_moves": 64, "steps.learning_rate": 0.02}


def distiller(objective, actions, episodes=1, steps=1, **settings):
    spec = Spec(
        observation_space=describe_observations(spaces.Box(-9, 9, (1,))),
        action_space=describe_actions(actions),
        episodes_per_trial=episodes,
        max_episode_steps=steps,
        task_size=0,
    )
    config = override(built_in("distill")[objective].defaults(spec), SMALL | settings)
    blueprint = Blueprint(config, spec, Labels(expressions={"right": "obs[0] > 0"}))
    return Distiller(built_in("distill")[objective].objective(blueprint), None)


def coin_tosses(learner, values):
    """One step from 0 to the side that the action names, by a teacher that tosses a coin."""
    trials, side = blank_trials(learner.objective.blueprint.spec, 256), np.arange(256) % 2
    trials.valid[:] = trials.steps.terminated[:] = True
    trials.steps.action[:, 0, 0] = np.array(values)[side]
    trials.steps.next_observation[:, 0, 0] = trials.steps.reward[:, 0] = 2 * side - 1
    return trials


def trained(learner, trials, **options):
    first = learner.init(RNG(0))
    state, metrics = jax.jit(lambda *x: learner.update(*x, **options))(
        first, trials, jax.random.key(0)
    )
    assert all(np.isfinite(value) for value in metrics.values())
    return first.student, state


@pytest.mark.parametrize(
    "model", [LabelsThenBits(RNG(0), 2, [8], 1, 3), Autoregressive(RNG(0), 2, [8], 3)]
)
def test_transition_rows_sum_to_one_and_are_what_is_drawn(model):
    model, context = jax.tree.map(lambda x: 2.5 * x, model), np.array([[0.5, -1]], np.float32)
    codes = np.array([*itertools.product((0, 1), repeat=3)], np.float32)
    chances = np.exp(
        relaxations.bernoulli_log_prob(codes, model.logits(context.repeat(8, axis=0), codes))
    )
    drawn = model.sample(context, RNG(1).logistic(size=(20_000, 1, 3)), lambda x: 1.0 * (x > 0))
    assert chances.sum() == pytest.approx(1, abs=1e-5)
    shares = np.bincount(np.array(drawn[:, 0]).astype(int) @ [4, 2, 1], minlength=8) / 20_000
    np.testing.assert_allclose(shares, chances, atol=0.012)


@pytest.mark.parametrize("temperature", [0.3, 2.0])
def test_relaxed_bits_are_logistic_at_any_temperature(temperature):
    u = np.linspace(0, 60, 20_001)
    log_density = relaxations.concrete_log_density(u[:, None], np.array([[0.7]]), temperature)
    expected = stats.logistic.logpdf(u, 0.7 / temperature, 1 / temperature)
    np.testing.assert_allclose(log_density, expected, rtol=1e-4, atol=1e-5)
    assert integrate.trapezoid(np.exp(log_density), u) == pytest.approx(
        special.expit(0.7), abs=1e-4
    )


def test_the_marginal_entropy_and_the_density_of_choices_match_other_routes():
    logits, u = RNG(0).normal(size=(2, 5, 3))
    slope = special.expit(u) * special.expit(-u)
    each = (stats.logistic.pdf(u[:, None], logits[None] / 0.5, 2) / slope[:, None]).prod(axis=-1)
    expected = -np.log(each.mean(axis=1)).mean()
    assert relaxations.marginal_entropy(u, logits, 0.5) == pytest.approx(expected, rel=1e-4)
    # With two choices, the difference of the coordinates is a relaxed bit.
    y, own = special.log_softmax(u[:, :2], axis=-1), logits[:, :2]
    expected = stats.logistic.logpdf(y[:, 0] - y[:, 1], (own[:, 0] - own[:, 1]) / 0.5, 2)
    np.testing.assert_allclose(relaxations.choice_log_density(y, own, 0.5), expected, rtol=1e-4)


def test_a_full_mixture_is_a_density_with_the_mean_that_it_states():
    config = MixtureConfig(components=2, full_covariance=True, min_scale=0.3, max_scale=0.9)
    mixture = jax.tree.map(lambda x: 1.7 * x, Mixture(RNG(3), config, [1, 4, 2]))
    grid = np.stack(np.meshgrid(*[np.linspace(-10, 10, 201)] * 2), -1).reshape(-1, 2)
    mass = np.exp(jax.jit(mixture.__class__.log_prob)(mixture, np.ones((len(grid), 1)), grid)) / 100
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(mass @ grid, mixture.mean(np.ones(1)), atol=1e-3)


def added(buffer, priorities, rows, kept):
    return buffer.add(rows, kept), priorities.of_new(buffer.places_for(kept))


@cache
def filled_buffer():
    empty = jax.device_put((Buffer.empty(np.zeros(8)), Priorities.empty(8)))
    return added(*empty, jnp.arange(6.0), jnp.arange(6) != 2)


def test_full_importance_weights_undo_the_priorities():
    buffer, even = filled_buffer()
    priorities = even.by_bucket(jnp.arange(5), jnp.array([[0], [0], [0], [0], [1]]) > 0)
    np.testing.assert_allclose(priorities.priority, [1.25] * 4 + [5, 0, 0, 0])
    places, weights = priorities.draw(jax.random.key(0), (1, 40_000), 1.0, 1.0)
    values = np.asarray(buffer.rows)[places]
    assert values.mean() == pytest.approx((2 + 5) / 2, abs=0.03)
    assert np.average(values, weights=weights) == pytest.approx(13 / 5, abs=0.03)


def test_loss_priorities_ignore_a_shift_and_new_rows_replace_the_oldest():
    places, losses = jnp.arange(5)[None], jnp.array([[1.0, 2, 3, 4, 5]])
    buffer, even = filled_buffer()
    one, other = (even.by_loss(places, losses + shift) for shift in (0, -50))
    np.testing.assert_allclose(one.priority[:5], 10 * special.expit([-5, -2.5, 0, 2.5, 5]), 1e-5)
    np.testing.assert_allclose(one.priority, other.priority, rtol=1e-4)
    buffer, later = added(buffer, one, jnp.arange(6.0) + 10, jnp.arange(6) > 1)
    np.testing.assert_array_equal(buffer.rows, [15, 1, 3, 4, 5, 12, 13, 14])
    assert later.priority[0] == one.priority.max()


def test_paths_visit_every_observation_and_then_the_reset_state():
    learner = distiller("imitation", spaces.Discrete(2), 2, 2, **{"latent.stack": 2})
    trials = blank_trials(learner.objective.blueprint.spec, 4000)
    steps, student = trials.steps, learner.init(RNG(0)).student
    trials.valid[:, :3], steps.terminated[:, 0], steps.truncated[:, 2] = True, True, True
    steps.observation[:, :3, 0], steps.next_observation[:, :3, 0] = [1, -3, 4], [2, 4, -5]
    steps.reward[:, :3] = [7, 8, 9]

    def made(student, trials):
        visited = student.paths(trials)
        return visited, *paths.moves(visited, 0.75, jax.random.key(0))

    visited, moves, valid = jax.device_get(jax.jit(made)(student, trials))
    stacked = [[1, 1], [1, 2], [-3, -3], [-3, 4], [4, -5], [0, 0], [0, 0]]
    np.testing.assert_array_equal(visited.state[0], stacked)
    right_end_reset = [[1, 1, 0, 1, 0, 0, 0], [0, 1, 0, 0, 1, 0, 0], [0, 0, 0, 0, 0, 1, 1]]
    np.testing.assert_array_equal(visited.labels[0].T, right_end_reset)
    np.testing.assert_array_equal(visited.reward[0], [7, 0, 8, 9, 0, 0, 0])
    # Five states are what one episode of T = 4 actions has: the share is 4 / (T + 5).
    assert moves.origin.is_reset[valid].mean() == pytest.approx(4 / 9, abs=0.01)
    leaving = valid & moves.origin.is_reset & (moves.next_labels[:, -1] == 0)
    assert moves.next_state[leaving].tolist() == [[1, 1]] * 4000


@pytest.mark.parametrize("objective", ["imitation", "vae"])
def test_both_rows_are_recovered_from_a_teacher_that_tosses_a_coin(objective):
    settings = {"steps.updates": 600} | ({"vae.rate_growth": 0.1} if objective == "vae" else {})
    learner = distiller(objective, spaces.Discrete(2), **settings)
    student = trained(learner, coin_tosses(learner, [0, 1]))[1].student
    start = int(student.embed(student.start(), jnp.zeros(1))[1:] @ np.array([8, 16]))
    found = network_model(student, learner.objective, np.array([start]), (-1, 1))
    rows = 2 * np.searchsorted(found.codes, start) + np.arange(2)
    going_right = found.decisions.transitions[rows] @ found.chain.labels["right"]
    np.testing.assert_allclose(going_right, [0, 1], atol=0.05)
    np.testing.assert_allclose(found.decisions.rewards[rows], [-1, 1], atol=0.15)


@pytest.mark.parametrize(
    ("objective", "settings"),
    [
        ("imitation", {"replay.priorities": "bucket"}),
        ("vae", {"replay.priorities": "loss", "decoder.full_covariance": True}),
        ("wae", {}),
    ],
)
def test_two_latent_actions_stand_for_a_teacher_that_plays_two(objective, settings):
    settings = settings | {"latent.actions": 2, "steps.updates": 1000, "steps.learning_rate": 0.004}
    learner = distiller(objective, spaces.Box(-2, 2, (1,)), **settings)
    student = trained(learner, coin_tosses(learner, [-0.5, 0.5]))[1].student
    bits = student.embed(student.start(), jnp.zeros(1))
    decoded = sorted(float(student.action(bits, choice)[0]) for choice in jnp.eye(2))
    np.testing.assert_allclose(decoded, [-0.5, 0.5], atol=0.1)


def test_the_bits_tell_apart_continuous_actions_that_differ_little():
    settings = {"latent.bits": 4, "latent.encoder_layers": [32]}
    settings |= {"steps.updates": 1000, "steps.learning_rate": 0.004}
    learner = distiller("imitation", spaces.Box(-1, 1, (1,)), **settings)
    trials, places = coin_tosses(learner, [0, 0]), np.linspace(1, 2, 256, dtype=np.float32)
    trials.steps.observation[:, 0, 0], trials.steps.action[:, 0, 0] = places, 0.3 * places
    student = trained(learner, trials)[1].student
    act = jax.vmap(lambda x: student.act(student.start(), Percept(x), jnp.zeros(7))[0])
    error = act(places[:, None])[:, 0] - 0.3 * places
    # If the bits died out, the one action left would miss by 0.3 / sqrt(12) = 0.087.
    assert np.sqrt(np.mean(error**2)) < 0.06


@given(st.lists(st.floats(-1.5, 1.5), min_size=2, max_size=2))
def test_digits_spell_each_entry_to_within_their_last_place(values):
    settings = {"latent.quantised": True, "latent.bits": 7}
    blueprint = distiller("imitation", spaces.Box(-1, 1, (2,)), **settings).objective.blueprint
    spelled = signed_digits(np.float32(values), 7) @ blueprint.place_values()
    assert (np.abs(spelled - np.clip(values, -1, 1)) <= np.array([1 / 16, 1 / 8]) + 1e-6).all()


def test_a_quantised_controller_follows_finely_and_its_networks_are_judged():
    settings = {"latent.quantised": True, "latent.bits": 7, "latent.encoder_layers": [32]}
    settings |= {"steps.updates": 1000, "steps.learning_rate": 0.002}
    learner = distiller("imitation", spaces.Box(-1, 1, (1,)), **settings)
    trials, places = coin_tosses(learner, [0, 0]), np.linspace(1, 2, 256, dtype=np.float32)
    trials.steps.observation[:, 0, 0], trials.steps.action[:, 0, 0] = places, 0.3 * places
    trials.steps.next_observation[:], trials.steps.reward[:, 0] = 1, places
    first, state = trained(learner, trials)
    act = jax.vmap(lambda x: state.student.act(first.start(), Percept(x), jnp.zeros(10))[0])
    assert np.sqrt(np.mean((act(places[:, None])[:, 0] - 0.3 * places) ** 2)) < 0.02
    judge = jax.jit(learner.judge)
    before, after = (
        judge(x, trials, jax.random.key(0)) for x in (state._replace(student=first), state)
    )
    assert before["model/value_gap"] > 1 > 0.2 > after["model/value_gap"]
    assert before["model/transition_loss"] > 0.95 > 0.4 > after["model/transition_loss"]
    assert before["model/reward_loss"] > 0.5 > 0.1 > after["model/reward_loss"]


def test_bounded_real_actions_are_quantised_unless_the_bits_are_given():
    def latent(shape, bound=1, **settings):
        spec = distiller("imitation", spaces.Box(-bound, bound, shape)).objective.blueprint.spec
        config = preset_config(built_in("distill")["imitation"], "default", None, spec)
        found = configured(config, settings).latent
        return found.quantised, found.bits

    assert [latent((1,)), latent((2,)), latent((5,))] == [(True, 7), (True, 12), (False, 6)]
    assert [latent((1,), np.inf), latent((3,), **{"latent.bits": 2})] == [(False, 6), (False, 2)]
    for asked in ({"latent.quantised": "false"}, {"imitation.predictability": 1}):
        assert latent((2,), **asked) == (False, 6)
    assert latent((2,), **{"latent.quantised": True, "latent.bits": 8}) == (True, 8)


@pytest.mark.parametrize(
    ("objective", "actions", "setting", "cause"),
    [
        ("vae", spaces.Box(-1, 1, (1,)), "quantised", "learns its own bits"),
        ("imitation", spaces.Discrete(2), "quantised", "bounded continuous"),
        ("imitation", spaces.Box(-1, 1, (3,)), "quantised", "a bit for each"),
        ("wae", spaces.Discrete(2), "clips_rewards", "needs a reward_range"),
    ],
)
def test_latent_settings_that_cannot_work_are_refused(objective, actions, setting, cause):
    with pytest.raises(UsageError, match=cause):
        distiller(objective, actions, **{f"latent.{setting}": True})


def test_a_soft_clip_stays_within_its_limits_and_leaves_the_middle_alone():
    x = np.linspace(-9, 9, 181, dtype=np.float32)
    clipped = np.asarray(soft_clip(x, np.float32(-1), np.float32(3)))
    np.testing.assert_allclose(clipped, x.clip(-1, 3), atol=0.06)
    np.testing.assert_allclose(clipped[85:115], x[85:115], atol=1e-3)
    assert clipped.min() >= -1 and clipped.max() <= 3 + 1e-5


def test_a_vae_settles_on_whole_bits_in_its_last_share():
    settings = {"vae.settling": 0.25, "run.frames": 1000, "mimic.warmup_frames": 200}
    learner = distiller("vae", spaces.Discrete(2), **settings)
    assert [phase.until_frames for phase in learner.phases] == [200, 800, np.inf]
    trials = coin_tosses(learner, [0, 1])
    first, state = trained(learner, trials, policy_only=True)
    assert same(first.encoder, state.student.encoder)
    # Each action leads to one code for sure, which a model of noisy bits could not say.
    right = jnp.eye(2)[1:]
    codes = 1.0 * codes_of(state.student, state.student.paths(trials))[1]
    logits = state.student.model["transition"].logits(
        learner.objective.context(codes[:1], right), codes[1:2]
    )
    assert np.exp(relaxations.bernoulli_log_prob(codes[1:2], logits)) > 0.95


def test_alpha_stops_at_its_floor_and_beta_leaves_from_its_start():
    settings = {"vae.entropy_floor": 0.3, "vae.entropy_decay": 1, "steps.updates": 2}
    settings |= {"vae.rate_start": 0.2, "vae.rate_growth": 0.5}
    learner = distiller("vae", spaces.Discrete(2), **settings)
    start = (learner.init(RNG(0)), coin_tosses(learner, [0, 1]), jax.random.key(0))
    metrics = jax.jit(learner.update)(*start)[1]
    # Means over the two updates.
    assert (metrics["latent/alpha"], metrics["latent/beta"]) == pytest.approx((0.65, 0.4))


def test_imbalance_is_twice_the_divergence_of_a_fair_coin_from_each_bit():
    logits, counted = RNG(0).normal(1, 2, (9, 3)), np.arange(9) < 6
    chances = special.expit(logits[:6]).mean(axis=0)
    expected = 2 * sum(stats.entropy([0.5, 0.5], [p, 1 - p]) for p in chances)
    assert relaxations.imbalance(logits, counted) == pytest.approx(expected, rel=1e-4)


def test_whole_number_actions_are_rounded_before_anything_remembers_them():
    student = distiller("imitation", spaces.Box(0, 40, (1,), np.int64)).init(RNG(0)).student
    actions = 20 + 20 * np.array([student.action(np.ones(3), choice) for choice in np.eye(3)])
    assert len(np.unique(actions)) > 1
    np.testing.assert_allclose(actions, actions.round(), atol=1e-4)


def test_the_policy_only_phase_leaves_the_bits_and_their_decoder_alone():
    settings = {"steps.updates": 3, "vae.policy_weight": 0, "steps.policy_only_frames": 50_000}
    settings |= {"vae.mix_actions": True, "latent.form": "chain"}
    learner = distiller("vae", spaces.Discrete(2), **settings)
    before, state = trained(learner, coin_tosses(learner, [0, 1]), policy_only=True)
    moved = {
        name
        for name, part in before.parts.items()
        if not all(jax.tree.leaves(jax.tree.map(np.array_equal, part, state.student.parts[name])))
    }
    assert moved == {"chooser", "transition", "reward"}
    code = np.zeros((2, 5))
    assert np.ptp(learner.objective.context(code, np.eye(2)), axis=0).max() == 0


@pytest.mark.parametrize(("swing", "encoder_updates"), [(0, 10), (5, 100)])
def test_aggressive_training_gives_the_rest_a_turn_and_ends(swing, encoder_updates):
    rounds = 2 * (encoder_updates + 1)
    vae = distiller("vae", spaces.Discrete(2), **{"vae.aggressive_updates": rounds}).objective
    parts = {"encoder": np.zeros(1, "f"), "chooser": np.zeros(1, "f")}

    def loss(parts, level, turn):
        total = sum(parts.values())[0]
        return level + total - jax.lax.stop_gradient(total), {}, None

    turns = Tracked(vae.first_turn(), lambda turn, _, x: vae.next_turn(turn, x), vae.learns)
    levels = swing * (1 - np.arange(rounds + 3.0) % 2)
    moved, *_ = descend_tracking(loss, parts, adam_state(parts), levels, Adam(1, momentum=0), turns)
    # Without momentum and from a constant gradient, these are Adam's steps.
    own = {"encoder": np.arange(rounds) % (encoder_updates + 1) < encoder_updates}
    for name, learning in (own | {"chooser": ~own["encoder"]}).items():
        learning = np.append(learning, [True] * 3)
        spread = (1 - 0.999 ** learning.cumsum()) / (1 - 0.999 ** np.arange(1, rounds + 4))
        assert -moved[name][0] == pytest.approx((spread[learning] ** -0.5).sum(), rel=1e-3)


@pytest.mark.parametrize("stochastic", [False, True])
def test_bits_are_sampled_only_with_a_stochastic_embedding(stochastic):
    settings = {"latent.stochastic_embedding": stochastic}
    student = distiller("vae", spaces.Discrete(2), **settings).init(RNG(0)).student
    noise, observation = student.noise(jax.random.key(0), (4000,))[:, :2], jnp.array([1e-3])
    codes = jax.vmap(lambda x: student.embed(student.start(), observation, x))(noise)
    logits = np.asarray(student.logits(*student.perceive(student.start(), observation)))
    expected = special.expit(logits) if stochastic else logits > 0
    np.testing.assert_allclose(codes.mean(axis=0), [1, *expected], atol=0.03)
