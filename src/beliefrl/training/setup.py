"""From names and settings to the objects that train."""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from beliefrl.collection.compiled import CompiledCollector
from beliefrl.collection.fleet import Fleet
from beliefrl.collection.host import HostCollector, HostOptions
from beliefrl.controllers.baselines import Player
from beliefrl.core.collector import Collector
from beliefrl.core.method import (
    Anneals,
    Branches,
    Configurable,
    GivenMethod,
    Imagines,
    Learner,
    Method,
    MethodConfig,
    RunConfig,
    frame_counts,
    traits_of,
)
from beliefrl.envs.classes import name_classes
from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.fmu.plant import FmuPlant
from beliefrl.envs.host.family import as_task_family
from beliefrl.envs.host.findings import ONE_TASK, TASK_SHOWS
from beliefrl.envs.names import own_names
from beliefrl.envs.registry import Env, find_env
from beliefrl.envs.spec import References, Split
from beliefrl.errors import UsageError
from beliefrl.importing import absolute_reference, import_extra, import_object
from beliefrl.jax_options import with_our_options
from beliefrl.logs.config import DataConfig
from beliefrl.logs.formulas import is_formula
from beliefrl.logs.offline import Offline, prepare
from beliefrl.logs.opening import Reward, column_names, open_logs
from beliefrl.methods.registry import find_method, preset_config, preset_settings
from beliefrl.settings.tree import Setting, described, flatten, override, section
from beliefrl.store.record import Record, part_names
from beliefrl.store.sources import ENVIRONMENT, METHOD, REWARD, Sources, files_behind
from beliefrl.training.choosing import Choice, choose, gentler
from beliefrl.training.penalties import Limits
from beliefrl.training.trial_sources import EnvironmentSource, LogSource, TrialSource

_LEAST_ITERATIONS = 16
_IMPLIED: dict[str, dict[str, Any]] = {
    "run.frames": {"run.stop": "frames"},
    "run.trials_per_iteration": {"run.batch_steps": None},
    "ppo.gae_lambda": {"ppo.final_lambda": None},
    "steps.policy_only_frames": {"vae.settling": 0},
}
"""Giving one of these turns off the schedule that would otherwise change its value."""
_NEEDED: dict[str, dict[str, Any]] = {
    "decoder.peaks": {"decoder.dropout": 0},
    "virtual.start_ratio": {"virtual.ramp": True},
    **{f"decoder.{x}": {"decoder.peaks": 0} for x in ("dropout", "reward_heads", "embedding_size")},
}
"""Changing one of these also changes the defaults that would leave it without effect."""
_AFRESH = (
    "This method starts the plant afresh for each window, so it never sees a long run. For a "
    "continuing job, varibad and rl2 are the ones to use."
)


