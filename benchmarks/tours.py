"""Tours in held-out rooms: the agent, its baselines, and what each term of the reward does."""

import shutil
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
from scipy import stats

import beliefrl
from beliefrl.envs.tour.family import SightedTour, Tour, TourEnv
from beliefrl.envs.tour.flights import draw_start, fly, jerk, separation
from beliefrl.envs.tour.planners import PLANNERS
from beliefrl.envs.tour.rooms import Room
from benchmarks.common import BELIEFRL, CORES, ROOT, Results, execute, main, table, verdict

SEEDS, ROOMS, SEARCHED_ROOMS, SHORT_FRAMES = range(3), 64, 12, 24_000
BLIND = ("--inputs.ignored", "image")
TERMS = {
    "both": (),
    "no-diversity": ("--env.diversity", "none"),
    "no-smoothness": ("--env.smoothness", "none"),
}
BASELINES = {
    "cma": "CMA-ES, 300 renders a step",
    "mpc": "MPC, 300 renders a step",
    "still": "Standing still",
    "random": "Random",
}


def _flown(run: Path | None, planner: str, rooms: int) -> Results:
    """Three tours in each room, from a start that depends on the room alone."""
    pilot, found = run and beliefrl.load(run), []
    with closing(TourEnv(Tour().studio(), Room(0, held_out=True))) as env:
        for room in range(rooms):
            rng = np.random.default_rng(room)
            env.set_task(Room(room, held_out=True))
            options = {"start": draw_start(rng), "radius": 1.0}
            flying = pilot or partial(PLANNERS[planner], env, 300, rng)
            found.append(fly(env, flying, 3, options, room))
    return {
        "returns": [round(mean(float(x.rewards.sum()) for x in three), 2) for three in found],
        "in_bounds": float(np.mean([[x.in_bounds for x in three] for three in found])),
        "distance": mean(map(separation, found)),
        "jerk": mean(map(jerk, found)),
    }


def _trained(seed: int, flags: tuple[object, ...], rooms: int, scratch: Path) -> Results:
    out = scratch / "run"
    seconds = execute(
        *BELIEFRL, "train", "drqv2", "tour", "--seed", seed, "--out", out, *flags
    ).seconds
    facts = {"seconds": seconds, "frames": beliefrl.Run(out).frames, "cores": len(CORES)}
    return facts | _flown(out, "agent", rooms)


def agent(scratch: Path) -> Results:
    found = _trained(0, (), ROOMS, scratch)
    shutil.copy(
        beliefrl.tour(scratch / "run", video="none").path / "sheet.png", ROOT / "docs" / "tours.png"
    )
    return found


def baseline(planner: str, scratch: Path) -> Results:
    return _flown(None, planner, SEARCHED_ROOMS if planner in ("cma", "mpc") else ROOMS)


def pose_share(scratch: Path) -> dict[str, float]:
    """The share of the score's variance that the pose explains, over held-out rooms: 1 less the
    variance among rooms at one pose, over that of all scores."""
    poses, shares = np.random.default_rng(0).uniform(-1, 1, (256, 5)), {}
    for name, tour in {"tour": Tour(), "tour-v2": SightedTour()}.items():
        scores = np.zeros((ROOMS, len(poses)))
        with closing(TourEnv(tour.studio(), Room(0, True, tour.rooms))) as env:
            for room, index in np.ndindex(scores.shape):
                env.set_task(Room(room, True, tour.rooms))
                env.reset(options={"start": poses[index]})
                scores[room, index] = env.step(np.zeros(5))[-1]["score"]
        shares[name] = 1 - scores.var(axis=0, ddof=1).mean() / scores.var()
    return shares


def _with_interval(values: np.ndarray, layout: str = ".1f") -> str:
    low, high = stats.t.interval(0.95, len(values) - 1, values.mean(), stats.sem(values))
    return f"{values.mean():{layout}} ({low:{layout}} to {high:{layout}})"


def _pooled(runs: list[Results]) -> Results:
    return {name: np.mean([run[name] for run in runs], axis=0) for name in runs[0]}


def render(results: Results) -> str:
    ours, blind = results["agent"], [results[f"pose{seed}"] for seed in SEEDS]
    flown = {"DrQ-v2": ours, "The same without the image, 3 seeds": _pooled(blind)}
    flown |= {label: results[name] for name, label in BASELINES.items()}
    own, rows = np.array(ours["returns"]), []
    for label, one in flown.items():
        returns = np.array(one["returns"])
        lead = "" if one is ours else _with_interval(own[: len(returns)] - returns, "+.1f")
        measures = (f"{one['in_bounds']:.1%}", f"{one['distance']:.2f}", f"{one['jerk']:.3f}")
        rows.append([label, len(returns), _with_interval(returns), lead, *measures])
    header = ["", "Rooms", "Return a tour", "DrQ-v2's lead", "In bounds", "Distance", "Jerk"]
    others = [mean(x["returns"]) for x in (results["random"], results["still"], *blind)]
    minutes = ours["seconds"] / 60
    taken = f"{minutes:.0f} min on {ours['cores']} core{'s' * (ours['cores'] > 1)}"
    figures = [
        [f"Training, {ours['frames']:,} frames", taken, "≤ 30 min", verdict(minutes <= 30)],
        [
            "Return against random, standing still and each seed without the image",
            f"{own.mean():.1f} against {', '.join(f'{x:.1f}' for x in others)}",
            "above all",
            verdict(own.mean() > max(others)),
        ],
        [
            "Steps in bounds",
            f"{ours['in_bounds']:.1%}",
            "≥ 98%",
            verdict(ours["in_bounds"] >= 0.98),
        ],
    ]
    shares = [[f"`{name}`", f"{x:.0%}"] for name, x in results["pose_share"].items()]
    terms = [
        [
            name.replace("-", " ").capitalize(),
            *(
                ", ".join(f"{results[f'{name}{seed}'][measure]:.{digits}f}" for seed in SEEDS)
                for measure, digits in (("distance", 2), ("jerk", 3))
            ),
        ]
        for name in TERMS
    ]
    return "\n\n".join(
        [
            table(["Family", "Variance of the score that the pose explains"], shares),
            table(["Figure", "Measured", "Target", ""], figures),
            table(header, rows),
            table(["Terms in the reward", "Distance, each seed", "Jerk, each seed"], terms),
        ]
    )


if __name__ == "__main__":
    parts = {"pose_share": pose_share, "agent": agent}
    parts |= {name: partial(baseline, name) for name in BASELINES}
    short = (
        *BLIND,
        "--frames",
        SHORT_FRAMES,
        "--td.frames-per-update",
        1.5,
        "--run.evaluations",
        1,
    )
    for seed in SEEDS:
        parts[f"pose{seed}"] = partial(_trained, seed, BLIND, ROOMS)
        for name, flags in TERMS.items():
            parts[f"{name}{seed}"] = partial(_trained, seed, (*short, *flags), 2 * SEARCHED_ROOMS)
    main("tours", parts, render)
