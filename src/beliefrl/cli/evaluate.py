import dataclasses
from json import dumps
from pathlib import Path
from typing import Any, Literal

import beliefrl
from beliefrl.cli.output import print_result
from beliefrl.cli.parsing import WholeNumber, run_command, split_settings


def main(arguments: list[str]) -> None:
    def evaluate(
        run: Path,
        /,
        *,
        split: Literal["train", "test", "both"] = "test",
        protocol: Literal["own", "sdvt", "farama"] = "own",
        out: Path | None = None,
        trials: WholeNumber | None = None,
        checkpoint: str | None = None,
        seed: int = 0,
        env: str | None = None,
        method: str | None = None,
        branch: Literal["exploration", "exploitation"] | None = None,
        adapt: bool = False,
        json: bool = False,
    ) -> None:
        """Play a run's agent and print its returns.

        Args:
            run: The run's folder.
            split: `test` for held-out tasks where the family has them. For a family with
                classes, `both` is `test` with the training classes added to the table.
            protocol: `own` plays trials as long as in training, with deterministic actions. `sdvt`
                and `farama` are the two that are published for Meta-World.
            out: A new or empty folder for classes.csv and trials.npz.
            trials: On each split. By default four times run.evaluation_trials, or the protocol's.
            checkpoint: `last`, `best`, or the frames of an earlier evaluation. By default the last,
                or the best of a distillation.
            seed: Chooses the tasks and the environment's noise.
            env: Where the environment is now, if it has moved or was built in Python; or another
                with the same spaces, which is played with its own length of trial.
            method: The method again, if it is not built in.
            branch: For an agent with two policies: `exploration` or `exploitation`.
            adapt: For mql and drqv2: on each task, first play one trial and adapt a copy of the
                weights to it. The adapt.* settings are flags here too.
            json: Print JSON.
        """
        count: Any = trials
        result = beliefrl.evaluate(
            run,
            split=split,
            protocol=protocol,
            out=out,
            trials=count,
            checkpoint=checkpoint,
            seed=seed,
            env=env,
            method=method,
            branch=branch,
            adapt=adapt,
            config=settings,
        )
        defined = {name: x for name, x in dataclasses.asdict(result).items() if x is not None}
        print_result(dumps(defined) if json else result)

    arguments, settings = split_settings(evaluate, arguments)
    run_command(evaluate, "evaluate", arguments)
