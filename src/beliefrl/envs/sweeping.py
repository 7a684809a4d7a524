"""Any family, with some parameters of its tasks drawn from other ranges."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.compiled.gymnax_envs import drawn
from beliefrl.envs.host.conventions import globals_restored
from beliefrl.envs.host.family import TaskFamily, as_task_family, task_source
from beliefrl.envs.host.vary import Values, parse_ranges
from beliefrl.envs.parameters import Path, find_parameters, plain, with_value
from beliefrl.envs.registry import Env
from beliefrl.envs.spec import Split
from beliefrl.errors import UsageError
from beliefrl.settings.tree import flatten, override

_SAMPLED = 32
Changes = dict[Path, Values]


def swept(env: Env, entries: Sequence[str], split: Split) -> Env:
    """`entries` are as for `--vary`. The other parameters are drawn as in `split`."""
    if "vary" in (own := flatten(env)):
        names = {entry.partition("=")[0] for entry in entries}
        train, test = (
            [x for x in own[kind] if x.partition("=")[0] not in names]
            for kind in ("vary", "vary_test")
        )
        return override(env, {"vary": [*train, *entries], "vary_test": test})
    if isinstance(env, CompiledEnv):
        return _compiled(env, entries, split)
    family = as_task_family(env)
    usual = _Sampler(task_source(family, split), {})
    with globals_restored():
        tasks = [usual(np.random.default_rng(seed)) for seed in range(_SAMPLED)]
    changes = _changes(tasks, entries, "task", typed=False)
    unlisted: Any = dict.fromkeys(("train_tasks", "test_tasks", "sample_test_task", "task_class"))
    varied: TaskFamily = dataclasses.replace(
        family, sample_task=dataclasses.replace(usual, changes=changes), **unlisted
    )
    return varied


@dataclasses.dataclass(frozen=True)
class _Sampler:
    source: Any
    changes: Changes

    def __call__(self, rng: np.random.Generator) -> Any:
        source = self.source
        task = source(rng) if callable(source) else source[rng.integers(len(source))]
        for path, values in self.changes.items():
            task = with_value(task, path, values.draw(rng))
        return task


def _compiled(env: CompiledEnv, entries: Sequence[str], split: Split) -> CompiledEnv:
    changes = _changes([env.sample_task(jax.random.key(0))], entries, env.task_name, typed=True)
    tasks = env.tasks(split)
    listed = None if tasks is None else jax.tree.map(lambda *x: np.stack(x), *tasks)

    def sample_task(key: Any) -> Any:
        keys = jax.random.split(key, 1 + len(changes))
        if tasks is None:
            usual = task = env.sample_task(keys[0])
        else:
            row = jax.random.randint(keys[0], (), 0, len(tasks))
            usual = task = jax.tree.map(lambda x: jnp.asarray(x)[row], listed)
        for own, (path, values) in zip(keys[1:], changes.items(), strict=True):
            task = with_value(task, path, drawn(values, own), jnp)
        return jax.tree.map(lambda x, like: x.astype(jnp.result_type(like)), task, usual)

    varied = copy.copy(env)
    # The environment's references and classes do not hold for the new tasks.
    own = {"tasks": lambda split: None, "references": dict, "task_class": None}
    vars(varied).update(own, sample_task=sample_task)
    return varied


def _changes(tasks: list[Any], entries: Sequence[str], whole: str, typed: bool) -> Changes:
    """If the tasks are `typed`, as arrays are, a whole number cannot become anything else."""
    paths, usual = {}, dict[str, Any]()
    for task in map(plain, tasks):
        for found in find_parameters([task], whole, places=False):
            # A parameter is whole only if it is so in every task.
            if not isinstance(usual.get(found.name), float):
                paths[found.name], usual[found.name] = found.path, found.of(task)
    if not paths:
        raise UsageError("This family's tasks have no numbers or choices for --vary to change.")
    ranges = parse_ranges(tuple(entries), (), usual)[0]
    for name, values in ranges.items():
        real = isinstance(usual[name], float) or not (typed or isinstance(usual[name], str))
        kinds = (int, float) if real else (int,) if typed else (object,)
        if not all(isinstance(x, kinds) for x in values.options):
            raise UsageError(f"{name} takes {'numbers' if real else 'whole numbers'} only.")
    return {paths[name]: values for name, values in ranges.items()}
