"""A deterministic actor and twin critics, each with its own reading of what is seen."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.nets.gru import GRU
from beliefrl.nets.layers import MLP, RELU_GAIN, Linear, relu
from beliefrl.nets.pixels import Trunk
from beliefrl.nets.senses import PartsConfig, Seen, Senses
from beliefrl.nets.values import LayersConfig, TwinCritic

Action = Float[Array, "batch action"]
Vectors = Float[Array, "batch _"]


class Reader(eqx.Module):
    trunk: Trunk | None
    gru: GRU | None
    layers: dict[str, Linear]
    config: PartsConfig = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, senses: Senses, config: PartsConfig, judges: bool
    ) -> None:
        """One that `judges` is given an action too."""
        self.config, self.trunk, self.gru, self.layers = config, None, None, {}
        sight = senses.pixels.trunk if senses.pixels and senses.encoder else 0
        size = sight + senses.features.sizes["state"]
        if senses.encoder is not None and senses.pixels is not None:
            starts_blind = not judges and senses.pixels.blind_frames > 0
            self.trunk = Trunk(rng, senses.encoder.size, sight, gain=float(not starts_blind))
        if senses.context.steps:
            hidden = senses.context.hidden_size
            self.gru = GRU(rng, senses.token_size + sight, hidden, senses.context.steps)
            size += hidden
        for part in senses.special:
            rows = len(part.categories) // part.columns
            columns = part.columns + (judges and part.name == config.past_actions)
            if part.name in (*config.embedded, *config.pooled):
                inputs = columns if part.name in config.pooled else rows * columns
                self.layers[part.name] = Linear(rng, inputs, config.width, RELU_GAIN / 2)
            size += config.width if part.name in self.layers else rows * columns
        self.size = size

    def summary(self, seen: Seen) -> dict[str, Vectors]:
        """`sight`, `state` and `context`, as far as it has them."""
        found = {} if seen.state is None else {"state": seen.state}
        if self.trunk is not None and seen.sight is not None:
            found["sight"] = self.trunk(seen.sight)
        if self.gru is not None and seen.tokens is not None and seen.present is not None:
            tokens = seen.tokens
            if self.trunk is not None and seen.past_sight is not None:
                sights = jax.lax.stop_gradient(self.trunk)(seen.past_sight)
                tokens = jnp.concatenate([tokens, sights], axis=-1)
            found["context"] = self.gru.last(tokens, seen.present)
        return found

    def __call__(self, seen: Seen, action: Action | None = None) -> Vectors:
        pieces = list(self.summary(seen).values())
        for name, rows in sorted(seen.parts.items()):
            if action is not None and name == self.config.past_actions:
                rows = jnp.concatenate([rows, self._distances(rows, action)], axis=-1)
            flat = rows.reshape(len(rows), -1)
            if name in self.config.pooled:
                pieces.append(relu(self.layers[name](rows)).sum(axis=1))
            else:
                pieces.append(relu(self.layers[name](flat)) if name in self.layers else flat)
        return jnp.concatenate(pieces, axis=-1)

    def _distances(
        self, rows: Float[Array, "batch row action"], action: Action
    ) -> Float[Array, "batch row 1"]:
        borders = np.cumsum(self.config.action_groups, dtype=int)[:-1]
        squares = jnp.split((rows - action[:, None]) ** 2, borders, axis=-1)
        # A norm has no gradient at zero.
        norms = [jnp.sqrt(x.sum(axis=-1, keepdims=True) + 1e-12) for x in squares]
        return sum(norms[1:], norms[0]) / len(norms)


class Actor(eqx.Module):
    reader: Reader
    network: MLP

    def __init__(
        self, rng: np.random.Generator, senses: Senses, parts: PartsConfig, config: LayersConfig
    ) -> None:
        self.reader = Reader(rng, senses, parts, judges=False)
        sizes = [self.reader.size, *config.layers, senses.layout.actions]
        self.network = MLP(rng, sizes, relu, output_gain=0.01)

    def __call__(self, seen: Seen) -> Action:
        return jnp.tanh(self.unsquashed(seen))

    def unsquashed(self, seen: Seen) -> Action:
        return self.network(self.reader(seen))


class Critic(eqx.Module):
    reader: Reader
    twins: TwinCritic

    def __init__(
        self, rng: np.random.Generator, senses: Senses, parts: PartsConfig, config: LayersConfig
    ) -> None:
        self.reader = Reader(rng, senses, parts, judges=True)
        self.twins = TwinCritic(rng, config, self.reader.size, senses.layout.actions)

    def __call__(self, seen: Seen, action: Action) -> Float[Array, "2 batch"]:
        return self.twins(self.reader(seen, action), action)
