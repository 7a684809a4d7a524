"""What every file format gives to the reader, and the facts that files carry."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Int

from beliefrl.envs.spaces import action_scaling, offsets
from beliefrl.errors import UsageError
from beliefrl.logs.table import LOGS_VERSION
from beliefrl.machine import free_memory
from beliefrl.settings.values import Count, read_value

BLOCK_ROWS = 1 << 17
FACTS_KEY = "beliefrl"
Block = tuple[Int[np.ndarray, " row"], dict[int, Any]]
"""Row numbers as the user would count them, and Arrow arrays by column position."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """One opened table. Its rows are read a block at a time, so that none is held twice."""

    name: str
    header: list[str]
    most_rows: int
    blocks: Callable[[list[int]], Iterator[Block]]
    facts: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    usual_decimal: str = "."
    escapes_names: bool = False
    task: str | None = None
    """The name of its task, where no column has one."""
    has_tag_rows: bool = False
    """Whether each row was joined from several, of which it has the first one's number."""


def require_memory(name: str, rows: int, row_bytes: int) -> None:
    if (needed := rows * row_bytes) > (free := free_memory()):
        raise UsageError(
            f"{name}: {rows:,} rows need {needed / 1e9:,.1f} GB of memory, and "
            f"{free / 1e9:.1f} GB is free. Use fewer episodes or columns."
        )


def without_blank_rows(block: Block, header: list[str]) -> Block:
    """For columns of text. The header also goes where it comes again, as in joined files."""
    numbers, columns = block
    blank = repeated = np.ones(len(numbers), bool)
    for position, column in columns.items():
        if blank.any() or repeated.any():
            text = pc.utf8_trim(column, ' \t"#\ufeff\N{NO-BREAK SPACE}')
            blank = blank & np.asarray(pc.equal(text, ""))
            repeated = repeated & np.asarray(pc.equal(text, header[position].strip()))
    if (kept := ~(blank | repeated)).all():
        return block
    return numbers[kept], {position: column.filter(kept) for position, column in columns.items()}


def check_logs_version(name: str, version: float) -> None:
    if version > LOGS_VERSION:
        raise UsageError(
            f"{name} has format version {version:g}, but this beliefrl reads only up to "
            f"{LOGS_VERSION}. Upgrade beliefrl."
        )


def facts_text(facts: dict[str, Any]) -> str:
    return json.dumps({"format_version": LOGS_VERSION} | facts)


def read_facts(name: str, text: str | bytes | None) -> dict[str, Any]:
    if text is None:
        return {}
    try:
        facts = json.loads(text)
        check_logs_version(name, int(facts.pop("format_version")))
        for key in facts.keys() & {"episodes_per_trial", "max_episode_steps"}:
            read_value(f"{key} in {name}", facts[key], Count)
        for key in facts.keys() & {"continuing", "shows_reward"}:
            read_value(f"{key} in {name}", facts[key], bool)
        if "observation_space" in facts:
            offsets(facts["observation_space"])
        if "action_space" in facts:
            action_scaling(facts["action_space"])
    except UsageError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(f"{name} has damaged metadata ({error!r}).") from None
    return facts
