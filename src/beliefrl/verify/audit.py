"""Comparing fresh, independent trials with a frozen model.

A whole trial is one sample. Steps within it are correlated, so no limit here counts steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool

from beliefrl.verify import bounds, solving
from beliefrl.verify.certificate import Bound, Claim, Loss
from beliefrl.verify.intervals import bernstein, clopper_pearson, samples_for
from beliefrl.verify.latent import LatentModel, Walks, labels_of
from beliefrl.verify.properties import Property
from beliefrl.verify.ranges import Ranges

_PROPERTIES_SHARE, _OTHER_LIMITS = 0.8, 8
_PILOT_RISK = 1e-3


@dataclass(frozen=True, kw_only=True)
class Terms:
    """The terms of a certificate, which must be fixed before the first fresh trial."""

    properties: Sequence[Property]
    label_names: Sequence[str]
    confidence: float
    precision: float
    discount: float
    ranges: Ranges
    episodes_per_trial: int
    trial_steps: int

    @property
    def property_risk(self) -> float:
        return (1 - self.confidence) * _PROPERTIES_SHARE / max(len(self.properties), 1)

    @property
    def other_risk(self) -> float:
        """The risk of each one-sided limit: two on the return, three on losses, three on bounds."""
        share = 1 - _PROPERTIES_SHARE * bool(self.properties)
        return (1 - self.confidence) * share / _OTHER_LIMITS

    def outcomes(self, walks: Walks) -> Bool[np.ndarray, "property trial"]:
        labels = labels_of(walks.codes, self.label_names)
        decided = [asked.on_paths(labels) for asked in self.properties]
        return np.array(decided, bool).reshape(-1, len(walks.lengths))

    def trials_needed(self, pilot: Sequence[Walks]) -> int:
        """Trials needed for the precision, at the worst rates that the pilot's trials allow."""
        outcomes = np.concatenate([*map(self.outcomes, pilot)], axis=1)
        rates = (np.clip(0.5, *clopper_pearson(x.sum(), len(x), _PILOT_RISK)) for x in outcomes)
        return max((samples_for(self.precision, x, self.property_risk) for x in rates), default=0)


