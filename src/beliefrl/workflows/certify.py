"""Certifying a controller. For a distilled one: fit a model, freeze it, then play fresh trials."""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from beliefrl.collection.host import HostCollector
from beliefrl.collection.plain_loop import PlainLoopCheck
from beliefrl.controllers.finding import is_run
from beliefrl.core.method import GivenMethod
from beliefrl.core.randomness import Stream, generator
from beliefrl.distillation.learner import Distiller, Student
from beliefrl.distillation.sampling import Gallery, Played, Sampler, Shown, graph_of
from beliefrl.distillation.teaching import function_again, with_labels
from beliefrl.distillation.unrolling import network_model
from beliefrl.envs.labelling import Labeller
from beliefrl.envs.spec import Split
from beliefrl.errors import UsageError, warn
from beliefrl.evaluation.protocols import OWN
from beliefrl.jax_options import with_our_options
from beliefrl.settings.tree import flatten
from beliefrl.settings.values import Count, Natural, Range, read_range, read_value
from beliefrl.store import certificates
from beliefrl.store.agents import load_agent, policy_hash
from beliefrl.store.files import require_empty, writing
from beliefrl.store.folder import Folder, PathLike, given_or_held
from beliefrl.store.record import Record
from beliefrl.training.display import Display
from beliefrl.training.reopening import reopen
from beliefrl.training.setup import Setup, env_label
from beliefrl.verify import caveats, files, solving, storm
from beliefrl.verify.audit import Audit, Terms
from beliefrl.verify.certificate import Certificate
from beliefrl.verify.labels import Labels, shipped_labels
from beliefrl.verify.latent import LatentModel, Walks, counted_model
from beliefrl.verify.properties import Property, parse_property
from beliefrl.verify.ranges import Ranges
from beliefrl.workflows.certify_directly import Asked, certify_directly
from beliefrl.workflows.subjects import alteration, of_controller, of_run, played_on

Kind = Literal["history", "counts", "network"]
Solver = Literal["auto", "storm", "builtin"]
_Trials = Annotated[int, Range(2, 10_000_000)]
_MODEL_TRIALS, _LEAST_TRIALS, _MOST_TRIALS = 2048, 1024, 10_000_000
_KINDS = {
    "history": "counts by code and history",
    "counts": "counts by code",
    "network": "the networks' rows",
}


