"""VariBAD (Zintgraf et al., 2020): PPO on the belief of a sequential VAE."""

from beliefrl.methods.base import Method
from beliefrl.methods.onpolicy.defaults import belief_agent_defaults, for_speed
from beliefrl.methods.onpolicy.learner import OnPolicyLearner
from beliefrl.methods.presets import read_presets

VARIBAD = Method(
    summary="PPO on a learned Gaussian belief over the task",
    defaults=belief_agent_defaults,
    build=OnPolicyLearner,
    untuned=for_speed,
    presets=read_presets("varibad"),
)
