"""The user's own controllers: objects with `new_task`, `act` and `observe`, and functions."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from jaxtyping import Float

from beliefrl.controllers.calling import History
from beliefrl.envs.host.contents import changed, generators, named, reseed, restored, snapshot
from beliefrl.envs.host.conventions import globals_restored, seed_globals
from beliefrl.envs.spaces import (
    has_appended_mask,
    structured,
    vector_to_action,
    vector_to_observation,
)
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.importing import describe_failure

CALLS = ("new_task", "act", "observe")
_HOLDS, _HELD_STEPS = 6, 300
_IF_IT_MATTERS = "If its actions depend on that, parallel trials disturb each other."
Make = Callable[[], Any]
Observations = Float[np.ndarray, "row observation"]
_AS_A_CLASS = (
    "Write it as a class with new_task, act and observe, which gets one copy for each trial."
)


def maker_of(controller: Any) -> Make:
    """A class is called with no arguments, and an object is copied."""
    if missing := [name for name in CALLS if not hasattr(controller, name)]:
        raise UsageError(
            "A controller has new_task(), act(observation) and observe(next_observation, reward, "
            f"episode_end). This one lacks {' and '.join(missing)}."
        )

    def make() -> Any:
        try:
            return controller() if isinstance(controller, type) else copy.deepcopy(controller)
        except Exception as error:
            raise UsageError(
                f"Each trial needs a controller of its own, and making one failed: "
                f"{describe_failure(error)}. Give a class that needs no arguments, an object that "
                "can be copied, or an export's folder."
            ) from error

    return make


class ControllerPerTrial:
    """Actions for a batch of trials, each from a controller of its own."""

    def __init__(self, make: Make, spec: Spec) -> None:
        self._make, self._spec = make, spec
        self._controllers = {0: make()}
        self._takes_action = _takes_action(self._controllers[0])
        self._mask = mask_giver(self._controllers[0].act, spec)
        # Copies of one object would otherwise all draw the same.
        self._reseeds = bool(generators(self._controllers[0]))

    def __call__(self, observations: Observations, history: History) -> list[Any]:
        space, last, actions = self._spec.observation_space, history.last, []
        for row, trial in enumerate(history.trial.tolist()):
            if trial not in self._controllers:
                self._controllers[trial] = self._make()
            controller = self._controllers[trial]
            if history.begins[row]:
                reseed(generators(controller) if self._reseeds else {}, history.seed + trial)
                controller.new_task()
            else:
                # A student may have acted in its place.
                acts_in = self._spec.action_space
                executed = structured(acts_in, vector_to_action(acts_in, last.action[row]))
                controller.observe(
                    vector_to_observation(space, last.next_observation[row]),
                    float(last.reward[row]) if self._spec.shows_reward else None,
                    bool(last.terminated[row] | last.truncated[row]),
                    **{"action": executed} if self._takes_action else {},
                )
            seen, mask = (
                vector_to_observation(space, observations[row]),
                self._mask(observations[row]),
            )
            actions.append(copy.copy(controller.act(seen, **mask)))
        return actions


def mask_giver(function: Any, spec: Spec) -> Callable[[np.ndarray], dict[str, Any]]:
    """From an observation's vector to `action_mask=`, if the function takes that."""
    appended = has_appended_mask(spec.observation_space)
    if appended and "action_mask" in inspect.signature(function).parameters:
        return lambda vector: {"action_mask": vector[spec.mask] > 0}
    return lambda vector: {}


