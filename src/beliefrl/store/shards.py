"""A large replay on disk. Each checkpoint adds one file, and lists the files that it needs."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from beliefrl.rl.replay import Replay
from beliefrl.store.files import DamagedFile, load_facts, load_tree, save_tree, writing
from beliefrl.store.folder import Folder

_NAME = re.compile(r"(\d{12})-(\d{12})\.safetensors")


class Shards:
    def __init__(self, folder: Folder, replay: Replay) -> None:
        self.replay, self._folder = replay, folder
        self._spans: list[list[int]] = []

    def save(self) -> dict[str, Any]:
        """Write the rows that are new. Returns what the checkpoint must keep."""
        replay = self.replay
        first = max(replay.oldest, self._spans[-1][1] if self._spans else 0)
        if first < replay.added:
            save_tree(
                self._file(first, replay.added), replay.at(np.arange(first, replay.added)), {}
            )
            self._spans.append([first, replay.added])
        self._spans = [span for span in self._spans if span[1] > replay.oldest]
        return {"frames": replay.frames, "shards": self._spans}

    def restore(self, facts: dict[str, Any]) -> None:
        replay, self._spans = self.replay, facts["shards"]
        replay.added = self._spans[0][0]
        for first, stop in self._spans:
            if not (file := self._file(first, stop)).exists():
                raise DamagedFile(f"{file} is missing, and the replay needs it. Restore it.")
            like = jax.tree.map(
                lambda x, rows=stop - first: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype),
                replay.at(np.arange(1)),
            )
            replay.extend(jax.device_get(load_tree(file, like)[0]))
        replay.frames = facts["frames"]

    def forget_unlisted(self) -> None:
        # A damaged checkpoint may yet be restored, and nobody knows what it lists.
        with suppress(DamagedFile), writing(self._folder.path):
            listed = {
                self._file(*span)
                for file in self._folder.checkpoints().values()
                for span in load_facts(file)["replay"]["shards"]
            }
            for path in self._folder.replay_folder.glob("*.safetensors"):
                if _NAME.fullmatch(path.name) and path not in listed:
                    path.unlink()

    def _file(self, first: int, stop: int) -> Path:
        return self._folder.replay_folder / f"{first:012d}-{stop:012d}.safetensors"
