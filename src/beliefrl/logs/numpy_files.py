"""NumPy's arrays, in an NPZ file or as a folder of `.npy` files. They are read as streams."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from beliefrl.logs.arrays import Layout, array_source
from beliefrl.logs.source import BLOCK_ROWS, FACTS_KEY, Source, facts_text, read_facts


def open_npz(path: Path) -> Source:
    with zipfile.ZipFile(path) as archive:
        layouts = {}
        for member in archive.namelist():
            with archive.open(member) as file:
                layouts[member.removesuffix(".npy")] = _layout(file)[0]
    text = None
    if layouts.pop(FACTS_KEY, None):
        with np.load(path) as arrays:
            text = str(arrays[FACTS_KEY])

    def pieces(name: str) -> Iterator[np.ndarray]:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
            yield from _pieces(file)

    return array_source(path, layouts, pieces, read_facts(str(path), text))


def npy_files(folder: Path) -> dict[str, Path]:
    return {x.stem: x for x in sorted(folder.glob("*.npy")) if not x.name.startswith(".")}


def open_npy_folder(folder: Path) -> Source:
    files, layouts = npy_files(folder), {}
    for name, path in files.items():
        with path.open("rb") as file:
            layouts[name] = _layout(file)[0]

    def pieces(name: str) -> Iterator[np.ndarray]:
        with files[name].open("rb") as file:
            yield from _pieces(file)

    return array_source(folder, layouts, pieces)


def write_npz(path: Path, arrays: dict[str, Any], facts: dict[str, Any]) -> None:
    arrays = arrays | {FACTS_KEY: facts_text(facts)}
    with path.open("wb") as file:
        np.savez(file, **arrays)


def _layout(file: IO[bytes]) -> tuple[Layout, bool]:
    """Also whether it is stored by column."""
    major, _ = np.lib.format.read_magic(file)
    read = (
        np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    )
    shape, by_column, dtype = read(file)
    return Layout(shape, dtype), by_column


def _pieces(file: IO[bytes]) -> Iterator[np.ndarray]:
    (shape, dtype), by_column = _layout(file)
    if by_column:
        whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
        yield from np.split(whole, range(BLOCK_ROWS, shape[0], BLOCK_ROWS))
        return
    for done in range(0, shape[0], BLOCK_ROWS):
        count, width = min(BLOCK_ROWS, shape[0] - done), math.prod(shape[1:])
        yield np.frombuffer(file.read(count * width * dtype.itemsize), dtype).reshape(count, width)
