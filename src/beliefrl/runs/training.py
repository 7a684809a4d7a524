"""Starting and resuming runs."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from beliefrl.errors import UsageError, warn
from beliefrl.jax_options import with_our_options
from beliefrl.runs.display import Display
from beliefrl.runs.folder import Folder, PathLike, Run, given_or_held
from beliefrl.runs.loop import Training, run_loop
from beliefrl.runs.memory import initial_state, out_of_memory_explained
from beliefrl.runs.offline import Reward
from beliefrl.runs.reopening import noting_edits, reopen, with_logs
from beliefrl.runs.saving import Restored, Saver, discard_after, restore
from beliefrl.runs.setup import Setup, plan
from beliefrl.runs.stopping import Stopper
from beliefrl.runs.teaching import with_teacher
from beliefrl.settings.files import gather_settings
from beliefrl.settings.values import Count, Natural, read_value


@with_our_options
def train(
    method: str,
    env: Any = None,
    *,
    out: PathLike,
    data: PathLike | None = None,
    reward: Reward = None,
    seed: int = 0,
    frames: int | None = None,
    preset: str = "default",
    config: Mapping[str, Any] | PathLike | None = None,
    max_seconds: float | None = None,
    max_memory_gb: float | None = None,
    progress: bool = True,
) -> Run:
    """Train an agent, and store it as a new run.

    Ctrl-C and SIGTERM save the run and then take their usual effect. A limit saves it and returns.

    Args:
        method: A name from `beliefrl list`, or `file.py:name`.
        env: A name from `beliefrl list`, `file.py:name`, `module:name` or `gym:ID`; or a
            family, an environment, or a function that makes either. A method that learns from
            logs needs none, and uses one only to evaluate and for its `logged_reward`.
        out: A new or empty folder.
        data: Logs to learn from: a CSV, Parquet or NPZ file, a Minari data set, or a folder.
        reward: A function `(task, obs, action, next_obs)` that relabels them, or `file.py:name`.
        seed: The same seed gives the same run.
        frames: Environment steps to train for; short for the setting `run.frames`. By default a
            run stops once more no longer help, or after the frames of the family's preset.
        preset: `default`, or `paper` for the published settings.
        config: Changes to the preset, as `{"ppo.clip": 0.1}` or as a TOML file.
        max_seconds: Stop after this much wall time.
        max_memory_gb: Stop when the process holds this much memory.
        progress: Show progress on standard error.
    """
    stopper, folder = Stopper(max_seconds, max_memory_gb), Folder(out)
    settings = gather_settings(config)
    if frames is not None:
        settings["run.frames"] = read_value("frames", frames, Count)
    folder.require_free()
    setup = plan(method, env, preset, read_value("seed", seed, Natural), settings, data, reward)
    start(folder, setup, stopper, progress)
    return Run(out, None if isinstance(env, str) else setup.env)


@with_our_options
def resume(
    run: PathLike,
    *,
    frames: int | None = None,
    env: Any = None,
    method: str | None = None,
    data: PathLike | None = None,
    reward: Reward = None,
    teacher: Any = None,
    labels: Any = None,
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
        labels: Its label function again, likewise.
        max_seconds: Stop after this much more wall time.
        max_memory_gb: Stop when the process holds this much memory.
        progress: Show progress on standard error.
    """
    stopper, folder = Stopper(max_seconds, max_memory_gb), Folder(run)
    resumed = Run(run, given_or_held(run, "env", env))
    resumed.teacher = given_or_held(run, "teacher", teacher)
    resumed.labels = given_or_held(run, "labels", labels)
    frames = read_value("frames", frames, Count | None)
    folder.read_record()
    with stopper, folder.locked():
        record, done = folder.read_record(), Run(run).frames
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
        setup = with_logs(reopen(folder, record, resumed.env, method, to_train=True), data, reward)
        with closing(setup := with_teacher(setup, resumed.teacher, resumed.labels)):
            setup = noting_edits(setup, done)
            _go_on(folder, setup, _restored(folder, setup), stopper, progress)
    return resumed


@with_our_options
def train_together(
    outs: Mapping[int, PathLike],
    method: str,
    env: Any,
    preset: str,
    config: Mapping[str, Any],
    data: PathLike | None = None,
    reward: Reward = None,
    max_seconds: float | None = None,
) -> bool:
    """Start or continue a run for each seed, all in one loop. Returns whether they finished."""
    stopper, shared = Stopper(max_seconds, None), plan(method, env, preset, 0, config, data, reward)
    run, silent = shared.config.run, Display("", 0, 1, shown=False)
    with stopper, closing(shared), ExitStack() as stack:
        trainings = []
        for seed, out in outs.items():
            folder, record = Folder(out), dataclasses.replace(shared.record, seed=seed)
            setup = dataclasses.replace(shared, record=record)
            if folder.record_file.exists():
                stack.enter_context(folder.locked())
                restored = _restored(folder, setup)
            else:
                restored = stack.enter_context(_started(folder, setup))
            saver = stack.enter_context(closing(Saver(folder, record, run, restored)))
            trainings.append(Training(setup, restored, saver, silent))
        return run_loop(trainings, stopper) is None


def start(folder: Folder, setup: Setup, stopper: Stopper, shown: bool) -> None:
    with stopper, closing(setup), _started(folder, setup) as fresh:
        _go_on(folder, setup, fresh, stopper, shown)


def start_or_continue(
    folder: Folder, setup: Setup, stopper: Stopper, shown: bool, title: str
) -> None:
    """For a command that keeps a run of its own, and is resumed by being given again."""
    again = "the same command"
    if not folder.record_file.exists():
        folder.require_free()
        with _started(folder, setup) as fresh:
            _go_on(folder, setup, fresh, stopper, shown, title, again)
        return
    with folder.locked():
        if not folder.read_record().asks_the_same(setup.record):
            raise UsageError(
                f"{folder.path} holds unfinished work with other settings. Give the command as it "
                "was, or remove that folder."
            )
        _go_on(folder, setup, _restored(folder, setup), stopper, shown, title, again)


@contextmanager
def _started(folder: Folder, setup: Setup) -> Iterator[Restored]:
    """The state comes first, so that settings which cannot fit leave no folder behind."""
    state = initial_state(setup)
    with folder.created(setup.record, setup.sources):
        yield restore(folder, setup.learner, setup.record.spec, state)


def _restored(folder: Folder, setup: Setup) -> Restored:
    restored = restore(folder, setup.learner, setup.record.spec, initial_state(setup))
    discard_after(folder, restored)
    setup.record.write(folder.record_file)
    setup.sources.write(folder.sources_file)
    return restored


def _go_on(
    folder: Folder,
    setup: Setup,
    restored: Restored,
    stopper: Stopper,
    shown: bool,
    title: str | None = None,
    command: str | None = None,
) -> None:
    record, config, position = setup.record, setup.config.run, restored.progress
    title = title or f"{Path(record.method).name} on {Path(record.env_label).name}"
    warn(*setup.warnings)
    with (
        Display(title, position.frames, config.frames, shown) as display,
        closing(Saver(folder, record, config, restored)) as saver,
        out_of_memory_explained(record.spec),
    ):
        reason = run_loop([training := Training(setup, restored, saver, display)], stopper)
    if reason:
        display.say(
            f"Stopped by {reason} and saved at {position.frames:,} frames. "
            f"Go on with: {command or f'beliefrl resume {folder.path}'}"
        )
    elif training.plateau is not None:
        display.say(
            f"{training.plateau.account(position.frames)} For more: beliefrl resume {folder.path} "
            f"--frames {float(f'{2 * position.frames:.2g}'):.0f}"
        )
