"""A student and its teacher in the same trial."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.controllers.calling import collect_calling
from beliefrl.core.collector import Collector, Request
from beliefrl.core.policy import Percept, Policy, no_noise
from beliefrl.core.trials import Transition, Trials
from beliefrl.training.trial_sources import EnvironmentSource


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
        quiet = no_noise(self.teacher)
        advice, _ = self.teacher.act(memory[1], percept, quiet)
        own, _ = self.student.act(memory[0], percept, noise[1:])
        return jnp.where(noise[0] < self.own_share, own, advice), advice

    def observe(self, memory: Any, transition: Transition) -> tuple[Any, Any]:
        student, teacher = memory
        return self.student.observe(student, transition), self.teacher.observe(teacher, transition)


class Teaching(EnvironmentSource):
    """The trials that a student learns from, with its teacher's advice at each step."""

    def __init__(self, collector: Collector, teacher: Policy) -> None:
        super().__init__(collector)
        self.teacher = teacher

    def play(self, asked: Sequence[tuple[Any, Request]], seeds: int) -> list[Trials]:
        ((student, request),), teacher = asked, self.teacher
        both = DAggerPolicy(student, teacher, student.own_share)
        return [collect_calling(self.collector, both, request, teacher)]
