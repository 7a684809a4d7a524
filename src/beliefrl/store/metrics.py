"""`metrics.csv`: one row for each iteration, the same bytes however often a run was resumed."""

import csv
import io
import os
from pathlib import Path

import numpy as np
from jaxtyping import Float

from beliefrl.store.files import DamagedFile, write_atomically, writing

Row = dict[str, float]


def append_rows(path: Path, rows: list[Row]) -> None:
    """A metric that is new to the file gets a column at its right."""
    known = _header(path)
    columns = list(dict.fromkeys([*known, *(name for row in rows for name in row)]))
    cells = [[_text(row.get(name)) for name in columns] for row in rows]
    if columns != known:
        earlier = [line + [""] * (len(columns) - len(line)) for line in _lines(path)[1:]]
        write_atomically(path, _encode([columns, *earlier, *cells]))
        return
    with writing(path), path.open("ab") as file:
        file.write(_encode(cells))
        file.flush()
        os.fsync(file.fileno())


def keep_rows(path: Path, count: int) -> None:
    """Drop the rows that were written after the checkpoint with `count` iterations."""
    lines = _lines(path)
    if count and len(lines) <= count:
        raise DamagedFile(
            f"{path} has {max(len(lines) - 1, 0)} rows, but the checkpoint has made {count} "
            "iterations. Restore it from a copy."
        )
    if len(lines) > 0:
        write_atomically(path, _encode(lines[: count + 1]))


def read_columns(path: Path) -> dict[str, Float[np.ndarray, " iteration"]]:
    """NaN stands where a metric was not measured."""
    header, *lines = _lines(path) or [[]]
    try:
        table = np.array([[float(cell or "nan") for cell in line] for line in lines])
        return dict(zip(header, table.reshape(len(lines), len(header)).T, strict=True))
    except ValueError as error:
        raise DamagedFile(f"{path} is damaged ({error}). Restore it from a copy.") from error


def _header(path: Path) -> list[str]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return next(csv.reader(file), [])


def _lines(path: Path) -> list[list[str]]:
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    # A kill can leave half a row at the end.
    return list(csv.reader(text[: text.rfind("\n") + 1].splitlines()))


def _encode(lines: list[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().encode()


def _text(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.9g}"
