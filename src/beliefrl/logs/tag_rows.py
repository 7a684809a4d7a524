"""A historian's table with a row for each tag and time, as one with a column for each tag."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from beliefrl.errors import UsageError
from beliefrl.logs import cells
from beliefrl.logs.columns import Roles, listed, match_roles, tag_and_value
from beliefrl.logs.config import ColumnNames
from beliefrl.logs.source import BLOCK_ROWS, Block, Source, require_memory

Codes = Int[np.ndarray, " row"]
_ROW_BYTES = 160


def with_tags_as_columns(source: Source, names: ColumnNames) -> tuple[Source, ColumnNames]:
    """Also returns the names that then apply. Any other table is returned as it is."""
    if (found := tag_and_value(source.header, names, source.name)) is None:
        return source, names
    (tag, value), roles = found, _other_roles(source, names, *found)
    require_memory(source.name, source.most_rows, _ROW_BYTES)
    keys, marks = roles.get("task", []) + roles["step"], roles.get("quality", [])
    lines, columns = _whole(source, sorted({tag, value, *keys, *marks}))

    def place(at: int) -> cells.Where:
        return lambda row: f"{source.name}, row {lines[row]}, column {source.header[at].strip()}"

    texts, codes = cells.names(columns[tag], place(tag))
    tags, merged = np.unique(texts, return_inverse=True)
    tag_of, values, notes = merged[codes], columns[value], [*source.notes]
    if "task" in roles and not names.task and _follows_tag(_codes(columns[keys[0]]), tag_of):
        keys = keys[1:]
    for at in marks:
        bad, odd = cells.bad_quality(columns[at], place(at))
        # As a cell with no number, so that the reader counts it and says where it is.
        if cells.is_text(values):
            values = pc.if_else(bad, pc.cast(columns[at], pa.string()), values)
        else:
            values = pc.if_else(bad, np.nan, pc.cast(values, pa.float64(), safe=False))
        notes += odd
    first, row_of = _joined_rows(_together(*(_codes(columns[at]) for at in keys)), tag_of, values)
    of_tag = np.split(np.argsort(tag_of, kind="stable"), np.bincount(tag_of).cumsum()[:-1])

    def column(position: int) -> Any:
        if position < len(keys):
            return columns[keys[position]].take(first)
        rows, picked = of_tag[position - len(keys)], np.full(len(first), -1)
        picked[row_of[rows]] = rows
        return values.take(pa.array(picked, mask=picked < 0))

    def blocks(positions: list[int]) -> Iterator[Block]:
        whole = {at: column(at) for at in positions}
        for start in range(0, len(first), BLOCK_ROWS):
            part = slice(start, start + BLOCK_ROWS)
            yield lines[first[part]], {at: x[part] for at, x in whole.items()}

    pivoted = replace(
        source,
        header=[*(source.header[at] for at in keys), *tags.tolist()],
        most_rows=len(first),
        blocks=blocks,
        notes=notes,
        has_tag_rows=True,
    )
    return pivoted, replace(names, quality=("none",))


def at_own_times(block: Block, roles: Roles) -> Block:
    """Without the times that only other tags have."""
    lines, columns = block
    kept = np.any([pc.is_valid(columns[at]) for at in roles["obs"] + roles["action"]], axis=0)
    return lines[kept], {at: column.filter(kept) for at, column in columns.items()}


def _other_roles(source: Source, names: ColumnNames, tag: int, value: int) -> Roles:
    header = source.header
    own = ColumnNames(task=names.task, time=names.time, step=names.step, quality=names.quality)
    own = replace(own, obs=(header[value],), action=(header[tag],))
    if "step" not in (roles := match_roles(header, own, source.name, continuing=True)):
        raise UsageError(
            f"{source.name} has a row for each tag, and no time to join them by. It has: "
            f"{listed(header)}. Name the column with --data.columns.time."
        )
    return roles


def _whole(source: Source, positions: list[int]) -> Block:
    if not (blocks := [x for x in source.blocks(positions) if len(x[0])]):
        raise UsageError(f"{source.name} has no rows.")
    return np.concatenate([lines for lines, _ in blocks]), {
        at: pa.concat_arrays([cells.decoded(columns[at]) for _, columns in blocks])
        for at in positions
    }


def _follows_tag(task: Codes, tag: Codes) -> bool:
    """Then a column such as `Unit` holds each tag's unit of measure."""
    return bool(task.any()) and _together(tag, task).max() == tag.max()


def _joined_rows(time: Codes, tag: Codes, values: Any) -> tuple[Codes, Codes]:
    """(the first row of each joined one, the joined row of each).

    A tag's second value at one time begins a second row, which is then judged as any repeat is.
    """
    cell = _together(time, tag)
    distinct = _together(cell, _codes(values))
    cells_of = cell[np.unique(distinct, return_index=True)[1]]
    order = np.argsort(cells_of, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order)) - np.searchsorted(cells_of[order], cells_of[order])
    row_of = _together(time, rank[distinct])
    return np.unique(row_of, return_index=True)[1], row_of


def _codes(column: Any) -> Codes:
    """Numbers the distinct values in the order in which they first come."""
    return pc.dictionary_encode(column, null_encoding="encode").indices.to_numpy()


def _together(first: Codes, *others: Codes) -> Codes:
    for other in others:
        first = _codes(pa.array(first.astype(np.int64) * (int(other.max()) + 1) + other))
    return first