@with_our_options
def certify(
    run: Any,
    properties: str | Sequence[str] = (),
    *,
    confidence: float = 0.99,
    precision: float = 0.02,
    episodes: int | None = None,
    reward_range: tuple[float, float] | None = None,
    return_range: tuple[float, float] | None = None,
    model: Kind = "history",
    model_episodes: int | None = None,
    solver: Solver = "auto",
    discount: float = 0.99,
    split: Split = "test",
    checkpoint: str | int | None = None,
    seed: int = 0,
    env: Any = None,
    labels: Any = None,
    steps: int | None = None,
    vary: str | Sequence[str] = (),
    regions: str | Sequence[str] = (),
    out: PathLike | None = None,
    method: GivenMethod | None = None,
    progress: bool = True,
) -> Certificate:
    """Bound how likely a controller is to satisfy each property, and its return.

    A run's certificate goes into a new folder in the run's. That of a distilled controller comes
    with a model for Storm and PRISM, unless `steps`, `vary`, `regions` or `out` are given. Without
    a model, playing stops as soon as every property is decided.

    Args:
        run: A run, an export, a function from an observation to an action, or an object or class
            with `new_task`, `act` and `observe`; or `file.py:name`. All but a run need `env`.
        properties: PCTL, such as `P=? [F "unsafe"]` or `P>=0.9 [!"unsafe" U<=100 "goal"]`. By
            default those that a run was trained under.
        confidence: The chance that all limits hold together.
        precision: The width wanted for each property's interval.
        episodes: Fresh episodes, or trials for an agent with memory. By default, as many as
            `precision` needs. Without a model, the most that are played.
        reward_range: The lowest and highest reward of a step, if the labels do not declare them.
        return_range: The same for a return; it narrows the return's interval.
        model: `counts` counts the transitions between codes; `history` does so by step and by the
            labels so far; `network` draws them from the networks that distillation trained.
        model_episodes: Other episodes to fit that on; by default 2048, or `episodes` if fewer.
        solver: `auto` takes Storm if it is installed, and else the built-in one.
        discount: For the bounds on value gaps and bisimulation distances. Returns have none.
        split: `test` for held-out tasks where the family has them, or `train`.
        checkpoint: As for `load`, and with the same default.
        seed: Chooses the episodes. Change it if an earlier result led you to these properties.
        env: The family again, if it was built in Python or has moved; or another with the same
            spaces, which is played with its own length of trial.
        labels: A TOML file or `file.py:function`. For a distillation, only its function again.
        steps: Another time limit for each episode; for a continuing job, the steps from its start.
        vary: Other ranges for parameters of the task: `name=low..high` or `name=a,b,c`.
        regions: Each property is claimed for each of these parts of the family, such as
            `inertia=0.002..0.004 delay=1`.
        out: A new or empty folder for the certificate.
        method: The method again, if it is not built in.
        progress: Show progress on standard error.
    """
    texts = [properties] if isinstance(properties, str) else properties
    episodes, steps = (
        read_value("episodes", episodes, _Trials | None),
        read_value("steps", steps, Count | None),
    )
    split, seed = read_value("split", split, Split), read_value("seed", seed, Natural)
    fixed: dict[str, Any] = {
        "confidence": read_value("confidence", confidence, Annotated[float, Range(0.5, 1 - 1e-9)]),
        "precision": read_value("precision", precision, Annotated[float, Range(1e-6, 1)]),
    }
    rewards = read_range("reward_range", reward_range)
    returns = read_range("return_range", return_range)
    labels, vary = given_or_held(run, "labels", labels), read_value("vary", vary, tuple[str, ...])
    parts = [regions] if isinstance(regions, str) else regions
    if (
        not (is_run(run) and Folder(run).read_record().distillation)
        or steps
        or vary
        or parts
        or out
    ):
        given = Asked(
            texts,
            parts,
            labels,
            episodes=episodes,
            reward_range=rewards,
            return_range=returns,
            split=split,
            seed=seed,
            **fixed,
        )
        return _without_a_model(run, env, method, checkpoint, vary, steps, given, out, progress)
    record = (folder := Folder(run)).read_record()
    stored = Labels(**record.distillation["labels"])
    asked = [parse_property(text, stored.names) for text in texts]
    model_episodes = read_value("model_episodes", model_episodes, _Trials | None)
    model_episodes = model_episodes or min(episodes or _MODEL_TRIALS, _MODEL_TRIALS)
    model, solver_name = read_value("model", model, Kind), _solver(solver)
    fixed["discount"] = read_value("discount", discount, Annotated[float, Range(0, 0.99999)])
    function = function_again(stored, labels)
    folder.choose_agent(checkpoint)
    setup = with_labels(reopen(folder, record, given_or_held(run, "env", env), None), labels)
    system = record.env_label if env is None else env_label(env)
    with closing(setup), ExitStack() as stack:
        student, collector = load_agent(folder, checkpoint, setup.learner)[0], setup.collector
        assert isinstance(student, Student) and collector is not None
        spec = collector.spec
        late = caveats.about_horizons(asked, spec, "Give --steps")
        ranges = Ranges.declared(
            rewards or stored.reward_range or spec.reward_values or spec.reward_range,
            # The stored range of returns is that of the run's own trials.
            returns
            or (stored.return_range if spec.trial_steps == record.spec.trial_steps else None),
        )
        if function is not None:
            collector.label_with(Labeller(function, tuple(stored.function_names)))
        plain_loop = None
        if isinstance(collector, HostCollector):
            plain_loop = stack.enter_context(closing(PlainLoopCheck(collector, split)))
        draft = stack.enter_context(certificates.draft(folder))
        sampler = Sampler(collector, student, split, max(episodes or _LEAST_TRIALS, model_episodes))
        unit = "episodes" if spec.episodes_per_trial == 1 else "trials"

        playing = sampler.play(generator(seed, Stream.MODEL), model_episodes)
        batches = _followed(playing, model_episodes, f"{unit} for the model", progress)
        pilot = [ranges.imposed(played.walks)[0] for played in batches]
        terms = Terms(
            properties=asked,
            label_names=stored.names,
            ranges=ranges.fitted(pilot),
            episodes_per_trial=spec.episodes_per_trial,
            trial_steps=spec.trial_steps,
            **fixed,
        )
        episodes = episodes or _planned(terms, pilot, unit)
        latent = _fit(model, setup, student, pilot, terms)
        values = _checked(latent, student, asked, solver_name, draft)
        audit, gallery = Audit(latent, terms), Gallery(asked)
        playing = sampler.play(generator(seed, Stream.CERTIFY), episodes)
        for played in _followed(playing, episodes, f"{unit} for the certificate", progress):
            if plain_loop is not None:
                plain_loop.replay(played.request, played.trials, len(played.walks.lengths))
            gallery.add(played, audit.add(played.walks))
        found = audit.findings(values)
        used = {name for each in asked for name in each.labels}
        silent = [name for name, fired in audit.fired.items() if name in used and not fired]
        about_model = {
            "kind": _KINDS[model],
            "states": latent.chain.states,
            "transitions": latent.chain.transitions.nnz,
            "episodes": model_episodes,
            "unseen": found.pop("unseen"),
            "solver": solver_name,
        }
        certificate = Certificate(
            controller=policy_hash(student),
            unit=unit,
            labels=stored.meanings,
            model=about_model,
            assumptions=caveats.assumptions(terms.ranges, system, spec, split, seed),
            warnings=(
                *late,
                *caveats.warnings(silent, audit.clipped, audit.varied),
                *caveats.about_no_horizon(asked, spec),
                *setup.warnings,
            ),
            played_on=played_on(flatten(setup.env, "env."), spec, setup.sources, system, split),
            checks=plain_loop.checks(unit) if plain_loop else (caveats.PURE,),
            **found,
            **fixed,
        )
        shown = gallery.chosen([claim.observed for claim in certificate.properties])
        _film(setup, student, next(iter(shown.values())), draft / certificates.VIDEO)
        examples = [x.example for x in shown.values()]
        evidence = certificates.Evidence(graph_of(latent, pilot), examples, [*shown])
        certificate = certificates.publish(folder, draft, certificate, evidence)
    warn(*certificate.warnings)
    return certificate


