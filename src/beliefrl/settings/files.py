"""Config files: TOML, in the encodings that editors save it in."""

import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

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
    except OSError as error:
        raise UsageError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if not content:
        return {}
    try:
        # Text pasted from a web page brings no-break spaces.
        text = str(decoded(content).unicode_markup).replace("\N{NO-BREAK SPACE}", " ")
        return tomllib.loads("\n".join(text.splitlines()))
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}. Write lines of `name = value` under headings such "
            "as `[run]`, with straight quotes around words and expressions."
        ) from None


def decoded(content: bytes) -> UnicodeDammit:
    """As a form of Unicode, or else as Western Windows programs save text."""
    # Latin-1 fits any bytes, so that no statistical guess is ever made.
    return UnicodeDammit(
        content, user_encodings=[json.detect_encoding(content), "cp1252", "latin1"]
    )
