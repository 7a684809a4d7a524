"""VariBAD and RL² on the compiled environments. Run on an idle Linux machine."""

import os
import sys
from pathlib import Path
from statistics import median

from benchmarks.common import (
    BELIEFRL,
    ROOT,
    Finished,
    Results,
    execute,
    main,
    side_by_side,
    table,
    train_and_evaluate,
    verdict,
)

SEEDS = range(5)
YARDSTICK_SEEDS, YARDSTICK_SECONDS = range(3), 300
GOAL_RETURN = 35


def _reached(line: str) -> bool:
    return " frames, return " in line and float(line.rpartition(" ")[2]) >= GOAL_RETURN


def _first_at_goal(finished: Finished) -> Results:
    reached = [entry for entry in finished.evaluations() if entry[2] >= GOAL_RETURN]
    seconds, frames, _ = reached[0] if reached else (float("inf"), None, None)
    return {"seconds_to_goal": seconds, "frames_to_goal": frames}


def demo(scratch: Path) -> list[Results]:
    """The whole demo with an empty compilation cache, then its start again with the full one."""
    results = []
    for seed in SEEDS:
        cache, command = scratch / f"cache{seed}", (*BELIEFRL, "demo", "--seed", seed, "--out")
        cold = execute(*command, scratch / f"cold{seed}", cache=cache)
        warm = execute(*command, scratch / f"warm{seed}", cache=cache, until=_reached)
        evaluations = cold.evaluations()
        (start, start_frames, _), (end, frames, trial_return) = evaluations[0], evaluations[-1]
        rate = (frames - start_frames) / (end - start)
        results.append(
            {
                "trial_return": trial_return,
                "seconds": cold.seconds,
                "peak_gb": cold.peak_gb,
                "frames_per_second": rate,
                "cold": _first_at_goal(cold) | {"start_up": start - start_frames / rate},
                "warm": _first_at_goal(warm)
                | {"start_up": warm.evaluations()[0][0] - start_frames / rate},
                "after_training": cold.seconds - end,
            }
        )
    return results


def yardstick(scratch: Path) -> list[Results]:
    """A seed that is still short of the goal at the limit gives a lower bound on its time."""
    python = os.environ.get("RECURRENT_PPO_PYTHON", sys.executable)
    limit, results = float(os.environ.get("RECURRENT_PPO_SECONDS", YARDSTICK_SECONDS)), []
    for seed in YARDSTICK_SEEDS:
        command = (python, ROOT / "benchmarks" / "recurrent_ppo.py", seed)
        evaluations = execute(*command, until=_reached, limit=limit).evaluations()
        seconds, frames, _ = evaluations[-1]
        results.append(
            {"seconds": seconds, "frames": frames, "best": max(e[2] for e in evaluations)}
        )
    return results


def race(scratch: Path) -> Results:
    """One part, so that the two sides are never measured apart."""
    return {"demo": demo(scratch), "yardstick": yardstick(scratch)}


def demo_on_311(scratch: Path) -> float:
    command = (os.environ.get("PYTHON_311", "python3.11"), "-m", "beliefrl", "demo")
    return execute(*command, "--out", scratch / "run", cache=scratch / "cache").seconds


def paper_speed(scratch: Path) -> float:
    """Frames a second after start-up, with checkpoints as rare as in a whole run."""
    flags = ("--preset", "paper", "--frames", 2_000_000, "--run.evaluations", 2)
    finished = execute(*BELIEFRL, "train", "varibad", "gridworld", "--out", scratch / "run", *flags)
    (start, start_frames, _), (end, frames, _) = finished.evaluations()
    return (frames - start_frames) / (end - start)


def help_time(scratch: Path) -> float:
    return median(execute(*BELIEFRL, "--help").seconds for _ in range(9))


def learning(scratch: Path) -> dict[str, list[Results]]:
    """The runs whose figure is a return. They share the machine, one on each core."""
    jobs = [("paper", "varibad", "gridworld", 0, "paper")]
    for method, env in (
        ("varibad", "semicircle"),
        ("varibad", "wind"),
        ("rl2", "gridworld"),
        ("varibad", "bandit"),
    ):
        jobs += [(f"{method} {env}", method, env, seed, "default") for seed in SEEDS]

    def run(job: tuple[str, str, str, int, str], cores: list[int]) -> Results:
        name, method, env, seed, preset = job
        flags = ("--seed", seed, "--preset", preset)
        # A bandit's return has a standard deviation near 2.6: this many trials give +-0.005.
        trials = 1_000_000 if env == "bandit" else 4096
        out = scratch / f"{name}{seed}"
        return train_and_evaluate(out, method, env, *flags, cores=cores, trials=trials)

    results: dict[str, list[Results]] = {}
    for job, result in zip(jobs, side_by_side(run, jobs), strict=True):
        results.setdefault(job[0], []).append(result)
    return results


