"""Proximal policy optimisation on whole trials (Schulman et al., 2017)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from beliefrl.core.method import Metrics
from beliefrl.core.trials import Trials, twin_rows
from beliefrl.nets.distributions import Distribution
from beliefrl.nets.normaliser import CLIP, RunningMeanStd
from beliefrl.nets.parts import Weighted
from beliefrl.rl import policy_gradient
from beliefrl.rl.optimiser import Adam, AdamState, Params, annealed, descend
from beliefrl.rl.policy_gradient import Steps, masked_mean, masked_variance
from beliefrl.settings.values import Common, Count, Fraction, NonNegative, Positive, Range, Rare

_MOST_WEIGHT, _FEW_MINIBATCHES, _SMALL_MINIBATCH = 2.0, 4, 750
_MOST_LOG_RATIO = 60.0


@dataclass(frozen=True, kw_only=True)
class PPOConfig:
    learning_rate: Common[Positive] = 1e-3
    """Adam's step size at the start."""
    final_rate: Fraction = 0.0
    """The step size falls linearly to this fraction of its start; 1 keeps it constant."""
    momentum: Rare[Annotated[float, Range(0, 0.999)]] = 0.9
    """Adam's beta 1. The lag of run.overlap acts as momentum too, so lower it with that."""
    orthogonal: Rare[NonNegative] = 0.0
    """Above 0, the step of each weight matrix is orthogonalised as in Muon, and its entries are
    about this many times the step size. It takes fewer frames to learn."""
    epochs: Count = 2
    """Passes over each batch."""
    minibatches: Count = 8
    """Gradient steps in each pass."""
    clip: Positive = 0.2
    """How far the probability ratio may move from 1."""
    discount: Common[Fraction] = 0.99
    """Gamma."""
    gae_lambda: Fraction = 0.95
    """Lambda of the advantage estimate."""
    final_lambda: Rare[Fraction | None] = None
    """1 - lambda falls geometrically to 1 - this, which trades the critic's bias for noise once the
    easy part is learned; none keeps lambda as it is."""
    entropy_weight: Common[NonNegative] = 0.01
    """Bonus on the entropy of the actions at the start."""
    final_entropy: Fraction = 1.0
    """The entropy bonus falls linearly to this fraction of its start."""
    sharpening: Rare[Annotated[float, Range(1, 1000)]] = 1.0
    """Over the second half of the run, the logits of discrete actions are multiplied by up to this.
    The policy then learns to explore without the noise that it will not have in use."""
    least_exploring: Rare[Annotated[float, Range(0.001, 1)]] = 1.0
    """In a continuing job, units have noise on a share of their steps, from this to 1. An agent
    would otherwise rely on noise to excite its plant, and oscillate once that is calm."""
    action_prior: Rare[NonNegative] = 0.0
    """At 1, the entropy bonus pulls continuous actions towards N(0, I) in place of ever more
    noise, which keeps them from saturating; 0 is the plain bonus."""
    value_weight: Rare[NonNegative] = 0.5
    """Weight on the critic's loss."""
    value_loss: Rare[Literal["squared", "clipped_huber"]] = "squared"
    """The critic's loss."""
    max_grad_norm: Positive | None = 0.5
    """Gradient-norm clipping threshold; none turns it off."""
    normalise_rewards: Rare[bool] = True
    """Divide rewards by the running spread of the discounted return."""
    logarithmic_above: Rare[Positive | None] = None
    """Learn from asinh(reward / this), so that larger rewards count by their logarithm. A task
    whose rewards are still small is then not drowned out by those that are solved."""
    credit: Literal["trial", "episode"] = "trial"
    """Whether value carries across the episodes of a trial, or ends with each."""
    time_limit: Literal["auto", "bootstrap", "terminal"] = "auto"
    """What a time limit at the end of credit means. `auto` bootstraps unless the policy reads
    the clock, in which case the limit is part of its state."""
    trim_padding: Rare[bool] = False
    """Where episodes end early, learn from batches with less padding. Each new length compiles the
    update again."""


