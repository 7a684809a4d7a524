"""Running means and variances, which make every default independent of the user's units."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from beliefrl.nets.layers import parameter

CLIP = 10.0


class RunningMeanStd(NamedTuple):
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
