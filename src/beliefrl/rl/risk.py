"""A second critic, of the violations to come, for training under a limit (Ray et al., 2019).

Violations are rare, and one batch in several has any. The critic turns them into a signal at
every step that makes one likelier. Beside the reward in one critic, they would drown it.
"""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.core.trials import COST, COST_WEIGHT, Trials
from beliefrl.nets.layers import MLP, Module
from beliefrl.rl.optimiser import Adam, AdamState, adam_state, descend
from beliefrl.rl.policy_gradient import Steps, advantages, masked_mean

_LAYERS, _UPDATES, _ADAM = (48, 48), 4, Adam(2e-3, 1.0)
_LAMBDA, _MOST_LOG = 0.8, 15


class RiskCritic(Module):
    """Predicts the log of the discounted cost. Its Poisson loss resolves small probabilities."""

    network: MLP
    adam: AdamState

    def __init__(self, rng: np.random.Generator, inputs: int) -> None:
        self.network = MLP(rng, [inputs, *_LAYERS, 1], jnp.tanh, 0.1)
        self.adam = adam_state({"risk": self.network})

    def advantages(
        self, x: Float[Array, "trial time inputs"], trials: Trials, discount: float, goes_on: bool
    ) -> tuple[Self, Steps]:
        """(the updated critic, the cost advantages to subtract from standardised advantages)

        `goes_on` says that the plant runs on after a trial's last step, unless that terminated it.
        """
        valid, value = trials.valid, jnp.exp(_log_cost(self.network, x))
        final = value * trials.steps.truncated * goes_on
        ends = trials.trial_end | ~valid
        found = valid * advantages(trials.info[COST], value, ends, final, discount, _LAMBDA)

        def loss(parts: Any, _: Any) -> Any:
            said = _log_cost(parts["risk"], x)
            total = masked_mean(jnp.exp(said) - (found + value) * said, valid)
            return total, {"loss/risk": total}

        parts = {"risk": self.network}
        parts, adam, _ = descend(loss, parts, self.adam, jnp.zeros(_UPDATES), _ADAM)
        # Far below its aim a risk must count for little, or the agent would end up doing nothing.
        size = jnp.sqrt(masked_mean(found**2, valid) + 1)
        updated = self.replace(network=parts["risk"], adam=adam)
        return updated, trials.info[COST_WEIGHT] * found / size


def _log_cost(network: MLP, x: Array) -> Steps:
    return _MOST_LOG * jnp.tanh(network(x)[..., 0] / _MOST_LOG)
