from pathlib import Path

import beliefrl
from beliefrl.cli.parsing import run_command


def demo(*, out: Path | None = None, seed: int = 0) -> None:
    """Train VariBAD on the hidden-goal gridworld, evaluate it and write a report.

    Args:
        out: A new or empty folder; by default runs/demo, with a number if that is taken.
        seed: The same seed gives the same run.
    """
    beliefrl.demo(out=out, seed=seed)


def main(arguments: list[str]) -> None:
    run_command(demo, "demo", arguments, prints_results=True)
