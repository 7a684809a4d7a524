"""BIMRL's settings, and whether they fit together."""

from dataclasses import dataclass, field
from typing import Literal

from beliefrl.agents.config import OnPolicyConfig
from beliefrl.core.policy import Branch
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.methods.bimrl.levels import CoreConfig
from beliefrl.methods.bimrl.lookahead import LookaheadConfig
from beliefrl.methods.bimrl.recall import RecallConfig
from beliefrl.settings.values import Fraction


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


@dataclass(frozen=True, kw_only=True)
class BIMRLConfig(OnPolicyConfig):
    """Adds BIMRL's four sections, which are all off by default."""

    core: CoreConfig = field(default_factory=CoreConfig)
    recall: RecallConfig = field(default_factory=RecallConfig)
    lookahead: LookaheadConfig = field(default_factory=LookaheadConfig)
    branches: BranchConfig = field(default_factory=BranchConfig)

    @property
    def decoded(self) -> set[str]:
        return super().decoded | set(self.lookahead.targets)

    @property
    def is_recurrent(self) -> bool:
        return super().is_recurrent or "control" in self.core.levels

    @property
    def policy_inputs(self) -> set[str]:
        return super().policy_inputs | ({"control"} & set(self.core.levels))

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        return self.branches.sizes(self.run.trials_per_iteration)

    def check(self, spec: Spec) -> None:
        self.core.check()
        self.recall.check("control" in self.core.levels)
        if self.belief is None and ("world" in self.core.levels or self.lookahead.targets):
            name = "The world level" if "world" in self.core.levels else "lookahead.targets"
            raise UsageError(f"{name} needs a belief model. Leave it out, or use bimrl.")
        self.lookahead.check(self.core)
        self.branches.check(self.run.trials_per_iteration)
        super().check(spec)
