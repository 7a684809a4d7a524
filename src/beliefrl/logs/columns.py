"""Which of a table's columns plays which role."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

from beliefrl.envs.spec import MOST_FEATURES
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
    "continuing": ("continuing_job",),
}
_GUESSES = {
    "task": ("unit", "unit_id", "asset", "asset_id", "site", "machine", "plant"),
    "obs": ("state", "states"),
    "next_obs": ("next_state", "next_states"),
    "terminated": ("terminal", "done", "dones"),
}
"""Tried only in a table that lacks standard columns, since beside those they mean other things."""
_OBSERVATIONS = _SPELLINGS["obs"] + _GUESSES["obs"]
_TIME = re.compile(
    r"((date)?time(stamp)?|date|zeit(stempel)?|datum|uhrzeit)(utc|local|m?s|sec|min|h)?"
)
_QUALITY = ("quality", "qualität")
_SHORT_TIMES = ("t", "ts", "t [s]", "t (s)")
_VECTORS = ("obs", "action", "next_obs", "task_param")
_REQUIRED = ("obs", "action")
_STANDARD = ("episode", "terminated", "truncated", "reward")
_TAG_ROWS = {
    "tag": ("tag", "tag_name", "tag_id", "point", "point_name", "signal", "variable"),
    "value": ("value", "wert"),
}
UNIT = "{unit}"
_LETTER = re.compile(r"[^\W\d_eE]")
HEADER_LINES = 100
"""How far down a header is looked for."""


@lru_cache(maxsize=MOST_FEATURES)
def plain(name: str) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def header_likeness(row: Sequence[str], names: ColumnNames) -> tuple[int, int]:
    """(the roles that it would fill, its words). Titles may stand above a header."""
    words, count = [cell for cell in row if _LETTER.search(cell) or cell in ("e", "E")], 0
    for role, stems in _SPELLINGS.items() if words else ():
        with suppress(UsageError):
            count += bool(_find(role, stems + _GUESSES.get(role, ()), words, names, ""))
    with suppress(UsageError):
        count += 2 * (tag_and_value(words, names, "") is not None)
    count += sum(any(map(pattern.fullmatch, words)) for pattern in unit_patterns(names))
    return count, len(words)


def tag_and_value(header: Sequence[str], names: ColumnNames, file: str) -> tuple[int, int] | None:
    """The positions of those two columns, if the table has a row for each tag."""
    tag, value = (_find(role, stems, header, names, file) for role, stems in _TAG_ROWS.items())
    if not (names.tag or names.value):
        # Beside the columns of an observation, they are something else.
        with suppress(UsageError):
            if not (tag and value) or _find("obs", _OBSERVATIONS, header, names, file):
                return None
    if not (tag and value):
        lacking = "value" if tag else "tag"
        raise UsageError(
            f"{file} has no column {lacking}. It has: {listed(header)}. Name one with "
            f"--data.columns.{lacking}."
        )
    return tag[0], value[0]


@lru_cache
def unit_patterns(names: ColumnNames) -> list[re.Pattern[str]]:
    """For each name with `{unit}`, in each way that a flag may have split it."""
    readings = [x for given in (names.obs, names.action) for x in _readings(given)]
    halves = {tuple(x.split(UNIT, 1)) for reading in readings for x in reading if UNIT in x}

    def loosely(half: str) -> str:
        return r"[\W_]*" + "".join(rf"{word}[\W_]*" for word in re.findall(r"[^\W_]+", half))

    return [
        re.compile(rf"{loosely(before)}([^\W_].*?){loosely(after)}", re.IGNORECASE)
        for before, after in sorted(halves)
        if plain(before + after)
    ]


def match_roles(
    header: Sequence[str], names: ColumnNames, file: str, continuing: bool = False
) -> Roles:
    roles = {role: _find(role, stems, header, names, file) for role, stems in _SPELLINGS.items()}
    if not all(roles[x] for x in _STANDARD):
        taken = {at for group in roles.values() for at in group}
        free = ["" if at in taken else name for at, name in enumerate(header)]
        for role, stems in _GUESSES.items():
            roles[role] = roles[role] or _find(role, stems, free, names, file)
        times = [] if names.time or names.step or roles["episode"] else _times(free)
        # Beside a time stamp, a column `step` or `done` is as likely to be a recipe's.
        stamps = [at for at in times if free[at].strip() not in _SHORT_TIMES]
        if stamps and roles["terminated"] and roles["terminated"][0] not in taken:
            if not continuing:
                done = header[roles["terminated"][0]].strip()
                raise UsageError(
                    f"{file} has times and a column {done}, which may end episodes or be a signal. "
                    f"Give --data.columns.terminated {done}, or --data.continuing true."
                )
            roles["terminated"] = []
        if not any(roles[x] for x in ("episode", "terminated", "truncated")):
            roles["step"] = (
                roles["step"]
                if names.time
                else _one_time(stamps or roles["step"] or times, header, file)
            )
    roles["quality"] = _qualities(header, names, roles, file)
    roles = {role: found for role, found in roles.items() if found}
    if missing := [x for x in _REQUIRED if x not in roles]:
        wanted = " or ".join(f"{role}_0" if role == "obs" else role for role in missing)
        raise UsageError(
            f"{file} has no column {wanted}. It has: {listed(header)}. Add each, or name those "
            f"to use, as in {' '.join(f'--data.columns.{x} NAME,NAME' for x in missing)}."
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


def _qualities(header: Sequence[str], names: ColumnNames, roles: Roles, file: str) -> list[int]:
    """A historian's marks on its values. Only a table with no episodes can have gaps."""
    if names.quality == ("none",):
        return []
    if any(roles[x] for x in ("episode", "terminated", "truncated")):
        if names.quality:
            raise UsageError(f"{file} has episodes, so leave out data.columns.quality.")
        return []
    if names.quality:
        return _find("quality", (), header, names, file)
    # Another column, such as `Product quality`, is a result or is about an unused tag.
    used = ["", *(plain(header[at]) for at in roles["obs"] + roles["action"])]
    marks = {name + word for name in used for word in _QUALITY}
    taken = {at for group in roles.values() for at in group}
    return [at for at, x in enumerate(header) if at not in taken and plain(x) in marks]


