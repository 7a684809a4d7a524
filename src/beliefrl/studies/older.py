"""Going on with a study that began before some of today's defaults."""

from typing import Any, NamedTuple

from beliefrl.core.method import Configurable, Settings
from beliefrl.envs.spec import Spec
from beliefrl.methods.registry import EVERY_ENV, preset_settings, untuned_settings
from beliefrl.settings.tree import flatten

_FIRST_RELEASE = "0.1.0"
"""The preset that has a family's earlier default, where that has changed."""


class Begun(NamedTuple):
    preset: str
    settings: dict[str, Any]
    unstored: tuple[str, ...] = ()
    """Those of the settings that are not at their default, and yet no change to the study."""


def as_begun(
    method: Configurable, preset: str, env: str | None, spec: Spec, stored: Settings | None
) -> Begun:
    """What keeps a cell as it was. `stored` has its facts, which lack every later setting."""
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
    if stored.get("core.levels") and "core.competes" not in stored:
        return Begun(preset, settings | {"core.competes": False}, ("core.competes",))
    return Begun(preset, settings)
