"""Episodic and Hebbian memory for the control level (Rohani et al., 2022). All for one trial."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from beliefrl.errors import UsageError
from beliefrl.methods.bimrl.hebbian import Plasticity, Weights
from beliefrl.nets.layers import Embedding, Linear, normalised, normc, parameter, relu
from beliefrl.nets.modular import lowest
from beliefrl.nets.normaliser import Inputs
from beliefrl.rl.episodes import EpisodeGrid
from beliefrl.settings.values import NonNegative, Positive, Range, Width

_HEADS, _MIXING_HEADS, _MIXING_KEY = 4, 2, 8
Offers = Float[Array, "*batch 2 offer"]
"""A key and a value from each store, the episodic one first."""


@dataclass(frozen=True, kw_only=True)
class RecallConfig:
    episodic: bool = False
    """Give the control level a slot for each step of the episode, which it reads by attention."""
    hebbian: Literal["none", "matrix", "elementwise"] = "none"
    """The rule by which an episode's most used slots pass into a matrix that lasts the trial."""
    holds: Literal["output", "outcome"] = "output"
    """A slot has the level's output under the observation that a step reached; or the step's
    action, reward and next observation, under the observation that it was taken in."""
    kept_share: Annotated[float, Range(0, 1, includes_low=False)] = 0.5
    """How many slots pass into that matrix, as a share of the time limit."""
    key_size: Width = 32
    """Width of the keys of both stores."""
    plasticity: Positive | None = None
    """The rule's step size; none takes one that is stable for any length of episode."""
    ceiling: Positive = 1.0
    """The weight that associations grow towards."""
    reconstruction_weight: NonNegative = 0.0
    """Weight on recalling, at the end of a trial, the control level's output at each step."""

    def check(self, has_control: bool) -> None:
        if self.reconstruction_weight and not self.episodic:
            raise UsageError(
                "recall.reconstruction_weight is a loss on memory, and there is none. Set "
                "recall.episodic to true, or the weight to 0."
            )
        if self.reconstruction_weight and self.holds == "outcome":
            raise UsageError(
                "recall.reconstruction_weight is a loss on recalling the level's output. Set "
                "recall.holds to output, or the weight to 0."
            )
        if self.hebbian != "none" and not self.episodic:
            raise UsageError(
                "The Hebbian memory is filled from the episodic one. Set recall.episodic to true, "
                "or recall.hebbian to none."
            )
        if self.episodic and not has_control:
            raise UsageError("Only the control level reads memory. Add control to core.levels.")


class Slots(NamedTuple):
    """The keys and values that steps write. The last two fields are for the Hebbian store."""

    key: Float[Array, "*slot key"]
    value: Float[Array, "*slot value"]
    lasting_key: Float[Array, "*slot key"] | None
    lasting_value: Float[Array, "*slot value"] | None


class Cues(NamedTuple):
    """The queries to the two stores."""

    episodic: Float[Array, "*batch head key"]
    hebbian: Float[Array, "*batch key"] | None


class Stores(NamedTuple):
    slots: Slots
    usage: Float[Array, " slot"]
    count: Float[Array, ""]  # type: ignore[assignment]
    weights: Weights | None
    consolidated: Bool[Array, ""]


class Hebbian(eqx.Module):
    address: Embedding
    to_key: Linear
    to_value: Linear
    to_cue: Linear
    to_offer: Linear
    plasticity: Plasticity


