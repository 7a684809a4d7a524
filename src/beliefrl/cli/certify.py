import dataclasses
from json import dumps
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

import beliefrl
from beliefrl.cli.output import print_result
from beliefrl.cli.parsing import WholeNumber, run_command


def certify(
    run: Path,
    /,
    *,
    property: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = (),
    confidence: float = 0.99,
    precision: float = 0.02,
    episodes: WholeNumber | None = None,
    reward_range: tuple[float, float] | None = None,
    return_range: tuple[float, float] | None = None,
    model: Literal["history", "counts", "network"] = "history",
    model_episodes: WholeNumber | None = None,
    solver: Literal["auto", "storm", "builtin"] = "auto",
    discount: float = 0.99,
    split: Literal["train", "test"] = "test",
    checkpoint: str | None = None,
    seed: int = 0,
    env: str | None = None,
    labels: str | None = None,
    json: bool = False,
    quiet: bool = False,
) -> None:
    """Bound how likely a distilled controller is to satisfy each property, and its return, from
    fresh episodes. Also writes its finite model for Storm and PRISM.

    Args:
        run: A folder that `distill` wrote.
        property: PCTL, such as 'P=? [F "unsafe"]'. Give the flag once for each.
        confidence: The chance that all limits hold together.
        precision: The width wanted for each property's interval.
        episodes: Fresh episodes, or trials for an agent with memory. By default, as many as the
            precision needs.
        reward_range: The lowest and highest reward of a step, if the labels do not declare them.
        return_range: The same for a return; it narrows the return's interval.
        model: `counts` counts the transitions between codes; `history` does so by step and by the
            labels so far; `network` draws them from the networks that distillation trained.
        model_episodes: Other episodes to fit that on; by default 2048.
        solver: `auto` takes Storm if it is installed, and else the built-in one.
        discount: For the bounds on value gaps and bisimulation distances. Returns have none.
        split: `test` for held-out tasks where the family has them.
        checkpoint: `last`, `best` (the default), or the frames of an earlier evaluation.
        seed: Chooses the episodes. Change it if an earlier result led you to these properties.
        env: Where the environment is now, if it has moved or was built in Python; or another
            with the same spaces, which is played with its own length of trial.
        labels: Where the label function is now.
        json: Print JSON.
        quiet: Show no progress.
    """
    counts: Any = {"episodes": episodes, "model_episodes": model_episodes}
    certificate = beliefrl.certify(
        run,
        property,
        confidence=confidence,
        precision=precision,
        reward_range=reward_range,
        return_range=return_range,
        model=model,
        solver=solver,
        discount=discount,
        split=split,
        checkpoint=checkpoint,
        seed=seed,
        env=env,
        labels=labels,
        progress=not quiet,
        **counts,
    )
    print_result(dumps(dataclasses.asdict(certificate)) if json else certificate)


def main(arguments: list[str]) -> None:
    run_command(certify, "certify", arguments)