@dataclass(frozen=True)
class Setup:
    """A run's live objects. One that learns from logs has `offline`, and may have no `env`."""

    record: Record
    config: Any
    learner: Learner
    collector: Collector | None
    env: Env | None
    offline: Offline | None = None
    source: TrialSource | None = None
    """Where training's trials come from, if not from `offline` or `collector`."""
    sources: Sources = field(default_factory=Sources)
    """The user's code as it is now."""
    trained_with: Sources | None = None
    """The user's code as a reopened run had it, without the environment's if that is another."""
    env_changes: tuple[str, ...] = ()
    """How the environment differs from that of training, other than in its files."""
    is_other_env: bool = False
    """Whether another family was asked for, so that nothing measured in training holds."""
    measured: References | None = None
    """The references on the test tasks, if they were measured again."""
    baselines: tuple[Player, ...] = ()
    limits: Limits | None = None
    unaltered_env: Env | None = None
    """A reopened run's `env` before `--vary` and `--steps` were applied."""

    @property
    def changes(self) -> list[str]:
        """All that is no longer as it was in training."""
        edits = self.sources.edits_since(self.trained_with) if self.trained_with else []
        return [*edits, *self.env_changes]

    def references(self, split: Split) -> References:
        """Reference returns. The stored ones are of the test tasks, so others are measured."""
        assert self.collector is not None
        if split == "train" and self.collector.spec.holds_out_tasks:
            return self.collector.references(split)
        return self.record.references if self.measured is None else self.measured

    @property
    def warnings(self) -> list[str]:
        of_family = self.collector.warnings if self.collector else []
        if not traits_of(self.learner).remembers:
            of_family = [x for x in of_family if not x.startswith((ONE_TASK, TASK_SHOWS))]
        facts = self.offline.facts if self.offline else self.record.distillation
        afresh = self.record.spec.continuing and not facts and self.new_fleet() is None
        return [*self.changes, *of_family, *facts.get("warnings", []), *[_AFRESH] * afresh]

    def new_fleet(self) -> Fleet | None:
        """None unless the job is continuing and the method can learn from its later windows."""
        learner, spec = self.learner, self.record.spec
        plays_alone = not (self.offline or self.source or isinstance(learner, Branches | Imagines))
        if not (spec.continuing and traits_of(learner).carries and plays_alone):
            return None
        rows, actions = self.config.run.trials_per_iteration, len(spec.action_categories)
        return Fleet.empty(rows, actions, sum(self.record.references.get("random", [-math.inf])))

    def close(self) -> None:
        for each in (self.collector, self.source):
            if each is not None:
                each.close()

    def trial_source(self) -> TrialSource:
        if self.offline is not None:
            return LogSource(self.offline)
        assert self.collector is not None
        return self.source or EnvironmentSource(self.collector)


def plan(
    given: GivenMethod,
    env: Any,
    preset: str,
    seed: int,
    settings: Mapping[str, Any],
    data: Any = None,
    reward: Reward = None,
    *,
    collectors: Callable[[Env, RunConfig, bool], Collector] | None = None,
    logs_to_come: bool = False,
    from_run: bool = False,
) -> Setup:
    """Check and resolve all that a new run was given. Writes nothing.

    A study, which only checks, brings its own `collectors` and may not have the logs yet.
    `from_run` says that it will start from another run's agent.
    """
    definition, method = find_method(given), given if isinstance(given, str) else "python:method"
    of_env, of_data = section(settings, "env."), section(settings, "data.")
    has_logs = data is not None or logs_to_come
    _check_sources(method, definition, env, has_logs, bool(reward or of_data), of_env)
    override(DataConfig(), of_data, "data.")
    if logs_to_come and isinstance(reward, str) and not is_formula(reward):
        import_object(reward)
    name = absolute_reference(env) if isinstance(env, str) else None
    found = family = collector = opened = offline = None
    if env is not None:
        found, of_preset = find_env(env), preset_settings(definition, preset, name)
        family = override(found, section(of_preset, "env.") | of_env, "env.")
        if definition.check_early is not None:
            definition.check_early(of_preset | dict(settings), _class_count(family))
        run: Any = {"run.image_size": of_preset.get("run.image_size", definition.image_size)}
        run = override(RunConfig(), run | section(settings, "run."), "run.")
        collector = (collectors or make_collector)(family, run, definition.reads_masks)
    spec: Any = collector and collector.spec
    own = {key: value for key, value in settings.items() if key not in of_env | of_data}
    choice = Choice(method, {}, [], [])
    if data is not None:
        opened = open_logs(data, of_data, family, spec, reward)
        spec, choice = opened.spec, choose(method, preset, name, own, opened, reward)
        if choice.method != method:
            definition, method = find_method(choice.method), choice.method
    config: Any = override(preset_config(definition, preset, name, spec), choice.settings)
    config = with_settings(
        override(config, gentler(flatten(config), spec) if from_run else {}), own
    )
    if definition.from_logs and "run.trials_per_iteration" not in own:
        # So that even a short run gives each phase its iterations.
        most = max(1, config.run.frames // (_LEAST_ITERATIONS * spec.trial_steps))
        trials = min(most, config.run.trials_per_iteration)
        config = override(config, {"run.trials_per_iteration": trials})
    learner = definition.build(config, spec)
    if config.run.stop == "plateau" and not isinstance(learner, Anneals):
        raise UsageError(f"{method} cannot stop on a plateau. Leave out run.stop.")
    if isinstance(collector, HostCollector):
        collector.options = replace(collector.options, overlap=config.run.overlap)
    if opened is not None:
        offline = prepare(opened, config, learner, reward)
        offline.facts["choices"][:0] = choice.reasons
        offline.facts["warnings"] += choice.warnings
    try:
        references = collector.references() if collector else {}
    except BaseException:
        if collector:
            collector.close()
        raise
    record = Record(
        method=absolute_reference(method),
        env=name,
        env_label=str(data) if env is None else env_label(env),
        preset=preset,
        seed=seed,
        settings=flatten(config),
        env_settings=flatten(family, "env."),
        spec=spec,
        references=references,
        logs=offline.facts if offline else {},
        names=own_names(collector.names, spec) if collector else column_names(opened),
        parts=part_names(config),
    )
    sources = env_sources(env, found, family, collector) if collector else Sources()
    sources = sources.with_code(REWARD, None if is_formula(reward) else reward)
    sources = sources if record.built_in_method else sources.with_code(METHOD, given)
    return Setup(record, config, learner, collector, family, offline, sources=sources)


def env_label(env: Any) -> str:
    return env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)


