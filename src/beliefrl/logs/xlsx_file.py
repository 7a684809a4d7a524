"""Spreadsheets' own files. Each sheet is a table, and a formula counts as its stored result."""

import datetime
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from beliefrl.errors import UsageError
from beliefrl.logs.columns import HEADER_LINES, header_likeness
from beliefrl.logs.config import ColumnNames
from beliefrl.logs.source import Block, Source, without_blank_rows

_BLOCK_ROWS = 1 << 14
_LEAST_ROLES = 2


def open_xlsx(path: Path, names: ColumnNames) -> list[Source]:
    """Sheets that hardly look like logs are passed over, unless all do."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            sheets = [book.get_sheet_by_name(name) for name in book.sheet_names]
    except CalamineError as error:
        raise UsageError(f"Cannot read {path} as a spreadsheet: {error}.") from None
    found = []
    for sheet in filter(lambda x: x.height, sheets):
        rows = [[*map(_text, row)] for row in itertools.islice(sheet.iter_rows(), HEADER_LINES)]
        likeness = [header_likeness(row, names) for row in rows]
        above = likeness.index(max(likeness))
        found.append((likeness[above][0], sheet, rows[above], above + 1))
    if not found:
        raise UsageError(f"{path} is empty.")
    tables = [x for x in found if x[0] >= _LEAST_ROLES] or [max(found, key=lambda x: x[0])]
    others = ", ".join(x[1].name for x in found if x not in tables)
    return [
        Source(
            name=f"{path}, sheet {sheet.name}" if tables[1:] else str(path),
            header=header,
            most_rows=(sheet.end or (0, 0))[0] + 1,
            blocks=partial(_blocks, sheet, header, above),
            notes=[f"These sheets are not logs and are not read: {others}."] * bool(others),
            task=sheet.name if tables[1:] else None,
            escapes_names=True,
        )
        for _, sheet, header, above in tables
    ]


def _blocks(sheet: Any, header: list[str], above: int, positions: list[int]) -> Iterator[Block]:
    remaining = itertools.islice(sheet.iter_rows(), above, None)
    while rows := list(itertools.islice(remaining, _BLOCK_ROWS)):
        numbers, above = np.arange(len(rows)) + above + 1, above + len(rows)
        columns = {at: pa.array([_text(row[at]) for row in rows], pa.string()) for at in positions}
        yield without_blank_rows((numbers, columns), header)


def _text(cell: Any) -> str:
    """As a CSV file would have it, since a column may mix numbers and words."""
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
