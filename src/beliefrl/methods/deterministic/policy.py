"""An actor whose memory is the window of its latest rows."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.data.acting import Percept, Policy
from beliefrl.data.trials import Transition
from beliefrl.nets.readers import Actor
from beliefrl.nets.senses import Senses
from beliefrl.nets.windows import Rows, Window


class Memory(NamedTuple):
    age: Float[Array, ""]
    past: Rows | None
    held: Rows | None
    """The decision whose action is being repeated."""
    held_for: Float[Array, ""]


class WindowPolicy(Policy):
    """It holds its own actions, so that a loaded or exported agent needs no wrapper."""

    senses: Senses
    actor: Actor
    exploration: Float[Array, ""]
    random: Float[Array, ""]
    """1 while the noise is uniform over all actions; the untrained actor then gives about 0."""
    noisy_share: float = eqx.field(static=True)

    def start(self) -> Memory:
        layout = self.senses.layout
        past = _held_arrays(layout.blank(layout.lookback)) if layout.lookback else None
        held = _held_arrays(layout.blank(1)) if layout.repeat > 1 else None
        return Memory(jnp.zeros(()), past, held, jnp.zeros(()))

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape action"]:
        normal = jax.random.normal(key, (*shape, self.senses.layout.actions))
        return normal * (
            jax.random.uniform(jax.random.fold_in(key, 1), (*shape, 1))
            < jnp.maximum(self.noisy_share, self.random)
        )

    def act(self, memory: Memory, percept: Percept, noise: Array) -> tuple[Array, None]:
        mean = self.actor(self.senses(self.window(memory, percept.observation)))[0]
        noise = jnp.where(self.random > 0, jax.lax.erf(noise * 0.5**0.5), self.exploration * noise)
        action = jnp.clip(mean + noise, -1, 1)
        if memory.held is not None:
            action = jnp.where(memory.held_for > 0, memory.held.action[0], action)
        return action, None

    def window(self, memory: Memory, observation: Array) -> Window:
        rows = self._row(observation, memory.age)
        if memory.past is not None:
            rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), memory.past, rows)
        return jax.tree.map(lambda leaf: leaf[None], _with_empty(rows))

    def observe(self, memory: Memory, transition: Transition) -> Memory:
        row = self._row(transition.observation, memory.age)._replace(action=transition.action[None])
        if memory.held is not None:
            row = _either(memory.held_for > 0, memory.held, row)
        row = row._replace(reward=row.reward + transition.reward)
        ended, held_for = transition.episode_end, memory.held_for + 1
        over = ended | (held_for >= self.senses.layout.repeat)
        past, age = memory.past, jnp.where(over, memory.age + 1, memory.age)
        if past is not None:
            past = _either(over, _pushed(past, row), past)
            final = self._row(transition.next_observation, age)._replace(final=jnp.ones(1))
            past = _either(ended, _pushed(past, final), past)
        held = None if memory.held is None else row
        return Memory(jnp.where(ended, 0, age), past, held, jnp.where(over, 0, held_for))

    def without_history(self, memory: Memory) -> Memory | None:
        if not self.senses.context.steps or memory.past is None:
            return None
        return memory._replace(past=memory.past._replace(present=0 * memory.past.present))

    def _row(self, observation: Array, age: Array) -> Rows:
        layout, seen = self.senses.layout, observation[None]
        row = layout.blank(1)._replace(age=age[None], present=np.ones(1, np.float32))
        return _held_arrays(
            row._replace(image=layout.image(seen, jnp), vector=layout.vector(seen, jnp))
        )


def _held_arrays(rows: Rows) -> Any:
    """Without the empty ones, which an export could not hold."""
    return Rows(*(jnp.asarray(leaf) if leaf.size else None for leaf in rows))  # type: ignore[arg-type]


def _with_empty(rows: Any) -> Rows:
    return rows._replace(vector=jnp.zeros((len(rows.age), 0))) if rows.vector is None else rows


def _pushed(past: Rows, row: Rows) -> Rows:
    return jax.tree.map(lambda a, b: jnp.concatenate([a[1:], b]) if len(a) > 1 else b, past, row)


def _either(condition: Array, chosen: Rows, otherwise: Rows) -> Rows:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
