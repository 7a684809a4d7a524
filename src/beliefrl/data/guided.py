"""A student and its teacher in the same trial."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.data.acting import Collector, Percept, Policy, Request
from beliefrl.data.trials import Transition, Trials
from beliefrl.envs.spec import Spec

Advise = Callable[[Float[np.ndarray, "row observation"]], Float[np.ndarray, "row action"]]


class Guided(Policy):
    """The student acts with the chance `own_share`. The teacher's action is always noted."""

    student: Policy
    teacher: Policy
    own_share: Float[Array, ""]

    def start(self) -> tuple[Any, Any]:
        return self.student.start(), self.teacher.start()

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape noise"]:
        turn_key, own_key = jax.random.split(key)
        turn = jax.random.uniform(turn_key, (*shape, 1))
        return jnp.concatenate([turn, self.student.noise(own_key, shape)], axis=-1)

    def act(self, memory: Any, percept: Percept, noise: Array) -> tuple[Array, Array]:
        quiet = jnp.zeros(jax.eval_shape(lambda: self.teacher.noise(jax.random.key(0), ())).shape)
        advice, _ = self.teacher.act(memory[1], percept, quiet)
        own, _ = self.student.act(memory[0], percept, noise[1:])
        return jnp.where(noise[0] < self.own_share, own, advice), advice

    def observe(self, memory: Any, transition: Transition) -> tuple[Any, Any]:
        student, teacher = memory
        return self.student.observe(student, transition), self.teacher.observe(teacher, transition)


class Adviser:
    """Calls Python from compiled code. An exception cannot cross that, so it waits in `failure`."""

    def __init__(self, advise: Advise, spec: Spec) -> None:
        self.advise, self.spec = advise, spec
        self.failure: BaseException | None = None

    def __call__(self, observations: Any, playing: Any) -> Float[np.ndarray, "row action"]:
        observations, playing = np.asarray(observations), np.asarray(playing)
        actions = np.zeros((*playing.shape, len(self.spec.action_categories)), np.float32)
        try:
            if self.failure is None and playing.any():
                actions[playing] = self.advise(observations[playing])
        except BaseException as error:
            self.failure = error
        return actions


class Called(Policy):
    """A policy outside JAX. It is not asked about the padding after a trial's end."""

    adviser: Adviser = eqx.field(static=True)

    def start(self) -> Float[Array, ""]:
        return jnp.zeros(())

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape 0"]:
        return jnp.zeros((*shape, 0))

    def act(self, memory: Array, percept: Percept, noise: Array) -> tuple[Array, None]:
        spec = self.adviser.spec
        shape = jax.ShapeDtypeStruct((len(spec.action_categories),), np.float32)
        given = (percept.observation, memory < spec.episodes_per_trial)
        return jax.pure_callback(self.adviser, shape, *given, vmap_method="broadcast_all"), None

    def observe(self, memory: Array, transition: Transition) -> Float[Array, ""]:
        return memory + transition.episode_end


class Teaching(NamedTuple):
    """Plays the trials that a student learns from."""

    collector: Collector
    teacher: Policy

    def collect(self, student: Any, request: Request) -> Trials:
        trials = self.collector.collect(Guided(student, self.teacher, student.own_share), request)
        if isinstance(self.teacher, Called):
            jax.block_until_ready(trials)
            if self.teacher.adviser.failure is not None:
                raise self.teacher.adviser.failure
        return trials
