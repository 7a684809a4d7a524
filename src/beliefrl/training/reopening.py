"""From a stored run to the objects that play it, in its own environment or in another."""

import dataclasses
import importlib.metadata
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from beliefrl.core.method import GivenMethod
from beliefrl.core.needs import require_its_inputs
from beliefrl.core.policy import Policy
from beliefrl.envs.host.vary import Varied
from beliefrl.envs.registry import Env, default_env_settings, find_env, is_built_in
from beliefrl.envs.spec import References, Spec
from beliefrl.errors import UsageError
from beliefrl.importing import absolute_reference
from beliefrl.logs.fitting import as_continuing
from beliefrl.logs.formulas import is_formula
from beliefrl.logs.offline import prepare_again
from beliefrl.logs.opening import Reward
from beliefrl.settings.tree import flatten, override
from beliefrl.store.agents import rebuild_learner
from beliefrl.store.folder import Folder
from beliefrl.store.record import Record
from beliefrl.store.sources import ENVIRONMENT, REWARD, Sources, files_behind
from beliefrl.training.setup import Setup, env_sources, make_collector

_EPISODES, _LIMIT = "env.episodes_per_trial", "env.max_episode_steps"
TRIAL_LENGTHS = ("episodes_per_trial", "max_episode_steps")
_SPACES = ("observation_space", "action_space")


def reopen(
    folder: Folder,
    record: Record,
    env: Any,
    method: GivenMethod | None,
    *,
    episodes: int | None = None,
    to_train: bool = False,
    altered: Callable[[Env], Env] | None = None,
) -> Setup:
    """Rebuilds a stored run, without its logs and its teacher.

    To be played, an environment needs only the run's spaces; to train on, all its sizes too.
    `episodes` changes the length of the environment's trials, but not the agent. With `altered`,
    another family is played that is made from this one.
    """
    config, learner = rebuild_learner(record, method)
    before = folder.read_sources()
    if env is None and not record.has_simulator:
        sources = before.as_now(method)
        return Setup(record, config, learner, None, None, sources=sources, trained_with=before)
    if env is None and record.env is None:
        raise UsageError(
            f"This run's environment, {record.env_label}, was built in Python. "
            "Hand it over again with env= or --env."
        )
    env = record.env if env is None else env
    found = find_env(env)
    is_other = not record.has_simulator or not (to_train or _is_trained_env(env, record, before))
    settings, changes = _settings_for(found, env, record, before, is_other)
    if episodes is not None:
        if _EPISODES not in flatten(found, "env."):
            raise UsageError("A protocol needs a family with an env.episodes_per_trial setting.")
        settings[_EPISODES] = episodes
    family = unaltered = override(found, settings, "env.")
    if altered is not None:
        family, is_other = altered(family), True
    collector = make_collector(family, config.run, masks=record.spec.mask is not None)
    now = env_sources(env, found, unaltered, collector)
    if record.has_simulator:
        expected = record.spec
        if episodes is not None:
            expected = dataclasses.replace(expected, episodes_per_trial=episodes)
        spec = as_continuing(collector.spec) if record.logs.get("continuing") else collector.spec
        unlike = _differences(expected, spec)
        require_same(expected, spec, tuple(unlike) if to_train else _SPACES)
        changes += _about_sizes(expected, spec, [] if is_other else list(unlike))
    # Only our own families cannot have changed. With fixed test tasks, 0.1.0 stored other ones.
    ours = isinstance(env, str) and is_built_in(env) and not isinstance(found, Varied)
    stale = is_other or changes or not ours or config.run.test_tasks
    try:
        measured = collector.references() if stale and episodes is None else None
    except BaseException:
        collector.close()
        raise
    if is_other:
        before = before.with_code(ENVIRONMENT)
    elif not (changes or now.edits_since(before)) and _behaves_otherwise(
        record, before, now, measured
    ):
        changes.append(
            "The environment plays the same seeds and actions otherwise than in training."
        )
    others = [file for file in before.as_now(method).files if file.role != ENVIRONMENT]
    sources = dataclasses.replace(now, files=[*now.files, *others])
    return Setup(
        record,
        config,
        learner,
        collector,
        family,
        sources=sources,
        trained_with=before,
        env_changes=tuple(changes),
        is_other_env=is_other,
        measured=measured,
        unaltered_env=unaltered,
    )


def with_logs(setup: Setup, data: Any, reward: Reward) -> Setup:
    """A reopened run that can go on training."""
    record, sources = setup.record, setup.sources
    if not record.logs:
        if data is not None or reward is not None:
            raise UsageError("This run learns online. Leave out --data and --reward.")
        return setup
    if setup.env is not None and not record.has_simulator:
        raise UsageError("This run was started with no environment. Leave out --env.")
    offline = prepare_again(
        record.logs, setup.env, record.spec, setup.config, setup.learner, data, reward
    )
    record = dataclasses.replace(record, logs=offline.facts)
    if reward is not None and not is_formula(reward):
        sources = sources.with_code(REWARD, reward)
    return dataclasses.replace(setup, record=record, offline=offline, sources=sources)


def noting_edits(setup: Setup, frames: int) -> Setup:
    """Records code edits as caveats, for a run that trains on after `frames`."""
    assert setup.trained_with is not None
    # A run of 0.1.0 recorded nothing to compare with.
    changes = setup.changes if setup.trained_with.env_defaults or setup.trained_with.files else []
    edits = [f"Training went on from {frames:,} frames after this edit: {x}" for x in changes]
    caveats = dict.fromkeys([*setup.trained_with.caveats, *setup.sources.caveats, *edits])
    record = setup.record
    if edits and setup.collector is not None:
        record = dataclasses.replace(
            record, references=setup.references("test"), env_settings=flatten(setup.env, "env.")
        )
    sources = dataclasses.replace(setup.sources, caveats=list(caveats))
    return dataclasses.replace(setup, record=record, sources=sources)


