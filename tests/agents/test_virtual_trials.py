import dataclasses
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_run, prepared, request, same

import beliefrl
from beliefrl.belief.step_decoder import PeakDecoder
from beliefrl.collection.compiled import CompiledCollector
from beliefrl.core.policy import Percept
from beliefrl.envs.compiled.relay import Relay
from beliefrl.methods.ldm import BlendConfig
from beliefrl.methods.registry import built_in, preset_settings
from beliefrl.methods.sdvt.compositions import CompositionConfig, SamplerState
from beliefrl.store.folder import Folder
from beliefrl.store.metrics import read_columns
from beliefrl.training.setup import plan

KEY = jax.random.key(0)
USAGE = np.array([0.5, 0.25, 0.15, 0.06, 0.04])
FINALS = np.random.default_rng(0).dirichlet(np.ones(5), 4)


def compositions(count=4000, **settings):
    material = SamplerState(SimpleNamespace(mean=USAGE), FINALS)
    config = CompositionConfig(**settings)
    drawn = np.asarray(jax.jit(lambda: config.invent(KEY, None, material, np.ones(count, bool)))())
    assert drawn.min() >= 0 and np.allclose(drawn.sum(axis=1), 1, atol=1e-5)
    return drawn


def test_rms_draws_have_the_moments_of_their_dirichlet():
    drawn = compositions(20_000, sampler="rms")
    np.testing.assert_allclose(drawn.mean(axis=0), USAGE, atol=0.008)
    np.testing.assert_allclose(drawn.var(axis=0), USAGE * (1 - USAGE) / 2, atol=0.004)


def test_dir_and_uni_mix_exactly_so_many_subtasks():
    spread, equal = compositions(sampler="dir"), compositions(sampler="uni", mixed_subtasks=2)
    assert set((spread > 0).sum(axis=1)) == {3} and set(equal.ravel()) == {0, 0.5}
    assert spread[spread > 0].var() == pytest.approx(1 / 18, rel=0.05)
    np.testing.assert_allclose(equal.mean(axis=0), 0.2, atol=0.015)
    counts = (compositions(sampler="uni", vary_count=True) > 0).sum(axis=1)
    np.testing.assert_allclose(np.bincount(counts) / 4000, [0, 1 / 3, 1 / 3, 1 / 3], atol=0.03)


def test_dir_interpolate_blends_distinct_real_compositions():
    drawn = compositions(sampler="dir_interpolate", mixed_subtasks=2)
    weights = np.linalg.lstsq(FINALS.T, drawn.T)[0]
    assert weights.min() > -1e-4 and np.mean((weights > 1e-4).sum(axis=0) == 2) > 0.99


@pytest.mark.parametrize("extrapolation", [1, 2.5])
def test_ldm_blends_only_real_trials_and_copies_none(extrapolation):
    config, sources = BlendConfig(sources=4, extrapolation=extrapolation), np.eye(16, 3) + 1
    model = SimpleNamespace(posterior=lambda hidden: (hidden, 0 * hidden))
    sizes = SimpleNamespace(encoder=SimpleNamespace(latent_size=3))
    policy, sources = SimpleNamespace(belief_model=model, config=sizes), sources.cumsum(axis=0) ** 2
    virtual = config.choose(KEY, 16, 0.125)
    weights = np.asarray(config.invent(KEY, policy, None, virtual))
    assert virtual.sum() == 2 and not weights[..., virtual].any()
    assert np.allclose(weights.sum(axis=-1), 1) and set((weights != 0).sum(axis=-1).flat) == {4}
    assert (weights.min() < 0) == (extrapolation > 1)
    latents = config.latents(policy, SimpleNamespace(hidden=sources), weights, 0 * sources)
    np.testing.assert_allclose(latents[:, 1], weights[:, 1] @ sources[:, 1], rtol=1e-5)
    assert np.abs(latents[:, None] - sources[None]).max(axis=-1).min() > 1e-3


def test_a_steady_blend_lies_among_earlier_final_latents_and_ignores_the_history():
    config, finals = BlendConfig(sources=2, steady=True), np.float32([[0, 10], [1, 30], [1, 30]])
    policy = SimpleNamespace(config=SimpleNamespace(encoder=SimpleNamespace(latent_size=2)))
    latents = np.asarray(config.invent(KEY, policy, finals, np.ones(3000, bool)))
    blends = (latents[latents[:, 0] < 0.999] - [0, 10]) / [1, 20]
    assert len(blends) == pytest.approx(2000, abs=100) and abs(np.corrcoef(blends.T)[0, 1]) < 0.1
    np.testing.assert_allclose(np.quantile(blends, [0, 0.25, 1]), [0, 0.25, 1], atol=0.03)
    assert config.latents(policy, None, latents, None) is latents


