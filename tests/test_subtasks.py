import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import prepared, same
from scipy import stats

from beliefrl.learners.belief import belief_losses, draw_terms
from beliefrl.losses.elbo import gaussian_kl
from beliefrl.losses.subtasks import categorical_kl, dispersion_error, occupancy
from beliefrl.nets.subtasks import MixtureHeads, SubtaskConfig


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
    heads = MixtureHeads(rng, SubtaskConfig(subtasks=3), hidden=5, latent=2)
    sample = heads.sample(jnp.asarray(hidden := rng.normal(size=5)), rng.gumbel(size=3))
    posterior, prior = heads.posterior(hidden, sample), heads.prior(sample)
    q, p = (stats.norm(np.asarray(mean), np.exp(log_std)) for mean, log_std in (posterior, prior))
    z = q.rvs((100_000, 2), random_state=rng)
    sampled = (q.logpdf(z) - p.logpdf(z)).sum(axis=1)
    assert abs(gaussian_kl(*posterior, *prior) - sampled.mean()) < 4 * stats.sem(sampled)
    assert sampled.mean() > 20 * stats.sem(sampled) and 0 < sample.min() < sample.max() < 1


def test_dispersion_never_moves_its_target():
    of_target, of_guess = jax.grad(dispersion_error, (0, 1))(jnp.ones(4), jnp.zeros(4))
    assert not of_target.any() and of_guess.all()


def test_dispersion_trains_through_the_latent_and_ppo_leaves_the_belief_model_alone():
    learner, state, trials = prepared("sdvt", "relay", {"belief.learning_rate": 1e-30})
    policy, config = state.policy, learner.assembly.belief
    draw = draw_terms(config, trials, policy.encoder.latent_size, jax.random.key(0))

    def dispersion(encoder):
        parts = (encoder, policy.decoders, policy.features)
        return belief_losses(config, *parts, trials, draw)["loss/dispersion"]

    gradient = jax.jit(jax.grad(dispersion))(policy.encoder).heads
    assert all(leaf.any() for leaf in jax.tree.leaves(gradient.to_posterior))
    after = jax.jit(learner.update)(state, trials, jax.random.key(0))[0].policy
    assert not same(after.actor_critic, policy.actor_critic)
    models = (jax.tree.leaves((x.encoder, x.decoders)) for x in (after, policy))
    for new, old in zip(*models, strict=True):
        np.testing.assert_allclose(new, old, rtol=0, atol=1e-20)
