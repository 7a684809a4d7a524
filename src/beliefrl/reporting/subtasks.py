"""Figures of the subtasks that a mixture belief has learned."""

import jax
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from beliefrl.compiling import compile_program
from beliefrl.core.policy import Policy
from beliefrl.core.trials import Trials
from beliefrl.reporting.classes import label_rows
from beliefrl.reporting.drawing import WIDTH, Picture
from beliefrl.reporting.replay import memories
from beliefrl.reporting.source import RunData

_SHOWN = 4


def usage(run: RunData) -> Picture | None:
    classes = run.evaluation and run.evaluation.classes
    if not classes or classes[0].composition is None:
        return None
    shares = np.array([score.composition for score in classes])
    figure = Figure(figsize=(WIDTH, 1.1 + 0.2 * max(len(classes), 4)), layout="constrained")
    axes = figure.subplots()
    extent = (0.5, shares.shape[1] + 0.5, len(classes) - 0.5, -0.5)
    image = axes.imshow(shares, cmap="Greens", vmin=0, vmax=1, aspect="auto", extent=extent)
    label_rows(axes, classes)
    axes.set_xlabel("subtask")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(image, label="share")
    caption = (
        "The composition at the end of a trial, averaged over each class. Classes with like rows "
        "look alike to the agent. Blue classes were trained on, and orange ones are for testing."
    )
    return Picture("Which subtasks each class uses", caption, figure)


def over_a_trial(run: RunData) -> Picture | None:
    if run.policy.composition(run.policy.start()) is None:
        return None
    trials, names = run.named_examples(_SHOWN)

    def along(policy: Policy, trials: Trials) -> jax.Array | None:
        return jax.vmap(jax.vmap(policy.composition))(memories(policy, trials))

    shares = np.asarray(compile_program(along)(run.policy, trials))
    count = shares.shape[-1]
    figure = Figure(figsize=(WIDTH, 0.6 + 1.25 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), 1, sharex=True, squeeze=False)[:, 0]
    for row, (axes, name) in enumerate(zip(panels, names, strict=True)):
        length = int(trials.valid[row].sum())
        extent = (-0.5, length + 0.5, count + 0.5, 0.5)
        values = shares[row, : length + 1].T
        image = axes.imshow(
            values, "Greens", vmin=0, vmax=1, aspect="auto", extent=extent, interpolation="nearest"
        )
        for end in np.flatnonzero(trials.steps.episode_end[row])[:-1]:
            axes.axvline(end + 1, color="0.6", linewidth=1)
        axes.set(title=name, ylabel="subtask")
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    panels[-1].set_xlabel("steps seen")
    figure.colorbar(image, ax=panels, label="share", aspect=30)
    caption = (
        "Every trial starts from the same guess. The composition should settle as the agent "
        "learns which task it is in. Grey lines end episodes."
    )
    return Picture("The composition over a trial", caption, figure)