def env_sources(env: Any, found: Env | None, family: Env | None, collector: Collector) -> Sources:
    """`env` is what the user gave, `found` what that named, and `family` that with its settings."""
    # Such as a tour's scene, or its scorer.
    paths = [x for x in flatten(family).values() if isinstance(x, str) and x[:1] == os.sep]
    paths += found.files if isinstance(found, FmuPlant) else ()
    return Sources(
        files=list(files_behind(ENVIRONMENT, env if isinstance(env, str) else found, *paths)),
        env_defaults=json.loads(json.dumps(flatten(found, "env."))),
        signature=collector.signature,
        caveats=collector.caveats,
    )


@with_our_options
def default_settings_on(
    method: Configurable, env: str, preset: str, run: RunConfig
) -> list[Setting]:
    family = override(find_env(env), section(preset_settings(method, preset, env), "env."), "env.")
    found = [*described(preset_config(method, preset, env, make_collector(family, run).spec))]
    found += described(family, "env.")
    from_logs = isinstance(method, Method) and method.from_logs
    return [*found, *(described(DataConfig(), "data.") if from_logs else [])]


def _class_count(env: Env) -> int:
    """The number of classes among the training tasks, found without a simulator."""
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
    known = flatten(config)
    asked = flatten(override(config, settings))
    moved = [name for name in settings if asked[name] != known[name]]
    rules = [_NEEDED.get(name, {}) for name in moved] + [_IMPLIED.get(x, {}) for x in settings]
    implied = {name: x for rule in rules for name, x in rule.items() if name in known}
    changed = override(config, implied | dict(settings))
    for extra in ("ray", "wandb"):
        if getattr(changed.run, extra):
            import_extra(extra, extra)
    ratio = changed.run.frames / config.run.frames
    stretched = {
        name: max(1, round(frames * ratio))
        for name, frames in frame_counts(config).items()
        if frames and name not in settings
    }
    return override(changed, stretched)


def make_collector(env: Env, run: RunConfig, masks: bool = True) -> Collector:
    options = replace(host_options(run), masks=masks)
    if isinstance(env, CompiledEnv):
        if run.ray:
            raise UsageError("A compiled environment has no workers. Leave out run.ray.")
        return CompiledCollector(env, options.task_counts, masks)
    return HostCollector(as_task_family(env), options)


def host_options(run: RunConfig) -> HostOptions:
    return HostOptions(
        task_counts={"train": run.train_tasks, "test": run.test_tasks},
        workers=run.workers,
        timeout=run.env_timeout,
        image_size=run.image_size,
        ray=run.ray,
        overlap=run.overlap,
    )
