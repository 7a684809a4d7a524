"""Files that are either whole or absent, and arrays that are checked when read."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from jaxtyping import PyTree

from beliefrl.errors import TrainingError, UsageError

FORMAT_VERSION = 1
PARTIAL = ".partial"


class DamagedFile(UsageError):
    """A stored file is truncated or corrupt."""


class MissingFile(UsageError):
    """A file of arrays is not there, or no longer."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a message."""
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Cannot write {path}: {error.strerror or error}. Files saved before are intact; "
            "fix the cause, then try again or resume."
        ) from error


def require_empty(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} already exists. Choose a new or empty folder.")


def write_atomically(path: Path, *pieces: bytes | memoryview) -> None:
    partial = path.with_name(path.name + PARTIAL)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
            _sync_folder(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


def check_version(path: Path, version: Any, newest: int = FORMAT_VERSION) -> None:
    if type(version) is not int or version < 1:
        raise DamagedFile(f"{path} is damaged: it has no format version.")
    if version > newest:
        raise UsageError(
            f"{path} has format version {version}, but this beliefrl reads only up to "
            f"{newest}. Upgrade beliefrl."
        )


def read_versioned(path: Path, newest: int = FORMAT_VERSION) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("format_version", None)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedFile(f"{path} is damaged ({error}). Restore it from a copy.") from error
    check_version(path, version, newest)
    return content


def write_versioned(path: Path, content: dict[str, Any], version: int = FORMAT_VERSION) -> None:
    text = json.dumps({"format_version": version} | content, indent=1)
    write_atomically(path, f"{text}\n".encode())


def save_tree(path: Path, tree: PyTree, facts: dict[str, Any]) -> None:
    """One safetensors file, with `facts` as JSON in its header."""
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in named(tree).items()}
    text = json.dumps(facts)
    header = {
        "format_version": str(FORMAT_VERSION),
        "facts": text,
        "crc32": checksum(arrays, text),
    }
    write_atomically(path, *_safetensors_pieces(arrays, header))


def _safetensors_pieces(
    arrays: dict[str, np.ndarray], metadata: dict[str, str]
) -> list[bytes | memoryview]:
    """The library's `save` copies the state twice, and its `save_file` hides the disk's errors."""
    index: dict[str, Any] = {"__metadata__": metadata}
    # Widest first, so that every array is aligned.
    ordered, start = sorted(arrays.items(), key=lambda item: (-item[1].itemsize, item[0])), 0
    for name, array in ordered:
        kind, end = array.dtype.kind, start + array.nbytes
        dtype = "BOOL" if kind == "b" else f"{kind.upper()}{8 * array.itemsize}"
        index[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (start, end)}
        start = end
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    return [len(header).to_bytes(8, "little"), header, *(_bytes(array) for _, array in ordered)]


def _bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def load_facts(path: Path) -> dict[str, Any]:
    """The header alone, without the check that `load_tree` makes."""
    with _opened(path) as (_, header):
        return json.loads(header["facts"])


def stored_shapes(path: Path) -> dict[str, list[int]]:
    with _opened(path) as (file, _):
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def load_arrays(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """All stored arrays by name, and the stored facts."""
    with _opened(path) as (file, header):
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if checksum(arrays, header["facts"]) != header["crc32"]:
            raise DamagedFile(f"{path} is damaged: its checksum does not match.")
        return arrays, json.loads(header["facts"])


def load_tree(path: Path, like: PyTree) -> tuple[PyTree, dict[str, Any]]:
    """The stored arrays that `like` has places for, and the stored facts."""
    arrays, facts = load_arrays(path)
    return tree_of(arrays, like, path), facts


def tree_of(arrays: dict[str, Any], like: PyTree, path: Path) -> PyTree:
    wanted = named(like)
    for name, leaf in wanted.items():
        pair = arrays.get(name), leaf
        stored, needed = ("nothing" if x is None else f"{x.dtype}{list(x.shape)}" for x in pair)
        if stored != needed:
            raise UsageError(
                f"{path} does not fit its run: at {name} it has {stored}, not {needed}. Restore "
                "the run.json that it was written with, and the code of any method of your own."
            )
    tree = jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])
    return jax.device_put(tree)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            version = header.get("format_version", "")
            check_version(path, int(version) if version.isdecimal() else None)
            yield file, header
    except (safetensors.SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise DamagedFile(f"{path} is truncated or damaged ({error}).") from error
    except OSError as error:
        kind = UsageError if path.exists() else MissingFile
        raise kind(f"Cannot read {path}: {error.strerror or error}.") from error


def named(tree: PyTree, prefix: str = "") -> dict[str, Any]:
    """Each array by its path, in which a module's fields have the names of its `stored_as`."""
    if jax.tree_util.all_leaves([tree]):
        return {prefix: tree}
    arrays: dict[str, Any] = {}
    stored_as = getattr(tree, "stored_as", {})
    for path, child in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        name = jax.tree_util.keystr(path, simple=True)
        arrays |= named(child, ".".join(filter(None, (prefix, stored_as.get(name, name)))))
    return arrays


def checksum(arrays: dict[str, np.ndarray], text: str) -> str:
    value = zlib.crc32(text.encode())
    for name in sorted(arrays):
        value = zlib.crc32(_bytes(arrays[name]), value)
    return f"{value:08x}"


def _sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut, where the system allows that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
