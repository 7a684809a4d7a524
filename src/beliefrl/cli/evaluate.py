import dataclasses
from json import dumps
from pathlib import Path
from typing import Any, Literal

import beliefrl
from beliefrl.cli.parsing import WholeNumber, run_command


def evaluate(
    run: Path,
    /,
    *,
    split: Literal["train", "test"] = "test",
    trials: WholeNumber | None = None,
    checkpoint: str | None = None,
    seed: int = 0,
    env: str | None = None,
    method: str | None = None,
    json: bool = False,
) -> None:
    """Play a run's agent, acting deterministically, and print its returns.

    Args:
        run: The run's folder.
        split: `test` for held-out tasks where the family has them.
        trials: By default, four times the setting run.evaluation_trials.
        checkpoint: `last`, `best`, or the frames of an earlier evaluation. By default the last,
            or the best of a distillation.
        seed: Chooses the tasks and the environment's noise.
        env: Where the environment is now, if it has moved or was built in Python; or one to
            test in, for a run that was trained without any.
        method: The method again, if it is not built in.
        json: Print JSON.
    """
    count: Any = trials
    result = beliefrl.evaluate(
        run, split=split, trials=count, checkpoint=checkpoint, seed=seed, env=env, method=method
    )
    defined = {name: x for name, x in dataclasses.asdict(result).items() if x is not None}
    print(dumps(defined) if json else result)


def main(arguments: list[str]) -> None:
    run_command(evaluate, "evaluate", arguments)
