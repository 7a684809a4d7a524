"""Setting up a distillation: its environment, its labels and its teacher."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from beliefrl.collection.states import as_vectors, some_states
from beliefrl.core.collector import Collector
from beliefrl.core.method import RunConfig
from beliefrl.distillation.config import LatentConfig
from beliefrl.distillation.dagger import Teaching
from beliefrl.distillation.learner import Distiller
from beliefrl.distillation.teachers import NO_MEMORY, Teacher, find_teacher
from beliefrl.envs.host.findings import IGNORES_MASK
from beliefrl.envs.labelling import Labeller
from beliefrl.envs.names import own_names
from beliefrl.envs.registry import Env, find_env
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.importing import absolute_reference
from beliefrl.methods.registry import find_built_in, preset_config
from beliefrl.settings.tree import flatten, override, section
from beliefrl.settings.values import read_value
from beliefrl.store.record import Record
from beliefrl.store.sources import LABEL_FILE, LABELS, TEACHER
from beliefrl.training.setup import Setup, env_label, env_sources, make_collector, with_settings
from beliefrl.verify.labels import (
    NO_LABELS,
    Labels,
    LabelSource,
    checked_labels,
    label_function,
    read_labels,
    shipped_labels,
)

_TRAINING_ENV = "training environment"


def plan_distillation(
    env: Any,
    given_teacher: Any,
    given_labels: LabelSource | None,
    objective: str,
    preset: str,
    seed: int,
    settings: Mapping[str, Any],
    evaluation_env: Any = None,
) -> Setup:
    """Check and resolve all that a distillation was given. Writes nothing."""
    definition = find_built_in(objective, "distill")
    name, of_env = _name(env), section(settings, "env.")
    found = find_env(env)
    if given_labels is None and name not in shipped_labels():
        raise UsageError(NO_LABELS)
    labels, function = read_labels(given_labels if given_labels is not None else str(name))
    teacher = given_teacher if isinstance(given_teacher, Teacher) else find_teacher(given_teacher)
    family = _as_taught(found, name, teacher, of_env)
    run = override(RunConfig(), section(settings, "run."), "run.")
    masks = teacher.record is not None and teacher.record.spec.mask is not None
    training = collector = make_collector(family, run, masks)
    spec, scored_in = training.spec, family
    if evaluation_env is not None:
        found = find_env(evaluation_env)
        scored_in = _as_taught(found, _name(evaluation_env), teacher, {})
        collector = make_collector(scored_in, run, masks)
        _require_alike(spec, collector.spec)
        spec = collector.spec
    states = some_states(family, spec)
    labels, warnings = checked_labels(labels, function, spec.observation_space, *states[0])
    warnings += [IGNORES_MASK] * (spec.mask is not None)
    teaching = _teaching(training, teacher, labels, function)
    warnings += teacher.controller.tried(teaching.teacher, spec, as_vectors(states, spec))
    warnings += [NO_MEMORY] * teacher.controller.remembers
    if teacher.record is not None and teacher.record.settings.get("policy.max_change"):
        warnings.append("The teacher limits its actuator's rate of change. The student does not.")
    own = {key: value for key, value in settings.items() if key not in of_env}
    config = configured(preset_config(definition, preset, name, spec), own)
    if config.run.stop == "plateau":
        raise UsageError("A distillation cannot stop on a plateau. Leave out run.stop.")
    learner = definition.learner(config, spec, labels, teacher.tracker)
    facts = {
        "objective": objective,
        "labels": dataclasses.asdict(labels),
        "warnings": warnings,
        "teacher": teacher.controller.name,
        "teacher_fingerprint": teacher.controller.fingerprint,
        "tracker": teacher.tracker and teacher.record and dataclasses.asdict(teacher.record),
    }
    if evaluation_env is not None:
        facts["training"] = {"env": name, "env_settings": flatten(family, "env.")}
    shown = env if evaluation_env is None else evaluation_env
    try:
        references = collector.references()
    finally:
        collector.close()
    record = Record(
        method="distill",
        env=_name(shown),
        env_label=env_label(shown),
        preset=preset,
        seed=seed,
        settings=flatten(config),
        env_settings=flatten(scored_in, "env."),
        spec=spec,
        references=references,
        distillation=facts,
        names=own_names(collector.names, spec),
    )
    sources = env_sources(shown, found, scored_in, collector)
    sources = sources.with_code(_TRAINING_ENV, None if evaluation_env is None else env)
    sources = sources.with_code(TEACHER, teacher.controller.code).with_code(
        LABELS, labels.function or function
    )
    if isinstance(given_labels, str | os.PathLike) and Path(given_labels).expanduser().is_file():
        sources = sources.with_code(LABEL_FILE, Path(given_labels).expanduser())
    return Setup(record, config, learner, collector, scored_in, source=teaching, sources=sources)


def configured(config: Any, settings: Mapping[str, Any]) -> Any:
    """`config` with `settings`. One that concerns learned bits turns quantisation off."""
    learning = {"latent.bits", "latent.stochastic_embedding", *section(settings, "imitation.")}
    asked = settings.get("latent.quantised", learning.isdisjoint(settings))
    if config.latent.quantised and not read_value("latent.quantised", asked, bool):
        config = override(config, {"latent.quantised": False, "latent.bits": LatentConfig.bits})
    return with_settings(config, settings)


def with_teacher(setup: Setup, teacher: Any, labels: Any) -> Setup:
    """A reopened run with its teacher and labels attached, so that it can resume training."""
    facts = setup.record.distillation
    if not facts:
        if teacher is not None or labels is not None:
            raise UsageError(
                "This run has no teacher and no limits. Leave out --teacher and --labels."
            )
        return setup
    if teacher is None and facts["teacher"] is None:
        raise UsageError("This run's teacher was built in Python. Give it again with teacher=.")
    found = find_teacher(facts["teacher"] if teacher is None else teacher)
    if found.controller.fingerprint != facts["teacher_fingerprint"]:
        raise UsageError(
            f"{found.controller.name or 'This'} is not the teacher that the run started with. "
            "Give that one with --teacher."
        )
    family, collector, learner = setup.env, setup.collector, setup.learner
    assert family is not None and collector is not None and isinstance(learner, Distiller)
    if training := facts.get("training"):
        family = override(find_env(training["env"]), training["env_settings"], "env.")
        collector = make_collector(family, setup.config.run, setup.record.spec.mask is not None)
    stored = learner.objective.blueprint.labels
    function = function_again(stored, labels)
    teaching = _teaching(collector, found, stored, function)
    setup = with_labels(setup, labels)
    return dataclasses.replace(
        setup,
        source=teaching,
        learner=Distiller(learner.objective, found.tracker),
        sources=setup.sources.with_code(TEACHER, found.controller.code),
    )


def with_labels(setup: Setup, given: Any) -> Setup:
    """Notes where the label function is now, if it was given again."""
    if given is None:
        return setup
    labels, function = read_labels(given)
    sources = setup.sources.with_code(LABELS, labels.function or function)
    return dataclasses.replace(setup, sources=sources)


def function_again(labels: Labels, given: Any) -> Callable[..., Any] | None:
    """The label function of a stored run, if it has one."""
    if given is None:
        reference = labels.as_source()["function"]
        return label_function(reference) if reference else None
    again, function = read_labels(given)
    parts = ("definitions", "expressions", "reward_range", "return_range")
    changed = [x for x in parts if getattr(again, x) and getattr(again, x) != getattr(labels, x)]
    if changed or (function is None) == bool(labels.function_names):
        raise UsageError(
            f"These labels differ from the run's in their {(*changed, 'function')[0]}. --labels "
            "only says where the run's label function is now; other labels need a new distillation."
        )
    return function


def _teaching(
    collector: Collector,
    teacher: Teacher,
    labels: Labels,
    function: Callable[..., Any] | None,
) -> Teaching:
    policy = teacher.controller.policy(collector.spec)
    if function is not None:
        collector.label_with(Labeller(function, tuple(labels.function_names)))
    return Teaching(collector, policy)


def _name(env: Any) -> str | None:
    return absolute_reference(env) if isinstance(env, str) else None


def _as_taught(env: Env, name: str | None, teacher: Teacher, settings: Mapping[str, Any]) -> Env:
    """`env` with the teacher run's settings. Without memory, each episode is its own trial."""
    inherited = {}
    if teacher.record is not None and name is not None and teacher.record.env == name:
        inherited = dict(teacher.record.env_settings)
    if teacher.tracker is None and "episodes_per_trial" in flatten(env):
        inherited["env.episodes_per_trial"] = 1
    return override(env, inherited | dict(settings), "env.")


def _require_alike(training: Spec, scoring: Spec) -> None:
    for name in ("observation_space", "action_space", "episodes_per_trial"):
        if getattr(training, name) != getattr(scoring, name):
            raise UsageError(
                f"The evaluation environment has the {name} {getattr(scoring, name)}, and the "
                f"training one {getattr(training, name)}. They must be the same."
            )
