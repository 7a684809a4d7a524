"""How to learn from given logs, and why, in words for the user."""

import math
from typing import Any, NamedTuple

import numpy as np

from beliefrl.envs.spaces import action_scaling
from beliefrl.envs.spec import Spec, is_all_real
from beliefrl.logs.control_law import recover
from beliefrl.logs.fitting import MOST_STATES
from beliefrl.logs.overlap import ambiguity_warning, overlap
from beliefrl.logs.support import LEAST_DITHER, LEAST_STEPS, MOST_SIGNALS, Support, measure
from beliefrl.logs.table import Logs
from beliefrl.settings.tree import flatten

_MOST_DITHER, _FEW_SURPRISES = 0.125, 0.03
_COMPRESSION = "the error of a historian's compression or rounding (export the raw values)"
_DITHER = (
    "To improve on it, log it with a dither: add random noise of about 5% of the range to each "
    "action, and log the action as it was applied."
)
_SHUFFLED = (
    "Actions vary less in the episodes that pay more, as if a controller was learning and its "
    "episodes are out of order. If so, an agent that keeps near them may do badly: number the "
    "episodes in order, or train borel with --data.judge false."
)


class Advice(NamedTuple):
    one_controller: bool
    """Whether the logs show little beside what one controller does. Then `hindsight` suits them."""
    improves: bool
    """Whether they can support a better agent than their controllers."""
    reasons: list[str]
    for_hindsight: dict[str, Any]
    for_borel: dict[str, Any]
    """Settings, for where there is no reward function."""
    is_grid: bool = False
    """Whether there are few states, which pay by the task."""
    is_judged: bool = True


def advise(logs: Logs, spec: Spec, shared: float | None = None) -> Advice:
    """`shared` is the tasks' overlap, if that is known already."""
    support, continuing = measure(logs, spec), logs.continuing or spec.continuing
    if support is None:
        reason = (
            f"These logs cannot be judged, which takes {LEAST_STEPS:,} steps and at most "
            f"{MOST_SIGNALS} signals."
            + " So the agent only imitates them." * continuing
            + " Its return may be below that of the controllers that made them."
        )
        return Advice(continuing, False, [reason], {"model.frames": 0}, {}, is_judged=False)
    limits = [_FEW_SURPRISES if x else _MOST_DITHER for x in spec.action_categories]
    narrow = all(x < limit for x, limit in zip(support.variation, limits, strict=True))
    apart = not continuing and ambiguity_warning(shared or overlap(logs)) is not None
    own_goals = support.rewards_differ or (support.told_task and apart)
    improves, reasons, settings = _for_hindsight(support, logs, spec)
    is_shared = support.alike and not (support.told_task or support.rewards_differ)
    is_dithered = not any(spec.action_categories) and max(support.variation) < 2 * _MOST_DITHER
    seems_fixed = (narrow and not (support.told_task and own_goals)) or (is_shared and is_dithered)
    if continuing or (seems_fixed and not support.learned):
        reasons += [_SHUFFLED] * support.may_have_learned
        return Advice(True, improves, reasons, settings, {"td.conservative": 1.0})
    reasons = [f"{_variation(support, spec)}, which is enough to compare them."]
    for_borel: dict[str, Any] = {}
    if narrow:
        reasons = ["Each task has a controller of its own, whose actions hardly vary."]
    if borrows := own_goals and not support.dynamics_differ:
        for_borel["mixing.rewards"] = "learned"
        reasons.append(
            "Tasks seem to differ in their rewards and not in their dynamics. So each borrows the "
            "others' steps, with rewards from a reward function, or else with learned ones."
        )
    elif support.dynamics_differ:
        reasons.append("Tasks differ in their dynamics, so none borrows another's steps.")
    if narrow and not borrows:
        for_borel["td.conservative"] = 1.0
        reasons.append(f"The agent must keep near the logged actions. {_DITHER}")
    is_grid = borrows and support.pays_by_state and all(spec.action_categories)
    is_grid &= bool(spec.reward_values) and math.prod(spec.observation_categories) <= MOST_STATES
    return Advice(False, borrows or not narrow, reasons, settings, for_borel, is_grid)


