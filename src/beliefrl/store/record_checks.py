"""Whether what a `run.json` holds has the types and shapes that its readers assume."""

import math
import typing
from typing import Any, Literal, NotRequired, TypedDict

import jax
import numpy as np
from typeguard import CollectionCheckStrategy, TypeCheckError, check_type

from beliefrl.envs.spec import Spec
from beliefrl.verify.labels import Labels


class _Box(TypedDict):
    kind: Literal["box"]
    shape: list[int]
    dtype: str
    shrunk: NotRequired[list[int]]
    padded: NotRequired[bool]
    range: NotRequired[list[float]]
    low: NotRequired[list[float | None]]
    high: NotRequired[list[float | None]]
    counts: NotRequired[list[int]]
    start: NotRequired[list[int]]
    layout: NotRequired[dict[str, Any]]


class _Discrete(TypedDict):
    kind: Literal["discrete"]
    shape: list[int]
    dtype: str
    counts: list[int]
    start: list[int]
    layout: NotRequired[dict[str, Any]]


class _Logs(TypedDict):
    path: str
    fingerprint: str
    settings: dict[str, Any]
    transitions: int
    held_out: list[str]
    rewards: str
    simulator: bool
    warnings: list[str]
    choices: NotRequired[list[str]]
    continuing: NotRequired[bool]
    training_tasks: NotRequired[int]


class _Init(TypedDict):
    run: str
    agent: str
    frames: int


class _Training(TypedDict):
    env: str | None
    env_settings: dict[str, Any]


class _Distillation(TypedDict):
    objective: str
    labels: dict[str, Any]
    warnings: list[str]
    teacher: str | None
    teacher_fingerprint: str | None
    tracker: dict[str, Any] | None
    training: NotRequired[_Training]


class _Limits(TypedDict):
    properties: list[str]
    labels: dict[str, Any]


class _Adaptation(TypedDict):
    source: str
    source_agent: str
    frames: int
    steps: int
    seed: int
    effective_share: float


def check_record(record: Any) -> None:
    """Raises TypeError or ValueError."""
    check_fields(record)
    _check_spec(record.spec)
    parts = {"logs": _Logs, "distillation": _Distillation, "adaptation": _Adaptation}
    parts |= {"limits": _Limits, "init": _Init}
    for name, kind in parts.items():
        if facts := getattr(record, name):
            check_value(name, facts, kind)
    for facts in filter(None, (record.distillation, record.limits)):
        check_fields(Labels(**facts["labels"]))
    _require("names", record.names.keys() <= {"observations", "actions"})
    check_value("run.frames", record.settings.get("run.frames"), int)
    for name, returns in record.references.items():
        _require(f"references.{name}", len(returns) == record.spec.episodes_per_trial)


def _check_spec(spec: Spec) -> None:
    check_fields(spec)
    # bool is a subclass of int, so the type check lets it pass as a number.
    plain = {k: x for k, x in vars(spec).items() if Spec.__annotations__.get(k) is not bool}
    flags = [path for path, x in jax.tree.leaves_with_path(plain) if isinstance(x, bool)]
    _require("a number in spec", all(path[-1] == jax.tree_util.DictKey("padded") for path in flags))
    _check_space("observation_space", spec.observation_space)
    _check_space("action_space", action := spec.action_space)
    if "layout" in action:
        _check_space("action_space.layout", action["layout"])
    if action["kind"] != "discrete":
        sizes = {len(action.get(side, ())) for side in ("low", "high")}
        _require("action_space", action["kind"] == "box" and sizes == {math.prod(action["shape"])})
    counts = [spec.episodes_per_trial, spec.max_episode_steps, spec.train_tasks, spec.test_tasks]
    counts.append(spec.change_every)
    _require("a count in spec", all(count is None or count > 0 for count in counts))
    sizes = {spec.task_size, spec.exact_belief_size, spec.logged_tasks}
    _require("a size in spec", all(0 <= size < 2**24 for size in sizes))
    _require("reward_range", spec.reward_range is None or len(spec.reward_range) == 2)
    if spec.task_classes is not None:
        lengths = {split: len(names) for split, names in spec.task_classes.items()}
        _require("task_classes", lengths == {"train": spec.train_tasks, "test": spec.test_tasks})


def _check_space(name: str, space: Any) -> None:
    check_value(name, space, dict[str, Any])
    if space.get("kind") in ("dict", "tuple"):
        check_value(name, parts := space.get("parts"), list[list[Any]])
        for key, part in parts:
            check_value(name, key, str | int)
            _check_space(f"{name}.{key}", part)
        return
    check_value(name, space, _Discrete if space.get("kind") == "discrete" else _Box)
    shape, shrunk = space["shape"], space.get("shrunk", space["shape"])
    _require(f"{name}.dtype", np.dtype(space["dtype"]).kind in "biuf")
    _require(f"{name}.shape", all(0 <= x <= y for x, y in zip(shrunk, shape, strict=True)))
    _require(f"{name}.range", len(space.get("range", [0, 1])) == 2)
    if space["kind"] == "discrete":
        fits = len(space["counts"]) == len(space["start"]) == math.prod(shape)
        _require(f"{name}.counts", fits and min(space["counts"], default=1) > 0)


def check_fields(value: Any) -> None:
    for name, kind in typing.get_type_hints(type(value)).items():
        check_value(name, getattr(value, name), kind)


def check_value(name: str, value: Any, kind: Any) -> None:
    try:
        check_type(value, kind, collection_check_strategy=CollectionCheckStrategy.ALL_ITEMS)
    except TypeCheckError:
        raise TypeError(f"{name} has the wrong type") from None


def _require(name: str, holds: bool) -> None:
    if not holds:
        raise ValueError(f"{name} has an impossible value")
