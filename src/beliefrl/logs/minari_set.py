"""Minari data sets, through the `minari` package. Nothing is ever downloaded."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium import spaces

from beliefrl.envs.spaces import Space, categories
from beliefrl.envs.spec import describe_actions, describe_observations
from beliefrl.errors import UsageError
from beliefrl.importing import import_extra
from beliefrl.logs.source import FACTS_KEY, Block, Source, facts_text, read_facts
from beliefrl.logs.table import Logs

PREFIX = "minari:"
_EPISODES_PER_BLOCK = 256


def resolve(data: Any) -> Path:
    """`minari:ID` is a folder in Minari's local store."""
    if str(data).startswith(PREFIX):
        store = import_extra("minari.storage.datasets_root_dir", "minari")
        return Path(store.get_dataset_path(), str(data).removeprefix(PREFIX))
    return Path(data).expanduser()


def is_minari(folder: Path) -> bool:
    return (folder / "data" / "metadata.json").is_file()


def open_minari(folder: Path, task_key: str) -> Source:
    """An episode's task is `task_key` in its metadata, in its reset options or in its infos."""
    minari = import_extra("minari", "minari")
    metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder / "data")
    if not {"observation_space", "action_space"} <= metadata.keys():
        # Minari would build the environment that the file names in order to find them.
        raise UsageError(f"{folder} does not store its spaces. Save it again with a newer Minari.")
    dataset = minari.MinariDataset(folder.resolve() / "data")
    if not dataset.total_episodes:
        raise UsageError(f"{folder} has no episodes.")
    observations = _in_stored_order(
        describe_observations(dataset.observation_space), json.loads(metadata["observation_space"])
    )
    actions = describe_actions(dataset.action_space)
    about_task = (task_key, "split", "task_param")

    def columns(episode: Any, about: dict[str, Any]) -> dict[str, Any]:
        count, seen = len(episode.rewards), _flat(observations, episode.observations)
        table = {"episode": np.full(count, episode.id)}
        vectors = {
            "obs": seen[:-1],
            "action": _flat(actions, episode.actions),
            "next_obs": seen[1:],
        }
        infos = {k: _first(v) for k, v in (episode.infos or {}).items() if k in about_task}
        about = {"split": "train"} | infos | (about.get("options") or {}) | about
        if "task_param" in about:
            vectors["task_param"] = np.tile(about["task_param"], (count, 1))
        for role, values in vectors.items():
            table |= {f"{role}_{index}": column for index, column in enumerate(values.T)}
        for key in sorted(about.keys() & {task_key, "split"}):
            table[key] = np.full(count, str(_plain(about[key])))
        ends = {"terminated": episode.terminations, "truncated": episode.truncations}
        return table | {"reward": episode.rewards} | ends

    def tables() -> Iterator[dict[str, Any]]:
        abouts = dataset.storage.get_episode_metadata(range(dataset.total_episodes))
        return map(columns, dataset.iterate_episodes(), abouts)

    header = list(next(tables()))

    def blocks(positions: list[int]) -> Iterator[Block]:
        remaining, done = tables(), 0
        while group := list(itertools.islice(remaining, _EPISODES_PER_BLOCK)):
            for table in group:
                if missing := set(header) ^ table.keys():
                    raise UsageError(
                        f"{folder}: of episode {table['episode'][0]} and the first, only one has "
                        f"{min(missing)}."
                    )
            joined = {
                at: pa.array(np.concatenate([x[header[at]] for x in group])) for at in positions
            }
            count = len(joined[positions[0]])
            yield np.arange(count) + done + 1, joined
            done += count

    facts = {"observation_space": observations, "action_space": actions}
    return Source(
        name=str(folder),
        header=header,
        most_rows=int(dataset.total_steps),
        blocks=blocks,
        facts=facts | read_facts(str(folder), metadata.get(FACTS_KEY)),
    )


def write_minari(folder: Path, logs: Logs, family: tuple[Space, Space], dataset_id: str) -> None:
    """`family` is the observation space and the action space."""
    minari, steps = import_extra("minari", "minari"), logs.steps
    import_extra("h5py", "minari")
    observations, actions = map(_gymnasium, family)

    def episode(start: int, stop: int) -> Any:
        seen = np.vstack([steps.observation[start:stop], steps.next_observation[stop - 1]])
        return minari.data_collector.EpisodeBuffer(
            observations=_shaped(observations, seen),
            actions=_shaped(actions, steps.action[start:stop]),
            rewards=steps.reward[start:stop],
            terminations=steps.terminated[start:stop],
            truncations=steps.truncated[start:stop],
        )

    def about(task: int) -> dict[str, Any]:
        named = {"task": logs.tasks[task], "split": "test" if logs.held_out[task] else "train"}
        return named | ({"task_param": logs.parameters[task]} if logs.parameters.size else {})

    # Minari's HDF5 storage fails on a relative path.
    (folder := folder.resolve()).mkdir()
    storage = minari.dataset.minari_storage.MinariStorage.new(
        folder / "data", observations, actions
    )
    storage.update_metadata(
        {
            "dataset_id": dataset_id,
            "minari_version": minari.__version__,
            FACTS_KEY: facts_text(logs.facts),
        }
    )
    storage.update_episodes(itertools.starmap(episode, itertools.pairwise(logs.borders)))
    storage.update_episode_metadata(map(about, logs.episode_task))


def _in_stored_order(space: Space, stored: dict[str, Any]) -> Space:
    """Minari sorts a Dict's keys when it loads them, and the environment need not have."""
    if "parts" not in space:
        return space
    parts, inner = dict(space["parts"]), stored["subspaces"]
    keys = inner if space["kind"] == "dict" else parts
    return space | {"parts": [[key, _in_stored_order(parts[key], inner[key])] for key in keys]}


def _first(steps: Any) -> Any:
    return {key: _first(x) for key, x in steps.items()} if isinstance(steps, dict) else steps[0]


def _plain(value: Any) -> Any:
    """The same whichever storage it comes from."""
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in sorted(value.items())}
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return value.decode() if isinstance(value, bytes) else value


def _flat(space: Space, values: Any) -> Any:
    if space["kind"] in ("dict", "tuple"):
        return np.hstack([_flat(part, values[key]) for key, part in space["parts"]])
    return np.asarray(values, np.float32).reshape(len(values), -1)


def _gymnasium(space: Space) -> spaces.Space:
    """Observations with several parts, and images, become one vector."""
    size = len(categories(space))
    if space["kind"] == "discrete" and not space["shape"]:
        return spaces.Discrete(space["counts"][0], start=space["start"][0])
    if space["kind"] == "discrete" and not any(space["start"]):
        return spaces.MultiDiscrete(space["counts"])
    low, high = (
        np.array([far if x is None else x for x in space.get(side, [None] * size)], np.float32)
        for side, far in (("low", -np.inf), ("high", np.inf))
    )
    return spaces.Box(low, high)


def _shaped(space: Any, vectors: np.ndarray) -> Any:
    return vectors.reshape(-1, *space.shape).astype(space.dtype)
