"""BIMRL's memories and modules on `associations`, against a GRU with as many parameters."""

from functools import partial
from pathlib import Path

import jax

import beliefrl
from beliefrl.deploy.agent import load_stepwise
from benchmarks.common import Results, lead, main, table, with_margin

SEEDS, TRIALS = range(5), 1024
# The agents without memories learn slowly, so they get more frames.
NO_MEMORIES = {"recall.episodic": False, "recall.hebbian": "none", "run.frames": 1_000_000}
NO_MEMORIES |= {"core.modules": 8, "core.module_size": 8, "ppo.learning_rate": 2e-3}
AGENTS = {
    "gru": ("A GRU", NO_MEMORIES),
    "modules": ("8 modules, 4 active", NO_MEMORIES | {"core.cell": "modular", "core.active": 4}),
    "outcomes": ("Memories of outcomes (the default here)", {}),
    "outputs": ("Memories of outputs", {"recall.holds": "output", "run.frames": 1_000_000}),
}


def measure(name: str, scratch: Path) -> Results:
    quiet, returns = {"calibrate": False, "progress": False}, []
    settings = AGENTS[name][1] | {"run.evaluations": 1}
    for seed in SEEDS:
        out = scratch / str(seed)
        run = beliefrl.train("bimrl", "associations", out=out, seed=seed, config=settings, **quiet)
        returns.append(beliefrl.evaluate(run, trials=TRIALS).episode_returns[1])
    trained = jax.tree.leaves(load_stepwise(run, None, None).policy.ppo_params)
    return {"returns": returns, "frames": run.frames, "parameters": sum(x.size for x in trained)}


def render(results: Results) -> str:
    rows = [
        [
            label,
            f"{results[name]['parameters']:,}",
            f"{round(results[name]['frames'], -4):,}",
            with_margin(returns := results[name]["returns"], ".2f"),
            "" if name == "gru" else lead(returns, results["gru"]["returns"], "+.2f"),
        ]
        for name, (label, _) in AGENTS.items()
    ]
    header = [
        "Control level",
        "Parameters",
        "Frames",
        "Right in episode 2, of 8",
        "Lead on the GRU",
    ]
    return table(header, rows)


if __name__ == "__main__":
    main("recall", {name: partial(measure, name) for name in AGENTS}, render)