class Recall(eqx.Module):
    """The episodic and Hebbian stores. Each step reads them, updates the level, and writes."""

    address: Embedding
    to_key: Linear
    to_value: Linear
    to_cue: Linear
    to_offer: Linear
    hebbian: Hebbian | None
    to_query: Float[Array, "hidden query"]
    capacity: int = eqx.field(static=True)
    kept: int = eqx.field(static=True)
    """How many slots of an episode are consolidated."""
    outcome: tuple[str, ...] = eqx.field(static=True)
    """The parts of a step that a slot holds; none if it holds the level's output."""

    def __init__(
        self,
        rng: np.random.Generator,
        config: RecallConfig,
        sizes: dict[str, int],
        capacity: int,
    ) -> None:
        """`sizes` are those of the `state`, the `belief`, and the level's `hidden` and `output`."""
        key, value, self.capacity = config.key_size, sizes["output"], capacity
        offer = _MIXING_HEADS * (_MIXING_KEY + value)
        self.kept = max(1, int(capacity * config.kept_share))
        parts = ("action", "reward", "next_state") if config.holds == "outcome" else ()
        self.outcome = tuple(name for name in parts if name in sizes)
        held = sum(sizes[name] for name in self.outcome) or value

        def maps(heads: int) -> tuple[Embedding, Linear, Linear, Linear, Linear]:
            read = {name: sizes[name] for name in ("state", "belief")}
            address = Embedding(rng, read, {"state": key, "belief": 0}, _unchanged)
            to_key = Linear(rng, address.size, key)
            # A cue starts as the key of its own place, so the stores are addressed by content.
            to_cue = jax.tree.map(lambda x: parameter(np.tile(x, heads)), to_key)
            return (
                address,
                to_key,
                Linear(rng, held, value),
                to_cue,
                Linear(rng, heads * value, offer),
            )

        self.address, self.to_key, self.to_value, self.to_cue, self.to_offer = maps(_HEADS)
        self.hebbian = None
        if config.hebbian != "none":
            rate = config.plasticity or 1 / (self.kept * key)
            rule = Plasticity(rng, config.hebbian, (key, value), rate, config.ceiling)
            self.hebbian = Hebbian(*maps(1), rule)
        self.to_query = parameter(normc(rng, sizes["hidden"], _MIXING_HEADS * _MIXING_KEY, 1.0))

    def start(self) -> Stores:
        key, value = (jnp.zeros((self.capacity, len(x.bias))) for x in (self.to_key, self.to_value))
        slots, weights = Slots(key, value, None, None), None
        if self.hebbian is not None:
            slots, weights = Slots(key, value, key, value), jnp.zeros_like(key.T @ value)
        return Stores(slots, jnp.zeros(self.capacity), jnp.zeros(()), weights, jnp.array(False))

    def cues(self, state: Array, belief: Array) -> Cues:
        place = {"state": state, "belief": jax.lax.stop_gradient(belief)}
        episodic = self.to_cue(self.address(place)).reshape(*state.shape[:-1], _HEADS, -1)
        if (store := self.hebbian) is None:
            return Cues(episodic, None)
        return Cues(episodic, normalised(relu(store.to_cue(store.address(place)))))

    def keys(self, state: Array, belief: Array) -> Float[Array, "*batch key"]:
        return self.to_key(self.address({"state": state, "belief": jax.lax.stop_gradient(belief)}))

    def slots(self, step: Inputs, belief: Array, output: Array) -> Slots:
        belief, output = jax.lax.stop_gradient((belief, output))
        state = step["state" if self.outcome else "next_state"]
        held = jnp.concatenate([step[name] for name in self.outcome] or [output], axis=-1)
        key, value = self.keys(state, belief), self.to_value(held)
        if (store := self.hebbian) is None:
            return Slots(key, value, None, None)
        lasting = store.to_key(store.address({"state": state, "belief": belief}))
        return Slots(key, value, normalised(relu(lasting)), normalised(relu(store.to_value(held))))

    def read(self, stores: Stores, cues: Cues) -> tuple[Offers, Float[Array, " slot"]]:
        """(what the stores offer one step, its attention on each slot)"""
        filled = np.arange(self.capacity, dtype=np.float32) < stores.count
        cues = jax.tree.map(lambda leaf: leaf[None], cues)
        offers, weights = self._offers(
            cues, stores.slots, filled[None], stores.weights, stores.consolidated
        )
        return offers[0], weights[0]

    def write(
        self, stores: Stores, new: Slots, used: Float[Array, " slot"], ended: Bool[Array, ""]
    ) -> Stores:
        """Fills the next slot, if any is left. At an episode's end, consolidates and empties."""
        index = jnp.arange(self.capacity, dtype=np.float32)
        here = (index == stores.count)[:, None]
        slots = jax.tree.map(lambda old, x: jnp.where(here, x[None], old), stores.slots, new)
        usage, count, weights = stores.usage + used, stores.count + 1, stores.weights
        if weights is not None:
            changed = self.consolidate(weights, slots, usage, index < count)
            weights = jnp.where(ended, changed, weights)
        usage, count = jnp.where(ended, 0, usage), jnp.where(ended, 0, count)
        return Stores(slots, usage, count, weights, stores.consolidated | ended)

    def consolidate(
        self,
        weights: Weights,
        slots: Slots,
        usage: Float[Array, " slot"],
        filled: Bool[Array, " slot"],
    ) -> Weights:
        """Writes the slots with the most attention per step of age into the Hebbian weights."""
        assert self.hebbian and slots.lasting_key is not None and slots.lasting_value is not None
        age = filled.sum(dtype=jnp.float32) - np.arange(len(usage), dtype=np.float32)
        score = jnp.where(filled, usage / jnp.maximum(age, 1), -1)
        chosen = (lowest(-score, self.kept) & filled)[:, None]
        keys, values = (jnp.where(chosen, x, 0) for x in (slots.lasting_key, slots.lasting_value))
        return self.hebbian.plasticity(weights, keys, values)

    def mix(
        self, hidden: Float[Array, "*batch hidden"], offers: Offers
    ) -> tuple[Float[Array, "*batch value"], Float[Array, "*batch 2"]]:
        """(what is recalled, the attention on each store)"""
        batch = hidden.shape[:-1]
        queries = (hidden @ self.to_query).reshape(*batch, 1, _MIXING_HEADS, _MIXING_KEY)
        keys, values = jnp.split(offers.reshape(*batch, 2, _MIXING_HEADS, -1), [_MIXING_KEY], -1)
        weights = jax.nn.softmax((queries * keys).sum(axis=-1) / _MIXING_KEY**0.5, axis=-2)
        return (weights[..., None] * values).sum(axis=(-3, -2)), weights.mean(axis=-1)

    def replay(self, cues: Cues, slots: Slots, grid: EpisodeGrid) -> tuple[Offers, Offers]:
        """(what `read` offers at each step of a trial, what the stores would offer at its end)

        Attention does not depend on the level's state, so each episode is read all at once.
        """
        earlier = np.tri(grid.filled.shape[1], k=-1, dtype=bool)

        def episode(weights: Any, at: Any) -> Any:
            cues, slots, filled, index = at
            offers, read = self._offers(cues, slots, earlier, weights, index > 0)
            if weights is not None:
                usage = jax.lax.stop_gradient(jnp.where(filled[:, None], read, 0).sum(axis=0))
                weights = self.consolidate(weights, slots, usage, filled)
            return weights, offers

        split = jax.tree.map(grid.split, (cues, slots))
        along = (*split, grid.filled, jnp.arange(len(grid.filled)))
        weights, offers = jax.lax.scan(episode, self.start().weights, along)
        last = jax.tree.map(lambda leaf: leaf[-1], split[1])
        at_end, _ = self._offers(cues, last, grid.filled[-1:], weights, jnp.array(True))
        return grid.join(offers), at_end

    def _offers(
        self, cues: Cues, slots: Slots, visible: Any, weights: Any, consolidated: Bool[Array, ""]
    ) -> tuple[Offers, Float[Array, "query slot"]]:
        read = attention(cues.episodic, slots.key, visible)
        found = (read.reshape(-1, read.shape[-1]) @ slots.value).reshape(len(read), -1)
        # Slots fill from the first.
        episodic = jnp.where(visible[:, :1], self.to_offer(found), 0)
        hebbian = jnp.zeros_like(episodic)
        if self.hebbian is not None:
            hebbian = jnp.where(consolidated, self.hebbian.to_offer(cues.hebbian @ weights), 0)
        return jnp.stack([episodic, hebbian], axis=1), read.mean(axis=1)


def _unchanged(x: Array) -> Array:
    return x


def attention(
    queries: Float[Array, "query head size"],
    keys: Float[Array, "slot size"],
    visible: Bool[Array, "query slot"],
) -> Float[Array, "query head slot"]:
    """softmax(q.k / sqrt(size)) over the visible slots; zeros where none is."""
    scores = (queries.reshape(-1, keys.shape[1]) @ keys.T).reshape(*queries.shape[:2], -1)
    # A finite logit keeps the gradient finite when nothing is visible.
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores / keys.shape[1] ** 0.5, -1e9))
    return jnp.where(visible[:, None], weights, 0)
