"""State that an environment keeps across `reset(seed)`.

The user's own loop plays all episodes on one object, and we play each trial on another. The two
see the same only if a used object plays a seed exactly as a new one does.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from beliefrl.envs.host.contents import changed, generators, named, reseed, snapshot
from beliefrl.envs.host.conventions import (
    BUILD_SEED,
    close_env,
    five_values,
    global_generators,
    modern_space,
    one_number,
    seed_globals,
    two_values,
)
from beliefrl.envs.host.family import task_source
from beliefrl.envs.host.findings import Finding
from beliefrl.envs.host.probe import condensed, random_actions
from beliefrl.envs.host.seeding import Seeding, build, is_one_env, start_trial
from beliefrl.envs.host.simulator import Simulator
from beliefrl.envs.spaces import observation_to_vector
from beliefrl.envs.spec import describe_observations

_SEED, _MOST_ROUNDS, _LONGEST_EPISODE, _OTHER_BUILDS = 0, 400, 2000, 4
Past = Sequence[tuple[int, int]]
"""The seed and the most steps of each earlier episode."""


class Effort(NamedTuple):
    steps: int
    """In each episode that is compared."""
    rounds: int
    """Episodes to compare even if no attribute is seen to advance."""
    seconds: float
    """For each search that could go on and on."""


class Episode(NamedTuple):
    outcomes: Float[np.ndarray, " value"]
    at_start: dict[str, Any]
    """The environment's numbers after the reset."""

    def like(self, other: "Episode") -> bool:
        return alike(self.outcomes, other.outcomes)


