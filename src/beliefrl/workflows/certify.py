"""Certifying a distilled controller: fit a model, freeze everything, then play fresh trials."""

import importlib.util
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from beliefrl.data.acting import Stream, generator
from beliefrl.data.host import HostCollector
from beliefrl.envs.labelling import Labeller
from beliefrl.envs.spec import Split
from beliefrl.errors import UsageError
from beliefrl.methods.distillation.learner import Distiller, Student
from beliefrl.methods.distillation.unrolling import network_model
from beliefrl.runs import certificates
from beliefrl.runs.display import Display
from beliefrl.runs.folder import Folder, PathLike, given_or_held
from beliefrl.runs.sampling import Gallery, Played, Sampler, Shown, graph_of
from beliefrl.runs.saving import load_policy, policy_hash
from beliefrl.runs.setup import Setup, reopen
from beliefrl.runs.storage import writing
from beliefrl.runs.teaching import function_again
from beliefrl.settings.values import Natural, Range, read_value
from beliefrl.verify import files, solving, storm
from beliefrl.verify.audit import Audit, Terms
from beliefrl.verify.certificate import Certificate
from beliefrl.verify.labels import Labels, read_range
from beliefrl.verify.latent import LatentModel, Walks, counted_model
from beliefrl.verify.properties import Property, parse_property

Kind = Literal["history", "counts", "network"]
Solver = Literal["auto", "storm", "builtin"]
_Trials = Annotated[int, Range(2, 10_000_000)]
_MODEL_TRIALS, _LEAST_TRIALS, _MOST_TRIALS = 2048, 1024, 10_000_000
_KINDS = {
    "history": "counts by code and history",
    "counts": "counts by code",
    "network": "the networks' rows",
}


class _Rewards(NamedTuple):
    low: float
    high: float
    declared: bool

    def within(self, played: Played) -> tuple[Walks, int]:
        """Also returns how many rewards had to be clipped."""
        walks = played.walks
        clipped = np.where(played.paid, np.clip(walks.rewards, self.low, self.high), 0)
        outside = clipped != walks.rewards
        if self.declared and outside.any():
            raise UsageError(
                f"The environment paid {walks.rewards[outside][0]:g}, outside the declared range "
                f"of {self.low:g} to {self.high:g}. Give the true one with --reward-range."
            )
        return walks._replace(rewards=clipped), int(outside.sum())


def certify(
    run: PathLike,
    properties: str | Sequence[str] = (),
    *,
    confidence: float = 0.99,
    precision: float = 0.02,
    episodes: int | None = None,
    reward_range: tuple[float, float] | None = None,
    model: Kind = "history",
    model_episodes: int | None = None,
    solver: Solver = "auto",
    discount: float = 0.99,
    split: Split = "test",
    checkpoint: str | int | None = None,
    seed: int = 0,
    env: Any = None,
    labels: Any = None,
    progress: bool = True,
) -> Certificate:
    """Bound how likely a distilled controller is to satisfy each property, and its return.

    The certificate, and the model for Storm and PRISM, go into a new folder in the run's.

    Args:
        run: A run that `distill` wrote, or its folder.
        properties: PCTL, such as `P=? [F "unsafe"]` or `P>=0.9 [!"unsafe" U<=100 "goal"]`.
        confidence: The chance that all limits hold together.
        precision: The width wanted for each property's interval.
        episodes: Fresh episodes, or trials for an agent with memory. By default, as many as
            `precision` needs.
        reward_range: The lowest and highest reward of a step, if the labels do not declare them.
        model: `counts` counts the transitions between codes; `history` does so by step and by the
            labels so far; `network` draws them from the networks that distillation trained.
        model_episodes: Other episodes to fit that on; by default 2048, or `episodes` if fewer.
        solver: `auto` takes Storm if it is installed, and else the built-in one.
        discount: For the bounds on value gaps and bisimulation distances. Returns have none.
        split: `test` for held-out tasks where the family has them, or `train`.
        checkpoint: As for `load`, and with the same default.
        seed: Chooses the episodes. Change it if an earlier result led you to these properties.
        env: The family again, if it was built in Python.
        labels: The label function again, likewise.
        progress: Show progress on standard error.
    """
    folder = Folder(run)
    record = folder.read_record()
    if not record.distillation:
        raise UsageError(
            f"{folder.path} is not a distilled controller. Make one with: beliefrl distill ENV "
            f"--teacher {folder.path} --labels LABELS --out RUN"
        )
    stored = Labels(**record.distillation["labels"])
    texts = [properties] if isinstance(properties, str) else properties
    asked = [parse_property(text, stored.names) for text in texts]
    episodes = read_value("episodes", episodes, _Trials | None)
    model_episodes = read_value("model_episodes", model_episodes, _Trials | None)
    model_episodes = model_episodes or min(episodes or _MODEL_TRIALS, _MODEL_TRIALS)
    model, split = read_value("model", model, Kind), read_value("split", split, Split)
    seed, solver_name = read_value("seed", seed, Natural), _solver(solver)
    fixed: dict[str, Any] = {
        "confidence": read_value("confidence", confidence, Annotated[float, Range(0.5, 1 - 1e-9)]),
        "precision": read_value("precision", precision, Annotated[float, Range(1e-6, 1)]),
        "discount": read_value("discount", discount, Annotated[float, Range(0, 0.99999)]),
    }
    declared = stored.reward_range or record.spec.reward_values
    declared = declared if reward_range is None else read_range("reward_range", reward_range)
    function = function_again(stored, given_or_held(run, "labels", labels))
    file = folder.choose_agent(checkpoint)
    setup = reopen(record, given_or_held(run, "env", env), None)
    with closing(setup), certificates.draft(folder) as draft:
        student, collector, spec = load_policy(file, setup.learner)[0], setup.collector, record.spec
        assert isinstance(student, Student) and collector is not None
        if function is not None:
            collector.label_with(Labeller(function, tuple(stored.function_names)))
        sampler = Sampler(collector, student, split, max(episodes or _LEAST_TRIALS, model_episodes))
        unit = "episodes" if spec.episodes_per_trial == 1 else "trials"

        def play(stream: Stream, count: int, purpose: str) -> Any:
            with Display(f"{count:,} {unit} {purpose}", 0, count, progress, "") as display:
                display.announce()
                done = 0
                for played in sampler.play(generator(seed, stream), count):
                    yield played
                    display.advance(done := done + len(played.walks.lengths))

        pilot, rewards = _pilot(play(Stream.MODEL, model_episodes, "for the model"), declared)
        terms = Terms(
            properties=asked,
            label_names=stored.names,
            reward_range=rewards[:2],
            episodes_per_trial=spec.episodes_per_trial,
            trial_steps=spec.trial_steps,
            **fixed,
        )
        episodes = episodes or _planned(terms, pilot, unit)
        latent = _fit(model, setup, student, pilot, terms)
        values = _checked(latent, student, asked, solver_name, draft)
        audit, gallery, clipped = Audit(latent, terms), Gallery(asked), 0
        for played in play(Stream.CERTIFY, episodes, "for the certificate"):
            walks, count = rewards.within(played)
            gallery.add(played, audit.add(walks))
            clipped += count
        found = audit.findings(values)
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
            model=about_model,
            assumptions=_assumptions(setup, split, seed, rewards, env is not None),
            warnings=(*_warnings(audit, asked, clipped), *setup.warnings),
            **found,
            **fixed,
        )
        shown = gallery.chosen([claim.observed for claim in certificate.properties])
        _film(setup, student, next(iter(shown.values())), draft / certificates.VIDEO)
        examples = [x.example for x in shown.values()]
        evidence = certificates.Evidence(graph_of(latent, pilot), examples, [*shown])
        certificate = certificates.publish(folder, draft, certificate, evidence)
    for message in certificate.warnings:
        print(f"Warning: {message}", file=sys.stderr)
    return certificate


