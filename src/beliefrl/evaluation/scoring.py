"""Playing a fixed policy, and what its returns say."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from beliefrl.compiling import compile_program
from beliefrl.core.collector import Collector, Drawn, Request
from beliefrl.core.policy import Policy, observe_if
from beliefrl.core.randomness import Stream, draw_key, generator
from beliefrl.core.trials import Trials, joined, loosely_padded, sum_by_episode, with_length
from beliefrl.envs.classes import deal
from beliefrl.envs.host.family import POSES
from beliefrl.envs.spec import References, Spec, Split
from beliefrl.evaluation.protocols import OWN, Protocol
from beliefrl.evaluation.results import ClassScore, Evaluation

EXAMPLES = ("typical", "worst", "best")
CLASS_EXAMPLES = 8
_FEW_TASKS, _STRIP_STEPS = 1024, 12
Table = dict[str, Any]
"""Arrays by name, with a row for each trial."""


class Schedule(NamedTuple):
    """Which trials an evaluation plays, and how."""

    split: Split
    trials: int
    """Rounded up, so that each listed task, or else each class, is played equally often."""
    batch: int
    stream: Stream
    seed: int
    protocol: Protocol = OWN
    keeps_beliefs: bool = False
    keeps_tasks: bool = False
    keeps_trials: bool = False
    labels: Callable[[Trials], dict[str, Any]] | None = None
    """Whether each label ever holds in each trial."""


class Scored(NamedTuple):
    evaluation: Evaluation
    table: Table
    examples: Trials
    """The typical, worst and best trial of the first batch."""
    class_examples: Trials
    """The first few trials, which are of different classes where possible."""
    strata: int
    """How many tasks or classes were played in rotation."""
    longest: int
    """The steps of the longest episode."""
    labels: dict[str, Any]
    drawn: list[Drawn]
    """This and the trials are empty unless the schedule keeps them."""
    trials: Trials | None

    @property
    def tasks(self) -> list[Any]:
        """The task that each trial began with."""
        return [x.task for x in self.drawn]

    @property
    def returns(self) -> Float[np.ndarray, " trial"]:
        return self.table["episode_returns"].sum(axis=1)


def score(
    collector: Collector, policy: Policy, schedule: Schedule, references: References
) -> Scored:
    spec, rng = collector.spec, generator(schedule.seed, schedule.stream)
    protocol, (order, count, strata) = schedule.protocol, _choose_tasks(rng, spec, schedule)
    policy, tables, examples = protocol.player(policy), [], None
    longest, labels, drawn, kept = 0, [], [], []
    for ids in np.resize(order, (math.ceil(count / schedule.batch), schedule.batch)):
        request = Request(draw_key(rng), schedule.split, ids, protocol.deterministic, trimmed=True)
        trials = jax.device_get(collector.collect(policy, request)._replace(extras=None))
        returns, successes = protocol.scores(trials, spec.episodes_per_trial)
        table = {"task": ids, "episode_returns": returns, "episode_successes": successes}
        if schedule.keeps_beliefs or spec.task_classes:
            steps, valid, *_ = loosely_padded(trials, spec.trial_steps)
            table |= jax.device_get(_final_beliefs()(policy, steps, valid))
        tables.append({name: values for name, values in table.items() if values is not None})
        longest = max(longest, longest_episode(trials, spec))
        labels.append(schedule.labels(trials) if schedule.labels else {})
        drawn += collector.tasks_of(request, trials) if schedule.keeps_tasks else []
        labelled = {name: x for name, x in trials.info.items() if name == "labels"}
        kept += [trials._replace(info=labelled)] * schedule.keeps_trials
        if examples is None:
            first = np.arange(CLASS_EXAMPLES) % len(ids)
            examples = (choose_examples(trials, returns[:count].sum(axis=1)), _rows(trials, first))
    table, held = (
        jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *x) for x in (tables, labels)
    )
    if spec.task_classes:
        table["class"] = np.array(spec.classes_of(schedule.split))[table["task"]]
    by_episode, successes = table["episode_returns"], table.get("episode_successes")
    columns = np.column_stack([by_episode.sum(axis=1), by_episode])
    means, halves = columns.mean(axis=0), margins(columns, strata)
    intervals = list(zip((means - halves).tolist(), (means + halves).tolist(), strict=True))
    evaluation = Evaluation(
        trial_return=float(means[0]),
        interval=intervals[0],
        episode_returns=tuple(means[1:].tolist()),
        episode_intervals=tuple(intervals[1:]),
        success=None if successes is None else float(successes.mean()),
        final_success=None if successes is None else float(successes[:, -1].mean()),
        episode_successes=None if successes is None else tuple(successes.mean(axis=0).tolist()),
        trials=count,
        protocol=_protocol(spec, schedule, count, policy.privileges),
        references={name: math.fsum(values) for name, values in references.items()},
        classes=_by_class(spec, schedule.split, table) if spec.task_classes else None,
    )
    assert examples is not None
    return Scored(
        evaluation,
        table,
        with_length(examples[0], spec.trial_steps),
        with_length(examples[1], spec.trial_steps),
        strata,
        longest,
        held,
        drawn[:count],
        jax.tree.map(lambda leaf: leaf[:count], joined(kept)) if kept else None,
    )


def independent_trials(
    collector: Collector, policy: Policy, split: Split, size: int, seed: int, stream: Stream
) -> Iterator[tuple[Request, Trials]]:
    """Endless i.i.d. batches."""
    rng = generator(seed, stream)
    while True:
        request = independent_request(rng, collector.spec, split, size)
        yield request, jax.device_get(collector.collect(policy, request)._replace(extras=None))


def independent_request(rng: np.random.Generator, spec: Spec, split: Split, size: int) -> Request:
    """Listed tasks are drawn with replacement, unlike in an evaluation."""
    ids = rng.integers(spec.task_count(split) or 1, size=size, dtype=np.int32)
    return Request(draw_key(rng), split, ids, deterministic=True, trimmed=True)


def longest_episode(trials: Trials, spec: Spec) -> int:
    return int(sum_by_episode(trials, trials.valid, spec.episodes_per_trial).max())


def with_all_classes(headline: Evaluation, scored: Mapping[Split, Scored]) -> Evaluation:
    rows = [row for split in sorted(scored)[::-1] for row in scored[split].evaluation.classes or ()]
    return dataclasses.replace(headline, classes=tuple(rows))


def choose_examples(trials: Trials, returns: Float[ArrayLike, " trial"]) -> Trials:
    order = np.argsort(returns, kind="stable")
    return _rows(trials, order[[len(order) // 2, 0, -1]])


def film_strips(trials: Trials) -> Trials:
    """A few steps from each trial, evenly spaced. Whole trials of images are too large to keep."""
    length = min(_STRIP_STEPS, trials.valid.shape[1])
    times = np.linspace(0, np.sum(trials.valid, axis=1) - 1, length, axis=1).round().astype(int)
    rows = np.arange(len(times))[:, None]
    steps, valid = jax.tree.map(lambda leaf: leaf[rows, times], (trials.steps, trials.valid))
    return trials._replace(steps=steps, valid=valid)


def _rows(trials: Trials, rows: Any) -> Trials:
    shown = {name: values for name, values in trials.info.items() if name == POSES}
    return jax.tree.map(lambda leaf: leaf[rows], trials._replace(info=shown))


def margins(values: Float[np.ndarray, "trial n"], strata: int) -> Float[np.ndarray, " n"]:
    """Half the width of Student's interval for each column's mean.

    Where `strata` tasks or classes were played in turn and more than once, only the spread within
    each is left to chance.
    """
    from scipy.special import stdtrit

    groups = strata if len(values) > strata else 1
    repeats = values.reshape(-1, groups, values.shape[1])
    variance = (repeats - repeats[0]).var(axis=0, ddof=1).mean(axis=0)
    return stdtrit(len(values) - groups, 0.975) * np.sqrt(variance / len(values))


def _choose_tasks(rng: np.random.Generator, spec: Spec, schedule: Schedule) -> tuple[Any, int, int]:
    """(the tasks in the order of play, how many trials, how many tasks or classes take turns)"""
    listed, count = spec.task_count(schedule.split), schedule.trials
    if listed is None:
        return np.zeros(1, np.int32), count, 1
    strata = listed if listed <= max(count, _FEW_TASKS) else 1
    if spec.task_classes:
        sizes = np.unique(spec.classes_of(schedule.split), return_counts=True)[1]
        # Only classes of one size can take turns.
        if count < listed and not np.ptp(sizes):
            strata = len(sizes)
        order = deal(rng, spec, schedule.split, listed)
    else:
        order = rng.permutation(listed).astype(np.int32)
    return order, strata * math.ceil(count / strata), strata


@cache
def _final_beliefs() -> Any:
    def of_trial(policy: Policy, steps: Any, valid: Any) -> Table:
        def step(memory: Any, at: Any) -> Any:
            return observe_if(policy, at[1], memory, at[0]), None

        memory = jax.lax.scan(step, policy.start(), (steps, valid))[0]
        mean, std = policy.belief(memory) or (None, None)
        return {"belief_mean": mean, "belief_std": std, "composition": policy.composition(memory)}

    return compile_program(jax.vmap(of_trial, (None, 0, 0)))


def _by_class(spec: Spec, split: Split, table: Table) -> tuple[ClassScore, ...]:
    def of_class(name: str) -> ClassScore:
        rows = table["class"] == name
        returns, successes, shares = (
            table[x][rows].mean(axis=0).tolist() if x in table else None
            for x in ("episode_returns", "episode_successes", "composition")
        )
        assert returns is not None
        return ClassScore(
            split=split,
            name=name,
            trials=int(rows.sum()),
            episode_return=float(np.mean(returns)),
            success=successes and float(np.mean(successes)),
            final_return=returns[-1],
            final_success=successes and successes[-1],
            composition=shares and tuple(shares),
        )

    played = set(table["class"])
    return tuple(of_class(name) for name in dict.fromkeys(spec.classes_of(split)) if name in played)


def _protocol(spec: Spec, schedule: Schedule, count: int, privileges: tuple[str, ...]) -> str:
    listed, protocol = spec.task_count(schedule.split), schedule.protocol
    kind = "held-out" if schedule.split == "test" and spec.holds_out_tasks else "training"
    if listed is None:
        tasks = f"fresh tasks from the {kind} distribution"
    elif count >= listed:
        tasks = f"all {listed} {kind} tasks, {count // listed} on each"
    else:
        tasks = f"{count} of the {listed} {kind} tasks"
    episodes = f"{spec.episodes_per_trial} episode{'s' * (spec.episodes_per_trial > 1)}"
    if spec.continuing:
        episodes = f"{spec.max_episode_steps:,} steps from the start"
    if spec.change_every:
        tasks += f", redrawn about every {spec.change_every:,} steps"
    told = "".join(f"; the agent is given the {name.replace('_', ' ')}" for name in privileges)
    named = f" ({protocol.name} protocol)" if spec.task_classes or protocol != OWN else ""
    return f"{count} trials of {episodes} on {tasks}{named}; {protocol.manner}{told}"
