"""Evaluating a stored run."""

import dataclasses
from contextlib import closing
from typing import Annotated, Any

from beliefrl.data.acting import Stream
from beliefrl.data.adapting import Adapted
from beliefrl.envs.spec import Split
from beliefrl.errors import UsageError
from beliefrl.runs.folder import Folder, PathLike, given_or_held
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
    checkpoint: str | int | None = None,
    seed: int = 0,
    env: Any = None,
    method: str | None = None,
) -> Evaluation:
    """Play a run's agent, acting deterministically, on trials that training never saw.

    Args:
        run: The run, or its folder.
        split: `test` for held-out tasks where the family has them, or `train`.
        trials: By default, four times `run.evaluation_trials`.
        checkpoint: `last`, `best`, or the frames of an earlier evaluation. By default the last,
            or the best of a distillation.
        seed: Chooses the tasks and the environment's noise.
        env: The family again, if it was built in Python; or one to test in, if the run had none.
        method: The method again, if it is not built in.
    """
    split = read_value("split", split, Split)
    trials = read_value("trials", trials, Annotated[int, Range(2)] | None)
    seed = read_value("seed", seed, Natural)
    folder = Folder(run)
    record, file = folder.read_record(), folder.choose_agent(checkpoint)
    setup = reopen(record, given_or_held(run, "env", env), method)
    if setup.collector is None:
        raise UsageError(
            "This run was trained from logs with no environment. Returns cannot be measured from "
            "logs, which show only what other controllers did. Give a simulator with --env."
        )
    with closing(setup):
        policy, facts = load_policy(file, setup.learner)
        references, settings = record.references, setup.config.run
        if not record.has_simulator:
            policy = Adapted(policy, record.spec, setup.collector.spec)
            references = setup.collector.references()
        count = trials or 4 * settings.evaluation_trials
        schedule = Schedule(split, count, settings.trials_per_iteration, Stream.EVALUATE, seed)
        evaluation, _ = score(setup.collector, policy, schedule, references)
    origin = " from logs" if record.logs else ""
    protocol = f"{evaluation.protocol}; {facts['frames']:,} frames of training{origin}"
    return dataclasses.replace(evaluation, protocol=protocol)
