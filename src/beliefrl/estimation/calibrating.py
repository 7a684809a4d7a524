"""From trials with known tasks to an estimator whose intervals and alarm hold on fresh ones."""

from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from beliefrl.core.collector import Drawn
from beliefrl.core.trials import Transition, Trials
from beliefrl.envs.parameters import (
    MOST_PARAMETERS,
    Parameter,
    find_parameters,
    left_out,
    within_limit,
)
from beliefrl.envs.spec import Spec
from beliefrl.estimation.alarm import fit_alarm, with_threshold
from beliefrl.estimation.estimator import Estimator, Sizes
from beliefrl.estimation.fitting import Priors, Targets, fit
from beliefrl.estimation.readout import COMPONENTS, KNOTS, LEVELS, Readout, chance_below, mixture
from beliefrl.nets.normaliser import Normaliser, RunningMeanStd

_STAGE_GROWTH, _STEPS_A_STAGE, _LEAST_TRIALS = 1.35, 3, 30
_TRUSTS = (0.0, 0.25, 0.5, 0.75, 0.9, 1.0, 1.15, 1.35, 1.6)
SAMPLED_SHARE, _WEIGHING_TRIALS, _POOLS = 0.25, 2000, (24, 128)
LEFT_OUT = "Not estimated, being too many numbers, or not numbers or choices in every task: {}."


class Known(NamedTuple):
    """Trials, and their tasks as plain data."""

    steps: Transition
    valid: Bool[np.ndarray, "trial time"]
    tasks: list[Any]
    which: Int[np.ndarray, "trial time+1"]
    """After t steps, the index in `tasks` of the task in which the last step was taken."""

    @staticmethod
    def of(trials: Trials, drawn: list[Drawn], spec: Spec) -> "Known":
        steps, tasks = trials.steps, [x.task for x in drawn]
        which = np.repeat(np.arange(len(drawn))[:, None], trials.valid.shape[1] + 1, axis=1)
        for row, each in zip(which, drawn, strict=True):
            for before, task in each.changes:
                row[before + 1 :] = len(tasks)
                tasks.append(task)
        if not spec.shows_reward:
            steps = steps._replace(reward=0 * steps.reward)
        if spec.continuing:
            steps = steps._replace(truncated=steps.truncated & False)
        return Known(steps, np.asarray(trials.valid), tasks, which)

    def rows(self, rows: slice) -> "Known":
        steps = jax.tree.map(lambda x: x[rows], self.steps)
        return Known(steps, self.valid[rows], self.tasks, self.which[rows])


class Fitted(NamedTuple):
    """An estimator that is trained, but not yet calibrated."""

    estimator: Estimator
    facts: dict[str, Any]
    trials: int


def fit_estimator(
    spec: Spec, whole: str, taught: Known, updates: int, rng: np.random.Generator
) -> Fitted:
    """`whole` names a task that is no dict."""
    parameters = within_limit(found := find_parameters(taught.tasks, whole))
    ordered = sorted(parameters, key=lambda x: x.options is not None)
    widths = [len(x.options) if x.options else 3 * COMPONENTS for x in ordered]
    ends = np.cumsum([0, *widths]).tolist()
    facts = {
        x.name: {"name": x.name, "path": x.path, "options": x.options, "entries": ends[i : i + 2]}
        | {"prior": _prior(x, taught.tasks), "trust": [1.0], "levels": []}
        for i, x in enumerate(ordered)
    }
    readouts = [Readout(x) for x in facts.values()]
    pools = np.clip(sum(len(x.options or (0, 0)) for x in ordered), *_POOLS)
    sizes = Sizes(
        ends[-1], int(pools), spec.trial_steps, spec.continuing or bool(spec.change_every)
    )
    estimator = Estimator.create(rng, spec, sizes)
    scales = _scaled(estimator.scales, taught)
    truths = [_truths(x, y, taught.tasks, rng) for x, y in zip(ordered, readouts, strict=True)]
    targets, priors = _targets(readouts, truths, len(taught.tasks))
    data = taught.steps, taught.valid, taught.which
    model = fit(estimator.model, scales, data, targets, priors, updates, rng)
    estimator = estimator._replace(scales=scales, model=model)
    unsampled = int((1 - SAMPLED_SHARE) * len(taught.valid))
    some = taught.rows(slice(-min(_WEIGHING_TRIALS, unsampled), None))
    alarm = fit_alarm(estimator.replay(some.steps).signs, some.valid)
    known: dict[str, Any] = {"sizes": sizes, "parameters": [facts[x.name] for x in parameters]}
    known["left_out"] = left_out(taught.tasks, parameters)
    known["why_none"] = None if parameters else _why_none(len(found))
    return Fitted(estimator._replace(alarm=alarm), known, len(taught.valid))


def calibrated(
    fitted: Fitted, fresh: Known, false_alarms: float, rng: np.random.Generator
) -> tuple[Estimator, dict[str, Any]]:
    """Also returns the facts that `read_estimates` needs."""
    estimator, stages, parameters = fitted.estimator, _stages(fresh.valid), []
    replayed = estimator.replay(fresh.steps)
    for facts in fitted.facts["parameters"]:
        parameter, readout = (
            Parameter(facts["name"], facts["path"], facts["options"]),
            Readout(facts),
        )
        # A rare option may never have come up before.
        values = [parameter.of(task) for task in fresh.tasks]
        options = parameter.options
        usable = np.array([x in options if options else isinstance(x, int | float) for x in values])
        truths = _truths(parameter, readout, list(compress(fresh.tasks, usable)), rng)
        rows = usable[fresh.which].all(axis=1)
        truth = truths[(usable.cumsum() - 1)[fresh.which[rows]]]
        outputs = replayed.outputs[rows, :, readout.entries]
        parameters.append(facts | _calibration(readout, outputs, fresh.valid[rows], truth, stages))
    surprises = estimator.surprises(replayed.signs, fresh.valid).max(axis=1)
    alarm = with_threshold(estimator.alarm, surprises, false_alarms)
    return estimator._replace(alarm=alarm), fitted.facts | {
        "stages": stages,
        "parameters": parameters,
        "false_alarms": max(false_alarms, 1 / (len(surprises) + 1)),
        "trials": [fitted.trials, len(fresh.valid)],
    }


