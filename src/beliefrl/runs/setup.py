"""From names and settings, or from a stored record, to the objects that train."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from beliefrl.data.acting import Collector, Stream, generator
from beliefrl.data.compiled import CompiledCollector
from beliefrl.data.guided import Teaching
from beliefrl.data.host import HostCollector, HostOptions
from beliefrl.data.logs.config import DataConfig
from beliefrl.envs.classes import name_classes
from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.host.checks import ONE_TASK, TASK_SHOWS
from beliefrl.envs.host.family import Recipe, as_task_family
from beliefrl.envs.registry import Env, find_env
from beliefrl.envs.spec import Spec, Split
from beliefrl.errors import UsageError
from beliefrl.importing import absolute_reference, import_extra, import_object
from beliefrl.methods.base import Configurable, Learner, Method, MethodConfig, RunConfig
from beliefrl.methods.context import ContextPolicy
from beliefrl.methods.distillation.controller import Blueprint
from beliefrl.methods.distillation.learner import Distiller
from beliefrl.methods.distillation.objectives import OBJECTIVES
from beliefrl.methods.registry import BUILT_IN, find_method, preset_config, preset_settings
from beliefrl.runs.offline import Offline, Reward, open_logs, prepare, prepare_again
from beliefrl.runs.record import Record
from beliefrl.runs.storage import DamagedFile
from beliefrl.settings.tree import flatten, override, section
from beliefrl.verify.labels import Labels

_LEAST_ITERATIONS = 16


@dataclass(frozen=True)
class Setup:
    """Only a run that learns from logs has `offline`, and only such a run may lack the rest."""

    record: Record
    config: Any
    learner: Learner
    collector: Collector | None
    env: Env | None
    offline: Offline | None = None
    teaching: Teaching | None = None
    """Of a distillation that is about to train."""

    @property
    def warnings(self) -> list[str]:
        of_family = self.collector.warnings if self.collector else []
        settings = self.record.settings
        if not any(x.startswith("encoder.") for x in settings) and not settings.get(
            "context.steps"
        ):
            of_family = [message for message in of_family if message not in (ONE_TASK, TASK_SHOWS)]
        return of_family + (self.offline.facts if self.offline else self.record.distillation).get(
            "warnings", []
        )

    def close(self) -> None:
        if self.collector is not None:
            self.collector.close()
        if self.teaching is not None:
            self.teaching.collector.close()


def plan(
    method: str,
    env: Any,
    preset: str,
    seed: int,
    settings: Mapping[str, Any],
    data: Any = None,
    reward: Reward = None,
    *,
    collectors: Callable[[Env, RunConfig], Collector] | None = None,
    logs_to_come: bool = False,
) -> Setup:
    """Check and resolve all that a new run was given. Writes nothing.

    A study, which only checks, brings its own `collectors` and may not have the logs yet.
    """
    definition = find_method(method)
    of_env, of_data = section(settings, "env."), section(settings, "data.")
    has_logs = data is not None or logs_to_come
    _check_sources(method, definition, env, has_logs, bool(reward or of_data), of_env)
    override(DataConfig(), of_data, "data.")
    if logs_to_come and isinstance(reward, str):
        import_object(reward)
    name = absolute_reference(env) if isinstance(env, str) else None
    family = collector = opened = offline = None
    if env is not None:
        family, of_preset = find_env(env), preset_settings(definition, preset, name)
        family = override(family, section(of_preset, "env.") | of_env, "env.")
        if definition.check_early is not None:
            definition.check_early(of_preset | dict(settings), _class_count(family))
        run: Any = {"run.image_size": of_preset.get("run.image_size", definition.image_size)}
        run = override(RunConfig(), run | section(settings, "run."), "run.")
        collector = (collectors or make_collector)(family, run)
    spec: Any = collector and collector.spec
    if data is not None:
        opened = open_logs(data, of_data, family, spec)
        spec = opened.spec
    own = {key: value for key, value in settings.items() if key not in of_env | of_data}
    config: Any = with_settings(preset_config(definition, preset, name, spec), own)
    if definition.from_logs and "run.trials_per_iteration" not in own:
        # So that even a short run gives each phase its iterations.
        most = max(1, config.run.frames // (_LEAST_ITERATIONS * spec.trial_steps))
        trials = min(most, config.run.trials_per_iteration)
        config = override(config, {"run.trials_per_iteration": trials})
    learner = definition.build(config, spec)
    if opened is not None:
        offline = prepare(opened, config.mixing, reward)
    try:
        references = collector.references() if collector else {}
    except BaseException:
        if collector:
            collector.close()
        raise
    label = env if name else getattr(env, "__name__", type(env).__name__)
    record = Record(
        method=absolute_reference(method),
        env=name,
        env_label=str(data) if env is None else label,
        preset=preset,
        seed=seed,
        settings=flatten(config),
        env_settings=flatten(family, "env."),
        spec=spec,
        references=references,
        logs=offline.facts if offline else {},
    )
    return Setup(record, config, learner, collector, family, offline)


def default_sections(method: Configurable, env: str, preset: str, run: RunConfig) -> dict[str, Any]:
    """The dataclasses whose fields are the settings of `method` on `env`."""
    family = override(find_env(env), section(preset_settings(method, preset, env), "env."), "env.")
    sections = dict(vars(preset_config(method, preset, env, make_collector(family, run).spec)))
    if isinstance(family, CompiledEnv | Recipe) and flatten(family):
        sections["env"] = family
    return sections | ({"data": DataConfig()} if getattr(method, "from_logs", False) else {})


def rebuild_learner(record: Record, method: str | None) -> tuple[MethodConfig, Learner]:
    """Imports nothing that the record names: an outside method must be named again."""
    if record.distillation:
        return _rebuild_distiller(record)
    if method is None and record.method not in BUILT_IN:
        raise UsageError(
            f"This run was trained with the outside method {record.method}. Opening a run never "
            "executes code that it names, so name the method again with method= or --method."
        )
    definition = find_method(method or record.method)
    config = override(definition.defaults(record.spec), record.settings)
    return config, definition.build(config, record.spec)


def reopen(record: Record, env: Any, method: str | None, episodes: int | None = None) -> Setup:
    """Without its logs. An environment for a run that never had one is taken unchecked.

    `episodes` changes the length of the environment's trials, but not the agent.
    """
    config, learner = rebuild_learner(record, method)
    if env is None and not record.has_simulator:
        return Setup(record, config, learner, None, None)
    if env is None and record.env is None:
        raise UsageError(
            f"This run's environment, {record.env_label}, was built in Python. "
            "Hand it over again with env= or --env."
        )
    family = find_env(record.env if env is None else env)
    if env is None or isinstance(env, str):
        family = override(family, record.env_settings, "env.")
    elif record.distillation and "episodes_per_trial" in flatten(family):
        # A teacher without memory had cut the family's trials down to one episode.
        family = override(family, {"episodes_per_trial": record.spec.episodes_per_trial})
    expected = record.spec
    if episodes is not None:
        if "episodes_per_trial" not in flatten(family):
            raise UsageError("A protocol needs a family with an env.episodes_per_trial setting.")
        family = override(family, {"episodes_per_trial": episodes})
        expected = dataclasses.replace(expected, episodes_per_trial=episodes)
    collector = make_collector(family, config.run)
    if record.has_simulator:
        _require_same(expected, collector.spec)
    return Setup(record, config, learner, collector, family)


def with_logs(setup: Setup, data: Any, reward: Reward) -> Setup:
    """A reopened run that can go on training."""
    record = setup.record
    if not record.logs:
        if data is not None or reward is not None:
            raise UsageError("This run learns online. Leave out --data and --reward.")
        return setup
    if setup.env is not None and not record.has_simulator:
        raise UsageError("This run was started with no environment. Leave out --env.")
    offline = prepare_again(record.logs, setup.env, record.spec, setup.config.mixing, data, reward)
    record = dataclasses.replace(record, logs=offline.facts)
    return dataclasses.replace(setup, record=record, offline=offline)


def _rebuild_distiller(record: Record) -> tuple[MethodConfig, Learner]:
    facts, tracker = record.distillation, None
    try:
        definition, labels = OBJECTIVES[facts["objective"]], Labels(**facts["labels"])
        labels.check(record.spec.observation_space)
        teacher = facts["tracker"] and Record.of(facts["tracker"])
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedFile(f"This run's run.json is damaged ({error}). Restore it.") from error
    if teacher:
        learner = rebuild_learner(teacher, None)[1]
        tracker = cast(ContextPolicy, learner.policy(learner.init(generator(0, Stream.INIT))))
    config = override(definition.defaults(record.spec), record.settings)
    return config, Distiller(definition.objective(Blueprint(config, record.spec, labels)), tracker)


def _class_count(env: Env) -> int:
    """Of the training tasks, found without a simulator."""
    family = env if isinstance(env, CompiledEnv) else as_task_family(env)
    tasks = family.tasks("train") if isinstance(family, CompiledEnv) else family.train_tasks
    names = name_classes(family.task_class, {"train": tasks})
    return len(set(names["train"])) if names else 0


def _check_sources(
    name: str, method: Method, env: Any, has_logs: bool, about_logs: bool, of_env: Mapping[str, Any]
) -> None:
    if method.from_logs and not has_logs:
        raise UsageError(
            f"{name} learns from logs. Give them with --data, or make some with `beliefrl collect`."
        )
    if not method.from_logs and (has_logs or about_logs):
        raise UsageError(f"{name} learns online and reads no logs. To learn from logs, use borel.")
    if env is None and not method.from_logs:
        raise UsageError(f"{name} needs an environment. `beliefrl list` shows the built-in ones.")
    if env is None and of_env:
        setting = min(of_env)
        other = " Use data.episodes_per_trial." * (setting == "env.episodes_per_trial")
        raise UsageError(f"There is no environment for {setting} to change.{other}")


def with_settings(config: MethodConfig, settings: Mapping[str, Any]) -> MethodConfig:
    """A new `run.frames` stretches every other count of frames that is not given too."""
    changed = override(config, settings)
    for extra in ("ray", "wandb"):
        if getattr(changed.run, extra):
            import_extra(extra, extra)
    ratio = changed.run.frames / config.run.frames
    stretched = {
        name: max(1, round(frames * ratio))
        for name, frames in flatten(config).items()
        if name.endswith("frames") and frames and name not in ("run.frames", *settings)
    }
    return override(changed, stretched)


def _require_same(before: Spec, now: Spec) -> None:
    now = dataclasses.replace(now, logged_tasks=before.logged_tasks)
    found = json.loads(json.dumps(dataclasses.asdict(now)))
    for name, value in dataclasses.asdict(before).items():
        if found[name] != value:
            if name == "task_classes":
                raise UsageError("The environment's classes are not those that this run had.")
            raise UsageError(
                f"The environment is not the one that this run was trained on: its {name} was "
                f"{value} and is now {found[name]}."
            )


def make_collector(env: Env, run: RunConfig) -> Collector:
    counts: dict[Split, int | None] = {"train": run.train_tasks, "test": run.test_tasks}
    if isinstance(env, CompiledEnv):
        if run.ray:
            raise UsageError("A compiled environment has no workers. Leave out run.ray.")
        return CompiledCollector(env, counts)
    options = HostOptions(
        task_counts=counts,
        workers=run.workers,
        timeout=run.env_timeout,
        image_size=run.image_size,
        ray=run.ray,
    )
    return HostCollector(as_task_family(env), options)
