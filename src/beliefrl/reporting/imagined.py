"""What the tasks of virtual trials look like."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from matplotlib.figure import Figure

from beliefrl.agents.policy import ContextPolicy
from beliefrl.agents.ppo_policy import RolloutExtras
from beliefrl.agents.virtual import VirtualAgentConfig, VirtualTrials
from beliefrl.compiling import compile_program
from beliefrl.core.policy import observe_batch
from beliefrl.core.trials import Transition, Trials
from beliefrl.evaluation.scoring import CLASS_EXAMPLES
from beliefrl.reporting.beliefs import place_grid
from beliefrl.reporting.drawing import WIDTH, Picture
from beliefrl.reporting.replay import memories
from beliefrl.reporting.source import RunData

_TASKS = 12
_TITLE = "What imagined tasks look like"
_SOURCE = (
    "Each is drawn as in training and shown as it stands at the end of a virtual trial, without "
    "dropout. If all look the same, virtual trials teach nothing new."
)


def imagined_tasks(run: RunData) -> Picture | None:
    policy: Any = run.policy
    if (
        not isinstance(getattr(policy, "config", None), VirtualAgentConfig)
        or not policy.config.virtual.active
    ):
        return None
    trials, names = run.named_examples(CLASS_EXAMPLES)
    if len(run.record.spec.observation_categories) == 2:
        return _by_place(run, trials)
    lengths = np.asarray(trials.steps.episode_end).argmax(axis=1) + 1
    first_episodes = np.arange(trials.valid.shape[1]) < lengths[:, None]
    steps = jax.tree.map(lambda leaf: leaf[first_episodes], trials.steps)
    rewards = np.vstack([steps.reward, imagined_rewards(policy, trials, steps)])
    figure = Figure(figsize=(WIDTH, 3.8), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(rewards, "Blues", aspect="auto", interpolation="nearest")
    axes.set_xticks(lengths.cumsum() - lengths / 2, [name[:18] for name in names], fontsize=8)
    axes.set_yticks(range(_TASKS + 1), ["real", *(f"imagined {n + 1}" for n in range(_TASKS))])
    axes.vlines(lengths.cumsum()[:-1] - 0.5, -0.5, _TASKS + 0.5, color="0.3", linewidth=1)
    axes.axhline(0.5, color="0.3", linewidth=1)
    figure.colorbar(image, label="reward")
    caption = (
        "Each block is a real episode, step by step. The top row is what it earned in its own "
        "task, and each other row what one imagined task would pay for the same steps. "
    )
    return Picture(_TITLE, caption + _SOURCE, figure)


def imagined_rewards(
    policy: ContextPolicy, trials: Trials, asked: Transition
) -> Float[np.ndarray, "task step"]:
    """What some imagined tasks pay for the steps `asked`. They are made from real `trials`."""
    return np.asarray(compile_program(_imagine)(policy, trials, asked))


def _imagine(policy: Any, trials: Trials, asked: Transition) -> Array:
    config, count = policy.config.virtual, len(trials.valid)
    keys = jax.random.split(jax.random.key(0), 3)
    before = jax.tree.map(lambda leaf: leaf[:, :-1], memories(policy, trials))
    imagination = VirtualTrials.create(config, policy, count)
    noted = trials._replace(extras=RolloutExtras(before, *[jnp.zeros(0)] * 3))
    imagination = imagination.after(policy, noted, jnp.ones(()), keys[0])
    # The real trials play beside virtual ones that repeat their steps.
    rows = np.arange(count + _TASKS)
    virtual = jnp.asarray(rows >= count)
    tasks = config.invent(keys[1], policy, imagination.sampler_state, virtual)
    _, noise = imagination.draw(policy, keys[2], len(rows), trials.valid.shape[1])

    def step(memory: Any, at: Any) -> Any:
        drawn = ((virtual, tasks), at[2])
        return observe_batch(policy, imagination, memory, at[0], at[1], drawn)[0], None

    by_time = jax.tree.map(lambda x: x[rows % count].swapaxes(0, 1), (trials.steps, trials.valid))
    start = jax.vmap(policy.start, axis_size=len(rows))()
    memory = jax.lax.scan(step, start, (*by_time, noise))[0]
    latents = config.latents(policy, memory, tasks, jnp.zeros_like(noise.latent[0]))
    return imagination.decode(policy, latents[count:], asked)


def _by_place(run: RunData, trials: Trials) -> Picture:
    spec, policy = run.record.spec, run.policy
    assert isinstance(policy, ContextPolicy)
    xs, ys, asked = place_grid(spec, trials)
    rewards = imagined_rewards(policy, trials, asked)
    figure = Figure(figsize=(WIDTH, 3.2), layout="constrained")
    panels = figure.subplots(2, _TASKS // 2, subplot_kw={"xticks": [], "yticks": []})
    for axes, values in zip(panels.flat, rewards, strict=True):
        grid = values.reshape(len(ys), len(xs))
        image = axes.pcolormesh(xs, ys, grid, vmin=rewards.min(), vmax=rewards.max(), cmap="Blues")
        axes.spines[:].set(visible=True, color="0.7")
    figure.colorbar(image, ax=panels, label="reward")
    return Picture(
        _TITLE, "The reward in each place, for twelve imagined tasks. " + _SOURCE, figure
    )
