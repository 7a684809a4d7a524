"""BOReL and the other off-policy methods. Run on an idle Linux machine."""

import json
import multiprocessing
import sys
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd

from benchmarks.common import (
    BELIEFRL,
    NO_SIMULATOR,
    Results,
    execute,
    main,
    side_by_side,
    table,
    train_and_evaluate,
)

SEEDS = range(3)
RELABELLED = {"reward relabelling": ()}
UNTUNED = {
    "learned rewards, no simulator, no preset": (NO_SIMULATOR, "--mixing.rewards", "learned")
}
FIXED = (("--fixed-starts",), RELABELLED | {"no remedy": ("--mixing.rewards", "none")})
# The flags of `collect` for each kind of logs, and those of each run on them.
STUDIES = {
    "gridworld": {"fixed starts": FIXED, "varied starts": ((), RELABELLED)},
    "semicircle": {"fixed starts": FIXED, "varied starts": ((), RELABELLED | UNTUNED)},
    "wind": {
        "varied starts, policy replaying": (("--replaying", 0.3), {"": ()}),
        "varied starts, no remedy": ((), {"": ()}),
    },
}
ONLINE = {
    "varibad-off-policy": ("gridworld",),
    "dqn": ("gym:CartPole-v1", "--episodes-per-trial", 1, "--max-episode-steps", 200),
    "sac": ("gym:Pendulum-v1", "--episodes-per-trial", 1),
}
FORMATS, TASKS, STEP_BYTES = ("parquet", "npz", "csv"), 80, 30


def study(env: str, scratch: Path) -> Results:
    def run(job: tuple[str, int], cores: list[int]) -> dict[str, Results]:
        logs, seed = job
        (flags, runs), file = STUDIES[env][logs], scratch / f"{logs}{seed}.npz"
        made = execute(
            *BELIEFRL, "collect", env, "--out", file, "--seed", seed, *flags, cores=cores
        )
        info = json.loads(
            execute(*BELIEFRL, "data", "info", file, "--json", cores=cores).lines[-1][1]
        )
        results = {}
        for name, settings in runs.items():
            out, given = (
                scratch / f"{logs}{name}{seed}",
                ("--data", file, "--seed", seed, *settings),
            )
            result = train_and_evaluate(out, "borel", env, *given, cores=cores)
            result["seconds"] += made.seconds
            print(env, logs, name, seed, result["trial_return"], result["seconds"], flush=True)
            facts = {"transitions": info["transitions"]}
            results[", ".join(filter(None, [logs, name]))] = result | facts
        return results

    by_variant: Results = {}
    for results in side_by_side(run, [(logs, seed) for logs in STUDIES[env] for seed in SEEDS]):
        for variant, result in results.items():
            by_variant.setdefault(variant, []).append(result)
    return by_variant


def unaided(scratch: Path) -> Results:
    """Gridworld logs as a CSV file with no task parameters, and no settings."""

    def run(seed: int, cores: list[int]) -> list[Results]:
        file = scratch / f"{seed}.csv"
        execute(*BELIEFRL, "collect", "gridworld", "--out", file, "--seed", seed, cores=cores)
        rows = pd.read_csv(file)
        rows.drop(columns=list(rows.filter(like="task_param"))).to_csv(file, index=False)
        given = ("borel", "gridworld", "--data", file, "--seed", seed)
        return [
            train_and_evaluate(scratch / f"{seed}{len(x)}", *given, *x, cores=cores)
            | {"transitions": len(rows)}
            for x in ((), (NO_SIMULATOR,))
        ]

    names = [f"varied starts, no task parameters, no settings{x}" for x in ("", ", no simulator")]
    return dict(zip(names, zip(*side_by_side(run, SEEDS), strict=True), strict=True))


def online(scratch: Path) -> Results:
    def run(job: tuple[str, int], cores: list[int]) -> Results:
        method, seed = job
        flags = (*ONLINE[method], "--seed", seed)
        return train_and_evaluate(
            scratch / f"{method}{seed}", method, *flags, cores=cores, trials=126
        )

    results = iter(side_by_side(run, [(method, seed) for method in ONLINE for seed in SEEDS]))
    return {method: [next(results) for _ in SEEDS] for method in ONLINE}


