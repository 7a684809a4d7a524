"""Minari data sets, through the `minari` package. Nothing is ever downloaded."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
from gymnasium import spaces

from beliefrl.envs.spaces import Space, categories
from beliefrl.envs.spec import describe_actions, describe_observations
from beliefrl.errors import UsageError
from beliefrl.importing import import_extra
from beliefrl.logs.source import BLOCK_ROWS, FACTS_KEY, Block, Source, facts_text, read_facts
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
        """A value that holds throughout the episode stands once."""
        seen = _flat(observations, episode.observations)
        vectors = {
            "obs": seen[:-1],
            "action": _flat(actions, episode.actions),
            "next_obs": seen[1:],
        }
        infos = {k: _first(v) for k, v in (episode.infos or {}).items() if k in about_task}
        about = {"split": "train"} | infos | (about.get("options") or {}) | about
        table = {"episode": episode.id}
        for role, values in vectors.items():
            table |= {f"{role}_{index}": column for index, column in enumerate(values.T)}
        table |= {f"task_param_{i}": x for i, x in enumerate(np.ravel(about.get("task_param", ())))}
        table |= {
            key: str(_plain(about[key])) for key in sorted(about.keys() & {task_key, "split"})
        }
        ends = {"terminated": episode.terminations, "truncated": episode.truncations}
        return table | {"reward": episode.rewards} | ends

    def tables() -> Iterator[dict[str, Any]]:
        stored = metadata.get("data_format") == "hdf5" and "parts" not in observations | actions
        episodes = (
            _from_hdf5(folder, dataset, about_task)
            if stored and not _has_images(dataset)
            else _from_minari(dataset)
        )
        return (columns(*pair) for pair in episodes if len(pair[0].rewards))

    if not (header := list(next(tables(), ()))):
        raise UsageError(f"{folder} has no steps.")

    def blocks(positions: list[int]) -> Iterator[Block]:
        done = 0
        for group in _groups(tables()):
            for table in group:
                if missing := set(header) ^ table.keys():
                    raise UsageError(
                        f"{folder}: of episode {table['episode']} and the first, only one has "
                        f"{min(missing)}."
                    )
            owners = np.repeat(np.arange(len(group)), [len(x["reward"]) for x in group])
            joined = {at: _joined([x[header[at]] for x in group], owners) for at in positions}
            for start in range(0, len(owners), BLOCK_ROWS):
                lines = np.arange(start, min(start + BLOCK_ROWS, len(owners))) + done + 1
                yield lines, {at: x[start : start + BLOCK_ROWS] for at, x in joined.items()}
            done += len(owners)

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


def _from_minari(dataset: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each episode with its metadata."""
    abouts = dataset.storage.get_episode_metadata(range(dataset.total_episodes))
    return zip(dataset.iterate_episodes(), abouts, strict=True)


def _from_hdf5(
    folder: Path, dataset: Any, keys: tuple[str, ...]
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Like `_from_minari`, with only `keys` of the infos and metadata. On short episodes it is
    several times faster."""

    def read(group: Any, name: str) -> np.ndarray:
        stored = h5py.h5d.open(group, name.encode())
        stored.read(h5py.h5s.ALL, h5py.h5s.ALL, array := np.empty(stored.shape, np.float32))
        return array

    def first(item: Any) -> Any:
        return {k: first(x) for k, x in item.items()} if isinstance(item, h5py.Group) else item[:1]

    storage = import_extra("minari.dataset._storages.hdf5_storage", "minari")
    names = ("observations", "actions", "rewards", "terminations", "truncations")
    with h5py.File(folder / "data" / "main_data.hdf5", "r", locking=False) as file:
        # Each episode is read once, and HDF5 would keep hundreds of megabytes about them.
        cache = file.id.get_mdc_config()
        cache.min_size = cache.initial_size = cache.max_size = 1 << 20
        cache.set_initial_size = True
        file.id.set_mdc_config(cache)
        for number in range(dataset.total_episodes):
            group = h5py.Group(own := h5py.h5g.open(file.id, f"episode_{number}".encode()))
            stored = group.attrs
            attributes: list[bytes] = []
            h5py.h5a.iterate(own, attributes.append)
            wanted = (
                x for x in map(bytes.decode, attributes) if x.split("/")[0] in (*keys, "options")
            )
            about = storage.unflatten_dict({x: stored[x] for x in wanted})
            infos = group["infos"] if own.links.exists(b"infos") else {}
            arrays = {name: read(own, name) for name in names}
            infos = {x: first(infos[x]) for x in keys if x in infos}
            yield SimpleNamespace(id=number, infos=infos, **arrays), about


def _has_images(dataset: Any) -> bool:
    """Minari may store those as JPEG."""
    return len(dataset.observation_space.shape) > 1 or len(dataset.action_space.shape) > 1


def _groups(tables: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    group, rows = [], 0
    for table in tables:
        group.append(table)
        if (rows := rows + len(table["reward"])) >= BLOCK_ROWS or len(group) == _EPISODES_PER_BLOCK:
            yield group
            group, rows = [], 0
    yield from filter(None, [group])


def _joined(values: list[Any], owners: np.ndarray) -> Any:
    if np.ndim(values[0]):
        return pa.array(np.concatenate(values))
    return pa.DictionaryArray.from_arrays(owners.astype(np.int32), pa.array(values))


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