def _for_hindsight(
    support: Support, logs: Logs, spec: Spec
) -> tuple[bool, list[str], dict[str, Any]]:
    names, reasons = logs.names.get("obs", ()), []
    if not support.alike:
        reasons.append(
            "The units seem to have had different controllers, so an imitation is a blend."
        )
    if support.late_actions and logs.continuing:
        reasons.append(
            "No action depends on the observation in its own row. If a row holds the action that "
            "led to it, give --data.action-row next."
        )
    still = np.ptp(logs.steps.observation[:: 1 + len(logs.steps.reward) // 100_000], axis=0) == 0
    if names and still.any():
        reasons.append(
            f"{', '.join(np.array(names)[still])} never changes in the logs, so the agent does not "
            "know what to do if it does."
        )
    is_real = is_all_real(spec)
    if is_real and _limits_are_guessed(logs, spec):
        reasons.append(
            "The agent keeps within the logged actions, which seem never to have met their limits. "
            "A unit that needs more will do badly. Give --data.action-low and --data.action-high."
        )
    settings: dict[str, Any] = {
        f"model.{x}": getattr(support, x) for x in ("lags", "replayed", "derived")
    }
    if is_real and max(support.variation) < LEAST_DITHER and (law := recover(logs, spec)):
        reason = (
            "The logged actions have no dither, so they do not show what others would do. They do "
            "follow a PID's law, which is recovered from them and is the agent. " + _DITHER
        )
        return False, [reason, *reasons], settings | flatten(law, "law.")
    obstacles = {
        "actions or observations are discrete": not is_real,
        "trials are so short": support.lags >= spec.trial_steps or logs.lengths.max() < 3,
        "no signal answers to the actions": len(support.replayed + support.derived)
        == len(spec.observation_categories),
    }
    for obstacle in (text for text, holds in obstacles.items() if holds):
        reason = (
            "The logs show one controller, and cannot be replayed with other actions where "
            f"{obstacle}. So the agent only imitates it, and nothing shows how well that works "
            "in a closed loop. To improve on it, log varied controllers, or use a simulator."
        )
        return False, [reason, *reasons], {"model.frames": 0}
    if logs.steps.terminated.any():
        reason = (
            "The logs show one controller, and episodes that end by themselves, which a replay "
            "cannot foresee. So the agent keeps to that controller, and its return cannot be "
            "estimated. To improve on it, log varied controllers, or use a simulator."
        )
        return False, [reason, *reasons], settings
    if not support.is_dithered:
        flaw = "which is too little to show what others would do"
        if min(support.variation) >= LEAST_DITHER:
            flaw = "but no signal answers to that, as if it were a sensor's noise"
        if support.held_actions:
            flaw = f"but they often repeat exactly, so that may be {_COMPRESSION}"
            flaw += ", or of rows that come faster than the controller acts (export at its period)"
        reason = (
            f"{_variation(support, spec)}, {flaw}. So the agent keeps to the logged controller, "
            "and its return cannot be estimated. " + _DITHER
        )
        return False, [reason, *reasons], settings | {"model.reads_replayed": False}
    reason = (
        f"{_variation(support, spec)}. That shows how the plant answers, so the agent may stray "
        "from them, at a cost that rises with the square of the distance in such dithers."
    )
    if names and support.replayed:
        reason += f" No action moves {', '.join(names[x] for x in support.replayed)}."
    if names and support.held_signals:
        reasons.append(
            f"{', '.join(names[x] for x in support.held_signals)} often repeats exactly. If nobody "
            f"added a dither, what looks like one is {_COMPRESSION}, and the estimate is wrong."
        )
    dither = tuple(min(1.0, float(f"{x:.2g}")) for x in support.variation)
    return True, [reason, *reasons], settings | {"improvement.dither": dither}


def _limits_are_guessed(logs: Logs, spec: Spec) -> bool:
    """Whether a limit is a value that was logged only once or twice."""
    limits = np.array(action_scaling(spec.action_space)[2:], np.float32)
    return bool(np.isin([(logs.steps.action == x).sum(axis=0) for x in limits], (1, 2)).any())


def _variation(support: Support, spec: Spec) -> str:
    low, high = (f"{x(support.variation):.1%}" for x in (min, max))
    share = low if low == high else f"{low} to {high}"
    if any(spec.action_categories):
        return f"The logged actions do not follow from their past on {share} of the steps"
    return f"The logged actions vary by chance by {share} of their range"
