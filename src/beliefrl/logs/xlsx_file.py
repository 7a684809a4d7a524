"""Spreadsheets' own files. Each sheet is a table, and a formula counts as its stored result."""

import datetime
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

from beliefrl.errors import UsageError
from beliefrl.logs.columns import HEADER_LINES, header_likeness
from beliefrl.logs.config import DataConfig
from beliefrl.logs.source import Block, Source, without_blank_rows

_BLOCK_ROWS = 1 << 14
_LEAST_ROLES = 2


def open_xlsx(path: Path, config: DataConfig) -> list[Source]:
    """Hidden sheets are passed over. So are those that hardly look like logs, unless all do."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            hidden = [x.name for x in book.sheets_metadata if x.visible != SheetVisibleEnum.Visible]
            shown = [x for x in book.sheet_names if x not in hidden]
            sheets = [book.get_sheet_by_name(x, load_merged_cells=False) for x in shown]
    except CalamineError as error:
        raise UsageError(
            f"Cannot read {path} as a spreadsheet: {error}. Copy the table alone into a new file."
        ) from None
    found, mark = [], "," if config.decimal == "comma" else "."
    for sheet in filter(lambda x: x.height, sheets):
        rows = [[*map(_text, row)] for row in itertools.islice(_rows(sheet), HEADER_LINES)]
        likeness = [header_likeness(row, config.columns) for row in rows]
        above = likeness.index(max(likeness))
        found.append((likeness[above][0], sheet, rows[above], above + 1))
    if not found:
        raise UsageError(f"{path} is empty.")
    tables = [x for x in found if x[0] >= _LEAST_ROLES] or [max(found, key=lambda x: x[0])]
    unread = {"hidden": hidden, "not logs": [x[1].name for x in found if x not in tables]}
    notes = [
        f"These sheets are {why} and are not read: {', '.join(x)}."
        for why, x in unread.items()
        if x
    ]
    return [
        Source(
            name=f"{path}, sheet {sheet.name}" if tables[1:] else str(path),
            header=header,
            most_rows=(sheet.end or (0, 0))[0] + 1,
            blocks=partial(_blocks, sheet, header, above, mark),
            notes=notes,
            task=sheet.name if tables[1:] else None,
            escapes_names=True,
        )
        for _, sheet, header, above in tables
    ]


def _rows(sheet: Any) -> Iterator[list[Any]]:
    """By default, an error such as #DIV/0! would look like an empty cell."""
    return sheet.iter_rows(preserve_errors=True)


def _blocks(
    sheet: Any, header: list[str], above: int, mark: str, positions: list[int]
) -> Iterator[Block]:
    numbered = itertools.islice(enumerate(_rows(sheet), 1), above, None)
    # One stray cell far below the table brings a million empty rows.
    filled = ((number, row) for number, row in numbered if row.count("") < len(row))
    while rows := dict(itertools.islice(filled, _BLOCK_ROWS)):
        columns = {
            at: pa.array([_text(row[at], mark) for row in rows.values()], pa.string())
            for at in positions
        }
        yield without_blank_rows((np.array([*rows]), columns), header)


def _text(cell: Any, mark: str = ".") -> str:
    """As a CSV file with this decimal mark would have it: a column may mix numbers and words."""
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else str(cell).replace(".", mark)
    return cell.value if isinstance(cell, CellError) else str(cell)
