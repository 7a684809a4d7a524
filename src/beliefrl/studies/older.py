"""Going on with a study that began before some of today's defaults."""

from typing import Any, NamedTuple

from beliefrl.core.method import Configurable, Settings
from beliefrl.envs.spec import Spec
from beliefrl.methods.registry import EVERY_ENV, preset_settings, untuned_settings
from beliefrl.settings.tree import flatten

_FIRST_RELEASE = "0.1.0"
"""The preset that keeps a family's old defaults, where they have changed."""


class Begun(NamedTuple):
    preset: str
    settings: dict[str, Any]
    unstored: tuple[str, ...] = ()
    """Settings that keep the old behaviour, and so must not count as a change to the study."""


def as_begun(
    method: Configurable,
    preset: str,
    env: str | None,
    spec: Spec,
    stored: Settings | None,
    has_data: bool = False,
) -> Begun:
    """The preset and settings under which a stored cell goes on unchanged.

    `stored` has the cell's facts, which lack every setting that was added later.
    """
    if stored is None:
        return Begun(preset, {})
    defaults = flatten(method.defaults(spec))

    def later_in(preset: str) -> set[str]:
        return (preset_settings(method, preset, env).keys() & defaults.keys()) - stored.keys()

    if later_in("default") and env in method.presets.get(_FIRST_RELEASE, {}):
        names = preset.split("+")
        names = ["default"] * (EVERY_ENV in method.presets.get(names[0], {})) + names
        preset = "+".join(_FIRST_RELEASE if name == "default" else name for name in names)
    settings = {}
    if (untuned := untuned_settings(method, preset, env, spec).keys()) - stored.keys():
        settings = {name: defaults[name] for name in untuned} | preset_settings(method, preset, env)
    settings |= {name: defaults[name] for name in later_in(preset)}
    # These switches are on by default, and were added later.
    applies = {"core.competes": stored.get("core.levels"), "data.judge": has_data}
    off = tuple(name for name in applies if applies[name] and name not in stored)
    return Begun(preset, settings | dict.fromkeys(off, False), off)
