"""Load a file of semicircle logs as training does, and give every step its belief."""

import sys

import jax
import numpy as np

from beliefrl.agents.relabelling import memories
from beliefrl.compiling import compile_program
from beliefrl.training.setup import plan

_BATCH = 512

if __name__ == "__main__":
    setup = plan("borel", "semicircle", "default", 0, {"data.judge": False}, data=sys.argv[1])
    source, policy = setup.offline.training, setup.learner.init(np.random.default_rng(0)).policy
    believe = compile_program(lambda policy, trials: policy.belief(memories(policy, trials)[1]))
    steps = 0
    for start in range(0, len(source), _BATCH):
        trials = source.in_order(start, _BATCH)
        beliefs = jax.device_get(believe(policy, trials))
        done = np.isfinite(beliefs.mean + beliefs.std).all(axis=-1) & trials.valid
        steps += done[: len(source) - start].sum()
    print(steps)