def alike(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and np.allclose(one, other, 1e-5, 1e-7, equal_nan=True)


class CarryOver:
    """Experiments on the first task that `simulator` has drawn."""

    def __init__(self, simulator: Simulator, seeding: Seeding, limit: int, effort: Effort) -> None:
        self._simulator, self._seeding, self._limit, self._effort = (
            simulator,
            seeding,
            limit,
            effort,
        )
        self._family, self._task = simulator.family, simulator.tasks[0]
        source = task_source(self._family, "train")
        self._one_task = not callable(source) and len(source) == 1
        self.advancing: set[str] = set()
        """Attributes, harmless or not, that change from each episode to the next."""
        self.drawn_at_reset: set[str] = set()
        """Attributes that depend on the seed, and then stay as they are through the episode."""

    def findings(self, repeats: bool) -> Iterator[Finding]:
        """`repeats` is whether two new environments have played a seed alike."""
        with self._new() as env:
            fresh, at_end = self._play(env), snapshot(env)
            past, differing = self._age(env, fresh)
            if differing is None and self._one_task:
                yield from self._of_unseeded_resets(env)
            of_seed = changed(fresh.at_start, self._play(env, _SEED + 1, 0).at_start)
        self.drawn_at_reset = of_seed - changed(fresh.at_start, at_end) - self.advancing
        if differing is not None and repeats:
            yield self._of_carried_state(past, named(changed(fresh.at_start, differing.at_start)))
        elif differing is None and is_one_env(self._family):
            yield from self._of_constructor(fresh, of_seed, repeats)
        elif not repeats:
            yield _unrepeatable(differing and named(changed(fresh.at_start, differing.at_start)))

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
        remedy = (
            "Set that afresh whenever reset is given a seed, and draw it from self.np_random if it "
            "should vary; or make it part of the task."
        )
        if not any(map(self._builds_up, (past, [*past, past[0]]))):
            return Finding(
                "mistake",
                f"An episode depends on the one before it, through state{where} that reset(seed) "
                f"leaves as it was. Trials here begin without that history. {remedy}",
                skews=True,
            )
        return Finding(
            "fatal" if self._one_task or is_one_env(self._family) else "mistake",
            f"The environment keeps state{where} that advances across resets, such as a record of "
            "days, wear, running statistics or a generator in compiled code. Each trial here has a "
            f"new environment, so all would see only the start of it. {remedy}",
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

    def _of_unseeded_resets(self, env: Any) -> Iterator[Finding]:
        """A record that a seed rewinds, and that later resets advance."""

        def later_episodes(seed: int, rounds: Any) -> list[Episode]:
            self._play(env, seed, 0)
            episodes: list[Episode] = []
            for _ in rounds:
                episodes.append(self._play(env, None))
                self.advancing |= changed(episodes[-2:][0].at_start, episodes[-1].at_start)
            return episodes

        series = later_episodes(_SEED, self._rounds())
        if (other := next((x for x in series if not x.like(series[0])), None)) is None:
            return
        if all(map(Episode.like, series, later_episodes(_SEED + 1, series))):
            names = named(changed(series[0].at_start, other.at_start)) or "its state"
            yield Finding(
                "mistake",
                f"Each reset advances {names}, and every seed starts it at the same place, so "
                "trials see only the first episodes of the series. Draw that place from "
                "self.np_random.",
                skews=True,
            )

    def _of_constructor(
        self, fresh: Episode, of_seed: set[str], repeats: bool
    ) -> Iterator[Finding]:
        remedy = (
            "Give that draw a fixed seed, or hand over the built environment; or, if it should "
            "vary, make it the task of a TaskFamily."
        )
        seed_globals(BUILD_SEED)
        before = global_generators()
        with self._new() as env:
            draws, twin = global_generators() != before, self._play(env)
        # Attributes that differ on one object too, such as a clock's reading, tell nothing.
        unsteady = changed(fresh.at_start, twin.at_start)
        names = {x for x in unsteady - of_seed if _could_be_drawn(fresh.at_start[x])}
        if names or not repeats:
            yield Finding(
                "mistake" if repeats else "fatal",
                f"Each copy of the environment is built with another {named(names) or 'state'}, as "
                f"if from an unseeded generator, and each trial here has its own copy. {remedy}",
                skews=True,
            )
            return
        for seed in range(_OTHER_BUILDS * draws):
            seed_globals(BUILD_SEED + 1 + seed)
            env = self._family.make_env(self._task)
            names = changed(fresh.at_start, self._play(env, steps=0).at_start) - unsteady
            differs = bool(names) or not self._play(env).like(fresh)
            close_env(env)
            if differs:
                yield Finding(
                    "warning",
                    f"The constructor draws {named(names) or 'something'} from a global random "
                    f"generator. Every copy here is built after np.random.seed({BUILD_SEED}), so "
                    f"results hold for that one draw. {remedy}",
                    skews=True,
                )
                return

    @contextmanager
    def _new(self) -> Iterator[Any]:
        self._simulator.at(0, 0)
        env = build(self._family, self._task, _SEED)
        try:
            yield env
        finally:
            close_env(env)

    def _after(self, past: Past) -> Episode:
        with self._new() as env:
            for seed, steps in past:
                self._play(env, seed, steps)
            return self._play(env)

    def _whole_episode(self, env: Any, seed: int) -> int:
        """As far as the time allows. Returns its most steps."""
        started = time.monotonic()
        steps = min(self._limit, _LONGEST_EPISODE)
        start_trial(self._family, env, self._task, seed, self._seeding)
        for step, (action, _) in zip(range(1, steps + 1), random_actions(env, seed), strict=False):
            self._simulator.at(0, step)
            if any(five_values(env.step(action), False)[2:4]):
                break
            if time.monotonic() > started + self._effort.seconds:
                return step
        return steps

    def _play(self, env: Any, seed: int | None = _SEED, steps: int | None = None) -> Episode:
        """With no seed, it resets as a later episode does, but with the same chance each time."""
        if seed is None:
            reseed(generators(env), seed := _SEED)
            seed_globals(seed)
            observation = two_values(env.reset())[0]
        else:
            observation = start_trial(self._family, env, self._task, seed, self._seeding)[0]
        space, at_start = describe_observations(modern_space(env.observation_space)), snapshot(env)
        outcomes: list[Any] = [condensed(observation_to_vector(space, observation))]
        actions = random_actions(env, seed)
        for step in range(1, 1 + min(self._limit, self._effort.steps if steps is None else steps)):
            self._simulator.at(0, step)
            observation, reward, *ends, _ = five_values(env.step(next(actions)[0]), False)
            outcomes += [condensed(observation_to_vector(space, observation)), [one_number(reward)]]
            if any(ends):
                break
        return Episode(np.concatenate(outcomes), at_start)


def _unrepeatable(names: str | None) -> Finding:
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
