"""What an agent that reads images saw."""

import numpy as np
from matplotlib.figure import Figure

from beliefrl.reporting.drawing import WIDTH, Picture
from beliefrl.reporting.source import RunData


def film_strips(run: RunData) -> Picture | None:
    if not (images := run.traits.images):
        return None
    trials, names = run.named_examples(3)
    if run.evaluation is None:
        names = ["its episodes"]
    pictures = images[0].picture(trials.steps.observation, np).astype(np.uint8)
    # Of stacked frames, the latest.
    pictures = pictures[..., -3:] if pictures.shape[-1] % 3 == 0 else pictures[..., [-1] * 3]
    figure = Figure((WIDTH, 1.05 * len(names)), layout="constrained")
    grid = figure.subplots(len(names), pictures.shape[1], squeeze=False)
    for trial, (name, row) in enumerate(zip(names, grid, strict=True)):
        for time, axes in enumerate(row):
            axes.imshow(pictures[trial, time], interpolation="nearest")
            axes.set(xticks=[], yticks=[], title=f"{trials.steps.reward[trial, time]:.3g}")
            axes.spines[:].set(visible=True, color="#cccccc")
        row[0].set_ylabel(name.removesuffix(" trial"))
    caption = "Evenly spaced steps of a trial, at the agent's resolution, with each one's reward."
    return Picture("What the agent sees", caption, figure)
