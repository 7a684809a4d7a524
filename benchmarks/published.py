"""Other people's tables, with the default settings. Run on an idle Linux machine."""

import json
import tomllib
from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks import classical
from benchmarks.common import BELIEFRL, STUDIES, Results, execute, main, table

SEEDS = range(3)
# The published figures are third parties' transcriptions, or were read from plots.
POPGYM = {
    "Autoencode": (-0.283, -0.283),
    "Battleship": (-0.320, -0.226),
    "Concentration": (-0.039, 0.253),
    "CountRecall": (0.177, 0.509),
    "HigherLower": (0.529, 0.529),
    "MineSweeper": (0.693, 0.693),
    "MultiarmedBandit": (0.619, 0.631),
    "NoisyPositionOnlyCartPole": (0.995, 0.995),
    "NoisyPositionOnlyPendulum": (0.894, 0.894),
    "PositionOnlyCartPole": (1.0, 1.0),
    "PositionOnlyPendulum": (0.913, 0.913),
    "RepeatFirst": (1.0, 1.0),
    "RepeatPrevious": (1.0, 1.0),
}
"""Its GRU's return, and that of the best of its 13 models."""
ROWS = {
    ("bandits", "10 arms"): ("Bandit, 10 arms, 100 pulls", "83.5 (RL², SNAIL)"),
    ("bandits", "50 arms"): ("Bandit, 50 arms, 500 pulls", "442.6 (SNAIL)"),
    ("random_mdps", "10 episodes"): ("Random MDPs, 10 episodes", "159.1 (SNAIL)"),
    ("random_mdps", "100 episodes"): ("Random MDPs, 100 episodes", "1,953 (SNAIL)"),
    ("key_door", "key-door"): ("Dark Key-to-Door", "about 39 (AMAGO, 22M frames)"),
    ("long_cue", "cue"): ("A cue, then 1,000 steps of noise (1 is perfect)", ""),
    ("wind", "wind"): ("`wind`, with `--preset none`", "61 (recurrent off-policy)"),
    ("cheetah", "cheetah-vel"): (
        "`cheetah-vel`, an episode, with `rl2-off-policy`",
        "about −19 (AMAGO) to −51 (RL²), with far more frames",
    ),
}


def studied(name: str, seed: int | None, scratch: Path) -> list[Results]:
    """Runs a study file, or only one of its seeds."""
    file = STUDIES / f"{name}.toml"
    if seed is not None:
        seeds = f"seeds = {tomllib.loads(text := file.read_text())['seeds']}"
        (file := scratch / file.name).write_text(text.replace(seeds, f"seeds = [{seed}]"))
    execute(*BELIEFRL, "study", file, "--out", scratch / "study")
    outcomes = json.loads((scratch / "study" / "results.json").read_text())["outcomes"]
    return [
        {key: x[key] for key in ("env", "method", "seed", "frames", "seconds")}
        | {"return": x["evaluation"]["trial_return"]}
        | {"random": x["evaluation"]["references"]["random"]}
        for x in outcomes
    ]


def baselines(scratch: Path) -> Results:
    found = {}
    for arms, pulls in ((10, 100), (50, 500)):
        play = partial(classical.bandit, arms, pulls, trials=2_000_000 // pulls)
        found[f"{arms} arms"] = {x: play(x).mean() for x in ("Gittins", "Thompson")}
    for episodes in (10, 100):
        rules = ("posterior sampling", "optimistic mean")
        found[f"{episodes} episodes"] = {x: classical.random_mdp(episodes, x).mean() for x in rules}
    return found


def _runs(results: Results, name: str) -> list[Results]:
    parts = (name, *(f"{name}{seed}" for seed in SEEDS))
    return [run for part in parts for run in results.get(part, [])]


def _returns(runs: list[Results], digits: int) -> str:
    values = [run["return"] for run in sorted(runs, key=lambda run: run["seed"])]
    each = f" ({', '.join(f'{x:.{digits}f}' for x in values)})" * (len(values) > 1)
    return f"{mean(values):,.{digits}f}{each}"


def _cost(runs: list[Results]) -> list[str]:
    frames, seconds = (max(run[key] for run in runs) for key in ("frames", "seconds"))
    return [f"{frames / 1e6:.1f}M", f"{seconds / 60:.1f} min"]


def _tables(results: Results) -> str:
    rows = []
    for (part, env), (label, published) in ROWS.items():
        runs = [x for x in _runs(results, part) if x["env"] == env]
        if env == "cheetah-vel":
            runs = [x | {"return": x["return"] / 2} for x in runs]
        known = results["baselines"].get(env, {})
        theirs = [published, ", ".join(f"{x:,.1f} ({name})" for name, x in known.items())]
        if runs:
            rows.append([label, _returns(runs, 2 if env == "cue" else 1), *_cost(runs), *theirs])
    header = [
        "Family",
        "Ours (seeds)",
        "Frames",
        "Time",
        "Best published",
        "Classical, on our tasks",
    ]
    return table(header, rows)


def _popgym(results: Results) -> str:
    found, rows, means = _runs(results, "popgym"), [], []
    for name, published in POPGYM.items():
        runs = [x for x in found if x["env"] == f"popgym:{name}Easy"]
        rows.append([name, _returns(runs, 3), *_cost(runs), *(f"{x:.3f}" for x in published)])
        means.append((mean(x["return"] for x in runs), *published))
    ours, *theirs = (f"**{mean(column):.3f}**" for column in zip(*means, strict=True))
    header = ["POPGym Easy", "Ours (seeds)", "Frames", "Time", "Its GRU", "Its best model"]
    return table(header, [*rows, ["**Mean**", ours, "", "", *theirs]])


def _untouched(results: Results) -> str:
    rows = [
        [x["env"].removeprefix("popgym:"), _returns([x], 3), *_cost([x]), f"{x['random']:.3f}"]
        for x in results["untouched"]
    ]
    return table(["Never tuned on", "Ours (one seed)", "Frames", "Time", "Random actions"], rows)


def render(results: Results) -> str:
    tables = {"baselines": _tables, "popgym0": _popgym, "untouched": _untouched}
    return "\n\n".join(draw(results) for part, draw in tables.items() if part in results)


if __name__ == "__main__":
    # The long ones are measured a seed at a time.
    long = ("popgym", "cheetah")
    short = [*(name for name, _ in ROWS if name not in long), "untouched"]
    parts = {"baselines": baselines} | {name: partial(studied, name, None) for name in short}
    parts |= {f"{name}{seed}": partial(studied, name, seed) for name in long for seed in SEEDS}
    main("published", parts, render, needed=("baselines",))
