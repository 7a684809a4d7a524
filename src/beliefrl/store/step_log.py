"""Every step of a run, in files that never change once a checkpoint relies on them."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from beliefrl.core.trials import Transition, Trials
from beliefrl.envs.spaces import offsets, vector_to_action
from beliefrl.envs.spec import Spec
from beliefrl.logs.fitting import facts_of
from beliefrl.logs.table import Logs
from beliefrl.store.files import load_arrays, save_tree

Piece = dict[str, Any]


def unpadded(trials: Trials) -> Piece:
    steps, valid, task, task_id = jax.device_get(trials[:4])
    piece = {name: array[valid] for name, array in steps._asdict().items()}
    return piece | {"length": valid.sum(axis=1), "task": task, "task_id": task_id}


def save_pieces(path: Path, pieces: list[Piece]) -> None:
    save_tree(path, _joined(pieces), {})


def read_step_log(files: list[Path], spec: Spec) -> Logs:
    """Tasks are named by their place in the family's list."""
    whole = _joined([load_arrays(file)[0] for file in files])
    step_task = np.repeat(whole["task_id"], whole["length"])
    order = np.argsort(step_task, kind="stable")
    steps: Any = Transition(*(whole.pop(name)[order] for name in Transition._fields))
    steps.observation[:] += offsets(spec.observation_space)
    steps.next_observation[:] += offsets(spec.observation_space)
    steps.action[:] = vector_to_action(spec.action_space, steps.action).reshape(steps.action.shape)
    borders = np.concatenate([[0], np.flatnonzero(steps.episode_end) + 1])
    tasks, first = np.unique(whole["task_id"], return_index=True)
    return Logs(
        steps=steps,
        borders=borders,
        episode_task=np.searchsorted(tasks, step_task[order[borders[:-1]]]),
        tasks=[str(task) for task in tasks],
        parameters=whole["task"][first],
        held_out=np.zeros(len(tasks), bool),
        facts=facts_of(spec),
    )


def _joined(pieces: list[Piece]) -> Piece:
    return {name: np.concatenate([piece.pop(name) for piece in pieces]) for name in list(pieces[0])}
