"""A policy that acts for a whole batch of Python environments, in one compiled call a step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PyTree

from beliefrl.compiling import compile_program
from beliefrl.data.acting import Percept, Policy, Request, imagine, observe_batch, privileged
from beliefrl.data.trials import Transition, zero_padding
from beliefrl.envs.host.simulator import Packed, Stepped
from beliefrl.envs.spec import Spec


class _Fixed(NamedTuple):
    """What stays the same through a batch."""

    weights: Float[Array, " weight"]
    noise: Float[Array, "trial time noise"]
    shown: dict[str, Array]
    imagined_draws: tuple[Any, Any]


class _Carry(NamedTuple):
    time: Array
    memory: PyTree
    observation: Float[Array, "trial observation"]
    action: Float[Array, "trial action"]
    going_on: Bool[Array, " trial"]
    extras: PyTree
    imagined: dict[str, Float[Array, "trial time"]]


class BatchedPolicy:
    """Call `begin`, then `choose` at each step, and then `finish`."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._start = compile_program(_first_carry, static_argnums=3)
        self._step = compile_program(_observe_and_act, static_argnums=0, donate_argnums=2)
        self._finish = compile_program(_finished, static_argnums=0)

    def begin(self, policy: Policy, request: Request, tasks: np.ndarray) -> None:
        shown = privileged(policy, tasks, np.asarray(request.task_ids, np.int32))
        players = (policy, request.imagination)
        self._layout = _Layout.of(players)
        sizes = (len(tasks), self._spec.trial_steps, len(self._spec.observation_categories))
        self._fixed, self._carry = self._start(
            players, request.key, request.deterministic, sizes, shown
        )

    def choose(self, last: Packed) -> Float[np.ndarray, "trial action"]:
        action, self._carry = self._step(self._layout, self._fixed, self._carry, last)
        return np.asarray(action)

    def finish(self, last: Packed, valid: Any) -> tuple[PyTree, dict[str, Array]]:
        """The policy's extras, and the imagination's info."""
        return self._finish(self._layout, self._fixed, self._carry, last, valid)


def _first_carry(
    players: Any, key_data: Array, deterministic: Array, sizes: tuple[int, int, int], shown: Any
) -> tuple[_Fixed, _Carry]:
    (policy, imagination), (count, steps, observation_size) = players, sizes
    shape = (count, steps)
    key = jax.random.split(jax.random.wrap_key_data(key_data), 1)[0]
    noise = jnp.where(deterministic, 0, policy.noise(key, shape))
    memory = jax.vmap(policy.start, axis_size=count)()
    observation = jnp.zeros((count, observation_size))
    action, noted = jax.eval_shape(
        jax.vmap(policy.act), memory, Percept(observation, **shown), noise[:, 0]
    )
    extras = jax.tree.map(lambda x: jnp.zeros((*shape, *x.shape[1:]), x.dtype), noted)
    imagined = {}
    if imagination is not None:
        imagined = {"imagined": jnp.zeros(shape), "virtual": jnp.zeros(shape, bool)}
    draws = imagine(imagination, policy, key_data, *shape)
    nothing_done = (jnp.zeros(action.shape), jnp.zeros(count, bool))
    return (
        _Fixed(ravel_pytree(players)[0], noise, shown, draws),
        _Carry(jnp.int32(0), memory, observation, *nothing_done, extras, imagined),
    )


class _Layout(NamedTuple):
    """Of a policy as one vector, which crosses into a compiled call faster than its many arrays."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], Any], ...]

    @staticmethod
    def of(players: PyTree) -> "_Layout":
        leaves, structure = jax.tree.flatten(players)
        return _Layout(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))

    def players(self, vector: Array) -> Any:
        """(policy, imagination)"""
        like = [np.empty(shape, dtype) for shape, dtype in self.leaves]
        return jax.tree.unflatten(self.structure, ravel_pytree(like)[1](vector))


def _observe(players: Any, fixed: _Fixed, carry: _Carry, packed: Array) -> _Carry:
    """Take in the last step, if there was one."""
    last: Any = Stepped.view(packed)
    following, observation, reward, terminated, truncated, _, going_on = last
    step = Transition(
        carry.observation, carry.action, reward, following, terminated > 0, truncated > 0
    )
    (held, noise), before = fixed.imagined_draws, jnp.maximum(carry.time - 1, 0)
    drawn = (held, jax.tree.map(lambda leaf: leaf[before], noise))
    updated, imagined = observe_batch(
        players[0], players[1], carry.memory, step, carry.going_on, drawn
    )
    memory = jax.tree.map(lambda a, b: jnp.where(carry.time > 0, a, b), updated, carry.memory)
    imagined = _noted(carry.imagined, imagined, before)
    return carry._replace(
        memory=memory, observation=observation, going_on=going_on > 0, imagined=imagined
    )


def _observe_and_act(layout: _Layout, fixed: _Fixed, carry: _Carry, packed: Array) -> Any:
    players = layout.players(fixed.weights)
    carry, time = _observe(players, fixed, carry, packed), carry.time
    percept = Percept(carry.observation, **fixed.shown)
    action, noted = jax.vmap(players[0].act)(carry.memory, percept, fixed.noise[:, time])
    extras = _noted(carry.extras, noted, time)
    return action, carry._replace(time=time + 1, action=action, extras=extras)


def _finished(layout: _Layout, fixed: _Fixed, carry: _Carry, packed: Array, valid: Array) -> Any:
    carry = _observe(layout.players(fixed.weights), fixed, carry, packed)
    return zero_padding(valid, (carry.extras, carry.imagined))


def _noted(columns: PyTree, values: PyTree, time: Array) -> PyTree:
    return jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, time, 1), columns, values
    )
