"""After training: the estimate and the alarm, and the comparisons that the report opens with."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import jax
import numpy as np

from beliefrl.collection.host import HostCollector
from beliefrl.controllers.baselines import AGENT, score_those_that_work, without_adaptation
from beliefrl.controllers.calling import batch_for
from beliefrl.core.collector import Collector
from beliefrl.core.policy import Policy
from beliefrl.core.randomness import Stream, generator
from beliefrl.core.trials import Trials
from beliefrl.envs.spaces import offsets, vector_to_action
from beliefrl.envs.spec import Spec
from beliefrl.estimation.calibrating import Known, calibrated, fit_estimator
from beliefrl.estimation.gathering import gather
from beliefrl.estimation.judging import judge, rounded
from beliefrl.evaluation.comparing import in_detail
from beliefrl.evaluation.label_rates import LabelReader
from beliefrl.evaluation.scoring import Schedule, Scored, score
from beliefrl.jax_options import with_our_options
from beliefrl.nets.normaliser import feature_size
from beliefrl.store.estimates import StoredEstimate, save_assessment, save_estimate
from beliefrl.store.folder import Folder
from beliefrl.training.setup import Setup

FALSE_ALARMS, LEAST_TRIALS = 0.01, 96
_ENOUGH_TRIALS, _MOST_TRIALS, _SHARES = 2400, 12_000, (0.05, 0.2)
_CHEAP_FRAMES = 20_000
_FRESH_SHARE, _ENOUGH_FRESH, _ASSESSED = 0.36, 3000, (32, 400)
_FRAMES_AN_UPDATE, _UPDATES, _MOST_PASSES = 2400, (800, 1600), 40
_MOST_FEATURES, _MOST_NUMBERS, _HOST_BATCH = 256, 1e8, 128
_SHOWN_STEPS, _SHOWN_ENTRIES = 500, 8
_CONTINUING_STEPS = 400
"""Long enough for an estimate to settle, after which its last calibration holds for ever."""


class Asked(NamedTuple):
    trials: int | None = None
    false_alarms: float = FALSE_ALARMS
    labels: LabelReader | None = None


def calibrate_agent(
    folder: Folder, setup: Setup, policy: Policy, frames: int, asked: Asked, played: Policy
) -> dict[str, Any]:
    """Stores the estimate and the assessment. `played` is `policy` adapted to this family."""
    collector = setup.collector
    if not (isinstance(collector, HostCollector) and collector.spec.continuing):
        return _calibrated(folder, setup, policy, frames, asked, played)
    steps = max(collector.spec.trial_steps, _CONTINUING_STEPS)
    with closing(longer := collector.longer(steps)):
        setup = dataclasses.replace(setup, collector=longer, measured=longer.references())
        return _calibrated(folder, setup, policy, frames, asked, played)


def _calibrated(
    folder: Folder, setup: Setup, policy: Policy, frames: int, asked: Asked, played: Policy
) -> dict[str, Any]:
    collector, run, seed = setup.collector, setup.config.run, setup.record.seed
    assert collector is not None
    spec, rng, batch = collector.spec, generator(seed, Stream.CALIBRATE), run.trials_per_iteration
    if isinstance(collector, HostCollector):
        collector.options = dataclasses.replace(collector.options, overlap=False)
        # Acting costs less in larger batches, but each trial needs an environment of its own.
        if not (collector.family.set_task or collector.family.batch_size):
            batch = max(batch, _HOST_BATCH)
    count = asked.trials or trial_count(spec, frames, not isinstance(collector, HostCollector))
    batch = min(batch, max(count // 4, run.trials_per_iteration))
    fresh = min(_ENOUGH_FRESH, int(_FRESH_SHARE * count))
    why_none = _why_none(setup, spec)
    with ThreadPoolExecutor(1, "beliefrl-fit") as beside:
        if why_none is None:
            taught = gather(collector, played, count - fresh, batch, rng, partly_sampled=True)
            given = (spec, collector.names.task, taught, _updates(frames, taught), rng.spawn(1)[0])
            pending = beside.submit(_fitted, jax.config.values["jax_default_device"], *given)
            held_out = gather(collector, played, fresh, batch, rng)
        size = int(np.clip(count // 6, *_ASSESSED))
        batch = batch_for(collector, (x.policy for x in setup.baselines), batch)
        schedule = Schedule(run.evaluation_split, size, batch, Stream.ASSESS, seed)
        schedule = schedule._replace(keeps_tasks=True, labels=asked.labels)
        assessment, own, shown = _assess(setup, collector, played, schedule, why_none is None)
    estimate = StoredEstimate(None, {"why_none": why_none})
    if why_none is None:
        estimate = StoredEstimate(*calibrated(pending.result(), held_out, asked.false_alarms, rng))
        assert estimate.estimator is not None and own.trials is not None
        known = Known.of(own.trials, own.drawn, spec)
        assessment["estimate"] = judge(
            estimate.estimator, estimate.facts, known, shown, _SHOWN_STEPS
        )
    about = ("why_none", "left_out", "false_alarms", "trials")
    assessment |= {"frames": frames, "steps": spec.trial_steps}
    assessment |= {name: estimate.facts.get(name) for name in about}
    save_assessment(folder, assessment)
    # Last, since `resume` takes it as the sign that calibration is done.
    save_estimate(folder, policy, estimate)
    return assessment


def trial_count(spec: Spec, frames: int, compiled: bool) -> int:
    """A small share of what training played. Compiled trials cost next to nothing."""
    least, most = (share * frames / spec.trial_steps for share in _SHARES)
    count = 2 * most if compiled else np.clip(_ENOUGH_TRIALS, least, most)
    count = max(count, min(frames, _CHEAP_FRAMES) / spec.trial_steps)
    numbers = spec.trial_steps * (4 * len(spec.observation_categories) + 20)
    return int(max(LEAST_TRIALS, min(count, _MOST_TRIALS, _MOST_NUMBERS / numbers)))


def _updates(frames: int, taught: Known) -> int:
    wanted = np.clip(frames / _FRAMES_AN_UPDATE, *_UPDATES)
    return int(min(wanted, max(50, _MOST_PASSES * taught.valid.size / 1024)))


def _why_none(setup: Setup, spec: Spec) -> str | None:
    own = setup.record.spec
    if (size := feature_size(spec.observation_categories)) > _MOST_FEATURES:
        return (
            f"An observation is {size:,} numbers, counting each value of a discrete entry, and "
            f"the most that can be modelled is {_MOST_FEATURES}."
        )
    if (own.observation_categories, own.action_categories) != (
        spec.observation_categories,
        spec.action_categories,
    ):
        return "The logs that it learned from have other spaces than the simulator."
    return None


@with_our_options
def _fitted(device: Any, *arguments: Any) -> Any:
    with jax.default_device(device):
        return fit_estimator(*arguments)


def _assess(
    setup: Setup, collector: Collector, policy: Policy, schedule: Schedule, keeps_trials: bool
) -> tuple[dict[str, Any], Scored, list[int]]:
    """Also returns the agent's trials, and which of them are shown."""
    schedule = schedule._replace(keeps_trials=keeps_trials)
    own = score(collector, policy, schedule, setup.references(schedule.split))
    others = score_those_that_work(
        [*setup.baselines, *without_adaptation(policy)], collector, schedule
    )
    order = np.argsort(own.returns, kind="stable").tolist()
    shown = [order[len(order) // 2], order[0]] * keeps_trials
    everyone = {AGENT: own} | {name: others[name] for name in list(others)[:2]}
    examples = [
        {
            "task": own.drawn[row].task,
            "played": {name: _trial(x.trials, row, collector) for name, x in everyone.items()},
        }
        for row in shown
    ]
    evaluation = dataclasses.asdict(in_detail(own, others, collector.names.task))
    return {"evaluation": evaluation, "examples": examples}, own, shown


def _trial(trials: Trials | None, row: int, collector: Collector) -> dict[str, Any]:
    """A trial's first steps and entries, by name and in the user's units."""
    assert trials is not None
    spec, names, length = collector.spec, collector.names, trials.valid[row].sum()
    steps = jax.tree.map(lambda x: x[row, : min(length, _SHOWN_STEPS)], trials.steps)
    seen = steps.observation + offsets(spec.observation_space)
    actions = vector_to_action(spec.action_space, steps.action).reshape(len(seen), -1)
    return {
        "return": float(trials.steps.reward[row].sum()),
        "observations": [*zip(names.observations[:_SHOWN_ENTRIES], rounded(seen.T), strict=False)],
        "actions": [*zip(names.actions[:_SHOWN_ENTRIES], rounded(actions.T), strict=False)],
        "rewards": rounded(steps.reward),
        "episode_ends": (np.flatnonzero(steps.episode_end[:-1]) + 1).tolist(),
    }
