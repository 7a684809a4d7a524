from pathlib import Path

import beliefrl
from beliefrl.cli.output import print_result
from beliefrl.cli.parsing import run_command


def report(runs: list[Path], /, *, out: Path | None = None, method: str | None = None) -> None:
    """Write one self-contained HTML page about one or more runs, and print its path.

    Args:
        runs: The folders of runs or of studies. Over 12 runs are compared as a study's are.
        out: The page; by default report.html in the first run's folder.
        method: The method again, for runs whose method is not built in.
    """
    print_result(beliefrl.report(*runs, out=out, method=method))


def main(arguments: list[str]) -> None:
    run_command(report, "report", arguments)
