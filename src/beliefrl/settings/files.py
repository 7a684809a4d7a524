"""Config files: TOML, in the encodings that editors save it in."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

from beliefrl.errors import UsageError
from beliefrl.settings.tree import dotted


def read_config(path: Path) -> dict[str, Any]:
    """The settings in a TOML file, by dotted name."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the config file {path}: {error.strerror}.") from None
    try:
        # Text pasted from a web page brings no-break spaces.
        text = _decode(content).replace("\N{NO-BREAK SPACE}", " ")
        return dotted(tomllib.loads("\n".join(text.splitlines())))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}. Write a line such as `learning_rate = 1e-3` "
            "under a heading such as `[ppo]`, with quotes around words."
        ) from None


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252")
