"""From a path to the tables that it holds."""

import dataclasses
import tokenize
import urllib.parse
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from beliefrl.errors import UsageError
from beliefrl.logs.config import DataConfig
from beliefrl.logs.csv_file import open_csv
from beliefrl.logs.episodes import natural_order
from beliefrl.logs.hdf5_file import open_hdf5
from beliefrl.logs.minari_set import is_minari, open_minari
from beliefrl.logs.numpy_files import npy_files, open_npy_folder, open_npz
from beliefrl.logs.parquet_file import open_parquet
from beliefrl.logs.source import Block, Source
from beliefrl.logs.xlsx_file import open_xlsx

_PARQUET, _HDF5 = (".parquet", ".pq"), (".hdf5", ".h5")
_SHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".npz", *_PARQUET, *_HDF5, *_SHEETS)
_HIDDEN = (".", "~$", "_SUCCESS", "_metadata", "_common_metadata", "__MACOSX")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def open_tables(path: Path, config: DataConfig) -> tuple[list[Source], list[str]]:
    """Each has the name of its task, for want of a column. Also returns notes on other files."""
    if not path.exists():
        raise UsageError(f"There are no logs at {path}: it does not exist.")
    if path.name == "data" and is_minari(path.parent):
        path = path.parent
    files, others = _files(path) if path.is_dir() and not is_minari(path) else ([path], [])
    if not files:
        raise UsageError(
            f"{path} holds no CSV, Parquet, NumPy, HDF5 or spreadsheet file and no Minari data set."
        )
    sources = []
    for file in files:
        with reading(str(file)):
            opened = _open(file, config)
        keys = _partition(file.relative_to(path).parent)
        # The files of a partition are numbered pieces, and no tasks.
        stem = _stem(path if keys else file)
        for source in opened:
            task = stem if source.task is None else f"{stem} {source.task}"
            task = source.task or task if file == path else task
            sources.append(_with_columns(dataclasses.replace(source, task=task), keys))
    listed = ", ".join(str(x.relative_to(path)) for x in others)
    return sources, [f"These are not logs and are not read: {listed}."] * bool(others)


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (
        OSError,
        EOFError,
        KeyError,
        ValueError,
        # h5py's and NumPy's, for a damaged header.
        RuntimeError,
        tokenize.TokenError,
        pa.ArrowException,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise UsageError(f"Cannot read {name}: {cause.rstrip('.')}.") from error


def _files(folder: Path) -> tuple[list[Path], list[Path]]:
    """(the tables, all else). Arrays, and then `.txt` files, count only where nothing else does."""
    with reading(str(folder)):
        names = natural_order(x.name for x in folder.iterdir() if not x.name.startswith(_HIDDEN))
    entries = [folder / name for name in names]
    files = [x for x in entries if is_minari(x) or (x.is_file() and _has_suffix(x, _SUFFIXES))]
    # Beside other logs, a packed twin is a copy, a sheet a summary, and an HDF5 file a model.
    known = set(files)
    files = [x for x in files if not (_has_suffix(x, (".gz",)) and x.with_suffix("") in known)]
    files = [x for x in files if not _has_suffix(x, _SHEETS + _HDF5)] or files
    files = [x for x in files if not _has_suffix(x, _SHEETS)] or files
    files = files or [x for x in entries if x.is_dir() and npy_files(x)]
    if not files and npy_files(folder):
        return [folder], []
    partitions = [] if files else [x for x in entries if x.is_dir() and "=" in x.name]
    inner = [_files(partition) for partition in partitions]
    files += [x for tables, _ in inner for x in tables]
    files = files or [x for x in entries if _has_suffix(x, (".txt", ".txt.gz"))]
    used = {*files, *partitions}
    return files, [x for x in entries if x not in used] + [x for _, rest in inner for x in rest]


def _open(file: Path, config: DataConfig) -> list[Source]:
    if file.is_dir():
        task = config.columns.task or "task"
        return [open_minari(file, task) if is_minari(file) else open_npy_folder(file)]
    if not file.stat().st_size:
        raise UsageError(f"{file} is empty.")
    if _has_suffix(file, _SHEETS):
        return open_xlsx(file, config)
    if _has_suffix(file, (".npy",)):
        raise UsageError(f"{file} is a single array. Give the folder that holds it and the others.")
    for suffixes, opener in ((_PARQUET, open_parquet), (_HDF5, open_hdf5), ((".npz",), open_npz)):
        if _has_suffix(file, suffixes):
            return [opener(file)]
    return [open_csv(file, config)]


def _has_suffix(file: Path, suffixes: tuple[str, ...]) -> bool:
    return file.name.lower().endswith(suffixes)


def _stem(file: Path) -> str:
    if file.is_dir():
        return file.resolve().name if file.name in ("", "..") else file.name
    return Path(file.stem).stem if _has_suffix(file, (".gz",)) else file.stem


def _partition(folders: Path) -> dict[str, str]:
    """Hive's layout keeps a column in the names of folders, as in `unit=A/part-0.parquet`."""
    pairs = [map(urllib.parse.unquote, x.split("=", 1)) for x in folders.parts if "=" in x]
    return {key: "" if value == _NO_VALUE else value for key, value in pairs}


def _with_columns(source: Source, constants: dict[str, str]) -> Source:
    added = {k: x for k, x in constants.items() if k not in source.header}
    own, values = len(source.header), list(added.values())

    def blocks(positions: list[int]) -> Iterator[Block]:
        for lines, columns in source.blocks([at for at in positions if at < own]):
            first = pa.array(np.zeros(len(lines), np.int8))
            for at in (x for x in positions if x >= own):
                columns[at] = pa.DictionaryArray.from_arrays(first, [values[at - own]])
            yield lines, columns

    return dataclasses.replace(source, header=[*source.header, *added], blocks=blocks)
