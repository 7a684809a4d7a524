"""Evaluating a stored run."""

import dataclasses
from contextlib import closing
from typing import Annotated, Any

from beliefrl.data.acting import Stream
from beliefrl.envs.spec import Split
from beliefrl.runs.folder import Folder, PathLike, env_for
from beliefrl.runs.saving import load_policy
from beliefrl.runs.scoring import Evaluation, Schedule, score
from beliefrl.runs.setup import reopen
from beliefrl.settings.values import Natural, Range, read_value

__all__ = ["Evaluation", "evaluate"]


def evaluate(
    run: PathLike,
    *,
    split: Split = "test",
    trials: int | None = None,
    checkpoint: str | int = "last",
    seed: int = 0,
    env: Any = None,
    method: str | None = None,
) -> Evaluation:
    """Play a run's agent, acting deterministically, on trials that training never saw.

    Args:
        run: The run, or its folder.
        split: `test` for held-out tasks where the family has them, or `train`.
        trials: By default, four times `run.evaluation_trials`.
        checkpoint: `last`, `best`, or the frames of an earlier evaluation.
        seed: Chooses the tasks and the environment's noise.
        env: The family again, if it was built in Python.
        method: The method again, if it is not built in.
    """
    split = read_value("split", split, Split)
    trials = read_value("trials", trials, Annotated[int, Range(2)] | None)
    seed = read_value("seed", seed, Natural)
    folder = Folder(run)
    record, file = folder.read_record(), folder.choose_agent(checkpoint)
    _, config, learner, collector, _ = reopen(record, env_for(run, env), method)
    with closing(collector):
        policy, facts = load_policy(file, learner)
        count = trials or 4 * config.run.evaluation_trials
        schedule = Schedule(split, count, config.run.trials_per_iteration, Stream.EVALUATE, seed)
        evaluation, _ = score(collector, policy, schedule, record.references)
    protocol = f"{evaluation.protocol}; {facts['frames']:,} frames of training"
    return dataclasses.replace(evaluation, protocol=protocol)
