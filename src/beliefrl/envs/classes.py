"""Classes of tasks: tasks of one kind, which are dealt out and scored together."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from beliefrl.envs.spec import Spec, Split
from beliefrl.errors import UsageError
from beliefrl.importing import describe_failure


def name_classes(
    task_class: Callable[[Any], object] | None, tasks: Mapping[Split, Sequence[Any] | None]
) -> dict[Split, list[str]] | None:
    if task_class is None:
        return None
    names = {}
    for split, listed in tasks.items():
        if listed is None:
            raise UsageError(f"task_class needs the {split} tasks to be listed, not sampled.")
        try:
            names[split] = [str(task_class(task)) for task in listed]
        except Exception as error:
            raise UsageError(f"task_class failed: {describe_failure(error)}") from error
    return names


def deal(rng: np.random.Generator, spec: Spec, split: Split, count: int) -> Int[np.ndarray, " n"]:
    """`count` tasks. The classes take turns, in step with their sizes, until all have come once."""
    _, kind, sizes = np.unique(spec.classes_of(split), return_inverse=True, return_counts=True)
    place = np.zeros(len(kind))
    for index, size in enumerate(sizes):
        place[kind == index] = (rng.permutation(size) + rng.random()) / size
    return np.resize(place.argsort(), count).astype(np.int32)
