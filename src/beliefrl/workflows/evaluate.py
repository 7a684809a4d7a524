"""Evaluating a run or any other controller, beside baselines and by task."""

import dataclasses
import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, Literal

from beliefrl.controllers.baselines import listed, players, states_of
from beliefrl.controllers.calling import batch_for
from beliefrl.controllers.finding import is_run
from beliefrl.core.method import GivenMethod
from beliefrl.core.policy import Branch
from beliefrl.core.randomness import Stream
from beliefrl.envs.spec import Split
from beliefrl.errors import UsageError, warn
from beliefrl.evaluation.comparing import in_detail
from beliefrl.evaluation.label_rates import LabelReader
from beliefrl.evaluation.protocols import OWN, PROTOCOLS, ProtocolName
from beliefrl.evaluation.results import Evaluation
from beliefrl.evaluation.scoring import Schedule, with_all_classes
from beliefrl.jax_options import with_our_options
from beliefrl.settings.values import Count, Natural, Range, read_value
from beliefrl.store.files import require_empty
from beliefrl.store.folder import PathLike
from beliefrl.store.score_files import write_scores
from beliefrl.workflows.adapt import Changes
from beliefrl.workflows.subjects import alteration, of_controller, of_run

Splits = Literal["train", "test", "both"]


@with_our_options
def evaluate(
    run: Any,
    *,
    split: Splits = "test",
    protocol: ProtocolName = "own",
    out: PathLike | None = None,
    trials: int | None = None,
    checkpoint: str | int | None = None,
    seed: int = 0,
    env: Any = None,
    baseline: Any = None,
    labels: Any = None,
    vary: str | Sequence[str] = (),
    steps: int | None = None,
    method: GivenMethod | None = None,
    branch: Branch | None = None,
    adapt: bool = False,
    config: Changes = None,
) -> Evaluation:
    """Play a controller on trials that training never saw.

    Args:
        run: A run, an export, a function from an observation to an action, or an object or class
            with `new_task`, `act` and `observe`; or `file.py:name`. All but a run need `env`.
        split: `test` for held-out tasks where the family has them, or `train`. For a family with
            classes, `both` is `test` with the training classes added to the table.
        protocol: `own` plays trials as long as in training, with deterministic actions. `sdvt`
            and `farama` are the two that are published for Meta-World.
        out: A new or empty folder for `classes.csv` and `trials.npz`.
        trials: On each split. By default four times `run.evaluation_trials`, or the protocol's.
        checkpoint: `last`, `best`, or the frames of an earlier evaluation. By default the last,
            or the best of a distillation.
        seed: Chooses the tasks and the environment's noise.
        env: The family again, if it was built in Python or has moved; or another with the same
            spaces, which is played with its own length of trial.
        baseline: One or more other controllers, which play the same tasks and seeds.
        labels: A TOML file or `file.py:function`. The result has how often each label holds.
        vary: Other ranges for parameters of the task: `name=low..high` or `name=a,b,c`.
        steps: Another time limit for each episode; for a continuing job, the steps from its start.
        method: The method again, if it is not built in.
        branch: For an agent with two policies: `exploration` or `exploitation`.
        adapt: For `mql` and `drqv2`: on each task, first play other trials and adapt a copy of the
            weights to it. The result also has the return without that.
        config: Changes to the `adapt.*` settings, as a dict or a TOML file; or to `env.*` ones,
            for a controller that is no run.
    """
    split = read_value("split", split, Splits)
    rules = PROTOCOLS[read_value("protocol", protocol, ProtocolName)]
    if out is not None:
        require_empty(out := Path(out).expanduser())
    trials = read_value("trials", trials, Annotated[int, Range(2)] | None)
    seed, steps = read_value("seed", seed, Natural), read_value("steps", steps, Count | None)
    vary, others = read_value("vary", vary, tuple[str, ...]), listed(baseline)
    if others and (adapt or rules != OWN):
        raise UsageError("A baseline is compared in the own protocol, and without --adapt.")
    altered = alteration(vary, steps, "train" if split == "train" else "test")
    if is_run(run):
        subject = of_run(run, env, method, checkpoint, branch, rules, adapt, config, altered)
    elif checkpoint is not None or method or branch or adapt or rules != OWN:
        raise UsageError("Only a run has checkpoints, a method, branches, --adapt or a protocol.")
    else:
        subject = of_controller(run, env, config, altered)
    splits: list[Split] = ["train", "test"] if split == "both" else [split]
    with closing(collector := subject.collector):
        spec, warnings = collector.spec, list(subject.warnings)
        if split == "both" and not spec.task_classes:
            raise UsageError("This family has no classes to list. Use the split train or test.")
        states = states_of(subject.env, spec)
        baselines = players(others, "baseline", spec, states)
        reader = None if labels is None else LabelReader(labels, collector, states())
        warnings += [text for x in (*baselines, reader) if x for text in x.warnings]
        warn(*warnings)
        scored, policies = {}, [subject.policy, *(x.policy for x in baselines)]
        batch = batch_for(collector, policies, subject.settings.trials_per_iteration)
        for part in splits:
            published = (rules.trials_per_class or 0) * spec.class_count(part)
            count = trials or published or 4 * subject.settings.evaluation_trials
            schedule = Schedule(part, count, batch, Stream.EVALUATE, seed, rules, labels=reader)
            own = schedule._replace(keeps_beliefs=out is not None, keeps_tasks=True)
            scored[part] = subject.score(own, rules == OWN and part == splits[-1])
        compared = {x.name: x.score(collector, schedule, {}) for x in baselines}
    evaluation = in_detail(last := scored[splits[-1]], compared, collector.names.task)
    if steps and last.longest < steps:
        warnings.append(f"The environment itself ended each episode within {last.longest:,} steps.")
        warn(warnings[-1])
    if split == "both":
        evaluation = with_all_classes(evaluation, scored)
    if out is not None:
        write_scores(out, scored, rules.name, subject.frames)
    described = evaluation.protocol
    if vary:
        varied = f"with {' '.join(vary)}, and otherwise as in the {splits[-1]} split"
        described = re.sub(r"from the \S+ distribution", lambda _: varied, described)
    limit = f"episodes of at most {steps:,} steps" if steps and not spec.continuing else ""
    described = "; ".join(filter(None, [described, subject.about, limit]))
    return dataclasses.replace(evaluation, protocol=described, warnings=tuple(warnings) or None)
