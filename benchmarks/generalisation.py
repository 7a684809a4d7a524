"""Five methods on the relay and the ring grid, at equal frames. Run on an idle Linux machine."""

import json
import sys
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
from scipy import stats

from benchmarks.common import BELIEFRL, Results, execute, main, side_by_side, table, verdict

SEEDS = range(5)
METHODS = {
    "SDVT": ("sdvt",),
    "SD": ("sdvt", "--preset", "sd"),
    "SD with dispersion": ("sdvt", "--virtual.final-ratio", 0),
    "LDM": ("ldm",),
    "VariBAD": ("varibad",),
    "RL²": ("rl2",),
}
ENVS = ("relay", "ring-grid")
# Each method with virtual trials, and the one that differs from it only in having none.
CONTROLS = {"SDVT": "SD with dispersion", "LDM": "RL²"}


def measure(env: str, scratch: Path) -> Results:
    def run(job: tuple[str, int], cores: list[int]) -> Results:
        (method, *flags), out = METHODS[job[0]], scratch / "{}{}".format(*job)
        asked = (method, env, "--out", out, "--seed", job[1], *flags)
        result = {"seconds": execute(*BELIEFRL, "train", *asked, cores=cores).seconds}
        # Neither family has noise of its own, so the fewest trials say all: one on each task.
        asked = (out, "--json", "--split", "both", "--trials", 27 if env == "ring-grid" else 8)
        found = json.loads(execute(*BELIEFRL, "evaluate", *asked, cores=cores).lines[-1][1])
        for split in ("train", "test"):
            rows = [row for row in found["classes"] if row["split"] == split]
            for score in ("episode_return", "final_success"):
                values, weights = ([row[key] for row in rows] for key in (score, "trials"))
                result[f"{split} {score}"] = np.average(values, weights=weights)
        if env == "relay" and job[0] == "SDVT":
            probed = execute(sys.executable, "-m", "benchmarks.composition", out, cores=cores)
            result |= json.loads(probed.lines[-1][1])
        print(*job, result, flush=True)
        return result

    jobs = [(method, seed) for method in METHODS for seed in SEEDS]
    runs = dict(zip(jobs, side_by_side(run, jobs), strict=True))
    return {
        method: {key: [runs[method, seed][key] for seed in SEEDS] for key in runs[method, 0]}
        for method in METHODS
    }


def _with_margin(values: list[float]) -> str:
    return f"{mean(values):.1f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.1f}"


def _lead(runs: Results, method: str, other: str) -> tuple[str, bool]:
    """In held-out return, with Welch's 95% interval."""
    one, two = (runs[name]["test episode_return"] for name in (method, other))
    low, high = stats.ttest_ind(one, two, equal_var=False).confidence_interval()
    return f"{mean(one) - mean(two):+.1f} ({low:+.1f} to {high:+.1f})", bool(low > 0)


def _comparison(env: str, runs: Results) -> str:
    rows = [
        [
            method,
            _with_margin(run["train episode_return"]),
            f"{mean(run['train final_success']):.2f}",
            _with_margin(run["test episode_return"]),
            f"{mean(run['test final_success']):.2f}",
            f"{max(run['seconds']):.0f} s",
        ]
        for method, run in runs.items()
    ]
    header = ["Training return", "Final success", "Held-out return", "Final success", "Slowest run"]
    return table([f"`{env}`", *header], rows)


def render(results: Results) -> str:
    leads, ahead = [], []
    for env in ENVS:
        for method, control in CONTROLS.items():
            (text, clear), own = (_lead(results[env], method, x) for x in ("VariBAD", control))
            leads.append([f"{method} on `{env}`", text, f"{own[0]} on {control}"])
            ahead += [f"{method} on `{env}`"] * clear
    sdvt = results["relay"]["SDVT"]

    def by_seed(key: str) -> str:
        return f"{mean(sdvt[key]):.2f} ({', '.join(f'{value:.2f}' for value in sdvt[key])})"

    solved = mean(sdvt["train final_success"]) >= 0.9 and max(sdvt["seconds"]) <= 300
    figures = [
        ["Final success, training tasks", by_seed("train final_success"), "≥ 0.9 in 5 min", solved],
        ["Probe names both legs", by_seed("probe"), "≥ 0.9", mean(sdvt["probe"]) >= 0.9],
        *(
            [
                f"Spread of rewards (0 to 10) across compositions, at a trial's {when}",
                by_seed(f"spread at {when}"),
                "they vary: > 0.1",
                min(sdvt[f"spread at {when}"]) > 0.1,
            ]
            for when in ("start", "end")
        ),
        ["Imagined tasks that are no training pair", by_seed("new_pairs"), "", None],
        ["Clearly ahead of VariBAD", ", ".join(ahead) or "none", "at least one", bool(ahead)],
    ]
    figures = [[*row, "" if met is None else verdict(met)] for *row, met in figures]
    return "\n\n".join(
        [
            *(_comparison(env, results[env]) for env in ENVS),
            table(["Lead in held-out return", "On VariBAD", "On its control"], leads),
            table(["Figure", "Measured (seeds)", "Target", ""], figures),
        ]
    )


if __name__ == "__main__":
    main("generalisation", {env: partial(measure, env) for env in ENVS}, render)
