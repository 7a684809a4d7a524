"""What logs can support, measured by quick regressions on a sample of the training tasks."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from sklearn.ensemble import HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

from beliefrl.envs.spaces import action_scaling
from beliefrl.envs.spec import Spec
from beliefrl.logs.regression import Matrix, residuals, robust_weights
from beliefrl.logs.table import Logs

LEAST_STEPS, MOST_SIGNALS, LEAST_DITHER = 2000, 256, 0.005
_ROWS, _TASKS, _FEATURES, _OUTPUTS = 20_000, 32, 600, 4
_LAGS = (8, 16, 32)
_CLEARLY = 0.01
_MOST_REPEATS = 0.25
"""A dither repeats a stored value more often only if it is no larger than what storing loses."""
_SURE = 5.0
"""An effect of this many standard errors is no chance."""


@dataclass(frozen=True, kw_only=True)
class Support:
    variation: tuple[float, ...]
    """The part of each action that its past does not explain: a standard deviation as a share of
    the range, or for a discrete action the share of the steps."""
    alike: bool = True
    """Whether one controller explains all tasks about as well as one for each."""
    told_task: bool = False
    """Whether an episode's first action depends on the task, beyond what the observation shows."""
    learned: bool = False
    """Whether a task's late episodes pay clearly more than its early ones, with less surprise."""
    may_have_learned: bool = False
    """The same with the episodes in the order of their returns, as their own may be lost."""
    felt: bool = True
    """Whether the plant answers to that part. It does not to the noise of a valve's sensor."""
    held_actions: bool = False
    """Whether an action often repeats exactly, as under a historian's compression or rounding."""
    held_signals: tuple[int, ...] = ()
    """The entries of an observation that do so."""
    late_actions: bool = False
    """Whether actions follow from earlier observations alone, and not from their own row's."""
    lags: int = 1
    replayed: tuple[int, ...] = ()
    """The entries of an observation that no action moves."""
    derived: tuple[int, ...] = ()
    """Those that are weighted sums of others."""
    rewards_differ: bool = False
    dynamics_differ: bool = False
    """Whether knowing the task helps to predict them."""
    pays_by_state: bool = False
    """Whether a reward follows from the task and a discrete next observation."""

    @property
    def is_dithered(self) -> bool:
        return self.felt and not self.held_actions and min(self.variation) >= LEAST_DITHER


class _Sample(NamedTuple):
    """Standardised, with lag 0 first."""

    observations: Float[np.ndarray, "row lag observation"]
    actions: Float[np.ndarray, "row lag action"]
    change: Matrix
    reward: Matrix
    task: Int[np.ndarray, " row"]
    rows: Int[np.ndarray, " row"]

    def past(self, lags: int, entries: Any = slice(None), actions: bool = True) -> Matrix:
        parts = [self.observations[:, : lags + 1, entries]] + [
            self.actions[:, : lags + 1]
        ] * actions
        return np.hstack([x.reshape(len(x), -1) for x in parts])

    def before_action(self, lags: int) -> Matrix:
        earlier = self.actions[:, 1 : lags + 1].reshape(len(self.rows), -1)
        return np.hstack([self.past(lags, actions=False), earlier])


