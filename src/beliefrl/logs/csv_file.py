"""CSV files as programs and spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from beliefrl.errors import UsageError
from beliefrl.logs.columns import count_roles
from beliefrl.logs.config import ColumnNames, DataConfig
from beliefrl.logs.source import Block, Source
from beliefrl.logs.table import LOGS_VERSION
from beliefrl.settings.files import text_encoding

_DELIMITERS, _HEADER_LINES, _CHUNK = ",;\t|", 100, 1 << 22
_LETTER = re.compile(r"[^\W\d_eE]")
_FORMULA = r"^('*[=+@-].*\D)"


def open_csv(path: Path, config: DataConfig) -> Source:
    encoding, notes = config.encoding or text_encoding(path), []
    remedy = "Save it as CSV UTF-8, or give its encoding with --data.encoding."
    try:
        with path.open(encoding=encoding) as file:
            lines = [file.readline(_CHUNK) for _ in range(_HEADER_LINES)]
            chunks = iter(lambda: file.read(_CHUNK), "")
            most_rows = len(lines) + 1 + sum(chunk.count("\n") for chunk in chunks)
    except UnicodeError:
        raise UsageError(f"{path} is not text in {config.encoding or 'UTF-8'}. {remedy}") from None
    except LookupError:
        raise UsageError(f"Unknown data.encoding {encoding!r}. Give one such as cp1251.") from None
    if encoding == "cp1252" and config.encoding is None:
        notes.append(
            f"{path} is not Unicode, so it is read as Western European. Do names look wrong? "
            + remedy
        )
    if not "".join(lines).strip():
        raise UsageError(f"{path} is empty.")
    if "\0" in "".join(lines):
        raise UsageError(f"{path} is not text. Save it as CSV, or give it its format's suffix.")
    start, delimiter = _find_header(lines, config.columns)
    header = _cells(lines[start], delimiter)
    first = next((x for line in lines[start + 1 :] if any(x := _cells(line, delimiter))), header)
    # Some programs end each row but the header with a delimiter, and some the header alone.
    if not "".join(header[len(first) :] + first[len(header) :]).strip():
        header = (header + [""] * len(first))[: len(first)]
    block = _CHUNK
    if path.stat().st_size > 16 * _CHUNK:
        # Arrow holds 32 blocks at once, and each must have room for a row.
        block = max(_CHUNK // 8, 16 * max(map(len, lines)))
    reader = _Rows(path, encoding, delimiter, header, start + 1, block)
    return Source(
        name=str(path),
        header=header,
        most_rows=most_rows,
        blocks=reader.blocks,
        notes=notes,
        usual_decimal={";": ",", ",": "."}.get(delimiter, ""),
        escapes_names=True,
    )


def write_csv(path: Path, batches: Iterator[Any]) -> None:
    """With a BOM, without which spreadsheets misread names in other scripts."""
    with path.open("wb") as file:
        file.write("\ufeff".encode())
        for number, batch in enumerate(batches):
            # An apostrophe keeps a spreadsheet from running a name as a formula.
            task = pc.replace_substring_regex(batch["task"], _FORMULA, r"'\1")
            batch = batch.set_column(0, "task", task)
            batch = batch.append_column("format_version", np.full(len(batch), LOGS_VERSION))
            options = pyarrow.csv.WriteOptions(include_header=number == 0)
            pyarrow.csv.write_csv(batch, file, options)


def unescaped(name: str) -> str:
    return name[1:] if name[0] == "'" and re.match(_FORMULA, name[1:]) else name


def _find_header(lines: list[str], names: ColumnNames) -> tuple[int, str]:
    """The line and delimiter that give the most known columns; titles may stand above it."""

    def likeness(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = _cells(lines[candidate[0]], candidate[1])
        words = [cell for cell in cells if _LETTER.search(cell)]
        return count_roles(words, names), len(words)

    return max(itertools.product(range(len(lines)), _DELIMITERS), key=likeness)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


class _Rows:
    def __init__(
        self, path: Path, encoding: str, delimiter: str, header: list[str], above: int, block: int
    ) -> None:
        self._path, self._encoding, self._delimiter = path, encoding, delimiter
        self._header, self._above, self._block = header, above, block
        self._skipped: list[int] = []
        self._ragged: Any = None

    def blocks(self, positions: list[int]) -> Iterator[Block]:
        done = 0
        try:
            for batch in self._open():
                index, done = np.arange(done, done + len(batch)), done + len(batch)
                skipped = np.array(self._skipped) - self._above - np.arange(len(self._skipped)) - 1
                numbers = self._above + 1 + index + np.searchsorted(skipped, index, "right")
                self._require_closed_quotes(batch, numbers)
                batch = batch.select(positions)
                kept = self._holds_data(batch, positions)
                if not kept.all():
                    numbers, batch = numbers[kept], batch.filter(kept)
                yield numbers, dict(zip(positions, batch.columns, strict=True))
        except pa.ArrowInvalid as error:
            if (row := self._ragged) is not None:
                raise UsageError(
                    f"{self._path}, row {row.number}, has {row.actual_columns} cells, but the "
                    f"header has {row.expected_columns}. It begins {row.text[:60]!r}."
                ) from None
            if "straddl" in str(error):
                raise UsageError(
                    f"{self._path}, row {self._above + done + len(self._skipped) + 1}, opens a "
                    f"quotation that never closes, or is over {self._block / 1e6:.1f} MB long."
                ) from None
            if not re.search("Empty CSV|Could not skip initial", str(error)):
                raise

    def _open(self) -> Any:
        columns = [str(position) for position in range(len(self._header))]
        return pyarrow.csv.open_csv(
            self._path,
            pyarrow.csv.ReadOptions(
                skip_rows=self._above,
                column_names=columns,
                encoding=self._encoding.removesuffix("-sig"),
                use_threads=False,
                block_size=self._block,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter,
                ignore_empty_lines=False,
                newlines_in_values=True,
                invalid_row_handler=self._judge,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(columns, pa.string()),
            ),
        )

    def _judge(self, row: Any) -> str:
        text = row.text.strip(f' \t"\x1a\N{NO-BREAK SPACE}{self._delimiter}')
        if not text or (text.startswith("#") and row.actual_columns < row.expected_columns / 2):
            self._skipped.append(row.number)
            return "skip"
        self._ragged = self._ragged or row
        return "error"

    def _require_closed_quotes(self, batch: Any, numbers: Any) -> None:
        """A stray quotation mark makes one cell of all the rows up to the next."""
        delimiter = re.escape(self._delimiter)
        a_row = rf"[\r\n]([^\r\n{delimiter}]*{delimiter}){{{min(len(self._header) - 1, 6)}}}"
        for name, column in zip(self._header, batch.columns, strict=True):
            text = column.buffers()[2].to_pybytes() if len(column) else b""
            if b"\n" in text or b"\r" in text:
                swallowed = np.asarray(pc.match_substring_regex(column, a_row))
                if swallowed.any():
                    raise UsageError(
                        f"{self._path}, row {numbers[swallowed.argmax()]}, column {name.strip()} "
                        "opens a quotation that runs on over the rows below. Remove the mark."
                    )

    def _holds_data(self, batch: Any, positions: list[int]) -> Any:
        """False for blank rows, and for the header again where files were joined."""
        blank = repeated = np.ones(len(batch), bool)
        for position, column in zip(positions, batch.columns, strict=True):
            if blank.any() or repeated.any():
                text = pc.utf8_trim(column, ' \t"\ufeff\N{NO-BREAK SPACE}')
                blank = blank & np.asarray(pc.equal(text, ""))
                repeated = repeated & np.asarray(pc.equal(text, self._header[position].strip()))
        return ~(blank | repeated)
