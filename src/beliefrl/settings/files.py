"""Config files: TOML, in the encodings that editors save it in."""

import codecs
import json
import os
import tomllib
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from beliefrl.errors import UsageError
from beliefrl.settings.tree import dotted

_MOST_BYTES = 10**6


def gather_settings(config: Mapping[str, Any] | str | os.PathLike[str] | None) -> dict[str, Any]:
    """By dotted name, from a mapping or from a file."""
    if config is None or isinstance(config, Mapping):
        return dotted(config or {})
    return dotted(read_toml(Path(config)))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise UsageError(f"{path} is over 1 MB, so it is no config file. Check its name.")
        encoding = text_encoding(path)
    except OSError as error:
        raise UsageError(f"Cannot read the config file {path}: {error.strerror}.") from None
    try:
        # Text pasted from a web page brings no-break spaces.
        text = content.decode(encoding).replace("\N{NO-BREAK SPACE}", " ")
        return tomllib.loads("\n".join(text.splitlines()))
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}. Write lines of `name = value` under headings such "
            "as `[run]`, with straight quotes around words and expressions."
        ) from None


def text_encoding(path: Path) -> str:
    """A form of Unicode, or else the code page that Western Windows programs save in."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        try:
            deque(codecs.iterdecode(iter(lambda: file.read(1 << 20), b""), encoding), maxlen=0)
        except UnicodeDecodeError:
            return "cp1252"
    return encoding
