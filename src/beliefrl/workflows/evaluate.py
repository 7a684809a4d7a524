"""Evaluating a stored run."""

import dataclasses
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, Literal

from beliefrl.collection.adapting import Adapted
from beliefrl.core.method import GivenMethod
from beliefrl.core.policy import Branch, Branched
from beliefrl.core.randomness import Stream
from beliefrl.envs.spec import Split
from beliefrl.errors import UsageError, warn
from beliefrl.evaluation.protocols import OWN, PROTOCOLS, ProtocolName
from beliefrl.evaluation.results import Evaluation
from beliefrl.evaluation.scoring import Schedule, score, with_all_classes
from beliefrl.jax_options import with_our_options
from beliefrl.settings.files import gather_settings
from beliefrl.settings.values import Natural, Range, read_value
from beliefrl.store.agents import load_agent
from beliefrl.store.files import require_empty
from beliefrl.store.folder import Folder, PathLike, given_or_held
from beliefrl.store.score_files import write_scores
from beliefrl.training.reopening import reopen, require_fit, require_same
from beliefrl.workflows.adapt import Changes, open_adapter, score_adapted

__all__ = ["Evaluation", "evaluate"]
Splits = Literal["train", "test", "both"]


@with_our_options
def evaluate(
    run: PathLike,
    *,
    split: Splits = "test",
    protocol: ProtocolName = "own",
    out: PathLike | None = None,
    trials: int | None = None,
    checkpoint: str | int | None = None,
    seed: int = 0,
    env: Any = None,
    method: GivenMethod | None = None,
    branch: Branch | None = None,
    adapt: bool = False,
    config: Changes = None,
) -> Evaluation:
    """Play a run's agent on trials that training never saw.

    Args:
        run: The run, or its folder.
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
        method: The method again, if it is not built in.
        branch: For an agent with two policies: `exploration` or `exploitation`.
        adapt: For `mql` and `drqv2`: on each task, first play one trial and adapt a copy of the
            weights to it. The result also has the return without that.
        config: Changes to the `adapt.*` settings, as a dict or a TOML file.
    """
    split = read_value("split", split, Splits)
    rules = PROTOCOLS[read_value("protocol", protocol, ProtocolName)]
    if out is not None:
        require_empty(out := Path(out).expanduser())
    trials = read_value("trials", trials, Annotated[int, Range(2)] | None)
    seed = read_value("seed", seed, Natural)
    if not adapt and (given := gather_settings(config)):
        raise UsageError(
            f"Unknown option {min(given)!r}. Only adapt.* settings can be given, with --adapt."
        )
    if adapt and (rules != OWN or checkpoint not in (None, "last")):
        raise UsageError("Adaptation takes the last checkpoint and its own protocol.")
    folder = Folder(run)
    record = folder.read_record()
    folder.choose_agent(checkpoint)
    splits: list[Split] = ["train", "test"] if split == "both" else [split]
    setup = reopen(folder, record, given_or_held(run, "env", env), method, episodes=rules.episodes)
    if setup.collector is None:
        raise UsageError(
            "This run was trained from logs with no environment. Returns cannot be measured from "
            "logs, which show only what other controllers did. Give a simulator with --env."
        )
    with closing(setup):
        spec = setup.collector.spec
        if split == "both" and not spec.task_classes:
            raise UsageError("This family has no classes to list. Use the split train or test.")
        policy, facts = load_agent(folder, checkpoint, setup.learner, branch)
        require_fit(setup, policy)
        if adapt and record.has_simulator:
            require_same(record.spec, spec, ("episodes_per_trial", "max_episode_steps"))
        if not record.has_simulator:
            policy = Adapted(policy, record.spec, spec)
        settings, warnings = setup.config.run, (*setup.changes, *setup.collector.caveats)
        warn(*warnings)
        scored, adapter = {}, None
        if adapt:
            adapter, progress = open_adapter(folder, record, setup.learner, config)
            facts["frames"] = progress.frames
        for part in splits:
            published = (rules.trials_per_class or 0) * spec.class_count(part)
            count = trials or published or 4 * settings.evaluation_trials
            batch, beliefs = settings.trials_per_iteration, out is not None
            schedule = Schedule(part, count, batch, Stream.EVALUATE, seed, rules, beliefs)
            references = setup.references(part) if rules == OWN and part == splits[-1] else {}
            if adapter is None:
                scored[part] = score(setup.collector, policy, schedule, references)
            else:
                scored[part] = score_adapted(setup, adapter, schedule, references)
    evaluation = scored[splits[-1]].evaluation
    if split == "both":
        evaluation = with_all_classes(evaluation, scored)
    if out is not None:
        write_scores(out, scored, rules.name, facts["frames"])
    origin = " from logs" if record.logs else ""
    if record.adaptation:
        origin = f", then adapted to {record.adaptation['steps']:,} steps"
    if isinstance(policy, Branched) and policy.default_branch:
        origin += f"; the {branch or policy.default_branch} branch"
    described = f"{evaluation.protocol}; {facts['frames']:,} frames of training{origin}"
    if setup.is_other_env and isinstance(env, str):
        described += f"; played on {env}"
    return dataclasses.replace(evaluation, protocol=described, warnings=warnings or None)
