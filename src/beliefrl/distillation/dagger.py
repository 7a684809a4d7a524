"""A student and its teacher in the same trial."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from beliefrl.core.collector import Collector, Request
from beliefrl.core.policy import Percept, Policy
from beliefrl.core.trials import Transition, Trials
from beliefrl.envs.spec import Spec
from beliefrl.training.trial_sources import EnvironmentSource

Advise = Callable[..., Float[np.ndarray, "row action"]]
"""Takes a row of observations for each trial that goes on; and a `History`, if it has memory."""


class History(NamedTuple):
    """What a teacher with memory has yet to be told, for each row."""

    trial: Int[np.ndarray, " row"]
    """The index of each row's trial in the batch."""
    begins: Bool[np.ndarray, " row"]
    last: Transition
    """The step before, unless the trial begins."""
    seed: int = 0
    """The batch's seed."""


class DAggerPolicy(Policy):
    """DAgger (Ross et al., 2011): the student acts with the chance `own_share`, else the teacher.

    The teacher's action is always noted.
    """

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
        self.seed = 0
        self.failure: BaseException | None = None

    def __call__(
        self, observations: Any, playing: Any, *past: Any
    ) -> Float[np.ndarray, "row action"]:
        observations, playing = np.asarray(observations), np.asarray(playing)
        actions = np.zeros((*playing.shape, len(self.spec.action_categories)), np.float32)
        try:
            if self.failure is None and playing.any():
                rows = jax.tree.map(lambda leaf: np.asarray(leaf)[playing], past)
                history = (
                    [History(np.flatnonzero(playing), rows[0], rows[1], self.seed)] if past else []
                )
                actions[playing] = self.advise(observations[playing], *history)
        except BaseException as error:
            self.failure = error
        return actions


class Called(Policy):
    """A policy outside JAX. It is not asked about the padding after a trial's end."""

    adviser: Adviser = eqx.field(static=True)

    def start(self) -> Any:
        return jnp.zeros(())

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape 0"]:
        return jnp.zeros((*shape, 0))

    def act(self, memory: Any, percept: Percept, noise: Array) -> tuple[Array, None]:
        return self._ask(percept, memory), None

    def observe(self, memory: Any, transition: Transition) -> Any:
        return memory + transition.episode_end

    def _ask(self, percept: Percept, episodes: Array, *past: Any) -> Float[Array, " action"]:
        spec = self.adviser.spec
        shape = jax.ShapeDtypeStruct((len(spec.action_categories),), np.float32)
        given = (percept.observation, episodes < spec.episodes_per_trial, *past)
        return jax.pure_callback(self.adviser, shape, *given, vmap_method="broadcast_all")


class CalledWithMemory(Called):
    """Each call carries the step before it, so JAX can neither drop nor reorder one."""

    def start(self) -> Any:
        spec, no = self.adviser.spec, jnp.array(False)
        seen, action = (
            jnp.zeros(len(x)) for x in (spec.observation_categories, spec.action_categories)
        )
        return jnp.zeros(()), ~no, Transition(seen, action, jnp.zeros(()), seen, no, no)

    def act(self, memory: Any, percept: Percept, noise: Array) -> tuple[Array, None]:
        return self._ask(percept, *memory), None

    def observe(self, memory: Any, transition: Transition) -> Any:
        return memory[0] + transition.episode_end, jnp.array(False), transition


class Teaching(EnvironmentSource):
    """The trials that a student learns from, with its teacher's advice at each step."""

    def __init__(self, collector: Collector, teacher: Policy) -> None:
        super().__init__(collector)
        self.teacher = teacher

    def play(self, asked: Sequence[tuple[Any, Request]], seeds: int) -> list[Trials]:
        ((student, request),), teacher = asked, self.teacher
        if isinstance(teacher, Called):
            teacher.adviser.seed = int(request.key[0])
        trials = self.collector.collect(DAggerPolicy(student, teacher, student.own_share), request)
        if isinstance(teacher, Called):
            jax.block_until_ready(trials)
            if teacher.adviser.failure is not None:
                raise teacher.adviser.failure
        return [trials]
