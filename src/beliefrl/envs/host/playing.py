"""Playing a batch of trials to their ends, in a worker or, for a policy that must, outside."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float

from beliefrl.envs.host.programs import Program
from beliefrl.envs.host.seeding import Seeding
from beliefrl.envs.host.simulator import Packed, Simulator, Stepped
from beliefrl.envs.spec import Spec

Arrays = list[np.ndarray]
Actions = Float[np.ndarray, "trial action"]


class Actor(Protocol):
    """Chooses the actions of some trials."""

    def share(self, rows: np.ndarray) -> "Actor":
        """The same for only these trials."""

    def start(self, count: int) -> None: ...

    def act(self, time: int, observations: np.ndarray) -> tuple[Actions, Arrays]:
        """Also returns what it notes for its update."""

    def observe(self, time: int, step: Arrays, valid: Bool[np.ndarray, " trial"]) -> Arrays:
        """`step` has the fields of a Transition. Returns more notes."""


class ScriptedActor(NamedTuple):
    actions: Float[np.ndarray, "trial time action"]

    def share(self, rows: np.ndarray) -> "ScriptedActor":
        return ScriptedActor(self.actions[rows])

    def start(self, count: int) -> None:
        """It has no memory."""

    def act(self, time: int, observations: np.ndarray) -> tuple[Actions, Arrays]:
        return self.actions[:, time], []

    def observe(self, time: int, step: Arrays, valid: Bool[np.ndarray, " trial"]) -> Arrays:
        return []


class Programs(NamedTuple):
    """`act` and `observe` take the memory first, and `observe` returns it first."""

    start: Program
    act: Program
    observe: Program


class PolicyActor:
    def __init__(self, programs: Programs, weights: Arrays, inputs: tuple[Arrays, ...]) -> None:
        """`inputs` have a row for each trial. They are what `act` reads at every step and its noise
        by time; then the same two for `observe`."""
        self._programs, self._weights, self._inputs = programs, weights, inputs

    def share(self, rows: np.ndarray) -> "PolicyActor":
        inputs = tuple([array[rows] for array in arrays] for arrays in self._inputs)
        return PolicyActor(self._programs, self._weights, inputs)

    @np.errstate(all="ignore")
    def start(self, count: int) -> None:
        start, self._act, self._observe = (x.bind(self._weights) for x in self._programs)
        self._count, self._memory = count, start(count)

    @np.errstate(all="ignore")
    def act(self, time: int, observations: np.ndarray) -> tuple[Actions, Arrays]:
        shown, (noise,) = self._inputs[:2]
        actions, *notes = self._act(
            self._count, *self._memory, observations, *shown, noise[:, time]
        )
        return actions, notes

    @np.errstate(all="ignore")
    def observe(self, time: int, step: Arrays, valid: Bool[np.ndarray, " trial"]) -> Arrays:
        held, noise, size = *self._inputs[2:], len(self._memory)
        drawn = [array[:, time] for array in noise]
        results = self._observe(self._count, *self._memory, *step, valid, *held, *drawn)
        self._memory = results[:size]
        return results[size:]


class Played(NamedTuple):
    columns: Arrays
    """With axes (trial, time), as long as the longest trial, and zero after each one's end: the
    fields of a Transition, `valid`, `success`, and the actor's notes."""
    acting_seconds: float
    seconds: float


class Game:
    def __init__(
        self, actor: Actor, begin: Callable[[], Packed], step: Callable[..., Packed]
    ) -> None:
        self._actor, self._step, self._acting, started = actor, step, 0.0, perf_counter()
        self._last, self._seconds = Stepped.view(begin()), perf_counter() - started
        self._rows: list[Arrays] = []
        actor.start(len(self._last.reward))

    def play(self, seconds: float) -> Played | None:
        """None if the trials are not over after about this long. Call it again then."""
        actor, started = self._actor, perf_counter()
        steps_before = len(self._rows)
        while (valid := self._last.going_on > 0).any():
            if (before := perf_counter()) > started + seconds and len(self._rows) > steps_before:
                self._seconds += before - started
                return None
            time, seen = len(self._rows), self._last.observation
            actions, notes = actor.act(time, seen)
            acted = perf_counter()
            self._last = now = Stepped.view(self._step(actions))
            stepped = perf_counter()
            ends = (now.terminated > 0, now.truncated > 0)
            step = [seen, actions, now.reward, now.next_observation, *ends]
            self._rows.append(
                [*step, valid, now.success, *notes, *actor.observe(time, step, valid)]
            )
            self._acting += acted - before + perf_counter() - stepped
        columns = [np.array(column).swapaxes(0, 1) for column in zip(*self._rows, strict=True)]
        if columns and (padding := ~columns[VALID]).any():
            for column in columns:
                column[padding] = 0
        return Played(columns, self._acting, self._seconds + perf_counter() - started)


VALID = 6
"""Its place among the columns."""


def begin_game(simulator: Simulator, spec: Spec, seeding: Seeding, actor: Actor) -> None:
    simulator.game = Game(actor, lambda: simulator.begin(spec, seeding), simulator.step)


def play_game(simulator: Simulator, seconds: float) -> Played | None:
    """A game's result is given once."""
    if simulator.game is None or (played := simulator.game.play(seconds)) is None:
        return None
    simulator.game = None
    return played
