"""Starting and resuming a run."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from beliefrl.controllers.baselines import listed
from beliefrl.core.method import GivenMethod
from beliefrl.distillation.teaching import with_teacher
from beliefrl.errors import UsageError
from beliefrl.jax_options import with_our_options
from beliefrl.logs.opening import Reward
from beliefrl.settings.files import gather_settings
from beliefrl.settings.values import Count, Natural, read_value
from beliefrl.store.estimates import remember
from beliefrl.store.folder import Folder, PathLike, Run, given_or_held
from beliefrl.training.initialising import with_start
from beliefrl.training.reopening import noting_edits, reopen, with_logs
from beliefrl.training.setup import Setup, plan
from beliefrl.training.starting import go_on, restored_run, start
from beliefrl.training.stopping import Stopper
from beliefrl.workflows.calibrate import after_training, with_baselines
from beliefrl.workflows.limits import check_limits, with_limits, with_limits_again


@with_our_options
def train(
    method: GivenMethod,
    env: Any = None,
    *,
    out: PathLike,
    data: PathLike | None = None,
    reward: Reward = None,
    init: PathLike | None = None,
    seed: int = 0,
    frames: int | None = None,
    preset: str = "default",
    config: Mapping[str, Any] | PathLike | None = None,
    baseline: Any = None,
    labels: Any = None,
    require: str | Sequence[str] = (),
    calibrate: bool = True,
    max_seconds: float | None = None,
    max_memory_gb: float | None = None,
    progress: bool = True,
) -> Run:
    """Train an agent, and store it as a new run.

    Ctrl-C and SIGTERM save the run and then take their usual effect. A limit saves it and returns.

    Args:
        method: A name from `beliefrl list`, `file.py:name`, or a `Method`.
        env: A name from `beliefrl list`, `file.py:name`, `module:name` or `gym:ID`; or a
            family, an environment, or a function that makes either. A method that learns from
            logs needs none, and uses one only to evaluate and for its `logged_reward`.
        out: A new or empty folder.
        data: Logs to learn from: a CSV, Parquet, NumPy, HDF5 or spreadsheet file, a Minari data
            set, or a folder.
        reward: A function `(task, obs, action, next_obs)` or `file.py:name`, or a formula of the
            columns. It gives rewards to logs that have none, and relabels borrowed steps.
        init: A run whose agent to start from. It may be of any method, if its spaces fit.
        seed: The same seed gives the same run.
        frames: Environment steps to train for; short for the setting `run.frames`. By default a
            run stops once more no longer help, or after the frames of the family's preset.
        preset: `default`; `paper` for the published settings; `none` to leave out the family's
            own; or for `varibad`, `published` for the method as its paper has it.
        config: Changes to the preset, as `{"ppo.clip": 0.1}` or as a TOML file.
        baseline: One or more controllers to compare with, in the progress line and the report: a
            run, an export, a function, or an object or class with `new_task`, `act` and `observe`.
        labels: For `require`: a TOML file or `file.py:function`.
        require: One or more limits to train under, such as `P<=0.01 [F "unsafe"]`. Each is about
            one trial, or one window of a continuing job.
        calibrate: At the end, fit the agent's estimate and alarm on fresh trials.
        max_seconds: Stop training after this much wall time. Calibration follows it.
        max_memory_gb: Stop when the process holds this much memory.
        progress: Show progress on standard error.
    """
    stopper, folder = Stopper(max_seconds, max_memory_gb), Folder(out)
    settings = gather_settings(config)
    if frames is not None:
        settings["run.frames"] = read_value("frames", frames, Count)
    properties = [require] if isinstance(require, str) else [*require]
    if properties:
        # The return may well fall while the penalty rises.
        settings.setdefault("run.stop", "frames")
        if init is not None:
            settings.setdefault("run.default_agent", "last")
    folder.require_free()
    seed, origin = read_value("seed", seed, Natural), None
    if init is not None:
        Folder(init).read_record()
    setup = plan(method, env, preset, seed, settings, data, reward, from_run=init is not None)
    with closing(setup):
        setup = with_baselines(with_limits(setup, labels, properties), out, baseline)
        if init is not None:
            setup, origin = with_start(setup, init, method)
        start(folder, setup, stopper, progress, origin)
        _finish(folder, setup, stopper, calibrate, progress)
    run = Run(out, None if isinstance(env, str) else setup.env)
    run.baseline, run.labels = baseline, labels
    return run


@with_our_options
def resume(
    run: PathLike,
    *,
    frames: int | None = None,
    env: Any = None,
    method: GivenMethod | None = None,
    data: PathLike | None = None,
    reward: Reward = None,
    teacher: Any = None,
    labels: Any = None,
    baseline: Any = None,
    calibrate: bool = True,
    max_seconds: float | None = None,
    max_memory_gb: float | None = None,
    progress: bool = True,
) -> Run:
    """Go on from a run's latest checkpoint, exactly as if it had never stopped.

    Args:
        run: The run, or its folder.
        frames: A new total. Annealing then follows the new total from here on.
        env: The family again, if it was built in Python.
        method: The method again, if it is not built in.
        data: Where the logs are now, if they have moved.
        reward: The reward function again, if it was given as one.
        teacher: A distillation's teacher again, if it has moved or was built in Python.
        labels: Its label function again, likewise; or that of a run under limits.
        baseline: Other controllers to compare with, or those again that were built in Python.
        calibrate: At the end, fit the agent's estimate and alarm on fresh trials.
        max_seconds: Stop training after this much more wall time. Calibration follows it.
        max_memory_gb: Stop when the process holds this much memory.
        progress: Show progress on standard error.
    """
    stopper, folder = Stopper(max_seconds, max_memory_gb), Folder(run)
    resumed = Run(run, given_or_held(run, "env", env))
    resumed.teacher = given_or_held(run, "teacher", teacher)
    resumed.labels = given_or_held(run, "labels", labels)
    resumed.baseline = given_or_held(run, "baseline", baseline)
    frames = read_value("frames", frames, Count | None)
    folder.read_record()
    with ExitStack() as stack:
        with stopper, folder.locked():
            setup = _reopened(resumed, frames, method, data, reward)
            stack.callback(setup.close)
            setup = with_baselines(noting_edits(setup, resumed.frames), resumed, None)
            if listed(baseline):
                remember(folder, baselines=[x.source for x in setup.baselines])
            go_on(folder, setup, restored_run(folder, setup), stopper, progress)
        _finish(folder, setup, stopper, calibrate, progress, anew=bool(listed(baseline)))
    return resumed


def _finish(
    folder: Folder, setup: Setup, stopper: Stopper, calibrate: bool, shown: bool, anew: bool = False
) -> None:
    if stopper.is_urgent:
        return
    if setup.limits is not None and Run(folder.path).finished:
        check_limits(folder, setup, shown)
    if calibrate:
        after_training(folder, setup, shown, anew)


def _reopened(
    run: Run, frames: int | None, method: GivenMethod | None, data: Any, reward: Reward
) -> Setup:
    folder = Folder(run)
    record, done = folder.read_record(), run.frames
    if record.adaptation:
        raise UsageError(
            f"{folder.path} holds an adapted agent, with no replay to train on. Resume the run "
            f"that it came from, {record.adaptation['source']}."
        )
    exact = {"run.frames": frames, "run.stop": "frames"}
    if frames is not None and any(record.settings.get(k, x) != x for k, x in exact.items()):
        if frames <= done:
            raise UsageError(
                f"{folder.path} has already trained for {done:,} frames. "
                f"frames is the new total, so it must be above that, not {frames:,}."
            )
        record = dataclasses.replace(record, settings=record.settings | exact)
    setup = with_logs(reopen(folder, record, run.env, method, to_train=True), data, reward)
    if record.limits and run.teacher is None:
        return with_limits_again(setup, run.labels)
    return with_teacher(setup, run.teacher, run.labels)
