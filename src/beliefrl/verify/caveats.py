"""What a certificate rests on, and what should make its reader look twice."""

from beliefrl.envs.spec import Spec, Split
from beliefrl.verify.audit import Audit, Terms


def assumptions(terms: Terms, env: str, spec: Spec, split: Split, seed: int) -> tuple[str, ...]:
    tasks = "held-out" if split == "test" and spec.holds_out_tasks else "training"
    drawn = "" if spec.task_count(split) == 1 else f" and a random one of its {tasks} tasks"
    each = f"Trials of {spec.episodes_per_trial} episodes" if spec.episodes_per_trial > 1 else ""
    return (
        "The controller with this hash acts, deterministically. Nothing carries over to its "
        "teacher, to another checkpoint or to sampled actions.",
        f"The real system is {env}, with its own starts{drawn}.",
        f"{each or 'Episodes'} are independent of each other, and an episode is cut off after "
        f"{spec.max_episode_steps} steps.",
        *["A trial's path takes one extra step from each episode's end to the next one's start."]
        * bool(each),
        f"The checkpoint, properties and options were not chosen from results with seed {seed}.",
        terms.ranges.assumption,
    )


def warnings(terms: Terms, audit: Audit) -> list[str]:
    used = {name for asked in terms.properties for name in asked.labels}
    found = [
        f"The label {name!r} never fired. If that is a surprise, check how it is defined: the "
        "certificate speaks of the label, not of what it was meant to detect."
        for name, fired in audit.fired.items()
        if name in used and not fired
    ]
    clipping = f"Clipping changed {audit.clipped:,} of the rewards. Give --reward-range."
    alike = (
        "Every episode had the same codes and rewards. If the system is meant to be random, it "
        "ignores its seeds, and the intervals are wrong."
    )
    return found + [clipping] * bool(audit.clipped) + [alike] * (not audit.varied)
