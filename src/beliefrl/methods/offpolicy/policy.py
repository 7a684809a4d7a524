"""A policy that acts by DQN's values or by SAC's actor."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.data.acting import Percept
from beliefrl.envs.spec import Spec
from beliefrl.learners.td import Algorithm
from beliefrl.methods.context import ContextPolicy, Inputs, Memory
from beliefrl.methods.offpolicy.config import Assembly
from beliefrl.nets.layers import parameter


class ValuePolicy(ContextPolicy):
    network: Any
    progress: Float[Array, ""]
    """How far training has come, from 0 to 1, which sets how much DQN explores."""
    algorithm: Algorithm = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, assembly: Assembly, spec: Spec) -> None:
        super().__init__(rng, assembly, spec)
        self.algorithm, self.progress = assembly.algorithm(spec), parameter(np.zeros(()))
        inputs = sum(self.input_sizes().values())
        self.network = self.algorithm.init(rng, assembly.policy, inputs)["policy"]

    def action_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return self.algorithm.noise(key, shape)

    def act(self, memory: Memory, percept: Percept, noise: Array) -> tuple[Array, None]:
        x = self.joined(self.inputs(memory, percept, noise))
        return self.algorithm.act(self.network, x, self.for_action(noise), self.progress), None

    def joined(self, inputs: Inputs) -> Float[Array, "*batch inputs"]:
        return jnp.concatenate([x for _, x in sorted(self.scaled(inputs).items())], axis=-1)
