"""Recovering a PID from its logs: linear in the latest observations, with an integral and limits.

A network only comes near such a controller, and may part from it on units unlike the logged ones.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from jaxtyping import Float
from threadpoolctl import threadpool_limits

from beliefrl.envs.spaces import action_scaling, scaled_limits
from beliefrl.envs.spec import Spec
from beliefrl.logs.regression import robust_weights
from beliefrl.logs.table import Logs
from beliefrl.settings.values import Fraction

_LAGS, _WINDOWS, _LENGTH, _MOST_GAINS = (1, 2, 8), 200, 100, 256
_EXACT, _AT_LIMIT = 0.004, 1e-4
"""Tolerances, as shares of half an action's range."""
_TRACKING = (1.0, 0.5, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01)


@dataclass(frozen=True, kw_only=True)
class LawConfig:
    """All are judged from the logs. Actions are in half ranges, and matrices are flat."""

    gains: tuple[float, ...] = ()
    """By action, lag and observation entry. If there are any, the agent is this control law."""
    centre: tuple[float, ...] = ()
    """Subtracted from each observation first."""
    integral_gains: tuple[float, ...] = ()
    """By action: one for each observation entry, and then a constant."""
    start: tuple[float, ...] = ()
    """Each action's integral at the start."""
    clamp: tuple[float, ...] = ()
    """The middle of each integral's range, if that is limited to the width of its action's."""
    freeze: Literal["never", "saturated", "pushing"] = "never"
    """When an integral stops: while its action is at a limit, or while it pushes beyond that."""
    tracking: Fraction = 0.0
    """The share of an action's excess over its limit that each step takes from its integral."""
    resets: bool = True
    """Whether each episode starts afresh."""


def law_step(
    law: LawConfig,
    limits: tuple[Any, Any],
    integral: Float[Any, "unit action"],
    past: Float[Any, "unit lag observation"],
    xp: Any = np,
) -> tuple[Any, Any]:
    """(the action, the next integral). `past` is centred, with the present observation first."""

    def rows(values: Any) -> Any:
        return np.float32(values).reshape(len(law.start), -1).T

    slopes = rows(law.integral_gains)
    wanted = integral + past.reshape(len(past), -1) @ rows(law.gains)
    action = xp.clip(wanted, *map(rows, limits))
    push = past[:, 0] @ slopes[:-1] + slopes[-1:]
    if law.freeze != "never":
        excess = (wanted - action) * (push if law.freeze == "pushing" else wanted - action)
        push = xp.where(excess > 0, 0, push)
    integral = integral + push + law.tracking * (action - wanted)
    if law.clamp:
        integral = xp.clip(integral, rows(law.clamp) - 1, rows(law.clamp) + 1)
    return action, integral


@threadpool_limits.wrap(1)
def recover(logs: Logs, spec: Spec) -> LawConfig | None:
    """None unless such a law, left to itself, repeats the logged actions on most stretches."""
    rng, limits = np.random.default_rng(0), scaled_limits(spec.action_space)
    episodes = np.flatnonzero(~logs.held_out[logs.episode_task])
    length = min(_LENGTH, int(np.median(logs.lengths[episodes])))
    episodes = episodes[logs.lengths[episodes] >= length]
    drawn = rng.choice(episodes, _WINDOWS, p=logs.lengths[episodes] / logs.lengths[episodes].sum())
    first = logs.borders[drawn] + rng.integers(logs.lengths[drawn] - length + 1) * logs.continuing
    steps, (middle, radius, _, _) = (
        logs.take(first[:, None] + np.arange(length)),
        action_scaling(spec.action_space),
    )
    centre = steps.observation.mean(axis=(0, 1)).astype(float)
    seen, taken = steps.observation - centre, (steps.action - middle) / radius
    free = (taken > limits[0] + _AT_LIMIT) & (taken < limits[1] - _AT_LIMIT)
    fits = []
    for lags in (
        x for x in _LAGS if 3 * x <= length and (x == 1 or x * len(centre) <= _MOST_GAINS)
    ):
        past = seen[:, np.maximum(np.arange(length)[:, None] - np.arange(lags), 0)]
        # In the middle of a run, the first steps lack their past.
        past, own, usable = (x[:, (lags - 1) * logs.continuing :] for x in (past, taken, free))
        for integrates in (False, True):
            base = replace(_fitted(past, own, usable, integrates), centre=tuple(centre))
            for law in _anti_windups(base, (middle, radius)) if integrates else [base]:
                fits.append(_tried(law, limits, past, own, usable, integrates))
    least = min((error for error, _ in fits), default=np.inf)
    exact = min(_EXACT, 0.03 * taken.std(axis=(0, 1)).min())
    # The simplest that is about as good as any.
    return next((law for error, law in fits if error <= min(1.5 * least + 1e-5, exact)), None)


