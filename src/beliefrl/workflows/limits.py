"""`train --require`: setting a run's limits up, and saying at its end whether it keeps them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from beliefrl.collection.states import some_states
from beliefrl.core.method import HeedsLimits
from beliefrl.core.randomness import Stream
from beliefrl.errors import UsageError, warn
from beliefrl.evaluation.label_rates import LabelReader
from beliefrl.evaluation.scoring import independent_trials
from beliefrl.store.agents import load_agent
from beliefrl.store.folder import Folder
from beliefrl.store.metrics import read_columns
from beliefrl.store.sources import LABELS
from beliefrl.training.display import Display
from beliefrl.training.penalties import Limit, Limits
from beliefrl.training.setup import Setup
from beliefrl.verify.caveats import about_horizons
from beliefrl.verify.intervals import clopper_pearson
from beliefrl.verify.labels import NO_LABELS, Labels

_EVENTS, _SHARE_OF_TRAINING, _LEAST_TRIALS, _DOUBT = 20, 0.1, 64, 0.1


def with_limits(setup: Setup, labels: Any, properties: Sequence[str]) -> Setup:
    if not properties:
        if labels is not None:
            raise UsageError(
                """Say what the labels must satisfy, as in --require 'P<=0.01 [F "unsafe"]'. For """
                "their rates alone, give them to evaluate or calibrate."
            )
        return setup
    if not isinstance(setup.learner, HeedsLimits):
        raise UsageError(f"{setup.record.method} cannot train under a limit. Use varibad or rl2.")
    if labels is None:
        raise UsageError(NO_LABELS)
    assert setup.collector is not None and setup.env is not None
    reader = LabelReader(labels, setup.collector, some_states(setup.env, setup.collector.spec))
    limits = Limits(reader, tuple(Limit.of(text, reader.labels.names) for text in properties))
    asked, remedy = [x.asked for x in limits.each], "Lengthen the window, with --max-episode-steps"
    warn(*reader.warnings, *about_horizons(asked, setup.record.spec, remedy))
    facts = {"properties": [*properties], "labels": dataclasses.asdict(reader.labels)}
    return dataclasses.replace(
        setup,
        record=dataclasses.replace(setup.record, limits=facts),
        limits=limits,
        sources=setup.sources.with_code(LABELS, reader.labels.function or reader.function),
    )


def with_limits_again(setup: Setup, labels: Any) -> Setup:
    """Restores the limits of a stored run that was trained under some."""
    facts = setup.record.limits
    own = Labels(**facts["labels"]).as_source() if labels is None else labels
    again = with_limits(setup, own, facts["properties"])
    for part in ("definitions", "expressions", "function_names"):
        if again.record.limits["labels"][part] != facts["labels"][part]:
            raise UsageError(
                "These labels differ from the run's. --labels only says where its label function "
                "is now; other labels need a new run."
            )
    return again


def check_limits(folder: Folder, setup: Setup, shown: bool) -> None:
    """Reports each limit's rate on fresh trials, without training's exploration noise."""
    assert setup.limits is not None and setup.collector is not None
    (reader, limits), run = setup.limits, setup.config.run
    affordable = _SHARE_OF_TRAINING * run.frames / setup.record.spec.trial_steps
    wanted = max(_LEAST_TRIALS, min(_EVENTS / min(x.allowed for x in limits), affordable))
    size, policy = run.trials_per_iteration, load_agent(folder, None, setup.learner)[0]
    batches = independent_trials(
        setup.collector, policy, "train", size, setup.record.seed, Stream.LIMITS
    )
    counts, rounds = [0] * len(limits), math.ceil(wanted / size)
    for _ in range(rounds):
        paths = reader.paths(next(batches)[1])
        counts = [n + int(x.costs(paths)[0].sum()) for n, x in zip(counts, limits, strict=True)]
    trials, spec, metrics = rounds * size, setup.record.spec, read_columns(folder.metrics_file)
    for number, (limit, count) in enumerate(zip(limits, counts, strict=True), 1):
        low, high = clopper_pearson(count, trials, _DOUBT)
        found = f"it was violated in {count:,} of {trials:,} fresh trials"
        found += f" of the first {spec.trial_steps:,} steps" * spec.continuing
        later = metrics.get(f"limit/later_violations_{number}", [0.0])[-1]
        if later > limit.allowed:
            found += f", and lately in {later:.1%} of training's later windows"
        if low > limit.allowed or later > 2 * limit.allowed:
            warn(
                f"The limit {limit.asked.text} seems out of reach: {found}. Check that the plant "
                "can keep it from every start. If so, train for longer; if not, loosen it."
            )
            continue
        state = "seems to be kept" if max(high, later) <= limit.allowed else "is too close to tell"
        command = f"beliefrl certify {folder.path}"
        command += ", with --steps for the length of a run that is to be covered" * spec.continuing
        Display("", 0, 1, shown).say(
            f"The limit {limit.asked.text} {state}: {found}. To be sure: {command}"
        )
