"""The evaluation of a run with no simulator, by replays of its held-out logs."""

from dataclasses import replace
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PyTree

from beliefrl.compiling import compile_program
from beliefrl.core.method import ReplaysLogs
from beliefrl.core.randomness import Stream, generator
from beliefrl.core.trials import Trials
from beliefrl.errors import warn
from beliefrl.evaluation.from_logs import LoggedEstimate, Returns, estimate, in_detail
from beliefrl.logs.held_out import LEAST_HELD_OUT
from beliefrl.logs.mixing import LoggedTrials
from beliefrl.store.folder import Folder, Run
from beliefrl.store.metrics import read_columns
from beliefrl.store.record import Record
from beliefrl.training.display import Display
from beliefrl.training.setup import Setup

_STEPS, _MOST_TRIALS = 60_000, 1024
_LAST, _TOLERATED = 8, 0.05


class OffPolicyEvaluator:
    """Estimates an agent's return by replaying logged trials in learned models.

    Each call replays the same trials, so that estimates differ by the agent alone.
    """

    def __init__(self, setup: Setup, learner: ReplaysLogs) -> None:
        offline = setup.offline
        assert offline is not None and offline.held_out is not None
        self._pay, self._spec = offline.pay, setup.record.spec
        count = int(np.clip(_STEPS // offline.training.length, 32, _MOST_TRIALS))
        rng = generator(setup.record.seed, Stream.MONITOR, 2)
        self._drawn = [(x, x.draw(rng, count, False)) for x in (offline.held_out, offline.training)]
        self._names = setup.record.column_names
        self._replay = compile_program(learner.replayed)

    def __call__(self, state: PyTree) -> LoggedEstimate | None:
        parts, played = [], []
        for source, trials in self._drawn:
            real, judged = jax.device_get(self._replay(state, trials))
            if not all(np.isfinite(leaf).all() for leaf in judged.steps):
                return None
            models = [jax.tree.map(itemgetter(x), judged) for x in range(len(judged.valid))]
            kept = real.valid.any(axis=1)
            logged, *replayed = (self._returns(source, x)[kept] for x in (real, *models))
            parts.append(Returns(logged, np.array(replayed), real.task_id[kept]))
            played.append(jax.tree.map(itemgetter(kept), (real, models[0])))
        if len(set(parts[0].tasks)) < LEAST_HELD_OUT:
            return None
        (real, replayed), tasks = played[0], self._drawn[0][0].names
        replays = in_detail(parts[0], real, replayed, tasks, self._spec, self._names)
        return replace(estimate(*parts), replays=replays)

    def _returns(self, source: LoggedTrials, trials: Trials) -> Float[np.ndarray, " trial"]:
        # The user's function knows penalties that the logs never met, and a model cannot.
        rewards: Any = source.paid(trials, self._pay) if self._pay else trials.steps.reward
        counted = np.asarray(trials.valid)
        if not self._spec.continuing:
            return rewards.sum(axis=1, where=counted, dtype=float)
        # A plant runs on for ever, so the steps in which the agent gets to know it do not count.
        counted = counted & (counted.cumsum(axis=1) > counted.sum(axis=1, keepdims=True) // 2)
        total = rewards.sum(axis=1, where=counted, dtype=float)
        return self._spec.trial_steps * total / np.maximum(counted.sum(axis=1), 1)


def conclude(folder: Folder, record: Record, display: Display) -> None:
    """Says what is known of a finished run's agent beside the logged controller."""
    if estimate := Run(folder.path).estimated_return:
        display.say(str(estimate))
        if estimate.lead.low <= 0:
            warn("No agent of this run is clearly better than the logged controller. Keep that.")
        return
    metrics = read_columns(folder.metrics_file)
    if record.has_simulator or "replay/lead" not in metrics:
        return
    lead, logged = (np.nanmean(metrics[x][-_LAST:]) for x in ("replay/lead", "replay/logged"))
    if lead < -_TOLERATED * abs(logged):
        warn(
            f"Even in replays of its own logs, the agent earns {logged + lead:.4g} where the "
            f"controller earned {logged:.4g}. It has not learned to keep to that. Do not use it."
        )
