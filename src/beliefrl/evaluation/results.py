"""What an evaluation found."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from beliefrl.envs.spec import Split
from beliefrl.evaluation import findings
from beliefrl.evaluation.findings import Along, Comparison, Rate, WorstTask
from beliefrl.text import aligned


def is_below_random(evaluation: "Evaluation") -> bool:
    return evaluation.interval[1] < evaluation.references.get("random", -math.inf)


def reference_name(name: str) -> str:
    return name.replace("_", "-").capitalize()


@dataclass(frozen=True, kw_only=True)
class ClassScore:
    """Means over the trials of one class of tasks. `final` is a trial's last episode."""

    split: Split
    name: str
    trials: int
    episode_return: float
    success: float | None
    final_return: float
    final_success: float | None
    composition: tuple[float, ...] | None
    """The share of each subtask at the end of a trial, where the belief is a mixture."""


@dataclass(frozen=True, kw_only=True)
class Adaptation:
    """The trial return without adaptation, and the gain over that on the same tasks and noise."""

    before: float
    before_interval: tuple[float, float]
    gain: float
    gain_interval: tuple[float, float]
    effective_share: float
    """The effective sample size of the reweighted replay, as a share of its size."""
    accepted: float = 1.0
    """The share of tasks on which the adapted agent won its validation, and so was scored."""


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Undiscounted returns in the environment's own units, with 95% intervals for their means."""

    trial_return: float
    interval: tuple[float, float]
    episode_returns: tuple[float, ...]
    episode_intervals: tuple[tuple[float, float], ...]
    success: float | None
    """The share of episodes in which `info["success"]` was ever true."""
    final_success: float | None = None
    """The share of successes among the trials' last episodes."""
    episode_successes: tuple[float, ...] | None = None
    """The share of successes in each episode of a trial."""
    trials: int
    protocol: str
    references: dict[str, float]
    """The trial return of each reference policy."""
    classes: tuple[ClassScore, ...] | None = None
    adaptation: Adaptation | None = None
    baselines: tuple[Comparison, ...] | None = None
    labels: dict[str, Rate] | None = None
    by_task: tuple[Along, ...] | None = None
    """For each parameter of the task that varies."""
    worst_tenth: float | None = None
    """The mean return of the worst tenth of the trials."""
    worst_tasks: tuple[WorstTask, ...] | None = None
    warnings: tuple[str, ...] | None = None
    """What has changed since training, and why these trials may be unlike the user's own."""

    def __str__(self) -> str:
        def line(label: str, mean: float, interval: tuple[float, float]) -> str:
            return f"{label:<15}{mean:>9.5g}   95% interval {interval[0]:.5g} to {interval[1]:.5g}"

        lines = [line("Trial return", self.trial_return, self.interval)]
        if (adapted := self.adaptation) is not None:
            lines.append(line("Not adapted", adapted.before, adapted.before_interval))
            lines.append(line("Gain", adapted.gain, adapted.gain_interval))
            if adapted.accepted < 1:
                lines.append(f"{'Accepted':<15}{adapted.accepted:>9.1%}   of the adapted agents")
        lines += [
            f"{reference_name(name):<15}{value:>9.5g}"
            for name, value in sorted(self.references.items(), key=lambda item: -item[1])
        ]
        if len(self.episode_returns) > 1:
            episodes = zip(self.episode_returns, self.episode_intervals, strict=True)
            for index, pair in enumerate(episodes):
                shares = self.episode_successes
                success = f", success {shares[index]:.1%}" if shares else ""
                lines.append(line(f"Episode {index + 1}", *pair) + success)
        if self.success is not None:
            lines.append(f"{'Success':<15}{self.success:>9.1%}   of episodes")
        if self.final_success is not None and len(self.episode_returns) > 1:
            lines.append(f"{'Final success':<15}{self.final_success:>9.1%}   of last episodes")
        lines += self._compared()
        if self.worst_tasks and (self.by_task or not self.classes):
            lines += findings.printed(self.by_task or (), self.worst_tasks)
        if self.classes:
            to_left = [column < 2 for column in range(len(CLASS_HEADER))]
            lines += ["", aligned([CLASS_HEADER, *class_rows(self.classes)], to_left), ""]
        return "\n".join([*lines, f"Protocol: {self.protocol}"])

    def _compared(self) -> list[str]:
        others, lines = self.baselines or (), []
        if self.worst_tenth is not None:
            beside = "".join(f"   {x.name} {x.worst_tenth:.5g}" for x in others)
            lines.append(f"{'Worst tenth':<15}{self.worst_tenth:>9.5g}{beside}")
        for name, rate in (self.labels or {}).items():
            beside = "".join(f"   {x.name} {x.labels[name].share:.1%}" for x in others)
            interval = "95% interval {:.1%} to {:.1%}".format(*rate.interval)
            lines.append(f"{name:<15}{rate.share:>9.1%}   of trials, {interval}{beside}")
        return [*lines, *map(str, others)]


CLASS_HEADER = ("Split", "Class", "Trials", "Return", "Success", "Final return", "Final success")


def read_evaluation(stored: dict[str, Any]) -> Evaluation:
    readers: dict[str, Any] = {
        "classes": lambda rows: tuple(ClassScore(**x) for x in rows),
        "baselines": findings.read_comparisons,
        "labels": findings.read_rates,
        "by_task": lambda rows: tuple(map(findings.read_along, rows)),
        "worst_tasks": lambda rows: tuple(WorstTask(**x) for x in rows),
    }
    parts = {name: read(stored[name]) for name, read in readers.items() if stored.get(name)}
    return Evaluation(**stored | parts)


def class_rows(classes: tuple[ClassScore, ...]) -> list[tuple[str, ...]]:
    """A row for each class, and after each split one for all its trials."""

    def row(split: str, name: str, scores: list[ClassScore]) -> tuple[str, ...]:
        trials = [score.trials for score in scores]

        def mean(field: str, layout: str) -> str:
            values = [getattr(score, field) for score in scores]
            return "" if None in values else format(np.average(values, weights=trials), layout)

        means = (mean("episode_return", ".5g"), mean("success", ".1%"))
        finals = (mean("final_return", ".5g"), mean("final_success", ".1%"))
        return (split, name, str(sum(trials)), *means, *finals)

    rows = []
    for split in dict.fromkeys(score.split for score in classes):
        scores = [score for score in classes if score.split == split]
        rows += [row(split, score.name, [score]) for score in scores]
        rows += [row(split, "(all)", scores)] * (len(scores) > 1)
    return rows
