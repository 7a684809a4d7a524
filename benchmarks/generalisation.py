"""Virtual trials against their controls, on the ring grid and the relay, at equal frames."""

from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np

from benchmarks import composition
from benchmarks.common import Results, lead, listed, main, study, table, with_margin

# Each method with virtual trials, and the one that differs from it only in having none.
CONTROLS = {
    "ring-grid": {"SDVT": "SDVT's control", "LDM": "LDM's control"},
    "relay": {"SDVT": "SD with dispersion", "LDM": "RL²"},
}
COMPOSITION = {
    "probe": "A probe names both legs",
    "spread at start": "Spread of rewards (0 to 10) across compositions, at a trial's start",
    "spread at end": "The same at its end",
    "new_pairs": "Imagined tasks that are no training pair",
}


def measure(env: str, scratch: Path) -> Results:
    """Each score as a list over seeds, by method."""
    results: Results = {}
    for outcome in study(env, scratch)[1]:
        method, scores = outcome["method"], {"seconds": outcome["seconds"]}
        for split in ("train", "test"):
            rows = [row for row in outcome["evaluation"]["classes"] if row["split"] == split]
            for score in ("episode_return", "final_success"):
                values, weights = ([row[key] for row in rows] for key in (score, "trials"))
                scores[f"{split} {score}"] = np.average(values, weights=weights)
        if (env, method) == ("relay", "SDVT"):
            scores |= composition.measure(*scratch.glob(f"runs/relay/sdvt*/seed-{outcome['seed']}"))
        for name, value in scores.items():
            results.setdefault(method, {}).setdefault(name, []).append(value)
    return results


def _comparison(env: str, runs: Results) -> str:
    rows = [
        [
            method,
            with_margin(run["train episode_return"]),
            f"{mean(run['train final_success']):.2f}",
            with_margin(run["test episode_return"]),
            f"{mean(run['test final_success']):.2f}",
            f"{max(run['seconds']):.0f} s",
        ]
        for method, run in runs.items()
    ]
    header = ["Training return", "Final success", "Held-out return", "Final success", "Slowest run"]
    return table([f"`{env}`", *header], rows)


def render(results: Results) -> str:
    leads = [
        [
            f"{method} on `{env}`",
            *(
                lead(*(results[env][x][f"test {score}"] for x in (method, control)), form)
                for score, form in (("episode_return", "+.1f"), ("final_success", "+.2f"))
            ),
        ]
        for env, pairs in CONTROLS.items()
        for method, control in pairs.items()
    ]
    sdvt = results["relay"]["SDVT"]
    figures = [[label, listed(sdvt[name], ".2f")] for name, label in COMPOSITION.items()]
    return "\n\n".join(
        [
            table(["Lead on its control", "In held-out return", "In final success"], leads),
            *(_comparison(env, results[env]) for env in CONTROLS),
            table(["SDVT's composition on `relay`", "Each seed"], figures),
        ]
    )


if __name__ == "__main__":
    main("generalisation", {env: partial(measure, env) for env in CONTROLS}, render)