def _why_none(parameters: int) -> str:
    if parameters:
        return f"A task is {parameters:,} numbers, and the most to estimate is {MOST_PARAMETERS}."
    return (
        "This family's tasks are not made of numbers or choices. Give them as numbers, text or "
        "arrays, alone or in a dict, a tuple or a dataclass."
    )


def _stages(valid: Bool[np.ndarray, "trial time"]) -> list[int]:
    """Each early step is a stage of its own. The last begins while enough trials still go on."""
    lengths, stages = np.sort(valid.sum(axis=1)), [0]
    last = lengths[-min(_LEAST_TRIALS, len(lengths))]
    while stages[-1] < last:
        stages.append(int(np.clip(stages[-1] * _STAGE_GROWTH, stages[-1] + 1, last)))
    return stages


def _prior(parameter: Parameter, tasks: list[Any]) -> list[float]:
    values = [parameter.of(task) for task in tasks]
    if parameter.options:
        return [values.count(option) / len(values) for option in parameter.options]
    chances = 1 / (1 + np.exp(-KNOTS))
    return np.quantile(np.array(values, float), [0, *chances[1:-1], 1]).tolist()


def _truths(
    parameter: Parameter, readout: Readout, tasks: list[Any], rng: np.random.Generator
) -> np.ndarray:
    """The index of each task's option, or the logit of its rank."""
    values = [parameter.of(task) for task in tasks]
    if parameter.options:
        return np.array([parameter.options.index(x) for x in values])
    numbers, quantiles = np.array(values, float), readout.prior
    highest = np.interp(numbers, quantiles, KNOTS)
    lowest = np.interp(-numbers, -quantiles[::-1], KNOTS[::-1])
    # A value that many tasks share has a range of ranks, and is spread over them.
    low, high = 1 / (1 + np.exp(-np.stack([lowest, highest])))
    return _logit(low + (high - low) * rng.random(len(values)))


def _targets(readouts: list[Readout], truths: list[Any], count: int) -> tuple[Targets, Priors]:
    pairs = list(zip(readouts, truths, strict=True))
    ranks = [truth[:, None] for x, truth in pairs if not x.options]
    choices = [np.eye(len(x.prior))[truth] for x, truth in pairs if x.options]
    priors = [x.prior for x in readouts if x.options]
    groups = np.repeat(np.eye(len(priors)), [len(x) for x in priors], axis=0)
    none = np.zeros((count, 0))
    found = Targets(np.hstack([none, *ranks]), np.hstack([none, *choices]))
    known = Priors(np.log(np.concatenate([[], *priors])), groups)  # type: ignore[arg-type]
    return jax.tree.map(lambda x: x.astype(np.float32), (found, known))


def _scaled(scales: Normaliser, known: Known) -> Normaliser:
    def moments(values: Any) -> RunningMeanStd:
        mean, variance = values.mean(axis=0, dtype=float), values.var(axis=0, dtype=float)
        return RunningMeanStd(*(np.asarray(x, np.float32) for x in (mean, variance, len(values))))  # type: ignore[arg-type]

    steps: Any = jax.tree.map(lambda x: x[known.valid], known.steps)
    return scales.replace(
        observation_moments=moments(np.concatenate([steps.observation, steps.next_observation])),
        change_moments=moments(steps.next_observation - steps.observation),
        reward_moments=moments(steps.reward[:, None]),
    )


def _calibration(
    readout: Readout, outputs: Any, valid: Any, truth: np.ndarray, stages: list[int]
) -> dict[str, Any]:
    """By stage: the best factor on the outputs, and the recalibrated quantile levels."""
    lengths, trusts, levels = valid.sum(axis=1), [], []
    for first, following in zip(stages, [*stages[1:], lengths.max() + 1], strict=True):
        times = np.unique(np.linspace(first, following - 1, _STEPS_A_STAGE).astype(int))
        rows, columns = np.nonzero(times[None] <= lengths[:, None])
        said, truths = outputs[rows, times[columns]], truth[rows, times[columns]]
        losses = [_loss(readout, trust * said, truths) for trust in _TRUSTS]
        trusts.append(_TRUSTS[np.argmin(losses)] if first else 0.0)
        if not readout.options:
            below = _logit(chance_below(mixture(trusts[-1] * said), truths))
            levels.append(np.quantile(below, 1 / (1 + np.exp(-LEVELS)), method="weibull"))
    return {"trust": trusts, "levels": np.round(levels, 4).tolist()}


def _loss(readout: Readout, outputs: Float[np.ndarray, "row _"], truths: np.ndarray) -> float:
    if readout.options:
        logits = outputs + np.log(readout.prior)
        chosen = logits[np.arange(len(truths)), truths]
        return float(np.mean(np.logaddexp.reduce(logits, axis=1) - chosen))
    weights, means, scales = mixture(outputs)
    tails = np.exp(-np.abs(truths[:, None] - means) / scales)
    return float(-np.log((weights * tails / (1 + tails) ** 2 / scales).sum(axis=1) + 1e-9).mean())


def _logit(chances: np.ndarray) -> np.ndarray:
    chances = np.clip(chances, 1e-7, 1 - 1e-7)
    return np.log(chances / (1 - chances))
