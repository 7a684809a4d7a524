"""From raw observations, actions and rewards to what the networks read."""

from itertools import groupby

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from beliefrl.nets.moments import Moments


def feature_size(categories: tuple[int, ...]) -> int:
    return sum(count or 1 for count in categories)


def one_hot_features(
    raw: Float[Array, "*batch size"],
    scaled: Float[Array, "*batch size"],
    categories: tuple[int, ...],
) -> Float[Array, "*batch features"]:
    """Discrete entries of `raw` as one-hot vectors, and the other entries from `scaled`."""
    cell = _repeating_part(categories)
    if len(cell) < len(categories):
        # A grid's cells are encoded together, or each of their entries would cost operations.
        batch = raw.shape[:-1]
        raw, scaled = (x.reshape(*batch, -1, len(cell)) for x in (raw, scaled))
        return one_hot_features(raw, scaled, cell).reshape(*batch, -1)
    parts, start = [], 0
    for count, group in groupby(categories):
        stop = start + len(list(group))
        if count:
            shape = (*raw.shape[:-1], stop - start, count)
            values = jax.lax.broadcasted_iota(jnp.float32, shape, len(shape) - 1)
            hot = (raw[..., start:stop, None] == values).astype(jnp.float32)
            parts.append(hot.reshape(*raw.shape[:-1], -1))
        else:
            parts.append(scaled[..., start:stop])
        start = stop
    return jnp.concatenate(parts, axis=-1)


def _repeating_part(categories: tuple[int, ...]) -> tuple[int, ...]:
    for length in range(2, 5):
        cell = categories[:length]
        if len(set(cell)) > 1 and cell * (len(categories) // length) == categories:
            return cell
    return categories


class Features(eqx.Module):
    """Standardises real numbers by running moments, and one-hot encodes discrete ones."""

    observation_moments: Moments
    change_moments: Moments
    reward_moments: Moments
    observation_categories: tuple[int, ...] = eqx.field(static=True)
    action_categories: tuple[int, ...] = eqx.field(static=True)

    @staticmethod
    def create(observations: tuple[int, ...], actions: tuple[int, ...]) -> "Features":
        size = len(observations)
        return Features(
            Moments.unit(size), Moments.unit(size), Moments.unit(1), observations, actions
        )

    @property
    def sizes(self) -> dict[str, int]:
        state = feature_size(self.observation_categories)
        return {
            "state": state,
            "action": feature_size(self.action_categories),
            "next_state": state,
            "change": len(self.observation_categories),
            "reward": 1,
        }

    def state(self, observation: Float[Array, "*batch size"]) -> Float[Array, "*batch state"]:
        scaled = self.observation_moments.standardise(observation)
        return one_hot_features(observation, scaled, self.observation_categories)

    def of_step(
        self,
        observation: Float[Array, "*batch size"],
        action: Float[Array, "*batch action"],
        reward: Float[Array, "*batch"],
        next_observation: Float[Array, "*batch size"],
    ) -> dict[str, Float[Array, "*batch _"]]:
        return {
            "state": self.state(observation),
            "action": one_hot_features(action, action, self.action_categories),
            "next_state": self.state(next_observation),
            "change": self.change_moments.standardise(next_observation - observation),
            "reward": self.reward_moments.standardise(reward[..., None]),
        }

    def variances(self, name: str) -> Float[Array, " size"]:
        """What undoes the scaling of a squared error in `change` or `next_state`."""
        if name == "change":
            return self.change_moments.variance
        pairs = zip(self.observation_moments.variance, self.observation_categories, strict=True)
        return jnp.concatenate([jnp.ones(count) if count else x[None] for x, count in pairs])

    def update(
        self,
        observation: Float[Array, "*batch size"],
        reward: Float[Array, "*batch"],
        next_observation: Float[Array, "*batch size"],
        valid: Bool[Array, "*batch"],
    ) -> "Features":
        # Reset observations and final ones each appear on one side only, so both sides count.
        both = jnp.stack([observation, next_observation]), jnp.stack([valid, valid])
        return Features(
            self.observation_moments.update(*both),
            self.change_moments.update(next_observation - observation, valid),
            self.reward_moments.update(reward[..., None], valid),
            self.observation_categories,
            self.action_categories,
        )
