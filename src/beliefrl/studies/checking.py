"""Trying every combination of a study as far as it goes without training. Writes nothing."""

import dataclasses
import glob
import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from beliefrl.core.method import RunConfig
from beliefrl.core.randomness import Stream, generator
from beliefrl.distillation.teachers import teacher_from
from beliefrl.distillation.teaching import plan_distillation
from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.names import Names
from beliefrl.envs.registry import Env, default_env_settings, find_env
from beliefrl.envs.spec import References, Spec
from beliefrl.errors import UsageError, unknown_name
from beliefrl.importing import absolute_reference
from beliefrl.logs.config import DataConfig
from beliefrl.methods.registry import find_built_in, find_method
from beliefrl.settings.tree import flatten, override, section
from beliefrl.store.outcomes import differences, protocol_of, result_settings
from beliefrl.store.user_code import modules_behind, script_facts
from beliefrl.studies import searching
from beliefrl.studies.cells import Cell, cell_key
from beliefrl.studies.definition import (
    Collecting,
    Definition,
    DistillEntry,
    Entry,
    EnvEntry,
    Evaluating,
    MethodEntry,
    OfflineEntry,
    Settings,
)
from beliefrl.studies.older import as_begun
from beliefrl.studies.watching import file_facts
from beliefrl.training.setup import Setup, make_collector, plan
from beliefrl.verify.labels import Labels
from beliefrl.verify.properties import parse_property
from beliefrl.workflows import collect


@dataclasses.dataclass
class _Described:
    """Stands in for a collector, so that each environment is examined once."""

    spec: Spec
    warnings: list[str]
    behaviour: References
    names: Names
    caveats: list[str] = dataclasses.field(default_factory=list)
    signature: list[float] = dataclasses.field(default_factory=list)

    def references(self) -> References:
        return self.behaviour

    def close(self) -> None:
        """Nothing is held open."""