def _without_a_model(
    run: Any,
    env: Any,
    method: GivenMethod | None,
    checkpoint: str | int | None,
    vary: tuple[str, ...],
    steps: int | None,
    asked: Asked,
    out: PathLike | None,
    progress: bool,
) -> Certificate:
    if out is not None:
        require_empty(out := Path(out).expanduser())
    altered = alteration(vary, steps, asked.split)
    if is_run(run):
        record = Folder(run).read_record()
        properties = asked.properties or record.limits.get("properties", ())
        asked = asked._replace(labels=_labels_of(record, asked.labels), properties=properties)
        subject = of_run(run, env, method, checkpoint, None, OWN, False, None, altered)
    elif checkpoint is not None or method:
        raise UsageError("Only a run has checkpoints or a method.")
    else:
        subject = of_controller(run, env, None, altered)
    if vary:
        subject = subject._replace(system=f"{subject.system} with {' '.join(vary)}")
    with closing(subject.collector):
        certificate = certify_directly(subject, asked, progress)
    if out is not None:
        certificate = certificates.write_certificate(Path(out), certificate)
    elif is_run(run):
        with certificates.draft(Folder(run)) as draft:
            certificate = certificates.publish(Folder(run), draft, certificate)
    warn(*certificate.warnings)
    return certificate


def _labels_of(record: Record, given: Any) -> Any:
    """The labels to use. Distillations, runs under limits and some built-in families have some."""
    if record.limits and given is None:
        return Labels(**record.limits["labels"]).as_source()
    if not record.distillation:
        return record.env if given is None and record.env in shipped_labels() else given
    stored = Labels(**record.distillation["labels"])
    own = {"define": stored.definitions, "labels": stored.expressions}
    return own | {"function": function_again(stored, given), "reward_range": stored.reward_range}


def _solver(given: str) -> str:
    choice = read_value("solver", given, Solver)
    if choice == "storm" or (choice == "auto" and importlib.util.find_spec("stormpy")):
        return storm.storm_version()
    return "the built-in solver"


def _followed(batches: Iterator[Played], count: int, title: str, shown: bool) -> Iterator[Played]:
    with Display(f"{count:,} {title}", 0, count, shown, note="") as display:
        display.announce()
        done = 0
        for played in batches:
            yield played
            display.advance(done := done + len(played.walks.lengths))


def _planned(terms: Terms, pilot: Sequence[Walks], unit: str) -> int:
    if (needed := terms.trials_needed(pilot)) > _MOST_TRIALS:
        raise UsageError(
            f"A precision of {terms.precision:g} needs about {needed:,} {unit}, and the limit is "
            f"{_MOST_TRIALS:,}. Ask for a wider one."
        )
    return max(needed, _LEAST_TRIALS)


def _fit(
    kind: Kind, setup: Setup, student: Student, pilot: list[Walks], terms: Terms
) -> LatentModel:
    if kind != "network":
        return counted_model(pilot, terms.label_names, remembered=kind == "history")
    assert isinstance(setup.learner, Distiller)
    starts = np.concatenate([walks.codes[:, 0] for walks in pilot])
    return network_model(student, setup.learner.objective, starts, terms.ranges.rewards)


def _checked(
    latent: LatentModel, student: Student, asked: Sequence[Property], solver: str, folder: Path
) -> list[float]:
    """Writes the model's files, and returns its probability for each property."""
    with writing(folder):
        files.write_model(latent.chain, folder, "chain")
        if latent.decisions is not None:
            files.write_model(latent.decisions, folder, "mdp")
        files.write_properties(asked, folder)
        names = student.blueprint.bit_names
        files.write_states(latent, names, folder / "states.csv")
    if solver.startswith("Storm"):
        return storm.probabilities(folder, "chain", asked)
    return [solving.probability(latent.chain, each) for each in asked]


def _film(setup: Setup, student: Student, shown: Shown, file: Path) -> None:
    from beliefrl.reporting.video import moments_of, write_video

    times, pictures = moments_of(len(shown.steps.reward)), None
    if isinstance(setup.collector, HostCollector):
        pictures = setup.collector.film(shown.request, shown.row, shown.steps, times)
    # An inner episode's last state has no picture of its own: the reset follows at once.
    places = [time + int(shown.steps.episode_end[:-1][:time].sum()) for time in times]
    with writing(file):
        write_video(file, shown.example, student.blueprint.bit_names, places, pictures)
