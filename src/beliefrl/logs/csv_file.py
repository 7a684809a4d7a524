"""CSV files as programs and spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from beliefrl.errors import UsageError
from beliefrl.logs.columns import HEADER_LINES, header_likeness
from beliefrl.logs.config import ColumnNames, DataConfig
from beliefrl.logs.source import Block, Source, without_blank_rows
from beliefrl.logs.table import LOGS_VERSION
from beliefrl.settings.files import decoded

_DELIMITERS, _CHUNK = ",;\t| ", 1 << 22
_FORMULA = r"^('*[=+@-].*\D)"
_NUMBERS_ONLY = re.compile(r"[-+\d\s.,;|eE]+")


def open_csv(path: Path, config: DataConfig) -> Source:
    encoding, notes = config.encoding or decoded(_sample(path)).original_encoding or "utf-8", []
    remedy = "Save it as CSV UTF-8, or give its encoding with --data.encoding."
    try:
        with _text(path, encoding) as file:
            lines = [file.readline(_CHUNK).lstrip("\ufeff") for _ in range(HEADER_LINES)]
            chunks = iter(lambda: file.read(_CHUNK), "")
            most_rows = len(lines) + 1 + sum(chunk.count("\n") for chunk in chunks)
    except UnicodeError:
        raise UsageError(f"{path} is not text in {config.encoding or 'UTF-8'}. {remedy}") from None
    except LookupError:
        raise UsageError(f"Unknown data.encoding {encoding!r}. Give one such as cp1251.") from None
    if not encoding.startswith("utf") and config.encoding is None:
        notes.append(
            f"{path} is not Unicode, so it is read as Western European. Do names look wrong? "
            + remedy
        )
    if not "".join(lines).strip():
        raise UsageError(f"{path} is empty.")
    if "\0" in "".join(lines):
        raise UsageError(f"{path} is not text. Save it as CSV, or give it its format's suffix.")
    if len(lines[0]) >= _CHUNK - 1:
        raise UsageError(f"{path} has no line break in its first {_CHUNK:,} characters.")
    header, above, delimiter = _find_header(lines, config.columns)
    first = next((x for line in lines[above:] if any(x := _cells(line, delimiter))), header)
    # Some programs end each row but the header with a delimiter, and some the header alone.
    if not "".join(header[len(first) :] + first[len(header) :]).strip():
        header = (header + [""] * len(first))[: len(first)]
    block = _CHUNK
    if most_rows * max(map(len, lines)) > 16 * _CHUNK:
        # Arrow holds 32 blocks at once, and each must have room for a row.
        block = max(_CHUNK // 8, 16 * max(map(len, lines)))
    lined_up = delimiter == " " and any(re.search(r"^ |  | $", x) for x in lines[above:])
    reader = _Rows(path, encoding, delimiter, header, above, block, lined_up)
    return Source(
        name=str(path),
        header=header,
        most_rows=most_rows,
        blocks=reader.blocks,
        notes=notes,
        usual_decimal={";": ",", ",": ".", " ": "."}.get(delimiter, ""),
        escapes_names=True,
    )


def write_csv(path: Path, batches: Iterator[Any], continuing: bool) -> None:
    """With a BOM, without which spreadsheets misread names in other scripts."""
    with path.open("wb") as file:
        file.write("\ufeff".encode())
        for number, batch in enumerate(batches):
            # An apostrophe keeps a spreadsheet from running a name as a formula.
            task = pc.replace_substring_regex(batch["task"], _FORMULA, r"'\1")
            batch = batch.set_column(0, "task", task)
            batch = batch.append_column("format_version", np.full(len(batch), LOGS_VERSION))
            if continuing:
                batch = batch.append_column("continuing_job", np.ones(len(batch), bool))
            options = pyarrow.csv.WriteOptions(include_header=number == 0)
            pyarrow.csv.write_csv(batch, file, options)


def unescaped(name: str) -> str:
    return name[1:] if name[0] == "'" and re.match(_FORMULA, name[1:]) else name


def _bytes(path: Path) -> Any:
    packed = path.suffix.lower() == ".gz"
    return pa.input_stream(path, compression="gzip" if packed else "detect")


def _text(path: Path, encoding: str) -> IO[str]:
    return io.TextIOWrapper(_bytes(path), encoding)


def _sample(path: Path) -> bytes:
    """The first part that is not ASCII, which may come late, ending on a whole character."""
    with _bytes(path) as file:
        chunks = itertools.chain(
            [first := file.read(1 << 16)], iter(lambda: file.read(1 << 16), b"")
        )
        part = next((x for x in chunks if not x.isascii()), first)
        return part + b"".join(_until_ascii(file)) if not part[-1:].isascii() else part


def _until_ascii(file: Any) -> Iterator[bytes]:
    while unit := file.read(4):
        yield unit
        if unit[-1:].isascii():
            return


def _find_header(lines: list[str], names: ColumnNames) -> tuple[list[str], int, str]:
    """(the names, the lines above the data, the data's delimiter)

    The header is the line that gives the most known columns. A table of numbers alone has none.
    """

    def cells(line: int, delimiter: str) -> list[str]:
        # numpy.savetxt marks its header as a comment.
        return _cells(re.sub(r"^# ?(?=[^\W\d]|\")", "", lines[line]), delimiter)

    def likeness(candidate: tuple[int, str]) -> tuple[int, bool, int]:
        roles, words = header_likeness(cells(*candidate), names)
        return roles, words > 1 and candidate[1] != " ", words

    if all(_NUMBERS_ONLY.fullmatch(line) for line in lines if line):
        delimiter = next((x for x in ";\t|, " if x in lines[0].strip()), ",")
        return [f"column_{x + 1}" for x in range(len(cells(0, delimiter)))], 0, delimiter
    # A folder may have thousands of files, whose header is mostly their first line.
    line, delimiter = max(itertools.product([0], _DELIMITERS), key=likeness)
    if (
        likeness((0, delimiter))[0] < 2
        or len(cells(0, delimiter)) != len(cells(1, delimiter))
        or (delimiter == " " and not _NUMBERS_ONLY.fullmatch(lines[1]))
    ):
        line, delimiter = max(itertools.product(range(len(lines)), _DELIMITERS), key=likeness)
    header, below = cells(line, delimiter), next(filter(str.strip, lines[line + 1 :]), "")
    # numpy.savetxt takes its header as free text, which may have another delimiter than the rows.
    if delimiter not in below and _NUMBERS_ONLY.fullmatch(below):
        delimiter = next(
            (x for x in _DELIMITERS if len(_cells(below, x)) == len(header)), delimiter
        )
    return header, line + 1, delimiter


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        line = line.strip() if delimiter == " " else line
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


class _SingleSpaces(io.RawIOBase):
    """A text whose columns are lined up with spaces, as UTF-8 with one space between them."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._rest = file, b""

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        while len(self._rest) < size and (lines := self._file.readlines(size)):
            self._rest += "".join([" ".join(line.split()) + "\n" for line in lines]).encode()
        part, self._rest = self._rest[:size], self._rest[size:]
        return part

    def close(self) -> None:
        self._file.close()
        super().close()


class _Rows:
    def __init__(
        self,
        path: Path,
        encoding: str,
        delimiter: str,
        header: list[str],
        above: int,
        block: int,
        lined_up: bool,
    ) -> None:
        self._path, self._encoding, self._delimiter = path, encoding, delimiter
        self._header, self._above, self._block = header, above, block
        self._lined_up = lined_up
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
                columns = {position: batch.column(position) for position in positions}
                yield without_blank_rows((numbers, columns), self._header)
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
        encoding = re.sub("[-_]sig$", "", self._encoding)
        lined_up = self._lined_up
        return pyarrow.csv.open_csv(
            _SingleSpaces(_text(self._path, self._encoding)) if lined_up else _bytes(self._path),
            pyarrow.csv.ReadOptions(
                skip_rows=self._above,
                column_names=columns,
                encoding="utf-8" if lined_up else encoding,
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
