"""State that an environment keeps across `reset(seed)`.

The user's own loop plays all episodes on one object, and we play each trial on another. The two
see the same only if a used object plays a seed exactly as a new one does.
"""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from beliefrl.envs.host.contents import changed, named, snapshot
from beliefrl.envs.host.conventions import (
    BUILD_SEED,
    close_env,
    global_generators,
    seed_globals,
)
from beliefrl.envs.host.episodes import Episode, Player
from beliefrl.envs.host.family import task_source
from beliefrl.envs.host.findings import Finding
from beliefrl.envs.host.probe import random_actions
from beliefrl.envs.host.seeding import Seeding, is_one_env
from beliefrl.envs.host.simulator import Simulator

_SEED, _MOST_ROUNDS, _LONGEST_EPISODE, _OTHER_BUILDS, _REPEATS = 0, 400, 2000, 4, 12
_AT_EACH_RESET = (
    "Set that afresh at every reset, and draw it from self.np_random if it should vary; or make it "
    "part of the task, and set it in make_env or set_task."
)
_UNSEEDED_RESETS = Finding(
    "mistake",
    "The same task, seed and actions gave different results after the first episode, so runs will "
    "not repeat or resume exactly. Reseed only when reset is given a seed, and draw from "
    "self.np_random.",
)
Past = Sequence[tuple[int, int]]
"""The seed and the most steps of each earlier episode."""


class Effort(NamedTuple):
    steps: int
    """In each episode that is compared."""
    rounds: int
    """Episodes to compare even if no attribute is seen to advance."""
    seconds: float
    """For each search that could go on and on."""


