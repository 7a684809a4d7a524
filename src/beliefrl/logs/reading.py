"""Reading logs from a file, a Minari data set, or a folder of either."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from beliefrl.core.trials import Transition
from beliefrl.errors import UsageError, unknown_name
from beliefrl.logs.columns import match_roles, plain
from beliefrl.logs.config import DataConfig
from beliefrl.logs.csv_file import open_csv
from beliefrl.logs.episodes import check_episodes, sort_rows
from beliefrl.logs.minari_set import is_minari, open_minari, resolve
from beliefrl.logs.npz_file import open_npz
from beliefrl.logs.parquet_file import open_parquet
from beliefrl.logs.rows import Rows
from beliefrl.logs.source import Source
from beliefrl.logs.table import Logs

_TEXT, _PARQUET = (".csv", ".tsv"), (".parquet", ".pq")
_SUFFIXES = (*_TEXT, *_PARQUET, ".npz")


def read_logs(data: Any, config: DataConfig) -> Logs:
    path = resolve(data)
    files, notes = _files(path)
    tables = []
    for file in files:
        with _reading(file):
            source = _open(file, config)
        # Without a task column, each file of a folder is one task.
        roles = match_roles(source.header, config.columns, source.name, needs_task=file == path)
        tables.append((source, roles))
        notes += source.notes
        used = {position for group in roles.values() for position in group}
        if unused := [
            x.strip() for at, x in enumerate(source.header) if at not in used and plain(x)
        ]:
            notes.append(f"These columns are not used: {', '.join(unused)}.")
    rows = Rows(tables, config.decimal)
    for file, table in zip(files, tables, strict=True):
        with _reading(file):
            rows.read(*table)
    pa.default_memory_pool().release_unused()
    borders = sort_rows(rows)
    notes += check_episodes(rows, borders)
    arrays, tasks = rows.arrays, rows.task_names
    if "next_obs" not in arrays:
        arrays["next_obs"] = np.roll(arrays["obs"], -1, axis=0)
        arrays["next_obs"][borders[1:] - 1] = arrays["obs"][borders[1:] - 1]
        notes.append(
            "There is no next_obs, so the last step of each episode is taken to end where it began."
        )
    arrays["truncated"] &= ~arrays["terminated"]
    columns = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    described = rows.about_tasks["task_param"].values()
    facts = [source.facts for source, _ in tables]
    return Logs(
        steps=Transition(*(arrays[role] for role in columns)),
        borders=borders,
        episode_task=arrays.pop("task")[borders[:-1]],
        tasks=tasks,
        parameters=np.array([[x[rows.tasks[name]] for x in described] for name in tasks], "f4"),
        held_out=_held_out(rows, tasks, config.test_tasks),
        facts={key: x for key, x in facts[0].items() if all(f.get(key) == x for f in facts)},
        notes=list(dict.fromkeys(notes)),
        name=str(path),
        place=rows.place,
    )


def _files(path: Path) -> tuple[list[Path], list[str]]:
    """The tables to read, and a note on anything else in their folder."""
    if not path.exists():
        raise UsageError(f"There are no logs at {path}: it does not exist.")
    if path.name == "data" and is_minari(path.parent):
        return [path.parent], []
    if not path.is_dir() or is_minari(path):
        return [path], []
    with _reading(path):
        entries = sorted(
            x for x in path.iterdir() if not x.name.startswith((".", "~$", "_SUCCESS"))
        )
    files = [x for x in entries if is_minari(x) or (x.is_file() and x.suffix.lower() in _SUFFIXES)]
    if not files:
        raise UsageError(f"{path} holds no CSV, Parquet or NPZ file and no Minari data set.")
    others = ", ".join(x.name for x in entries if x not in files)
    return files, [f"These are not logs and are not read: {others}."] if others else []


def _open(file: Path, config: DataConfig) -> Source:
    if file.is_dir():
        return open_minari(file, config.columns.task or "task")
    if not file.stat().st_size:
        raise UsageError(f"{file} is empty.")
    suffix = file.suffix.lower()
    if suffix in _PARQUET:
        return open_parquet(file)
    return open_npz(file) if suffix == ".npz" else open_csv(file, config)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (
        OSError,
        EOFError,
        KeyError,
        ValueError,
        pa.ArrowException,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise UsageError(f"Cannot read {file}: {cause.rstrip('.')}.") from error


def _held_out(rows: Rows, tasks: list[str], named: tuple[str, ...]) -> Any:
    marked = rows.about_tasks["split"].get(0, {})
    held_out = np.array([marked.get(rows.tasks[name], False) for name in tasks], bool)
    for name in named:
        # A flag splits at spaces, so an underscore may stand for one.
        matches = [task == name for task in tasks]
        matches = matches if any(matches) else [task.replace(" ", "_") == name for task in tasks]
        if not any(matches):
            raise unknown_name("task in data.test_tasks:", name, tasks[:200])
        held_out |= matches
    return held_out
