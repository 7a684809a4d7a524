"""Controllers that are ready to be scored, under short names."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jaxtyping import Array, PRNGKeyArray, PyTree

from beliefrl.collection.states import States, as_vectors, some_states
from beliefrl.controllers.calling import Called, calling
from beliefrl.controllers.finding import find_controller
from beliefrl.core.collector import Collector
from beliefrl.core.policy import Percept, Policy
from beliefrl.core.trials import Transition
from beliefrl.envs.registry import Env
from beliefrl.envs.spec import References, Spec
from beliefrl.errors import BeliefRLError, warn
from beliefrl.evaluation.scoring import Schedule, Scored, score

AGENT, NO_ADAPTATION = "agent", "no adaptation"


class Player(NamedTuple):
    """A named controller that is fitted to a family."""

    name: str
    policy: Policy
    source: str | None = None
    """The path or reference that loads it; None if it was built in Python."""
    warnings: tuple[str, ...] = ()

    def score(self, collector: Collector, schedule: Schedule, references: References) -> Scored:
        return score(calling(collector, self.policy), self.policy, schedule, references)


def listed(given: Any) -> list[Any]:
    """One controller, several, or None."""
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def states_of(env: Env, spec: Spec) -> Callable[[], States]:
    """Some states of the family, sampled on first use."""
    return cache(lambda: some_states(env, spec))


def players(
    given: Sequence[Any], role: str, spec: Spec, states: Callable[[], States]
) -> list[Player]:
    """Loads each controller and tries it, so that one with badly kept state is refused."""
    found: list[Player] = []
    for each in given:
        controller, name = find_controller(each, role), _name(each)
        policy, warnings = controller.policy(spec), []
        if isinstance(policy, Called):
            warnings = controller.tried(policy, spec, as_vectors(states(), spec))
        if role == "baseline" and name in (AGENT, NO_ADAPTATION, *(x.name for x in found)):
            name = f"{name} ({len(found) + 1})"
        found.append(Player(name, policy, controller.name, tuple(warnings)))
    return found


def score_those_that_work(
    baselines: Sequence[Player], collector: Collector, schedule: Schedule
) -> dict[str, Scored]:
    """Scores each baseline. One that fails is left out, so that training goes on."""
    found = {}
    for each in baselines:
        try:
            found[each.name] = each.score(collector, schedule, {})
        except BeliefRLError as error:
            warn(f"The baseline {each.name} is left out. {error}")
            # Its workers start afresh with the next batch.
            collector.close()
    return found


def without_adaptation(policy: Policy) -> list[Player]:
    """The same agent with its memory erased at each step; empty if it has no memory."""
    remembers = policy.without_history(policy.start()) is not None
    return [Player(NO_ADAPTATION, _Forgetting(policy))] * remembers


def _name(given: Any) -> str:
    if not isinstance(given, str | os.PathLike):
        return getattr(given, "__name__", type(given).__name__).replace("<lambda>", "baseline")
    path = Path(given).expanduser()
    return path.resolve().name if path.exists() else os.fspath(given).rpartition(":")[2]


class _Forgetting(Policy):
    inner: Policy

    @property
    def privileges(self) -> tuple[str, ...]:
        return self.inner.privileges

    def start(self) -> PyTree:
        return self.inner.start()

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return self.inner.noise(key, shape)

    def act(self, memory: PyTree, percept: Percept, noise: Array) -> tuple[Array, None]:
        return self.inner.act(memory, percept, noise)[0], None

    def observe(self, memory: PyTree, transition: Transition) -> PyTree:
        return self.inner.without_history(self.inner.observe(memory, transition))
