"""Which of a table's columns plays which role."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from beliefrl.errors import UsageError
from beliefrl.logs.config import ColumnNames

Roles = dict[str, list[int]]
"""The positions of each role's columns. A role that the table lacks has no entry."""

# The other spellings are those of Minari and D4RL.
_SPELLINGS = {
    "task": ("task", "task_id"),
    "episode": ("episode", "episode_id"),
    "step": ("step",),
    "obs": ("obs", "observation", "observations"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "next_obs": ("next_obs", "next_observation", "next_observations"),
    "terminated": ("terminated", "terminations", "terminals"),
    "truncated": ("truncated", "truncations", "timeouts"),
    "task_param": ("task_param",),
    "split": ("split",),
    "format_version": ("format_version",),
}
_VECTORS = ("obs", "action", "next_obs", "task_param")
_REQUIRED = ("task", "episode", "obs", "action", "reward", "terminated", "truncated")
_ENDS = " An episode's last row is terminated if it ended by itself, and truncated if cut off."


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def count_roles(header: Sequence[str], names: ColumnNames) -> int:
    """How much a row looks like the header."""
    count = 0
    for role in _SPELLINGS:
        with suppress(UsageError):
            count += bool(_find(role, header, names, ""))
    return count


def match_roles(header: Sequence[str], names: ColumnNames, file: str, needs_task: bool) -> Roles:
    roles = {role: found for role in _SPELLINGS if (found := _find(role, header, names, file))}
    if missing := [x for x in _REQUIRED if x not in roles and (needs_task or x != "task")]:
        wanted = " or ".join(f"{role}_0" if role == "obs" else role for role in missing)
        raise UsageError(
            f"{file} has no column {wanted}. It has: {_listed(header)}. Add each, or name the one "
            f"to use, as in --data.columns.{missing[0]} NAME."
            + _ENDS
            * bool({"terminated", "truncated"} & set(missing))
        )
    if len(roles.get("next_obs", roles["obs"])) != len(roles["obs"]):
        short, long = sorted(("obs", "next_obs"), key=lambda role: len(roles[role]))
        have = {_number(header[at]) for at in roles[short]}
        lacking = next((x for at in roles[long] if (x := _number(header[at])) not in have), "")
        raise UsageError(
            f"{file} has no column {short}_{lacking}: obs has {len(roles['obs'])} columns and "
            f"next_obs has {len(roles['next_obs'])}. They must match."
        )
    return roles


def _find(role: str, header: Sequence[str], names: ColumnNames, file: str) -> list[int]:
    given = getattr(names, role, None)
    if not given:
        found = (_columns(role, stem, header, file) for stem in _SPELLINGS[role])
        return next(filter(None, found), [])
    plain_header = [*map(plain, header)]
    # A flag splits a name with spaces into several.
    parts = [given] if isinstance(given, str) else ",".join(given).split(",")
    spaced = parts if isinstance(given, str) else " ".join(given).split(",")
    # A name may hold a comma itself.
    readings = ([] if isinstance(given, str) else given, [*filter(plain, spaced)])
    whole = (x for x in readings if x and all(plain(name) in plain_header for name in x))
    positions = []
    for part in filter(plain, next(whole, parts)):
        exact = plain_header.count(plain(part)) == 1
        columns = [plain_header.index(plain(part))] if exact else _columns(role, part, header, file)
        if not columns:
            raise UsageError(
                f"{file} has no column {part!r}, which data.columns.{role} names. "
                f"It has: {_listed(header)}."
            )
        positions += columns
    return positions


def _columns(role: str, stem: str, header: Sequence[str], file: str) -> list[int]:
    """The column named `stem`, or for a vector those named `stem` and a number."""
    pattern = re.compile(re.escape(plain(stem)) + (r"(\d*)" if role in _VECTORS else "()"))
    numbered: dict[int, int] = {}
    for position, name in enumerate(header):
        if plain(name) and (match := pattern.fullmatch(plain(name))):
            number = int(match[1] or -1)
            if number in numbered:
                raise UsageError(f"{file} has the column {name.strip()} twice. Remove one.")
            numbered[number] = position
    if -1 in numbered and len(numbered) > 1:
        raise UsageError(
            f"{file} has a column {stem} and numbered ones too. "
            f"Name those to use with --data.columns.{role}."
        )
    first = min(min(numbered, default=0), 1)
    for number in range(first, first + len(numbered)):
        if number not in numbered:
            raise UsageError(f"{file} has no column {stem}_{number}, but has later ones. Add it.")
    return [numbered[number] for number in sorted(numbered)]


def _number(name: str) -> str:
    return plain(name)[len(plain(name).rstrip("0123456789")) :]


def _listed(header: Sequence[str]) -> str:
    names = [" ".join(name.split())[:40] for name in header if name.strip()]
    return ", ".join(names[:30]) + ", ..." * (len(names) > 30)
