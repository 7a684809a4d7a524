"""Pieces of the page. All text is escaped here."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources
from pathlib import Path

from beliefrl.reporting.drawing import Picture, as_png
from beliefrl.store.files import write_atomically


def write_page(path: Path, title: str, body: Iterable[str]) -> None:
    css = resources.files("beliefrl.reporting").joinpath("page.css").read_text()
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{css}</style></head>'
        f"<body><h1>{escape(title)}</h1>\n" + "\n".join(body) + "\n</body></html>\n"
    )
    write_atomically(path, page.encode(errors="replace"))


def picture(shown: Picture | None) -> str:
    return "" if shown is None else image(shown.title, as_png(shown.figure), shown.caption)


def image(title: str, content: bytes, caption: str, format: str = "png") -> str:
    """A figure with the image embedded. A GIF is styled as a video."""
    title, kind = escape(title), "video" if format == "gif" else "plot"
    source = f"data:image/{format};base64,{base64.b64encode(content).decode()}"
    return (
        f'<h2>{title}</h2><figure><img class="{kind}" alt="{title}" src="{source}">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    lines = [row("th", header), *(row("td", cells) for cells in rows)]
    return '<div class="table"><table>' + "".join(lines) + "</table></div>"


def items(texts: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{escape(text)}</li>" for text in texts) + "</ul>"


def note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'
