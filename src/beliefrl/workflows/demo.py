"""The whole workflow on the gridworld."""

import itertools
from pathlib import Path

from beliefrl.store.folder import PathLike, Run
from beliefrl.workflows.evaluate import evaluate
from beliefrl.workflows.train import train


def demo(*, out: PathLike | None = None, seed: int = 0) -> Run:
    """Train VariBAD on the gridworld, print its evaluation and write its report.

    Args:
        out: A new or empty folder; by default `runs/demo`, with a number if that is taken.
        seed: The same seed gives the same run.
    """
    if out is None:
        names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
        out = next(path for name in names if not (path := Path("runs", name)).exists())
    run = train("varibad", "gridworld", out=out, seed=seed)
    print(evaluate(run))
    # Only now, so that training does not wait for Matplotlib.
    from beliefrl.reporting.page import report

    print(f"Report: {report(run)}")
    return run
