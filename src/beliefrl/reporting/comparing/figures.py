"""The figures of a comparison."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from beliefrl.reporting.comparing import statistics
from beliefrl.reporting.comparing.scores import AGGREGATES, Comparison
from beliefrl.reporting.comparing.statistics import Estimate
from beliefrl.reporting.drawing import COLOURS, WIDTH, Picture, colour

_MOST_METHODS, _MOST_PANELS, _POINTS, _CURVE_RESAMPLES = 16, 12, 40, 500


class Figures:
    """Draws each method in one style throughout. Of too many methods, the best are shown."""

    def __init__(self, compared: Comparison) -> None:
        self._compared = compared
        best = [*dict.fromkeys([*compared.ranked, *compared.methods])][:_MOST_METHODS]
        self._shown = [method for method in compared.methods if method in best]
        self._ranked = compared.ranked[:_MOST_METHODS]
        self._note = f" Only {_MOST_METHODS} methods are shown." * (
            len(best) < len(compared.methods)
        )

    def all(self) -> dict[str, Picture]:
        pictures = {}
        if self._ranked:
            pictures = {"aggregates": self._aggregates(), "profiles": self._profiles()}
        if self._compared.improvements:
            pictures["improvement"] = self._improvement()
        return pictures | ({"curves": self._curves()} if self._shown else {})

    def _aggregates(self) -> Picture:
        figure = Figure(figsize=(WIDTH, 0.9 + 0.3 * len(self._ranked)), layout="constrained")
        for axes, name in zip(figure.subplots(1, 4, sharey=True), AGGREGATES, strict=True):
            estimates = [self._compared.aggregates[x][name] for x in self._ranked]
            self._bars(axes, estimates, self._ranked, [*map(_short, self._ranked)])
            axes.set_title(name)
        figure.supxlabel("normalised score", fontsize=9)
        caption = "Bars are 95% stratified bootstrap intervals. A lower gap is better."
        return Picture("Scores", caption + self._note, figure)

    def _improvement(self) -> Picture:
        pairs = list(self._compared.improvements)[: _MOST_METHODS - 1]
        figure = Figure(figsize=(WIDTH, 0.8 + 0.3 * len(pairs)), layout="constrained")
        axes, labels = figure.subplots(), [f"{_short(x)}  >  {_short(y)}" for x, y in pairs]
        estimates = [self._compared.improvements[pair] for pair in pairs]
        self._bars(axes, estimates, [first for first, _ in pairs], labels)
        axes.axvline(0.5, color="0.5", linestyle="--", linewidth=1)
        axes.set(xlim=(-0.01, 1.01), xlabel="probability of improvement")
        caption = "A lead is clear where the bar lies wholly to the right of one half."
        return Picture("Probability of improvement", caption, figure)

    def _profiles(self) -> Picture:
        scores = {method: self._compared.scores[method] for method in self._ranked}
        every = np.concatenate([runs for by_env in scores.values() for runs in by_env])
        thresholds = np.linspace(min(0, every.min()) - 0.02, max(1, every.max()) + 0.02, 201)
        figure = Figure(figsize=(WIDTH, 4), layout="constrained")
        axes = figure.subplots()
        for method, by_env in scores.items():
            self._band(axes, thresholds, statistics.profile(by_env, thresholds), method)
        axes.set(xlabel="normalised score", ylabel="share of runs above it", ylim=(-0.02, 1.02))
        self._legend(figure, self._ranked)
        caption = "A curve that lies above another everywhere belongs to the better method."
        return Picture("Performance profiles", caption + self._note, figure)

    def _curves(self) -> Picture:
        compared, envs = self._compared, self._compared.envs[:_MOST_PANELS]
        columns = min(3, len(envs))
        rows = math.ceil(len(envs) / columns)
        figure = Figure(figsize=(WIDTH, 1.2 + 2.4 * rows), layout="constrained")
        for index, env in enumerate(envs, 1):
            axes = figure.add_subplot(rows, columns, index, title=_short(env), xlabel="frames")
            for method in self._shown:
                curves = [
                    np.transpose(x.curve) for x in compared.cells.get((env, method), []) if x.curve
                ]
                if curves:
                    span = (max(x[0, 0] for x in curves), min(x[0, -1] for x in curves))
                    frames = np.linspace(*span, _POINTS)
                    returns = [np.transpose([np.interp(frames, *curve) for curve in curves])]
                    found = statistics.estimate(
                        statistics.interquartile_mean, returns, _CURVE_RESAMPLES
                    )
                    self._band(axes, frames, found, method)
            scale = compared.scales[env]
            for level, name in ((scale.low, scale.low_name), (scale.high, scale.high_name)):
                axes.axhline(level, color="0.5", linestyle=":", linewidth=1)
                place: Any = {
                    "transform": axes.get_yaxis_transform(),
                    "ha": "right",
                    "va": "bottom",
                }
                axes.text(0.99, level, _short(name), size=7, color="0.4", **place)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.set_ylabel("trial return" * (index % columns == 1 or columns == 1))
        self._legend(figure, self._shown)
        caption = (
            "The interquartile mean over seeds of the evaluations in training, with 95% intervals. "
            "Dotted lines are the scores 0 and 1."
        )
        caption += f" Only {_MOST_PANELS} environments are shown." * (envs != compared.envs)
        return Picture("Learning curves", caption + self._note, figure)

    def _look(self, method: str) -> dict[str, Any]:
        index = self._shown.index(method)
        return {"color": colour(index), "linestyle": "-" if index < len(COLOURS) else "--"}

    def _bars(
        self, axes: Axes, estimates: list[Estimate], methods: list[str], labels: list[str]
    ) -> None:
        for row, ((value, low, high), method) in enumerate(zip(estimates, methods, strict=True)):
            axes.barh(row, high - low, 0.6, low, color=self._look(method)["color"], alpha=0.7)
            axes.vlines(value, row - 0.3, row + 0.3, color="black", linewidth=1.2)
        axes.use_sticky_edges = False
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.locator_params("x", nbins=4)

    def _band(self, axes: Axes, x: np.ndarray, found: Estimate, method: str) -> None:
        look = self._look(method)
        axes.plot(x, found.value, linewidth=1.4, marker="o" * (not np.ptp(x)), **look)
        axes.fill_between(x, found.low, found.high, color=look["color"], alpha=0.15, linewidth=0)

    def _legend(self, figure: Figure, methods: list[str]) -> None:
        handles = [Line2D([], [], **self._look(method)) for method in methods]
        figure.legend(handles, [*map(_short, methods)], loc="outside lower center", ncols=4)


def _short(name: str) -> str:
    return name if len(name) <= 36 else f"{name[:17]}…{name[-18:]}"
