"""What identifies a controller other than a run: its hash, and for C its compiler."""

import hashlib
import os
from pathlib import Path
from typing import Any

import cloudpickle

from beliefrl.deploy.c.running import SOURCES, describe_compiler
from beliefrl.errors import UsageError
from beliefrl.importing import describe_failure, import_object
from beliefrl.store.sources import files_behind

_OF_AN_EXPORT = ("act.onnx", "observe.onnx", *SOURCES, "agent.json")


def built_with(given: Any) -> dict[str, str]:
    """For a C export, how it is compiled."""
    is_c = isinstance(given, str | os.PathLike) and Path(given, SOURCES[0]).expanduser().is_file()
    return {"compiler": describe_compiler()} if is_c else {}


def fingerprint(given: Any) -> str:
    """The SHA-256 of its files, one after another; for code, followed by its pickle."""
    if isinstance(given, str | os.PathLike) and (path := Path(given).expanduser()).exists():
        files, state = [path / name for name in _OF_AN_EXPORT] if path.is_dir() else [path], b""
    else:
        files = [Path(x.path) for x in files_behind("controller", given) if x.path]
        try:
            state = cloudpickle.dumps(import_object(given) if isinstance(given, str) else given)
        except Exception as error:
            raise UsageError(
                "A certificate names its controller by a hash, and this one cannot be pickled: "
                f"{describe_failure(error)}. Give its class, or its file."
            ) from error
    contents = b"".join(file.read_bytes() for file in files if file.is_file())
    return hashlib.sha256(contents + state).hexdigest()
