"""An evaluation as files: a table of the classes, and arrays with a row for each trial."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from beliefrl.envs.spec import Split
from beliefrl.evaluation.scoring import Scored
from beliefrl.store.files import write_atomically

SCORES_VERSION = 1
_COLUMNS = ("trials", "episode_return", "success", "final_return", "final_success")


def write_scores(folder: Path, scored: Mapping[Split, Scored], protocol: str, frames: int) -> None:
    tables = [
        result.table | {"split": np.full(result.evaluation.trials, split)}
        for split, result in scored.items()
    ]
    arrays = jax.tree.map(lambda *parts: np.concatenate(parts), *tables)
    content = io.BytesIO()
    np.savez(content, format_version=SCORES_VERSION, protocol=protocol, frames=frames, **arrays)
    write_atomically(folder / "trials.npz", content.getvalue())
    rows = [
        [
            score.split,
            as_text(score.name),
            *(getattr(score, x) for x in _COLUMNS),
            protocol,
            frames,
        ]
        for result in scored.values()
        for score in result.evaluation.classes or ()
    ]
    if rows:
        text = io.StringIO()
        header = ["split", "class", *_COLUMNS, "protocol", "frames"]
        csv.writer(text, lineterminator="\n").writerows([header, *rows])
        write_atomically(folder / "classes.csv", text.getvalue().encode())


def as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
