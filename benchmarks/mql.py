"""MQL on cheetah-vel, and its adaptation to tasks outside the training range."""

import dataclasses
import json
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np

import beliefrl
from beliefrl.envs.host.locomotion import CheetahVel
from beliefrl.envs.host.vary import Varied
from beliefrl.store.metrics import read_columns
from benchmarks.common import CORES, ROOT, Results, main, table, train_and_evaluate, verdict

SEEDS, TASKS, GOAL = range(3), 16, -100
NEW_SPEEDS = {"backwards": (-1, 0), "faster": (3, 4)}
ROWS = {
    ("gravity", "heavier"): "Pendulum: gravity 2 to 8, then 11 to 14",
    ("gravity", "no replay"): "The same without updates on the replay",
    ("cheetah", "backwards"): "cheetah-vel: speeds 0 to 3, then −1 to 0",
    ("cheetah", "faster"): "cheetah-vel: speeds 0 to 3, then 3 to 4",
}


def _adapted(run: Path, env: object, **settings: object) -> Results:
    found = beliefrl.evaluate(run, env=env, adapt=True, trials=TASKS, config={"adapt": settings})
    return dataclasses.asdict(found.adaptation) | {"after": found.trial_return}


def cheetah(seed: int, scratch: Path) -> Results:
    out = scratch / "run"
    found = train_and_evaluate(out, "mql", "cheetah-vel", "--seed", seed, cores=CORES, trials=256)
    columns = read_columns(out / "metrics.csv")
    evaluated = np.isfinite(columns["eval/return"])
    found["curve"] = np.column_stack([columns["frames"], columns["eval/return"] / 2])[
        evaluated
    ].tolist()
    return found | {name: _adapted(out, CheetahVel(speeds=x)) for name, x in NEW_SPEEDS.items()}


def gravity(seed: int, scratch: Path) -> Results:
    out, flags = scratch / "run", ("--vary", "g=2..8", "--seed", seed)
    found = train_and_evaluate(out, "mql", "gym:Pendulum-v1", *flags, cores=CORES, trials=64)
    heavier = Varied("Pendulum-v1", ("g=11..14",)).family()
    return found | {
        "heavier": _adapted(out, heavier),
        "no replay": _adapted(out, heavier, old_updates=0),
    }


def _frames_to(goal: float, runs: list[Results]) -> str:
    firsts = [next((frames for frames, x in run["curve"] if x >= goal), None) for run in runs]
    return "; ".join("never" if frames is None else f"{frames:,.0f}" for frames in firsts)


def _returns(runs: list[Results]) -> tuple[float, str]:
    each = [run["trial_return"] / 2 for run in runs]
    return median(each), f"median {median(each):.0f} ({', '.join(f'{x:.0f}' for x in each)})"


def render(results: Results) -> str:
    runs = [results[f"cheetah{seed}"] for seed in SEEDS]
    theirs = json.loads((ROOT / "benchmarks" / "results" / "untuned.json").read_text())["cheetah"]
    (middle, ours), (level, varibad) = _returns(runs), _returns(theirs)
    minutes = max(run["seconds"] for run in runs) / 60
    figures = [
        [
            f"MQL on cheetah-vel after {runs[0]['frames']:,} frames",
            f"{ours} an episode, in {minutes:.1f} min",
            "≥ −100 in 30 min",
            verdict(middle >= GOAL and minutes <= 30),
        ],
        [f"VariBAD after {theirs[0]['frames']:,} frames", varibad, "", ""],
        ["MQL's frames to VariBAD's median", _frames_to(level, runs), "", ""],
        ["MQL's frames to −100", _frames_to(GOAL, runs), "", ""],
    ]
    rows = []
    for (part, name), label in ROWS.items():
        found = [results[f"{part}{seed}"][name] for seed in SEEDS]
        gains = (
            "{:+.0f} ({:+.0f} to {:+.0f})".format(x["gain"], *x["gain_interval"]) for x in found
        )
        means = (f"{mean(x[key] for x in found):.0f}" for key in ("before", "after"))
        rows.append([label, *means, "; ".join(gains)])
    header = ["Trial return on new tasks", "Before", "After", "Gain of each seed (95% interval)"]
    return table(["Figure", "Measured", "Target", ""], figures) + "\n\n" + table(header, rows)


if __name__ == "__main__":
    parts = {f"{f.__name__}{seed}": partial(f, seed) for f in (cheetah, gravity) for seed in SEEDS}
    main("mql", parts, render)
