"""Time and peak memory of `data info` on large logs in each format. Run on an idle machine."""

import json
import multiprocessing
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import BELIEFRL, Results, execute, main, table

TASKS, STEPS, STEP_BYTES = 40, 100, 34
SIGNALS = ["Speed", "Set point", "Error"]
COLUMNS = ("--data.columns.obs", ",".join(SIGNALS), "--data.columns.action", "Current")
HISTORIAN = (*COLUMNS, "--reward", "-abs(Error)")


def _episodes(rows: int, steps: int = STEPS) -> Any:
    """Of each task: (observations, actions, rewards), with a first axis of episodes."""
    rng, count = np.random.default_rng(0), rows // TASKS // steps
    for _ in range(TASKS):
        actions = rng.uniform(-1, 1, (count, steps, 1)).astype("f4")
        seen = rng.standard_normal((count, steps + 1, 3), "f4").cumsum(axis=1)
        yield seen, actions, -abs(seen[:, 1:, 2])


def _arrays(rows: int) -> Any:
    for seen, actions, rewards in _episodes(rows):
        last = np.arange(rewards.size) % STEPS == STEPS - 1
        flat = {"observations": seen[:, :-1], "next_observations": seen[:, 1:], "actions": actions}
        flat = {name: x.reshape(rewards.size, -1) for name, x in flat.items()}
        yield flat | {"rewards": rewards.ravel(), "terminals": last & False, "timeouts": last}


def _historian(rows: int) -> Any:
    """By time, so that it has to be sorted."""
    import polars as pl

    rng, index = np.random.default_rng(0), np.arange(rows)
    times = np.datetime64("2026-03-13", "ms") + 1000 * (index // TASKS)
    values = {name: rng.standard_normal(rows).round(4) for name in (*SIGNALS, "Current")}
    return pl.DataFrame({"Timestamp": times, "Unit": index % TASKS} | values)


def _write(kind: str, path: Path, rows: int) -> None:
    import gzip

    import h5py
    import polars as pl

    if kind == "historian.csv":
        _historian(rows).write_csv(path)
    elif kind == "historian.csv.gz":
        with gzip.open(path, "wb", compresslevel=1) as file:
            options = {"separator": ";", "decimal_comma": True}
            file.write(
                _historian(rows).write_csv(datetime_format="%d.%m.%Y %H:%M:%S", **options).encode()
            )
    elif kind == "historian.xlsx":
        _historian(rows).to_pandas().to_excel(path, index=False)
    elif kind == "historian.parquet":
        _historian(rows).write_parquet(path, partition_by="Unit")
    elif kind.startswith("minari"):
        _write_minari(path, rows, STEPS if kind == "minari-short" else rows // TASKS)
    else:
        path.mkdir()
        for task, arrays in enumerate(_arrays(rows)):
            if kind == "d4rl":
                with h5py.File(path / f"{task}.hdf5", "w") as stored:
                    stored.update(arrays)
            elif kind == "npy":
                (path / str(task)).mkdir()
                for name, array in arrays.items():
                    np.save(path / str(task) / name, array)
            else:
                # What numpy.savetxt writes with fmt="%.8e", several times as fast.
                names = [
                    f"{k}_{i}" if x.ndim > 1 else k
                    for k, x in arrays.items()
                    for i in range(x[:1].size)
                ]
                text = pl.DataFrame(np.column_stack([*arrays.values()]), names).write_csv(
                    separator=" ", float_scientific=True, float_precision=8
                )
                (path / f"{task}.txt").write_text("# " + text.replace("e0", "e+00"))


def _write_minari(path: Path, rows: int, steps: int) -> None:
    from beliefrl.core.trials import Transition
    from beliefrl.logs.config import DataConfig
    from beliefrl.logs.table import Logs
    from beliefrl.logs.writing import Destination, write_logs

    seen, actions, rewards = map(np.concatenate, zip(*_episodes(rows, steps), strict=True))
    last = np.tile(np.arange(steps) == steps - 1, (len(seen), 1))
    fields = (seen[:, :-1], actions, rewards, seen[:, 1:], last & False, last)
    logs = Logs(
        steps=Transition(*(x.reshape(-1, *x.shape[2:]) for x in fields)),
        borders=steps * np.arange(len(seen) + 1),
        episode_task=np.arange(len(seen)) // (len(seen) // TASKS),
        tasks=list(map(str, range(TASKS))),
        parameters=np.zeros((TASKS, 0), "f4"),
        held_out=np.zeros(TASKS, bool),
    )
    write_logs(logs, Destination.choose(path, "minari"), DataConfig())


KINDS = {
    "historian.csv": "A historian's CSV",
    "historian.csv.gz": "The same as `.csv.gz`, with German dates and decimals",
    "historian.parquet": "The same as partitioned Parquet",
    "historian.xlsx": "The same as `.xlsx`, whose sheets end at a million rows",
    "d4rl": "D4RL's HDF5",
    "npy": "Folders of `.npy`",
    "savetxt": "Text with spaces, as from `numpy.savetxt`",
    "minari-short": f"Minari, episodes of {STEPS} steps",
    "minari-long": "Minari, one episode for each task",
}


def sizes(kind: str, scratch: Path) -> list[Results]:
    results = []
    for rows in (10**5, 10**6) if kind.endswith("xlsx") else (10**6, 10**7):
        path = scratch / str(rows) / kind
        path.parent.mkdir()
        # Elsewhere, or its memory would count towards that of the processes started later.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(_write, (kind, path, rows))
        flags = HISTORIAN if kind.startswith("historian") else ()
        done = execute(*BELIEFRL, "data", "info", path, "--json", *flags)
        steps = json.loads(done.lines[-1][1])["transitions"]
        results.append({"steps": steps, "seconds": done.seconds, "gb": done.peak_gb})
        shutil.rmtree(path.parent)
    return results


def render(results: Results) -> str:
    rows = [
        [
            name,
            f"{large['steps'] / 1e6:.0f} M",
            f"{large['seconds']:.0f} s",
            f"{large['gb']:.2f} GB",
            f"{large['gb'] * 1e9 / (large['steps'] * STEP_BYTES):.1f}",
            f"{small['seconds']:.0f} s, {small['gb']:.2f} GB",
        ]
        for name, (small, large) in ((name, results[kind]) for kind, name in KINDS.items())
    ]
    return table(
        ["Format", "Rows", "Time", "Peak memory", "Times the arrays", "A tenth of the rows"], rows
    )


if __name__ == "__main__":
    main("log_formats", {kind: partial(sizes, kind) for kind in KINDS}, render)
