"""The one training loop: collect or draw trials, update, and now and then evaluate and save."""

import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import jax
import numpy as np
from jaxtyping import PyTree

from beliefrl.core.method import Anneals
from beliefrl.core.randomness import Stream, draw_key, generator
from beliefrl.core.trials import Trials, real_trials
from beliefrl.errors import BeliefRLError, TrainingError, warn
from beliefrl.evaluation.plateau import Plateau
from beliefrl.evaluation.results import Evaluation
from beliefrl.jax_options import with_our_options
from beliefrl.rl.replay import Replays
from beliefrl.store.metrics import Row
from beliefrl.training.checkpoints import Progress, Restored, Saver
from beliefrl.training.display import Display
from beliefrl.training.iterating import Iteration, SeedStep, Updated, UpdateInputs
from beliefrl.training.monitoring import Monitor
from beliefrl.training.penalties import Lagrangian
from beliefrl.training.setup import Setup
from beliefrl.training.stopping import Stopper
from beliefrl.training.trial_sources import Players

_OUTLIER = 1e6


class Training:
    """One run in the loop: its state and progress, and when it evaluates, anneals and saves."""

    def __init__(self, setup: Setup, start: Restored, saver: Saver, display: Display) -> None:
        self.setup, self._saver, self._display = setup, saver, display
        self.state, self.progress, self._shards, self._unevaluated = start[:4]
        self._padding, self._behind = start.padding, start.behind
        self._fleet = setup.new_fleet()
        if self._fleet and start.units:
            self._fleet.latest = self._fleet.saved = start.units
        self.limits = setup.limits and Lagrangian(
            setup.limits, start.multipliers, self._fleet is not None
        )
        self.plateau = None
        if setup.config.run.stop == "plateau":
            self.plateau = start.plateau or Plateau(least_rise=setup.config.run.plateau_rise)
        elif start.plateau is not None:
            self._anneal(self.progress.frames / setup.config.run.frames)
        self.batch: Trials | None = None
        """The next batch to learn from, once it is collected."""
        self.evaluation: Evaluation | None = None
        """The latest in this process."""
        self._monitor, self._started = Monitor(setup), time.monotonic() - self.progress.seconds
        self._phase_ends = [phase.until_frames for phase in setup.learner.phases]
        self._compiled: set[int] = set()
        self._has_warned = False

    @property
    def end(self) -> int:
        """The frames at which it stops, as far as is known."""
        most = self.setup.config.run.frames
        return self.plateau.end(most) if self.plateau else most

    @property
    def finished(self) -> bool:
        return self.progress.frames >= self.end

    @property
    def phase(self) -> int:
        return next(i for i, end in enumerate(self._phase_ends) if self.progress.frames < end)

    @property
    def overlaps(self) -> bool:
        """Whether collecting overlaps the update. Only in the last phase, once scales are known."""
        return self.setup.config.run.overlap and self._phase_ends[self.phase] == math.inf

    def seed_step(self, ahead: bool) -> SeedStep:
        rng = generator(self.setup.record.seed, Stream.COLLECT, self.progress.iteration + ahead)
        players = self._behind or Players.of(self.setup.learner, self.state)
        return SeedStep(players, rng, self._padding, self._fleet)

    def update_inputs(self, iteration: Iteration, trials: Trials) -> UpdateInputs:
        if self.overlaps:
            # Copies, since the update works in place.
            self._behind = jax.tree.map(np.array, Players.of(self.setup.learner, self.state))
        if self.limits is not None:
            ages = self._fleet.saved.ages if self._fleet else np.zeros(len(trials.valid))
            frames = self.setup.config.run.frames
            trials = self.limits.with_costs(jax.device_get(trials), ages > 0, frames)
        if self._fleet is not None:
            self._fleet.saved = self._fleet.latest
        key = draw_key(generator(self.setup.record.seed, Stream.UPDATE, self.progress.iteration))
        return iteration.update_inputs(self.phase, self.state, trials, self._padding, key)

    def train_from_replay(self, trials: Trials, updated: Updated) -> Updated:
        """Follows the compiled update, for a learner with a large replay."""
        (state, frames, metrics), progress = updated, self.progress
        _require_finite(metrics, progress)
        if self._shards is None:
            return updated
        learner = cast(Replays, self.setup.learner)
        rng = generator(self.setup.record.seed, Stream.REPLAY, progress.iteration)
        state, more = learner.train_from_replay(state, self._shards.replay, trials, rng)
        _require_finite(metrics := metrics | more, progress)
        return state, frames, metrics

    def advance(self, trials: Trials, state: PyTree, frames: int, metrics: Row) -> None:
        """Take in an update's result."""
        run, progress = self.setup.config.run, self.progress
        self.state, evaluations_done = state, progress.frames * run.evaluations // run.frames
        learns = self._phase_ends[self.phase] == math.inf
        if self.phase not in self._compiled:
            self._compiled.add(self.phase)
            self._display.forget_speed()
        progress.iteration += 1
        progress.frames += frames
        progress.seconds = time.monotonic() - self._started
        if self.plateau is not None and learns:
            self.plateau.add(_real_returns(trials), progress.frames, run.frames, _success(trials))
            if self.plateau.reached is not None:
                self._anneal(self.plateau.progress(progress.frames, run.frames))
        row = {"iteration": progress.iteration, "frames": progress.frames} | metrics
        row |= self.limits.metrics() if self.limits else {}
        self._saver.log_steps(trials)
        self._warn_of_outliers(trials)
        if self.finished or progress.frames * run.evaluations // run.frames > evaluations_done:
            self._unevaluated = row
        else:
            self._saver.log(row)
        self._display.advance(progress.frames, self.end)

    def evaluate_if_due(self) -> None:
        """If the evaluation fails, the run is saved, and resuming begins with that evaluation."""
        if self._unevaluated is None:
            return
        progress, started = self.progress, time.monotonic()
        try:
            measured, evaluation, examples, baselines, estimate = self._monitor(
                self.state, progress.frames
            )
            _require_finite(row := self._unevaluated | measured, progress)
        except Exception:
            self.save()
            raise
        self.evaluation = evaluation
        self.spend({"evaluation": time.monotonic() - started})
        self._saver.keep_agent(
            self.setup.learner.policy(self.state), progress, evaluation, examples, estimate
        )
        self._display.evaluated(
            progress.frames, evaluation.trial_return if evaluation else None, baselines, estimate
        )
        self._saver.log(row)
        self._unevaluated = None
        self.save()

    def spend(self, seconds: Mapping[str, float]) -> None:
        """Counts time for the report, by what it went into."""
        self._saver.spent.update(seconds)

    def save(self) -> None:
        now = Restored(
            self.state,
            self.progress,
            self._shards,
            self._unevaluated,
            self._padding,
            self.plateau,
            self._behind,
            self._fleet.saved if self._fleet else None,
            self.limits.multipliers if self.limits else None,
        )
        self._saver.checkpoint(now, self.setup.learner.policy(self.state))

    def save_if_overdue(self) -> None:
        if self._saver.overdue:
            self.save()

    def _warn_of_outliers(self, trials: Trials) -> None:
        if self._has_warned:
            return
        sizes = np.abs(np.asarray(trials.steps.reward)).sum(axis=1)
        if 0 < _OUTLIER * (usual := np.median(sizes)) < sizes.max():
            self._has_warned = True
            warn(
                f"One trial's rewards add up to a size of {sizes.max():.3g}, and a usual one's to "
                f"{usual:.3g}. The simulator may have diverged, and such trials drown out all "
                "others. Make its integration stable, or end or clip a run that leaves its range."
            )

    def _anneal(self, progress: float) -> None:
        self.state = cast(Anneals, self.setup.learner).annealed(self.state, progress)


