"""A small historian's table, and the ways in which it may be saved."""

import numpy as np
import pandas as pd
from helpers import same

NAMES = {"columns__obs": "Temp (°C),Set point", "columns__action": "Valve %"}
SAVED = {
    "iso": {},
    "utc": {"date_format": "%Y-%m-%dT%H:%M:%S.000Z"},
    "offset": {"date_format": "%Y-%m-%d %H:%M:%S+01:00"},
    "german": {
        "date_format": "%d.%m.%Y %H:%M:%S",
        "sep": ";",
        "decimal": ",",
        "encoding": "cp1252",
    },
    "american": {"date_format": "%m/%d/%Y %I:%M:%S %p", "lineterminator": "\r\n"},
    "month names": {"date_format": "%d-%b-%y %H:%M:%S.000", "sep": "\t", "encoding": "utf-16"},
    "compact": {"date_format": "%Y%m%d%H%M%S"},
    "in words": {"date_format": "%b %d, %Y %I:%M:%S %p"},
    "slashes": {"date_format": "%Y/%m/%d %H:%M:%S", "encoding": "utf-8-sig", "quoting": 1},
}


def table(start="2026-01-13 23:50", steps=40, period="30s"):
    """A row's temperature counts its steps, from 1000 in the second unit."""
    times = pd.date_range(start, periods=steps, freq=period)
    signals = {"Set point": 21.5, "Valve %": np.arange(steps) * 1.25}
    units = [
        pd.DataFrame(
            {"Timestamp": times, "Unit": name, "Temp (°C)": first + np.arange(steps)} | signals
        )
        for name, first in (("Köln", 0.5), ("Oslo", 1000.5))
    ]
    return pd.concat(units).sort_values("Timestamp", kind="stable", ignore_index=True)


def saved(tmp_path, frame, **options):
    frame.to_csv(file := tmp_path / "plant.csv", index=False, **options)
    return file


def assert_steps(logs, lengths):
    assert logs.continuing and logs.tasks == ["Köln", "Oslo"] and logs.lengths.tolist() == lengths
    steps = logs.steps
    assert same(steps.next_observation[:, 0], steps.observation[:, 0] + 1)
    assert same(steps.action[:, 0], steps.observation[:, 0] // 1 % 1000 * 1.25)
    assert same(np.flatnonzero(steps.truncated), logs.borders[1:] - 1)