def test_a_steady_composition_is_decoded_from_its_prior():
    posterior = SimpleNamespace(prior_of=lambda y: (y @ np.arange(5.0)[:, None], jnp.log(0.1)))
    policy = SimpleNamespace(belief_model=SimpleNamespace(posterior=posterior))
    config = CompositionConfig(sampler="uni", mixed_subtasks=1, steady=True)
    state = SamplerState(None, FINALS)
    latents = np.asarray(config.invent(KEY, policy, state, np.ones(2000, bool)))
    assert set(latents.round().flat) == {0, 1, 2, 3, 4}
    assert np.std(latents - latents.round()) == pytest.approx(0.1, abs=0.01)


def test_a_latent_between_two_moves_a_peak_between_their_places():
    rng = np.random.default_rng(0)
    decoder = PeakDecoder(rng, 3, {"next_state": 2}, 1, (8,), 1)
    ends, offsets = np.float32(rng.normal(size=(2, 3))), np.float32(rng.normal(size=(20, 2)))
    centres = np.asarray(decoder.to_centres(ends))
    first, between = (
        decoder(latent[None], {"next_state": centre + offsets})
        for latent, centre in ((ends[0], centres[0]), (ends.mean(axis=0), centres.mean(axis=0)))
    )
    np.testing.assert_allclose(between, first, atol=1e-5)
    assert np.ptp(first) > 1


@pytest.fixture(scope="module")
def imagining():
    """(learner, a state whose next trials are all virtual)"""
    learner, state, _ = prepared("sdvt", "relay", {"policy.output_gain": 1})
    return learner, state.replace(virtual=dataclasses.replace(state.virtual, ratio=jnp.ones(())))


def test_real_rewards_reach_nothing_in_a_virtual_trial_but_the_scale(imagining):
    learner, state = imagining
    collector = CompiledCollector(Relay(), {"train": None, "test": None})
    asked = request(8, tasks=8)._replace(imagination=state.virtual)
    one = collector.collect(state.policy, asked)
    other = collector.collect(state.policy, asked._replace(task_ids=asked.task_ids[::-1]))
    assert not same(one.steps.reward, other.steps.reward) and np.ptp(one.info["imagined"]) > 0
    assert same(*((x.info["imagined"], x.extras, x.steps.action) for x in (one, other)))

    update = jax.jit(learner.update)
    after = update(state, one, KEY)[0]
    assert same(after.belief.buffer, state.belief.buffer)
    louder = one._replace(info=one.info | {"imagined": 3 * one.info["imagined"] - 1})
    changed = update(state, louder, KEY)[0]
    assert same(changed.ppo.return_moments, after.ppo.return_moments)
    assert same(changed.policy.normaliser, after.policy.normaliser)
    assert not same(changed.policy.actor_critic, after.policy.actor_critic)
    assert not same(update(state, other, KEY)[0].ppo.return_moments, after.ppo.return_moments)


def test_the_imagined_composition_sets_the_latent_and_is_hidden_from_the_policy(imagining):
    _, state = imagining
    policy, trials = state.policy, state.belief.buffer.rows
    memory = jax.vmap(policy.start, axis_size=2)()
    steps = jax.tree.map(lambda leaf: leaf[[0, 0], [3, 3]], trials.steps)
    tasks, noise = jnp.eye(2, policy.config.mixture.subtasks), jnp.zeros((2, 1))
    latents = state.virtual.config.latents(policy, memory, tasks, noise)
    assert not np.allclose(*latents)
    # The policy's inputs are those of its own encoder, whatever was imagined.
    own = policy.inputs(
        memory, Percept(steps.observation), jnp.zeros(policy.noise(KEY, (2,)).shape)
    )
    assert same(own["composition"], policy.belief_model.posterior.composition(memory.hidden))
    assert all(np.array_equal(*value) for value in own.values())


def test_at_dropout_one_the_reward_depends_on_the_latent_alone(imagining):
    policy, trials = imagining[1].policy, imagining[1].belief.buffer.rows
    steps = jax.tree.map(lambda leaf: leaf[0], trials.steps)
    model, decoder = policy.belief_model, policy.belief_model.terms["reward"]
    latents = jax.random.normal(KEY, (3, model.posterior.size))
    mask = 0 * decoder.mask(KEY, (40,))
    dropped, whole = (
        np.asarray(decoder.expected(model, policy.normaliser, latents, steps, x))
        for x in (mask, None)
    )
    assert np.ptp(dropped, axis=1).max() < 1e-6 < np.ptp(dropped, axis=0).min()
    assert np.ptp(whole, axis=1).min() > 1e-4
    many = decoder.mask(KEY, (1000,))
    assert many.min() == 0 and many.mean() == pytest.approx(1, abs=0.02)


