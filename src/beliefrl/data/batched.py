"""A policy that acts for a whole batch of Python environments, in one compiled call a step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from beliefrl.compiling import compile_program
from beliefrl.data.acting import Percept, Policy, Request, privileged
from beliefrl.data.trials import Transition, zero_padding
from beliefrl.envs.host.simulator import Packed, Stepped
from beliefrl.envs.spec import Spec


class BatchedPolicy:
    """Call `begin`, then `choose` at each step, and then `extras`."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._start = compile_program(self._first_carry, static_argnums=3)
        self._step = compile_program(_observe_and_act, static_argnums=0, donate_argnums=2)
        self._finish = compile_program(zero_padding)

    def begin(self, policy: Policy, request: Request, tasks: np.ndarray) -> None:
        shown = privileged(policy, tasks, np.asarray(request.task_ids, np.int32))
        self._layout = _Layout.of(policy)
        self._fixed, self._carry = self._start(
            policy, request.key, request.deterministic, len(tasks), shown
        )

    def choose(self, last: Packed) -> Float[np.ndarray, "trial action"]:
        action, self._carry = self._step(self._layout, self._fixed, self._carry, last)
        return np.asarray(action)

    def extras(self, valid: Any) -> Any:
        return self._finish(valid, self._carry[-1])

    def _first_carry(
        self, policy: Policy, key_data: Array, deterministic: Array, count: int, shown: Any
    ) -> tuple[Any, Any]:
        """(what stays fixed through the batch, what each step changes)"""
        spec = self._spec
        key = jax.random.split(jax.random.wrap_key_data(key_data), 1)[0]
        noise = jnp.where(deterministic, 0, policy.noise(key, (count, spec.trial_steps)))
        memory = jax.vmap(policy.start, axis_size=count)()
        observation = jnp.zeros((count, len(spec.observation_categories)))
        shapes = jax.eval_shape(
            jax.vmap(policy.act), memory, Percept(observation, **shown), noise[:, 0]
        )
        action = jnp.zeros(shapes[0].shape)
        extras = jax.tree.map(
            lambda x: jnp.zeros((count, spec.trial_steps, *x.shape[1:]), x.dtype), shapes[1]
        )
        fixed = (ravel_pytree(policy)[0], noise, shown)
        return fixed, (jnp.int32(0), memory, observation, action, extras)


class _Layout(NamedTuple):
    """Of a policy as one vector, which crosses into a compiled call faster than its many arrays."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], Any], ...]

    @staticmethod
    def of(policy: Policy) -> "_Layout":
        leaves, structure = jax.tree.flatten(policy)
        return _Layout(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))

    def policy(self, vector: Array) -> Policy:
        like = [np.empty(shape, dtype) for shape, dtype in self.leaves]
        return jax.tree.unflatten(self.structure, ravel_pytree(like)[1](vector))


def _observe_and_act(layout: _Layout, fixed: Any, carry: Any, packed: Array) -> Any:
    """Take in the last step, if there was one, and choose the next actions."""
    weights, noise, shown = fixed
    policy = layout.policy(weights)
    time, memory, acted_in, action, extras = carry
    last: Any = Stepped.view(packed)
    following, observation, reward, terminated, truncated, *_ = last
    step = Transition(acted_in, action, reward, following, terminated > 0, truncated > 0)
    updated = jax.vmap(policy.observe)(memory, step)
    memory = jax.tree.map(lambda new, old: jnp.where(time > 0, new, old), updated, memory)
    action, noted = jax.vmap(policy.act)(memory, Percept(observation, **shown), noise[:, time])
    extras = jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, time, 1), extras, noted
    )
    return action, (time + 1, memory, observation, action, extras)
