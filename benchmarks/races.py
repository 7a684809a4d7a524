"""Time to a common return, against other libraries. Run on an idle Linux machine.

MEMORAX_PYTHON, PUFFERLIB_PYTHON and SAMPLE_FACTORY_PYTHON name the peers' interpreters.
"""

import json
import math
import os
import random
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.common import (
    BELIEFRL,
    CORES,
    ROOT,
    Finished,
    Results,
    execute,
    main,
    side_by_side,
    stored,
    table,
)

SEEDS, SEARCH_SEEDS, ROUNDS, LIMIT = range(3), (100, 101), 6, 300
# On the two Python families, 85% of the way from a memoryless agent to the best known return.
GOALS = {"gridworld": 35.0, "Rooms": 16.0, "Beacon": -6.2}
ENTRIES = [("memorax", "gridworld")]
ENTRIES += [
    (peer, name) for name in ("Rooms", "Beacon") for peer in ("pufferlib", "sample_factory")
]
NAMES = {"memorax": "memorax", "pufferlib": "PufferLib", "sample_factory": "Sample Factory"}

# A search starts from the first value of each.
_SHARED = {
    "trials": (128, 64, 256),
    "minibatches": (4, 2, 8),
    "hidden_size": (64, 32),
    "frames": (2_000_000, 1_000_000),
    "gamma": (0.97, 0.93, 0.99),
    "gae_lambda": (0.8, 0.6, 0.9),
}
_PPO = {"epochs": (2, 3, 4), "entropy": (0.01, 0.003, 0.03)}
CHOICES: dict[str, dict[str, tuple[Any, ...]]] = {
    "memorax": _SHARED
    | _PPO
    | {"trials": (64, 32, 128), "hidden_size": (32, 16, 64), "entropy": (0.03, 0.01, 0.05)}
    | {"learning_rate": (5e-3, 3e-3, 1e-2), "head_size": (32, 0), "cell": ("gru", "lstm")},
    "pufferlib": _SHARED
    | {"update_epochs": (2, 1, 4), "ent_coef": (0.01, 0.001, 0.03)}
    | {"learning_rate": (0.015, 0.007, 0.03), "adam_beta1": (0.95, 0.8)},
    "sample_factory": _SHARED | _PPO | {"learning_rate": (3e-3, 1e-3, 6e-3)},
}


def _to_goal(command: tuple[Any, ...], name: str, **options: Any) -> Results:
    """From the start of the process. The seconds are None if it does not get there."""

    def there(line: str) -> bool:
        return any(x >= GOALS[name] for _, _, x in Finished(0, 0, [(0, line)]).evaluations())

    evaluations = execute(*command, until=there, **options).evaluations()
    reached = [seconds for seconds, _, x in evaluations if x >= GOALS[name]]
    best = max((x for _, _, x in evaluations), default=None)
    return {"seconds": min(reached, default=None), "best": best}


def _peer(peer: str, name: str, seed: int, settings: Results, folder: Path) -> tuple[Any, ...]:
    python = os.environ[f"{peer.upper()}_PYTHON"]
    # PufferLib writes into its working folder, and takes a CUDA compiler on the path for a GPU.
    start = ("env", "-C", folder, f"PYTHONPATH={ROOT}:{ROOT / 'src'}", "PATH=/usr/bin:/bin", python)
    return *start, "-m", f"benchmarks.peers.{peer}_ppo", name, seed, json.dumps(settings)


def _try(
    peer: str, name: str, settings: Results, limit: float, seed: int, cores: list[int]
) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        command = _peer(peer, name, seed, settings, Path(folder))
        return _to_goal(command, name, cores=cores, limit=limit, cache=Path(folder))


def search(peer: str, name: str, scratch: Path) -> list[Results]:
    """Each round changes three settings of the best so far, and plays a seed on each core."""
    rng, choices, tried = random.Random(0), CHOICES[peer], []
    settings = {key: values[0] for key, values in choices.items()}
    for _ in range(ROUNDS):
        limit = min([LIMIT / 3, *(1.3 * _rank(x)[0] for x in tried)])
        play = partial(_try, peer, name, settings, limit)
        tried.append({"settings": settings, "runs": side_by_side(play, SEARCH_SEEDS)})
        print(peer, name, tried[-1], flush=True)
        settings = dict(min(tried, key=_rank)["settings"])
        for key in rng.sample(sorted(choices), 3):
            settings[key] = rng.choice([x for x in choices[key] if x != settings[key]])
    return tried


def _rank(entry: Results) -> tuple[float, float]:
    best = sum(-math.inf if x["best"] is None else x["best"] for x in entry["runs"])
    return _seconds(entry["runs"]), -best


def _seconds(runs: list[Results]) -> float:
    return median(x["seconds"] or math.inf for x in runs)


def race(peer: str, name: str, scratch: Path) -> Results:
    """The sides take turns. A compiled family is played again with the cache that was left."""
    if not (tried := stored("races").get(f"search_{peer}_{name}")):
        sys.exit(f"Measure search_{peer}_{name} first.")
    runs: Results = {}
    env = name if name == "gridworld" else f"benchmarks.families:{name}"
    for seed in SEEDS:
        for cache in ("cold", "warm")[: 1 + (env == name)]:
            ours = (*BELIEFRL, "train", "varibad", env, "--seed", seed)
            sides = {
                "theirs": _peer(peer, name, seed, min(tried, key=_rank)["settings"], scratch),
                "ours": (*ours, "--out", scratch / f"{cache}{seed}"),
            }
            for side, command in sides.items():
                folder = scratch / f"{side}{seed}"
                done = _to_goal(command, name, cores=CORES, limit=LIMIT, cache=folder)
                runs.setdefault(cache, {}).setdefault(side, []).append(done)
    return runs


def render(results: Results) -> str:
    def times(runs: list[Results]) -> str:
        each = (f"{x['seconds']:.0f}" if x["seconds"] else "not reached" for x in runs)
        middle = _seconds(runs)
        return (f"{middle:.1f} s" if middle < math.inf else "not reached") + f" ({', '.join(each)})"

    rows = []
    for peer, name in ENTRIES:
        for cache, sides in results[f"{peer}_{name}"].items():
            ratio = _seconds(sides["theirs"]) / _seconds(sides["ours"])
            rows.append(
                [
                    f"{name}, {GOALS[name]:g}" + ", warm cache" * (cache == "warm"),
                    NAMES[peer],
                    times(sides["theirs"]),
                    times(sides["ours"]),
                    f"{ratio:.1f}×" if 0 < ratio < math.inf else "",
                ]
            )
    return table(["Family and return", "Peer", "Its time", "Ours", "Sooner"], rows)


if __name__ == "__main__":
    parts = {f"search_{peer}_{name}": partial(search, peer, name) for peer, name in ENTRIES}
    parts |= {f"{peer}_{name}": partial(race, peer, name) for peer, name in ENTRIES}
    main("races", parts, render)
