"""How the camera moves, and what a move earns (GAIT; Xie et al., 2023)."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from beliefrl.errors import UsageError
from beliefrl.settings.values import Count, read_range

Pose = Float[np.ndarray, "*batch 5"]
"""x, y and z in the camera box, yaw over 180 degrees and pitch over 90: each from -1 to 1."""
Action = Float[np.ndarray, "5"]
STRIDE, OUT_OF_BOUNDS, SLOTS, WINDOW = 0.25, -10.0, 4, 3
EMPTY_SLOT, EMPTY_DISTANCE = -1.5, 4.0
_YAW, _PITCH, _LEAST_SPREAD = 3, 4, 0.1
_MOVING, _TURNING, _ALL = slice(0, 3), slice(3, 5), slice(0, 5)


class Flight(NamedTuple):
    """One tour so far."""

    pose: Pose
    actions: Float[np.ndarray, "step 5"]
    """A zero, and then all that were taken."""
    excluded: Pose
    """The poses to keep away from; there may be none."""
    radii: Float[np.ndarray, " slot"]

    @property
    def steps(self) -> int:
        return len(self.actions) - 1

    @property
    def in_bounds(self) -> bool:
        return bool(np.abs(self.pose[_MOVING]).max() <= 1)


def distance(one: Pose, other: Pose) -> Float[np.ndarray, "*batch"]:
    return np.linalg.norm(_offset(one, other), axis=-1)


def _offset(one: Pose, other: Pose) -> Pose:
    """Yaw goes the short way round."""
    gap = one - other
    gap[..., _YAW] = _wrapped(gap[..., _YAW])
    return gap


@dataclass(frozen=True)
class Rules:
    max_episode_steps: Count = 15
    """Steps in a tour. The last one ends it for good."""
    clip_position: bool = False
    """Keep the camera in its box, in place of paying -10 for each step outside."""
    combine: Literal["product", "lifted", "penalty"] = "product"
    """Of score A, diversity D and smoothness S. `product` is A D S, which suits scores that are
    never negative; `lifted` is (A + |least_score|) (1 + D) (1 + S) / 4; `penalty` is the product,
    but A - (1 - D S) |A| / 2 where A is negative."""
    least_score: float = 0.0
    """The lowest score of a view, for `lifted`."""
    diversity: Literal["nearest", "gaussian", "none"] = "nearest"
    """D is the least of distance over radius, up to 1; or a mean of inverted bells; or 1."""
    exclusions: Literal["earlier", "uniform"] = "earlier"
    """Keep away from where the earlier tours of five ended, or from four random poses."""
    radii: tuple[float, ...] = (0.3, 1.3)
    """Each such pose gets a radius in this range. It is observed, unless both ends are equal."""
    shows_distances: bool = True
    """Observe the distance to each such pose."""
    shows_offsets: bool = False
    """Observe those poses relative to the camera's, as `offsets` in place of `exclusions`."""
    smoothness: Literal["split", "whole", "translation", "none"] = "split"
    """Compare actions by translation and rotation apart, as a whole, by translation, or not."""
    window: Literal["worst", "product", "mean"] = "worst"
    """Compare with the last three actions, by the worst and the mean likeness or by a weighted
    product; or with the mean of all actions so far."""

    def __post_init__(self) -> None:
        read_range("env.radii", self.radii)
        if self.radii[0] <= 0:
            raise UsageError(f"env.radii must be above 0, got {self.radii[0]}.")

    def moved(self, flight: Flight, action: Action) -> Flight:
        pose = flight.pose + STRIDE * action
        pose[_YAW], pose[_PITCH] = _wrapped(pose[_YAW]), np.clip(pose[_PITCH], -1, 1)
        if self.clip_position:
            pose[_MOVING] = pose[_MOVING].clip(-1, 1)
        return flight._replace(pose=pose, actions=np.vstack([flight.actions, action]))

    def reward(self, flight: Flight, score: float) -> float:
        """For the move that led to `flight`, whose view has this score."""
        if not flight.in_bounds:
            return OUT_OF_BOUNDS
        diverse, smooth = self.diversity_of(flight), self.smoothness_of(flight)
        if self.combine == "lifted":
            return (score + abs(self.least_score)) * (1 + diverse) * (1 + smooth) / 4
        if self.combine == "penalty" and score < 0:
            return score - (1 - diverse * smooth) * abs(score) / 2
        return score * diverse * smooth

    def diversity_of(self, flight: Flight) -> float:
        if self.diversity == "none" or not len(flight.excluded):
            return 1.0
        ratios = distance(flight.excluded, flight.pose) / flight.radii[: len(flight.excluded)]
        if self.diversity == "gaussian":
            return float(1 - np.exp(-4.5 * ratios**2).sum() / SLOTS)
        return min(1.0, float(ratios.min()))

    def smoothness_of(self, flight: Flight) -> float:
        if self.smoothness == "none":
            return 1.0
        past, action = self._compared(flight.actions[:-1]), flight.actions[-1]
        if self.smoothness != "split":
            return self._likeness(past, action, _ALL if self.smoothness == "whole" else _MOVING, 2)
        moving = self._likeness(past, action, _MOVING, 2)
        return (moving + self._likeness(past, action, _TURNING, 1)) / 2

    def action_rows(self, flight: Flight) -> Float[np.ndarray, "row 5"]:
        """All that the next step's smoothness depends on, beside the time."""
        past = self._compared(flight.actions)
        rows = 1 if self.window == "mean" else WINDOW
        return np.vstack([np.zeros((rows - len(past), 5)), past])

    def exclusion_rows(self, flight: Flight) -> Float[np.ndarray, "slot column"]:
        rows, filled = np.full((SLOTS, 7), EMPTY_SLOT), len(flight.excluded)
        rows[:, 5], rows[:, 6] = EMPTY_DISTANCE, flight.radii
        offsets = _offset(flight.excluded, flight.pose)
        rows[:filled, :5] = offsets if self.shows_offsets else flight.excluded
        rows[:filled, 5] = distance(flight.excluded, flight.pose)
        return rows[:, [True] * 5 + [self.shows_distances, self.radii[0] != self.radii[1]]]

    def _compared(self, actions: Float[np.ndarray, "step 5"]) -> Float[np.ndarray, "row 5"]:
        return actions.mean(axis=0, keepdims=True) if self.window == "mean" else actions[-WINDOW:]

    def _likeness(self, past: np.ndarray, action: Action, part: slice, strictness: int) -> float:
        """g_j = exp(-|a - u_j|^2 / 2 c_j^2), with c_j = max(|u_j| / strictness, 0.1)"""
        sized = _ALL if (self.window, self.smoothness) == ("mean", "translation") else part
        spreads = np.maximum(np.linalg.norm(past[:, sized], axis=1) / strictness, _LEAST_SPREAD)
        bells = np.exp(-np.square(past - action)[:, part].sum(axis=1) / (2 * spreads**2))
        if self.window == "product":
            return float(np.prod(1 - (1 - bells) / 2.0 ** np.arange(len(bells))[::-1]))
        return float(bells.min() + bells.mean()) / 2


def _wrapped(angle: Float[np.ndarray, "*batch"]) -> Float[np.ndarray, "*batch"]:
    return (angle + 1) % 2 - 1
