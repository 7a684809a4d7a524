"""MQL on cheetah-vel, and its adaptation to tasks outside the training range."""

import dataclasses
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np

import beliefrl
from beliefrl.envs.host.locomotion import CheetahVel
from beliefrl.envs.host.vary import Varied
from beliefrl.store.metrics import read_columns
from benchmarks.common import (
    CORES,
    Results,
    main,
    stored,
    table,
    train_and_evaluate,
    with_margin,
)

SEEDS, TASKS, GOAL = range(5), 16, -100
UNCHECKED = {"noise": 0, "validation_trials": 0}
NEW_SPEEDS = {"backwards": (-1, 0), "faster": (3, 4)}
ROWS = {
    ("gravity", "heavier"): "Pendulum: gravity 2 to 8, then 11 to 14",
    ("gravity", "heavier, unchecked"): "The same with no noise and no validation",
    ("cheetah", "backwards"): "cheetah-vel: speeds 0 to 3, then −1 to 0",
    ("cheetah", "backwards, unchecked"): "cheetah-vel, −1 to 0, with no noise and no validation",
    ("cheetah", "faster"): "cheetah-vel: speeds 0 to 3, then 3 to 4",
    ("cheetah", "faster, unchecked"): "cheetah-vel, 3 to 4, with no noise and no validation",
}


def _adapted(run: Path, name: str, env: object) -> Results:
    def gain(settings: Results) -> Results:
        found = beliefrl.evaluate(
            run, env=env, adapt=True, trials=TASKS, config={"adapt": settings}
        )
        return dataclasses.asdict(found.adaptation) | {"after": found.trial_return}

    return {name: gain({}), f"{name}, unchecked": gain(UNCHECKED)}


def cheetah(seed: int, scratch: Path) -> Results:
    out = scratch / "run"
    found = train_and_evaluate(out, "mql", "cheetah-vel", "--seed", seed, cores=CORES, trials=256)
    columns = read_columns(out / "metrics.csv")
    evaluated = np.isfinite(columns["eval/return"])
    found["curve"] = np.column_stack([columns["frames"], columns["eval/return"] / 2])[
        evaluated
    ].tolist()
    for name, speeds in NEW_SPEEDS.items():
        found |= _adapted(out, name, CheetahVel(speeds=speeds))
    return found


def gravity(seed: int, scratch: Path) -> Results:
    out, flags = scratch / "run", ("--vary", "g=2..8", "--seed", seed)
    found = train_and_evaluate(out, "mql", "gym:Pendulum-v1", *flags, cores=CORES, trials=64)
    return found | _adapted(out, "heavier", Varied("Pendulum-v1", ("g=11..14",)).family())


def _frames_to(goal: float, runs: list[Results]) -> str:
    firsts = [next((frames for frames, x in run["curve"] if x >= goal), None) for run in runs]
    return "; ".join("never" if frames is None else f"{frames:,.0f}" for frames in firsts)


def _returns(runs: list[Results]) -> tuple[float, str]:
    each = [run["trial_return"] / 2 for run in runs]
    return median(each), f"median {median(each):.0f} ({', '.join(f'{x:.0f}' for x in each)})"


def render(results: Results) -> str:
    def measured(part: str) -> list[Results]:
        return [results[name] for seed in SEEDS if (name := f"{part}{seed}") in results]

    runs = measured("cheetah")
    theirs = stored("untuned")["cheetah"]
    (_, ours), (level, varibad) = _returns(runs), _returns(theirs)
    minutes = max(run["seconds"] for run in runs) / 60
    figures = [
        [
            f"MQL on cheetah-vel after {runs[0]['frames']:,} frames",
            f"{ours} an episode, in {minutes:.1f} min",
        ],
        [f"VariBAD after {theirs[0]['frames']:,} frames", varibad],
        ["MQL's frames to VariBAD's median", _frames_to(level, runs)],
        ["MQL's frames to −100", _frames_to(GOAL, runs)],
    ]
    rows = []
    for (part, name), label in ROWS.items():
        if not (found := [run[name] for run in measured(part) if name in run]):
            continue
        gains = (
            "{:+.0f} ({:+.0f} to {:+.0f})".format(x["gain"], *x["gain_interval"]) for x in found
        )
        before = f"{mean(x['before'] for x in found):.0f}"
        average = with_margin([x["gain"] for x in found], ".0f") if len(found) > 1 else ""
        rows.append([label, before, average, "; ".join(gains)])
    header = ["Trial return on new tasks", "Before", "Mean gain", "Gain of each seed"]
    return table(["Figure", "Measured"], figures) + "\n\n" + table(header, rows)


if __name__ == "__main__":
    parts = {f"{f.__name__}{seed}": partial(f, seed) for f in (cheetah, gravity) for seed in SEEDS}
    main("mql", parts, render, needed=["cheetah0", "gravity0"])