def require_fit(setup: Setup, policy: Policy) -> None:
    """An agent that is told about its task needs that in the form that it knows."""
    if setup.collector is not None:
        require_its_inputs(policy, setup.record.spec, setup.collector.spec, "This agent")
    if policy.privileges and setup.collector is not None and setup.record.has_simulator:
        sizes = ("task_size", "exact_belief_size")
        by_index = set(policy.privileges) - {"task", "exact_belief"}
        names = (*sizes, "train_tasks") if by_index else sizes
        require_same(setup.record.spec, setup.collector.spec, names)


def require_same(before: Spec, now: Spec, names: tuple[str, ...]) -> None:
    for name, text in _differences(before, now).items():
        if name in names:
            raise UsageError(
                f"The environment is not the one that this run was trained on: {text}. Undo that, "
                "or start a new run."
            )


def _differences(before: Spec, now: Spec) -> dict[str, str]:
    now = dataclasses.replace(now, logged_tasks=before.logged_tasks)
    found = json.loads(json.dumps(dataclasses.asdict(now)))
    return {
        name: "its classes are others"
        if name == "task_classes"
        else f"its {name} was {value} and is now {found[name]}"
        for name, value in dataclasses.asdict(before).items()
        if found[name] != value
    }


def _about_sizes(before: Spec, now: Spec, edited: list[str]) -> list[str]:
    unlike = _differences(before, now)
    notes = [
        f"The environment is not as in training: {unlike[x]}."
        for x in edited
        if x not in TRIAL_LENGTHS
    ]
    if unlike.keys() & TRIAL_LENGTHS and not (before.continuing and now.episodes_per_trial == 1):
        notes.append(
            f"Trials now have {now.episodes_per_trial} × {now.max_episode_steps:,} steps at most. "
            f"The agent was trained on {before.episodes_per_trial} × {before.max_episode_steps:,}."
        )
    return notes


def _is_trained_env(env: Any, record: Record, before: Sources) -> bool:
    """Whether `env` stands for the run's own family, perhaps moved or edited."""
    if not isinstance(env, str) or record.env is None:
        return True
    (file, _, name), (old_file, _, old_name) = (
        x.rpartition(":") for x in (absolute_reference(env), record.env)
    )
    if name != old_name or not (file.endswith(".py") or old_file.endswith(".py")):
        return absolute_reference(env) == record.env
    if Path(file).stem == Path(old_file).stem or not before.files:
        return Path(file).stem == Path(old_file).stem or not Path(old_file).exists()
    known = [x.hashes for x in before.files]
    return all(x.hashes in known for x in files_behind(ENVIRONMENT, env))


def _settings_for(
    found: Env, env: Any, record: Record, before: Sources, is_other: bool
) -> tuple[dict[str, Any], list[str]]:
    """Which of the run's `env.*` settings still apply, and what to say about the rest."""
    own = json.loads(json.dumps(flatten(found, "env.")))
    stored = {name: value for name, value in record.env_settings.items() if name in own}
    # A teacher without memory had cut the family's trials down to one episode.
    cut = record.distillation and not record.distillation["tracker"] and stored.get(_EPISODES) == 1
    settings: dict[str, Any] = {_EPISODES: 1} if cut else {}
    if not isinstance(env, str):
        return settings, []
    then = before.env_defaults
    if is_other:
        usual = then or default_env_settings(record.env or "")
        # A Gymnasium id says nothing about trials.
        lengths = (_LIMIT,) if isinstance(found, Varied) else (_LIMIT, _EPISODES)
        given = {k: x for k, x in stored.items() if k not in lengths and x != usual.get(k, x)}
        return given | settings, []
    same_name = absolute_reference(env) == record.env
    if is_built_in(env):
        # A later release may have other defaults, which are no edit of the user's.
        return stored, []
    if then is None:
        # A run of 0.1.0 cannot tell a flag from an edit. Assume a flag, and say so.
        unlike = [k for k, x in stored.items() if own[k] != x and k not in settings]
        notes = [f"The run's {k} of {stored[k]} is kept; the family's is {own[k]}." for k in unlike]
        return stored, notes
    edited = [name for name in stored if own[name] != then.get(name, own[name])]
    flagged = [name for name in edited if same_name and stored[name] != then[name]]
    notes = [
        f"The family's {name} was {then[name]} and is now {own[name]}"
        + f", but the run's own {stored[name]} is kept" * (name in flagged)
        + "."
        for name in edited
    ]
    kept = {name: x for name, x in stored.items() if name not in edited or name in flagged}
    return kept | settings, notes


def _behaves_otherwise(
    record: Record, before: Sources, now: Sources, measured: References | None
) -> bool:
    """Whether the same seeds play differently. Another version may probe with other actions."""
    comparable = record.versions.get("beliefrl") == importlib.metadata.version("beliefrl")
    if not (before.signature and now.signature and comparable):
        return False
    old, new = (
        [*sources.signature, *references["random"]]
        for sources, references in (
            (before, record.references),
            (now, measured or record.references),
        )
    )
    return len(old) != len(new) or not np.allclose(old, new, rtol=1e-4)
