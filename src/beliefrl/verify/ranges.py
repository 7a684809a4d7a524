"""The limits on rewards and returns, without which no interval for a mean is sound."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from beliefrl.errors import UsageError
from beliefrl.verify.latent import Walks

Ends = tuple[float, float]


class Ranges(NamedTuple):
    rewards: Ends = (-np.inf, np.inf)
    clips: bool = True
    """Whether the rewards' range was not declared, so that one outside it is clipped."""
    returns: Ends = (-np.inf, np.inf)

    @staticmethod
    def declared(rewards: Sequence[float] | None, returns: Sequence[float] | None) -> "Ranges":
        ranges = Ranges(returns=(returns[0], returns[1])) if returns else Ranges()
        if rewards is None:
            return ranges
        # Rewards are stored as float32, which can round them past the range's ends.
        ends = [*rewards, *np.array(rewards, np.float32).tolist()]
        return ranges._replace(rewards=(min(ends), max(ends)), clips=False)

    def fitted(self, pilot: Sequence[Walks]) -> "Ranges":
        """Rewards with no declared range get the pilot's, and a tenth more on each side."""
        if not self.clips:
            return self
        paid = np.concatenate([walks.rewards[walks.paid] for walks in pilot])
        margin = np.ptp(paid) / 10
        return self._replace(rewards=(float(paid.min() - margin), float(paid.max() + margin)))

    def of_returns(self, fewest_steps: int, most_steps: int) -> Ends:
        extremes = np.outer(self.rewards, [fewest_steps, most_steps])
        low, high = self.returns
        return max(float(extremes.min()), low), min(float(extremes.max()), high)

    def imposed(self, walks: Walks) -> tuple[Walks, int]:
        """(the walks with clipped rewards, how many were clipped). A declared range must hold."""
        clipped = np.where(walks.paid, np.clip(walks.rewards, *self.rewards), 0)
        outside, totals = clipped != walks.rewards, clipped.sum(axis=1)
        if outside.any() and not self.clips:
            raise _refusal("reward", walks.rewards[outside][0], self.rewards)
        # The slack is for the rounding of the rewards that were summed.
        stray = np.abs(totals - np.clip(totals, *self.returns)) > 1e-6 * np.abs(clipped).sum(axis=1)
        if stray.any():
            raise _refusal("return", totals[stray][0], self.returns)
        return walks._replace(rewards=clipped), int(outside.sum())

    @property
    def assumption(self) -> str:
        rewards, returns = ("{:.6g} to {:.6g}".format(*x) for x in (self.rewards, self.returns))
        text = f"Every reward lies in {rewards}."
        if self.clips:
            text = f"No range was declared, so the return and losses clip rewards to {rewards}."
        return text + f" Every return lies in {returns}." * bool(np.isfinite(self.returns[0]))


def _refusal(what: str, value: float, ends: Ends) -> UsageError:
    return UsageError(
        f"The environment gave a {what} of {value:g}, outside the declared range of {ends[0]:g} to "
        f"{ends[1]:g}. Give the true one with --{what}-range."
    )