class Checker:
    """Relative paths are taken from the working directory."""

    def __init__(self, study: Definition, stored: dict[str, Any] | None = None) -> None:
        """`stored` has the facts of the cells that an earlier call has started, by their keys."""
        self._stored = stored or {}
        self._study, self._space = study, searching.read_space(study.search)
        self._described: dict[str, _Described] = {}
        self._known: set[str] = set()
        self._setups: dict[Cell, Setup] = {}
        self._files = [x for index, text in enumerate(study.files) for x in _matching(index, text)]
        self.cells: list[Cell] = []
        self.warnings: dict[str, None] = {}
        self.scales: dict[str, list[float]] = {}
        for index, given in enumerate(study.envs):
            with _at(f"envs[{index}] ({given.name})"):
                variants = self._variants(given)
            for env in variants:
                self._add_cells(env, given.name)
        for key, names in (("settings", study.settings), ("search.settings", self._space)):
            for name in names:
                if name not in self._known:
                    raise unknown_name(f"setting in {key}:", name, sorted(self._known))

    def _variants(self, env: EnvEntry) -> list[EnvEntry]:
        """With the study's settings of the environment, and one for each searched value of them."""
        family, study = find_env(env.env), self._study
        self._known |= (own := {*flatten(family, "env."), *searching.TASK_COUNTS})
        shared = {name: x for name, x in study.settings.items() if name in own}
        variants = []
        for values in searching.grid({name: x for name, x in self._space.items() if name in own}):
            settings = shared | env.settings | values
            run = override(RunConfig(), section(study.settings | settings, "run."), "run.")
            self._describe(env, override(family, section(settings, "env."), "env."), run)
            label = "".join(f", {name.partition('.')[2]} {x}" for name, x in values.items())
            variants.append(dataclasses.replace(env, name=env.name + label, settings=settings))
        return variants

    def _add_cells(self, env: EnvEntry, listed_as: str) -> None:
        study = self._study
        trained: dict[str, Cell] = {}
        if env.references:
            self.scales[env.name] = list(env.references)
        for key in ("methods", "offline", "distill"):
            for index, entry in enumerate(getattr(study, key)):
                if listed_as not in (getattr(entry, "envs", None) or [listed_as]):
                    continue
                with _at(f"{key}[{index}] ({entry.name} on {env.name})"):
                    if isinstance(entry, DistillEntry):
                        if entry.teacher not in trained:
                            raise UsageError(f"Its teacher does not run on {env.name}. Set envs.")
                        self.cells.append(self._distillation(entry, env, trained[entry.teacher]))
                    else:
                        trained[entry.name] = self._training(entry, env)
                        self.cells.append(trained[entry.name])
        self._require_one_protocol(list(trained.values()))

    def _training(self, entry: MethodEntry, env: EnvEntry) -> Cell:
        study, offline = self._study, entry if isinstance(entry, OfflineEntry) else None
        method = find_method(entry.method)
        if method.from_logs and offline is None:
            raise UsageError(f"{entry.method} learns from logs. Put it under [[offline]].")
        source = self._collection(offline, env) if offline and not offline.data else None
        data = _absolute_path(offline.data) if offline and offline.data else None
        reward = absolute_reference(offline.reward) if offline and offline.reward else None

        def tried(settings: Settings) -> Setup:
            def describe(family: Env, run: RunConfig, masks: bool) -> Any:
                found = self._describe(env, family, run, masks)
                tasks = self._setups[source].record.spec.train_tasks or 0 if source else 0
                return dataclasses.replace(
                    found, spec=dataclasses.replace(found.spec, logged_tasks=tasks)
                )

            given = (entry.method, env.env, entry.preset, 0, settings, data, reward)
            return plan(*given, collectors=describe, logs_to_come=source is not None)

        family = override(find_env(env.env), section(env.settings, "env."), "env.")
        run = override(RunConfig(), section(study.settings | env.settings, "run."), "run.")
        spec = self._describe(env, family, run, method.reads_masks).spec
        defaults = flatten(method.defaults(spec))
        self._known |= (own := {*defaults, *(flatten(DataConfig(), "data.") if offline else ())})
        settings = {name: x for name, x in study.settings.items() if name in own}
        settings |= _frames(study) | env.settings | _frames(env) | entry.settings | _frames(entry)
        stored = self._stored.get(cell_key(env.name, entry.name))
        begun = as_begun(method, entry.preset, _name(env), spec, stored, has_data=bool(data))
        entry, settings = dataclasses.replace(entry, preset=begun.preset), begun.settings | settings
        # Methods and seeds are compared at equal budgets.
        setup = tried(settings := {"run.stop": "frames"} | settings)
        if setup.record.parts:
            # A user's parts are tried as they are built.
            setup.learner.init(generator(0, Stream.INIT))
        if study.evaluate.split == "both" and not setup.record.spec.task_classes:
            raise UsageError("evaluate.split = both needs a family with classes. Use test.")
        if (
            study.evaluate.protocol != "own"
            and "env.episodes_per_trial" not in setup.record.env_settings
        ):
            raise UsageError("evaluate.protocol needs a family with env.episodes_per_trial.")
        fixed = {*entry.settings, *env.settings, *filter(searching.changes_the_task, self._space)}
        space = {name: x for name, x in self._space.items() if name in own - fixed}
        candidates, facts = [], {"method": entry.method, "reward": offline and offline.reward}
        if space and study.search is not None:
            whole = {name for name in space if type(setup.record.settings.get(name)) is int}
            candidates = searching.candidates(space, study.search.samples, whole)
            for candidate in candidates:
                with _at(f"search.settings {json.dumps(candidate, default=str)}"):
                    tried(settings | candidate)
            facts |= {"search": candidates, "search.seeds": study.tuning_seeds}  # type: ignore[dict-item]
            facts["search.split"] = study.search.split
        arguments = {"method": absolute_reference(entry.method), "preset": entry.preset}
        of_data = setup.record.logs.get("settings", section(settings, "data."))
        cell = self._cell(
            setup,
            env,
            facts | of_data,
            [entry.method, reward],
            [Path(data)] if data else [],
            kind="train",
            method=entry.name,
            arguments=arguments | {"config": settings, "data": data, "reward": reward},
            candidates=candidates,
            source=source,
            batches=isinstance(setup.env, CompiledEnv) and not offline,
        )
        for name in begun.unstored:
            if cell.facts[name] == begun.settings[name]:
                del cell.facts[name]
        return cell

    def _collection(self, entry: OfflineEntry, env: EnvEntry) -> Cell:
        asked = entry.collect or Collecting()
        settings = section(env.settings, "env.") | asked.settings | _frames(asked)
        counted = settings | ({"run.train_tasks": asked.tasks} if asked.tasks else {})
        with _at("collect"):
            resolved = collect.settings_for(env.env, asked.preset, counted, fixed_starts=False)
            setup = plan(
                collect.METHOD,
                env.env,
                asked.preset,
                0,
                resolved,
                collectors=partial(self._describe, env),
            )
        arguments = {"preset": asked.preset, "config": counted}
        name = f"logs for {entry.name}"
        self.cells.append(
            self._cell(setup, env, {}, [], [], kind="collect", method=name, arguments=arguments)
        )
        return self.cells[-1]

    def _distillation(self, entry: DistillEntry, env: EnvEntry, source: Cell) -> Cell:
        taught = self._setups[source]
        untrained = taught.learner.policy(taught.learner.init(generator(0, Stream.INIT)))
        teacher = teacher_from(entry.teacher, taught.record, untrained)
        objective = find_built_in(entry.objective, "distill")
        stored = self._stored.get(cell_key(env.name, entry.name))
        begun = as_begun(objective, entry.preset, _name(env), taught.record.spec, stored)
        settings = begun.settings | entry.settings | _frames(entry)
        labels, files = entry.labels, []
        if isinstance(labels, str) and Path(labels).expanduser().is_file():
            files = [Path(labels := _absolute_path(labels))]
        elif isinstance(labels, str):
            labels = absolute_reference(labels)
        given = (env.env, teacher, labels, entry.objective, entry.preset, 0, settings)
        with closing(setup := plan_distillation(*given)):
            meant = setup.record.distillation["labels"]
        with _at("properties"):
            for text in entry.properties:
                parse_property(text, Labels(**meant).names)
        certification = {"properties": entry.properties, "episodes": entry.episodes}
        arguments = {"labels": labels, "objective": entry.objective, "preset": entry.preset}
        facts = {f"labels.{name}": x for name, x in meant.items() if name != "function"}
        cell = self._cell(
            setup,
            env,
            facts | certification | {"objective": entry.objective, "teacher": entry.teacher},
            [meant["function"], labels if callable(labels) else None],
            [],
            kind="distill",
            method=entry.name,
            arguments=arguments | {"config": settings},
            certification=certification if entry.properties else {},
            source=source,
        )
        return dataclasses.replace(cell, files=[*cell.files, *files])

    def _cell(
        self,
        setup: Setup,
        env: EnvEntry,
        facts: Settings,
        code: list[Any],
        data: list[Path],
        **fields: Any,
    ) -> Cell:
        record, evaluation = setup.record, dataclasses.asdict(self._study.evaluate)
        # Such as a tour's scene, or its scorer.
        paths = [x for x in record.env_settings.values() if isinstance(x, str) and x[:1] == os.sep]
        code = [x for x in (env.env, *code, *(x for x in paths if ".py:" in x)) if x]
        modules = [module for x in code for module in modules_behind(x)]
        files = [*self._files, *data, *filter(Path.exists, map(Path, paths))]
        facts = facts | script_facts(code)
        facts = facts | result_settings(record) | record.env_settings
        facts |= file_facts(modules, files, Path.cwd()) | {"env": record.env_label}
        if fields["kind"] != "collect":
            facts |= {f"evaluate.{name}": value for name, value in evaluation.items()}
        if not isinstance(env.env, str):
            facts["the random policy's return"] = record.references
        method = record.built_in_method or find_method(record.method)
        defaults = flatten(method.defaults(record.spec)) | default_env_settings(record.env or "")
        defaults |= flatten(DataConfig(), "data.") | flatten(Evaluating(), "evaluate.")
        if source := fields.get("source"):
            facts |= {f"{source.method}: {name}": x for name, x in source.facts.items()}
            defaults |= {f"{source.method}: {name}": x for name, x in source.defaults.items()}
        fields["arguments"]["env"] = record.env or env.env
        cell = Cell(
            env=env.name,
            facts=json.loads(json.dumps(facts)),
            defaults=json.loads(json.dumps(defaults)),
            frames=record.settings["run.frames"],
            evaluation=evaluation,
            modules=modules,
            files=files,
            **fields,
        )
        self._setups[cell] = setup
        self.warnings |= dict.fromkeys(f"{env.name}: {text}" for text in setup.warnings)
        return cell

    def _describe(self, env: EnvEntry, family: Env, run: RunConfig, masks: bool = True) -> Any:
        named = isinstance(env.env, str)
        shape = (run.train_tasks, run.test_tasks, run.image_size, masks)
        key = repr((env.env if named else id(env.env), flatten(family), shape))
        if key not in self._described:
            with closing(
                make_collector(family, dataclasses.replace(run, ray=None), masks)
            ) as collector:
                # A family built in Python has no file to watch, so its behaviour stands for it.
                behaviour = {} if named else collector.references()
                self._described[key] = _Described(
                    collector.spec, collector.warnings, behaviour, collector.names
                )
        return self._described[key]

    def _require_one_protocol(self, cells: list[Cell]) -> None:
        asked = self._study.evaluate
        played = [protocol_of(self._setups[x].record, asked.split, asked.protocol) for x in cells]
        for cell, protocol in zip(cells, played, strict=True):
            if unlike := differences(played[0], protocol):
                raise UsageError(
                    f"{cells[0].method} and {cell.label} would be evaluated by different protocols "
                    f"({'; '.join(unlike)}), so their returns cannot be pooled. Give that setting "
                    "to the environment, or list the environment twice."
                )


@contextmanager
def _at(key: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from error


def _name(env: EnvEntry) -> str | None:
    return absolute_reference(env.env) if isinstance(env.env, str) else None


def _frames(entry: Definition | Entry | Collecting) -> Settings:
    return {"run.frames": entry.frames} if entry.frames else {}


def _absolute_path(text: str) -> str:
    return str(Path(text).expanduser().resolve())


def _matching(index: int, pattern: str) -> list[Path]:
    found = glob.glob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207
    if not found:
        raise UsageError(f"files[{index}]: nothing matches {pattern!r} in {Path.cwd()}.")
    return [Path(path).resolve() for path in sorted(found)]
