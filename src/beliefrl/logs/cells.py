"""From a column as it was saved to numbers, flags or names."""

import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from beliefrl.errors import UsageError

Where = Callable[[int], str]
"""The file, row and column of a cell, from its position in the block."""
# Spreadsheets write these in their user's language.
_TRUE = {"true", "t", "yes", "y", "1", "1.0", "1,0", "wahr", "vrai", "verdadero", "vero", "waar"}
_FALSE = {"false", "f", "no", "n", "0", "0.0", "0,0", "falsch", "faux", "falso", "onwaar"}
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_MARKS = {"point": ".", "comma": ","}


def names(column: Any, where: Where) -> tuple[list[str], Int[np.ndarray, " row"]]:
    """The distinct texts of a column, and which of them each row holds."""
    encoded = pc.dictionary_encode(_decoded(column), null_encoding="encode")
    texts = [_text(value) for value in encoded.dictionary.to_pylist()]
    codes = encoded.indices.to_numpy()
    if "" in texts:
        raise UsageError(f"{where(int(np.argmax(codes == texts.index(''))))} is empty. Fill it in.")
    return texts, codes


def choice(column: Any, where: Where, yes: set[str], no: set[str], wanted: str) -> Any:
    texts, codes = names(column, where)
    for code, text in enumerate(texts):
        if text.casefold() not in yes | no:
            raise UsageError(f"{where(int(np.argmax(codes == code)))} is {text!r}, not {wanted}.")
    return np.array([text.casefold() in yes for text in texts], bool)[codes]


def flags(column: Any, where: Where) -> Bool[np.ndarray, " row"]:
    return choice(column, where, _TRUE, _FALSE, "true or false")


def seconds(column: Any) -> Any:
    """Dates and times, also as ISO text, in seconds. Anything else is left as it is."""
    column = _decoded(column)
    if pa.types.is_duration(column.type):
        return pc.cast(column, pa.int64())
    if pa.types.is_temporal(column.type) or pa.types.is_string(column.type):
        for zone in (None, "UTC"):
            with suppress(pa.ArrowException):
                # Arrow takes long to fail on a whole column of numbers.
                pc.cast(column[:1], pa.timestamp("ns", zone))
                time = pc.cast(column, pa.timestamp("ns", zone))
                return pc.divide(pc.cast(pc.cast(time, pa.int64()), "float64", False), 1e9)
    return column


class Numbers:
    """Reads the numbers of one file, which must all use the same decimal mark."""

    def __init__(self, decimal: str, usual: str) -> None:
        """`usual` is the mark that goes with the file's delimiter."""
        self._given, self._usual = _MARKS.get(decimal), usual
        self._first: dict[str, str] = {}
        self._certain = False

    def read(
        self, column: Any, where: Where, wanted: str = "a finite number"
    ) -> Float[np.ndarray, " row"]:
        column = _decoded(column)
        try:
            textual = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
            parsed = self._parse(column, where) if textual else pc.cast(column, "float64", False)
        except pa.ArrowException:
            raise UsageError(f"{where(0)} holds {column.type}, not numbers.") from None
        values = parsed.to_numpy(zero_copy_only=False)
        if not (usable := np.abs(values) <= np.finfo(np.float32).max).all():
            row = int(np.argmin(usable))
            cell = column[row].as_py()
            found = "empty" if cell is None or not str(cell).strip() else repr(cell)
            raise UsageError(f"{where(row)} is {found}, not {wanted}. Correct it.")
        return values

    def finish(self) -> None:
        for mark, example in self._first.items():
            if mark != self._usual and not self._certain:
                raise UsageError(
                    f"{example}, where {mark!r} may mark decimals or thousands. "
                    "Give the decimal mark with --data.decimal point or comma."
                )

    def _parse(self, column: Any, where: Where) -> Any:
        if "." in self._first and (self._certain or self._usual == "."):
            # Plain numbers have nothing more to show, and are much faster to read.
            with suppress(pa.ArrowInvalid):
                return pc.cast(column, "float64")
        text = pc.utf8_trim_whitespace(column)
        if not pc.all(pc.string_is_ascii(text)).as_py():
            text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\N{MINUS SIGN}", "-")
        for mark, other in ((".", ","), (",", ".")):
            grouping = rf"^[+-]?[1-9]\d{{0,2}}([{other} '’]\d{{3}})+"
            if self._given == mark:
                text = _ungrouped(text, grouping + rf"([{mark}]\d*)?$", other)
            elif self._given is None and _any(pc.match_substring(text, other)):
                text = _ungrouped(text, grouping + rf"[{mark}]\d*$", other)
        if self._given is None:
            self._note_marks(text, where)
        elif _any(stray := pc.match_substring(text, "," if self._given == "." else ".")):
            text = pc.if_else(stray, "", text)
        text = pc.replace_substring(text, ",", ".")
        try:
            return pc.cast(text, "float64")
        except pa.ArrowInvalid:
            text = _ungrouped(text, r"^[+-]?[1-9]\d{0,2}([ '’]\d{3})+(\.\d*)?$", "")
            return pc.cast(
                pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None), "float64"
            )

    def _note_marks(self, text: Any, where: Where) -> None:
        for mark in ".,":
            if mark in self._first and (self._certain or mark == self._usual):
                continue
            if not _any(pc.match_substring(text, mark)):
                continue
            marked = pc.match_substring_regex(text, rf"^[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$")
            if _any(marked):
                row = pc.index(marked, True).as_py()
                self._first.setdefault(mark, f"{where(row)} is {text[row].as_py()!r}")
                grouped = pc.match_substring_regex(text, rf"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
                self._certain |= _any(pc.and_not(marked, grouped))
        if len(self._first) > 1:
            raise UsageError(
                f"{self._first['.']}, but {self._first[',']}. Use one decimal mark, or give it "
                "with --data.decimal point or comma if the other groups thousands."
            )


def _ungrouped(text: Any, pattern: str, mark: str) -> Any:
    grouped = pc.match_substring_regex(text, pattern)
    if not _any(grouped):
        return text
    return pc.if_else(grouped, pc.replace_substring_regex(text, f"[{mark} '’]", ""), text)


def _any(mask: Any) -> bool:
    return bool(pc.any(mask).as_py())


def _decoded(column: Any) -> Any:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _text(value: Any) -> str:
    if value is None or value != value or value in ("NaN", "nan"):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    # After a space, a CSV reader does not see the quotation marks as such.
    quoted = text.startswith(' "') and text.endswith('"')
    return (text[2:-1] if quoted else text).strip()
