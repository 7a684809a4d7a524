"""A comparison's page, and beside it a folder with its figures and tables."""

import io
import warnings
from html import escape
from pathlib import Path
from typing import Any

from beliefrl.reporting import html
from beliefrl.reporting.comparing.figures import Figures
from beliefrl.reporting.comparing.formats import Table
from beliefrl.reporting.comparing.scores import Comparison
from beliefrl.reporting.comparing.tables import all_tables
from beliefrl.reporting.drawing import Picture, style
from beliefrl.store.files import write_atomically, writing
from beliefrl.store.outcomes import Results

_OPEN_ROWS = 40
_SAVING: dict[str, dict[str, Any]] = {
    "png": {"dpi": 200, "metadata": {"Software": None}},
    "pdf": {"metadata": {"CreationDate": None}},
}
_FIGURES = ("aggregates", "profiles", "improvement", "curves")
_TABLES = ("aggregates", "returns", "improvement", "scales", "distilled", "certificates", "search")


def write_comparison(results: Results, page: Path) -> str:
    """Returns the main tables as text."""
    compared, folder = Comparison(results), page.with_suffix("")
    tables, files = all_tables(compared), {}
    for name, table in tables.items():
        # Without a byte order mark, Excel misreads names that are not ASCII.
        text = table.as_csv()
        files[f"{name}.csv"] = text.encode("ascii" if text.isascii() else "utf-8-sig", "replace")
        files[f"{name}.md"] = table.as_markdown().encode(errors="replace")
        files[f"{name}.tex"] = table.as_latex().encode(errors="replace")
    body = [html.items(compared.caveats)]
    if results.failures:
        body += ["<h2>Failed runs</h2>", html.table(("Run", "Reason"), results.failures.items())]
    with style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        for name, picture in Figures(compared).all().items():
            files |= {f"{name}.{kind}": _saved(picture, kind) for kind in _SAVING}
            body.append(html.image(picture.title, files[f"{name}.png"], picture.caption))
    body += map(_shown, tables.values())
    _replace_files(folder, files)
    html.write_page(page, _title(compared), body)
    shown = [
        tables[name].as_lines() for name in ("returns", "aggregates", "distilled") if name in tables
    ]
    return "\n\n".join([*shown, *compared.caveats])


def _title(compared: Comparison) -> str:
    def named(names: list[str], kind: str) -> str:
        return ", ".join(names) if 0 < len(names) <= 4 else f"{len(names)} {kind}"

    runs = len(compared.results.outcomes)
    title = f"{named(compared.methods, 'methods')} on {named(compared.envs, 'environments')}"
    return f"{title}: {runs:,} run{'s' * (runs != 1)}" if runs else "No run has finished"


def _saved(picture: Picture, kind: str) -> bytes:
    content = io.BytesIO()
    picture.figure.savefig(content, format=kind, **_SAVING[kind])
    # The layout is the slow part, and one serves both formats.
    picture.figure.set_layout_engine("none")
    return content.getvalue()


def _shown(table: Table) -> str:
    header, *rows = table.texts()
    content = html.table(header, rows) + html.note(table.caption)
    if len(rows) > _OPEN_ROWS or table.name == "runs":
        return f"<details><summary>{escape(table.title)}</summary>{content}</details>"
    return f"<h2>{escape(table.title)}</h2>{content}"


def _replace_files(folder: Path, files: dict[str, bytes]) -> None:
    ours = [f"{name}.{kind}" for name in _FIGURES for kind in _SAVING]
    ours += [f"{name}.{kind}" for name in (*_TABLES, "runs") for kind in ("csv", "md", "tex")]
    for name, content in files.items():
        write_atomically(folder / name, content)
    with writing(folder):
        for name in set(ours) - files.keys():
            (folder / name).unlink(missing_ok=True)
