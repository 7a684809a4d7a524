"""A new method: memory is a sum over the steps so far, and REINFORCE trains it all.

beliefrl train examples/tally.py:TALLY bandit --out runs/tally
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl import UsageError, extend


@dataclass(frozen=True, kw_only=True)
class TallyConfig(extend.MethodConfig):
    width: int = 32
    """Of the memory. Every field here is a flag."""
    learning_rate: float = 0.01


class Tally(extend.Policy):
    remember: Float[Array, "step width"]
    think: Float[Array, "inputs width"]
    choose: Float[Array, "width action"]

    def start(self) -> Array:
        return jnp.zeros(len(self.choose))

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.gumbel(key, (*shape, self.choose.shape[1]))

    def logits(self, memory: Array, observation: Array) -> Array:
        return jnp.tanh(jnp.concatenate([memory, observation]) @ self.think) @ self.choose

    def act(self, memory: Array, percept: extend.Percept, noise: Array) -> tuple[Array, None]:
        best = jnp.argmax(self.logits(memory, percept.observation) + noise)
        return best[None].astype(float), None

    def observe(self, memory: Array, step: extend.Transition) -> Array:
        action = (jnp.arange(self.choose.shape[1]) == step.action).astype(float)
        seen = jnp.concatenate([action, action * step.reward, step.observation])
        return memory + jnp.tanh(seen @ self.remember)


class Reinforce:
    def __init__(self, config: TallyConfig, spec: extend.Spec) -> None:
        if len(spec.action_categories) != 1 or not spec.action_categories[0]:
            raise UsageError("This method needs one discrete action.")
        self.config, self.spec, self.adam = config, spec, optax.adam(config.learning_rate)
        self.phases = (extend.Phase("train", self.update),)

    def init(self, rng: np.random.Generator) -> Any:
        width, (actions,) = self.config.width, self.spec.action_categories
        seen = len(self.spec.observation_categories)
        shapes = ((2 * actions + seen, width), (width + seen, width), (width, actions))
        policy = Tally(*(jnp.asarray(rng.normal(0, 0.1, shape), float) for shape in shapes))
        return policy, self.adam.init(policy)

    def policy(self, state: Any) -> Tally:
        return state[0]

    def update(self, state: Any, trials: extend.Trials, key: PRNGKeyArray) -> tuple[Any, dict]:
        to_go = jax.lax.cumsum(trials.steps.reward, axis=1, reverse=True)
        advantage = trials.valid * (to_go - to_go.mean(axis=0, keepdims=True))

        def log_chances(policy: Tally, steps: extend.Transition) -> Array:
            def step(memory: Array, now: extend.Transition) -> tuple[Array, Array]:
                chances = jax.nn.log_softmax(policy.logits(memory, now.observation))
                return policy.observe(memory, now), chances[now.action[0].astype(int)]

            return jax.lax.scan(step, policy.start(), steps)[1]

        def loss(policy: Tally) -> Array:
            return -(advantage * jax.vmap(log_chances, (None, 0))(policy, trials.steps)).mean()

        value, gradient = jax.value_and_grad(loss)(state[0])
        change, adam = self.adam.update(gradient, state[1])
        return (optax.apply_updates(state[0], change), adam), {"loss/policy": value}


TALLY = extend.Method(
    summary="REINFORCE with a memory that is a sum",
    defaults=lambda spec: TallyConfig(run=extend.RunConfig(frames=10**6, trials_per_iteration=256)),
    build=Reinforce,
)