def _solver(given: str) -> str:
    choice = read_value("solver", given, Solver)
    if choice == "storm" or (choice == "auto" and importlib.util.find_spec("stormpy")):
        return storm.storm_version()
    return "the built-in solver"


def _pilot(batches: Any, declared: Sequence[float] | None) -> tuple[list[Walks], _Rewards]:
    """The model's trials. Without a declared range of rewards, they also set that."""
    rewards = _Rewards(-np.inf, np.inf, False)
    if declared is not None:
        # Rewards are stored as float32, which can round them past the range's ends.
        ends = [x for end in (min(declared), max(declared)) for x in (end, float(np.float32(end)))]
        rewards = _Rewards(min(ends), max(ends), True)
    pilot, low, high = [], np.inf, -np.inf
    for played in batches:
        pilot.append(rewards.within(played)[0])
        paid = played.walks.rewards[played.paid]
        low, high = min(low, float(paid.min())), max(high, float(paid.max()))
    margin = (high - low) / 10
    return pilot, rewards if rewards.declared else _Rewards(low - margin, high + margin, False)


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
    return network_model(student, setup.learner.objective, starts, terms.reward_range)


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


def _assumptions(
    setup: Setup, split: Split, seed: int, rewards: _Rewards, given: bool
) -> tuple[str, ...]:
    record, spec = setup.record, setup.record.spec
    env = f"the environment given for {record.env_label}" if given else record.env_label
    tasks = "held-out" if split == "test" and spec.holds_out_tasks else "training"
    length = f"{spec.episodes_per_trial} episodes" if spec.episodes_per_trial > 1 else "one episode"
    limits = f"{rewards.low:.6g} to {rewards.high:.6g}"
    return (
        "The controller with this hash acts, deterministically. Nothing carries over to its "
        "teacher, to another checkpoint or to sampled actions.",
        f"The real system is {env}, with its own starts and its {tasks} tasks. It plays {length} "
        f"of at most {spec.max_episode_steps} steps at a time, independently of all others.",
        f"The properties were chosen without seeing the episodes of seed {seed}.",
        f"Every reward lies in {limits}."
        if rewards.declared
        else f"No range of rewards was declared, so all claims are of rewards clipped to {limits}.",
    )


def _warnings(audit: Audit, asked: Sequence[Property], clipped: int) -> list[str]:
    used = {name for each in asked for name in each.labels}
    found = [
        f"The label {name!r} never fired. If that is a surprise, check how it is defined: the "
        "certificate speaks of the label, not of what it was meant to detect."
        for name, fired in audit.fired.items()
        if name in used and not fired
    ]
    clipping = f"{clipped:,} rewards were clipped. Declare their range with --reward-range."
    return found + [clipping] * bool(clipped)


def _film(setup: Setup, student: Student, shown: Shown, file: Path) -> None:
    from beliefrl.reporting.video import moments_of, write_video

    times, pictures = moments_of(len(shown.steps.reward)), None
    if isinstance(setup.collector, HostCollector):
        pictures = setup.collector.film(shown.request, shown.row, shown.steps, times)
    # An inner episode's last state has no picture of its own: the reset follows at once.
    places = [time + int(shown.steps.episode_end[:-1][:time].sum()) for time in times]
    with writing(file):
        write_video(file, shown.example, student.blueprint.bit_names, places, pictures)
