"""The user's own controllers: objects with `new_task`, `act` and `observe`, and functions."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from beliefrl.data.guided import History
from beliefrl.envs.host.contents import changed, generators, named, reseed, snapshot
from beliefrl.envs.host.conventions import globals_restored, seed_globals
from beliefrl.envs.spaces import vector_to_action, vector_to_observation
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.importing import describe_failure

CALLS = ("new_task", "act", "observe")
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
        self._takes_action = "action" in inspect.signature(self._controllers[0].observe).parameters

    def __call__(self, observations: Observations, history: History) -> list[Any]:
        space, last, actions = self._spec.observation_space, history.last, []
        for row, trial in enumerate(history.trial.tolist()):
            if trial not in self._controllers:
                self._controllers[trial] = self._make()
            controller = self._controllers[trial]
            if history.begins[row]:
                controller.new_task()
            else:
                # The student may have acted in its place.
                executed = vector_to_action(self._spec.action_space, last.action[row])
                controller.observe(
                    vector_to_observation(space, last.next_observation[row]),
                    float(last.reward[row]),
                    bool(last.terminated[row] | last.truncated[row]),
                    **{"action": executed} if self._takes_action else {},
                )
            actions.append(
                copy.copy(controller.act(vector_to_observation(space, observations[row])))
            )
        return actions


def require_no_state(function: Callable[[Any], Any], observations: Sequence[Any]) -> list[str]:
    """Refuses a function whose action depends on earlier calls. Returns warnings."""
    before = snapshot(function)
    forwards = [_without_chance(function, function, x) for x in observations]
    kept = changed(before, after := snapshot(function)) | after.keys() - before.keys()
    backwards = [_without_chance(function, function, x) for x in observations[::-1]]
    if _same(forwards, backwards[::-1]):
        return []
    if kept:
        raise UsageError(
            f"The teacher keeps state between calls ({named(kept)}), which parallel trials would "
            f"share, and nothing would reset. {_AS_A_CLASS}"
        )
    return [
        "The teacher gave different actions for the same observation. If it draws them at random, "
        f"that is fine. If it keeps state, parallel trials share that. {_AS_A_CLASS}"
    ]


def require_separate_state(make: Make, observations: Sequence[Any]) -> list[str]:
    """Refuses controllers that disturb each other. Returns warnings."""

    def trial(controller: Any, other: Any = None) -> list[Any]:
        players, actions = [x for x in (controller, other) if x is not None], []
        for player in players:
            _without_chance(player, player.new_task)
        for step, observation in enumerate(observations[:-1]):
            actions.append(_without_chance(controller, controller.act, observation))
            if other is not None:
                _without_chance(other, other.act, observations[-1 - step])
            for player in players:
                _without_chance(player, player.observe, observations[step + 1], 0.0, False)
        return actions

    alone = trial(controller := make())
    if not _same(alone, trial(controller)):
        return [
            "After new_task, the teacher acted otherwise on the same observations. Unless it draws "
            "its actions at random, make new_task reset all its state."
        ]
    if not _same(alone, trial(controller, make())):
        raise UsageError(
            "Copies of the teacher share their state, so parallel trials would disturb each other. "
            "Keep it in attributes of the object, not in its class, its module or a closure."
        )
    return []


def _without_chance(owner: Any, call: Callable[..., Any], *arguments: Any) -> Any:
    with globals_restored():
        seed_globals(0)
        reseed(generators(owner), 0)
        try:
            return copy.copy(call(*copy.deepcopy(arguments)))
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"The teacher failed: {describe_failure(error)}") from error


def _same(one: list[Any], other: list[Any]) -> bool:
    try:
        return np.allclose(np.array(one, float), np.array(other, float), 1e-6, 1e-9, equal_nan=True)
    except (TypeError, ValueError):
        # They are no actions, which the first real call will say.
        return True