def _fitted(past: Any, taken: Any, free: Any, integrates: bool) -> LawConfig:
    """With an integral, the change in an action is linear too."""
    x, size = past.reshape(*past.shape[:2], -1), past.shape[-1]
    if integrates:
        x = np.concatenate([np.diff(x, axis=1), past[:, :-1, 0]], axis=-1)
        taken, free = np.diff(taken, axis=1), free[:, 1:] & free[:, :-1]
    weights = np.array(
        [
            robust_weights(x[rows], y[rows, None])[:, 0]
            for y, rows in zip(np.moveaxis(taken, -1, 0), np.moveaxis(free, -1, 0), strict=True)
        ]
    )
    count = past.shape[2] * size
    slopes = weights[:, count:] if integrates else np.zeros((len(weights), size + 1))
    flat = {"gains": weights[:, :count], "integral_gains": slopes, "start": weights[:, -1]}
    return LawConfig(**{name: tuple(x.ravel().tolist()) for name, x in flat.items()})  # type: ignore[arg-type]


def _anti_windups(law: LawConfig, scaling: tuple[Any, Any]) -> list[LawConfig]:
    """The usual ways of keeping an integral from running away."""
    gains = np.reshape(law.gains, (len(law.start), -1, len(law.centre))).sum(axis=1)
    # An integral may be held within the action's limits, or as far on both sides of zero.
    middles = (gains @ law.centre - x for x in (0, scaling[0] / scaling[1]))
    return [
        *(replace(law, freeze=x) for x in ("saturated", "pushing", "never")),
        *(replace(law, tracking=x) for x in _TRACKING),
        *(replace(law, clamp=tuple(x.tolist())) for x in middles),
    ]


def _tried(
    law: LawConfig, limits: Any, past: Any, taken: Any, free: Any, integrates: bool
) -> tuple[float, LawConfig]:
    """Its mean error in all but the worst tenth of the stretches, and the law with its start."""
    implied = (
        taken - past.reshape(*past.shape[:2], -1) @ np.reshape(law.gains, (len(law.start), -1)).T
    )
    # An integral shows only once its action is off its limits.
    known = free.cumsum(axis=1) > (0 if integrates else -1)
    integral, errors = np.tile(law.start, (len(past), 1)), []
    for step in range(past.shape[1]):
        shows = integrates & free[:, step] & ~(known[:, step - 1] & (step > 0))
        integral = np.where(shows, implied[:, step], integral)
        action, integral = law_step(law, limits, integral, past[:, step])
        errors.append(np.abs(action - taken[:, step]) * known[:, step])
    if integrates and free[:, 0].any(axis=0).all():
        starts = np.where(free[:, 0], implied[:, 0], np.nan)
        usual = np.nanmedian(starts, axis=0)
        resets = bool(np.nanmedian(np.abs(starts - usual)) < _EXACT)
        law = replace(law, start=tuple(usual.tolist()), resets=resets)
    by_stretch = np.sort(np.mean(errors, axis=0).max(axis=1))
    # A controller that only switches between its limits leaves nothing to check.
    error = (
        by_stretch[: int(0.9 * len(by_stretch))].mean()
        if free.mean(axis=(0, 1)).min() > 0.2
        else np.inf
    )
    return float(error), law
