"""The agent beside the logged controller, in replays of held-out logs."""

import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from beliefrl.reporting import html
from beliefrl.reporting.drawing import WIDTH, Picture, colour, shared_legend
from beliefrl.reporting.source import RunData

_MOST_LISTED = 20


def section(run: RunData) -> Iterator[str]:
    if not (run.estimate and (found := run.estimate.replays)):
        return
    yield html.picture(_trends(found["examples"]))
    tasks = sorted(found["by_task"], key=lambda row: row[2] - row[1])
    rows = [(name, f"{a:.4g}", f"{b:.4g}", f"{b - a:+.3g}") for name, a, b in tasks]
    yield "<h2>By held-out task</h2>"
    yield html.table(("Task", "Logged", "Agent, estimated", "Lead"), rows[:_MOST_LISTED])
    more = f" {len(rows) - _MOST_LISTED} more are not shown." * (len(rows) > _MOST_LISTED)
    yield html.note(f"The lowest lead is first. These have no interval.{more}")
    moves = [(name, f"{a:.3g}", f"{b:.3g}") for name, a, b in found["travel"]]
    yield "<h2>How far the actions move</h2>"
    yield html.table(("Action", "Logged, with its dither", "Agent, estimated"), moves)
    yield html.note("In a mean step, in the action's own units. policy.max_change limits it.")


def _trends(examples: list[dict[str, Any]]) -> Picture:
    count = len(examples[0]["series"])
    figure = Figure(figsize=(WIDTH, 0.9 + 1.1 * count), layout="constrained")
    columns = figure.subplots(count, len(examples), sharex="col", squeeze=False).T
    titles = ("A typical lead", "The lowest lead")
    for title, example, panels in zip(titles, examples, columns, strict=True):
        for axes, (name, logged, agent) in zip(panels, example["series"], strict=True):
            steps = np.arange(len(logged))
            axes.step(steps, logged, where="post", color=colour(1), lw=1.1, label="logged")
            axes.step(steps, agent, where="post", color=colour(0), lw=1.1, label="agent, estimated")
            axes.set_ylabel(textwrap.fill(name, 14))
        panels[0].set_title(f"{title}: {example['lead']:+.3g}, on task {example['task']:.40}")
        panels[-1].set_xlabel("step")
    figure.align_ylabels()
    shared_legend(figure)
    caption = (
        "Held-out logs, and what a learned model says the agent would have done with the same set "
        "points and disturbances. The agent starts with no memory, so in a job that never ends "
        "only the second half counts."
    )
    return Picture("What it would have done", caption, figure)