class CarryOver:
    """Experiments on the first task that `simulator` has drawn."""

    def __init__(self, simulator: Simulator, seeding: Seeding, limit: int, effort: Effort) -> None:
        self._player = Player(simulator, seeding, simulator.tasks[0])
        self._family, self._limit, self._effort = simulator.family, limit, effort
        source = task_source(self._family, "train")
        self._one_object = is_one_env(self._family) or (not callable(source) and len(source) == 1)
        self.advancing: set[str] = set()
        """Attributes, harmless or not, that change from each episode to the next."""
        self.ages = False
        """Whether some advance through resets without a seed, though no effect was seen."""
        self.drawn_at_reset: set[str] = set()
        """Attributes that depend on the seed, and then stay as they are through the episode."""

    def findings(self, repeats: bool) -> list[Finding]:
        """`repeats` is whether two new environments have played several episodes alike."""
        with self._player.new() as env:
            fresh, at_end = self._play(env), snapshot(env)
            past, differing = self._age(env, fresh)
            of_later = None if differing or not self._one_object else self._of_later_episodes(env)
            of_seed = changed(fresh.at_start, self._play(env, _SEED + 1, 0).at_start)
        self.drawn_at_reset = of_seed - changed(fresh.at_start, at_end) - self.advancing
        if differing is not None:
            names = named(changed(fresh.at_start, differing.at_start))
            return [self._of_carried_state(past, names) if repeats else _unrepeatable(names)]
        found = of_later or self._of_first_use(fresh, of_seed)
        return [found] if found else [] if repeats else [_UNSEEDED_RESETS]

    def _of_first_use(self, fresh: Episode, of_seed: set[str]) -> Finding | None:
        """What is drawn once for each object: by its constructor, or by its first reset."""
        if is_one_env(self._family) and (found := self._of_constructor(fresh, of_seed)):
            return found
        if (later := self._after(past := [(_SEED + 1, 0)])).like(fresh):
            return None
        names = named(changed(fresh.at_start, later.at_start))
        if not self._after([]).like(fresh):
            return _unrepeatable(names)
        # With an environment for each task, such a draw is one more hidden part of the task.
        return self._of_carried_state(past, names) if self._one_object else None

    def _age(self, env: Any, fresh: Episode) -> tuple[Past, Episode | None]:
        """Plays the same seed again and again. Returns what came before the first that differs."""
        steps, last = self._effort.steps, None
        past = [(_SEED, steps)]
        for _ in self._rounds():
            if len(past) == 2:
                # Some records advance only at an episode's end, or with a new seed.
                past.append((_SEED + 1, self._whole_episode(env, _SEED + 1)))
            episode = self._play(env)
            if not episode.like(fresh):
                return past, episode
            self.advancing |= changed(last.at_start, episode.at_start) if last else set()
            past.append((_SEED, steps))
            last = episode
        return past, None

    def _rounds(self) -> Iterator[int]:
        deadline = time.monotonic() + self._effort.seconds
        for count in range(_MOST_ROUNDS):
            wanted = count < self._effort.rounds or self.advancing
            if count >= 2 and not (wanted and time.monotonic() < deadline):
                return
            yield count

    def _of_carried_state(self, past: Past, names: str) -> Finding:
        where = f" in {names}" * bool(names)
        if not any(map(self._builds_up, (past, [*past, past[0]]))):
            return Finding(
                "mistake",
                f"An episode depends on the one before it, through state{where} that reset(seed) "
                f"leaves as it was. Trials here begin without that history. {_AT_EACH_RESET}",
                skews=True,
            )
        return Finding(
            "fatal" if self._one_object else "mistake",
            f"The environment keeps state{where} that advances across resets, such as a record of "
            "days, wear, running statistics or a generator in compiled code. Each trial here has a "
            f"new environment, so all would see only the start of it. {_AT_EACH_RESET}",
            skews=True,
        )

    def _builds_up(self, past: Past) -> bool:
        """False for what the last episode left behind, and for a list that reset shuffles."""
        *earlier, last = past
        whole = self._after(past)
        if whole.like(self._after([last])):
            return False
        by_count = whole.like(self._after([*((seed + 2, n) for seed, n in earlier), last]))
        return by_count or not whole.like(self._after([*((seed, 0) for seed, _ in earlier), last]))

    def _of_later_episodes(self, env: Any) -> Finding | None:
        """State that a seed sets, and that resets without one advance."""

        def later_episodes(seed: int, rounds: Iterable[Any]) -> list[Episode]:
            self._play(env, seed, 0)
            episodes: list[Episode] = []
            for _ in rounds:
                episodes.append(self._play(env, None))
                self.advancing |= changed(episodes[-2:][0].at_start, episodes[-1].at_start)
            return episodes

        series = later_episodes(_SEED, self._rounds())
        if (index := next((i for i, x in enumerate(series) if not x.like(series[0])), 0)) == 0:
            self.ages = bool(self.advancing)
            return None
        series, names = series[: index + 1], changed(series[0].at_start, series[index].at_start)
        # What a seed does not repeat is fresh chance, and so is a seeded generator out of sight.
        for _ in range(_REPEATS if names else 0):
            names -= changed(series[-1].at_start, later_episodes(_SEED, series)[-1].at_start)
        others = (later_episodes(_SEED + seed, series) for seed in range(_REPEATS))
        if not names and not all(all(map(Episode.like, series, other)) for other in others):
            return None
        return Finding(
            "mistake",
            f"Resets without a seed advance {named(names) or 'some state'}, and each trial here "
            "begins with a seed, so trials see only the first episodes of the series. "
            f"{_AT_EACH_RESET}",
            skews=True,
        )

    def _of_constructor(self, fresh: Episode, of_seed: set[str]) -> Finding | None:
        remedy = (
            "Give that draw a fixed seed, or hand over the built environment; or, if it should "
            "vary, make it the task of a TaskFamily."
        )
        seed_globals(BUILD_SEED)
        before = global_generators()
        with self._player.new() as env:
            draws, twin = global_generators() != before, self._play(env)
        # Attributes that differ on one object too, such as a clock's reading, tell nothing.
        unsteady = changed(fresh.at_start, twin.at_start)
        names = {x for x in unsteady - of_seed if _could_be_drawn(fresh.at_start[x])}
        if names or not twin.like(fresh):
            return Finding(
                "mistake" if twin.like(fresh) else "fatal",
                f"Each copy of the environment is built with another {named(names) or 'state'}, as "
                f"if from an unseeded generator, and each trial here has its own copy. {remedy}",
                skews=True,
            )
        for seed in range(_OTHER_BUILDS * draws):
            seed_globals(BUILD_SEED + 1 + seed)
            env = self._family.make_env(self._player.task)
            names = changed(fresh.at_start, self._play(env, steps=0).at_start) - unsteady
            differs = bool(names) or not self._play(env).like(fresh)
            close_env(env)
            if differs:
                return Finding(
                    "warning",
                    f"The constructor draws {named(names) or 'something'} from a global random "
                    f"generator. Every copy here is built after np.random.seed({BUILD_SEED}), so "
                    f"results hold for that one draw. {remedy}",
                    skews=True,
                )
        return None

    def _after(self, past: Past) -> Episode:
        with self._player.new() as env:
            for seed, steps in past:
                self._play(env, seed, steps)
            return self._play(env)

    def _whole_episode(self, env: Any, seed: int) -> int:
        """Play an episode for as long as the time allows. Returns its most steps."""
        deadline = time.monotonic() + self._effort.seconds
        steps = min(self._limit, _LONGEST_EPISODE)

        def in_time() -> Iterator[Any]:
            nonlocal steps
            for step, action in enumerate(_actions(env, seed, steps), 1):
                yield action
                if time.monotonic() > deadline:
                    steps = step
                    return

        self._player.play(env, seed, in_time())
        return steps

    def _play(self, env: Any, seed: int | None = _SEED, steps: int | None = None) -> Episode:
        steps = min(self._limit, self._effort.steps if steps is None else steps)
        return self._player.play(env, seed, _actions(env, seed or _SEED, steps))


def first_reset_draws(simulator: Simulator) -> bool:
    """Whether it takes from the environment's own generator something that later resets keep.

    Such as a layout, which must then be drawn before that generator is reseeded.
    """

    def kept(warm_up: bool) -> set[str]:
        player, starts = Player(simulator, Seeding(True, warm_up), simulator.tasks[0]), []
        for seeds in ([_SEED], [_SEED + 1, _SEED]):
            with player.new() as env:
                starts.append([player.play(env, seed, ()) for seed in seeds][-1].at_start)
        return changed(*starts)

    return bool((without := kept(False)) and without - kept(True))


def _actions(env: Any, seed: int, steps: int) -> Iterator[Any]:
    return (action for action, _ in itertools.islice(random_actions(env, seed), steps))


def _unrepeatable(names: str) -> Finding:
    return Finding(
        "mistake",
        "The same task, seed and actions gave different results, so runs will not repeat or resume "
        "exactly, and trials may not be independent. Call super().reset(seed=seed), draw from "
        "self.np_random, and keep no state in the class or the module"
        + (f"; look at {names}." if names else "."),
        skews=True,
    )


def _could_be_drawn(value: Any) -> bool:
    """Not a handle, a counter of instances, or the time of building."""
    if isinstance(value, bytes | str):
        return True
    clocks = (time.time(), time.monotonic(), time.perf_counter())
    return isinstance(value, float | np.floating) and all(
        abs(float(value) - x) > 60 for x in clocks
    )