def render(results: Results) -> str:
    demos, rivals = results["race"]["demo"], results["race"]["yardstick"]
    learned = results["learning"]

    def returns(label: str, runs: list[Results], middle: float, least: float | None) -> list[str]:
        values = [run["trial_return"] for run in runs]
        digits = 3 if middle < 10 else 2
        met = median(values) >= middle and (least is None or min(values) >= least)
        return [
            label,
            f"median {median(values):.{digits}f} ({', '.join(f'{v:.{digits}f}' for v in values)})",
            f"median ≥ {middle}" + (f", every seed ≥ {least}" if least else ""),
            verdict(met),
        ]

    def references(name: str, *shown: str) -> str:
        known = learned[name][0]["references"]
        return ", ".join(f"{key.replace('bayes_', 'Bayes-')} {known[key]:.5g}" for key in shown)

    def at_most(label: str, value: float, limit: float, unit: str) -> list[str]:
        return [label, f"{value:.3g} {unit}", f"≤ {limit} {unit}", verdict(value <= limit)]

    def speed_up(cache: str, target: int) -> list[str]:
        ours = median(run[cache]["seconds_to_goal"] for run in demos)
        ratio = median(theirs) / ours
        label = f"Time to a gridworld return of {GOAL_RETURN}, {cache} cache"
        return [
            label,
            f"{ours:.1f} s, {bound}{ratio:.1f}× faster",
            f"≥ {target}×",
            verdict(ratio >= target),
        ]

    theirs = [run["seconds"] for run in rivals]
    bound = "over " if any(run["best"] < GOAL_RETURN for run in rivals) else ""
    outcomes = "; ".join(f"{r['best']:.1f} in {r['seconds']:.0f} s" for r in rivals)
    their_rate = median(run["frames"] / run["seconds"] for run in rivals)
    paper = learned["paper"][0]
    rate = results["paper_speed"]
    slowest = {name: max(run["seconds"] for run in runs) for name, runs in learned.items()}
    arc, wind, bandit = (f"varibad {env}" for env in ("semicircle", "wind", "bandit"))
    rows = [
        returns(f"VariBAD, gridworld ({references('paper', 'bayes_optimal')})", demos, 36.0, 34.5),
        returns("RL², gridworld", learned["rl2 gridworld"], 35, None),
        returns(
            f"VariBAD, bandit ({references(bandit, 'bayes_optimal', 'random')})",
            learned[bandit],
            5.97,
            5.97,
        ),
        returns(
            f"VariBAD, semicircle ({references(arc, 'scripted', 'oracle')})", learned[arc], 88, 75
        ),
        returns(f"VariBAD, wind ({references(wind, 'oracle')})", learned[wind], 50, None),
        at_most("Whole demo, cold cache, slowest seed", max(r["seconds"] for r in demos), 60, "s"),
        at_most("The same on Python 3.11, one seed", results["demo_on_311"], 90, "s"),
        at_most("Semicircle training, slowest seed, on one core", slowest[arc], 240, "s"),
        [
            f"RecurrentPPO's time to a gridworld return of {GOAL_RETURN}",
            f"{bound}{median(theirs):.0f} s (best returns: {outcomes}), "
            f"at {their_rate:,.0f} frames/s",
            "",
            "",
        ],
        speed_up("cold", 10),
        speed_up("warm", 20),
        [
            "`paper` preset, gridworld, one seed",
            f"{rate:,.0f} frames/s; return {paper['trial_return']:.2f} "
            f"after {paper['frames']:,} frames",
            "≥ 50,000 frames/s",
            verdict(rate >= 50_000),
        ],
        at_most("Peak memory of the demo", max(run["peak_gb"] for run in demos), 1.5, "GB"),
        at_most("`beliefrl --help`", results["help"], 0.5, "s"),
    ]
    cold, warm = (median(run[cache]["start_up"] for run in demos) for cache in ("cold", "warm"))
    total, after, speed = (
        median(run[name] for run in demos)
        for name in ("seconds", "after_training", "frames_per_second")
    )
    stages = [
        ["Imports and tracing: the start-up that a warm cache leaves", f"{warm:.1f} s"],
        ["Compilation", f"{cold - warm:.1f} s"],
        [
            f"Training at {speed:,.0f} frames/s, with evaluations and checkpoints",
            f"{total - cold - after:.1f} s",
        ],
        ["Final evaluation and report", f"{after:.1f} s"],
    ]
    figures = table(["Figure", "Measured", "Target", ""], rows)
    return figures + "\n\n" + table(["Where the demo's time goes", "Median"], stages)


if __name__ == "__main__":
    parts = {
        "race": race,
        "demo_on_311": demo_on_311,
        "paper_speed": paper_speed,
        "help": help_time,
        "learning": learning,
    }
    main("core", parts, render)