class Audit:
    """Measures a model on real trials. A state that it lacks pays 0 and predicts nothing."""

    def __init__(self, model: LatentModel, terms: Terms) -> None:
        self._model, self._terms = model, terms
        low, high = terms.ranges.rewards
        # The reset state pays 0, so the range includes that.
        self._scale = (max(high, 0) - min(low, 0)) or 1
        # The last value is that of a state which the model lacks.
        self._values = np.append(solving.returns(model.chain, terms.discount), 0)
        self._value_range = np.ptp(self._values)
        self._batches: list[dict[str, np.ndarray]] = []
        self.fired = dict.fromkeys(terms.label_names, False)
        self.clipped = 0
        self.varied = False

    def add(self, walks: Walks) -> Bool[np.ndarray, "property trial"]:
        """Returns which trials satisfy each property."""
        terms, chain, playing = self._terms, self._model.chain, walks.playing
        walks, clipped = terms.ranges.imposed(walks)
        self.clipped += clipped
        self.varied |= any((x != x[0]).any() for x in (walks.codes, walks.rewards))
        states = self._model.states_of(walks)
        known = states >= 0
        moved = playing & known & np.roll(known, -1, axis=1)
        predicted = np.zeros(states.shape)
        if moved.any():
            predicted[moved] = chain.transitions[states[moved], np.roll(states, -1, axis=1)[moved]]
        surprise = playing * (1 - predicted)
        error = playing * np.abs(walks.rewards - known * chain.rewards[states])
        weights = terms.discount ** np.arange(states.shape[1])
        gaps = playing * np.abs(walks.returns(terms.discount) - self._values[states])
        outcomes = terms.outcomes(walks)
        self._batches.append(
            {
                "outcomes": outcomes.T,
                "return": walks.rewards.sum(axis=1),
                # A cycle also has the move from the reset state to the start.
                "moves": walks.lengths + 1,
                "transition": surprise.sum(axis=1) + 1 - known[:, 0] * chain.initial[states[:, 0]],
                "reward": error.sum(axis=1) / self._scale,
                "start": (error + terms.discount * self._value_range * surprise) @ weights,
                "first gap": gaps[:, 0],
                "gaps": gaps.sum(axis=1),
                "unseen": (playing & ~known).sum(axis=1),
            }
        )
        for name, holds in labels_of(np.unique(walks.codes), terms.label_names).items():
            self.fired[name] |= bool(holds.any())
        return outcomes

    def findings(self, latent: Sequence[float]) -> dict[str, Any]:
        """Fields of the certificate. `latent` has the model's probability for each property."""
        terms, risk = self._terms, self._terms.other_risk
        sums = {name: np.concatenate([x[name] for x in self._batches]) for name in self._batches[0]}
        longest = terms.trial_steps + terms.episodes_per_trial + 1
        least_moves = bernstein(sums["moves"], 2, longest, risk)[0]
        reward, transition = (
            Loss(
                estimate=float(sums[name].sum() / sums["moves"].sum()),
                high=min(1.0, bernstein(sums[name], 0, longest, risk)[1] / least_moves),
            )
            for name in ("reward", "transition")
        )
        claims = zip(terms.properties, latent, sums["outcomes"].T, strict=True)
        return {
            "episodes": len(sums["moves"]),
            "properties": tuple(self._claim(*claim) for claim in claims),
            "trial_return": self._return(sums["return"]),
            "reward_loss": reward,
            "transition_loss": transition,
            "bounds": self._bounds(bounds.Losses(reward.high, transition.high), sums, least_moves),
            "unseen": float(sums["unseen"].sum() / (sums["moves"] - 1).sum()),
        }

    def _claim(self, asked: Property, latent: float, outcomes: np.ndarray) -> Claim:
        risk, rate = self._terms.property_risk, float(outcomes.mean())
        low, high = clopper_pearson(outcomes.sum(), len(outcomes), risk)
        verdict = asked.verdict(low, high)
        to_decide = asked.episodes_to_decide(rate, risk) if verdict == "undecided" else None
        return Claim(
            formula=asked.text,
            latent=latent,
            low=low,
            high=high,
            observed=rate,
            verdict=verdict,
            episodes_to_decide=to_decide,
            episodes_needed=samples_for(self._terms.precision, rate, risk),
        )

    def _return(self, returns: np.ndarray) -> Claim:
        terms, chain = self._terms, self._model.chain
        least, most = terms.ranges.of_returns(terms.episodes_per_trial, terms.trial_steps)
        low, high = bernstein(returns, least, most, terms.other_risk)
        starts = chain.initial > 0
        latent = float(chain.initial[starts] @ solving.returns(chain)[starts])
        return Claim(
            formula="Return of clipped rewards" if terms.ranges.clips else "Return",
            latent=None if np.isnan(latent) else latent,
            low=low,
            high=high,
            observed=float(returns.mean()),
        )

    def _bounds(
        self, losses: bounds.Losses, sums: dict[str, np.ndarray], least_moves: float
    ) -> tuple[Bound, ...]:
        """The last two rest on V(s) = E[G | s], for the discounted return G that follows s. By
        Jensen's inequality, E |V - latent V| <= E |G - latent V|."""
        terms, scale, discount = self._terms, self._scale, self._terms.discount
        places, risk = terms.trial_steps + terms.episodes_per_trial, terms.other_risk
        horizon = (1 - discount**places) / (1 - discount)
        least, greatest = horizon * np.sort([*terms.ranges.rewards, 0])[[0, -1]]
        widest = max(greatest - self._values.min(), self._values.max() - least)
        most = horizon * (scale + discount * self._value_range)
        reward_range = np.ptp(np.append(self._model.chain.rewards, 0)) / scale
        reaching = bounds.reachability_gap(losses, discount)
        found = {
            "Return gap from the start": (
                bernstein(sums["start"], 0, most, risk)[1],
                horizon * scale,
            ),
            "Return gap": (
                scale * bounds.return_gap(losses, discount, self._value_range / scale),
                horizon * scale,
            ),
            "Reachability gap": (reaching, 1),
            "Reward bisimulation": (bounds.reward_bisimulation(losses, discount, reward_range), 1),
            "Label bisimulation": (reaching, 1),
            "Return gap from the start, by values": (
                bernstein(sums["first gap"], 0, widest, risk)[1],
                min(horizon * scale, widest),
            ),
            "Return gap, by values": (
                bernstein(sums["gaps"], 0, places * widest, risk)[1] / least_moves,
                min(horizon * scale, widest),
            ),
        }
        return tuple(
            Bound(name=name, value=float(x), trivial=float(trivial), vacuous=bool(x >= trivial))
            for name, (x, trivial) in found.items()
        )
