import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import prepared, same
from scipy import stats

from beliefrl.belief.decoders import DecoderConfig, Dispersion
from beliefrl.belief.encoder import gaussian_kl
from beliefrl.methods.sdvt.posterior import (
    MixturePosterior,
    SubtaskConfig,
    _gaussian,
    categorical_kl,
    occupancy,
)
from beliefrl.nets.parts import Sizes


def test_the_categorical_term_is_the_kl_to_uniform():
    assert categorical_kl(jnp.zeros(7)) == pytest.approx(0, abs=1e-6)
    assert categorical_kl(200 * jnp.eye(7)[2]) == pytest.approx(math.log(7))
    shares = np.array([0.1, 0.6, 0.3])
    assert categorical_kl(jnp.log(shares)) == pytest.approx(stats.entropy(shares, [1, 1, 1]), 1e-5)


def test_occupancy_costs_the_published_amounts_and_stays_finite():
    costs = occupancy(jnp.eye(10), "exponential")
    assert (costs[-1], costs[0]) == pytest.approx((2.3026, 2.84e-4), rel=1e-3)
    assert occupancy(jnp.eye(10), "linear")[4] == pytest.approx(math.log(10) / 2)
    assert occupancy(jnp.eye(10), "logarithmic")[4] == pytest.approx(math.log(5))
    assert np.isfinite(occupancy(jnp.eye(200), "exponential")).all()


def test_the_mixture_kl_is_the_mean_of_its_sampled_form():
    rng = np.random.default_rng(0)
    heads = MixturePosterior(rng, SubtaskConfig(subtasks=3), hidden=5, latent=2)
    sample = heads.sample(jnp.asarray(hidden := rng.normal(size=5)), rng.gumbel(size=3))
    posterior, prior = heads.given(hidden, sample), _gaussian(heads.to_prior(sample))
    q, p = (stats.norm(np.asarray(mean), np.exp(log_std)) for mean, log_std in (posterior, prior))
    z = q.rvs((100_000, 2), random_state=rng)
    sampled = (q.logpdf(z) - p.logpdf(z)).sum(axis=1)
    assert abs(gaussian_kl(*posterior, *prior) - sampled.mean()) < 4 * stats.sem(sampled)
    assert sampled.mean() > 20 * stats.sem(sampled) and 0 < sample.min() < sample.max() < 1


def test_dispersion_never_moves_its_target():
    sizes = Sizes(inputs=2, hidden=4, state=1, action=1, spec=None)
    term = Dispersion(np.random.default_rng(0), DecoderConfig(), sizes)

    def error(summary, latent):
        return term(SimpleNamespace(summary=summary, latent=latent))["dispersion"][1]

    of_target, of_guess = jax.grad(error, (0, 1))(jnp.ones(4), jnp.ones(2))
    assert not of_target.any() and of_guess.all()


def test_dispersion_trains_through_the_latent_and_ppo_leaves_the_belief_model_alone():
    learner, state, trials = prepared("sdvt", "relay", {"belief.learning_rate": 1e-30})
    policy = state.policy

    def dispersion(policy):
        return policy.belief_losses(trials, jax.random.key(0))["loss/dispersion"][1]

    gradient = jax.jit(jax.grad(dispersion))(policy).belief_model.posterior
    assert all(leaf.any() for leaf in jax.tree.leaves(gradient.to_posterior))
    after = jax.jit(learner.update)(state, trials, jax.random.key(0))[0].policy
    assert not same(after.actor_critic, policy.actor_critic)
    models = (jax.tree.leaves(x.belief_model) for x in (after, policy))
    for new, old in zip(*models, strict=True):
        np.testing.assert_allclose(new, old, rtol=0, atol=1e-20)
