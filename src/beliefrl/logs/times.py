"""Dates and times as historians and spreadsheets write them, in seconds."""

import calendar
import datetime
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float

from beliefrl.errors import UsageError
from beliefrl.logs.cells import decoded, is_text

DAY = 86_400
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DATE = r"\d{1,4}[-./ ](?:\d{1,2}|[A-Za-z]{3})[-./ ]\d{1,4}"
_CLOCK = r"(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d(?:[.,]\d+)?))?[\pZ]?(?P<half>[AaPp][Mm])?"
_ZONE = r" ?(?:Z|UTC|GMT)?(?:(?P<zh>[+-]\d\d):?(?P<zm>\d\d)?)?"
_TIME = rf"^(?:(?P<days>\d+) days?)?(?P<date>{_DATE})?[T, ]*(?:{_CLOCK}{_ZONE})?$"
_OTHER_FORMS = (
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)[T ]?(\d\d)(\d\d)(\d\d)$", r"\1-\2-\3 \4:\5:\6"),
    (r"^([A-Za-z]{3})[a-z]*\.? (\d\d?),? (\d{4})", r"\2 \1 \3"),
)
_ORDERS = ("day_first", "month_first")


class Times:
    """Reads a column a block at a time. Whether the day or the month comes first may show only in
    a later block, so dates are looked up at the end."""

    def __init__(self, order: str) -> None:
        self._order = order
        self._dates: dict[str, int] = {"": 0}
        self._dated: list[tuple[slice, Any]] = []
        self.had_dates = False
        """Whether the last column did, and not only times of day."""
        self.found = False
        """Whether there were any times, and not only numbers."""

    def read(self, column: Any, rows: slice) -> Float[np.ndarray, " row"] | None:
        """None if it holds no times, and NaN for a cell that is none. `finish` adds the dates."""
        column, self.had_dates = decoded(column), False
        if is_text(column):
            column = pc.utf8_trim(column, ' \t"\N{NO-BREAK SPACE}')
            column = pc.if_else(pc.equal(column, ""), None, column)
            for pattern, usual in _OTHER_FORMS:
                if pc.any(pc.match_substring_regex(column[:16], pattern)).as_py():
                    column = pc.replace_substring_regex(column, pattern, usual)
            if not pc.any(pc.match_substring_regex(column[:16], rf"^{_DATE}|\d:\d\d")).as_py():
                return None
        elif not pa.types.is_temporal(column.type):
            return None
        self.found = True
        if pa.types.is_time(column.type):
            column = pc.cast(column, pa.string())
        kinds = [pa.duration("ns"), pa.timestamp("ns"), pa.timestamp("ns", "UTC")]
        for kind in kinds[:1] if pa.types.is_duration(column.type) else kinds[1:]:
            with suppress(pa.ArrowException):
                # Arrow takes long to fail on a whole column.
                pc.cast(column[:1], kind)
                nanoseconds = pc.cast(pc.cast(column, kind), pa.int64())
                self.had_dates = pa.types.is_timestamp(kind)
                return _numbers(nanoseconds) / 1e9
        return self._parse(pc.cast(column, pa.string()), rows)

    def finish(self, seconds: Float[np.ndarray, " row"], about: str) -> None:
        days = self._days(about)
        for rows, codes in self._dated:
            seconds[rows] += DAY * days[codes]
        self._dated.clear()

    def _parse(self, text: Any, rows: slice) -> Float[np.ndarray, " row"]:
        parts = pc.extract_regex(text, _TIME)

        def number(name: str) -> Any:
            cells = pc.replace_substring(pc.replace_substring(parts.field(name), ",", "."), "+", "")
            return _numbers(pc.if_else(pc.equal(cells, ""), "0", cells))

        hours, half = number("h"), pc.ascii_lower(parts.field("half"))
        is_am, is_pm = (np.asarray(pc.equal(half, x).fill_null(False)) for x in ("am", "pm"))
        hours = np.where(is_am | is_pm, hours % 12 + 12 * is_pm, hours)
        zone = 60 * (ahead := number("zh")) + np.copysign(number("zm"), ahead)
        seconds = 60 * (60 * hours + number("m") - zone) + number("s")
        dates = pc.dictionary_encode(parts.field("date").fill_null(""))
        known = [self._dates.setdefault(x, len(self._dates)) for x in dates.dictionary.to_pylist()]
        codes = np.array(known, np.min_scalar_type(len(self._dates)))[dates.indices.to_numpy()]
        self._dated.append((rows, codes))
        self.had_dates, seconds = bool(codes.any()), seconds + DAY * number("days")
        return np.where(np.asarray(parts.is_valid()), seconds, np.nan)

    def _days(self, about: str) -> Float[np.ndarray, " date"]:
        """NaN for a date that does not exist."""
        orders = _ORDERS if self._order == "auto" else [self._order]
        readings = [np.array([_day(text, order) for text in self._dates]) for order in orders]
        first, *other = sorted(readings, key=lambda days: np.isnan(days).sum())
        if other and not np.isnan(other[0]).any() and _course(first[1:]) != _course(other[0][1:]):
            example = list(self._dates)[int((first != other[0]).argmax())]
            raise UsageError(
                f"{about} has dates such as {example}, in which the day or the month may come "
                "first. Say which, with --data.dates day_first or month_first."
            )
        return first


def in_time_order(names: Iterable[str], order: str, about: str) -> list[str] | None:
    """None unless all of them are dates or times."""
    names, times = list(names), Times(order)
    # 1-2-10 and 1.2.10 are more likely to be numbered runs.
    if not all(re.search(r"\d{4}|[/:A-Za-z]", name) for name in names):
        return None
    seconds = times.read(pa.array(names, pa.string()), slice(None))
    if seconds is None or np.isnan(seconds).any():
        return None
    times.finish(seconds, about)
    return (
        None
        if np.isnan(seconds).any()
        else [x for _, x in sorted(zip(seconds, names, strict=True))]
    )


def _numbers(column: Any) -> Float[np.ndarray, " row"]:
    return pc.cast(column, "float64", safe=False).to_numpy(zero_copy_only=False)


def _day(text: str, order: str) -> float:
    """Since 1970. A year that comes first, a month's name or dots leave only one reading."""
    if not text:
        return 0.0
    first, second, third = re.split(r"[-./ ]", text.lower())
    with suppress(ValueError):
        if len(first) > 2:
            first, third = third, first
        elif order == "month_first" and second.isdecimal() and "." not in text:
            first, second = second, first
        month = int(second) if second.isdecimal() else _MONTHS.index(second) + 1
        year = datetime.datetime.strptime(third, "%Y" if len(third) > 2 else "%y").year
        return calendar.timegm(datetime.date(year, month, int(first)).timetuple()) / DAY
    return np.nan


def _course(days: Float[np.ndarray, " date"]) -> tuple[list[int], list[bool]]:
    """All that matters of dates: their order, and which follow each other."""
    return days.argsort().tolist(), (np.diff(np.sort(days)) == 1).tolist()
