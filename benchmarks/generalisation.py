"""Six agents on the relay and the ring grid, at equal frames. Run on an idle Linux machine."""

from pathlib import Path
from statistics import mean

import numpy as np
from scipy import stats

from benchmarks import composition
from benchmarks.common import Results, main, study, table, verdict

ENVS = ("relay", "ring-grid")
# Each method with virtual trials, and the one that differs from it only in having none.
CONTROLS = {"SDVT": "SD with dispersion", "LDM": "RL²"}


def measure(scratch: Path) -> Results:
    """Each score as a list over seeds, by environment and then by method."""
    results: Results = {env: {} for env in ENVS}
    for outcome in study("generalisation", scratch)[1]:
        env, method, scores = outcome["env"], outcome["method"], {"seconds": outcome["seconds"]}
        for split in ("train", "test"):
            rows = [row for row in outcome["evaluation"]["classes"] if row["split"] == split]
            for score in ("episode_return", "final_success"):
                values, weights = ([row[key] for row in rows] for key in (score, "trials"))
                scores[f"{split} {score}"] = np.average(values, weights=weights)
        if (env, method) == ("relay", "SDVT"):
            scores |= composition.measure(*scratch.glob(f"runs/relay/sdvt*/seed-{outcome['seed']}"))
        for name, value in scores.items():
            results[env].setdefault(method, {}).setdefault(name, []).append(value)
    return results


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
    main("generalisation", {"runs": measure}, lambda results: render(results["runs"]))
