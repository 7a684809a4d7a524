"""Builds, solves and exports a model with 16 bits beside `reset`, from untrained networks.

They are the worst case: they reach nearly every code, and spread each row over all its draws.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from gymnasium import spaces

from beliefrl.distillation.controller import Blueprint
from beliefrl.distillation.learner import Student
from beliefrl.distillation.unrolling import network_model
from beliefrl.envs.spec import Spec, describe_actions, describe_observations
from beliefrl.methods.registry import built_in
from beliefrl.settings.tree import override
from beliefrl.verify import files, solving, storm
from beliefrl.verify.labels import Labels
from beliefrl.verify.properties import parse_property

spec = Spec(
    observation_space=describe_observations(spaces.Box(-1, 1, (8,))),
    action_space=describe_actions(spaces.Box(-1, 1, (2,))),
    episodes_per_trial=1,
    max_episode_steps=1000,
    task_size=0,
)
labels = Labels(expressions={f"l{i}": f"obs[{i}] > 0" for i in range(6)})
config = override(
    built_in("distill")["vae"].defaults(spec), {"latent.bits": 9, "latent.actions": 5}
)
objective = built_in("distill")["vae"].objective(Blueprint(config, spec, labels))
student = Student(np.random.default_rng(0), objective, None)
# Episodes last about 150 steps, so the chain mixes slowly.
last = student.model["transition"].of_labels.layers[-1]
object.__setattr__(last, "bias", last.bias.at[-1].set(-5))

moments, folder = [time.monotonic()], Path(sys.argv[1])
model = network_model(student, objective, np.arange(8), (-1, 1))
moments.append(time.monotonic())
asked = [parse_property('P=? [F "l0" & "l1" & "l2" & "l3" & "l4" & "l5"]', labels.names)]
own, value = solving.probability(model.chain, asked[0]), solving.returns(model.chain)[0]
moments.append(time.monotonic())
assert model.decisions is not None
files.write_model(model.chain, folder, "chain")
files.write_model(model.decisions, folder, "mdp")
moments.append(time.monotonic())
(by_storm,) = storm.probabilities(folder, "chain", asked)
moments.append(time.monotonic())
assert abs(own - by_storm) < 1e-6 and np.isfinite(value)
stages = dict(zip(("build", "solve", "export", "storm"), np.diff(moments).tolist(), strict=True))
print(
    json.dumps(
        {"states": model.chain.states, "transitions": model.decisions.transitions.nnz} | stages
    )
)
