"""Figures of a distilled controller's codes, and of the trials that a certificate shows."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from beliefrl.distillation.controller import Blueprint
from beliefrl.reporting.drawing import COLOURS, WIDTH, Picture, colour
from beliefrl.store.certificates import Example, Graph
from beliefrl.verify.latent import unpacked

_NODES, _BARS, _LEAST_CHANCE, _OBSERVATIONS = 24, 60, 0.03, 8


def usage(
    blueprint: Blueprint,
    codes: Int[np.ndarray, " code"],
    visits: Float[np.ndarray, " code"],
    of: str,
) -> Picture:
    bits = unpacked(codes, blueprint.code_bits)
    playing = ~bits[:, blueprint.label_bits - 1]
    bits, shares = bits[playing], visits[playing] / visits[playing].sum()
    figure = Figure(figsize=(WIDTH, 3), layout="constrained")
    by_bit, by_code = figure.subplots(1, 2)
    shown = [i for i in range(blueprint.code_bits) if not -2 <= i - blueprint.label_bits < 0]
    shades = [colour(i < blueprint.label_bits) for i in shown]
    by_bit.bar([blueprint.bit_names[i] for i in shown], (shares @ bits)[shown], color=shades)
    by_bit.tick_params(axis="x", rotation=45)
    for text in by_bit.get_xticklabels():
        text.set(ha="right", rotation_mode="anchor")
    learned = bits[:, blueprint.label_bits :]
    used = (learned.any(axis=0) & ~learned.all(axis=0)).sum()
    title = f"{used} of {learned.shape[1]} learned bits are used"
    by_bit.set(ylim=(0, 1), ylabel="share of states where it is 1", title=title)
    ranked = np.sort(shares)[::-1][:_BARS]
    by_code.bar(np.arange(len(ranked)) + 1, ranked, color=colour(0))
    title = f"{len(shares):,} codes are visited"
    by_code.set(xlabel="codes, by rank", ylabel="share of states", title=title)
    by_code.xaxis.set_major_locator(MaxNLocator(integer=True))
    return Picture(
        "Bits and codes", f"Over {of}. Labels are orange, and learned bits blue.", figure
    )


def graph(blueprint: Blueprint, model: Graph) -> Picture:
    count, names = blueprint.label_bits, blueprint.bit_names
    bits = unpacked(model.codes, blueprint.code_bits)
    # Ends are visited once a trial, and would else lose out to every state on the way.
    ends = np.flatnonzero(bits[:, count - 2 : count].any(axis=1))
    ends = ends[np.argsort(-model.visits[ends])[: _NODES // 4]]
    ranked = [i for i in np.argsort(-model.visits) if i not in ends]
    nodes = np.array([*ends, *ranked[: _NODES - len(ends)]])
    nodes = nodes[np.argsort(model.mean_step[nodes] + 1e9 * bits[nodes, count - 1])]
    angles = np.pi / 2 - 2 * np.pi * np.arange(len(nodes)) / len(nodes)
    at = dict(zip(nodes, np.column_stack([np.cos(angles), np.sin(angles)]), strict=True))
    figure = Figure(figsize=(WIDTH, 6), layout="constrained")
    axes = figure.subplots()
    axes.set(xlim=(-1.3, 1.3), ylim=(-1.25, 1.25), aspect="equal")
    axes.axis("off")
    for (origin, following), chance in zip(model.edges.T, model.chances, strict=True):
        if origin != following and origin in at and following in at and chance >= _LEAST_CHANCE:
            look = {"arrowstyle": "-|>", "connectionstyle": "arc3,rad=0.2", "color": "0.35"}
            arrow = look | {"lw": 0.3 + 2.5 * chance, "shrinkA": 11, "shrinkB": 11, "alpha": 0.7}
            axes.annotate("", at[following], at[origin], arrowprops=arrow)
    kinds: dict[str, Line2D] = {}
    for node, place in at.items():
        kind = ", ".join(np.array(names[:count])[bits[node, :count]]) or "no label"
        if kind not in kinds:
            marker = "osD"[len(kinds) // len(COLOURS)]
            shade = "0.75" if kind == "no label" else colour(len(kinds))
            kinds[kind] = Line2D([], [], color=shade, marker=marker, ls="")
        size = 7 + 13 * np.sqrt(model.visits[node] / model.visits.max())
        axes.plot(*place, marker=kinds[kind].get_marker(), color=kinds[kind].get_color(), ms=size)
        text = (
            "reset" if bits[node, count - 1] else "".join("01"[int(x)] for x in bits[node, count:])
        )
        axes.text(1.2 * place[0], 1.13 * place[1], text, ha="center", va="center", size=8)
    figure.legend(kinds.values(), kinds, loc="outside right center", fontsize=8)
    share = model.visits[nodes].sum() / model.visits.sum()
    caption = (
        f"{len(nodes)} of {len(model.codes):,} codes, with {share:.0%} "
        "of the visits, clockwise from the top by the mean step of a visit. Colour shows the "
        "labels, text the learned bits, and size the visits. An arrow's width is its chance over "
        f"all steps; those under {_LEAST_CHANCE:.0%}, and loops, are left out."
    )
    return Picture("The latent graph", caption, figure)


def trial(names: Sequence[str], example: Example, what: str) -> Picture:
    shown = [index for index, name in enumerate(names) if name != "reset"]
    heights = (1.8, 0.16 * len(shown) + 0.3)
    figure = Figure(figsize=(WIDTH, sum(heights) + 0.5), layout="constrained")
    observed, lit = figure.subplots(2, 1, sharex=True, height_ratios=heights)
    for index, series in enumerate(example.observations.T[:_OBSERVATIONS]):
        observed.plot(series, color=colour(index), linewidth=1.1, label=f"obs[{index}]")
    observed.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)
    bits = unpacked(example.codes, len(names))[:, shown].T
    lit.imshow(bits, cmap="Blues", vmin=0, vmax=1.2, aspect="auto", interpolation="nearest")
    lit.set_yticks(range(len(shown)), [names[index] for index in shown], size=8)
    lit.set_xlabel("state along the path")
    lit.locator_params("x", integer=True)
    caption = f"Its return is {example.rewards.sum():.5g}. A bit is blue where it is 1."
    return Picture(what, caption, figure)
