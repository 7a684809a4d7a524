import signal
from pathlib import Path

import beliefrl
from beliefrl.cli.output import print_result
from beliefrl.cli.parsing import run_command
from beliefrl.errors import TrainingError


def study(
    file: Path,
    /,
    *,
    out: Path,
    ray: str | None = None,
    jobs: int | None = None,
    cores: int = 1,
    batch: int | None = None,
    redo_changed: bool = False,
    quiet: bool = False,
) -> None:
    """Train and evaluate each method on each environment with each seed, and compare them. Given
    again, it does only what is missing.

    Args:
        file: A TOML file with the lists methods, envs and seeds.
        out: A new or empty folder, or that of this study.
        ray: `local`, or a Ray cluster's address. By default, processes on this machine.
        jobs: The most at once. By default, as many as fit the cores, or one for each GPU.
        cores: For each job.
        batch: Seeds of a compiled environment that train as one job, with vmap. By default 1 on a
            CPU, and an even share of the seeds on each GPU.
        redo_changed: If the file has changed, set aside the runs that this affects, and redo them.
        quiet: Show no progress.
    """
    done = beliefrl.study(
        file,
        out=out,
        ray=ray,
        jobs=jobs,
        cores=cores,
        batch=batch,
        redo_changed=redo_changed,
        progress=not quiet,
    )
    print_result(done)
    if done.failures:
        first, reason = next(iter(done.failures.items()))
        raise TrainingError(
            f"{len(done.failures)} of the runs failed; the report lists them, and the same command "
            f"tries them again. The first is {first}: {reason}"
        )


def main(arguments: list[str]) -> None:
    # So that a scheduler's SIGTERM lets the runs save, as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_command(study, "study", arguments)
    finally:
        signal.signal(signal.SIGTERM, before)
