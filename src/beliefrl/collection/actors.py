"""From a policy to the actor that plays it on Python environments."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jaxtyping import Array, PyTree

from beliefrl.collection.translating import TRIALS, translate
from beliefrl.compiling import compile_program
from beliefrl.core.collector import Request
from beliefrl.core.policy import Percept, Policy, imagine, observe_batch, privileged
from beliefrl.core.randomness import key_variant
from beliefrl.core.trials import Transition, swapped
from beliefrl.envs.host.choosing import Arrays, PolicyActor, Programs
from beliefrl.envs.host.pool import Noise
from beliefrl.envs.spec import Spec

_STRETCH = 64
"""Noise is drawn for this many steps at a time, and only as far as the trials go."""


class Translation(NamedTuple):
    programs: Programs
    by_trial: bool
    """Whether workers can run it. Otherwise it mixes trials or needs JAX, and acts for them all."""
    notes: Any
    """The tree of (the policy's extras, the imagination's info)."""


class Actors:
    """Translates each kind of policy once."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._draw = spec, compile_program(_drawn, static_argnums=(3, 4))
        self._known: dict[Any, Translation] = {}

    def of(
        self, policy: Policy, request: Request, tasks: np.ndarray, carried: Arrays
    ) -> tuple[PolicyActor, Noise, Translation]:
        count, players = len(tasks), (policy, request.imagination)
        percept = Percept(None, **privileged(policy, tasks, np.asarray(request.task_ids, np.int32)))  # type: ignore[arg-type]
        limit = self._spec.trial_steps
        length, given = min(limit, _STRETCH), 0

        def draw(index: int) -> Any:
            key = key_variant(request.key, index)
            return self._draw(players, key, request.deterministic, count, length)

        def noise(steps: int) -> Arrays:
            nonlocal given
            wanted = range(given, given := max(given + 1, -(-min(steps, limit) // length)))
            drawn = [draw(index) if index else first for index in wanted]
            arrays = [jax.tree.leaves((x[0], x[2])) for x in drawn]
            return [np.concatenate(parts, axis=1) for parts in zip(*arrays, strict=True)]

        first = jax.device_get(draw(0))
        weights, structure = jax.tree.flatten(players)
        key = (structure, *((x.shape, x.dtype) for x in weights))
        # A program that treats each trial separately serves any batch size.
        if (known := self._known.get(key) or self._known.get((count, key))) is None:
            known = self._translated(players, (percept, *first), count)
            self._known[key if known.by_trial else (count, key)] = known
        shown, held = map(jax.tree.leaves, (percept, first[1]))
        # Copies, since the next update may reuse the memory of these weights.
        actor = PolicyActor(known.programs, [*map(np.array, weights)], shown, held, carried)
        return actor, noise, known

    def _translated(self, players: Any, inputs: tuple[Any, ...], count: int) -> Translation:
        if all(np.shape(leaf)[:1] == (count,) for leaf in jax.tree.leaves(inputs)):
            # A symbolic size can fail in many ways. A real error is raised again below.
            with suppress(Exception):
                return self._translate(players, inputs, export.symbolic_shape(TRIALS)[0])
        return self._translate(players, inputs, count)

    def _translate(self, players: Any, inputs: Any, trials: Any) -> Translation:
        by_trial, spec = not isinstance(trials, int), self._spec

        def rows(*shape: int, dtype: Any = np.float32) -> Any:
            return jax.ShapeDtypeStruct((trials, *shape), dtype)

        def like(tree: PyTree, axes: int) -> PyTree:
            """Without the axis of time, if `axes` is 2."""
            if not by_trial and axes == 1:
                return tree
            return jax.tree.map(lambda x: rows(*x.shape[axes:], dtype=x.dtype), tree)

        def program(function: Callable[..., Any], *arguments: Any) -> tuple[Any, PyTree]:
            traced, shapes = jax.make_jaxpr(function, return_shape=True)(players, *arguments)
            return translate(traced, len(jax.tree.leaves(players)), not by_trial), shapes

        percept, noise, held, imagined_noise = map(like, inputs, (1, 2, 1, 2))
        seen, flags = rows(len(spec.observation_categories)), rows(dtype=bool)
        step = Transition(seen, rows(len(spec.action_categories)), rows(), seen, flags, flags)
        start, memory = program(lambda x: jax.vmap(x[0].start, axis_size=trials)())
        act, (_, extras) = program(_act, memory, percept._replace(observation=seen), noise)
        observe, (_, info) = program(_observe, memory, step, flags, (held, imagined_noise))
        return Translation(
            Programs(start, act, observe), by_trial, jax.tree.structure((extras, info))
        )


def _drawn(players: Any, key_data: Array, deterministic: Array, count: int, steps: int) -> Any:
    """Action noise and the imagination's draws. Per-step arrays have the axes (trial, time)."""
    policy, imagination = players
    key = jax.random.split(jax.random.wrap_key_data(key_data), 1)[0]
    noise = jnp.where(deterministic, 0, policy.noise(key, (count, steps)))
    held, by_time = imagine(imagination, policy, key_data, count, steps)
    return noise, held, swapped(by_time)


def _act(players: Any, memory: PyTree, percept: Percept, noise: Array) -> Any:
    actions, extras = jax.vmap(players[0].act)(memory, percept, noise)
    return actions.astype(jnp.float32), extras


def _observe(players: Any, memory: PyTree, step: Transition, valid: Array, drawn: Any) -> Any:
    updated, info = observe_batch(players[0], players[1], memory, step, valid, drawn)
    return jax.tree.map(lambda new, old: new.astype(old.dtype), updated, memory), info
