"""Giving a stored agent its estimate and its alarm."""

import dataclasses
import os
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from beliefrl.collection.adapting import Adapted
from beliefrl.collection.states import some_states
from beliefrl.controllers.baselines import listed, players, states_of
from beliefrl.core.method import GivenMethod
from beliefrl.core.policy import Branch
from beliefrl.errors import BeliefRLError, UsageError, warn
from beliefrl.estimation.calibrating import LEFT_OUT
from beliefrl.evaluation.label_rates import LabelReader
from beliefrl.importing import absolute_reference
from beliefrl.jax_options import with_our_options
from beliefrl.settings.values import Range, read_value
from beliefrl.store.agents import load_agent, policy_hash
from beliefrl.store.estimates import remember, remembered
from beliefrl.store.folder import Folder, PathLike, Run, given_or_held
from beliefrl.training.calibration import FALSE_ALARMS, LEAST_TRIALS, Asked, calibrate_agent
from beliefrl.training.display import Display
from beliefrl.training.reopening import TRIAL_LENGTHS, reopen, require_fit, require_same
from beliefrl.training.setup import Setup
from beliefrl.verify.labels import Labels

_FEW_TRIALS = 300


@with_our_options
def calibrate(
    run: PathLike,
    *,
    env: Any = None,
    baseline: Any = None,
    labels: Any = None,
    trials: int | None = None,
    false_alarms: float | None = None,
    checkpoint: str | int | None = None,
    method: GivenMethod | None = None,
    branch: Branch | None = None,
    progress: bool = True,
) -> Run:
    """Fit an agent's estimate and alarm on fresh trials, and measure what its report opens with.

    `train` does this as it ends. The policy stays as it is. The run remembers its baselines, labels
    and rate of false alarms.

    Args:
        run: The run, or its folder.
        env: The family again, if it was built in Python or has moved.
        baseline: One or more controllers for the report to compare with.
        labels: A TOML file or `file.py:function`, whose rates the report then shows.
        trials: To fit and calibrate on. By default a small share of those in training.
        false_alarms: The share of the family's own trials in which the alarm may go off; at
            first 0.01. For a continuing job, a trial is a window, or 400 steps if that is more.
        checkpoint: `last`, `best`, or the frames of an earlier evaluation. By default the last,
            or the best of a distillation.
        method: The method again, if it is not built in.
        branch: For an agent with two policies: `exploration` or `exploitation`.
        progress: Show progress on standard error.
    """
    trials = read_value("trials", trials, Annotated[int, Range(LEAST_TRIALS)] | None)
    false_alarms = read_value(
        "false_alarms", false_alarms, Annotated[float, Range(1e-4, 0.5)] | None
    )
    folder, env = Folder(run), given_or_held(run, "env", env)
    record = folder.read_record()
    folder.choose_agent(checkpoint)
    setup = reopen(folder, record, env, method)
    if setup.collector is None or setup.env is None:
        raise UsageError("Calibration needs the agent's own actions on known tasks. Give --env.")
    with closing(setup):
        if record.has_simulator and setup.is_other_env:
            raise UsageError(
                f"The estimate and the alarm describe the family of training, {record.env_label}, "
                "and this is another. To score the agent on it, use evaluate."
            )
        if record.has_simulator:
            require_same(record.spec, setup.collector.spec, TRIAL_LENGTHS)
        warn(*setup.changes)
        setup = with_baselines(setup, run, baseline)
        asked = _asked(folder, setup, labels, false_alarms)._replace(trials=trials)
        _calibrate(folder, setup, checkpoint, branch, asked, progress)
    given = {"baselines": baseline and [x.source for x in setup.baselines]}
    given |= {"labels": labels and _source(labels), "false_alarms": false_alarms}
    remember(folder, **{name: x for name, x in given.items() if x})
    return run if isinstance(run, Run) else Run(run, env)


