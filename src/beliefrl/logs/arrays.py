"""Named arrays as a table: a vector is a column, and a matrix such as `obs` is numbered ones."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beliefrl.envs.spec import MOST_FEATURES
from beliefrl.errors import UsageError
from beliefrl.logs.source import BLOCK_ROWS, Block, Source


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def array_source(
    path: Path,
    layouts: dict[str, Layout],
    pieces: Callable[[str], Iterator[np.ndarray]],
    facts: dict[str, Any] | None = None,
) -> Source:
    """`pieces` gives an array's rows, `BLOCK_ROWS` at a time."""
    lengths = Counter(layout.shape[0] for layout in layouts.values() if layout.shape)
    rows = max(lengths, key=lengths.__getitem__, default=0)
    widths = {name: math.prod(layout.shape[1:]) for name, layout in layouts.items()}
    # One that is too wide to use counts as a single column, which is refused only if it is read.
    widths = {name: width if width <= MOST_FEATURES else 1 for name, width in widths.items()}
    entries = [(name, index) for name, width in widths.items() for index in range(width)]

    def blocks(positions: list[int]) -> Iterator[Block]:
        readers = {}
        for name in dict.fromkeys(entries[position][0] for position in positions):
            _check(path, name, layouts[name], rows)
            readers[name] = pieces(name)
        for done in range(0, rows, BLOCK_ROWS):
            read = {name: _native(next(x)).reshape(-1, widths[name]) for name, x in readers.items()}
            columns = {at: pa.array(read[entries[at][0]][:, entries[at][1]]) for at in positions}
            yield np.arange(done, min(done + BLOCK_ROWS, rows)) + 1, columns

    header = [name if widths[name] == 1 else f"{name}_{index}" for name, index in entries]
    return Source(name=str(path), header=header, most_rows=rows, blocks=blocks, facts=facts or {})


def _check(path: Path, name: str, layout: Layout, rows: int) -> None:
    if layout.dtype.hasobject:
        raise UsageError(
            f"{path}, column {name} holds pickled objects, which are never loaded. "
            "Save it as numbers, or as text with .astype(str)."
        )
    if layout.shape[:1] != (rows,):
        raise UsageError(f"{path}, column {name} has shape {layout.shape}, not {rows} rows.")
    if (width := math.prod(layout.shape[1:])) > MOST_FEATURES:
        raise UsageError(
            f"{path}, column {name} has {width:,} numbers in a row; the most is {MOST_FEATURES:,}."
        )


def _native(piece: np.ndarray) -> np.ndarray:
    return piece.astype(piece.dtype.newbyteorder("="), copy=False)
