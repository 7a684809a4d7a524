"""Figures of the belief at work during one trial."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from beliefrl.agents.policy import ContextPolicy
from beliefrl.core.policy import Policy
from beliefrl.core.trials import Transition, Trials
from beliefrl.envs.spec import Spec
from beliefrl.reporting.drawing import WIDTH, Picture, colour
from beliefrl.reporting.replay import Replay, decoded_rewards
from beliefrl.reporting.source import RunData

_COLUMNS, _PANELS, _MESH = 6, 18, 40
_PATH = "#d55e00"


def latent(run: RunData, trial: Replay) -> Picture:
    figure = Figure(figsize=(WIDTH, 4.2), layout="constrained")
    panels = figure.subplots(3, 1, sharex=True, height_ratios=(2, 2, 1))
    for axes, label, values in zip(panels, ("mean", "spread"), trial.beliefs, strict=False):
        for dimension, series in enumerate(np.asarray(values).T):
            axes.plot(series, color=colour(dimension), linewidth=1.1)
        axes.set_ylabel(label)
    panels[1].set_ylim(bottom=0)
    panels[2].plot(
        np.arange(len(trial.steps.reward)) + 1, trial.steps.reward, ".", color="0.2", ms=4
    )
    panels[2].set(ylabel="reward", xlabel="steps seen")
    panels[2].xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in panels:
        for start in trial.episode_starts[1:]:
            axes.axvline(start, color="0.85", linewidth=1, zorder=0)
    figure.align_ylabels()
    caption = (
        "Each line is one dimension of the latent task variable; the spread is its standard "
        "deviation. Grey lines end episodes. The mean should move, and the spread fall, when the "
        "agent learns something."
    )
    if isinstance(run.policy, ContextPolicy) and run.policy.config.belief.latent == "deterministic":
        panels[1].set_ylabel("scale")
        caption = (
            "Each line is one feature of the history. This latent is deterministic, so its scale "
            "is a feature like its mean, and no measure of doubt. Grey lines end episodes."
        )
    return Picture("The latent over a trial", caption, figure)


def reward_map(run: RunData, trial: Replay) -> Picture | None:
    """Over places where observations have two entries, else over discrete actions."""
    spec = run.record.spec
    if len(spec.observation_categories) == 2:
        return _by_place(run, trial)
    if len(spec.action_categories) == 1 and spec.action_categories[0]:
        return _by_action(run.policy, spec, trial)
    return None


def _by_place(run: RunData, trial: Replay) -> Picture | None:
    spec = run.record.spec
    xs, ys, asked = place_grid(spec, run.examples)
    times = _telling_times(trial)
    rewards = decoded_rewards(run.policy, trial, times, asked)
    if rewards is None:
        return None
    rows = math.ceil(len(times) / _COLUMNS)
    height = 0.2 + rows * (
        0.32 + 1.4 * float(np.clip(np.ptp(ys) / max(np.ptp(xs), 1e-30), 0.5, 1.2))
    )
    figure = Figure(figsize=(WIDTH, height))
    figure.subplots_adjust(0.01, 0.05 / height, 0.885, 1 - 0.3 / height, wspace=0.08, hspace=0.25)
    limits = spec.reward_values or (rewards.min(), rewards.max())
    # A belief spread over many places is faint; the square root keeps it visible.
    norm = PowerNorm(0.5, limits[0], limits[-1], clip=True)
    for index, (time, values) in enumerate(zip(times, rewards, strict=True)):
        axes = figure.add_subplot(rows, _COLUMNS, index + 1, xticks=[], yticks=[])
        image = axes.pcolormesh(xs, ys, values.reshape(len(ys), len(xs)), norm=norm, cmap="Blues")
        axes.spines[:].set(visible=True, color="0.7")
        _draw_path(axes, spec, trial, time)
    ticks = norm.inverse(np.linspace(0, 1, 5))
    bar = figure.add_axes((0.897, 0.1, 0.014, 0.78))
    figure.colorbar(image, bar, label="decoded reward", ticks=ticks, format="%.3g")
    caption = (
        "The reward that the agent expects in each place, averaged over samples of its belief. "
        "The observation's first entry runs across, and its second up. "
        "The line is its path in the current episode and the dot its position. Where it never "
        "goes on such a task, the decoder can only guess."
    )
    star = " The star is the true goal, which it cannot see." if spec.task_is_goal else ""
    return Picture("The decoded reward map, step by step", caption + star, figure)


def _by_action(policy: Policy, spec: Spec, trial: Replay) -> Picture | None:
    steps, count = trial.steps, spec.action_categories[0]
    start = np.repeat(steps.observation[:1], count, axis=0)
    times = list(range(len(steps.reward) + 1))
    rewards = decoded_rewards(
        policy, trial, times, queries(start, np.arange(count)[:, None], start)
    )
    if rewards is None:
        return None
    figure = Figure(figsize=(WIDTH, 2.8), layout="constrained")
    axes = figure.subplots()
    for action, series in enumerate(rewards.T):
        axes.plot(series, color=colour(action), label=f"action {action}")
        after = np.flatnonzero(steps.action[:, 0] == action) + 1
        axes.plot(after, series[after], "o", color=colour(action), ms=5)
    axes.set(xlabel="steps seen", ylabel="decoded reward")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if count <= 8:
        figure.legend(loc="outside right center")
    caption = (
        "The reward that the agent expects from each action in the trial's first state, averaged "
        "over samples of its belief. A dot marks the action that it has just tried."
    )
    if isinstance(policy, ContextPolicy) and getattr(policy.config, "is_keyed", False):
        caption += (
            " It also chooses by its keyed memory, which the belief does not read, so it may "
            "know much more than these lines show."
        )
    return Picture("The decoded rewards, step by step", caption, figure)


def queries(observation: Any, action: Any, next_observation: Any) -> Transition:
    """Transitions to ask the reward decoder about, with zero rewards and no episode ends."""
    zeros = np.zeros(len(action), np.float32)
    fields: Any = [
        np.asarray(x, np.float32) for x in (observation, action, zeros, next_observation)
    ]
    return Transition(*fields, *[zeros > 0] * 2)


def place_grid(spec: Spec, examples: Trials) -> tuple[np.ndarray, np.ndarray, Transition]:
    """The axes of a grid over two-entry observations, and a query for each of its points."""
    xs, ys = (_place_mesh(spec, examples, axis) for axis in range(2))
    places = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
    still = np.zeros((len(places), len(spec.action_categories)))
    return xs, ys, queries(places, still, places)


def _place_mesh(spec: Spec, examples: Trials, axis: int) -> Float[np.ndarray, " point"]:
    """Every value of a discrete entry; else the range that the example trials cover."""
    if count := spec.observation_categories[axis]:
        return np.arange(count, dtype=float)
    seen = [
        x[examples.valid][:, axis]
        for x in (examples.steps.observation, examples.steps.next_observation)
    ]
    values = np.concatenate([*seen, examples.task[:, axis]] if spec.task_is_goal else seen)
    margin = 0.15 * np.ptp(values) or 1.0
    return np.linspace(values.min() - margin, values.max() + margin, _MESH)


def _telling_times(trial: Replay) -> list[int]:
    """Mostly the search up to the first best reward, where the belief changes fastest."""
    rewards = np.asarray(trial.steps.reward)
    length = len(rewards)
    if length < _PANELS:
        return list(range(length + 1))
    found = int(np.argmax(rewards >= rewards.min() + 0.75 * np.ptp(rewards))) + 1
    found = min(found, length - _COLUMNS) if found > 1 else length // 2
    search = np.unique(np.linspace(0, found, _PANELS - _COLUMNS).round())
    rest = np.linspace(found, length, _PANELS - len(search) + 1)[1:].round()
    return np.unique(np.concatenate([search, rest])).astype(int).tolist()


def _draw_path(axes: Axes, spec: Spec, trial: Replay, time: int) -> None:
    starts = [start for start in trial.episode_starts if start < max(time, 1)]
    path = np.vstack(
        [trial.steps.observation[starts[-1]], trial.steps.next_observation[starts[-1] : time]]
    )
    axes.plot(*path.T, color=_PATH, linewidth=1.4)
    if spec.task_is_goal:
        goal = trial.task - np.array(spec.observation_space.get("start", 0))
        axes.plot(*goal, "*", color="gold", markeredgecolor="0.2", markeredgewidth=0.6, ms=13)
    axes.plot(*path[-1], "o", color=_PATH, markeredgecolor="white", markeredgewidth=0.7, ms=6)
    axes.set_title(f"episode {len(starts)}, step {time - starts[-1]}", pad=3)
