"""Two policies on one belief model: one is paid the bonus, and the other the reward alone."""

from dataclasses import dataclass
from typing import Literal

from beliefrl.errors import UsageError
from beliefrl.settings.values import Fraction

Branch = Literal["exploration", "exploitation"]


@dataclass(frozen=True, kw_only=True)
class BranchConfig:
    exploit_share: Fraction = 0.0
    """The share of trials that a second policy plays, which learns without the bonus."""
    evaluated: Branch = "exploration"
    """The policy that is evaluated, loaded and exported unless the other is asked for."""
    replay: Literal["both", "exploration"] = "both"
    """Whose buffers the belief model learns from."""

    def sizes(self, trials: int) -> tuple[int, ...]:
        """The trials of each branch in an iteration, exploration's first."""
        exploited = round(trials * self.exploit_share)
        return (trials - exploited, exploited) if self.exploit_share else (trials,)

    def check(self, trials: int) -> None:
        if not all(self.sizes(trials)):
            raise UsageError(
                f"branches.exploit_share = {self.exploit_share} leaves one branch none of the "
                f"{trials} trials of an iteration. Move it towards 0.5."
            )
        if self.evaluated == "exploitation" and not self.exploit_share:
            raise UsageError(
                "There is no exploitation branch to evaluate. Set branches.exploit_share above 0."
            )
