"""The metrics again, in Weights & Biases."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from beliefrl.errors import warn
from beliefrl.importing import import_extra
from beliefrl.store.metrics import Row
from beliefrl.store.record import Record


class Tracker:
    """The run's folder is the record, so a failure here is only a warning."""

    def __init__(self, project: str, folder: Path, record: Record) -> None:
        library, self._run = import_extra("wandb", "wandb"), None
        asked = {"method": record.method, "env": record.env_label, "preset": record.preset}
        group = f"{Path(record.method).name} on {Path(record.env_label).name}"
        config = asked | {"seed": record.seed} | record.settings | record.env_settings
        id_file = folder / "wandb-id.txt"
        with self._warning_only():
            if not id_file.exists():
                id_file.write_text(uuid.uuid4().hex)
            self._run = library.init(
                project=project,
                id=id_file.read_text().strip(),
                resume="allow",
                reinit="create_new",
                name=f"{group}, seed {record.seed}",
                group=group[:128],
                config=config,
                dir=str(folder),
                settings=library.Settings(silent=True, console="off"),
            )

    def log(self, rows: list[Row]) -> None:
        with self._warning_only():
            for row in rows:
                if self._run is not None:
                    self._run.log(dict(row), step=int(row["frames"]))

    def close(self) -> None:
        with self._warning_only():
            if self._run is not None:
                self._run.finish()

    @contextmanager
    def _warning_only(self) -> Iterator[Any]:
        try:
            yield
        except Exception as error:
            self._run = None
            warn(f"Going on without Weights & Biases: {error}")
