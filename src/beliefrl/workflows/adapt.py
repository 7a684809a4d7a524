"""Adapting a run's weights to a new task: on a user's episodes, or task by task to evaluate."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, cast

import jax
import numpy as np

from beliefrl.core.collector import Drawn, Request
from beliefrl.core.method import GivenMethod
from beliefrl.core.policy import Policy
from beliefrl.core.randomness import KeyData, Stream, draw_key, generator
from beliefrl.core.trials import Trials
from beliefrl.envs.host.family import TaskFamily
from beliefrl.envs.spec import References
from beliefrl.errors import UsageError, warn
from beliefrl.evaluation.results import Adaptation
from beliefrl.evaluation.scoring import (
    CLASS_EXAMPLES,
    EXAMPLES,
    Schedule,
    Scored,
    film_strips,
    margins,
    score,
)
from beliefrl.jax_options import with_our_options
from beliefrl.logs.given_episodes import as_trial
from beliefrl.methods.mql import Adapter, FineTuned, require_adaptable
from beliefrl.settings.files import gather_settings
from beliefrl.settings.tree import flatten, override, section
from beliefrl.settings.values import Natural, read_value
from beliefrl.store.agents import policy_hash, rebuild_learner
from beliefrl.store.files import save_tree
from beliefrl.store.folder import Folder, PathLike, Run, given_or_held
from beliefrl.store.metrics import append_rows
from beliefrl.store.record import Record
from beliefrl.training.checkpoints import Progress, restore
from beliefrl.training.setup import Setup, make_collector

Changes = Mapping[str, Any] | PathLike | None


@with_our_options
def adapt(
    run: PathLike,
    episodes: Sequence[Mapping[str, Any]],
    *,
    out: PathLike,
    seed: int = 0,
    config: Changes = None,
    method: GivenMethod | None = None,
) -> Run:
    """Adapt an `mql` or `drqv2` agent to episodes of one new task, and store it as a new run.

    Needs the run's replay, but not its environment. The run itself is left as it is.

    Args:
        run: The run, or its folder.
        episodes: In the order of play. Each is a dict of `observations` (with the final one),
            `actions` and `rewards`, in the environment's own types, and `terminated` if it did
            not just run out of time.
        out: A new or empty folder.
        seed: The same seed gives the same agent.
        config: Changes to the `adapt.*` settings, as a dict or a TOML file.
        method: The method again, if it is not built in.
    """
    source, folder = Folder(run), Folder(out)
    record, rng = source.read_record(), generator(read_value("seed", seed, Natural), Stream.ADAPT)
    folder.require_free()
    learner = require_adaptable(rebuild_learner(record, method)[1])
    changes = gather_settings(config)
    if idle := changes.keys() & {"adapt.trials", "adapt.validation_trials"}:
        raise UsageError(f"adapt plays no trials of its own. Leave out {min(idle)}.")
    trial = as_trial(episodes, record.spec, learner.layout.repeat)
    adapter, progress = open_adapter(source, record, learner, changes)
    policy, share, _ = adapter(trial, rng)
    facts = {
        "source": str(source.path.resolve()),
        "source_agent": policy_hash(adapter.original),
        "frames": progress.frames,
        "steps": trial.valid.shape[1],
        "seed": seed,
        "effective_share": share,
    }
    settings = record.settings | flatten(adapter.config, "adapt.")
    examples = jax.tree.map(lambda leaf: leaf.repeat(len(EXAMPLES), axis=0), trial)
    tree = {
        "policy": policy,
        "examples": film_strips(examples) if learner.traits.images else examples,
    }
    if record.spec.task_classes:
        tree["class_examples"] = jax.tree.map(
            lambda x: x[:1].repeat(CLASS_EXAMPLES, 0), tree["examples"]
        )
    adapted = dataclasses.replace(record, settings=settings, adaptation=facts)
    with folder.created(adapted, source.read_sources()):
        append_rows(folder.metrics_file, [{"iteration": 1, "frames": progress.frames}])
        stored = dataclasses.asdict(progress) | {"evaluation": None}
        save_tree(folder.agent_file(progress.frames), tree, stored)
    return Run(out, given_or_held(run, "env", None))


def open_adapter(
    folder: Folder, record: Record, learner: Any, changes: Changes
) -> tuple[Adapter, Progress]:
    """On the latest checkpoint, since only that has the critic and the replay."""
    learner, settings = require_adaptable(learner), gather_settings(changes)
    if stray := settings.keys() - section(settings, "adapt.").keys():
        raise UsageError(f"Only adapt.* settings can change after training, not {min(stray)}.")
    config = override(learner.config.adapt, settings, "adapt.")
    if record.adaptation:
        raise UsageError(
            f"{folder.path} is already adapted, and has no replay. Adapt the run that it came "
            f"from, {record.adaptation['source']}."
        )
    if not folder.checkpoints():
        raise UsageError(f"{folder.path} has no checkpoint, and adaptation needs its replay.")
    initial = learner.init(generator(0, Stream.INIT))
    state, progress, shards, *_ = restore(folder, learner, record.spec, initial)
    assert shards is not None
    return Adapter(learner, config, state, shards.replay), progress


def adapted_to(
    family: TaskFamily,
    folder: Folder,
    method: GivenMethod | None,
    changes: Changes,
    rng: np.random.Generator,
) -> FineTuned:
    """The run's last agent after practice on a family of one task, unless it got no better."""
    config, learner = rebuild_learner(record := folder.read_record(), method)
    adapter, _ = open_adapter(folder, record, learner, changes)
    alone = dataclasses.replace(config.run, workers=0, ray=None, train_tasks=None, test_tasks=None)
    with closing(make_collector(family, alone)) as collector:

        def play(policy: Policy, key: KeyData, deterministic: bool) -> Trials:
            request = Request(key, "train", np.zeros(1, np.int32), deterministic)
            return collector.collect(policy, request)

        adapted = adapter.by_playing(play, rng)
    if not adapted.accepted:
        warn("The adapted agent did no better in its validation trials, so the original is used.")
    return adapted


