"""From raw observations, actions and rewards to what the networks read."""

from itertools import groupby
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from beliefrl.core.trials import Transition
from beliefrl.envs.spaces import has_appended_mask
from beliefrl.envs.spec import Spec
from beliefrl.nets.layers import Module, parameter

CLIP = 10.0
Inputs = dict[str, Float[Array, "*batch _"]]


class RunningMeanStd(NamedTuple):
    """The mean and variance of all batches so far."""

    mean: Float[Array, " size"]
    variance: Float[Array, " size"]
    weight: Float[Array, ""]

    @staticmethod
    def unit(size: int) -> "RunningMeanStd":
        return RunningMeanStd(
            parameter(np.zeros(size)), parameter(np.ones(size)), parameter(np.zeros(()))
        )

    @property
    def std(self) -> Float[Array, " size"]:
        # The floor is relative: it hides rounding error in a constant without fixing a scale.
        return jnp.sqrt(self.variance + (1e-6 * self.mean) ** 2 + 1e-24)

    def update(
        self, values: Float[Array, "*batch size"], valid: Bool[Array, "*batch"]
    ) -> "RunningMeanStd":
        """Merge in a batch (Chan et al., 1979)."""
        if not values.size:
            return self
        values, mask = values.reshape(-1, values.shape[-1]), valid.reshape(-1, 1)
        count = mask.sum(dtype=jnp.float32)
        # Measured from one sample, so that a large offset costs no precision.
        offsets = jnp.where(mask, values - values[:1], 0)
        mean_offset = offsets.sum(axis=0) / count
        variance = jnp.where(mask, (offsets - mean_offset[None]) ** 2, 0).sum(axis=0) / count
        shift, share = values[0] + mean_offset - self.mean, count / (self.weight + count)
        merged = (1 - share) * (self.variance + share * shift**2) + share * variance
        return RunningMeanStd(self.mean + share * shift, merged, self.weight + count)

    def standardise(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        centred = x - jnp.broadcast_to(self.mean, x.shape)
        return jnp.clip(centred * jnp.broadcast_to(1 / self.std, x.shape), -CLIP, CLIP)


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
    appended: int = eqx.field(static=True, default=0)
    """The length of the action mask that is appended to the observation, if there is one."""

    @staticmethod
    def create(
        observations: tuple[int, ...], actions: tuple[int, ...], appended: int = 0
    ) -> "Normaliser":
        size, unit = len(observations), RunningMeanStd.unit
        return Normaliser(unit(size), unit(size), unit(1), observations, actions, appended)

    @staticmethod
    def for_family(spec: Spec, one_hot: bool = True) -> "Normaliser":
        """Without `one_hot`, discrete observations are standardised like real ones."""
        observations = tuple(count * one_hot for count in spec.observation_categories)
        appended = sum(spec.action_categories) * has_appended_mask(spec.observation_space)
        return Normaliser.create(observations, spec.action_categories, appended)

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

    def next_observation(self, steps: Transition) -> Float[Array, "*batch size"]:
        """The next observation with the old mask: a deployed agent gets the new one in `act`."""
        if not (entries := self.appended):
            return steps.next_observation
        parts = steps.next_observation[..., :-entries], steps.observation[..., -entries:]
        return jnp.concatenate(parts, axis=-1)

    def of_steps(self, steps: Transition) -> Inputs:
        steps = steps._replace(next_observation=self.next_observation(steps))
        change = steps.next_observation - steps.observation
        return {
            "state": self.state(steps.observation),
            "action": one_hot_features(steps.action, steps.action, self.action_categories),
            "next_state": self.state(steps.next_observation),
            "change": self.change_moments.standardise(change),
            "reward": self.reward_moments.standardise(steps.reward[..., None]),
        }

    def variances(self, name: str) -> Float[Array, " size"]:
        """Factors that put a squared error in `change` or `next_state` back in raw units."""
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
