"""A finite model in the explicit formats of Storm and PRISM.

The last state is added: it is labelled "init" and leads to the start states. Neither tool takes
negative rewards, so they are written as gains and costs.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.csv
from scipy import sparse

from beliefrl.verify.finite import FiniteModel
from beliefrl.verify.latent import LatentModel
from beliefrl.verify.properties import Property


def write_model(model: FiniteModel, folder: Path, name: str) -> None:
    """As `storm/NAME.*` and `prism/NAME.*`."""
    storm, prism = folder / "storm", folder / "prism"
    for each in (storm, prism):
        each.mkdir(exist_ok=True)
    start = sparse.csr_array(model.initial[None])
    moves = sparse.vstack([model.transitions, start], format="csr").tocoo()
    (rows, following), states, deciding = moves.coords, model.states + 1, model.choices > 1
    origin = [rows // model.choices, *[rows % model.choices] * deciding]
    sizes = [states, *[moves.shape[0]] * deciding]
    transitions = _lines(*origin, following, moves.data)
    _write(storm / f"{name}.tra", "mdp" if deciding else "dtmc", transitions)
    _write(prism / f"{name}.tra", _joined(*sizes, moves.nnz), transitions)
    del transitions
    for kind, sign in (("gains", 1), ("costs", -1)):
        amounts = np.append(np.maximum(sign * model.rewards, 0), 0)
        if deciding:
            paid = amounts[rows] > 0
            columns = [x[paid] for x in (*origin, following, amounts[rows])]
        else:
            columns = [np.flatnonzero(amounts), amounts[amounts > 0]]
        if count := len(columns[0]):
            lines, suffix = _lines(*columns), "trew" if deciding else "srew"
            _write(storm / f"{name}.{kind}.{suffix}", None, lines)
            _write(prism / f"{name}.{kind}.{suffix}", _joined(*sizes, count), lines)
    _write_labels(model, storm / f"{name}.lab", prism / f"{name}.lab")


def write_properties(properties: Sequence[Property], folder: Path) -> None:
    lines = ['// Rewritten for the extra first state, "init", which takes one step.']
    for asked in properties:
        lines += [f"// {'1 minus ' * asked.negated}{' '.join(asked.text.split())}"]
        lines += [f"{asked.after_init()};"]
    (folder / "properties.pctl").write_text("\n".join(lines) + "\n", encoding="utf-8")


def write_states(model: LatentModel, names: Sequence[str], file: Path) -> None:
    """What each state stands for. `names` has one for each bit of a code."""
    columns = {"state index": np.arange(model.chain.states)}
    columns |= {name: model.codes >> index & 1 for index, name in enumerate(names)}
    if model.remembered:
        own = names[: len(model.chain.labels) - 2]
        columns["path step"] = model.pasts >> len(own)
        columns |= {f"{name} has changed": model.pasts >> i & 1 for i, name in enumerate(own)}
    _write(file, ",".join(columns), _lines(*columns.values(), by=","))


def _write_labels(model: FiniteModel, storm: Path, prism: Path) -> None:
    names = ["init", "deadlock", *model.labels]
    table = np.column_stack([*model.labels.values()])
    kinds, kind_of = np.unique(table, axis=0, return_inverse=True)
    numbers = [np.flatnonzero(kind) + 2 for kind in kinds] + [np.array([0])]
    each = [*enumerate(kind_of.ravel().tolist()), (model.states, len(kinds))]
    by_name = [_joined(*(names[i] for i in x)) for x in numbers]
    by_number = [_joined(*x) for x in numbers]
    lines = (f"{state} {by_name[kind]}\n" for state, kind in each if by_name[kind])
    _write(storm, f"#DECLARATION\n{_joined(*names)}\n#END", "".join(lines).encode())
    lines = (f"{state}: {by_number[kind]}\n" for state, kind in each if by_number[kind])
    _write(prism, _joined(*(f'{i}="{x}"' for i, x in enumerate(names))), "".join(lines).encode())


def _joined(*words: object) -> str:
    return " ".join(map(str, words))


def _lines(*columns: Any, by: str = " ") -> Any:
    table = pyarrow.table({str(index): _formatted(x) for index, x in enumerate(columns)})
    sink = pyarrow.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(
        include_header=False, batch_size=2**14, delimiter=by, quoting_style="none"
    )
    pyarrow.csv.write_csv(table, sink, options)
    return sink.getvalue()


def _formatted(column: np.ndarray) -> Any:
    """Printing floats is slow and few of them differ, so each is printed once."""
    if column.dtype.kind != "f":
        return column
    encoded = pyarrow.array(column).dictionary_encode()
    return encoded.dictionary.cast(pyarrow.string()).take(encoded.indices)


def _write(path: Path, header: str | None, body: Any) -> None:
    with path.open("wb") as file:
        file.write(f"{header}\n".encode() if header else b"")
        file.write(body)
