"""NPZ files: an array for each column, or a matrix such as `obs` for numbered ones."""

import math
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from beliefrl.errors import UsageError
from beliefrl.logs.source import BLOCK_ROWS, FACTS_KEY, Block, Source, facts_text, read_facts


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype


def open_npz(path: Path) -> Source:
    with zipfile.ZipFile(path) as archive:
        layouts = {}
        for member in archive.namelist():
            with archive.open(member) as file:
                layouts[member.removesuffix(".npy")] = _layout(file)
    text = None
    if layouts.pop(FACTS_KEY, None):
        with np.load(path) as arrays:
            text = str(arrays[FACTS_KEY])
    lengths = Counter(layout.shape[0] for layout in layouts.values() if layout.shape)
    rows = max(lengths, key=lengths.__getitem__, default=0)
    entries = [(name, i) for name, x in layouts.items() for i in range(math.prod(x.shape[1:]))]

    def blocks(positions: list[int]) -> Iterator[Block]:
        with zipfile.ZipFile(path) as archive, ExitStack() as stack:
            readers = {}
            for name in dict.fromkeys(entries[position][0] for position in positions):
                _check(path, name, layouts[name], rows)
                readers[name] = _pieces(stack.enter_context(archive.open(f"{name}.npy")))
            for done in range(0, rows, BLOCK_ROWS):
                pieces = {name: next(reader) for name, reader in readers.items()}
                columns = {
                    at: pa.array(pieces[entries[at][0]][:, entries[at][1]]) for at in positions
                }
                yield np.arange(done, min(done + BLOCK_ROWS, rows)) + 1, columns

    return Source(
        name=str(path),
        header=[
            name if math.prod(layouts[name].shape[1:]) == 1 else f"{name}_{i}"
            for name, i in entries
        ],
        most_rows=rows,
        blocks=blocks,
        facts=read_facts(str(path), text),
    )


def write_npz(path: Path, arrays: dict[str, Any], facts: dict[str, Any]) -> None:
    arrays = arrays | {FACTS_KEY: facts_text(facts)}
    with path.open("wb") as file:
        np.savez(file, **arrays)


def _layout(file: IO[bytes]) -> _Layout:
    major, _ = np.lib.format.read_magic(file)
    read = (
        np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    )
    return _Layout(*read(file))


def _check(path: Path, name: str, layout: _Layout, rows: int) -> None:
    if layout.dtype.hasobject:
        raise UsageError(
            f"{path}, column {name} holds pickled objects, which are never loaded. "
            "Save it as numbers, or as text with .astype(str)."
        )
    if layout.shape[:1] != (rows,):
        raise UsageError(f"{path}, column {name} has shape {layout.shape}, not {rows} rows.")


def _pieces(file: IO[bytes]) -> Iterator[np.ndarray]:
    shape, by_column, dtype = _layout(file)
    width, native = math.prod(shape[1:]), dtype.newbyteorder("=")
    if by_column:
        whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F").reshape(-1, width)
        yield from np.split(whole.astype(native), range(BLOCK_ROWS, shape[0], BLOCK_ROWS))
    for done in range(0, shape[0], BLOCK_ROWS):
        count = min(BLOCK_ROWS, shape[0] - done)
        piece = np.frombuffer(file.read(count * width * dtype.itemsize), dtype)
        yield piece.reshape(count, width).astype(native, copy=False)
