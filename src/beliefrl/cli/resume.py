from pathlib import Path
from typing import Any

import beliefrl
from beliefrl.cli.output import print_result
from beliefrl.cli.parsing import WholeNumber, run_command


def resume(
    run: Path,
    /,
    *,
    frames: WholeNumber | None = None,
    env: str | None = None,
    method: str | None = None,
    data: str | None = None,
    reward: str | None = None,
    teacher: str | None = None,
    labels: str | None = None,
    max_seconds: float | None = None,
    max_memory_gb: float | None = None,
    quiet: bool = False,
) -> None:
    """Go on from a run's latest checkpoint, exactly as if it had never stopped.

    Args:
        run: The run's folder.
        frames: A new total, in place of the planned one.
        env: Where the environment is now, if it has moved or was built in Python.
        method: The method again, if it is not built in.
        data: Where the logs are now, if they have moved.
        reward: Where the reward function is now.
        teacher: Where a distillation's teacher is now.
        labels: Where its label function is now.
        max_seconds: Save and stop after this much more wall time.
        max_memory_gb: Save and stop when the process holds this much memory.
        quiet: Show no progress.
    """
    total: Any = frames
    beliefrl.resume(
        run,
        frames=total,
        env=env,
        method=method,
        data=data,
        reward=reward,
        teacher=teacher,
        labels=labels,
        max_seconds=max_seconds,
        max_memory_gb=max_memory_gb,
        progress=not quiet,
    )
    print_result(run)


def main(arguments: list[str]) -> None:
    run_command(resume, "resume", arguments)
