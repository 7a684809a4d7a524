"""How much each old transition resembles a new task (Fakoor et al., 2020)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Weights = Float[Array, " batch"]
_NEGLIGIBLE, _TINY, _FALLBACK_PULL = 0.1, 1e-7, 0.1


def odds_of_new(logit_of_old: Weights, clip: float) -> Weights:
    """beta = exp(-max(f, -c)), or 0 where that is below 0.1."""
    odds = jnp.exp(-jnp.maximum(logit_of_old, -clip))
    return jnp.where(odds < _NEGLIGIBLE, 0, odds)


def onto_chances(odds: Weights, logit_of_old: Weights) -> Weights:
    """The odds, mapped linearly from their range in the batch onto that of P(new)."""
    chance = jax.nn.sigmoid(-logit_of_old)
    return chance.min() + (odds - odds.min()) * jnp.ptp(chance) / (jnp.ptp(odds) + _TINY)


def effective_share(weights: Weights) -> Float[Array, ""]:
    """The effective sample size (sum beta)^2 / sum beta^2, as a share of the batch."""
    return weights.sum() ** 2 / (len(weights) * (weights**2).sum() + _TINY)


def proximal_weight(share: Float[Array, ""]) -> Float[Array, ""]:
    """lambda = 1 - ESS: the less of the old data fits, the nearer the weights must stay."""
    return jnp.where(1 - share > _TINY, 1 - share, _FALLBACK_PULL)
