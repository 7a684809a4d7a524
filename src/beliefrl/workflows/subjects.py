"""Any controller in its environment, ready to be evaluated or certified."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from beliefrl.collection.adapting import Adapted
from beliefrl.controllers.baselines import players, states_of
from beliefrl.controllers.finding import is_single_episode_export
from beliefrl.controllers.fingerprints import built_with, fingerprint
from beliefrl.core.collector import Collector
from beliefrl.core.method import GivenMethod, RunConfig
from beliefrl.core.policy import Branch, Branched, Policy
from beliefrl.envs.registry import Env, find_env
from beliefrl.envs.spec import Spec, Split
from beliefrl.envs.sweeping import swept
from beliefrl.errors import UsageError
from beliefrl.evaluation.protocols import OWN, Protocol
from beliefrl.evaluation.scoring import Schedule, Scored, score
from beliefrl.settings.files import gather_settings
from beliefrl.settings.tree import flatten, override, section
from beliefrl.store.agents import load_agent, policy_hash
from beliefrl.store.folder import Folder, PathLike, Run, given_or_held
from beliefrl.store.sources import ENVIRONMENT, LABELS, Sources
from beliefrl.store.user_code import WHOLE
from beliefrl.training.reopening import TRIAL_LENGTHS, reopen, require_fit, require_same
from beliefrl.training.setup import env_label, env_sources, make_collector
from beliefrl.workflows.adapt import Changes, open_adapter, score_adapted

_USUAL = RunConfig(evaluation_trials=64)


class Subject(NamedTuple):
    """A controller and the environment that it is played in."""

    env: Env
    env_settings: dict[str, Any]
    """Includes those of a recipe, which `--vary` replaces with a plain family."""
    collector: Collector
    settings: RunConfig
    score: Callable[[Schedule, bool], Scored]
    """Its second argument says whether to add the reference returns."""
    about: str
    frames: int
    warnings: tuple[str, ...]
    policy: Policy
    fingerprint: Callable[[], str]
    """The SHA-256 of exactly what acts."""
    system: str
    """The name of the environment."""
    sources: Sources
    built_with: Callable[[], dict[str, str]] = dict


def alteration(
    vary: tuple[str, ...], steps: int | None, split: Split
) -> Callable[[Env], Env] | None:
    def altered(env: Env) -> Env:
        if steps:
            if "max_episode_steps" not in flatten(env):
                raise UsageError("This family has no time limit that --steps could change.")
            env = override(env, {"max_episode_steps": steps})
        return swept(env, vary, split) if vary else env

    return altered if vary or steps else None


def of_run(
    run: PathLike,
    env: Any,
    method: GivenMethod | None,
    checkpoint: str | int | None,
    branch: Branch | None,
    rules: Protocol,
    adapt: bool,
    config: Changes,
    altered: Callable[[Env], Env] | None,
) -> Subject:
    if not adapt and (given := gather_settings(config)):
        raise UsageError(
            f"Unknown option {min(given)!r}. Only adapt.* settings can be given, with --adapt."
        )
    if adapt and (rules != OWN or checkpoint not in (None, "last")):
        raise UsageError("Adaptation takes the last checkpoint and its own protocol.")
    folder, family = Folder(run), given_or_held(run, "env", env)
    record = folder.read_record()
    folder.choose_agent(checkpoint)
    setup = reopen(folder, record, family, method, episodes=rules.episodes, altered=altered)
    if (collector := setup.collector) is None or setup.env is None:
        estimate = Run(folder.path).estimated_return
        raise UsageError(
            "This run was trained from logs with no environment. Returns cannot be measured from "
            "logs, which show only what other controllers did. Give a simulator with --env."
            + f" {estimate}"
            * (estimate is not None)
        )
    # Measuring the references may have started workers, and what follows may refuse.
    with ExitStack() as stack:
        stack.callback(collector.close)
        policy, facts = load_agent(folder, checkpoint, setup.learner, branch)
        require_fit(setup, own := policy)
        if adapt and record.has_simulator:
            require_same(record.spec, collector.spec, TRIAL_LENGTHS)
        if not record.has_simulator:
            policy = Adapted(policy, record.spec, collector.spec)
        adapter, frames = None, facts["frames"]
        if adapt:
            adapter, progress = open_adapter(folder, record, setup.learner, config)
            frames = progress.frames
        stack.pop_all()

    def scored(schedule: Schedule, with_references: bool) -> Scored:
        references = setup.references(schedule.split) if with_references else {}
        if adapter is None:
            return score(collector, policy, schedule, references)
        return score_adapted(setup, adapter, schedule, references)

    about = f"{frames:,} frames of training" + " from logs" * bool(record.logs)
    if record.adaptation:
        about = (
            f"{frames:,} frames of training, then adapted to {record.adaptation['steps']:,} steps"
        )
    if isinstance(policy, Branched) and policy.default_branch:
        about += f"; the {branch or policy.default_branch} branch"
    if setup.is_other_env and isinstance(env, str):
        about += f"; played on {env}"
    return Subject(
        env=setup.env,
        env_settings=flatten(setup.unaltered_env, "env.") | flatten(setup.env, "env."),
        collector=collector,
        settings=setup.config.run,
        score=scored,
        about=about,
        frames=frames,
        warnings=(*setup.changes, *collector.caveats),
        policy=policy,
        fingerprint=lambda: policy_hash(own),
        system=record.env_label if env is None else env_label(env),
        sources=setup.sources,
    )


def of_controller(
    given: Any, env: Any, config: Changes, altered: Callable[[Env], Env] | None
) -> Subject:
    settings = gather_settings(config)
    if stray := settings.keys() - section(settings, "env.").keys():
        raise UsageError(f"Unknown option {min(stray)!r}. Only env.* settings can be given here.")
    if env is None:
        raise UsageError("Only a run knows its environment. Give this controller one with --env.")
    found = find_env(env)
    if is_single_episode_export(given) and "episodes_per_trial" in flatten(found):
        # Distillation from a teacher without memory cuts the family's trials to one episode.
        settings.setdefault("env.episodes_per_trial", 1)
    unaltered = override(found, settings, "env.")
    family = altered(unaltered) if altered else unaltered
    collector = make_collector(family, _USUAL)
    (player,) = players([given], "controller", collector.spec, states_of(family, collector.spec))

    def scored(schedule: Schedule, with_references: bool) -> Scored:
        references = collector.references(schedule.split) if with_references else {}
        return player.score(collector, schedule, references)

    return Subject(
        env=family,
        env_settings=flatten(unaltered, "env.") | flatten(family, "env."),
        collector=collector,
        settings=_USUAL,
        score=scored,
        about=player.name,
        frames=0,
        warnings=(*player.warnings, *collector.caveats),
        policy=player.policy,
        fingerprint=lambda: fingerprint(given),
        system=env_label(env),
        sources=env_sources(env, found, unaltered, collector),
        built_with=lambda: built_with(given),
    )


def played_on(
    env_settings: dict[str, Any], spec: Spec, sources: Sources, system: str, split: Split
) -> dict[str, str]:
    """The environment, its settings, and the SHA-256 of each of the user's files behind it."""
    settings = env_settings | {
        "env.episodes_per_trial": spec.episodes_per_trial,
        "env.max_episode_steps": spec.max_episode_steps,
    }
    files = [x for x in sources.files if x.path and x.role in (ENVIRONMENT, LABELS)]
    return (
        {"environment": system, "split": split}
        | {name: str(value) for name, value in settings.items() if value not in (None, ())}
        | {file.name: file.hashes[WHOLE] for file in files}
    )
