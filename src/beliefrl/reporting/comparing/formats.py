"""One table as CSV, Markdown, LaTeX and aligned text. Names stay text in each."""

import csv
import io
import re
from collections.abc import Callable
from typing import NamedTuple

from beliefrl.reporting.comparing.statistics import Estimate
from beliefrl.store.score_files import as_text
from beliefrl.text import aligned

Cell = str | int | float | Estimate | None
# In LaTeX, a column with more characters than this would run off the page.
_WRAPPED = 60
_LATEX = {
    **{character: rf"\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
}


class Table(NamedTuple):
    name: str
    title: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]

    def texts(self, escape: Callable[[str], str] = str) -> list[list[str]]:
        """The header, and then the rows."""
        return [
            [_text(cell, escape) for cell in row] for row in [list[Cell](self.header), *self.rows]
        ]

    def as_csv(self) -> str:
        """At full precision, with an interval's ends in columns of their own."""
        wide = [
            any(isinstance(row[i], Estimate) for row in self.rows) for i in range(len(self.header))
        ]

        def spread(cell: Cell, is_wide: bool) -> list[object]:
            if isinstance(cell, Estimate):
                return [*map(float, cell)]
            return [as_text(cell) if isinstance(cell, str) else cell, *[None, None] * is_wide]

        names = [name.lower().replace(" ", "_") for name in self.header]
        header = [
            x + end
            for x, w in zip(names, wide, strict=True)
            for end in ("", "_low", "_high")[: 1 + 2 * w]
        ]
        rows = [
            [x for pair in zip(row, wide, strict=True) for x in spread(*pair)] for row in self.rows
        ]
        content = io.StringIO()
        csv.writer(content, lineterminator="\n").writerows([header, *rows])
        return content.getvalue()

    def as_markdown(self) -> str:
        header, *rows = self.texts(lambda text: re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text))
        return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])

    def as_latex(self) -> str:
        """Needs the booktabs package."""

        def escape(text: str) -> str:
            return re.sub(r"-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))

        header, *rows = self.texts(escape)
        for texts, cells in zip(rows, self.rows, strict=True):
            texts[:] = [
                text if isinstance(cell, str) else re.sub(r"(?<!e)-", "$-$", text)
                for text, cell in zip(texts, cells, strict=True)
            ]
        lines = [" & ".join(row) + r" \\" for row in (header, *rows)]
        kinds = [
            r"p{0.25\linewidth}" if max(map(len, column)) > _WRAPPED else "l" if is_text else "r"
            for column, is_text in zip(zip(*self.texts(), strict=True), self._is_text, strict=True)
        ]
        opening = rf"\begin{{tabular}}{{{''.join(kinds)}}}"
        body = [r"\toprule", lines[0], r"\midrule", *lines[1:], r"\bottomrule"]
        return "\n".join([opening, *body, r"\end{tabular}", ""])

    def as_lines(self) -> str:
        return aligned(self.texts(), self._is_text)

    @property
    def _is_text(self) -> list[bool]:
        return [any(isinstance(x, str) for x in column) for column in zip(*self.rows, strict=True)]


def _text(cell: Cell, escape: Callable[[str], str]) -> str:
    if isinstance(cell, str):
        return escape(" ".join(cell.split()))
    if isinstance(cell, Estimate):
        return "{} ({} to {})".format(*(_number(float(x)) for x in cell))
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else _number(cell)


def _number(value: float) -> str:
    size = abs(value)
    if 0 < size < 0.001:
        return f"{value:.1e}"
    return f"{value:,.{3 if size < 10 else 2 if size < 100 else 1 if size < 1000 else 0}f}"
