"""What a frame costs the default as trials get longer. Run on an idle Linux machine."""

import time
from pathlib import Path

import jax
import numpy as np

from beliefrl.compiling import compile_program
from beliefrl.core.collector import Request
from beliefrl.training.setup import plan
from benchmarks.common import Results, main, table
from benchmarks.families.cue import Cue

STEPS, FRAMES = (100, 1000, 10_000), 600_000
FAMILIES = {
    "real observations": lambda steps: (Cue(noise_steps=steps - 2), {}),
    "10 arms": lambda steps: ("bandit", {"env.arms": 10, "env.pulls": steps}),
}


def _measure(env: object, settings: dict[str, int]) -> Results:
    setup = plan("varibad", env, "default", 0, settings)
    learner, count = setup.learner, setup.config.run.trials_per_iteration
    state = learner.lengthened(learner.init(np.random.default_rng(0)), learner.spec.trial_steps)
    request = Request(np.zeros(2, np.uint32), "train", np.zeros(count, np.int32), False)
    trials, key = setup.collector.collect(state.policy, request), jax.random.key(0)
    state = jax.block_until_ready(compile_program(learner.measure)(state, trials, key)[0])
    update = compile_program(learner.update, donate_argnums=0).lower(state, trials, key).compile()
    frames, started = 0, time.process_time()
    while frames < FRAMES:
        trials = setup.collector.collect(state.policy, request)
        state, frames = (
            jax.block_until_ready(update(state, trials, key)[0]),
            frames + trials.valid.size,
        )
    held = update.memory_analysis().temp_size_in_bytes + sum(
        x.nbytes for x in jax.tree.leaves(trials)
    )
    return {
        "memory": setup.config.encoder.cell,
        "microseconds": 1e6 * (time.process_time() - started) / frames,
        "kilobytes": held / trials.valid.size / 1e3,
    }


def costs(scratch: Path) -> Results:
    return {name: [_measure(*family(n)) for n in STEPS] for name, family in FAMILIES.items()}


def render(results: Results) -> str:
    rows = [
        [
            name,
            f"{steps:,}",
            f"`{x['memory']}`",
            f"{x['microseconds']:.1f}",
            f"{x['kilobytes']:.1f}",
        ]
        for name, found in results["costs"].items()
        for steps, x in zip(STEPS, found, strict=True)
    ]
    return table(["Family", "Steps in a trial", "Memory", "µs a frame", "kB a frame"], rows)


if __name__ == "__main__":
    main("lengths", {"costs": costs}, render)
