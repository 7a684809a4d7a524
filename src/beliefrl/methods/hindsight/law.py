"""The agent for logs of a PID with no dither: a copy of that PID."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.core.method import Metrics, Phase, Traits
from beliefrl.core.policy import Percept, Policy
from beliefrl.core.trials import Transition, Trials, tree_where
from beliefrl.envs.spaces import scaled_limits
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.logs.control_law import LawConfig, law_step
from beliefrl.nets.layers import parameter


class LawMemory(NamedTuple):
    integral: Float[Array, " action"]
    past: Float[Array, "lag observation"]
    started: Float[Array, " 1"]


class LawPolicy(Policy):
    centre: Float[Array, " observation"]
    law: LawConfig = eqx.field(static=True)
    spec: Spec = eqx.field(static=True)
    follows: bool = eqx.field(static=True, default=True)
    """Whether the integral follows the executed action, so that taking over is bumpless."""

    def unswayed(self) -> "LawPolicy":
        return LawPolicy(self.centre, self.law, self.spec, follows=False)

    @property
    def description(self) -> str:
        return repr(self.law)

    def start(self) -> LawMemory:
        lags = len(self.law.gains) // len(self.law.start) // len(self.centre)
        return LawMemory(
            jnp.array(self.law.start), jnp.zeros((lags, len(self.centre))), jnp.zeros(1)
        )

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jnp.zeros((*shape, 1))

    def act(self, memory: LawMemory, percept: Percept, noise: Array) -> tuple[Array, None]:
        return self._step(memory, percept.observation)[0], None

    def observe(self, memory: LawMemory, transition: Transition) -> LawMemory:
        own, after = self._step(memory, transition.observation)
        follows = np.reshape(self.law.integral_gains, (len(own), -1)).any(axis=1) & self.follows
        after = after._replace(integral=after.integral + follows * (transition.action - own))
        if self.spec.continuing:
            return after
        fresh = self.start() if self.law.resets else self.start()._replace(integral=after.integral)
        return tree_where(transition.episode_end, fresh, after)

    def _step(self, memory: LawMemory, observation: Array) -> tuple[Array, LawMemory]:
        now = (observation - self.centre)[None]
        # Before its first step it takes the plant to have been at rest.
        past = jnp.where(memory.started[0] > 0, jnp.concatenate([now, memory.past])[:-1], now)
        limits = scaled_limits(self.spec.action_space)
        action, integral = law_step(self.law, limits, memory.integral[None], past[None], jnp)
        return action[0], LawMemory(integral[0], past, jnp.ones(1))


class KeptLaw:
    """There is nothing to learn, so a run is one iteration that stores the law."""

    traits = Traits()

    def __init__(self, law: LawConfig, spec: Spec) -> None:
        actions, size = len(spec.action_categories), len(spec.observation_categories)
        lengths = [
            len(x) for x in (law.start, law.centre, law.integral_gains, law.clamp or law.start)
        ]
        if lengths != [actions, size, actions * (size + 1), actions] or len(law.gains) % (
            actions * size
        ):
            raise UsageError("The law.* settings do not fit the spaces. Leave them out.")
        self._law, self._spec = law, spec
        self.phases = (Phase("keep", lambda state, trials, key: (state, {})),)

    def init(self, rng: np.random.Generator) -> dict[str, LawPolicy]:
        return {"policy": LawPolicy(parameter(np.array(self._law.centre)), self._law, self._spec)}

    def policy(self, state: dict[str, LawPolicy]) -> LawPolicy:
        return state["policy"]

    def assess(self, state: Any, trials: Trials, key: PRNGKeyArray) -> Metrics:
        return {}
