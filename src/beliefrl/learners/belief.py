"""Training the belief model: encoder and decoders as a sequential VAE (Zintgraf et al., 2020)."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.data.trials import Trials
from beliefrl.learners.decoding import DecoderConfig, Decoders
from beliefrl.learners.descent import AdamState, Metrics, descend
from beliefrl.learners.lookahead import WorldModel, futures
from beliefrl.losses.elbo import Terms, belief_kl, choose_terms, gaussian_kl
from beliefrl.losses.subtasks import categorical_kl, dispersion_error, occupancy
from beliefrl.nets.decoders import dropout_mask
from beliefrl.nets.encoder import Encoder
from beliefrl.nets.features import Features
from beliefrl.nets.moments import Moments
from beliefrl.nets.subtasks import MixtureHeads
from beliefrl.settings.values import Count, Fraction, Natural, NonNegative, Positive


@dataclass(frozen=True, kw_only=True)
class BeliefConfig:
    learning_rate: Positive = 2e-3
    """Adam's step size at the start."""
    final_rate: Fraction = 0.0
    """The step size falls linearly to this fraction of its start; 1 keeps it constant."""
    updates: Count = 2
    """Steps in each iteration."""
    batch_trials: Count = 16
    """Trials in each step."""
    buffer_trials: Count = 2048
    """How many recent trials the steps draw from."""
    max_grad_norm: Positive | None = 1.0
    """Longer gradients of the encoder, and of the decoders, are shortened to this."""
    kl_weight: NonNegative = 0.1
    """Beta: the weight on the KL term."""
    prior: Literal["previous", "fixed"] = "previous"
    """Take each belief's KL to the belief before it, or to N(0, I). A mixture learns its prior."""
    latent: Literal["stochastic", "deterministic"] = "stochastic"
    """`deterministic` decodes from the mean and log variance themselves, with no KL term."""
    decode: Literal["all", "past"] = "all"
    """Whether a belief must predict the whole trial, or only the steps that it has seen."""
    beliefs: Count | None = 12
    """Beliefs drawn from each trial for the loss; none takes all."""
    transitions: Count | None = 24
    """Steps drawn from each trial for those beliefs to decode; none takes all."""
    reduction: Literal["mean", "sum"] = "mean"
    """How the terms of a trial combine. With `mean`, kl_weight suits any trial length."""
    pretrain_frames: Natural = 0
    """Frames during which only the belief model learns."""
    policy_gradient: bool = False
    """Let the policy's loss train the encoder too."""


class Draw(NamedTuple):
    """The randomness of one evaluation of the loss."""

    beliefs: Terms
    transitions: Terms
    noise: Float[Array, "trial belief latent"]
    key: PRNGKeyArray | None = None
    """For dropout and for a mixture's sample."""


def draw_terms(config: BeliefConfig, trials: Trials, latent_size: int, key: PRNGKeyArray) -> Draw:
    keys = jax.random.split(key, 3)
    lengths, time = trials.valid.sum(axis=1), trials.valid.shape[1]
    beliefs = choose_terms(keys[0], lengths + 1, time + 1, config.beliefs)
    transitions = choose_terms(keys[1], lengths, time, config.transitions)
    noise = jax.random.normal(keys[2], (*beliefs.position.shape, latent_size))
    return Draw(beliefs, transitions, noise, jax.random.fold_in(keys[2], 1))


def decoder_input(config: BeliefConfig, mean: Array, log_std: Array, noise: Array) -> Array:
    if config.latent == "deterministic":
        return jnp.concatenate([mean, 2 * log_std], axis=-1)
    return mean + jnp.exp(log_std) * noise


