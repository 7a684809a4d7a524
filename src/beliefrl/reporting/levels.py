"""Figures of what an agent's levels and memories do over a trial."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from beliefrl.agents.policy import Memory
from beliefrl.compiling import compile_program
from beliefrl.core.trials import Transition
from beliefrl.evaluation.scoring import EXAMPLES
from beliefrl.methods.bimrl.policy import BIMRLPolicy, Reading
from beliefrl.nets.modular import ModularCell
from beliefrl.reporting.drawing import WIDTH, Picture, colour
from beliefrl.reporting.source import RunData


def section(run: RunData) -> Iterator[Picture]:
    if not isinstance(run.policy, BIMRLPolicy) or not run.policy.levels:
        return
    row = EXAMPLES.index("typical")
    length = run.examples.valid[row].sum()
    steps = jax.tree.map(lambda leaf: leaf[row, :length], run.examples.steps)
    active, reading = jax.device_get(compile_program(_along)(run.policy, steps))
    ends = np.flatnonzero(steps.episode_end)[:-1] + 0.5
    if active:
        yield _modules(active, ends)
    if reading is not None:
        yield _reads(reading, ends, run.policy.config.recall.hebbian != "none")


def _along(policy: BIMRLPolicy, steps: Transition) -> Any:
    def step(memory: Memory, transition: Transition) -> Any:
        after, reading = policy.observe_and_read(memory, transition)
        moved = jax.tree.map(jnp.not_equal, memory.core.levels, after.core.levels)
        active = {
            name: moved[name].reshape(len(level.cell.bias), -1).any(axis=1)
            for name, level in policy.levels.items()
            if isinstance(level.cell, ModularCell)
        }
        return after, (active, reading)

    return jax.lax.scan(step, policy.start(), steps)[1]


def _modules(active: dict[str, Any], ends: np.ndarray) -> Picture:
    figure = Figure(figsize=(WIDTH, 0.5 + 1.1 * len(active)), layout="constrained")
    panels = figure.subplots(len(active), 1, sharex=True, squeeze=False)[:, 0]
    for axes, name in zip(panels, sorted(active, reverse=True), strict=True):
        steps, modules = active[name].shape
        edges = (np.arange(steps + 1) - 0.5, np.arange(modules + 1) + 0.5)
        axes.pcolormesh(*edges, active[name].T, cmap="Blues", vmin=0, vmax=1.4)
        axes.set(title=f"{name} level", ylabel="module")
        _mark(axes, ends)
    panels[-1].set_xlabel("step")
    caption = (
        "Blue modules change at that step of a typical trial, and the others keep their state. A "
        "module that is never blue is unused. Orange lines end episodes."
    )
    return Picture("Active modules", caption, figure)


def _reads(reading: Reading, ends: np.ndarray, hebbian: bool) -> Picture:
    figure = Figure(figsize=(WIDTH, 4), layout="constrained")
    slots, stores = figure.subplots(2, 1, sharex=True, height_ratios=(3, 1))
    weights = np.asarray(reading.slots)
    weights = weights[:, : max(1, np.count_nonzero(weights, axis=1).max())]
    edges = [np.arange(size + 1) - 0.5 for size in weights.shape]
    shown = np.ma.masked_equal(weights / np.maximum(weights.max(axis=1, keepdims=True), 1e-9), 0)
    mesh = slots.pcolormesh(*edges, shown.T, cmap="viridis", vmin=0, vmax=1)
    slots.set(title="Episodic memory", ylabel="step of the episode that is read")
    figure.colorbar(mesh, ax=(slots, stores), label="attention, as a share of that step's most")
    stores.plot(reading.stores[:, 0], color=colour(0))
    other = "the Hebbian memory" if hebbian else "nothing"
    stores.set(title=f"Attention on it; the rest is on {other}", xlabel="step", ylim=(0, 1))
    _mark(slots, ends)
    for end in ends:
        stores.axvline(end, color=colour(1))
    caption = (
        "Each step of that trial reads the earlier steps of its episode. A column of one colour "
        "means that it reads them all alike. Orange lines end episodes."
    )
    return Picture("What memory reads attend to", caption, figure)


def _mark(axes: Axes, ends: np.ndarray) -> None:
    for end in ends:
        axes.axvline(end, color=colour(1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True))
