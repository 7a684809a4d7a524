"""From raw observations, actions and rewards to what the networks read."""

from itertools import groupby
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from beliefrl.core.trials import Transition
from beliefrl.nets.layers import Module
from beliefrl.nets.running_mean_std import RunningMeanStd

Inputs = dict[str, Float[Array, "*batch _"]]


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


class Normaliser(Module):
    """Standardises real numbers by their running mean and spread, and one-hot encodes the others.

    Every network reads steps through it, so no default depends on the user's units.
    """

    observation_moments: RunningMeanStd
    change_moments: RunningMeanStd
    reward_moments: RunningMeanStd
    observation_categories: tuple[int, ...] = eqx.field(static=True)
    action_categories: tuple[int, ...] = eqx.field(static=True)

    @staticmethod
    def create(observations: tuple[int, ...], actions: tuple[int, ...]) -> "Normaliser":
        size = len(observations)
        return Normaliser(
            RunningMeanStd.unit(size),
            RunningMeanStd.unit(size),
            RunningMeanStd.unit(1),
            observations,
            actions,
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

    def of_steps(self, steps: Transition) -> Inputs:
        change = steps.next_observation - steps.observation
        return {
            "state": self.state(steps.observation),
            "action": one_hot_features(steps.action, steps.action, self.action_categories),
            "next_state": self.state(steps.next_observation),
            "change": self.change_moments.standardise(change),
            "reward": self.reward_moments.standardise(steps.reward[..., None]),
        }

    def variances(self, name: str) -> Float[Array, " size"]:
        """What undoes the scaling of a squared error in `change` or `next_state`."""
        if name == "change":
            return self.change_moments.variance
        pairs = zip(self.observation_moments.variance, self.observation_categories, strict=True)
        return jnp.concatenate([jnp.ones(count) if count else x[None] for x, count in pairs])

    def update(self, steps: Transition, valid: Bool[Array, "*batch"]) -> Self:
        before, after = steps.observation, steps.next_observation
        # Reset observations and final ones each appear on one side only, so both sides count.
        both = jnp.stack([before, after]), jnp.stack([valid, valid])
        return self.replace(
            observation_moments=self.observation_moments.update(*both),
            change_moments=self.change_moments.update(after - before, valid),
            reward_moments=self.reward_moments.update(steps.reward[..., None], valid),
        )