def _write_random_walks(folder: Path, episodes: int) -> None:
    from beliefrl.core.trials import Transition
    from beliefrl.logs.config import DataConfig
    from beliefrl.logs.table import Logs
    from beliefrl.logs.writing import Destination, write_logs

    rng, count = np.random.default_rng(0), TASKS * episodes
    angles, task = rng.uniform(0, np.pi, TASKS), np.repeat(np.arange(TASKS), episodes)
    goals = np.float32([np.cos(angles), np.sin(angles)]).T
    action = 2 * rng.random((count, 60, 2), np.float32) - 1
    path = np.pad(0.1 * action.cumsum(axis=1), ((0, 0), (1, 0), (0, 0)))
    reward = np.float32(np.linalg.norm(path[:, 1:] - goals[task, None], axis=-1) <= 0.2)
    last = np.tile(np.arange(60) == 59, (count, 1))
    fields = (path[:, :-1], action, reward, path[:, 1:], last & False, last)
    logs = Logs(
        steps=Transition(*(x.reshape(-1, *x.shape[2:]) for x in fields)),
        borders=60 * np.arange(count + 1),
        episode_task=task,
        tasks=list(map(str, range(TASKS))),
        parameters=goals,
        held_out=np.zeros(TASKS, bool),
    )
    for format in FORMATS:
        write_logs(logs, Destination.choose(folder / f"{episodes}.{format}", None), DataConfig())


def scale(scratch: Path) -> Results:
    """A new process for each file, with a cold compilation cache."""
    results: Results = {format: [] for format in FORMATS}
    for episodes in (210, 2100):
        # Elsewhere, or its memory would count towards that of the processes started later.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(_write_random_walks, (scratch, episodes))
        for format in FORMATS:
            file, cache = scratch / f"{episodes}.{format}", scratch / f"cache{episodes}{format}"
            done = execute(sys.executable, "-m", "benchmarks.relabelling", file, cache=cache)
            steps = int(done.lines[-1][1])
            results[format].append({"steps": steps, "seconds": done.seconds, "gb": done.peak_gb})
    return results


def _returns(runs: list[Results]) -> str:
    values = [run["trial_return"] for run in runs]
    return f"{mean(values):.1f} ({', '.join(f'{value:.1f}' for value in values)})"


def _episodes(runs: list[Results]) -> np.ndarray:
    return np.array([run["episode_returns"] for run in runs])


def _minutes(runs: list[Results]) -> float:
    return max(run["seconds"] for run in runs) / 60


def _headlines(results: Results) -> list[list[str]]:
    grid, arc = (
        results[env]["varied starts, reward relabelling"] for env in ("gridworld", "semicircle")
    )
    least = {
        name: min(run["trial_return"] for run in runs)
        for name, runs in (("grid", grid), ("arc", arc))
    }
    thompson = [runs[0]["references"]["thompson"] for runs in (grid, arc)]
    gain = np.diff(_episodes(arc)).min()
    rows = [
        [
            "Gridworld (optimum 37.2), worst seed",
            f"{least['grid']:.1f} in {_minutes(grid):.1f} min; Thompson sampling {thompson[0]:.1f}",
        ],
        [
            "Semicircle, worst seed",
            f"{least['arc']:.1f} in {_minutes(arc):.1f} min; episode 2 gains at least {gain:.1f}; "
            f"Thompson sampling {thompson[1]:.1f}",
        ],
    ]
    for format, (small, large) in results["scale"].items():
        times = large["gb"] * 1e9 / (large["steps"] * STEP_BYTES)
        rows.append(
            [
                f"Load and relabel {large['steps'] / 1e6:.0f} million steps from {format}",
                f"{large['seconds']:.0f} s, {large['gb']:.2f} GB ({times:.1f}× the arrays); "
                f"a tenth takes {small['seconds']:.0f} s, {small['gb']:.2f} GB",
            ]
        )
    return rows


def render(results: Results) -> str:
    variants = [
        [
            env,
            variant,
            f"{runs[0]['transitions'] / 1e6:.1f} M",
            _returns(runs),
            ", ".join(f"{value:.1f}" for value in _episodes(runs).mean(axis=0)),
        ]
        for env in STUDIES
        for variant, runs in sorted(
            (results[env] | (results["unaided"] if env == "gridworld" else {})).items(),
            reverse=True,
        )
    ]
    others = [
        [
            f"`{method}`",
            ONLINE[method][0],
            f"{runs[0]['frames']:,}",
            _returns(runs),
            f"{_minutes(runs):.1f} min",
        ]
        for method, runs in results["online"].items()
    ]
    return "\n\n".join(
        [
            table(["Figure", "Measured"], _headlines(results)),
            table(["Family", "Logs", "Steps", "Return (seeds)", "By episode"], variants),
            table(["Online method", "Family", "Frames", "Return (seeds)", "Time"], others),
        ]
    )


if __name__ == "__main__":
    parts = {env: partial(study, env) for env in STUDIES} | {
        "unaided": unaided,
        "online": online,
        "scale": scale,
    }
    main("offline", parts, render)
