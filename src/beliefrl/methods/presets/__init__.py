"""The built-in methods' presets, one TOML file each.

A table `[preset.environment]` changes the method's defaults. With `extends = "name"` it starts
from another table of the same preset. A table whose name begins with `_` is only a base, and
one named `*` holds for every environment.
"""

import tomllib
from importlib import resources
from typing import Any

from beliefrl.core.method import Settings
from beliefrl.settings.tree import dotted


def read_presets(method: str) -> dict[str, dict[str, Settings]]:
    text = resources.files(__name__).joinpath(f"{method}.toml").read_text(encoding="utf-8")
    return {
        preset: {env: _resolved(tables, env) for env in tables if not env.startswith("_")}
        for preset, tables in tomllib.loads(text).items()
    }


def _resolved(tables: dict[str, Any], name: str) -> dict[str, Any]:
    settings = dotted(tables[name])
    base = settings.pop("extends", None)
    return (_resolved(tables, base) if base else {}) | settings
