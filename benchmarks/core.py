"""VariBAD and RL² on the compiled environments. Run on an idle Linux machine."""

import os
from pathlib import Path
from statistics import median

from benchmarks.common import (
    BELIEFRL,
    Results,
    execute,
    first_release,
    listed,
    main,
    side_by_side,
    table,
    train_and_evaluate,
)

SEEDS = range(5)


def demo(scratch: Path) -> list[Results]:
    """The whole demo with an empty compilation cache, then its start again with the full one."""
    results = []
    for seed in SEEDS:
        cache, command = scratch / f"cache{seed}", (*BELIEFRL, "demo", "--seed", seed, "--out")
        cold = execute(*command, scratch / f"cold{seed}", cache=cache)
        warm = execute(
            *command, scratch / f"warm{seed}", cache=cache, until=lambda x: "return" in x
        )
        evaluations = cold.evaluations()
        (start, start_frames, _), (end, frames, trial_return) = evaluations[0], evaluations[-1]
        rate = (frames - start_frames) / (end - start)
        results.append(
            {
                "trial_return": trial_return,
                "seconds": cold.seconds,
                "peak_gb": cold.peak_gb,
                "frames_per_second": rate,
                "cold_start": start - start_frames / rate,
                "warm_start": warm.evaluations()[0][0] - start_frames / rate,
                "after_training": cold.seconds - end,
            }
        )
    return results


def demo_on_311(scratch: Path) -> float:
    command = (os.environ.get("PYTHON_311", "python3.11"), "-m", "beliefrl", "demo")
    return execute(*command, "--out", scratch / "run", cache=scratch / "cache").seconds


def paper_speed(scratch: Path) -> Results:
    """Frames a second after start-up, in turns with release 0.1.0."""
    flags = ("--preset", "paper", "--frames", 600_000, "--run.evaluations", 2)
    sides, rates = {"then": first_release(scratch), "now": ()}, {}
    for seed in range(3):
        for side, prefix in sides.items():
            command = (*prefix, *BELIEFRL, "train", "varibad", "gridworld", "--seed", seed, *flags)
            finished = execute(*command, "--out", scratch / f"{side}{seed}")
            (start, start_frames, _), (end, frames, _) = finished.evaluations()
            rates.setdefault(side, []).append((frames - start_frames) / (end - start))
    return {side: median(each) for side, each in rates.items()}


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
    demos, learned = results["demo"], results["learning"]

    def returns(label: str, runs: list[Results], name: str, *shown: str) -> list[str]:
        values, known = [run["trial_return"] for run in runs], learned[name][0]["references"]
        form = ".3f" if median(values) < 10 else ".2f"
        references = (f"{key.replace('bayes_', 'Bayes-')} {known[key]:.5g}" for key in shown)
        return [label, f"{median(values):{form}} ({listed(values, form)})", ", ".join(references)]

    paper = learned["paper"][0]
    rate = results["paper_speed"]["now"]
    faster = rate / results["paper_speed"]["then"]
    arc, wind, bandit = (f"varibad {env}" for env in ("semicircle", "wind", "bandit"))
    learning = [
        returns("VariBAD, gridworld", demos, "paper", "bayes_optimal"),
        returns("RL², gridworld", learned["rl2 gridworld"], "paper", "bayes_optimal"),
        returns("VariBAD, bandit", learned[bandit], bandit, "bayes_optimal", "random"),
        returns("VariBAD, semicircle", learned[arc], arc, "scripted", "oracle"),
        returns("VariBAD, wind", learned[wind], wind, "oracle"),
    ]
    rows = [
        ["Whole demo, cold cache, slowest seed", f"{max(x['seconds'] for x in demos):.3g} s"],
        ["The same on Python 3.11, one seed", f"{results['demo_on_311']:.3g} s"],
        [
            "Semicircle training, slowest seed, on one core",
            f"{max(x['seconds'] for x in learned[arc]):.3g} s",
        ],
        [
            "`paper` preset, gridworld",
            f"{rate:,.0f} frames/s, {faster:.2f} times 0.1.0's; one seed's return is "
            f"{paper['trial_return']:.2f} after {paper['frames']:,} frames",
        ],
        ["Peak memory of the demo", f"{max(run['peak_gb'] for run in demos):.3g} GB"],
        ["`beliefrl --help`", f"{results['help']:.3g} s"],
    ]
    cold, warm = (median(run[f"{cache}_start"] for run in demos) for cache in ("cold", "warm"))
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
        ["Calibration, final evaluation and report", f"{after:.1f} s"],
    ]
    return "\n\n".join(
        [
            table(["Trial return", "Median (each seed)", "Reference"], learning),
            table(["Cost", "Measured"], rows),
            table(["Where the demo's time goes", "Median"], stages),
        ]
    )


if __name__ == "__main__":
    parts = {
        "demo": demo,
        "demo_on_311": demo_on_311,
        "paper_speed": paper_speed,
        "help": help_time,
        "learning": learning,
    }
    main("core", parts, render)
