"""BIMRL on MiniGrid: success on new layouts, and what its parts add."""

import json
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np

from beliefrl.store.metrics import read_columns
from benchmarks.common import (
    BELIEFRL,
    Results,
    execute,
    lead,
    listed,
    main,
    side_by_side,
    table,
    with_margin,
)

SEEDS, TRIALS, FRAMES = range(3), 128, 300_000
N2, N4, N6, KEY, MEMORY = (
    "MultiRoom-N2-S4-v0",
    "MultiRoom-N4-S5-v1",
    "MultiRoom-N6-v0",
    "KeyCorridorS3R1-v0",
    "MemoryS7-v0",
)
VARIANTS = {
    "The default: BeBold's bonus alone": (),
    "Every part (`--preset full`)": ("--preset", "full"),
    "The default with curiosity": ("--bonus.kind", "curiosity"),
    "The default with attention vision": ("--policy.vision", "attention"),
}


def run(out: Path, cores: list[int], method: str, name: str, *flags: object) -> Results:
    env = f"minigrid:MiniGrid-{name}"
    trained = execute(
        *BELIEFRL, "train", method, env, "--no-calibrate", "--out", out, *flags, cores=cores
    )
    asked = ("--json", "--trials", TRIALS)
    found = json.loads(execute(*BELIEFRL, "evaluate", out, *asked, cores=cores).lines[-1][1])
    metrics = read_columns(out / "metrics.csv")
    return {
        "successes": found["episode_successes"],
        "training_return": np.average(
            metrics["train/return"], weights=np.diff(metrics["frames"], prepend=0)
        ),
        "frames": metrics["frames"][-1],
        "seconds": trained.seconds,
        "peak_gb": trained.peak_gb,
    }


def seeds(scratch: Path, *jobs: tuple[object, ...]) -> list[list[Results]]:
    """For each (method, environment, flags), a result for each seed."""

    def one(job: tuple[int, int], cores: list[int]) -> Results:
        return run(scratch / str(job), cores, *jobs[job[0]], "--seed", job[1])

    done = side_by_side(one, [(index, seed) for seed in SEEDS for index in range(len(jobs))])
    return [done[index :: len(jobs)] for index in range(len(jobs))]


def easy(scratch: Path) -> Results:
    jobs = (("bimrl", N2), ("bimrl", MEMORY, "--max-episode-steps", 30))
    return dict(zip((N2, MEMORY), seeds(scratch, *jobs), strict=True))


def six_rooms(scratch: Path) -> list[Results]:
    return seeds(scratch, ("bimrl", N6))[0]


def sparse(name: str, frames: int, scratch: Path) -> Results:
    methods = ("bimrl", "varibad")
    jobs = [(method, name, "--frames", frames) for method in methods]
    return dict(zip(methods, seeds(scratch, *jobs), strict=True))


def variants(scratch: Path) -> Results:
    jobs = [("bimrl", N4, "--frames", FRAMES, *flags) for flags in VARIANTS.values()]
    return dict(zip(VARIANTS, seeds(scratch, *jobs), strict=True))


def paper(scratch: Path) -> Results:
    """On one core, beside the same with the published bonus swapped for ours."""
    flags = ("--preset", "paper+reduced", "--frames", FRAMES)
    ours = ("--bonus.kind", "bebold", "--bonus.raw-units", "false", "--bonus.weight", 1)
    jobs = {"published": flags, "bebold": (*flags, *ours)}
    done = side_by_side(lambda x, cores: run(scratch / x, cores, "bimrl", N4, *jobs[x]), jobs)
    return dict(zip(jobs, done, strict=True))


def _success(runs: list[Results], first: int = 0) -> list[float]:
    return [mean(x["successes"][first:]) for x in runs]


def _figures(results: Results) -> str:
    def row(name: str, runs: list[Results], first: int = 0) -> list[str]:
        frames, minutes = max(x["frames"] for x in runs), max(x["seconds"] for x in runs) / 60
        successes = listed(_success(runs, first), ".2f")
        return [name, successes, f"{round(frames, -4):,.0f}", f"{minutes:.1f} min"]

    memory, paper = results["easy"][MEMORY], results["paper"]
    rows = [row(N2, results["easy"][N2])]
    for name, runs in ((N4, results["rooms"]), (KEY, results["keys"])):
        rows += [row(name, runs["bimrl"]), row("VariBAD there, with no bonus", runs["varibad"])]
    rows += [
        row(f"{N6}, with no preset", results["six_rooms"]),
        row(f"{MEMORY} at 30 steps, episodes 2 to 4", memory, 1),
        ["Episode 1 there", listed([x["successes"][0] for x in memory], ".2f"), "", ""],
        row(
            f"`--preset paper+reduced` on {N4}, in {paper['published']['peak_gb']:.1f} GB",
            [paper["published"]],
        ),
        row("The same with BeBold", [paper["bebold"]]),
    ]
    return table(["On new layouts", "Success, each seed", "Frames", "Slowest"], rows)


def _variants(runs: Results) -> str:
    returns = {name: [x["training_return"] for x in runs[name]] for name in VARIANTS}
    default, rows = next(iter(VARIANTS)), []
    for name, values in returns.items():
        change = lead(values, returns[default], "+.2f")
        minutes = max(x["seconds"] for x in runs[name]) / 60
        scores = (listed(_success(runs[name]), ".2f"), with_margin(values, ".2f"))
        rows.append([name, *scores, change * (name != default), f"{minutes:.1f} min"])
    header = ["Success, each seed", "Mean return in training", "Change (95% interval)", "Slowest"]
    return table([f"{N4}, {FRAMES:,} frames", *header], rows)


def render(results: Results) -> str:
    return f"{_figures(results)}\n\n{_variants(results['variants'])}"


if __name__ == "__main__":
    parts = {"easy": easy, "rooms": partial(sparse, N4, 400_000)}
    parts |= {"keys": partial(sparse, KEY, 250_000), "six_rooms": six_rooms, "paper": paper}
    main("mazes", parts | {"variants": variants}, render)
