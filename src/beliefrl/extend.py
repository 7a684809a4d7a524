"""What a method outside the package is built from."""

from beliefrl.data.acting import Belief, Percept, Policy
from beliefrl.data.trials import Transition, Trials
from beliefrl.envs.spec import Spec
from beliefrl.methods.base import Learner, Method, MethodConfig, Phase, RunConfig

__all__ = [
    "Belief",
    "Learner",
    "Method",
    "MethodConfig",
    "Percept",
    "Phase",
    "Policy",
    "RunConfig",
    "Spec",
    "Transition",
    "Trials",
]
