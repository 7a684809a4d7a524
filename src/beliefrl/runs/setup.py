"""From names and settings, or from a stored record, to the objects that train."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from beliefrl.data.acting import Collector
from beliefrl.data.compiled import CompiledCollector
from beliefrl.data.host import HostCollector, HostOptions
from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.host.family import Recipe
from beliefrl.envs.registry import Env, find_env
from beliefrl.envs.spec import Split
from beliefrl.errors import UsageError
from beliefrl.importing import absolute_reference
from beliefrl.methods.base import Learner, MethodConfig, RunConfig
from beliefrl.methods.registry import BUILT_IN, find_method, preset_config
from beliefrl.runs.record import Record
from beliefrl.settings.tree import flatten, override, section


class Setup(NamedTuple):
    record: Record
    config: MethodConfig
    learner: Learner
    collector: Collector
    env: Env


def plan(method: str, env: Any, preset: str, seed: int, settings: Mapping[str, Any]) -> Setup:
    """Check and resolve all that a new run was given. Writes nothing."""
    definition = find_method(method)
    name = absolute_reference(env) if isinstance(env, str) else None
    family = override(find_env(env), section(settings, "env."), "env.")
    collector = _collector(family, override(RunConfig(), section(settings, "run."), "run."))
    own = {key: value for key, value in settings.items() if not key.startswith("env.")}
    config = override(preset_config(definition, preset, name, collector.spec), own)
    learner = definition.build(config, collector.spec)
    try:
        references = collector.references()
    except BaseException:
        collector.close()
        raise
    record = Record(
        method=absolute_reference(method),
        env=name,
        env_label=env if name else getattr(env, "__name__", type(env).__name__),
        preset=preset,
        seed=seed,
        settings=flatten(config),
        env_settings=flatten(family, "env."),
        spec=collector.spec,
        references=references,
    )
    return Setup(record, config, learner, collector, family)


def default_sections(method: str, env: str, preset: str) -> dict[str, Any]:
    """The dataclasses whose fields are the settings of `method` on `env`."""
    definition, family = find_method(method), find_env(env)
    config = preset_config(definition, preset, env, _collector(family, RunConfig()).spec)
    return vars(config) | (
        {"env": family} if isinstance(family, CompiledEnv | Recipe) and flatten(family) else {}
    )


def rebuild_learner(record: Record, method: str | None) -> tuple[MethodConfig, Learner]:
    """Imports nothing that the record names: an outside method must be named again."""
    if method is None and record.method not in BUILT_IN:
        raise UsageError(
            f"This run was trained with the outside method {record.method}. Opening a run never "
            "executes code that it names, so name the method again with method= or --method."
        )
    definition = find_method(method or record.method)
    config = override(definition.defaults(record.spec), record.settings)
    return config, definition.build(config, record.spec)


def reopen(record: Record, env: Any, method: str | None) -> Setup:
    config, learner = rebuild_learner(record, method)
    if env is None and record.env is None:
        raise UsageError(
            f"This run's environment, {record.env_label}, was built in Python. "
            "Hand it over again with env= or --env."
        )
    family = find_env(record.env if env is None else env)
    if env is None or isinstance(env, str):
        family = override(family, record.env_settings, "env.")
    collector = _collector(family, config.run)
    now = json.loads(json.dumps(dataclasses.asdict(collector.spec)))
    for name, before in dataclasses.asdict(record.spec).items():
        if now[name] != before:
            raise UsageError(
                f"The environment is not the one that this run was trained on: its {name} was "
                f"{before} and is now {now[name]}."
            )
    return Setup(record, config, learner, collector, family)


def _collector(env: Env, run: RunConfig) -> Collector:
    counts: dict[Split, int | None] = {"train": run.train_tasks, "test": run.test_tasks}
    if isinstance(env, CompiledEnv):
        return CompiledCollector(env, counts)
    options = HostOptions(
        task_counts=counts, workers=run.workers, timeout=run.env_timeout, image_size=run.image_size
    )
    return HostCollector(env.family() if isinstance(env, Recipe) else env, options)
