"""RL² (Duan et al., 2016; Wang et al., 2016): a recurrent policy trained by reward alone."""

import jax
from jaxtyping import PRNGKeyArray

from beliefrl.agents.config import OnPolicyConfig
from beliefrl.agents.defaults import encoder_defaults, for_memory, ppo_agent_defaults
from beliefrl.agents.on_policy import OnPolicyLearner, OnPolicyState
from beliefrl.core.method import Method, Metrics
from beliefrl.core.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.methods.presets import read_presets


class RecurrentPPO(OnPolicyLearner):
    """A memory that lasts the whole trial, with no loss of its own and so no belief to show."""

    def update(
        self, state: OnPolicyState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[OnPolicyState, Metrics]:
        """PPO on the return of the whole trial, with its gradient through the memory."""
        learned, metrics = self.improve_policy(state, trials, jax.random.split(key)[0])
        return self.update_normalisers(learned, trials, state.policy), metrics


def defaults(spec: Spec) -> OnPolicyConfig:
    sections = ppo_agent_defaults(spec, "state", "clock", "memory")
    return OnPolicyConfig(**sections, encoder=encoder_defaults(spec))


RL2 = Method(
    summary="a recurrent policy whose memory is trained by reward alone",
    defaults=defaults,
    build=RecurrentPPO,
    untuned=for_memory,
    reads_masks=True,
    presets=read_presets("rl2"),
)
