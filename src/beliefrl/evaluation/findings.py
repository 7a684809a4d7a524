"""The parts of an evaluation that compare it with others, and that break it down by task."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from beliefrl.text import aligned, with_margin

Interval = tuple[float, float]
_MOST_PRINTED, _WIDEST_TASK = 4, 90


@dataclass(frozen=True, kw_only=True)
class Rate:
    """The share of trials in which a label ever holds, with its 95% interval."""

    share: float
    interval: Interval


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A baseline on the same tasks and seeds. A `difference` above 0 means that it does worse."""

    name: str
    trial_return: float
    difference: float
    difference_interval: Interval
    ahead: float
    """The share of trials in which it earns less."""
    behind: float
    """The share of trials in which it earns more."""
    worst_tenth: float
    labels: dict[str, Rate] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        low, high = self.difference_interval
        return (
            "better than" if low > 0 else "worse than" if high < 0 else "no clear difference from"
        )

    def __str__(self) -> str:
        low, high = self.difference_interval
        return (
            f"{self.verdict.capitalize()} {self.name} ({self.trial_return:.5g}): "
            f"{self.difference:+.4g}, 95% interval {low:+.4g} to {high:+.4g}. "
            f"Ahead in {self.ahead:.0%} of trials, behind in {self.behind:.0%}."
        )


@dataclass(frozen=True, kw_only=True)
class Slice:
    """The trials whose parameter lies from `low` to `high`, which are equal for a discrete one."""

    low: Any
    high: Any
    trials: int
    trial_return: float
    interval: Interval | None
    """None for a single trial, which is also not compared."""
    labels: dict[str, Rate]
    baselines: tuple[Comparison, ...]

    @property
    def title(self) -> str:
        low, high = map(written, (self.low, self.high))
        return low if self.low == self.high else f"{low} to {high}"


@dataclass(frozen=True, kw_only=True)
class Along:
    """The results along one parameter of the task."""

    name: str
    explained: float
    """The share of the return's variance that lies between its slices, beyond chance."""
    slices: tuple[Slice, ...]


@dataclass(frozen=True, kw_only=True)
class WorstTask:
    task: Any
    """As plain data."""
    trial_return: float
    seed: int | None
    """`make_env(task).reset(seed=seed)` replays it. None for a compiled environment."""
    trial: int
    """Its place in the evaluation."""
    baselines: dict[str, float]


def written(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={written(x)}" for name, x in value.items())
    if isinstance(value, list | tuple):
        return f"({', '.join(map(written, value))})"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def slice_table(along: Along, baselines: list[str]) -> list[list[str]]:
    """With its header."""
    labels = list(along.slices[0].labels)
    rows = [[along.name, "Trials", "Return", *(f"Lead on {x}" for x in baselines), *labels]]
    for each in along.slices:
        leads = [with_margin(x.difference, x.difference_interval[0]) for x in each.baselines]
        rates = [f"{each.labels[name].share:.1%}" for name in labels]
        leads = leads or [""] * len(baselines)
        rows.append([each.title, str(each.trials), f"{each.trial_return:.5g}", *leads, *rates])
    return rows


def worst_table(worst: tuple[WorstTask, ...]) -> list[list[str]]:
    """With its header."""
    seeded = worst[0].seed is not None
    rows = [["Worst tasks", "Return", *worst[0].baselines, "Seed" if seeded else "Trial"]]
    for each in worst:
        task = "" if each.task is None else written(each.task)
        returns = [f"{x:.5g}" for x in (each.trial_return, *each.baselines.values())]
        task = task[:_WIDEST_TASK] + "…" * (len(task) > _WIDEST_TASK)
        rows.append([task, *returns, str(each.seed if seeded else each.trial)])
    return rows


def most_telling(by_task: tuple[Along, ...], most: int) -> list[Along]:
    chosen = sorted(by_task, key=lambda x: -x.explained)[:most]
    return [x for x in by_task if x in chosen]


def printed(by_task: tuple[Along, ...], worst: tuple[WorstTask, ...]) -> Iterator[str]:
    tables = [slice_table(x, [*worst[0].baselines]) for x in most_telling(by_task, _MOST_PRINTED)]
    for rows in [*tables, worst_table(worst)]:
        yield ""
        yield aligned(rows, [not column for column in range(len(rows[0]))])
    if len(by_task) > _MOST_PRINTED:
        yield f"\nThese {_MOST_PRINTED} of {len(by_task)} parameters matter most. --json has all."
    yield ""


def read_rates(stored: dict[str, Any]) -> dict[str, Rate]:
    return {name: Rate(**x) for name, x in stored.items()}


def read_comparisons(stored: Any) -> tuple[Comparison, ...]:
    return tuple(Comparison(**x | {"labels": read_rates(x["labels"])}) for x in stored)


def read_along(stored: Any) -> Along:
    slices = tuple(
        Slice(
            **x | {"labels": read_rates(x["labels"]), "baselines": read_comparisons(x["baselines"])}
        )
        for x in stored["slices"]
    )
    return Along(**stored | {"slices": slices})