def with_baselines(setup: Setup, run: PathLike, given: Any) -> Setup:
    """Adds the baselines that are given, or that a `Run` holds, or that the run remembers."""
    found, stored = listed(given_or_held(run, "baseline", given)), remembered(Folder(run))
    if not (found or stored.get("baselines")):
        return setup
    if setup.collector is None or setup.env is None:
        raise UsageError("A baseline can be compared only in a simulator. Give an environment.")
    spec = setup.collector.spec
    if None in (sources := found or stored["baselines"]):
        warn("A baseline was built in Python, and is left out. Give it again with baseline=.")
    try:
        ready = players(
            [x for x in sources if x is not None], "baseline", spec, states_of(setup.env, spec)
        )
    except UsageError as error:
        if found:
            raise
        warn(f"The run's baselines are left out. {error}")
        return setup
    warn(*(text for each in ready for text in each.warnings))
    return dataclasses.replace(setup, baselines=tuple(ready))


def after_training(folder: Folder, setup: Setup, shown: bool, anew: bool = False) -> None:
    """Calibrates the agent unless that is done. The run is saved, so a failure only warns."""
    if setup.collector is None or setup.record.distillation or not Run(folder.path).frames:
        return
    policy = load_agent(folder, None, setup.learner)[0]
    try:
        if anew or not folder.estimate_file(policy_hash(policy)).exists():
            _calibrate(folder, setup, None, None, _asked(folder, setup, None, None), shown)
    except BeliefRLError as error:
        warn(f"The agent is saved, but has no estimate or alarm: {error}")


def _asked(folder: Folder, setup: Setup, labels: Any, false_alarms: float | None) -> Asked:
    assert setup.collector is not None and setup.env is not None
    stored, limits = remembered(folder), setup.record.limits
    reader, source = setup.limits and setup.limits.reader, labels or stored.get("labels")
    if source or (limits and not reader):
        try:
            source = source or Labels(**limits["labels"]).as_source()
            reader = LabelReader(
                source, setup.collector, some_states(setup.env, setup.collector.spec)
            )
            warn(*reader.warnings)
        except UsageError as error:
            if labels:
                raise
            warn(f"The run's labels are left out. {error}")
    return Asked(None, false_alarms or stored.get("false_alarms", FALSE_ALARMS), reader)


def _source(labels: Any) -> str | None:
    """The path or reference that loads the labels; None if they were built in Python."""
    if not isinstance(labels, str | os.PathLike):
        return None
    path = Path(labels).expanduser()
    return str(path.resolve()) if path.is_file() else absolute_reference(os.fspath(labels))


def _calibrate(
    folder: Folder, setup: Setup, checkpoint: Any, branch: Branch | None, asked: Asked, shown: bool
) -> None:
    assert setup.collector is not None
    (policy, facts), record = load_agent(folder, checkpoint, setup.learner, branch), setup.record
    require_fit(setup, policy)
    played = policy if record.has_simulator else Adapted(policy, record.spec, setup.collector.spec)
    display, started = Display("", 0, 1, shown), time.monotonic()
    display.say("Calibrating the estimate and the alarm on fresh trials.")
    found = calibrate_agent(folder, setup, policy, facts["frames"], asked, played)
    if "estimate" not in found:
        display.say(f"There is neither. {found['why_none']}")
        return
    fresh, seconds = found["trials"][1], time.monotonic() - started
    told = f"Calibrated on {fresh:,} trials in {seconds:.0f} s, for false alarms in "
    told += f"{found['false_alarms']:.2%} of trials"
    told += f" of {found['steps']:,} steps." if record.spec.continuing else "."
    if found["why_none"]:
        told += f" There is no estimate. {found['why_none']}"
    if found["left_out"]:
        told += f" {LEFT_OUT.format(', '.join(found['left_out']))}"
    if fresh < _FEW_TRIALS:
        told += f" That is rough. For more: beliefrl calibrate {folder.path} --trials 3000"
        told += " --method METHOD" * (record.built_in_method is None)
    display.say(told)
