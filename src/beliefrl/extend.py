"""What a part or a method outside the package is built from."""

from beliefrl.belief.model import BeliefBatch, LossTerm
from beliefrl.core.method import Learner, Method, MethodConfig, Phase, RunConfig
from beliefrl.core.policy import Belief, Percept, Policy
from beliefrl.core.trials import Transition, Trials
from beliefrl.envs.spec import Spec
from beliefrl.methods.extending import with_parts
from beliefrl.nets.gru import GRU
from beliefrl.nets.layers import MLP, Linear
from beliefrl.nets.observations import ObservationEncoder
from beliefrl.nets.parts import Sizes
from beliefrl.nets.sequences import SequenceModel

__all__ = [
    "GRU",
    "MLP",
    "Belief",
    "BeliefBatch",
    "Learner",
    "Linear",
    "LossTerm",
    "Method",
    "MethodConfig",
    "ObservationEncoder",
    "Percept",
    "Phase",
    "Policy",
    "RunConfig",
    "SequenceModel",
    "Sizes",
    "Spec",
    "Transition",
    "Trials",
    "with_parts",
]
