"""Certifying any controller as it is: fresh trials, until every claim is settled."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from beliefrl.collection.host import HostCollector
from beliefrl.collection.plain_loop import PlainLoopCheck
from beliefrl.collection.states import some_states
from beliefrl.controllers.calling import batch_for, calling
from beliefrl.core.collector import Request
from beliefrl.core.randomness import Stream
from beliefrl.core.trials import Trials
from beliefrl.envs.spec import Split
from beliefrl.errors import UsageError
from beliefrl.evaluation.label_rates import LabelReader
from beliefrl.evaluation.regions import Region
from beliefrl.evaluation.scoring import independent_trials, longest_episode
from beliefrl.store.sources import LABELS
from beliefrl.training.display import Display
from beliefrl.verify import caveats
from beliefrl.verify.certificate import Certificate
from beliefrl.verify.labels import NO_LABELS
from beliefrl.verify.latent import Walks
from beliefrl.verify.properties import parse_property
from beliefrl.verify.ranges import Ranges
from beliefrl.verify.sequential import Tally, mean_return
from beliefrl.workflows.subjects import Subject, played_on

_STEPS_AT_ONCE, _MOST_AT_ONCE, _PROPERTIES_SHARE = 256_000, 128, 0.9
_FOR_A_RETURN, _TO_FIND_A_REGION, _MOST_TRIALS = 1024, 4096, 10_000_000


class Asked(NamedTuple):
    properties: Sequence[str]
    regions: Sequence[str]
    labels: Any
    confidence: float
    precision: float
    episodes: int | None
    reward_range: Sequence[float] | None
    return_range: Sequence[float] | None
    split: Split
    seed: int


def certify_directly(subject: Subject, asked: Asked, shown: bool) -> Certificate:
    collector, spec, reader = subject.collector, subject.collector.spec, None
    if asked.labels is not None:
        reader = LabelReader(asked.labels, collector, some_states(subject.env, spec))
    elif asked.properties:
        raise UsageError(NO_LABELS)
    properties = [parse_property(x, reader.labels.names) for x in asked.properties if reader]
    late = caveats.about_horizons(properties, spec, "Give --steps")
    parts: list[str | None] = [*asked.regions] or [None]
    pairs = list(itertools.product(properties, parts))
    risk = (1 - asked.confidence) * _PROPERTIES_SHARE / max(1, len(pairs))
    tallies = [Tally(*pair, risk, asked.precision) for pair in pairs]
    unit = "episodes" if spec.episodes_per_trial == 1 else "trials"
    most = asked.episodes or (_MOST_TRIALS if tallies else _FOR_A_RETURN)
    fingerprint, returns, clipped, fired = subject.fingerprint(), list[float](), 0, set[str]()
    longest, cut_short = 0, False
    with ExitStack() as stack:
        plain_loop = None
        if isinstance(collector, HostCollector):
            plain_loop = stack.enter_context(closing(PlainLoopCheck(collector, asked.split)))
        display = stack.enter_context(Display(f"Fresh {unit}", 0, most, shown, note=""))
        ranges, regions = _ranges(subject, asked, reader), None
        for request, trials in _batches(subject, asked, Stream.CERTIFY):
            count = min(len(trials.valid), most - len(returns))
            tasks = [x.task for x in collector.tasks_of(request, trials)] if asked.regions else []
            regions = regions or {
                x: Region(x, tasks[0], collector.names.task) for x in asked.regions
            }
            if plain_loop is not None:
                plain_loop.replay(request, trials, count)
            paths = reader.paths(trials) if reader else {}
            fired |= {name for name, holds in paths.items() if holds[:count].any()}
            inside: Any = {text: region.holds(tasks[:count]) for text, region in regions.items()}
            for each in tallies:
                each.add(each.asked.on_paths(paths)[:count][inside.get(each.region, slice(None))])
            walks, more = ranges.imposed(_walks(trials, count))
            returns += walks.rewards.sum(axis=1).tolist()
            clipped += more
            longest = max(longest, longest_episode(trials, spec))
            cut_short |= bool(trials.steps.truncated.any())
            done = len(returns) >= most or (tallies and all(x.settled for x in tallies))
            _require_found(tallies, len(returns), bool(done))
            display.advance(len(returns))
            display.describe(f"{len(returns):,} played")
            if done:
                break
        checks = plain_loop.checks(unit) if plain_loop else (caveats.PURE,)
    formula = "Return of clipped rewards" if ranges.clips else "Return"
    ends = ranges.of_returns(spec.episodes_per_trial, spec.trial_steps)
    sources = subject.sources.with_code(
        LABELS, reader and (reader.labels.function or reader.function)
    )
    silent = sorted({name for each in properties for name in each.labels} - fired)
    # Equal returns are common where each step pays the same, so they show nothing here.
    warnings = late + caveats.warnings(silent, clipped, varied=True)
    warnings += caveats.about_no_horizon(properties, spec)
    if longest < spec.max_episode_steps and cut_short:
        warnings.append(f"The environment itself cut each episode off within {longest:,} steps.")
    return Certificate(
        controller=fingerprint,
        confidence=asked.confidence,
        precision=asked.precision,
        episodes=len(returns),
        unit=unit,
        labels=reader.labels.meanings if reader else {},
        properties=tuple(x.claim() for x in tallies),
        trial_return=mean_return(
            np.array(returns), ends, 1 - asked.confidence - risk * len(pairs), formula
        ),
        assumptions=caveats.assumptions(ranges, subject.system, spec, asked.split, asked.seed),
        warnings=(*warnings, *(reader.warnings if reader else ()), *subject.warnings),
        played_on=played_on(subject.env_settings, spec, sources, subject.system, asked.split)
        | subject.built_with(),
        checks=checks,
    )


def _batches(subject: Subject, asked: Asked, stream: Stream) -> Iterator[tuple[Request, Trials]]:
    collector, policy = subject.collector, subject.policy
    size = min(max(1, _STEPS_AT_ONCE // collector.spec.trial_steps), _MOST_AT_ONCE)
    size = batch_for(collector, [policy], min(size, asked.episodes or size))
    return independent_trials(
        calling(collector, policy), policy, asked.split, size, asked.seed, stream
    )


def _ranges(subject: Subject, asked: Asked, reader: LabelReader | None) -> Ranges:
    """Without a declared range of rewards, a batch of other trials gives one."""
    spec, labels = subject.collector.spec, reader.labels if reader else None
    ranges = Ranges.declared(
        asked.reward_range
        or (labels and labels.reward_range)
        or spec.reward_values
        or spec.reward_range,
        asked.return_range or (labels.return_range if labels else None),
    )
    if not ranges.clips:
        return ranges
    _, trials = next(_batches(subject, asked, Stream.MODEL))
    return ranges.fitted([_walks(trials, len(trials.valid))])


def _walks(trials: Trials, count: int) -> Walks:
    """The trials as `Walks` with blank codes, which `Ranges` does not read."""
    paid, rewards = np.asarray(trials.valid[:count]), np.asarray(trials.steps.reward[:count], float)
    return Walks(np.zeros(paid.shape, int), rewards, paid.sum(axis=1), paid)


def _require_found(tallies: list[Tally], played: int, done: bool) -> None:
    for each in tallies if done or played >= _TO_FIND_A_REGION else ():
        if not each.count:
            raise UsageError(
                f"None of {played:,} tasks was in the region {each.region}. For tasks that the "
                "family does not draw, use --vary."
            )
