from pathlib import Path
from typing import Literal

import beliefrl
from beliefrl.cli.output import print_result
from beliefrl.cli.parsing import run_command


def export(
    run: Path,
    /,
    *,
    out: Path,
    checkpoint: str | None = None,
    method: str | None = None,
    branch: Literal["exploration", "exploitation"] | None = None,
) -> None:
    """Write a run's agent as ONNX, with an agent.py that needs only NumPy and ONNX Runtime.

    Args:
        run: The run's folder.
        out: A new or empty folder.
        checkpoint: `last`, `best`, or the frames of an earlier evaluation. By default the last,
            or the best of a distillation.
        method: The method again, if it is not built in.
        branch: For an agent with two policies: `exploration` or `exploitation`.
    """
    print_result(beliefrl.export(run, out=out, checkpoint=checkpoint, method=method, branch=branch))


def main(arguments: list[str]) -> None:
    run_command(export, "export", arguments)
