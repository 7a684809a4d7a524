"""A table with columns for each unit, whose names differ where the settings say `{unit}`."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cache, partial
from typing import NamedTuple

from beliefrl.errors import UsageError
from beliefrl.logs.columns import UNIT, Roles, listed, match_roles, unit_patterns
from beliefrl.logs.config import ColumnNames
from beliefrl.logs.episodes import natural_order
from beliefrl.logs.source import Block, Source, require_memory

_CELL_BYTES = 24


class Tables(NamedTuple):
    tables: list[tuple[Source, Roles]]
    shared_header: list[str]
    """The first table's, without the name of its unit."""
    notes: list[str]


def split_by_unit(source: Source, names: ColumnNames, continuing: bool) -> Tables:
    """One table for each unit; or the whole, if no name has `{unit}`."""
    header, patterns = source.header, unit_patterns(names)
    if not patterns:
        return Tables([(source, match_roles(header, names, source.name, continuing))], header, [])
    if names.task:
        raise UsageError(f"{UNIT} already names the task, so leave out data.columns.task.")
    matches = [(at, x.fullmatch(name)) for at, name in enumerate(header) for x in patterns]
    found = [(at, match) for at, match in matches if match]
    units: dict[str, Roles] = {}
    refusals: dict[str, UsageError] = {}
    for unit in natural_order({match[1] for _, match in found}):
        try:
            units[unit] = match_roles(header, _of_unit(names, unit), source.name, continuing)
            units[unit].pop("task", None)
        except UsageError as error:
            refusals[unit] = error
    if not units:
        none = UsageError(f"No column of {source.name} fits {UNIT}. It has: {listed(header)}.")
        raise next(iter(refusals.values()), none)
    used = {at for roles in units.values() for group in roles.values() for at in group}
    partial_units = natural_order({x[1] for at, x in found if at not in used} - units.keys())
    require_memory(source.name, source.most_rows, _CELL_BYTES * len(used))
    held, shared = cache(lambda: list(source.blocks(sorted(used)))), [*header]

    def blocks(is_last: bool, positions: list[int]) -> Iterator[Block]:
        yield from ((lines, {at: x[at] for at in positions}) for lines, x in held())
        if is_last:
            held.cache_clear()

    first, last = next(iter(units)), next(reversed(units))
    for at, match in found:
        if match[1] == first:
            rest = header[at][: match.start(1)] + header[at][match.end(1) :]
            shared[at] = " ".join(rest.split()).strip(" ._-/:\\") or header[at]
    note = f"These units lack some of the columns, and are left out: {listed(partial_units)}."
    return Tables(
        [(replace(source, task=x, blocks=partial(blocks, x == last)), units[x]) for x in units],
        shared,
        [note] * bool(partial_units),
    )


def _of_unit(names: ColumnNames, unit: str) -> ColumnNames:
    def filled(given: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if isinstance(given, str):
            return given.replace(UNIT, unit)
        return tuple(x.replace(UNIT, unit) for x in given)

    return replace(names, **{role: filled(x) for role, x in asdict(names).items() if x})  # type: ignore[arg-type]
