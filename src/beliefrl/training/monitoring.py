"""The evaluations during a run."""

import math
from typing import NamedTuple, cast

from jaxtyping import PyTree

from beliefrl.compiling import compile_program
from beliefrl.controllers.baselines import score_those_that_work
from beliefrl.controllers.calling import batch_for
from beliefrl.core.method import JudgesTrials, LearnsFromLogs, ReplaysLogs, traits_of
from beliefrl.core.randomness import Stream, draw_key, generator, with_key_data
from beliefrl.core.trials import Trials, with_length
from beliefrl.envs.spec import References, Split
from beliefrl.evaluation.comparing import compared
from beliefrl.evaluation.findings import Comparison
from beliefrl.evaluation.from_logs import LoggedEstimate
from beliefrl.evaluation.results import Evaluation
from beliefrl.evaluation.scoring import (
    Schedule,
    Scored,
    choose_examples,
    film_strips,
    score,
    with_all_classes,
)
from beliefrl.store.metrics import Row
from beliefrl.training.estimating import OffPolicyEvaluator
from beliefrl.training.setup import Setup


class Checkup(NamedTuple):
    """The result of one evaluation during training."""

    metrics: Row
    evaluation: Evaluation | None
    """None where there is no simulator; the examples then come from the logs."""
    examples: dict[str, Trials]
    baselines: tuple[Comparison, ...] = ()
    estimate: LoggedEstimate | None = None


class Monitor:
    """Each evaluation uses the same random draws, so that they differ by the agent alone."""

    def __init__(self, setup: Setup) -> None:
        self._setup, run, learner = setup, setup.config.run, setup.learner
        batch = run.trials_per_iteration
        if setup.collector is not None:
            batch = batch_for(setup.collector, (x.policy for x in setup.baselines), batch)
        self._schedule = Schedule(
            run.evaluation_split,
            run.evaluation_trials,
            batch,
            Stream.MONITOR,
            setup.record.seed,
        )
        if setup.offline is not None:
            self._assess = compile_program(with_key_data(cast(LearnsFromLogs, learner).assess, 2))
        self._judge = None
        if isinstance(learner, JudgesTrials):
            self._judge = compile_program(with_key_data(learner.judge, 2))
            self._schedule = self._schedule._replace(keeps_trials=True)
        self._estimator, self._replays_from = None, math.inf
        can_estimate = setup.collector is None and setup.offline and setup.offline.held_out
        if can_estimate and isinstance(learner, ReplaysLogs) and learner.replays_from is not None:
            self._estimator = OffPolicyEvaluator(setup, learner)
            self._replays_from = learner.replays_from
        self._references: References | None = None
        self._baselines: dict[str, Scored] = {}

    def __call__(self, state: PyTree, frames: int) -> Checkup:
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
            shown = {"examples": choose_examples(trials, trials.steps.reward.sum(axis=1))}
            estimate = None
            if self._estimator is not None and frames > self._replays_from:
                estimate = self._estimator(state)
            if estimate is not None:
                row |= {f"estimate/{name}": x for name, x in estimate.lead._asdict().items()}
            return Checkup(row, None, shown, estimate=estimate)
        policy = setup.learner.policy(state)
        schedule = self._schedule
        if self._references is None:
            self._references = setup.references(schedule.split)
            self._baselines = score_those_that_work(setup.baselines, setup.collector, schedule)
        scored = {schedule.split: score(setup.collector, policy, schedule, self._references)}
        evaluation = scored[schedule.split].evaluation
        examples = {"examples": scored[schedule.split].examples}
        row["eval/return"] = evaluation.trial_return
        row["eval/low"], row["eval/high"] = evaluation.interval
        if evaluation.success is not None:
            row["eval/success"] = evaluation.success
        if self._judge is not None and (played := scored[schedule.split].trials) is not None:
            played = with_length(played, setup.collector.spec.trial_steps)
            row |= {name: float(x) for name, x in self._judge(state, played, draw_key(rng)).items()}
        if setup.record.spec.task_classes:
            other: Split = "train" if schedule.split == "test" else "test"
            scored[other] = score(setup.collector, policy, schedule._replace(split=other), {})
            evaluation = with_all_classes(evaluation, scored)
            examples["class_examples"] = scored["train"].class_examples
            for split, (result, *_) in sorted(scored.items()):
                row[f"eval_{split}/return"] = result.trial_return
                if result.success is not None and result.final_success is not None:
                    row[f"eval_{split}/success"] = result.success
                    row[f"eval_{split}/final_success"] = result.final_success
        if traits_of(setup.learner).images:
            examples = {name: film_strips(trials) for name, trials in examples.items()}
        leads = (compared(scored[schedule.split], *pair) for pair in self._baselines.items())
        return Checkup(row, evaluation, examples, tuple(leads))
