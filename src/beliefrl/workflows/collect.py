"""Making logs: a learner for each task, and all that it did while it learned."""

import shutil
import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.host.family import as_task_family
from beliefrl.envs.registry import find_env
from beliefrl.errors import UsageError
from beliefrl.jax_options import with_our_options
from beliefrl.logs.config import DataConfig
from beliefrl.logs.writing import Destination, Format, write_logs
from beliefrl.machine import total_memory
from beliefrl.methods.controllers import CONTROLLERS
from beliefrl.methods.registry import CONTROLLERS_NAME
from beliefrl.settings.files import gather_settings
from beliefrl.settings.tree import flatten, override, section
from beliefrl.settings.values import Count, Natural, read_value
from beliefrl.store.folder import Folder, PathLike
from beliefrl.store.step_log import read_step_log
from beliefrl.training.setup import Setup, plan
from beliefrl.training.starting import start_or_continue
from beliefrl.training.stopping import Stopper

METHOD = CONTROLLERS_NAME
_COMPILED_TASKS, _HOST_TASKS = 80, 20


@with_our_options
def collect(
    env: Any,
    *,
    out: PathLike,
    seed: int = 0,
    tasks: int | None = None,
    frames: int | None = None,
    fixed_starts: bool = False,
    replaying: float | None = None,
    format: Format | None = None,
    preset: str = "default",
    config: Mapping[str, Any] | PathLike | None = None,
    progress: bool = True,
) -> Path:
    """Train one DQN or SAC controller on each training task, and write every step of that.

    If it is stopped, the same call goes on from its last checkpoint.

    Args:
        env: Anything that `train` takes as its environment.
        out: A new `.parquet`, `.npz` or `.csv` file, a new folder, or `minari:name-v0`.
        seed: The same seed gives the same logs.
        tasks: How many to draw, where the family does not list them. By default 80 for a
            compiled family and 20 for a Python one, unless the preset has its own number.
        frames: Environment steps over all tasks.
        fixed_starts: Start episodes as evaluation does, even if the family can vary its starts.
        replaying: The chance that another task's controller plays an episode.
        format: Of a folder: `parquet` (the default), `npz`, `csv` or `minari`.
        preset: `default`, or `paper` for the published settings.
        config: Changes to the preset, as for `train`.
        progress: Show progress on standard error.
    """
    to = Destination.choose(out, read_value("format", format, Format | None))
    given = {
        "run.frames": read_value("frames", frames, Count | None),
        "run.train_tasks": read_value("tasks", tasks, Count | None),
        "replaying.share": replaying,
    }
    settings = gather_settings(config) | {name: x for name, x in given.items() if x is not None}
    settings = settings_for(env, preset, settings, fixed_starts) | {"run.keep_log": True}
    setup = plan(METHOD, env, preset, read_value("seed", seed, Natural), settings)
    folder, stopper = Folder(to.beside("{}.collecting")), Stopper(None, None)
    with stopper, closing(setup):
        _require_memory(setup)
        if progress and not fixed_starts and "env.varied_starts" not in settings:
            print("This family has no varied_starts, so it starts as usual.", file=sys.stderr)
        start_or_continue(folder, setup, stopper, progress, f"collect on {setup.record.env_label}")
    if stopper.reason():
        raise KeyboardInterrupt
    with folder.locked():
        write_logs(
            read_step_log([*folder.step_logs().values()], setup.record.spec), to, DataConfig()
        )
    shutil.rmtree(folder.path)
    return to.path


def settings_for(
    env: Any, preset: str, settings: dict[str, Any], fixed_starts: bool
) -> dict[str, Any]:
    """With a fixed set of tasks, and varied starts where the family has them."""
    family = override(find_env(env), section(settings, "env."), "env.")
    if "varied_starts" in flatten(family):
        settings = {"env.varied_starts": not fixed_starts} | settings
    if isinstance(family, CompiledEnv):
        listed, count = family.tasks("train"), _COMPILED_TASKS
    else:
        listed, count = as_task_family(family).train_tasks, _HOST_TASKS
    if listed is not None:
        return settings
    tuned = CONTROLLERS.presets.get(preset, {}).get(env, {}) if isinstance(env, str) else {}
    usual = tuned.get("run.train_tasks", count)
    count = read_value("run.train_tasks", settings.get("run.train_tasks", usual), Count)
    totals = tuned.keys() & {"run.frames", "run.trials_per_iteration"}
    return (
        {name: tuned[name] * count // usual for name in sorted(totals)}
        | settings
        | {"run.train_tasks": count}
    )


def _require_memory(setup: Setup) -> None:
    spec, frames = setup.record.spec, setup.config.run.frames
    needed = (
        2 * frames * (4 * (2 * len(spec.observation_categories) + len(spec.action_categories)) + 24)
    )
    if needed > (total := total_memory()):
        raise UsageError(
            f"Logs of {frames:,} frames need {needed / 1e9:,.1f} GB of memory, and this machine "
            f"has {total / 1e9:.1f} GB. Lower --frames."
        )