@threadpool_limits.wrap(1)
def measure(logs: Logs, spec: Spec) -> Support | None:
    """None if there are too few steps, or too many signals."""
    rng, signals = np.random.default_rng(0), logs.steps.observation.shape[1]
    if (
        signals > MOST_SIGNALS
        or logs.lengths[~logs.held_out[logs.episode_task]].sum() < LEAST_STEPS
    ):
        return None
    tasks = rng.permutation(np.flatnonzero(~logs.held_out))[:_TASKS]
    episodes = np.flatnonzero(np.isin(logs.episode_task, tasks))
    usual = np.quantile(
        logs.lengths[episodes], 0.5, weights=logs.lengths[episodes], method="inverted_cdf"
    )
    most = int(min(_LAGS[-1], usual // 3, _FEATURES // (signals + len(spec.action_categories))))
    sample = _sample(logs, episodes, most, rng)
    support = _about_controller(logs, spec, sample, min(most, _LAGS[0]))
    if most and not any((*spec.action_categories, *spec.observation_categories)):
        support = _about_signals(support, sample, most)
    if logs.continuing or spec.continuing:
        return support
    returns = logs.returns()
    surprises = residuals(sample.before_action(min(most, _LAGS[0])), sample.actions[:, 0])
    learned, may_have_learned = (
        _has_learned(logs, order, returns, sample.rows, surprises)
        for order in (episodes, episodes[np.argsort(returns[episodes], kind="stable")])
    )
    support = replace(support, learned=learned, may_have_learned=may_have_learned)
    if len(tasks) < 2:
        return support
    return _about_tasks(support, logs, spec, _sample(logs, episodes, 0, rng), episodes)


def _sample(logs: Logs, episodes: Any, lags: int, rng: np.random.Generator) -> _Sample:
    # Without last steps, whose outcome may have been filled in.
    counts = np.maximum(logs.lengths[episodes] - lags - (logs.lengths[episodes] > 1), 0)
    drawn = rng.choice(counts.sum(), min(counts.sum(), _ROWS), replace=False)
    own = np.searchsorted(counts.cumsum(), drawn, "right")
    rows = logs.borders[episodes[own]] + lags + drawn - (counts.cumsum() - counts)[own]
    steps, earlier = logs.steps, rows[:, None] - np.arange(lags + 1)
    change = steps.next_observation[rows].astype(float) - steps.observation[rows]
    values = steps.observation[earlier], steps.action[earlier], change, steps.reward[rows, None]
    task = np.unique(logs.episode_task[episodes[own]], return_inverse=True)[1]
    return _Sample(*map(_standardised, values), task, rows)  # type: ignore[call-arg]


def _standardised(values: Any) -> Any:
    flat = values.reshape(-1, values.shape[-1]).astype(float)
    return (values - flat.mean(axis=0)) / np.where(np.ptp(flat, axis=0), flat.std(axis=0), 1)


def _robust_residuals(x: Matrix, y: Matrix) -> Matrix:
    return residuals(x, y, robust_weights(x, y))


def _beyond_trees(x: Matrix, y: Float[np.ndarray, " row"], task: Any = None) -> Any:
    """The errors of boosted trees on the third of the rows that they were not fitted to."""
    x, known = x if task is None else np.c_[task, x], len(x) * 2 // 3
    trees = HistGradientBoostingRegressor(
        learning_rate=0.25,
        max_iter=40,
        early_stopping=False,
        categorical_features=None if task is None else [0],
        random_state=0,
    )
    return y[known:] - trees.fit(x[:known], y[:known]).predict(x[known:])


def _spread(errors: Float[np.ndarray, " row"]) -> float:
    """A standard deviation, without the rare steps at which someone took over."""
    squares = np.sort(errors**2)
    # Trimming shrinks a Gaussian's standard deviation by this factor.
    return float(np.sqrt(squares[: int(0.98 * len(squares)) + 1].mean()) / 0.935)


def _about_controller(logs: Logs, spec: Spec, sample: _Sample, lags: int) -> Support:
    _, radius, low, high = action_scaling(spec.action_space)
    taken, size = logs.steps.action[sample.rows].astype(float), sample.observations.shape[2]
    x = sample.before_action(lags)
    # Trees find a law sooner where the latest changes are at hand.
    recent = np.hstack(
        [x[:, :size], -np.diff(sample.observations[:, :3], axis=1).reshape(len(x), -1)]
    )
    recent = np.hstack([recent, sample.actions[:, 1:3].reshape(len(x), -1)])
    variation: list[float] = []
    alike, felt, late, held = True, True, bool(lags), False
    for entry, count in enumerate(spec.action_categories):
        if count:
            wrong = np.abs(_beyond_trees(recent, taken[:, entry])) >= 0.5
            variation, late = [*variation, float(wrong.mean())], False
            continue
        both = logs.steps.action[sample.rows[:, None] - np.arange(min(lags, 1) + 1), entry]
        free = (
            (both > low[entry] + 1e-3 * radius[entry]) & (both < high[entry] - 1e-3 * radius[entry])
        ).all(axis=1)
        if free.mean() < 0.02:
            # It is constant, or only switches between its limits.
            variation, late = [*variation, 0.0], False
            continue
        held |= bool(lags and (both[free, 0] == both[free, 1]).mean() > _MOST_REPEATS)
        y, task = taken[free, entry, None] / (2 * radius[entry]), sample.task[free]
        shared = _spread((left := _robust_residuals(x[free], y))[:, 0])
        if entry < _OUTPUTS and shared > 1e-3:
            shared = min(shared, _spread(_beyond_trees(np.c_[recent[free], y - left], left[:, 0])))
        each = [
            _spread(_robust_residuals(x[free][rows], y[rows])[:, 0])
            / (1 - x.shape[1] / rows.sum()) ** 0.5
            for rows in (task == number for number in range(task.max() + 1))
            if rows.sum() > 4 * x.shape[1]
        ]
        own = min(shared, float(np.median(each))) if each else shared
        variation.append(own)
        felt &= _is_felt(logs, sample.rows[free], left[:, 0])
        alike &= shared < 1.5 * own + 2e-3
        late &= (
            _spread(_robust_residuals(x[free, size:], y)[:, 0]) < 1.002 * _spread(left[:, 0]) + 1e-5
        )
    return Support(
        variation=tuple(variation),
        alike=bool(alike),
        felt=felt,
        held_actions=held,
        late_actions=bool(late),
    )


def _has_learned(logs: Logs, episodes: Any, returns: Any, rows: Any, surprises: Matrix) -> bool:
    """Both signs are needed: a plant's drift changes returns, and a dither may be turned off."""
    tasks = logs.episode_task[episodes]
    each = [episodes[tasks == task] for task in np.unique(tasks)]
    early = np.concatenate([x[: len(x) // 4] for x in each])
    late = np.concatenate([x[len(x) - len(x) // 4 :] for x in each])
    gains, sampled = returns[late] - returns[early], logs.episodes_of(rows)
    first, last = np.isin(sampled, early), np.isin(sampled, late)
    if len(gains) < 2 or not (first.any() and last.any()):
        return False
    pays_more = gains.mean() > _SURE * gains.std() / len(gains) ** 0.5
    return bool(pays_more and surprises[first].std() > 1.2 * surprises[last].std())


def _is_felt(logs: Logs, rows: Any, surprises: Float[np.ndarray, " row"]) -> bool:
    """Whether any signal's later changes correlate with the actions' `surprises`."""
    steps, ends = logs.steps, logs.borders[logs.episodes_of(rows) + 1]
    surprises = np.clip(surprises, *np.quantile(surprises, [0.02, 0.98]))
    surprises, so_far = surprises - surprises.mean(), 0.0
    for later in range(_LAGS[-1]):
        at = np.minimum(rows + later, ends - 1)
        change = (steps.next_observation[at] - steps.observation[at]) * (rows + later < ends)[
            :, None
        ]
        so_far = so_far + change
        products = surprises[:, None] * np.c_[change, so_far]
        if (np.abs(products.sum(axis=0)) > _SURE * np.linalg.norm(products, axis=0)).any():
            return True
    return False


def _about_signals(support: Support, sample: _Sample, most: int) -> Support:
    """A signal is replayed if neither actions nor signals that they move help to predict it."""
    (count, size), constant = sample.change.shape, ~sample.change.any(axis=0)
    # The jumps of a set point would drown out all else in an error.
    usual = np.quantile(np.abs(sample.change - np.median(sample.change, axis=0)), 0.8, axis=0)
    limit = np.where(usual > 0, usual, np.inf)
    changes = np.clip(sample.change - np.median(sample.change, axis=0), -limit, limit)

    def variances(x: Matrix, y: Matrix = changes) -> Any:
        return (residuals(x, y) ** 2).sum(axis=0) / max(1, count - x.shape[1])

    everything = variances(every_lag := sample.past(most))
    chance = 1.002 + 5 * np.sqrt(2 * every_lag.shape[1]) / count
    own_past = np.array([variances(sample.past(most, [x], False))[x] for x in range(size)])
    replayed = np.flatnonzero((own_past <= (chance + _CLEARLY) * everything) | constant)
    while len(replayed):
        alone = variances(sample.past(most, replayed, actions=False))
        if (stay := ((alone <= chance * everything) | constant)[replayed]).all():
            break
        replayed = replayed[stay]
    kept, derived = _sums(sample.change, replayed)
    if not support.is_dithered and (
        len(replayed) == size or _sums(sample.change, replayed, False)[1]
    ):
        # With no dither, a whole loop may follow from its own past, though its actions move it.
        replayed = np.flatnonzero(usual == 0)
        kept, derived = _sums(sample.change, replayed)
    predicted = kept[len(replayed) :]
    options = sorted({min(x, most) for x in _LAGS})
    errors = [
        np.log(variances(sample.past(x), sample.change)[predicted] + 1e-12).sum() for x in options
    ]
    lags = next(
        x
        for x, error in zip(options, errors, strict=True)
        if error <= min(errors) + 0.05 * len(predicted)
    )
    repeats = (sample.observations[:, 0] == sample.observations[:, 1]).mean(axis=0)
    return replace(
        support,
        lags=lags,
        replayed=tuple(map(int, replayed)),
        derived=tuple(derived),
        held_signals=tuple(int(x) for x in predicted if repeats[x] > _MOST_REPEATS),
    )


def _sums(change: Matrix, first: Any, grows: bool = True) -> tuple[list[int], list[int]]:
    """(`first` and the other independent entries, those that are weighted sums of them)

    Unless it `grows`, only sums of `first` count.
    """
    kept, derived = list(first), list[int]()
    for entry in (x for x in range(change.shape[1]) if x not in first):
        is_sum = residuals(change[:, kept if grows else first], change[:, [entry]]).std() < 0.02
        (derived if is_sum else kept).append(entry)
    return kept, derived


def _about_tasks(
    support: Support, logs: Logs, spec: Spec, sample: _Sample, episodes: Any
) -> Support:
    def differs(x: Matrix, y: Float[np.ndarray, " row"]) -> bool:
        blind = float((_beyond_trees(x, y) ** 2).mean())
        return blind > 0.02 and (_beyond_trees(x, y, sample.task) ** 2).mean() < 0.7 * blind

    before, after = sample.past(0), logs.steps.next_observation[sample.rows]
    changes = (
        residuals(before, sample.change).T
        if not any(spec.observation_categories)
        else sample.change.T
    )
    first = logs.take(logs.borders[episodes])
    left = residuals(_standardised(first.observation), actions := _standardised(first.action))
    groups = np.unique(logs.episode_task[episodes], return_inverse=True)[1]
    within = residuals(np.eye(groups.max() + 1)[groups], left)
    explained = left.var(axis=0) - (within**2).sum(axis=0) / max(1, len(actions) - groups.max() - 1)
    situations = np.c_[sample.task, after]
    distinct = [len(np.unique(x, axis=0)) for x in (situations, np.c_[situations, sample.reward])]
    return replace(
        support,
        told_task=bool(len(actions) < 2 * (groups.max() + 1) or explained.max() > 0.2),
        rewards_differ=differs(np.c_[before, after, sample.change], sample.reward[:, 0]),
        dynamics_differ=any(
            differs(before, y) for y in changes[np.argsort(-changes.var(axis=1))[:_OUTPUTS]]
        ),
        pays_by_state=all(spec.observation_categories) and distinct[0] == distinct[1],
    )
