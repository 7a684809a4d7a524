"""An agent's return beside its logger's, estimated from replays of held-out logs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtrit

from beliefrl.core.trials import Trials
from beliefrl.envs.names import Names
from beliefrl.envs.spaces import action_scaling
from beliefrl.envs.spec import Spec

CONFIDENCE = 0.9
_SHOWN, _STEPS_SHOWN = 6, 400
_MODEL_ERROR = 0.03
"""The standard error, as a share of the lead, that stands for what all models get wrong alike."""


class Bounded(NamedTuple):
    mean: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class LoggedEstimate:
    """Returns of a trial or a window, each as (mean, low, high) of a 90% interval."""

    agent: Bounded
    logger: Bounded
    """As it was logged, with its dither."""
    lead: Bounded
    tasks: int
    """The held-out tasks, or stretches of time, that it rests on."""
    replays: dict[str, Any] = field(default_factory=dict, repr=False)
    """What the report shows of the replays. Its content may change in any release."""

    @staticmethod
    def of(facts: dict[str, Any]) -> "LoggedEstimate":
        bounded = {name: Bounded(*facts[name]) for name in ("agent", "logger", "lead")}
        return LoggedEstimate(**bounded, tasks=facts["tasks"], replays=facts.get("replays", {}))

    def __str__(self) -> str:
        verdict = "The logs cannot tell which is better."
        if not self.lead.low <= 0 <= self.lead.high:
            verdict = f"The agent is clearly {'better' if self.lead.low > 0 else 'worse'}."
        return (
            "Estimated on held-out logs, with 90% intervals: the agent earns {:.4g} ({:.4g} to "
            "{:.4g}), ".format(*self.agent)
            + f"and the logger earned {self.logger.mean:.4g} with its dither. "
            + "The lead is {:+.3g} ({:+.3g} to {:+.3g}). ".format(*self.lead)
            + verdict
        )


class Returns(NamedTuple):
    logged: Float[np.ndarray, " trial"]
    replayed: Float[np.ndarray, "model trial"]
    tasks: Int[np.ndarray, " trial"]

    def by_task(self) -> tuple[Float[np.ndarray, " task"], Float[np.ndarray, "model task"]]:
        groups = np.unique(self.tasks, return_inverse=True)[1]
        means = [
            np.bincount(groups, x) / np.bincount(groups) for x in (self.logged, *self.replayed)
        ]
        return means[0], np.array(means[1:])


def estimate(held_out: Returns, trained_on: Returns) -> LoggedEstimate:
    """Tasks count alike. Intervals cover the choice of tasks, and the models' disagreement.

    A few held-out tasks often miss the rare bad ones. So the training tasks, which have no part in
    the means, may show that tasks differ by more.
    """
    (logger, agent), (others, theirs) = held_out.by_task(), trained_on.by_task()
    leads = agent.mean(axis=1) - logger.mean()
    doubt = leads.var(ddof=1) + (_MODEL_ERROR * leads.mean()) ** 2
    agent, theirs = agent.mean(axis=0), theirs.mean(axis=0)
    return LoggedEstimate(
        agent=_bounded(agent, theirs, doubt),
        logger=_bounded(logger, others, 0),
        lead=_bounded(agent - logger, theirs - others, doubt),
        tasks=len(logger),
    )


def in_detail(
    returns: Returns, logged: Trials, replayed: Trials, tasks: list[str], spec: Spec, names: Names
) -> dict[str, Any]:
    """For the report, in the logs' own units. `replayed` is under one of the models."""
    centre, radius, *_ = action_scaling(spec.action_space)
    actions = [centre + radius * np.asarray(x.steps.action, float) for x in (logged, replayed)]
    valid, agent = np.asarray(logged.valid), returns.replayed.mean(axis=0)
    follows = valid[:, 1:] & valid[:, :-1] & ~logged.steps.episode_end[:, :-1]
    travel = [np.abs(np.diff(x, axis=1))[follows].sum(0) / max(1, follows.sum()) for x in actions]
    # Pieces of one unit's log count as tasks, and have its name.
    task_of, lead = np.array(tasks)[returns.tasks], agent - returns.logged

    def example(row: int) -> dict[str, Any]:
        steps, seen = np.flatnonzero(valid[row])[:_STEPS_SHOWN], names.observations[:_SHOWN]
        signals = [np.asarray(x.steps.observation) for x in (logged, replayed)]
        series = [
            [name, *(x[row, steps, at].tolist() for x in pair)]
            for group, pair in ((seen, signals), (names.actions[:_SHOWN], actions))
            for at, name in enumerate(group)
        ]
        return {"task": str(task_of[row]), "lead": float(lead[row]), "series": series}

    return {
        "by_task": [
            [name, *(float(x[task_of == name].mean()) for x in (returns.logged, agent))]
            for name in dict.fromkeys(task_of.tolist())
        ],
        "travel": [*zip(names.actions, *(x.tolist() for x in travel), strict=True)],
        "examples": [example(row) for row in np.argsort(lead)[[len(lead) // 2, 0]]],
    }


def _bounded(by_task: Any, by_other_task: Any, doubt: float) -> Bounded:
    count, mean = len(by_task), float(by_task.mean())
    error = np.sqrt(max(by_task.var(ddof=1), by_other_task.var()) / count + doubt)
    margin = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2) * error)
    return Bounded(mean, mean - margin, mean + margin)
