"""Checking properties with Storm (Hensel et al., 2022), on the very files that are exported."""

import importlib.metadata
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from beliefrl.errors import TrainingError
from beliefrl.importing import import_extra
from beliefrl.verify.properties import Property


def storm_version() -> str:
    import_extra("stormpy", "storm")
    return f"Storm (stormpy {importlib.metadata.version('stormpy')})"


def probabilities(folder: Path, name: str, properties: Sequence[Property]) -> list[float]:
    stormpy, files = import_extra("stormpy", "storm"), folder / "storm"
    found = []
    try:
        with _logging_to_stderr():
            model = stormpy.build_model_from_explicit(files / f"{name}.tra", files / f"{name}.lab")
            # stormpy's default brackets each value by iteration, which stalls if mixing is slow.
            equations = stormpy.Environment()
            for asked in properties:
                formula = stormpy.parse_property(asked.after_init())
                result = stormpy.model_checking(model, formula, environment=equations)
                reached = min(max(float(result.get_value(model.nr_states - 1)), 0.0), 1.0)
                found.append(1 - reached if asked.negated else reached)
    except (RuntimeError, stormpy.exceptions.StormError) as error:
        raise TrainingError(f"Storm failed: {error} Try --solver builtin.") from error
    return found


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Storm writes its warnings to standard output, where they would break the JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
