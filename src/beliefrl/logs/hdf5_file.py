"""HDF5 files as D4RL has them: an array for each column, or a matrix for numbered ones."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from beliefrl.logs.arrays import Layout, array_source
from beliefrl.logs.source import BLOCK_ROWS, Source


def open_hdf5(path: Path) -> Source:
    """Nothing is read from other files, to which HDF5 can link."""
    layouts = {}

    def note(name: str, item: Any) -> None:
        is_column = isinstance(item, h5py.Dataset) and not name.startswith("metadata/")
        if is_column and not (item.is_virtual or item.external):
            is_text = h5py.check_string_dtype(item.dtype)
            # HDF5 also has types that are arrays themselves.
            shape = (item.shape or ()) + item.dtype.shape
            layouts[name] = Layout(shape, np.dtype(str) if is_text else item.dtype.base)

    with h5py.File(path, "r", locking=False) as file:
        file.visititems(note)

    def pieces(name: str) -> Iterator[np.ndarray]:
        with h5py.File(path, "r", locking=False) as file:
            for done in range(0, len(stored := file[name]), BLOCK_ROWS):
                yield stored[done : done + BLOCK_ROWS]

    return array_source(path, layouts, pieces)
