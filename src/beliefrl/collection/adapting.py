"""Playing a policy in an environment whose spaces it only guessed from logs."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from beliefrl.core.policy import Belief, Percept, Policy
from beliefrl.core.trials import Transition
from beliefrl.envs.spaces import Space, action_scaling, offsets
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError


class Adapted(Policy):
    """Converts observations and actions between a policy's own spaces and the environment's."""

    inner: Policy
    own: Spec = eqx.field(static=True)
    outer: Spec = eqx.field(static=True)

    def __check_init__(self) -> None:
        for what in ("observation", "action"):
            own, outer = (len(getattr(x, f"{what}_categories")) for x in (self.own, self.outer))
            if own != outer:
                raise UsageError(
                    f"An {what} has {own} entries in the logs, but {outer} in the environment."
                )
        if all(self.outer.action_categories) and not all(self.own.action_categories):
            raise UsageError(
                "This agent's actions are continuous, and the environment's are discrete. "
                "Train it again with the environment, or with --data.actions discrete."
            )

    def start(self) -> PyTree:
        return self.inner.start()

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return self.inner.noise(key, shape)

    def act(self, memory: PyTree, percept: Percept, noise: Array) -> tuple[Array, PyTree]:
        action, extras = self.inner.act(memory, Percept(self._seen(percept.observation)), noise)
        return _converted(action, self.own.action_space, self.outer.action_space), extras

    def observe(self, memory: PyTree, transition: Transition) -> PyTree:
        step = transition._replace(
            observation=self._seen(transition.observation),
            action=_converted(transition.action, self.outer.action_space, self.own.action_space),
            next_observation=self._seen(transition.next_observation),
        )
        return self.inner.observe(memory, step)

    def belief(self, memory: PyTree) -> Belief | None:
        return self.inner.belief(memory)

    def _seen(self, observation: Array) -> Array:
        return (
            observation
            + offsets(self.outer.observation_space)
            - offsets(self.own.observation_space)
        )


def _converted(vector: Array, source: Space, target: Space) -> Any:
    (centre, radius, _, _), (to_centre, to_radius, low, high) = map(
        action_scaling, (source, target)
    )
    return (jnp.clip(centre + radius * vector, low, high) - to_centre) / to_radius