def require_no_state(
    function: Callable[[Any], Any], role: str, spec: Spec, observations: Sequence[Any]
) -> list[str]:
    """Refuses a function whose action depends on earlier calls. Returns warnings."""

    def actions(seen: Sequence[Any]) -> list[Any]:
        with _without_chance(function, role) as call:
            return [
                call(function, observation, **_any_action(function, spec)) for observation in seen
            ]

    before, first = snapshot(function), actions(observations)
    kept = _written(before, snapshot(function))
    same = _same(first, actions(observations[::-1])[::-1])
    if kept and same:
        count = len(observations)
        same = all(
            _same(first, actions([*x, *observations])[-count:]) for x in _holds(observations)
        )
    if kept and not same:
        raise UsageError(
            f"The {role} keeps state between calls ({named(kept)}), which parallel trials would "
            f"share, and nothing would reset. {_AS_A_CLASS}"
        )
    if kept:
        return [f"The {role} writes to {named(kept)}. {_IF_IT_MATTERS} {_AS_A_CLASS}"]
    return [
        f"The {role} gave different actions for the same observation. If it draws them at random, "
        f"that is fine. If it keeps state, parallel trials share that. {_AS_A_CLASS}"
    ] * (not same)


def require_separate_state(
    make: Make, role: str, spec: Spec, observations: Sequence[Any]
) -> list[str]:
    """Refuses controllers that disturb each other. Returns warnings."""

    def play(controller: Any, seen: Sequence[Any], begins: bool = True) -> list[Any]:
        actions, takes_action = [], _takes_action(controller)
        mask = _any_action(controller.act, spec)
        with _without_chance(controller, role) as call:
            if begins:
                call(controller.new_task)
            for observation, following in itertools.pairwise(seen):
                actions.append(action := call(controller.act, observation, **mask))
                call(
                    controller.observe,
                    following,
                    0.0 if spec.shows_reward else None,
                    False,
                    **{"action": action} if takes_action else {},
                )
        return actions

    def disturbed_by(seen: Sequence[Any]) -> tuple[list[Any], set[str]]:
        """A controller's actions, if a second one plays between its new_task and its steps."""
        play(one := make(), [])
        play(other := make(), [])
        before = snapshot(one)
        play(other, seen, begins=False)
        shared = _written(before, snapshot(one))
        return play(one, observations, begins=False), shared

    alone = play(controller := make(), observations)
    if not _same(alone, play(controller, observations)):
        return [
            f"After new_task, the {role} acted otherwise on the same observations. Unless it draws "
            "its actions at random, make new_task reset all its state."
        ]
    actions, shared = disturbed_by(observations[::-1])
    others = [disturbed_by(held)[0] for held in _holds(observations) if shared]
    if not all(_same(alone, x) for x in (actions, *others)):
        raise UsageError(
            f"Copies of the {role} share their state, so parallel trials would disturb each other. "
            "Keep it in attributes of the object, not in its class, its module or a closure."
        )
    play(controller, [])
    play(new := make(), [])
    stale = changed(snapshot(new), snapshot(controller))
    return [f"Copies of the {role} share {named(shared)}. {_IF_IT_MATTERS}"] * bool(shared) + [
        f"The {role}'s new_task does not reset {named(stale)}. If its actions depend on that, "
        "each trial depends on the one before."
    ] * bool(stale)


def _any_action(function: Any, spec: Spec) -> dict[str, Any]:
    return mask_giver(function, spec)(np.ones(len(spec.observation_categories)))


def _takes_action(controller: Any) -> bool:
    return "action" in inspect.signature(controller.observe).parameters


def _written(before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    return changed(before, after) | after.keys() - before.keys()


def _holds(observations: Sequence[Any]) -> list[list[Any]]:
    """Some observations, each for so long that an integrator would wind up."""
    return [[x] * _HELD_STEPS for x in observations[:: max(1, len(observations) // _HOLDS)]]


@contextmanager
def _without_chance(owner: Any, role: str) -> Iterator[Callable[..., Any]]:
    """Gives a way to call the owner's code with the same random draws each time."""
    held = generators(owner)

    def call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        seed_globals(0)
        reseed(held, 0)
        try:
            return copy.copy(function(*copy.deepcopy(arguments), **options))
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"The {role} failed: {describe_failure(error)}") from error

    with globals_restored(), restored(held):
        yield call


def _same(one: list[Any], other: list[Any]) -> bool:
    try:
        return np.allclose(np.array(one, float), np.array(other, float), 1e-6, 1e-9, equal_nan=True)
    except (TypeError, ValueError):
        # These are not valid actions, which the first real call will report.
        return True
