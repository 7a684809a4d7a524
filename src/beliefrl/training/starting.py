"""Putting a new or a stored run into the loop."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from beliefrl.core.needs import reads_reward
from beliefrl.errors import UsageError, warn
from beliefrl.evaluation.relapse import relapse
from beliefrl.evaluation.results import is_below_random
from beliefrl.jax_options import with_our_options
from beliefrl.logs.opening import Reward
from beliefrl.store.estimates import remember
from beliefrl.store.files import DamagedFile
from beliefrl.store.folder import Folder, PathLike
from beliefrl.store.metrics import read_columns
from beliefrl.training.checkpoints import Restored, Saver, discard_after, restore
from beliefrl.training.display import Display
from beliefrl.training.estimating import conclude
from beliefrl.training.initialising import Start, imitate_start
from beliefrl.training.loop import Training, run_loop
from beliefrl.training.memory_limits import initial_state, out_of_memory_explained
from beliefrl.training.setup import Setup, plan
from beliefrl.training.stopping import Stopper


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
                restored = restored_run(folder, setup)
            else:
                restored = stack.enter_context(_started(folder, setup))
            saver = stack.enter_context(closing(Saver(folder, record, run, restored)))
            trainings.append(Training(setup, restored, saver, silent))
        return run_loop(trainings, stopper) is None


def start(
    folder: Folder, setup: Setup, stopper: Stopper, shown: bool, init: Start | None = None
) -> None:
    with stopper, _started(folder, setup, init) as fresh:
        if setup.baselines:
            remember(folder, baselines=[x.source for x in setup.baselines])
        go_on(folder, setup, fresh, stopper, shown)


def start_or_continue(
    folder: Folder, setup: Setup, stopper: Stopper, shown: bool, title: str
) -> None:
    """For a command that keeps a run of its own, and is resumed by being given again."""
    again = "the same command"
    if not folder.record_file.exists():
        folder.require_free()
        with _started(folder, setup) as fresh:
            go_on(folder, setup, fresh, stopper, shown, title, again)
        return
    with folder.locked():
        if not folder.read_record().asks_the_same(setup.record):
            raise UsageError(
                f"{folder.path} holds unfinished work with other settings. Give the command as it "
                "was, or remove that folder."
            )
        go_on(folder, setup, restored_run(folder, setup), stopper, shown, title, again)


@contextmanager
def _started(folder: Folder, setup: Setup, init: Start | None = None) -> Iterator[Restored]:
    """The state comes first, so that settings which cannot fit leave no folder behind."""
    state, record = initial_state(setup), setup.record
    if not record.spec.shows_reward and reads_reward(setup.learner.policy(state), record.spec):
        raise UsageError(
            f"This family shows no reward, and with these settings the memory of {record.method} "
            "reads it. Use varibad or rl2, without a keyed memory."
        )
    fresh = restore(folder, setup.learner, record.spec, state)
    fresh = imitate_start(setup, init, fresh) if init else fresh
    with folder.created(setup.record, setup.sources):
        yield fresh


def restored_run(folder: Folder, setup: Setup) -> Restored:
    if setup.record.init and not folder.checkpoints():
        raise UsageError(
            f"{folder.path} has no checkpoint, and would lose its start from "
            f"{setup.record.init['run']}. Remove it, and give the command again."
        )
    restored = restore(folder, setup.learner, setup.record.spec, initial_state(setup))
    discard_after(folder, restored)
    setup.record.write(folder.record_file)
    setup.sources.write(folder.sources_file)
    return restored


def go_on(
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
        for choice in record.logs.get("choices", ()):
            display.say(choice)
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
    elif record.logs:
        conclude(folder, record, display)
    if not reason and (last := training.evaluation) and is_below_random(last):
        display.say(
            f"Its last evaluation, {last.trial_return:.5g}, is below the "
            f"{last.references['random']:.5g} of random actions. Its report may say why."
        )
    if not reason and record.relies_on_last_return:
        # A table that someone has edited must not cost a finished run its calibration.
        with suppress(DamagedFile):
            if fall := relapse(read_columns(folder.metrics_file)):
                display.say(fall)
