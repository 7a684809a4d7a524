"""Reading logs from a file, a Minari data set, or a folder of either."""

import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa

from beliefrl.core.trials import Transition
from beliefrl.errors import UsageError, unknown_name
from beliefrl.logs import ends
from beliefrl.logs.columns import Roles, listed, plain
from beliefrl.logs.config import DataConfig
from beliefrl.logs.episodes import check_episodes, sort_rows
from beliefrl.logs.finding import open_tables, reading
from beliefrl.logs.minari_set import resolve
from beliefrl.logs.rows import Rows
from beliefrl.logs.source import Source
from beliefrl.logs.stretches import split_at_gaps
from beliefrl.logs.table import Logs
from beliefrl.logs.tag_rows import with_tags_as_columns
from beliefrl.logs.unit_columns import Tables, split_by_unit

_SHOWN = ("task", "episode", "step", "obs", "action", "reward", *ends.FLAGS)
_LABELS = {"step": "step or time", "obs": "observation"}


def read_logs(data: Any, config: DataConfig) -> Logs:
    """Where the table has no rewards, they are all 0 and the logs are not `rewarded`."""
    path = resolve(data)
    sources, notes = open_tables(path, config)
    parts = [_tables_of(x, config) for x in sources]
    tables = [table for part in parts for table in part.tables]
    for part in parts:
        notes += [*part.tables[0][0].notes, *part.notes, *_about_unused(part, len(tables) == 1)]
    header = parts[0].shared_header
    first, roles = tables[0]
    bare = not roles.keys() & {"episode", *ends.FLAGS}
    if bare and "step" not in roles and not config.continuing:
        raise UsageError(
            f"{first.name} has no column for a time, an episode or its end. It has: "
            f"{listed(first.header)}. Name one with --data.columns.time, --data.columns.episode or "
            "--data.columns.terminated. If the rows are one unbroken run, give "
            "--data.continuing true."
        )
    rows = Rows(tables, config, lenient=bare)
    for table in tables:
        with reading(table[0].name):
            rows.read(*table)
    pa.default_memory_pool().release_unused()
    notes += rows.finish()
    has_stretches = bare and (config.continuing or not ends.restarts(rows))
    if bare and not has_stretches:
        notes.append(
            f"The column {first.header[roles['step'][0]].strip()} starts again and again, which is "
            "taken to begin episodes. If those are repeated rows, give --data.continuing true."
        )
    if has_stretches and config.continuing is False:
        raise UsageError(f"{first.name} marks no episodes, so data.continuing cannot be false.")
    borders = sort_rows(rows, by_step=has_stretches or "episode" in roles)
    understood = _columns(header, roles)
    if has_stretches:
        borders, more, rules = split_at_gaps(rows, config)
        understood["rows"] = "; ".join(rules)
    else:
        borders, more = _episodes(rows, borders, config)
    notes += more
    arrays = rows.arrays
    arrays["truncated"] &= ~arrays["terminated"]
    arrays.setdefault("reward", np.zeros(rows.count, np.float32))
    columns = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    # A unit may have had no whole step.
    numbers, episode_task = np.unique(arrays.pop("task")[borders[:-1]], return_inverse=True)
    tasks = [rows.task_names[number] for number in numbers]
    if lost := sorted(set(rows.task_names) - set(tasks)):
        notes.append(f"These have no two whole rows in a row, and are left out: {listed(lost)}.")
    described = rows.about_tasks["task_param"].values()
    facts = {k: x for k, x in first.facts.items() if all(s.facts.get(k) == x for s in sources)}
    stored = facts.pop("continuing", False) or "continuing" in roles
    if (has_stretches or stored) if config.continuing is None else config.continuing:
        facts["continuing"] = True
    if "reward" not in roles:
        facts["shows_reward"] = False
    return Logs(
        steps=Transition(*(arrays[role] for role in columns)),
        borders=borders,
        episode_task=episode_task.astype(np.int32),
        tasks=tasks,
        parameters=np.array([[x[rows.tasks[name]] for x in described] for name in tasks], "f4"),
        held_out=_held_out(rows, tasks, config.test_tasks),
        facts=facts,
        notes=list(dict.fromkeys(notes)),
        name=str(path),
        place=rows.place,
        rewarded="reward" in roles,
        names={x: [header[at].strip() for at in roles[x]] for x in ("obs", "action")},
        understood=understood,
    )


def _tables_of(source: Source, config: DataConfig) -> Tables:
    with reading(source.name):
        source, names = with_tags_as_columns(source, config.columns)
    return split_by_unit(source, names, bool(config.continuing))


def _episodes(rows: Rows, borders: Any, config: DataConfig) -> tuple[Any, list[str]]:
    notes: list[str] = []
    if "episode" not in rows.arrays:
        borders, notes = ends.find_episodes(rows, config)
    borders, more = ends.fold_final_rows(rows, borders, config)
    notes += more + ends.complete_flags(rows, borders, config) + check_episodes(rows, borders)
    if "next_obs" not in rows.arrays:
        notes += ends.fill_in_outcomes(rows, borders[1:] - 1)
    return borders, notes


def _about_unused(part: Tables, alone: bool) -> list[str]:
    source, roles = part.tables[0]
    used = {at for _, own in part.tables for group in own.values() for at in group}
    names = [x for at, x in enumerate(source.header) if at not in used and plain(x)]
    # pandas stores its row numbers under this name.
    if not (unused := [x for x in names if not x.startswith("__index_level_")]):
        return []
    note = f"These columns are not used: {listed(unused)}."
    if alone and "task" not in roles:
        note += " All rows are taken as one task. If a column names it, give --data.columns.task."
    return [note]


def _columns(header: list[str], roles: Roles) -> dict[str, str]:
    shown = {x: listed([header[at] for at in roles[x]]) for x in _SHOWN if x in roles}
    return {_LABELS.get(role, role): text for role, text in shown.items()}


def _held_out(rows: Rows, tasks: list[str], named: tuple[str, ...]) -> Any:
    marked = rows.about_tasks["split"].get(0, {})
    held_out = np.array([marked.get(rows.tasks[name], False) for name in tasks], bool)
    for name in (unicodedata.normalize("NFC", x) for x in named):
        # A flag splits at spaces, so an underscore may stand for one.
        matches = [task == name for task in tasks]
        matches = matches if any(matches) else [task.replace(" ", "_") == name for task in tasks]
        if not any(matches):
            raise unknown_name("task in data.test_tasks:", name, tasks[:200])
        held_out |= matches
    return held_out
