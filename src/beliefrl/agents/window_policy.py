"""An actor whose memory is the window of its latest rows."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.core.policy import Percept, Policy
from beliefrl.core.trials import Transition, tree_where
from beliefrl.nets.deterministic import Actor
from beliefrl.nets.window_encoder import WindowEncoder
from beliefrl.nets.windows import Rows, Window
from beliefrl.rl.algorithm import Stage
from beliefrl.rl.td3 import TD3


class WindowMemory(NamedTuple):
    age: Float[Array, ""]
    past: Rows | None
    held: Rows | None
    """The decision whose action is being repeated."""
    held_for: Float[Array, ""]


class WindowPolicy(Policy):
    """TD3's actor. It repeats its own actions, so a loaded or exported agent needs no wrapper."""

    stored_as: ClassVar = {"encoder": "senses"}
    encoder: WindowEncoder
    actor: Actor
    exploration: Float[Array, ""]
    random: Float[Array, ""]
    """1 while the noise is uniform over all actions."""
    noisy_share: float = eqx.field(static=True)
    algorithm: TD3 = eqx.field(static=True)

    @property
    def description(self) -> str:
        inputs = self.encoder.parts
        return str([inputs.inertia, inputs.action_groups]) if inputs.inertia else ""

    def start(self) -> WindowMemory:
        layout = self.encoder.layout
        past = _held_arrays(layout.blank(layout.lookback)) if layout.lookback else None
        held = _held_arrays(layout.blank(1)) if layout.repeat > 1 else None
        return WindowMemory(jnp.zeros(()), past, held, jnp.zeros(()))

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape action"]:
        coins = jax.random.uniform(jax.random.fold_in(key, 1), (*shape, 1))
        return self.algorithm.noise(key, shape) * (
            coins < jnp.maximum(self.noisy_share, self.random)
        )

    def act(self, memory: WindowMemory, percept: Percept, noise: Array) -> tuple[Array, None]:
        seen = self.encoder(self.window(memory, percept.observation))
        action = self.algorithm.act(
            self.actor, seen, noise, Stage(0, self.exploration, self.random)
        )
        if memory.held is not None:
            action = jnp.where(memory.held_for > 0, memory.held.action[0], action)
        return action, None

    def window(self, memory: WindowMemory, observation: Array) -> Window:
        rows = self._row(observation, memory.age)
        if memory.past is not None:
            rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), memory.past, rows)
        return jax.tree.map(lambda leaf: leaf[None], _with_empty(rows))

    def observe(self, memory: WindowMemory, transition: Transition) -> WindowMemory:
        row = self._row(transition.observation, memory.age)._replace(action=transition.action[None])
        if memory.held is not None:
            row = tree_where(memory.held_for > 0, memory.held, row)
        row = row._replace(reward=row.reward + transition.reward)
        ended, held_for = transition.episode_end, memory.held_for + 1
        over = ended | (held_for >= self.encoder.layout.repeat)
        past, age = memory.past, jnp.where(over, memory.age + 1, memory.age)
        if past is not None:
            past = tree_where(over, _pushed(past, row), past)
            final = self._row(transition.next_observation, age)._replace(final=jnp.ones(1))
            past = tree_where(ended, _pushed(past, final), past)
        held = None if memory.held is None else row
        return WindowMemory(jnp.where(ended, 0, age), past, held, jnp.where(over, 0, held_for))

    def without_history(self, memory: WindowMemory) -> WindowMemory | None:
        if not self.encoder.context.steps or memory.past is None:
            return None
        return memory._replace(past=memory.past._replace(present=0 * memory.past.present))

    def _row(self, observation: Array, age: Array) -> Rows:
        layout, seen = self.encoder.layout, observation[None]
        row = layout.blank(1)._replace(age=age[None], present=np.ones(1, np.float32))
        return _held_arrays(
            row._replace(image=layout.image(seen, jnp), vector=layout.vector(seen, jnp))
        )


def _held_arrays(rows: Rows) -> Any:
    """The rows with each empty array replaced by None, since exports cannot hold those."""
    return Rows(*(jnp.asarray(leaf) if leaf.size else None for leaf in rows))  # type: ignore[arg-type]


def _with_empty(rows: Any) -> Rows:
    return rows._replace(vector=jnp.zeros((len(rows.age), 0))) if rows.vector is None else rows


def _pushed(past: Rows, row: Rows) -> Rows:
    return jax.tree.map(lambda a, b: jnp.concatenate([a[1:], b]) if len(a) > 1 else b, past, row)