def _times(header: Sequence[str]) -> list[int]:
    named = (_TIME.fullmatch(plain(x)) or x.strip() in _SHORT_TIMES for x in header)
    return [at for at, is_time in enumerate(named) if is_time]


def _one_time(found: list[int], header: Sequence[str], file: str) -> list[int]:
    """One column, or a date and a time of day."""
    dates = [at for at in found if plain(header[at]) in ("date", "datum")]
    if found[1:] and not (len(found) == 2 and len(dates) == 1):
        raise UsageError(
            f"{file} has several columns that may hold the time: "
            f"{listed([header[at] for at in found])}. Name one with --data.columns.time."
        )
    return found


def _find(
    role: str, stems: Sequence[str], header: Sequence[str], names: ColumnNames, file: str
) -> list[int]:
    setting = "time" if role == "step" and names.time else role
    if not (given := getattr(names, setting, None)):
        return next(filter(None, (_columns(role, stem, header, file) for stem in stems)), [])
    readings = [[given]] if isinstance(given, str) else _readings(given)
    # A name may hold a comma itself.
    readings += [] if isinstance(given, str) else [_rejoined(",".join(given).split(","), header)]
    readings = [[name for name in x if name.strip()] for x in readings]
    whole = (
        reading
        for forms in (_FORMS[:2], _FORMS)
        for reading in readings
        if all(_named(name, header, forms) for name in reading)
    )
    positions = []
    for part in next(whole, readings[-1]):
        columns = _named(part, header, _FORMS)
        if columns[1:]:
            raise UsageError(
                f"{file} has the column {part.strip()} twice: "
                f"{listed([header[x] for x in columns])}. Name one exactly, or remove one."
            )
        if not (columns := columns or _columns(role, part, header, file)):
            raise UsageError(
                f"{file} has no column {part!r}, which data.columns.{setting} names. "
                f"It has: {listed(header)}."
            )
        positions += columns
    return positions


def _readings(given: Sequence[str]) -> list[list[str]]:
    """A flag splits a name with spaces into several."""
    return [[*given], " ".join(given).split(",")]


def _rejoined(pieces: list[str], header: Sequence[str]) -> list[str]:
    """Each name is the longest run of pieces that a column has as its own, or else one piece."""
    known = {re.sub(r"[\s,]", "", _exact(x)).casefold(): x for x in header}
    for count in range(len(pieces), 1, -1):
        if name := known.get(re.sub(r"\s", "", _exact("".join(pieces[:count]))).casefold()):
            return [name, *_rejoined(pieces[count:], header)]
    return pieces and [pieces[0], *_rejoined(pieces[1:], header)]


def _exact(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


_FORMS = (_exact, lambda name: _exact(name).casefold(), plain)


def _named(name: str, header: Sequence[str], forms: Sequence[Callable[[str], str]]) -> list[int]:
    """By the first form that any column matches, so that `flow` is not `flow %`."""
    matches = ([at for at, x in enumerate(header) if form(x) == form(name) != ""] for form in forms)
    return next(filter(None, matches), [])


def _columns(role: str, stem: str, header: Sequence[str], file: str) -> list[int]:
    """The column named `stem`, or for a vector those named `stem` and a number."""
    pattern = re.compile(re.escape(plain(stem)) + (r"(\d*)" if role in _VECTORS else "()"))
    numbered: dict[int, int] = {}
    found = {at: x for at, name in enumerate(header) if (x := pattern.fullmatch(plain(name)))}
    bare = [at for at, match in found.items() if not match[1]]
    exact = [at for at in bare if _named(stem, [header[at]], _FORMS[1:2])]
    for position, match in found.items():
        # Beside a column `reward`, one named `reward %` is something else.
        if not match[0] or (exact and not match[1] and position not in exact):
            continue
        if (number := int(match[1] or -1)) in numbered:
            raise UsageError(f"{file} has the column {header[position].strip()} twice. Remove one.")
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


def listed(header: Sequence[str]) -> str:
    names = [" ".join(name.split())[:40] for name in header if name.strip()]
    return ", ".join(names[:30]) + ", ..." * (len(names) > 30)
