"""A keyed memory: a slot for each action, and one for each action in each state.

One small network reads the slots of every action alike. So what it learns of one arm, or of one
square of a board, holds for all of them, and its weights do not grow with their number.
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.core.trials import Transition
from beliefrl.envs.spec import Spec
from beliefrl.nets.distributions import combination, combinations
from beliefrl.nets.layers import RELU_GAIN, Linear, normc, parameter, relu
from beliefrl.nets.normaliser import Normaliser

MOST_SLOTS = 256
"""Of actions, and of states that each get a key of their own."""
_FEWEST_STATES, _LEARNED_KEYS, _LEARNED, _BLOCK, _WIDTH, _LOGIT_GAIN = 4, (4, 16), 2, 32, 16, 10.0
_CHANNELS = 2 + _LEARNED
Slots = Float[Array, "feature *batch action"]


class Tables(NamedTuple):
    """Each slot holds a count, a sum of rewards, and sums of learned features."""

    by_action: Float[Array, "*batch channel_action"]
    by_state: Float[Array, "*batch key channel_action"] | None


def slot_count(spec: Spec) -> int:
    """One for each combination of choices; 0 where actions are real numbers or too many."""
    count = math.prod(spec.action_categories)
    return count if count <= MOST_SLOTS else 0


class KeyedMemory(eqx.Module):
    """Adds what each step showed to its action's slots, and recalls those of the present state.

    A few discrete states have a key each. Other states share learned keys, softly.
    """

    to_slot: Linear
    to_keys: Float[Array, "state key"] | None
    spec: Spec = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, spec: Spec, state: int) -> None:
        self.spec = spec
        self.to_slot = Linear(rng, 1 + (self._entry_size or state), _LEARNED)
        learns = not self._entry_size and not 0 < self._states <= MOST_SLOTS
        # Each key starts on one entry, so states that come as one-hot vectors are told apart.
        shape = (state, int(np.clip(state, *_LEARNED_KEYS)))
        self.to_keys = parameter(normc(rng, *shape, 0.5) + 2 * np.eye(*shape)) if learns else None

    @property
    def size(self) -> int:
        """The number of features that it recalls for each action."""
        own = (1 + _CHANNELS) * (2 if self._keys else 1) + self._entry_size
        return own + _CHANNELS * len(self._neighbours)

    def start(self) -> Tables:
        width = slot_count(self.spec) * _CHANNELS
        return Tables(jnp.zeros(width), jnp.zeros((self._keys, width)) if self._keys else None)

    def write(self, tables: Tables, normaliser: Normaliser, step: Transition) -> Tables:
        added = self._added(normaliser, step)
        if tables.by_state is None:
            return Tables(tables.by_action + added, None)
        key = self._key(normaliser, step.observation)
        return Tables(tables.by_action + added, tables.by_state + key[:, None] * added[None])

    def recall(self, tables: Tables, normaliser: Normaliser, observation: Array) -> Slots:
        here = None
        if tables.by_state is not None:
            here = jnp.einsum("...k,...kv->...v", self._key(normaliser, observation), tables[1])
        return self._features(tables.by_action, here, observation)

    def recall_along(self, normaliser: Normaliser, steps: Transition, after: bool = False) -> Slots:
        """What `recall` gives before each step of whole trials, or in the true state after it."""
        added, here = self._added(normaliser, steps), None
        asking = steps.next_observation if after else steps.observation
        if self._keys:
            queries, keys = (self._key(normaliser, x) for x in (asking, steps.observation))
            here = _keyed_sums(queries, keys, added, after)
        one = jnp.ones((*steps.reward.shape, 1))
        return self._features(_keyed_sums(one, one, added, after), here, asking)

    def _added(self, normaliser: Normaliser, steps: Transition) -> Float[Array, "*batch width"]:
        reward = normaliser.reward_moments.standardise(steps.reward[..., None])
        chosen = combination(steps.action, self.spec.action_categories)
        if self._entry_size:
            entries = self._entries(steps.next_observation)
            shown = jnp.stack([(chosen * x).sum(axis=-1) for x in entries], axis=-1)
        else:
            shown = normaliser.state(normaliser.next_observation(steps))
        learned = jnp.tanh(self.to_slot(jnp.concatenate([reward, shown], axis=-1)))
        values = [reward, *jnp.split(learned, _LEARNED, axis=-1)]
        return jnp.concatenate([chosen, *(chosen * x for x in values)], axis=-1)

    def _features(self, anywhere: Array, here: Array | None, observation: Array) -> Slots:
        """Each slot's means, shrunk towards zero, and the weight of that prior."""
        features = self._entries(observation)
        for sums in (anywhere,) if here is None else (here, anywhere):
            count, *rest = jnp.split(sums, _CHANNELS, axis=-1)
            prior = 1 / (1 + jax.lax.stop_gradient(count))
            own = [2 * prior - 1, *(x * prior for x in rest)]
            features += [*own, 2 * jnp.sqrt(prior) - 1]
        return jnp.stack(features + [x @ near for near in self._neighbours for x in own])

    def _key(self, normaliser: Normaliser, observation: Array) -> Float[Array, "*batch key"]:
        if self.to_keys is not None:
            return jax.nn.softmax(normaliser.state(observation) @ self.to_keys)
        return combination(self._own(observation), self.spec.state_categories)

    def _entries(self, observation: Array) -> list[Float[Array, "*batch action"]]:
        return [1.0 * (self._own(observation) == value) for value in range(self._entry_size)]

    def _own(self, observation: Array) -> Array:
        """The observation without its action mask."""
        if (mask := self.spec.mask) is None:
            return observation
        return jnp.concatenate([observation[..., : mask.start], observation[..., mask.stop :]], -1)

    @property
    def _states(self) -> int:
        return math.prod(self.spec.state_categories)

    @property
    def _keys(self) -> int:
        if self.to_keys is not None:
            return self.to_keys.shape[1]
        # Two or three values are more often an answer to the last action than a place.
        return self._states if _FEWEST_STATES <= self._states <= MOST_SLOTS else 0

    @property
    def _entry_size(self) -> int:
        """The values that a square can take, if there is one square per action; else 0."""
        entries = self.spec.state_categories
        is_board = len(entries) == slot_count(self.spec) and self._states > MOST_SLOTS
        return entries[0] if is_board and len(set(entries)) == 1 else 0

    @property
    def _neighbours(self) -> list[Float[np.ndarray, "action action"]]:
        """Adjacency matrices of joint actions that differ by 1 in one choice, and in two."""
        places = combinations(self.spec.action_categories)
        if places.shape[1] == 1:
            return []
        apart = np.abs(places[:, None] - places[None])
        return [
            ((apart.max(-1) == 1) & (apart.sum(-1) == n)).astype(np.float32) / 2 for n in (1, 2)
        ]


