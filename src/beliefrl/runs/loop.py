"""The one training loop: collect or draw trials, update, and now and then evaluate and save."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import cast

from jaxtyping import PyTree

from beliefrl.data.acting import Stream, draw_key, generator
from beliefrl.data.trials import Trials
from beliefrl.errors import BeliefRLError, TrainingError
from beliefrl.methods.base import Replays
from beliefrl.runs.display import Display
from beliefrl.runs.iterating import LEARNING, Iteration, Turn
from beliefrl.runs.metrics import Row
from beliefrl.runs.monitoring import Monitor
from beliefrl.runs.saving import Progress, Restored, Saver
from beliefrl.runs.setup import Setup
from beliefrl.runs.stopping import Stopper


class Training:
    """One run in the loop."""

    def __init__(self, setup: Setup, start: Restored, saver: Saver, display: Display) -> None:
        self.setup, self._saver, self._display = setup, saver, display
        self.state, self.progress, self._shards, self._unevaluated = start
        self._monitor, self._started = Monitor(setup), time.monotonic() - self.progress.seconds
        self._phase_ends = [phase.until_frames for phase in setup.learner.phases]

    @property
    def finished(self) -> bool:
        return self.progress.frames >= self.setup.config.run.frames

    @property
    def phase(self) -> int:
        return next(i for i, end in enumerate(self._phase_ends) if self.progress.frames < end)

    @property
    def turn(self) -> Turn:
        seed, iteration = self.setup.record.seed, self.progress.iteration
        key = draw_key(generator(seed, Stream.UPDATE, iteration))
        return Turn(self.state, generator(seed, Stream.COLLECT, iteration), key)

    def advance(self, trials: Trials, state: PyTree, frames: int, metrics: Row) -> None:
        """Take in an update's result."""
        learner, run, progress = self.setup.learner, self.setup.config.run, self.progress
        _require_finite(metrics, progress)
        if self._shards is not None:
            rng = generator(self.setup.record.seed, Stream.REPLAY, progress.iteration)
            started = time.monotonic()
            state, more = cast(Replays, learner).practise(state, self._shards.replay, trials, rng)
            _require_finite(metrics := metrics | more, progress)
            self.spend({LEARNING: time.monotonic() - started})
        self.state, evaluations_done = state, progress.frames * run.evaluations // run.frames
        progress.iteration += 1
        progress.frames += frames
        progress.seconds = time.monotonic() - self._started
        row = {"iteration": progress.iteration, "frames": progress.frames} | metrics
        self._saver.log_steps(trials)
        if progress.frames * run.evaluations // run.frames > evaluations_done:
            self._unevaluated = row
            self.evaluate_if_due()
        else:
            self._saver.log(row)
        self._display.advance(progress.frames)
        if self._saver.overdue:
            self.save()

    def evaluate_if_due(self) -> None:
        """If it fails, all iterations are saved, and a resumed run begins with it."""
        if self._unevaluated is None:
            return
        progress, started = self.progress, time.monotonic()
        try:
            measured, evaluation, examples = self._monitor(self.state)
            _require_finite(row := self._unevaluated | measured, progress)
        except Exception:
            self.save()
            raise
        self.spend({"evaluation": time.monotonic() - started})
        self._saver.keep_agent(
            self.setup.learner.policy(self.state), progress, evaluation, examples
        )
        self._display.evaluated(progress.frames, evaluation.trial_return if evaluation else None)
        self._saver.log(row)
        self._unevaluated = None
        self.save()

    def spend(self, seconds: Mapping[str, float]) -> None:
        """Counts time for the report, by what it went into."""
        self._saver.spent.update(seconds)

    def save(self) -> None:
        policy = self.setup.learner.policy(self.state)
        self._saver.checkpoint(self.state, policy, self.progress, self._unevaluated)


def run_loop(runs: Sequence[Training], stopper: Stopper) -> str | None:
    """Train to the planned frames. Returns the reason, if it stopped before them.

    Several runs must differ only in their seed. They then share each compiled call.
    """
    iteration, reason = Iteration(runs[0].setup, len(runs)), None
    for run in runs:
        run.evaluate_if_due()
    while (live := [x for x in runs if not x.finished]) and not (reason := stopper.reason()):
        phase = min(run.phase for run in live)
        live = [run for run in live if run.phase == phase]
        turns = [run.turn for run in live]
        try:
            batches = iteration.collect(turns)
        except BeliefRLError:
            for run in runs:
                run.save()
            raise
        results = iteration.update(phase, turns, batches)
        for run, trials, result in zip(live, batches, results, strict=True):
            run.spend(iteration.seconds)
            run.advance(trials, *result)
    for run in runs:
        run.save()
    return reason


def _require_finite(metrics: Row, progress: Progress) -> None:
    bad = [name for name, value in metrics.items() if not math.isfinite(value)]
    if not bad:
        return
    if bad[0] in ("observation", "train/return", "eval/return"):
        what = "an observation" if bad[0] == "observation" else "a reward"
        cause, remedy = f"The environment gave {what} that is", "Fix the environment"
    else:
        # Bad gradients and weights follow from a bad loss, so they are named only without one.
        terms = [name for name in bad if name.startswith("loss/")] or bad
        cause = f"{', '.join(terms)} {'is' if len(terms) == 1 else 'are'}"
        remedy = "Try a lower learning rate or loss weight"
    raise TrainingError(
        f"{cause} not finite after {progress.frames:,} frames. Training has stopped, and the last "
        f"good checkpoint is kept. {remedy}."
    )