class Batch(NamedTuple):
    """PPO's training data. Minibatches are taken along the first axis."""

    inputs: PyTree
    action: Float[Array, "*batch action"]
    log_prob: Float[Array, "*batch"]
    value: Float[Array, "*batch"]
    advantage: Float[Array, "*batch"]
    target: Float[Array, "*batch"]
    valid: Bool[Array, "*batch"]


def credit_ends(config: PPOConfig, trials: Trials) -> Bool[Array, "trial time"]:
    ends = trials.trial_end if config.credit == "trial" else trials.steps.episode_end
    return ends | ~trials.valid


def _learned_rewards(config: PPOConfig, trials: Trials) -> Steps:
    reward, scale = trials.steps.reward, config.logarithmic_above
    return reward if scale is None else jnp.arcsinh(reward / scale)


def track_returns(config: PPOConfig, moments: RunningMeanStd, trials: Trials) -> RunningMeanStd:
    """Running moments of G_t = gamma G_{t-1} + r_t, which restarts wherever credit ends."""
    restarts = jnp.roll(credit_ends(config, trials), 1, axis=1)
    decay = jnp.where(restarts, 0, config.discount)
    returns = policy_gradient.discounted_sums(
        _learned_rewards(config, trials), decay, reverse=False
    )
    return moments.update(returns[..., None], trials.valid)


def estimate(
    config: PPOConfig,
    trials: Trials,
    returns: RunningMeanStd,
    value: Steps,
    final_value: Steps | None,
    steps_left: Steps,
    progress: ArrayLike = 0.0,
) -> tuple[Steps, Steps]:
    """(standardised advantages, value targets).

    `final_value` is the value of each true next state. Without it, time limits are terminal.
    `steps_left` counts those that an episode could still have after each.
    """
    reward = _learned_rewards(config, trials)
    if config.normalise_rewards:
        reward = jnp.clip(reward / returns.std[0], -CLIP, CLIP)
    final = jnp.where(trials.steps.truncated, 0.0 if final_value is None else final_value, 0)
    # An episode that ends early waits out its time. Otherwise failing would only bring the next
    # episode's rewards closer, and would hardly cost anything.
    waiting = jnp.where(trials.steps.terminated, config.discount**steps_left, 1)
    advantage = policy_gradient.advantages(
        reward,
        value,
        credit_ends(config, trials),
        final,
        config.discount * waiting,
        _lambda(config, progress),
    )
    return standardised(advantage, trials.valid), advantage + value


def against_twins(
    advantage: Steps, valid: Bool[Array, "trial time"], explores: Bool[Array, "trial time"]
) -> Steps:
    """Standardised advantages, with the twin trial's as a control variate.

    Luck, such as a jump of the set point, moves both alike, and the twin's does not depend on this
    action. So it is a baseline (Mao et al., 2019), here with the weight that leaves least variance.
    """
    twins = twin_rows(len(valid))
    paired = valid & valid[twins] & (twins != np.arange(len(twins)))[:, None]
    other = jnp.where(paired, advantage[twins], 0)
    rest = advantage - other * jnp.clip(
        (advantage * other).sum() / ((other**2).sum() + 1e-12), 0, 1
    )
    # A step without noise says nothing of other actions.
    return explores * standardised(rest, valid & explores)


def standardised(advantage: Steps, valid: Bool[Array, "trial time"]) -> Steps:
    centred = advantage - masked_mean(advantage, valid)
    return centred / jnp.sqrt(masked_variance(advantage, valid) + 1e-12)


def sharpness(config: PPOConfig, progress: Array) -> Float[Array, ""]:
    return config.sharpening ** jnp.clip(2 * progress - 1, 0, 1)


def _lambda(config: PPOConfig, progress: ArrayLike) -> Any:
    if config.final_lambda is None:
        return config.gae_lambda
    return 1 - (1 - config.gae_lambda) ** (1 - progress) * (1 - config.final_lambda) ** progress


def decoupled(batch: Batch, log_prob: Steps) -> Batch:
    """Decoupled PPO, for a batch from an earlier policy. `log_prob` is under the current one.

    The ratio is clipped around the present policy, and the advantages are weighted by how much
    more it likes their actions (Hilton, Cobbe and Schulman, 2022).
    """
    log_ratio = jnp.where(batch.valid, log_prob - batch.log_prob, 0)
    weight = jnp.exp(jnp.minimum(log_ratio, math.log(_MOST_WEIGHT)))
    return batch._replace(log_prob=log_prob, advantage=weight * batch.advantage)


