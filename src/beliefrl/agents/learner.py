"""What every built-in learner has: its settings, and schedules that follow its frames."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from beliefrl.core.method import Traits
from beliefrl.core.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.nets.layers import parameter
from beliefrl.nets.normaliser import Normaliser
from beliefrl.rl.bonus import Bonus
from beliefrl.rl.optimiser import progress_between
from beliefrl.rl.rare_rewards import RareRewardBonus

AnyBonus = Bonus | RareRewardBonus


class AgentLearner:
    """Base of the built-in learners. `state.frames` drives schedules; the loop counts exactly."""

    def __init__(self, config: Any, spec: Spec) -> None:
        config.check(spec)
        self.config, self.spec = config, spec

    @property
    def traits(self) -> Traits:
        return Traits(remembers=self.config.encoder is not None)

    def count(self, state: Any, trials: Trials) -> Any:
        """The state with these trials added to its frames."""
        return state.replace(frames=state.frames + trials.valid.sum())

    def progress(self, state: Any) -> Float[Array, ""]:
        return progress_between(state.frames, 0, self.config.run.frames)

    def new_bonus(self, rng: np.random.Generator, normaliser: Normaliser) -> AnyBonus | None:
        config, inputs = self.config.bonus, normaliser.sizes["state"]
        if config.kind == "rare":
            return RareRewardBonus(config, self.spec)
        return None if config.kind == "none" else Bonus(rng, config, self.spec, inputs)


class AnnealingLearner(AgentLearner):
    """A learner whose schedules can be fast-forwarded, so that it can stop on a plateau."""

    def annealed(self, state: Any, progress: float) -> Any:
        return state.replace(frames=parameter(np.array(progress * self.config.run.frames)))
