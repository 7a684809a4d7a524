"""The evaluations during a run."""

from typing import Any, NamedTuple, cast

import jax
from jaxtyping import PyTree

from beliefrl.compiling import compile_program
from beliefrl.data.acting import Stream, draw_key, generator
from beliefrl.data.trials import Trials
from beliefrl.methods.base import LearnsFromLogs
from beliefrl.runs.metrics import Row
from beliefrl.runs.scoring import Evaluation, Schedule, choose_examples, score
from beliefrl.runs.setup import Setup


class Checkup(NamedTuple):
    metrics: Row
    evaluation: Evaluation | None
    """None where there is no simulator; the examples then come from the logs."""
    examples: Trials


class Monitor:
    """Each evaluation uses the same random draws, so that they differ by the agent alone."""

    def __init__(self, setup: Setup) -> None:
        self._setup, run, learner = setup, setup.config.run, setup.learner
        self._schedule = Schedule(
            run.evaluation_split,
            run.evaluation_trials,
            run.trials_per_iteration,
            Stream.MONITOR,
            setup.record.seed,
        )

        def assess(state: PyTree, trials: Trials, key_data: Any) -> Any:
            return cast(LearnsFromLogs, learner).assess(
                state, trials, jax.random.wrap_key_data(key_data)
            )

        self._assess = compile_program(assess)

    def __call__(self, state: PyTree) -> Checkup:
        setup = self._setup
        row: Row = {}
        offline, rng = setup.offline, generator(setup.record.seed, Stream.MONITOR, 1)
        if offline is not None and offline.held_out is not None:
            for name, source in (("logged", offline.training), ("held_out", offline.held_out)):
                trials = source.draw(rng, self._schedule.batch, mixed=False)
                losses = self._assess(state, trials, draw_key(rng))
                row |= {term.replace("loss", name): float(x) for term, x in losses.items()}
        if setup.collector is None:
            assert offline is not None
            trials = (offline.held_out or offline.training).draw(rng, self._schedule.batch, False)
            return Checkup(row, None, choose_examples(trials, trials.steps.reward.sum(axis=1)))
        policy = setup.learner.policy(state)
        evaluation, examples = score(
            setup.collector, policy, self._schedule, setup.record.references
        )
        row["eval/return"] = evaluation.trial_return
        row["eval/low"], row["eval/high"] = evaluation.interval
        if evaluation.success is not None:
            row["eval/success"] = evaluation.success
        return Checkup(row, evaluation, examples)
