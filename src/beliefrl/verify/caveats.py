"""What a certificate rests on, and what should make its reader look twice."""

from collections.abc import Sequence

from beliefrl.envs.spec import Spec, Split
from beliefrl.errors import UsageError
from beliefrl.verify.properties import Property
from beliefrl.verify.ranges import Ranges

PURE = "The environment is compiled, so each trial is a pure function of a key of its own."


def assumptions(ranges: Ranges, env: str, spec: Spec, split: Split, seed: int) -> tuple[str, ...]:
    tasks = "held-out" if split == "test" and spec.holds_out_tasks else "training"
    drawn = "" if spec.task_count(split) == 1 else f" and a random one of its {tasks} tasks"
    each = f"Trials of {spec.episodes_per_trial} episodes" if spec.episodes_per_trial > 1 else ""
    changes = (
        f"The task is drawn anew about every {spec.change_every or 0:,} steps. A region is that of "
        "the first task."
    )
    return (
        "The controller with this hash acts, deterministically. Nothing carries over to a "
        "teacher, to another checkpoint or to sampled actions.",
        f"The real system is {env}, with its own starts{drawn}. Nothing carries over to a plant "
        "that differs from it.",
        f"Only the first {spec.max_episode_steps:,} steps after a start are covered, and nothing "
        "later. For more, give --steps."
        if spec.continuing
        else f"{each or 'Episodes'} are independent of each other, and an episode is cut off after "
        f"{spec.max_episode_steps} steps.",
        *[changes] * bool(spec.change_every),
        *["A trial's path takes one extra step from each episode's end to the next one's start."]
        * bool(each),
        f"The checkpoint, properties and options were not chosen from results with seed {seed}.",
        ranges.assumption,
    )


def about_horizons(properties: Sequence[Property], spec: Spec, remedy: str) -> list[str]:
    """Warnings on bounds that lie past the last step. A continuing job would go on there, so its
    properties are refused, with `remedy` and the bound."""
    last = spec.trial_steps + spec.episodes_per_trial - 1
    # One step more reaches the state after the end, which has the label "reset".
    late = [x for x in properties if (x.last or 0) > last + (not spec.continuing)]
    if late and spec.continuing:
        raise UsageError(
            f"{late[0].text} is about {late[0].last:,} steps, and only {last:,} are played. "
            f"{remedy} {max(x.last or 0 for x in late)}."
        )
    return [
        f"{x.text} says nothing of steps after {last:,}, where every trial has ended or is cut off."
        for x in late
    ]


def about_no_horizon(properties: Sequence[Property], spec: Spec) -> list[str]:
    note = (
        f"A property with no bound covers only the first {spec.trial_steps:,} steps after a start. "
        "For more, give --steps."
    )
    return [note] * (spec.continuing and any(x.last is None for x in properties))


def warnings(silent: list[str], clipped: int, varied: bool) -> list[str]:
    """`silent` are the properties' labels that never held."""
    found = [
        f"The label {name!r} never fired. If that is a surprise, check how it is defined: the "
        "certificate speaks of the label, not of what it was meant to detect."
        for name in silent
    ]
    clipping = f"Clipping changed {clipped:,} of the rewards. Give --reward-range."
    alike = (
        "Every episode had the same outcome. If the system is meant to be random, it "
        "ignores its seeds, and the intervals are wrong."
    )
    return found + [clipping] * bool(clipped) + [alike] * (not varied)