def lagged_momentum(minibatches: int) -> float:
    """Adam's beta 1 under run.overlap: an average over half a pass. With more, returns swing."""
    return max(0.5, 1 - 2 / minibatches)


def for_short_trials(config: PPOConfig, steps: int, overlap: bool) -> PPOConfig:
    """Fewer minibatches for a batch of so many steps, whose trials ended before the time limit."""
    count = config.minibatches
    while count > _FEW_MINIBATCHES and count % 2 == 0 and steps < count * _SMALL_MINIBATCH:
        count //= 2
    lags = overlap and count < config.minibatches
    momentum = min(config.momentum, lagged_momentum(count)) if lags else config.momentum
    return replace(config, minibatches=count, momentum=momentum)


def improve(
    config: PPOConfig,
    evaluate: Callable[[Params, PyTree], tuple[Distribution, Array, Weighted]],
    params: Params,
    adam: AdamState,
    batch: Batch,
    progress: Float[Array, ""],
    key: PRNGKeyArray,
) -> tuple[Params, AdamState, Metrics]:
    """All epochs on one batch. `progress` runs from 0 to 1 over the run.

    `evaluate` gives the actions' distribution, the value, and any further losses.
    """
    entropy_weight = annealed(config.entropy_weight, config.final_entropy, progress)

    def loss(params: Params, rows: Any) -> tuple[Float[Array, ""], Metrics]:
        mini: Batch = jax.tree.map(lambda leaf: leaf[rows], batch)
        distribution, value, further = evaluate(params, mini.inputs)
        log_ratio = jnp.where(mini.valid, distribution.log_prob(mini.action) - mini.log_prob, 0)
        # A policy with little noise can all but rule out an earlier one's action. Such a step has
        # no weight, but its ratio could overflow, and zero times that is NaN.
        log_ratio = jnp.minimum(log_ratio, _MOST_LOG_RATIO)
        if config.value_loss == "squared":
            value_error = (value - mini.target) ** 2 / 2
        else:
            value_error = policy_gradient.clipped_huber(value, mini.value, mini.target, config.clip)
        terms = {
            "loss/policy": policy_gradient.clipped_surrogate(
                log_ratio, mini.advantage, config.clip
            ),
            "loss/value": value_error,
            "policy/entropy": distribution.entropy(),
            "policy/step_kl": jnp.expm1(log_ratio) - log_ratio,
            "policy/clipped": 1.0 * (jnp.abs(jnp.expm1(log_ratio)) > config.clip),
        }
        means = {name: masked_mean(term, mini.valid) for name, term in terms.items()}
        total = means["loss/policy"] + config.value_weight * means["loss/value"]
        bonus = means["policy/entropy"]
        bonus -= config.action_prior * masked_mean(distribution.magnitude(), mini.valid)
        for name, (weight, term) in further.items():
            total, means[name] = total + weight * term, term
        return total - entropy_weight * bonus, means

    rate = annealed(config.learning_rate, config.final_rate, progress)
    options = Adam(rate, config.max_grad_norm, config.momentum, config.orthogonal)
    rows = _minibatch_rows(key, len(batch.valid), config.epochs, config.minibatches)
    params, adam, metrics = descend(loss, params, adam, rows, options)
    missed = masked_variance(batch.target - batch.value, batch.valid)
    explained = 1 - missed / (masked_variance(batch.target, batch.valid) + 1e-12)
    return params, adam, metrics | {"policy/explained_variance": explained}


def _minibatch_rows(key: PRNGKeyArray, count: int, epochs: int, minibatches: int) -> Array:
    """Each epoch deals every run of `minibatches` neighbouring rows out to different minibatches.

    That spreads each minibatch over all trials and times, and needs no sort, which is slow in XLA.
    """
    size = count // (minibatches := min(minibatches, count))
    turn = (jax.random.uniform(key, (epochs, 1, size)) * minibatches).astype(int)
    within = (jnp.arange(minibatches)[None, :, None] + turn) % minibatches
    return (jnp.arange(size)[None, None] * minibatches + within).reshape(-1, size)