def _keyed_sums(
    queries: Float[Array, "trial time key"],
    keys: Float[Array, "trial time key"],
    values: Float[Array, "trial time width"],
    with_own: bool,
) -> Float[Array, "trial time width"]:
    """sum over u < t of (query_t . key_u) value_u, or over u <= t `with_own`.

    Steps of one block meet directly and earlier ones through a table, so each costs the same
    however long the trial is (linear attention in chunks; Hua et al., 2022).
    """
    trials, steps, _ = values.shape
    length = math.ceil(steps / math.ceil(steps / _BLOCK))
    padding = ((0, 0), (0, -steps % length), (0, 0))
    q, k, v = (
        jnp.pad(x, padding).reshape(trials, -1, length, x.shape[-1])
        for x in (queries, keys, values)
    )
    earlier = np.tri(length, k=with_own - 1, dtype=np.float32)[None, None]
    sums = (q @ k.mT * earlier) @ v
    if steps > length:
        tables = jnp.pad((k.mT @ v)[:, :-1], ((0, 0), (1, 0), (0, 0), (0, 0)))
        sums += q @ tables.cumsum(axis=1)
    return sums.reshape(trials, -1, values.shape[-1])[:, :steps]


class SlotReader(eqx.Module):
    """Scores each action from its own slots, conditioned on the policy's other inputs."""

    of_slots: Float[Array, "feature width"]
    of_context: Linear
    to_score: Float[Array, " width"]
    size: int = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, features: int, context: int) -> None:
        self.of_slots = parameter(normc(rng, features, _WIDTH, RELU_GAIN))
        self.of_context = Linear(rng, context, _WIDTH, 0.3)
        self.to_score, self.size = parameter(np.zeros(_WIDTH)), 2 * _WIDTH

    def __call__(
        self, slots: Slots, context: Float[Array, "*batch context"]
    ) -> tuple[Float[Array, "*batch action"], Float[Array, "*batch size"]]:
        """(each action's logit, an overview of all the slots for the actor and the critic)"""
        # With the actions last, every loop is long enough to vectorise.
        bias = self.of_context(context)[..., None]
        read = relu(jnp.tensordot(self.of_slots, slots, (0, 0)) + jnp.moveaxis(bias, -2, 0))
        scores = jnp.tensordot(_LOGIT_GAIN * self.to_score, read, 1)
        # The value of a trial lies mostly in the actions that will be taken.
        likely = jax.nn.softmax(jax.lax.stop_gradient(scores))[None]
        overview = jnp.concatenate([read.mean(axis=-1), (read * likely).sum(axis=-1)])
        return scores, jnp.moveaxis(overview, 0, -1)