def run_loop(runs: Sequence[Training], stopper: Stopper) -> str | None:
    """Train to the end. Returns the reason, if it was stopped before that.

    Several runs must differ only in their seed. They then share each compiled call.
    """
    iteration, reason = Iteration(runs[0].setup, runs[0].state, len(runs)), None
    for run in runs:
        run.evaluate_if_due()
    with ThreadPoolExecutor(1, "beliefrl-update") as beside:
        while (live := [x for x in runs if not x.finished]) and not (reason := stopper.reason()):
            phase = min(run.phase for run in live)
            live = [run for run in live if run.phase == phase]
            failure = _collect(iteration, phase, [x for x in live if x.batch is None], ahead=False)
            if failure := failure or _learn(iteration, phase, live, beside):
                for run in runs:
                    run.save()
                raise failure
            for run in live:
                run.evaluate_if_due()
                run.save_if_overdue()
    for run in runs:
        run.save()
    return reason


def _collect(
    iteration: Iteration, phase: int, runs: list[Training], ahead: bool
) -> BeliefRLError | None:
    """A failure is returned, so that the work before it can be saved."""
    if runs:
        try:
            batches, seconds = iteration.collect(phase, [run.seed_step(ahead) for run in runs])
        except BeliefRLError as error:
            return error
        for run, batch in zip(runs, batches, strict=True):
            run.batch = batch
            run.spend(seconds)
    return None


def _learn(
    iteration: Iteration, phase: int, runs: list[Training], beside: ThreadPoolExecutor
) -> BeliefRLError | None:
    """Updates each run with its batch. Returns any failure to collect the next meanwhile."""
    batches, failure = [cast(Trials, run.batch) for run in runs], None
    inputs = [run.update_inputs(iteration, x) for run, x in zip(runs, batches, strict=True)]
    device = jax.config.values["jax_default_device"]

    @with_our_options
    def update() -> tuple[list[Updated], float]:
        started = time.monotonic()
        with jax.default_device(device):
            results = zip(runs, batches, iteration.update(phase, inputs), strict=True)
            return [
                run.train_from_replay(x, y) for run, x, y in results
            ], time.monotonic() - started

    for run in runs:
        run.batch = None
    if runs[0].overlaps:
        # The environment stays on this thread, which may own its window or its signals.
        pending = beside.submit(update)
        steps = [
            run.progress.frames + np.asarray(x.valid).sum()
            for run, x in zip(runs, batches, strict=True)
        ]
        going_on = [run for run, frames in zip(runs, steps, strict=True) if frames < run.end]
        failure = _collect(iteration, phase, going_on, ahead=True)
        results, seconds = pending.result()
    else:
        results, seconds = update()
    for run, trials, result in zip(runs, batches, results, strict=True):
        run.spend({"learning": seconds})
        run.advance(trials, *result)
    return failure


def _real_returns(trials: Trials) -> np.ndarray:
    return np.asarray(trials.steps.reward).sum(axis=1, dtype=float)[np.asarray(real_trials(trials))]


def _success(trials: Trials) -> float:
    said = trials.info.get("success")
    return 1.0 if said is None else float(np.asarray(said).any(axis=1).mean())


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
