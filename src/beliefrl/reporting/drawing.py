"""What all figures share. They never touch pyplot, so the user's own figures are left alone."""

import io
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

WIDTH = 10.0
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f3c8d", "#555555")
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    # Names come from users: a dollar sign is not mathematics.
    "text.parse_math": False,
    "text.usetex": False,
    # Publishers refuse the default Type 3 fonts.
    "pdf.fonttype": 42,
}


class Picture(NamedTuple):
    title: str
    caption: str
    figure: Figure


def style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def shared_legend(figure: Figure) -> None:
    """Below a figure with a constrained layout, with each label of its panels once."""
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    handles = {label: handle for each in pairs for handle, label in each}
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5)


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=140, metadata={"Software": None})
    return buffer.getvalue()