def belief_losses(
    config: BeliefConfig,
    encoder: Encoder,
    decoders: Decoders,
    features: Features,
    trials: Trials,
    draw: Draw,
    world: WorldModel | None = None,
) -> Metrics:
    """The unweighted terms of

    mean over trials of  sum_t [ sum_j loss(step j | z_t) + loss(task | z_t) + KL_t ],  z_t ~ q_t,

    for t = 0..T and j = 1..T. Under `reduction = mean`, both sums are means.
    """
    history = features.of_step(*trials.steps[:4])
    hidden = encoder.unroll(history, trials.steps.episode_end)
    beliefs, transitions = draw.beliefs, draw.transitions
    if isinstance(encoder.heads, MixtureHeads):
        posterior, terms = _mixture_terms(encoder.heads, beliefs.take(hidden), draw)
    else:
        mean, log_std = encoder.belief(hidden)
        posterior, terms = (beliefs.take(mean), beliefs.take(log_std)), {}
    latent = decoder_input(config, posterior[0], posterior[1], draw.noise)
    steps = jax.tree.map(transitions.take, trials.steps)
    weights = transitions.weights(config.reduction)[:, None]
    if config.decode == "past":
        weights = weights * (transitions.position[:, None] < beliefs.position[..., None])

    def mask(decoder: Any, index: int) -> Array | None:
        if not decoders.dropout or draw.key is None:
            return None
        shape = (*steps.reward.shape, decoder.network.embedding.size)
        return dropout_mask(jax.random.fold_in(draw.key, index), decoders.dropout, shape)

    dispersed = decoders.dispersed(latent)
    if decoders.dispersion is not None:
        terms["loss/dispersion"] = dispersion_error(beliefs.take(hidden), dispersed)
    if (reward := decoders.reward) is not None:
        terms["loss/reward"] = reward.loss(dispersed, steps, features, weights, mask(reward, 1))
    if (state := decoders.state) is not None:
        terms["loss/state"] = state.loss(latent, steps, features, weights, mask(state, 2))
    if decoders.task is not None:
        terms["loss/task"] = decoders.task.loss(latent, trials.task, trials.task_id)
    if world is not None:
        top = None
        if world.level is not None:
            after = jnp.concatenate([mean, 2 * log_std], axis=-1)[:, 1:]
            x = world.level.embed(history, trials.steps.episode_end, after)
            top = beliefs.take(jax.vmap(world.level.unroll)(x, None))
        ahead = futures(features, trials, transitions.position, world.config.steps)
        for name, error in world.errors(world.context(latent, top), ahead, features).items():
            terms[f"loss/{name}_ahead"] = (weights * error).sum(axis=-1)
    share = beliefs.weights(config.reduction)
    losses = {name: (share * term).sum(axis=1).mean() for name, term in terms.items()}
    if config.latent == "stochastic" and "loss/kl" not in losses:
        # A few steps carry most of the KL, and it is cheap: so all are summed, then scaled to the
        # weight that the drawn beliefs have.
        reached = jnp.pad(trials.valid, ((0, 0), (1, 0)), constant_values=True)
        kl = jnp.mean(belief_kl(mean, log_std, config.prior), axis=1, where=reached)
        losses["loss/kl"] = (share.sum(axis=1) * kl).mean()
    return losses


def _mixture_terms(heads: MixtureHeads, hidden: Array, draw: Draw) -> tuple[Any, Metrics]:
    """q(z | h, y) for a sample y of the composition, and what that costs."""
    assert draw.key is not None
    logits = heads.to_logits(hidden)
    sample = heads.sample(hidden, jax.random.gumbel(jax.random.fold_in(draw.key, 0), logits.shape))
    posterior = heads.posterior(hidden, sample)
    return posterior, {
        "loss/kl": gaussian_kl(*posterior, *heads.prior(sample)),
        "loss/categorical": categorical_kl(logits),
        "loss/occupancy": occupancy(sample, heads.config.occupancy),
    }


def train_belief(
    config: BeliefConfig,
    weights: DecoderConfig,
    parts: dict[str, Any],
    adam: AdamState,
    scales: tuple[Features, Moments],
    batches: Trials,
    progress: Float[Array, ""],
    key: PRNGKeyArray,
) -> tuple[dict[str, Any], AdamState, Metrics]:
    """One step of `parts` (encoder, decoder and any world) for each of the stacked `batches`."""
    features, task_moments = scales
    factors = {
        "loss/reward": weights.reward_weight,
        "loss/state": weights.state_weight,
        "loss/task": weights.task_weight,
        "loss/dispersion": weights.dispersion_weight,
        "loss/kl": config.kl_weight,
    }
    if isinstance(heads := parts["encoder"].heads, MixtureHeads):
        factors["loss/categorical"] = config.kl_weight * heads.config.categorical_weight
        factors["loss/occupancy"] = config.kl_weight * heads.config.occupancy_weight
    if "world" in parts:
        ahead = parts["world"].config
        factors |= {f"loss/{name}_ahead": ahead.weight for name in ahead.targets}

    def loss(parts: dict[str, Any], batch: tuple[Trials, PRNGKeyArray]) -> tuple[Array, Metrics]:
        trials = batch[0]._replace(task=task_moments.standardise(batch[0].task))
        draw = draw_terms(config, trials, parts["encoder"].latent_size, batch[1])
        losses = belief_losses(
            config, parts["encoder"], parts["decoder"], features, trials, draw, parts.get("world")
        )
        return jnp.stack([factors[name] * term for name, term in losses.items()]).sum(), losses

    learning_rate = config.learning_rate * (1 - progress * (1 - config.final_rate))
    keys = jax.random.split(key, len(batches.valid))
    return descend(loss, parts, adam, (batches, keys), learning_rate, config.max_grad_norm)
