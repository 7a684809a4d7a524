"""How soon a default training reaches the return of release 0.1.0. Run on an idle machine."""

import math
from functools import cache, partial
from pathlib import Path
from statistics import median

import beliefrl
from benchmarks.common import (
    BELIEFRL,
    Finished,
    Results,
    execute,
    first_release,
    main,
    table,
)
from benchmarks.families import SUITE

SEEDS, TRIALS, LONG_TRIALS = range(3), 1024, {"Pendulum": 128, "Pulls": 512}
FAMILIES = {name: [f"benchmarks.families:{name}"] for name in (*SUITE, "Pulls")}
FAMILIES["Pendulum"] = ["gym:Pendulum-v1", "--vary", "g=2..15"]


def _train(out: Path, name: str, seed: int, *prefix: object) -> Finished:
    command = (*prefix, *BELIEFRL, "train", "varibad", *FAMILIES[name], "--seed", seed)
    return execute(*command, "--out", out, cache=out.with_suffix(".cache"))


def race(name: str, scratch: Path) -> Results:
    """The sides take turns, each with an empty compilation cache. All play the same tasks."""
    sides = {"then": first_release(scratch), "now": ()}
    runs = {
        (side, seed): _train(scratch / f"{side}{seed}", name, seed, *prefix)
        for seed in SEEDS
        for side, prefix in sides.items()
    }

    @cache
    def earned(side: str, seed: int, frames: int) -> float:
        run, trials = scratch / f"{side}{seed}", LONG_TRIALS.get(name, TRIALS)
        return beliefrl.evaluate(run, checkpoint=frames, trials=trials).trial_return

    ends = {key: run.evaluations()[-1][1] for key, run in runs.items()}
    goal = min(earned("then", seed, ends["then", seed]) for seed in SEEDS)
    results: Results = {side: [] for side in sides}
    for key, run in runs.items():
        reached = (t for t, frames, _ in run.evaluations() if earned(*key, frames) >= goal)
        results[key[0]].append(
            {
                "seconds": run.seconds,
                "frames": ends[key],
                "trial_return": earned(*key, ends[key]),
                "to_goal": next(reached, None),
            }
        )
    return results


def _to_goal(runs: list[Results]) -> float:
    return median(run["to_goal"] or math.inf for run in runs)


def _times(runs: list[Results]) -> str:
    short = sum(run["to_goal"] is None for run in runs)
    to_goal = [f"{_to_goal(runs):.0f} s"] * math.isfinite(_to_goal(runs))
    notes = to_goal + [f"{short} of {len(runs)} never"] * bool(short)
    return f"{median(run['seconds'] for run in runs):.0f} s ({'; '.join(notes)})"


def render(results: Results) -> str:
    rows, ratios, strict = [], [], []
    for name in filter(results.get, FAMILIES):
        sides = then, now = results[name]["then"], results[name]["now"]
        ratios.append(median(run["seconds"] for run in then) / _to_goal(now))
        strict.append(_to_goal(then) / _to_goal(now))
        rows.append(
            [
                name,
                *(", ".join(f"{run['trial_return']:.2f}" for run in side) for side in sides),
                *map(_times, sides),
                f"{ratios[-1]:.1f}×" if ratios[-1] else "",
            ]
        )
    header = ["Family", "Returns of 0.1.0", "Returns", "Time of 0.1.0", "Time", "Sooner"]
    least = f"the least {min(ratios):.1f}×" if min(ratios) else "not every family gets there"
    missing = [name for name in FAMILIES if name not in results]
    return (
        f"{table(header, rows)}\n\nThe median is {median(ratios):.1f}×, and {least}. "
        + f"Against 0.1.0's own time to the goal, the median is {median(strict):.1f}×."
        + f" Not measured: {', '.join(missing)}." * bool(missing)
    )


if __name__ == "__main__":
    main("sooner", {name: partial(race, name) for name in FAMILIES}, render, needed=["Arms"])
