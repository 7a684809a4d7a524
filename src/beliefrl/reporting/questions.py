"""What a report opens with: is it better, where does it fail, how soon does it know its task."""

from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np
from scipy.special import stdtrit

from beliefrl.controllers.baselines import NO_ADAPTATION
from beliefrl.envs.spec import Spec
from beliefrl.estimation.calibrating import LEFT_OUT
from beliefrl.evaluation.findings import (
    Along,
    Comparison,
    Slice,
    most_telling,
    slice_table,
    worst_table,
)
from beliefrl.evaluation.results import Evaluation, read_evaluation, reference_name
from beliefrl.reporting import by_task, estimates, html, signals
from beliefrl.reporting.source import RunData

_MOST_DRAWN, _TELLING, _HALF, _SURE = 6, 0.02, 0.5, 0.9


def section(run: RunData) -> Iterator[str]:
    if (found := run.assessment) is None:
        if run.evaluation and not run.record.distillation:
            yield html.note(
                "For comparisons, results by task, the estimate and the alarm, first run: "
                f"beliefrl calibrate {run.name}"
            )
        return
    evaluation, judged = read_evaluation(found["evaluation"]), found.get("estimate")
    answers = {
        "Is it better?": _better(evaluation, run.record.spec),
        "Where does it fail?": _failing(evaluation),
        "How soon does it know its task?": _knowing(found),
    }
    if found["frames"] < run.frames:
        yield html.note(
            f"These answers are about the agent after {found['frames']:,} frames. For the one "
            f"after {run.frames:,}, run: beliefrl calibrate {run.name}"
        )
    yield '<div class="answers">'
    yield from (f"<h2>{escape(x)}</h2>{html.items(lines)}" for x, lines in answers.items())
    yield "</div>"
    yield html.note(f"The agent after {found['frames']:,} frames, in {evaluation.protocol}.")
    along = most_telling(evaluation.by_task or (), _MOST_DRAWN)
    yield html.picture(by_task.returns(evaluation, along))
    yield html.picture(by_task.label_rates(evaluation, along))
    yield from _tables(evaluation, along)
    if judged is not None:
        yield html.picture(signals.over_time(found["examples"], judged["surprises"]))
        yield html.picture(estimates.closing(judged, found["examples"]))
        yield html.picture(estimates.calibration(judged))


def _better(evaluation: Evaluation, spec: Spec) -> Iterator[str]:
    span = "window of" if spec.continuing else "trial of at most"
    references = [f"{reference_name(k)} {x:.5g}" for k, x in evaluation.references.items()]
    yield (
        f"It earns {evaluation.trial_return:.5g} in a {span} {spec.trial_steps:,} steps "
        + "(95% interval {:.5g} to {:.5g}). ".format(*evaluation.interval)
        + f"For reference: {', '.join(references)}." * bool(references)
    )
    others = evaluation.baselines or ()
    for each in others:
        why = " That is the same agent with its memory erased at each step."
        yield str(each) + why * (each.name == NO_ADAPTATION)
    if all(each.name == NO_ADAPTATION for each in others):
        yield "To compare it with your own controller, give --baseline to train or calibrate."


def _failing(evaluation: Evaluation) -> Iterator[str]:
    others = [x for x in evaluation.baselines or () if x.name != NO_ADAPTATION]
    beside = "".join(f", {x.name}'s {x.worst_tenth:.5g}" for x in others)
    yield f"Its worst tenth of trials earns {evaluation.worst_tenth:.5g}{beside}."
    along = evaluation.by_task or ()
    for each in most_telling(along, 1):
        if each.explained < _TELLING:
            yield "No parameter of the task clearly moves its return."
        else:
            worst = min(each.slices, key=lambda x: x.trial_return)
            yield (
                f"Its return depends most on {each.name}, and is lowest at {worst.title}: "
                f"{worst.trial_return:.5g}."
            )
    for other in others if along else ():
        behind = [
            f"{each.name} {part.title}"
            for each in along
            for part in each.slices
            if any(x.name == other.name and _is_behind(x, part, along) for x in part.baselines)
        ]
        more = f" and {len(behind) - 4} more" * (len(behind) > 4)
        if behind:
            yield f"It is clearly behind {other.name} at {', '.join(behind[:4])}{more}."
        else:
            yield f"No range of any parameter has it clearly behind {other.name}."
    for name, rate in (evaluation.labels or {}).items():
        beside = "".join(f", and in {x.labels[name].share:.1%} with {x.name}" for x in others)
        yield f"The label {name} holds in {rate.share:.1%} of its trials{beside}."


def _is_behind(found: Comparison, part: Slice, along: tuple[Along, ...]) -> bool:
    """With Bonferroni's correction: among many slices, chance alone would single out one."""
    count = sum(len(x.slices) for x in along)
    widening = stdtrit(part.trials - 1, 1 - 0.025 / count) / stdtrit(part.trials - 1, 0.975)
    return found.difference + widening * (found.difference_interval[1] - found.difference) < 0


def _knowing(found: dict[str, Any]) -> Iterator[str]:
    if found["why_none"]:
        yield f"It has no estimate. {found['why_none']}"
    if (judged := found.get("estimate")) is None:
        return
    steps = judged["steps"]
    for each in judged["parameters"]:
        known, goal = np.array(each["known"]), _SURE if each["options"] else _HALF
        first = steps[np.argmax(known >= goal)] if known.max() >= goal else None
        when = f"after {first} step{'s' * (first != 1)}"
        if each["options"]:
            early = f"90% on the true value {when}, and " * (first is not None)
            yield f"{each['name']}: on average it puts {early or ''}{known[-1]:.0%} " + (
                f"after {steps[-1]}." if early else f"on the true value after {steps[-1]} steps."
            )
        elif known[-1] < 0.1:
            yield f"{each['name']}: trials reveal next to nothing, so the prior's interval stays."
        else:
            early = f"half as wide as the prior's {when}, and " * (first is not None)
            yield f"{each['name']}: the 90% interval is {early}{1 - known[-1]:.0%} " + (
                f"after {steps[-1]}."
                if early
                else f"as wide as the prior's after {steps[-1]} steps."
            )
    if unshown := judged["unshown"]:
        yield f"{unshown} more parameters are estimated, and not shown here."
    if found["left_out"]:
        yield LEFT_OUT.format(", ".join(found["left_out"]))
    yield (
        f"The alarm went off in {judged['alarms']:.1%} of these trials. It is set for "
        f"{found['false_alarms']:.1%} of those on training tasks."
    )


def _tables(evaluation: Evaluation, along: list[Along]) -> Iterator[str]:
    header, *rows = worst_table(evaluation.worst_tasks or ())
    yield "<h2>The worst tasks</h2>" + html.table(header, rows)
    if header[-1] == "Seed":
        yield html.note(
            "make_env(task).reset(seed=seed) replays one. assessment.json has all digits."
        )
    names = [x.name for x in evaluation.baselines or ()]
    tables = [html.table(table[0], table[1:]) for table in (slice_table(x, names) for x in along)]
    if tables:
        yield f"<details><summary>By task, as tables</summary>{''.join(tables)}</details>"
