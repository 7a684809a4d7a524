"""All that a method may know about a family, as data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from beliefrl.envs.spaces import MASK, Space, action_scaling, categories, mask_entries, offsets
from beliefrl.errors import UsageError

Split = Literal["train", "test"]
MaskSource = Literal["observation", "method", "info"]
References = dict[str, list[float]]
"""The mean return in each episode of a trial, by the name of a reference policy."""
MOST_TRIAL_STEPS, MOST_FEATURES = 100_000, 2**20


@dataclass(frozen=True, kw_only=True, eq=False)
class Spec:
    """A family's spaces, trial length and task counts: all that a method is built from."""

    observation_space: Space
    action_space: Space
    episodes_per_trial: int
    max_episode_steps: int
    task_size: int
    """Length of the vector that describes a task."""
    train_tasks: int | None = None
    """How many training tasks there are; None where every trial draws a new one."""
    test_tasks: int | None = None
    holds_out_tasks: bool = False
    """Whether the test tasks are others than the training tasks."""
    exact_belief_size: int = 0
    reward_values: list[float] | None = None
    """Every reward that can occur, in rising order, where they are few."""
    reward_range: list[float] | None = None
    """The lowest and the highest reward, if the family declares them."""
    task_classes: dict[Split, list[str]] | None = None
    """The class of each listed task, if the family has classes."""
    task_is_goal: bool = False
    """Whether a task is a place in observation space, which pictures can mark."""
    logged_tasks: int = 0
    """How many tasks the logs have to train on; 0 for a run that learns online."""
    continuing: bool = False
    """Whether the job never ends. A trial is then a window of `max_episode_steps`."""
    change_every: int | None = None
    """The mean steps between changes of the task within a trial."""
    shows_reward: bool = True
    """Whether the agent is given its reward as it acts."""

    @property
    def trial_steps(self) -> int:
        return self.episodes_per_trial * self.max_episode_steps

    @cached_property
    def observation_categories(self) -> tuple[int, ...]:
        return categories(self.observation_space)

    @cached_property
    def action_categories(self) -> tuple[int, ...]:
        return categories(self.action_space)

    @cached_property
    def mask(self) -> slice | None:
        """The entries of an observation that say which options of each choice are allowed."""
        return mask_entries(self.observation_space)

    @property
    def state_categories(self) -> tuple[int, ...]:
        """Those of an observation without its action mask."""
        entries, mask = self.observation_categories, self.mask or slice(0, 0)
        return entries[: mask.start] + entries[mask.stop :]

    @property
    def grid(self) -> tuple[int, int] | None:
        """The rows and columns of an observation that is one array of like cells."""
        space = self.observation_space
        shape = space.get("shrunk") or space.get("shape", ())
        if len(shape) not in (2, 3):
            return None
        cells = np.reshape(self.observation_categories, (shape[0] * shape[1], -1))
        return (shape[0], shape[1]) if (cells == cells[0]).all() else None

    @property
    def has_bounded_reals(self) -> bool:
        """Whether its actions are all continuous, with finite bounds."""
        space = self.action_space
        return not any(self.action_categories) and None not in space["low"] + space["high"]

    def check_size(self) -> "Spec":
        if self.trial_steps > MOST_TRIAL_STEPS:
            raise UsageError(
                f"A trial would have {self.trial_steps:,} steps, and the most is "
                f"{MOST_TRIAL_STEPS:,}. Lower max_episode_steps or episodes_per_trial."
            )
        check_spaces(self.observation_space, self.action_space)
        return self

    def require_one_task(self, purpose: str) -> None:
        if self.change_every:
            raise UsageError(
                f"With change_every a trial has several tasks, and {purpose} needs one. Use a "
                "family without it."
            )

    def task_count(self, split: Split) -> int | None:
        return self.train_tasks if split == "train" else self.test_tasks

    def classes_of(self, split: Split) -> list[str]:
        """One name for each task; none without classes."""
        return self.task_classes[split] if self.task_classes else []

    def class_count(self, split: Split) -> int:
        return len(set(self.classes_of(split)))


def is_all_real(spec: Spec) -> bool:
    """Whether no entry of an action or an observation is discrete."""
    return not any((*spec.action_categories, *spec.observation_categories))


def check_spaces(observations: Space, actions: Space) -> None:
    for name, space in (("observation", observations), ("action", actions)):
        if (size := _features(space)) > MOST_FEATURES:
            raise UsageError(
                f"An {name} would be {size:,} numbers, counting each value of a discrete entry, "
                f"and the most is {MOST_FEATURES:,}. Make its space smaller."
            )


