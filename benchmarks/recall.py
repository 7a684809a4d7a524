"""BIMRL's memories and modules on `associations`, against a GRU with as many parameters."""

from functools import partial
from pathlib import Path

import jax

import beliefrl
from beliefrl.deploy.agent import load_stepwise
from beliefrl.envs.compiled.associations import Associations
from benchmarks.common import Results, lead, main, table, with_margin

SEEDS, TRIALS = range(5), 1024
# The agents without memories learn slowly, so they get more frames.
NO_MEMORIES = {"recall.episodic": False, "recall.hebbian": "none", "run.frames": 1_000_000}
NO_MEMORIES |= {"core.modules": 8, "core.module_size": 8, "ppo.learning_rate": 2e-3}
PAUSES = (10, 100)
PAUSED = {"env.cues": 2, "env.pause": PAUSES[0], "run.trials_per_iteration": 64}
PAUSED |= {"core.previous_embedding": 16}
AGENTS = {
    "gru": ("A GRU", NO_MEMORIES),
    "modules": ("8 modules, 4 active", NO_MEMORIES | {"core.cell": "modular", "core.active": 4}),
    "outcomes": ("Memories of outcomes (the default here)", {}),
    "outputs": ("Memories of outputs", {"recall.holds": "output", "run.frames": 1_000_000}),
}


def _runs(settings: Results, scratch: Path) -> list[beliefrl.Run]:
    asked = {"config": settings | {"run.evaluations": 1}, "calibrate": False, "progress": False}
    return [
        beliefrl.train("bimrl", "associations", out=scratch / str(seed), seed=seed, **asked)
        for seed in SEEDS
    ]


def _recalled(runs: list[beliefrl.Run], env: Associations | None = None) -> list[float]:
    return [beliefrl.evaluate(run, env=env, trials=TRIALS).episode_returns[1] for run in runs]


def measure(name: str, scratch: Path) -> Results:
    runs = _runs(AGENTS[name][1], scratch)
    trained = jax.tree.leaves(load_stepwise(runs[0], None, None).policy.ppo_params)
    size = sum(x.size for x in trained)
    return {"returns": _recalled(runs), "frames": runs[0].frames, "parameters": size}


def paused(name: str, scratch: Path) -> list[list[float]]:
    """Modules that sleep through a pause should outlast a GRU when it grows."""
    runs = _runs(AGENTS[name][1] | PAUSED, scratch)
    return [_recalled(runs, Associations(cues=2, pause=pause)) for pause in PAUSES]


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
    pauses = [
        [pause, with_margin(gru, ".2f"), with_margin(modules, ".2f"), lead(modules, gru, "+.2f")]
        for pause, gru, modules in zip(
            PAUSES, results["paused_gru"], results["paused_modules"], strict=True
        )
    ]
    title = f"Steps of pause; trained with {PAUSES[0]}"
    both = [title, "A GRU: right in episode 2, of 2", "Modules", "Their lead"]
    return f"{table(header, rows)}\n\n{table(both, pauses)}"


if __name__ == "__main__":
    parts = {name: partial(measure, name) for name in AGENTS}
    parts |= {f"paused_{name}": partial(paused, name) for name in ("gru", "modules")}
    main("recall", parts, render)
