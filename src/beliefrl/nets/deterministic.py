"""TD3's deterministic actor and twin critics, each with its own context encoder."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.nets.convolution import Trunk
from beliefrl.nets.gru import GRU, fast_last_summary
from beliefrl.nets.layers import MLP, RELU_GAIN, Linear, Module, relu
from beliefrl.nets.sequences import MakeMemory, SequenceModel, last_summary
from beliefrl.nets.values import LayersConfig, TwinCritic
from beliefrl.nets.window_encoder import EncodedWindow, InputPartsConfig, WindowEncoder

Action = Float[Array, "batch action"]
Vectors = Float[Array, "batch _"]


class ContextEncoder(Module):
    """Sums up an encoded window as one vector, with MQL's context (Fakoor et al., 2020).

    The actor and the critic each have their own. A critic's also takes the action to score.
    """

    stored_as: ClassVar = {"sequence_model": "gru"}
    trunk: Trunk | None
    sequence_model: SequenceModel | None
    layers: dict[str, Linear]
    config: InputPartsConfig = eqx.field(static=True)
    action_units: tuple[tuple[float, ...], ...] = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, encoder: WindowEncoder, memory: MakeMemory, for_critic: bool
    ) -> None:
        config, self.action_units = encoder.parts, encoder.action_units
        self.config, self.trunk, self.sequence_model, self.layers = config, None, None, {}
        sight = encoder.pixels.trunk if encoder.pixels and encoder.convolutions else 0
        size = sight + encoder.normaliser.sizes["state"]
        if encoder.convolutions is not None and encoder.pixels is not None:
            starts_blind = not for_critic and encoder.pixels.blind_frames > 0
            self.trunk = Trunk(rng, encoder.convolutions.size, sight, gain=float(not starts_blind))
        if encoder.context.steps:
            self.sequence_model = memory(rng, encoder.token_size + sight)
            size += self.sequence_model.size
        for part in encoder.special:
            rows = len(part.categories) // part.columns
            columns = part.columns + (for_critic and part.name == config.past_actions)
            if part.name in (*config.embedded, *config.pooled):
                inputs = columns if part.name in config.pooled else rows * columns
                self.layers[part.name] = Linear(rng, inputs, config.width, RELU_GAIN / 2)
            size += config.width if part.name in self.layers else rows * columns
        self.size = size

    def summary(self, seen: EncodedWindow) -> dict[str, Vectors]:
        """Those that exist of `sight` (image features), `state` and `context`."""
        found = {} if seen.state is None else {"state": seen.state}
        if self.trunk is not None and seen.sight is not None:
            found["sight"] = self.trunk(seen.sight)
        if self.sequence_model is not None and seen.tokens is not None and seen.present is not None:
            tokens = seen.tokens
            if self.trunk is not None and seen.past_sight is not None:
                sights = jax.lax.stop_gradient(self.trunk)(seen.past_sight)
                tokens = jnp.concatenate([tokens, sights], axis=-1)
            in_training = isinstance(self.sequence_model, GRU) and len(tokens) > 1
            last: Any = fast_last_summary if in_training else last_summary
            found["context"] = last(self.sequence_model, tokens, seen.present)
        return found

    def __call__(self, seen: EncodedWindow, action: Action | None = None) -> Vectors:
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
        """The rows are observed in the environment's units, and `action` runs from -1 to 1."""
        centre, radius = np.array(self.action_units, np.float32)[:, None, None]
        rows = (rows - centre) / radius
        borders = np.cumsum(self.config.action_groups, dtype=int)[:-1]
        squares = jnp.split((rows - action[:, None]) ** 2, borders, axis=-1)
        # A norm has no gradient at zero.
        norms = [jnp.sqrt(x.sum(axis=-1, keepdims=True) + 1e-12) for x in squares]
        return sum(norms[1:], norms[0]) / len(norms)


class Actor(Module):
    stored_as: ClassVar = {"context": "reader"}
    context: ContextEncoder
    network: MLP

    def __init__(
        self,
        rng: np.random.Generator,
        encoder: WindowEncoder,
        memory: MakeMemory,
        config: LayersConfig,
    ) -> None:
        self.context = ContextEncoder(rng, encoder, memory, for_critic=False)
        sizes = [self.context.size, *config.layers, encoder.layout.actions]
        self.network = MLP(rng, sizes, relu, output_gain=0.01)

    def __call__(self, seen: EncodedWindow) -> Action:
        return self.squashed(self.unsquashed(seen), seen)

    def squashed(self, output: Action, seen: EncodedWindow) -> Action:
        """With inertia k, the action is k a_{t-1} + (1 - k) tanh(output)."""
        config = self.context.config
        if not config.inertia or config.past_actions is None:
            return jnp.tanh(output)
        kept = config.kept_share(output.shape[-1])[None]
        return kept * seen.parts[config.past_actions][:, -1] + (1 - kept) * jnp.tanh(output)

    def unsquashed(self, seen: EncodedWindow) -> Action:
        return self.network(self.context(seen))


class Critic(Module):
    stored_as: ClassVar = {"context": "reader"}
    context: ContextEncoder
    twins: TwinCritic

    def __init__(
        self,
        rng: np.random.Generator,
        encoder: WindowEncoder,
        memory: MakeMemory,
        config: LayersConfig,
    ) -> None:
        self.context = ContextEncoder(rng, encoder, memory, for_critic=True)
        self.twins = TwinCritic(rng, config, self.context.size, encoder.layout.actions)

    def __call__(self, seen: EncodedWindow, action: Action) -> Float[Array, "2 batch"]:
        return self.twins(self.context(seen, action), action)