def score_adapted(
    setup: Setup, adapter: Adapter, schedule: Schedule, references: References
) -> Scored:
    """The adapted agents' score, beside the original's on the same tasks with the same noise."""
    schedule, outcomes = schedule._replace(batch=1), list[tuple[float, bool]]()
    before, after = (
        score(
            cast(Any, _TaskByTask(setup, using, outcomes)), adapter.original, schedule, references
        )
        for using in (None, adapter)
    )
    gains = (after.returns - before.returns)[:, None]
    gain, margin = float(gains.mean()), float(margins(gains, 1)[0])
    adaptation = Adaptation(
        before=before.evaluation.trial_return,
        before_interval=before.evaluation.interval,
        gain=gain,
        gain_interval=(gain - margin, gain + margin),
        effective_share=float(np.mean([share for share, _ in outcomes])),
        accepted=float(np.mean([accepted for _, accepted in outcomes])),
    )
    learned, checked = adapter.config.trials, adapter.config.validation_trials
    others = "one other trial" if learned == 1 else f"{learned} other trials"
    protocol = f"{after.evaluation.protocol}; adapted to {others} on each task"
    protocol += f", and validated on {checked} more" * bool(checked)
    changed = dataclasses.replace(after.evaluation, adaptation=adaptation, protocol=protocol)
    return after._replace(evaluation=changed)


class _TaskByTask:
    """A collector of single trials. With an adapter, it first plays others to adapt to."""

    def __init__(
        self, setup: Setup, adapter: Adapter | None, outcomes: list[tuple[float, bool]]
    ) -> None:
        assert setup.collector is not None
        self._collector, self._adapter, self._outcomes = setup.collector, adapter, outcomes
        self.spec = setup.collector.spec

    def collect(self, policy: Policy, request: Request) -> Trials:
        rng = np.random.default_rng([Stream.ADAPT, *request.key])
        request = request._replace(task_key=draw_key(rng))

        def play(policy: Policy, key: KeyData, deterministic: bool) -> Trials:
            other = request._replace(key=key, deterministic=deterministic)
            return self._collector.collect(policy, other)

        if self._adapter is not None:
            policy, share, accepted = self._adapter.by_playing(play, rng)
            self._outcomes.append((share, accepted))
        self._asked = request
        return self._collector.collect(policy, request)

    def tasks_of(self, request: Request, trials: Trials) -> list[Drawn]:
        return self._collector.tasks_of(self._asked, trials)
