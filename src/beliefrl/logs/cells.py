"""From a column as it was saved to numbers, flags or names."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from beliefrl.errors import UsageError

Where = Callable[[int], str]
"""The file, row and column of a cell, from its position in the block."""
# Spreadsheets write these in their user's language.
_YES = {"true", "yes", "on", "wahr", "vrai", "verdadero", "vero", "waar"}
_NO = {"false", "no", "off", "falsch", "faux", "falso", "onwaar"}
_TRUE, _FALSE = _YES | {"t", "y", "1"}, _NO | {"f", "n", "0"}
_GOOD, _BAD = ("good", "gut", "ok"), ("bad", "uncertain", "questionable", "schlecht", "unsicher")
_WHOLE = re.compile(r"[01][.,]0+")
_SAVETXT = re.compile(r"-?\d\.\d{6,}e[+-]\d\d")
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_MARKS = {"point": ".", "comma": ","}


def names(
    column: Any, where: Where, may_be_empty: Any = False
) -> tuple[list[str], Int[np.ndarray, " row"]]:
    """The distinct texts of a column, and which of them each row holds."""
    encoded = pc.dictionary_encode(decoded(column), null_encoding="encode")
    texts = [_text(value) for value in encoded.dictionary.to_pylist()]
    codes = encoded.indices.to_numpy()
    if "" in texts and (empty := np.equal(texts, "")[codes] > may_be_empty).any():
        raise UsageError(f"{where(int(empty.argmax()))} is empty. Fill it in.")
    return texts, codes


def choice(
    column: Any, where: Where, yes: set[str], no: set[str], wanted: str, may_be_empty: Any = False
) -> Bool[np.ndarray, " row"]:
    texts, codes = names(column, where, may_be_empty)
    words = [text[0] if _WHOLE.fullmatch(text) else text.casefold() for text in texts]
    for code, word in enumerate(words):
        if word and word not in yes | no:
            row = int(np.argmax(codes == code))
            raise UsageError(f"{where(row)} is {texts[code]!r}, not {wanted}.")
    return np.array([word in yes for word in words], bool)[codes]


def flags(column: Any, where: Where, may_be_empty: Any = False) -> Bool[np.ndarray, " row"]:
    return choice(column, where, _TRUE, _FALSE, "true or false", may_be_empty)


def bad_quality(column: Any, where: Where) -> tuple[Bool[np.ndarray, " row"], list[str]]:
    """Where a historian's mark is bad. Also a note on the first that is neither good nor bad."""
    texts, codes = names(column, where, may_be_empty=True)
    bad = np.array([x.casefold().startswith(_BAD) for x in texts])
    odd = ~bad & [not x.casefold().startswith(_GOOD) and x != "" for x in texts]
    note = (
        f"{described(column, int(odd[codes].argmax()), where)}, neither Good nor Bad. Such rows "
        "are kept, so remove any that are bad."
    )
    return bad[codes], [note] * bool(odd.any())


def described(column: Any, row: int, where: Where) -> str:
    cell = decoded(column)[row].as_py()
    return f"{where(row)} is {'empty' if cell is None or not str(cell).strip() else repr(cell)}"


def require_finite(values: Any, column: Any, where: Where, wanted: str = "a finite number") -> None:
    if (wrong := np.isnan(values)).any():
        cell = described(column, int(wrong.argmax()), where)
        raise UsageError(f"{cell}, not {wanted}. Correct it.")


def are_empty(column: Any) -> Bool[np.ndarray, " row"]:
    if is_text(column := decoded(column)):
        column = pc.if_else(
            pc.match_substring_regex(column, r"(?i)^\s*(nan|na|null|none)?\s*$"), None, column
        )
    return np.asarray(pc.is_null(column, nan_is_null=True))


def are_words(column: Any) -> Bool[np.ndarray, " row"]:
    """True for text that does not begin as a number or a date does."""
    if not is_text(column := decoded(column)):
        return np.zeros(len(column), bool)
    return ~np.asarray(pc.match_substring_regex(column, r"^\W*\d[^/]*(/\d.*)?$").fill_null(False))


@dataclass
class Precision:
    """What float32 does to a column."""

    low: float = np.inf
    high: float = -np.inf
    error: float = 0.0

    def add(self, values: Float[np.ndarray, " row"]) -> None:
        self.low, self.high = values.min(initial=self.low), values.max(initial=self.high)
        self.error = np.abs(values - values.astype(np.float32)).max(initial=self.error)

    @property
    def is_lost(self) -> bool:
        spread = self.high - self.low
        # A counter's steps are lost although its range is wide.
        is_counter = self.error >= 1 and spread < self.low
        return spread > 1e-10 * abs(self.high) and (self.error > 0.01 * spread or is_counter)


class Numbers:
    """Reads the numbers of one file, which must all use the same decimal mark."""

    def __init__(self, decimal: str, usual: str) -> None:
        """`usual` is the mark that goes with the file's delimiter."""
        self._given, self._usual = _MARKS.get(decimal), usual
        self._first: dict[str, str] = {}
        self._certain = False

    def read(self, column: Any, where: Where) -> Float[np.ndarray, " row"]:
        require_finite(values := self.parse(column, where), column, where)
        return values

    def parse(self, column: Any, where: Where) -> Float[np.ndarray, " row"]:
        """NaN for a cell that float32 cannot hold, or that is no number."""
        column = decoded(column)
        try:
            parsed = (
                self._parse(column, where) if is_text(column) else pc.cast(column, "float64", False)
            )
        except pa.ArrowException:
            raise UsageError(f"{where(0)} holds {column.type}, not numbers.") from None
        values = parsed.to_numpy(zero_copy_only=False)
        return np.where(np.abs(values) <= np.finfo(np.float32).max, values, np.nan)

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
        has_words = {str(x).casefold() for x in text[:16].to_pylist()} & (_YES | _NO)
        if has_words and not _any(pc.match_substring_regex(text, r"^[+-]?([2-9]|\d*[.,\d]\d+)$")):
            return _zeros_and_ones(text)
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


def _zeros_and_ones(text: Any) -> Any:
    words = pa.array([*_NO, "0", *_YES, "1"])
    return pc.cast(pc.greater(pc.index_in(pc.utf8_lower(text), words), len(_NO)), "float64")


def _ungrouped(text: Any, pattern: str, mark: str) -> Any:
    grouped = pc.match_substring_regex(text, pattern)
    if not _any(grouped):
        return text
    return pc.if_else(grouped, pc.replace_substring_regex(text, f"[{mark} '’]", ""), text)


def _any(mask: Any) -> bool:
    return bool(pc.any(mask).as_py())


def decoded(column: Any) -> Any:
    """With text of any of Arrow's types as plain strings."""
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    is_other_text = column.type in (pa.large_string(), pa.string_view())
    is_bytes = column.type in (pa.binary(), pa.large_binary(), pa.binary_view())
    with suppress(pa.ArrowInvalid):
        return pc.cast(column, pa.string()) if is_other_text or is_bytes else column
    return column


def is_text(column: Any) -> bool:
    return pa.types.is_string(column.type)


def _text(value: Any) -> str:
    if value is None or value != value or value in ("NaN", "nan"):
        return ""
    if isinstance(value, str) and _SAVETXT.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    # Escapes keep names in another encoding apart.
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    # After a space, a CSV reader does not see the quotation marks as such.
    quoted = text.startswith(' "') and text.endswith('"')
    return (text[2:-1] if quoted else text).strip()
