"""Playing a fixed policy, and what its returns say."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from beliefrl.data.acting import Collector, Policy, Request, Stream, draw_key, generator
from beliefrl.data.trials import Trials, sum_by_episode
from beliefrl.envs.spec import References, Spec, Split

EXAMPLES = ("typical", "worst", "best")
_FEW_TASKS = 1024


def reference_name(name: str) -> str:
    return name.replace("_", "-").capitalize()


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Undiscounted returns in the environment's own units, with 95% intervals for their means."""

    trial_return: float
    interval: tuple[float, float]
    episode_returns: tuple[float, ...]
    episode_intervals: tuple[tuple[float, float], ...]
    success: float | None
    """The share of episodes in which `info["success"]` was ever true."""
    trials: int
    protocol: str
    references: dict[str, float]
    """The trial return of each reference policy."""

    def __str__(self) -> str:
        def line(label: str, mean: float, interval: tuple[float, float]) -> str:
            return f"{label:<15}{mean:>9.5g}   95% interval {interval[0]:.5g} to {interval[1]:.5g}"

        lines = [line("Trial return", self.trial_return, self.interval)]
        lines += [
            f"{reference_name(name):<15}{value:>9.5g}"
            for name, value in sorted(self.references.items(), key=lambda item: -item[1])
        ]
        if len(self.episode_returns) > 1:
            episodes = zip(self.episode_returns, self.episode_intervals, strict=True)
            lines += [line(f"Episode {number}", *pair) for number, pair in enumerate(episodes, 1)]
        if self.success is not None:
            lines.append(f"{'Success':<15}{self.success:>9.1%}   of episodes")
        return "\n".join([*lines, f"Protocol: {self.protocol}"])


class Schedule(NamedTuple):
    """Which trials an evaluation plays."""

    split: Split
    trials: int
    """Rounded up, where the tasks are listed, so that each is played equally often."""
    batch: int
    stream: Stream
    seed: int


def score(
    collector: Collector, policy: Policy, schedule: Schedule, references: References
) -> tuple[Evaluation, Trials]:
    """The evaluation, and the trials named in EXAMPLES from its first batch."""
    spec, rng = collector.spec, generator(schedule.seed, schedule.stream)
    listed, count = spec.task_count(schedule.split), schedule.trials
    all_tasks = listed is not None and listed <= max(count, _FEW_TASKS)
    if listed is not None and all_tasks:
        count = listed * math.ceil(count / listed)
    ids = rng.permutation(listed or 1).astype(np.int32)
    ids = np.resize(ids, (math.ceil(count / schedule.batch), schedule.batch))
    returns, successes, examples = [], [], None
    for batch_ids in ids:
        request = Request(draw_key(rng), schedule.split, batch_ids, deterministic=True)
        trials = jax.device_get(collector.collect(policy, request)._replace(extras=None))
        returns.append(sum_by_episode(trials, trials.steps.reward, spec.episodes_per_trial))
        if "success" in trials.info:
            hits = sum_by_episode(trials, trials.info["success"], spec.episodes_per_trial)
            successes.append(hits > 0)
        if examples is None:
            examples = choose_examples(trials, returns[0][:count].sum(axis=1))
    by_episode = np.concatenate(returns)[:count]
    columns = np.column_stack([by_episode.sum(axis=1), by_episode])
    means, margins = columns.mean(axis=0), _margins(columns, listed if all_tasks else None)
    intervals = list(zip((means - margins).tolist(), (means + margins).tolist(), strict=True))
    evaluation = Evaluation(
        trial_return=float(means[0]),
        interval=intervals[0],
        episode_returns=tuple(means[1:].tolist()),
        episode_intervals=tuple(intervals[1:]),
        success=float(np.concatenate(successes)[:count].mean()) if successes else None,
        trials=count,
        protocol=_protocol(spec, schedule.split, count, all_tasks, policy.privileges),
        references={name: math.fsum(values) for name, values in references.items()},
    )
    assert examples is not None
    return evaluation, examples


def choose_examples(trials: Trials, returns: Float[ArrayLike, " trial"]) -> Trials:
    order = np.argsort(returns, kind="stable")
    rows = order[[len(order) // 2, 0, -1]]
    return jax.tree.map(lambda leaf: leaf[rows], trials._replace(info={}))


def _margins(values: Float[np.ndarray, "trial n"], tasks: int | None) -> Float[np.ndarray, " n"]:
    """Half the width of Student's interval for each column's mean.

    Where all `tasks` were played in turn and more than once, only the spread within a task is
    left to chance.
    """
    from scipy.special import stdtrit

    groups = tasks if tasks is not None and len(values) > tasks else 1
    repeats = values.reshape(-1, groups, values.shape[1])
    variance = (repeats - repeats[0]).var(axis=0, ddof=1).mean(axis=0)
    return stdtrit(len(values) - groups, 0.975) * np.sqrt(variance / len(values))


def _protocol(
    spec: Spec, split: Split, count: int, all_tasks: bool, privileges: tuple[str, ...]
) -> str:
    listed = spec.task_count(split)
    kind = "held-out" if split == "test" and spec.holds_out_tasks else "training"
    if listed is None:
        tasks = f"fresh tasks from the {kind} distribution"
    elif all_tasks:
        tasks = f"all {listed} {kind} tasks, {count // listed} on each"
    else:
        tasks = f"{count} of the {listed} {kind} tasks"
    episodes = f"{spec.episodes_per_trial} episode{'s' * (spec.episodes_per_trial > 1)}"
    told = "".join(f"; the agent is given the {name.replace('_', ' ')}" for name in privileges)
    return f"{count} trials of {episodes} on {tasks}; deterministic actions{told}"
