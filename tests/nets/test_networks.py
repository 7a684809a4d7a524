import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Doors, prepared
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax

from beliefrl.nets.actor_critic import HyperMLP
from beliefrl.nets.distributions import Categorical, Gaussian
from beliefrl.nets.gru import GRU
from beliefrl.nets.layers import MLP
from beliefrl.nets.normaliser import RunningMeanStd
from beliefrl.nets.sequences import SequenceModel

RNG = np.random.default_rng


def test_gru_matches_the_equinox_cell():
    gru = GRU(RNG(0), 3, 5, horizon=10)
    weights = (gru.from_input.weight.T, gru.recurrent.T, gru.from_input.bias, jnp.zeros(5))
    cell = eqx.nn.GRUCell(3, 5, key=jax.random.key(0))
    cell = eqx.tree_at(lambda c: (c.weight_ih, c.weight_hh, c.bias, c.bias_n), cell, weights)
    hidden, x = jnp.array(RNG(1).normal(size=5)), jnp.array(RNG(2).normal(size=3))
    np.testing.assert_allclose(gru.step(hidden, x)[1], cell(x, hidden), atol=1e-6)


@pytest.mark.parametrize("backprop_steps", [None, 3])
def test_written_out_gru_gradient_matches_automatic_differentiation(backprop_steps):
    x, weights = jnp.array(RNG(1).normal(size=(2, 7, 3))), RNG(2).normal(size=(2, 7, 5))

    def stepwise(gru, x):
        states = [jnp.zeros((2, 5))]
        for time in range(7):
            cut = backprop_steps and time % backprop_steps == 0
            states.append(
                gru.step(jax.lax.stop_gradient(states[-1]) if cut else states[-1], x[:, time])[0]
            )
        return (jnp.stack(states[1:], axis=1) * weights).sum()

    def unrolled(gru, x):
        return (gru.unroll(x, backprop_steps) * weights).sum()

    def as_any_memory(gru, x):
        return (SequenceModel.unroll(gru, x, backprop_steps) * weights).sum()

    gru, routes = GRU(RNG(0), 3, 5, horizon=7), (stepwise, unrolled, as_any_memory)
    results = [jax.jit(jax.value_and_grad(f, (0, 1)))(gru, x) for f in routes]
    for expected, *others in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(others, [expected] * 2, atol=1e-5)


@pytest.mark.parametrize(("method", "cell"), [("varibad", "gru"), ("rl2", "modular")])
def test_memory_while_acting_equals_the_batched_encoding_and_is_causal(method, cell):
    _, state, trials = prepared(method, Doors(), {"encoder.cell": cell})
    policy = state.policy

    def encode(steps):
        return policy.belief_model.summaries(policy.normaliser, steps)

    hidden, valid = encode(trials.steps), np.asarray(trials.valid)
    assert len(set(valid.sum(axis=1))) > 1
    np.testing.assert_allclose(trials.extras.memory.hidden[valid], hidden[:, :-1][valid], atol=1e-5)
    assert not trials.extras.memory.hidden[:, 0].any()
    changed = encode(trials.steps._replace(reward=trials.steps.reward.at[:, 3].add(1)))
    np.testing.assert_array_equal(changed[:, :4], hidden[:, :4])
    assert (changed[:, 4:] != hidden[:, 4:]).any(axis=-1).all()


def test_bias_hyperinit_starts_as_the_plain_network_but_can_leave_it():
    hyper = HyperMLP(RNG(0), [3, 6, 2], 4, output_gain=1.0)
    plain = MLP(RNG(0), [3, 6, 2], jnp.tanh, output_gain=1.0)
    x, context = jnp.array(RNG(1).normal(size=(9, 3))), jnp.array(RNG(2).normal(size=(9, 4)))
    np.testing.assert_allclose(hyper(x, context), plain(x), atol=1e-6)
    gradient = jax.grad(lambda network: (network(x, context) ** 2).sum())(hyper)
    assert all((generator != 0).all() for generator in gradient.generators)


def test_hypernetwork_equals_generating_the_weights():
    hyper = HyperMLP(RNG(0), [3, 6, 2], 4, output_gain=1.0)
    hyper = jax.tree.map(lambda leaf: leaf + 0.1 * RNG(1).normal(size=leaf.shape), hyper)
    x, context = RNG(2).normal(size=3), RNG(3).normal(size=4)
    y = x
    for depth, (layer, generator) in enumerate(
        zip(hyper.base.layers, hyper.generators, strict=True)
    ):
        generated = np.einsum("ico,c->io", generator, context)
        y = (
            (np.tanh(y) if depth else y) @ (layer.weight + generated[:-1])
            + layer.bias
            + generated[-1]
        )
    np.testing.assert_allclose(hyper(jnp.array(x), jnp.array(context)), y, atol=1e-5)


@given(st.integers(0, 1000), st.sampled_from([1e-3, 1.0, 1e3]), st.sampled_from([0.0, 1e3]))
def test_running_moments_match_numpy_at_any_scale(seed, scale, offset):
    values = (scale * (RNG(seed).normal(size=(3, 50, 2)) + offset)).astype(np.float32)
    valid = np.arange(50) < RNG(seed).integers(5, 50, size=(3, 1))
    moments = RunningMeanStd.unit(2)
    for batch, mask in zip(values, valid, strict=True):
        moments = moments.update(jnp.where(mask[:, None], batch, jnp.nan), mask)
    kept = values[valid].astype(float)
    np.testing.assert_allclose(moments.mean, kept.mean(axis=0), atol=1e-3 * scale)
    np.testing.assert_allclose(moments.std, kept.std(axis=0), rtol=1e-3)


def test_distributions_match_scipy():
    mean, log_std, action = jnp.array(RNG(0).normal(size=(3, 2)))
    normal, ours = stats.norm(mean, np.exp(log_std)), Gaussian(mean, log_std)
    assert ours.log_prob(action) == pytest.approx(normal.logpdf(action).sum(), rel=1e-5)
    assert ours.entropy() == pytest.approx(normal.entropy().sum(), rel=1e-5)

    logits = jnp.array(RNG(1).normal(size=5))
    joint, ours = np.outer(softmax(logits[:2]), softmax(logits[2:])), Categorical(logits, (2, 3))
    assert ours.log_prob(jnp.array([1.0, 2.0])) == pytest.approx(np.log(joint[1, 2]), rel=1e-5)
    assert ours.entropy() == pytest.approx(stats.entropy(joint.ravel()), rel=1e-5)
    drawn = jax.vmap(ours.sample)(jax.random.gumbel(jax.random.key(0), (20_000, 5)))
    np.testing.assert_allclose(np.histogram2d(*drawn.T, bins=(2, 3))[0] / 20_000, joint, atol=0.01)
    assert ours.sample(jnp.zeros(5)).tolist() == list(np.unravel_index(joint.argmax(), joint.shape))
