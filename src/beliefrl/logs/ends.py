"""Where episodes end and how, in tables that say only a part of that."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from beliefrl.errors import UsageError
from beliefrl.logs.config import DataConfig
from beliefrl.logs.episodes import breaks
from beliefrl.logs.rows import Rows

FLAGS = ("terminated", "truncated")
Borders = Int[np.ndarray, " episode_plus_1"]


def restarts(rows: Rows) -> bool:
    """Whether the step column counts up within episodes, and is no time."""
    if "step" not in rows.arrays or rows.times.found:
        return False
    step, task = rows.arrays["step"], rows.arrays["task"]
    back = (step[1:] <= step[:-1]) & (task[1:] == task[:-1])
    return bool(back.any() and (step[1:][back] == step.min()).all())


def find_episodes(rows: Rows, config: DataConfig) -> tuple[Borders, list[str]]:
    """For rows with no episode column, which are sorted by task and else in their own order."""
    arrays, notes = rows.arrays, []
    task_ends = np.append(arrays["task"][1:] != arrays["task"][:-1], True)
    flagged, unflagged = _flagged(rows), task_ends.copy()
    if "step" in arrays:
        unflagged[:-1] |= arrays["step"][1:] <= arrays["step"][:-1]
    elif "next_obs" in arrays and "truncated" not in arrays:
        unflagged |= breaks(rows)
        lengths = np.diff(np.flatnonzero(unflagged), prepend=-1)
        regular = np.ptp(lengths) == 0 and (unflagged & ~task_ends).any()
        if regular and config.ends == "auto" and (flagged & ~unflagged).sum() > flagged.sum() / 2:
            notes.append(
                f"{rows.place(int(flagged.argmax()), 'terminated')} is true, but such episodes go "
                f"on, and all have {lengths[0]} steps. So the flag is taken to mark a goal, and is "
                "not used. If it does end episodes, give --data.ends terminated."
            )
            del arrays["terminated"]
            flagged = unflagged
    last = flagged | unflagged
    # A row with no action is a final observation. The flag is on it or on the row before.
    final = np.isnan(arrays["action"][:, 0])
    last[:-1] &= ~(final[1:] & ~task_ends[:-1])
    last |= final
    borders = np.append(0, np.flatnonzero(last) + 1)
    numbers = np.arange(len(borders) - 1, dtype=np.int32)
    tasks = arrays["task"][borders[:-1]]
    numbers -= np.searchsorted(tasks, tasks).astype(np.int32)
    arrays["episode"] = np.repeat(numbers, np.diff(borders))
    rows.episode_names = list(map(str, range(numbers.max() + 1)))
    if all(x in arrays for x in FLAGS) and (cut := task_ends & ~flagged & ~final).any():
        arrays["truncated"] |= cut
        notes.append(
            f"{rows.place(int(cut.argmax()), '')} has no flag, and ends its task's rows. "
            "It is taken as truncated."
        )
    return borders, notes


def fold_final_rows(rows: Rows, borders: Borders, config: DataConfig) -> tuple[Borders, list[str]]:
    """A last row that holds only the final observation is the outcome of the row before it."""
    arrays, last = rows.arrays, borders[1:] - 1
    final = np.zeros(rows.count, bool)
    final[last] = np.isnan(arrays["action"][last]).all(axis=1) | (config.last_row == "observation")
    final &= config.last_row != "step"
    if not final.any():
        rows.require_no_holes()
        return borders, _about_zeros(rows, last) if config.last_row == "auto" else []
    if (alone := final[borders[:-1]]).any():
        raise UsageError(
            f"{rows.place(borders[alone.argmax()], 'action')} is empty, in an episode's only row."
        )
    for role in arrays.keys() & set(FLAGS):
        arrays[role][:-1] |= arrays[role][1:] & final[1:]
    notes = []
    if "next_obs" not in arrays:
        notes = fill_in_outcomes(rows, last[~final[last]])
    borders = borders - np.append(0, final[last].cumsum())
    rows.keep(~final)
    rows.require_no_holes()
    return borders, notes


def fill_in_outcomes(rows: Rows, unknown: Int[np.ndarray, " episode"]) -> list[str]:
    """Each row's is the next row's observation, except at the last rows in `unknown`."""
    observations = rows.arrays["obs"]
    rows.arrays["next_obs"] = outcomes = np.roll(observations, -1, axis=0)
    outcomes[unknown] = observations[unknown]
    note = "There is no next_obs, so the last step of each episode is taken to end where it began."
    return [note] * bool(len(unknown))


def complete_flags(rows: Rows, borders: Borders, config: DataConfig) -> list[str]:
    """With no `truncated` column, nothing says whether an episode ended or was cut off."""
    arrays, last, lengths = rows.arrays, borders[1:] - 1, np.diff(borders)
    has_terminated, has_truncated = (x in arrays for x in FLAGS)
    if has_terminated and has_truncated:
        return []
    terminated, truncated = (arrays.setdefault(x, np.zeros(rows.count, bool)) for x in FLAGS)
    at_limit = (lengths == lengths.max()) & ((lengths == lengths.max()).sum() > 1)
    unsure: Any = terminated[last] if has_terminated else ~truncated[last]
    if config.ends == "auto":
        ended = unsure & has_terminated & ~at_limit
    else:
        ended = unsure & (config.ends == "terminated")
    terminated[last], truncated[last] = ended, ~ended
    if config.ends != "auto" or not unsure.any():
        return []
    column = "no truncated" if has_terminated else "no terminated" if has_truncated else "no flag"
    taken = "All are taken as cut off"
    if ended.any():
        taken = "Flagged ones are taken to have ended by themselves" + (
            f", unless they have the full {lengths.max()} steps" * bool(at_limit.any())
        )
    return [
        f"There is {column} column, so an episode may have ended by itself or have been cut off. "
        f"{taken}. --data.ends terminated or truncated decides."
    ]


def _flagged(rows: Rows) -> Bool[np.ndarray, " row"]:
    flags = [rows.arrays[x] for x in FLAGS if x in rows.arrays]
    return np.any(flags, axis=0) if flags else np.zeros(rows.count, bool)


def _about_zeros(rows: Rows, last: Int[np.ndarray, " episode"]) -> list[str]:
    """Some writers fill a final observation's row with zeros."""
    arrays = rows.arrays
    if "next_obs" in arrays or any(
        arrays[x][last].any() for x in ("action", "reward") if x in arrays
    ):
        return []
    if (~arrays["action"].any(axis=1)).mean() ** len(last) > 1e-3:
        return []
    return [
        "The last row of every episode has no action or reward but 0. It may be a step, as it is "
        "taken here, or hold only the final observation. "
        "--data.last-row step or observation decides."
    ]
