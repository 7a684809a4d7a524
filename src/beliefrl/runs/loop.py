"""The one training loop: collect or draw trials, update, and now and then evaluate and save."""

import math
import time
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from beliefrl.compiling import compile_program
from beliefrl.data.acting import Request, Stream, draw_key, generator
from beliefrl.data.trials import Trials, joined, trimmed
from beliefrl.envs.classes import deal
from beliefrl.errors import BeliefRLError, TrainingError
from beliefrl.methods.base import Branches, Imagines, Replays, Update
from beliefrl.methods.virtual.base import real_trials
from beliefrl.runs.display import Display
from beliefrl.runs.metrics import Row
from beliefrl.runs.monitoring import Monitor
from beliefrl.runs.saving import Progress, Restored, Saver
from beliefrl.runs.setup import Setup
from beliefrl.runs.stopping import Stopper


def run_loop(
    setup: Setup,
    start: Restored,
    saver: Saver,
    stopper: Stopper,
    display: Display,
) -> str | None:
    """Train from `start` to the planned frames. Returns the reason, if it stopped before them."""
    record, learner, run = setup.record, setup.learner, setup.config.run
    state, progress, shards = start
    source = "logs" if setup.offline else "train"
    updates = [(phase, _compiled(phase.update, source)) for phase in learner.phases]
    monitor = Monitor(setup)
    started, reason = time.monotonic() - progress.seconds, None
    while progress.frames < run.frames and not (reason := stopper.reason()):
        try:
            trials = _next_trials(setup, state, progress.iteration)
        except BeliefRLError:
            saver.checkpoint(state, learner.policy(state), progress)
            raise
        phase, update = next(pair for pair in updates if progress.frames < pair[0].until_frames)
        key = draw_key(generator(record.seed, Stream.UPDATE, progress.iteration))
        state, frames, metrics = update(state, trimmed(trials) if phase.trims else trials, key)
        _require_finite(metrics, progress)
        if shards is not None:
            rng = generator(record.seed, Stream.REPLAY, progress.iteration)
            state, practised = cast(Replays, learner).practise(state, shards.replay, trials, rng)
            _require_finite(metrics := metrics | practised, progress)

        evaluations_done = progress.frames * run.evaluations // run.frames
        progress.iteration += 1
        progress.frames += frames
        progress.seconds = time.monotonic() - started
        row = {"iteration": progress.iteration, "frames": progress.frames} | metrics
        evaluating = progress.frames * run.evaluations // run.frames > evaluations_done
        if evaluating:
            measured, evaluation, examples = monitor(state)
            _require_finite(row := row | measured, progress)
            saver.keep_agent(learner.policy(state), progress, evaluation, examples)
            display.evaluated(progress.frames, evaluation.trial_return if evaluation else None)
        saver.log(row, trials)
        display.advance(progress.frames)
        if evaluating or saver.overdue:
            saver.checkpoint(state, learner.policy(state), progress)
    saver.checkpoint(state, learner.policy(state), progress)
    return reason


def _next_trials(setup: Setup, state: PyTree, iteration: int) -> Trials:
    rng = generator(setup.record.seed, Stream.COLLECT, iteration)
    spec = setup.teaching.collector.spec if setup.teaching else setup.record.spec
    tasks, count = spec.train_tasks or 1, setup.config.run.trials_per_iteration
    if setup.offline is not None:
        return setup.offline.training.draw(rng, count)
    # Listed tasks are dealt out evenly, which steadies the gradient.
    if spec.task_classes:
        ids = deal(rng, spec, "train", count)
    else:
        ids = np.resize(rng.choice(tasks, min(tasks, count), replace=False), count).astype(np.int32)
    learner = setup.learner
    imagination = learner.imagination(state) if isinstance(learner, Imagines) else None
    source = setup.teaching or setup.collector
    assert source is not None
    players: Any = [(learner.policy(state), count)]
    if isinstance(learner, Branches):
        players = learner.players(state)
    shares = np.split(ids, np.cumsum([size for _, size in players])[:-1])
    return joined(
        [
            source.collect(policy, Request(draw_key(rng), "train", share, False, imagination))
            for (policy, _), share in zip(players, shares, strict=True)
        ]
    )


def _compiled(
    update: Update, source: str
) -> Callable[[PyTree, Trials, Any], tuple[PyTree, int, Row]]:
    """The update as one program, which works in place and returns its metrics as one array."""
    names: list[str] = []

    def packed(state: PyTree, trials: Trials, key_data: Array) -> tuple[PyTree, Array, Array]:
        state, metrics = update(state, trials, jax.random.wrap_key_data(key_data))
        steps = trials.steps
        observed = (
            jnp.isfinite(steps.observation).all() & jnp.isfinite(steps.next_observation).all()
        )
        # A virtual trial did not try to earn its real rewards.
        real = real_trials(trials)
        collected = {
            "real_trials": real.sum(dtype=jnp.float32),
            "observation": jnp.where(observed, 0, jnp.nan),
            f"{source}/return": steps.reward.sum(axis=1).mean(where=real),
        }
        metrics = collected | dict(sorted(metrics.items()))
        names[:] = metrics
        return state, trials.valid.sum(), jnp.stack(list(metrics.values()))

    program = compile_program(packed, donate_argnums=0)

    def call(state: PyTree, trials: Trials, key_data: Any) -> tuple[PyTree, int, Row]:
        state, frames, values = program(state, trials, key_data)
        metrics = dict(zip(names, np.asarray(values).tolist(), strict=True))
        if not metrics.pop("real_trials"):
            del metrics[f"{source}/return"]
        if metrics["observation"] == 0:
            del metrics["observation"]
        return state, int(frames), metrics

    return call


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