def test_the_published_ratio_grows_by_a_twentieth_in_a_hundred_million_frames():
    paper = preset_settings(built_in()["sdvt"], "paper", "metaworld:ML10")
    config = CompositionConfig(start_ratio=0, final_ratio=paper["virtual.final_ratio"])
    assert config.ratio(1e8 / paper["run.frames"]) == pytest.approx(0.05)
    assert config.ratio(2.5e8 / paper["run.frames"]) == pytest.approx(0.125)


class Drift(gymnasium.Env):
    """A point that ends its episode on leaving an interval. Lengths vary."""

    observation_space = gymnasium.spaces.Box(-9, 9, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, task):
        self.task = task

    def reset(self, *, seed=None, options=None):
        self.place = np.zeros(1, np.float32)
        return self.place, {}

    def step(self, action):
        self.place = self.place + action
        return self.place, self.task * float(self.place[0]), abs(self.place[0]) > 1, False, {}


def test_in_python_environments_the_memory_sees_the_imagined_rewards():
    family = beliefrl.TaskFamily(Drift, train_tasks=[-1.0, 1.0], max_episode_steps=5)
    settings = {"run.trials_per_iteration": 8, "run.workers": 0, "ppo.minibatches": 1}
    setup = plan("ldm", family, "default", 0, settings)
    state = setup.learner.init(np.random.default_rng(0))
    bounds = jnp.array([-0.01, 0.01])
    imagination = dataclasses.replace(state.virtual, ratio=jnp.array(0.5), seen_range=bounds)
    policy, asked = state.policy, request(8, tasks=2)._replace(imagination=imagination)
    trials = setup.collector.collect(policy, asked)
    virtual, felt = (np.asarray(trials.info[name]) for name in ("virtual", "imagined"))
    assert virtual[:, 0].sum() == 4 and len(set(trials.valid.sum(axis=1))) > 1
    assert np.array_equal(felt[~virtual], trials.steps.reward[~virtual])
    assert 0 < np.abs(felt[virtual]).max() <= 0.01 < np.abs(trials.steps.reward[virtual]).max()
    inputs = policy.normaliser.of_steps(trials.steps._replace(reward=felt))
    replayed = policy.own_memory.unroll(inputs, trials.steps.episode_end)[:, :-1]
    valid = trials.valid
    np.testing.assert_allclose(trials.extras.memory.own[valid], replayed[valid], atol=1e-5)


def test_a_resumed_run_with_virtual_trials_equals_an_unbroken_one(tmp_path, relay_run, monkeypatch):
    settings = Folder(relay_run).read_record().settings
    reasons = iter([None] * 5 + ["asked"])
    with monkeypatch.context() as patch:
        patch.setattr("beliefrl.training.stopping.Stopper.reason", lambda self: next(reasons))
        run = beliefrl.train("sdvt", "relay", out=tmp_path / "run", config=settings, progress=False)
    assert not run.finished
    assert_same_run(beliefrl.resume(run, progress=False), relay_run)
    metrics = read_columns(relay_run / "metrics.csv")
    np.testing.assert_allclose(
        metrics["virtual/ratio"][2:], 0.9 * metrics["frames"][1:-1] / 3200, rtol=1e-5
    )
    assert metrics["virtual/share"][-3:].mean() > 0.5


@pytest.mark.parametrize(
    ("env", "given", "peaks", "dropout", "share"),
    [
        ("ring-grid", {"decoder.dropout": 0}, 1, 0, 0.55),
        ("ring-grid", {"decoder.dropout": 0.5, "virtual.final_ratio": 0}, 0, 0.5, 0),
        ("ring-grid", {"virtual.start_ratio": 0.1}, 1, 0, 0.1),
        ("relay", {"decoder.peaks": 2}, 2, 0, 0),
    ],
)
def test_a_default_gives_way_to_a_setting_that_it_would_leave_idle(
    env, given, peaks, dropout, share
):
    config = plan("sdvt", env, "default", 0, given).config
    assert (config.decoder.peaks, config.decoder.dropout) == (peaks, dropout)
    assert config.virtual.ratio(0) == share
