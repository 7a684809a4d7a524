"""From outcomes to normalised scores that may be pooled, and their statistics."""

import itertools
from collections import Counter
from statistics import fmean
from typing import NamedTuple

import numpy as np

from beliefrl.errors import UsageError
from beliefrl.evaluation.results import reference_name
from beliefrl.reporting.comparing import statistics
from beliefrl.reporting.comparing.statistics import Estimate, Runs
from beliefrl.store.outcomes import Outcome, Results, differences, protocol_differences

AGGREGATES = {
    "Interquartile mean": statistics.interquartile_mean,
    "Mean": statistics.mean,
    "Median": statistics.median,
    "Optimality gap": statistics.optimality_gap,
}
_ALL_PAIRS = 6


class Scale(NamedTuple):
    """The returns that score 0 and 1, and where each comes from."""

    low: float
    high: float
    low_name: str
    high_name: str

    def score(self, returns: Runs) -> Runs:
        return (returns - self.low) / ((self.high - self.low) or 1)


class Comparison:
    """Normalised scores and their statistics. Distillations play shorter trials, so stay apart."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.cells: dict[tuple[str, str], list[Outcome]] = {}
        self.distilled: dict[tuple[str, str], list[Outcome]] = {}
        for outcome in results.outcomes:
            group = self.distilled if outcome.teacher else self.cells
            group.setdefault((outcome.env, outcome.method), []).append(outcome)
        self.envs, self.methods = ([*dict.fromkeys(key[i] for key in self.cells)] for i in range(2))
        self._require_poolable()
        self.scales = {env: self._scale(env) for env in self.envs}
        self.scores = {
            method: [self.scales[env].score(self.returns(env, method)) for env in self.envs]
            for method in self.methods
            if all((env, method) in self.cells for env in self.envs)
        }
        self.aggregates = {
            method: {name: statistics.estimate(x, scores) for name, x in AGGREGATES.items()}
            for method, scores in self.scores.items()
        }
        self.ranked = sorted(
            self.scores, key=lambda x: -self.aggregates[x]["Interquartile mean"].value
        )
        pairs = list(itertools.combinations(self.ranked, 2))
        if len(self.ranked) > _ALL_PAIRS:
            pairs = pairs[: len(self.ranked) - 1]
        self.improvements: dict[tuple[str, str], Estimate] = {
            (one, other): statistics.improvement(self.scores[one], self.scores[other])
            for one, other in pairs
        }

    def returns(self, env: str, method: str) -> Runs:
        return np.array([x.evaluation["trial_return"] for x in self.cells[env, method]])

    @property
    def caveats(self) -> list[str]:
        counts, caveats = {len(runs) for runs in self.cells.values()}, []
        if partial := [method for method in self.methods if method not in self.scores]:
            caveats.append(f"Not pooled, for lack of an environment: {', '.join(partial)}.")
        if len(counts) > 1:
            caveats.append(
                f"There are {min(counts)} to {max(counts)} runs of a method on an environment, so "
                "the interquartile mean weighs environments unequally."
            )
        if self.results.failures:
            caveats.append("Failed runs are left out, which flatters a method that diverged.")
        if min(counts, default=5) < 5:
            caveats.append("With fewer than 5 seeds, bootstrap intervals are much too narrow.")
        return caveats

    def _scale(self, env: str) -> Scale:
        if given := self.results.scales.get(env):
            return Scale(given[0], given[1], "given", "given")
        methods = [method for method in self.methods if (env, method) in self.cells]
        references = dict(self.cells[env, methods[0]][0].evaluation["references"])
        means = {method: fmean(self.returns(env, method)) for method in methods}
        low, low_name = references.pop("random", None), "Random"
        if low is None:
            low, low_name = min(self.returns(env, x).min() for x in methods), "the worst run"
        # What an agent can reach without being told the task comes before the oracle.
        named = [x for x in ("bayes_optimal", "oracle") if x in references]
        best = max(means, key=means.__getitem__)
        for name in [*named, *sorted(references, key=references.__getitem__, reverse=True)]:
            if references[name] > low:
                return Scale(low, references[name], low_name, reference_name(name))
        if means[best] > low:
            return Scale(low, means[best], low_name, f"the mean of {best}")
        spread = low - min(self.returns(env, x).min() for x in methods)
        return Scale(
            low, low + (spread or 1), low_name, "as far above that as the worst run is below"
        )

    def _require_poolable(self) -> None:
        first: dict[str, Outcome] = {}
        for (env, method), outcomes in self.cells.items():
            for outcome in outcomes:
                model, overall = first.setdefault(env, outcome), next(iter(first.values()))
                shared = [
                    {x: y.protocol[x] for x in ("protocol", "split")} for y in (overall, outcome)
                ]
                for other, unlike in (
                    (model, protocol_differences(model.protocol, outcome.protocol)),
                    (overall, differences(shared[0], shared[1])),
                ):
                    if unlike:
                        raise UsageError(
                            f"Results from different protocols cannot be pooled: {other.method} on "
                            f"{other.env} and {method} on {env} have {'; '.join(unlike)}. Report "
                            "on them apart."
                        )
            if len({outcome.settings for outcome in outcomes}) > 1:
                raise UsageError(
                    f"The runs of {method} on {env} differ in settings or inputs. Name them apart."
                )
            seed, count = Counter(outcome.seed for outcome in outcomes).most_common(1)[0]
            if count > 1:
                raise UsageError(f"{method} on {env} has seed {seed} twice. Leave one out.")