def _features(space: Space) -> int:
    if "parts" in space:
        return sum(_features(part) for _, part in space["parts"])
    counted = sum(count or 1 for count in space.get("counts", ()))
    return counted or math.prod(space.get("shrunk") or space["shape"])


def describe_observations(space: Any) -> Space:
    """One with no numbers at all, such as a bandit's, is `padded`: its vector is a single 0."""
    description = _describe(space)
    return description if _features(description) else description | {"padded": True}


def _describe(space: Any) -> Space:
    if isinstance(space, spaces.Dict):
        parts: list[Any] = [[key, _describe(part)] for key, part in space.items()]
        return {"kind": "dict", "parts": parts}
    if isinstance(space, spaces.Tuple):
        parts = [[index, _describe(part)] for index, part in enumerate(space)]
        return {"kind": "tuple", "parts": parts}
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return {"kind": "box", "shape": list(space.shape), "dtype": str(space.dtype)} | _range(
            space
        )
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return {
            "kind": "discrete",
            "shape": list(np.shape(counts)),
            "dtype": str(space.dtype),
            "counts": np.ravel(counts).tolist(),
            "start": np.ravel(space.start).tolist(),
        }
    raise UsageError(
        f"Cannot observe {space!r}. Use Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary, "
        "or a Dict or Tuple of those."
    )


def _range(space: Any) -> Space:
    """The bounds of a possible image, to scale its shades. Omitted for bytes from 0 to 255."""
    if len(space.shape) < 2 or not isinstance(space, spaces.Box) or not space.low.size:
        return {}
    ends = [float(space.low.flat[0]), float(space.high.flat[0])]
    alike = (space.low == ends[0]).all() and (space.high == ends[1]).all()
    usual = space.dtype == np.uint8 and ends == [0, 255]
    return {"range": ends} if alike and not usual and max(map(abs, ends)) < 1e30 else {}


def describe_actions(space: Any) -> Space:
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        return _flattened(_action_layout(space))
    if isinstance(space, spaces.MultiBinary):
        return _describe(spaces.MultiDiscrete(np.full(space.shape, 2), np.int8))
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete):
        raise UsageError(
            f"No method can act in the action space {space!r}. Use Gymnasium's Box, Discrete, "
            "MultiDiscrete, MultiBinary, or a Dict or Tuple of those."
        )
    description = _describe(space)
    if isinstance(space, spaces.Box):
        for side, bounds in (("low", space.low), ("high", space.high)):
            # Some environments write "unbounded" as the largest float.
            description[side] = [float(b) if abs(float(b)) < 1e30 else None for b in bounds.flat]
    return description


def _action_layout(space: Any) -> Space:
    if not (isinstance(space, spaces.Dict | spaces.Tuple) and len(space)):
        return describe_actions(space)
    kind, parts = ("dict", space.items()) if isinstance(space, spaces.Dict) else ("tuple", None)
    return {"kind": kind, "parts": [[k, _action_layout(x)] for k, x in parts or enumerate(space)]}


def _flattened(layout: Space) -> Space:
    """A mix of choices and real numbers is a box with `counts`, which are 0 for the real ones."""
    counts, start = list(categories(layout)), offsets(layout).astype(int).tolist()
    flat = {"shape": [len(counts)], "counts": counts, "start": start, "layout": layout}
    if all(counts):
        return {"kind": "discrete", "dtype": "int64"} | flat
    bounds = np.concatenate([action_scaling(x)[2:] for _, x in leaves(layout)], axis=1).tolist()
    low, high = ([x if math.isfinite(x) else None for x in side] for side in bounds)
    return {"kind": "box", "dtype": "float64", "low": low, "high": high} | flat


def leaves(space: Space, keys: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Space]]:
    """The arrays of a space, each with the keys that lead to it."""
    if "parts" not in space:
        yield keys, space
    for key, part in space.get("parts", ()):
        yield from leaves(part, (*keys, key))


def mask_fits(entries: int, actions: Space) -> bool:
    return all(counts := categories(actions)) and entries == sum(counts)


def with_mask(observations: Space, actions: Space, source: MaskSource | None) -> Space:
    if source in (None, "observation"):
        return observations | ({"mask": source} if source else {})
    mask = {"kind": "box", "shape": [sum(categories(actions))], "dtype": "int8"}
    return {"kind": "dict", "parts": [["observation", observations], [MASK, mask]], "mask": source}
