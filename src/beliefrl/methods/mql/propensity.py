"""How much each old transition resembles a new task (Fakoor et al., 2020)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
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


Table = Float[np.ndarray, "row feature"]


class Classifier(NamedTuple):
    """f = w . x + b, the log odds that a transition is old."""

    weights: Float[np.ndarray, " feature"]
    bias: Float[np.ndarray, ""]


def fit_classifier(old: Table, new: Table, inverse_penalty: float) -> Classifier:
    from sklearn.linear_model import LogisticRegression

    is_old = np.arange(len(old) + len(new)) < len(old)
    # Weighting the data is the same as setting C, whose name differs between versions.
    model, weights = LogisticRegression(max_iter=10_000), np.full(len(is_old), inverse_penalty)
    model.fit(np.concatenate([old, new]).astype(float), is_old, weights)
    return Classifier(model.coef_[0].astype(np.float32), np.array(model.intercept_[0], np.float32))
