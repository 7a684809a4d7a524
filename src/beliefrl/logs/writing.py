"""Writing logs, whole or not at all."""

import dataclasses
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from beliefrl.errors import TrainingError, UsageError
from beliefrl.importing import import_extra
from beliefrl.logs import minari_set
from beliefrl.logs.config import DataConfig
from beliefrl.logs.csv_file import write_csv
from beliefrl.logs.fitting import check_fit, facts_of, infer_spec
from beliefrl.logs.numpy_files import write_npz
from beliefrl.logs.parquet_file import write_parquet
from beliefrl.logs.source import BLOCK_ROWS
from beliefrl.logs.table import Logs

Format = Literal["parquet", "npz", "csv", "minari"]


class Destination(NamedTuple):
    path: Path
    format: str
    dataset_id: str

    @staticmethod
    def choose(out: Any, format: Format | None) -> "Destination":
        """By the suffix; a name with none is a folder. Refuses a place that holds anything."""
        path, dataset_id = minari_set.resolve(out), str(out).removeprefix(minari_set.PREFIX)
        named = path.suffix.lower()[1:] if dataset_id == str(out) else "minari"
        if named.isalpha() and named not in ("parquet", "npz", "csv", "minari"):
            raise UsageError(f"Cannot write a .{named} file. Use .parquet, .npz or .csv.")
        named = named if named.isalpha() else ""
        if named and format not in (None, named):
            raise UsageError(f"{out} is {named} by its name, not {format}. Leave out the format.")
        chosen = named or format or "parquet"
        if chosen == "minari":
            import_extra("minari", "minari")
            if dataset_id == str(out):
                dataset_id = (
                    re.sub(r"-v\d+$", "", re.sub(r"[^\w-]", "_", path.resolve().name)) + "-v0"
                )
            elif not re.fullmatch(r"([\w-]{2,}/|([\w-]+/){2,})?[\w-]+-v\d+", dataset_id):
                raise UsageError(
                    f"{out} is no Minari name. Write it as minari:name-v0 or minari:group/name-v0."
                )
        (destination := Destination(path, chosen, dataset_id)).require_free()
        return destination

    def require_free(self) -> None:
        path = self.path
        as_folder = self.format == "minari" or path.suffix.lower() != f".{self.format}"
        if path.exists() and not (as_folder and path.is_dir() and not any(path.iterdir())):
            raise UsageError(f"{path} already exists. Choose a new name.")

    def beside(self, pattern: str) -> Path:
        path = self.path.resolve()
        return path.with_name(pattern.format(path.name))


def write_logs(logs: Logs, to: Destination, config: DataConfig) -> None:
    """Spaces that `config` gives are stored with them."""
    if config.about_spaces:
        spec = infer_spec(logs, config)
        check_fit(logs, spec, "the space taken for these logs")
        logs = dataclasses.replace(logs, facts=facts_of(spec))
    partial = to.beside(".{}.partial")
    try:
        to.path.parent.mkdir(parents=True, exist_ok=True)
        _remove(partial)
        file = partial
        if to.format != "minari" and to.path.suffix.lower() != f".{to.format}":
            partial.mkdir()
            file = partial / f"logs.{to.format}"
        match to.format:
            case "minari":
                spec = infer_spec(dataclasses.replace(logs, held_out=logs.held_out | True), config)
                check_fit(logs, spec, "the space stored with these logs")
                family = (spec.observation_space, spec.action_space)
                minari_set.write_minari(file, logs, family, to.dataset_id)
            case "npz":
                write_npz(file, _arrays(logs, 0, len(logs.steps.reward)), logs.facts)
            case "csv":
                write_csv(file, _batches(logs), logs.continuing)
            case _:
                write_parquet(file, _batches(logs), logs.facts)
        to.require_free()
        if to.path.is_dir():
            (entry,) = partial.iterdir()
            entry.rename(to.path / entry.name)
        else:
            partial.rename(to.path)
    except OSError as error:
        raise TrainingError(f"Cannot write {to.path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            _remove(partial)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _arrays(logs: Logs, start: int, stop: int) -> dict[str, Any]:
    rows = np.arange(start, stop)
    episode, steps = logs.episodes_of(rows), logs.take(slice(start, stop))
    task = logs.episode_task[episode]
    arrays = {
        "task": np.array(logs.tasks)[task],
        "episode": (episode - logs.first_episodes[task]).astype(np.int32),
        "step": (rows - logs.borders[episode]).astype(np.int32),
        "obs": steps.observation,
        "action": steps.action[:, 0] if steps.action.shape[1] == 1 else steps.action,
        "reward": steps.reward,
        "next_obs": steps.next_observation,
        "terminated": steps.terminated,
        "truncated": steps.truncated,
    }
    if logs.parameters.size:
        arrays["task_param"] = logs.parameters[task]
    if logs.held_out.any():
        arrays["split"] = np.where(logs.held_out, "test", "train")[task]
    return arrays


def _batches(logs: Logs) -> Iterator[Any]:
    total = len(logs.steps.reward)
    for start in range(0, total, BLOCK_ROWS):
        columns = {}
        for name, array in _arrays(logs, start, min(start + BLOCK_ROWS, total)).items():
            if array.ndim == 1:
                columns[name] = array
            else:
                columns |= {f"{name}_{index}": column for index, column in enumerate(array.T)}
        yield pa.record_batch(columns)
