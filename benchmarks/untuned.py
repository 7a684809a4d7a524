"""The default settings on Python environments, and exports. Run on an idle Linux machine."""

import runpy
import time
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np

import beliefrl
from beliefrl.envs.registry import find_env
from benchmarks.common import Results, main, side_by_side, table, train_and_evaluate
from benchmarks.families import SUITE, VARIANTS, later

SEEDS = range(3)
RESCALED = ("Beacon", "Motor", "Puck")
REWARD_FACTORS = {"large": 1000, "small": 1 / 1000, "shifted": 1}


def _runs(scratch: Path, jobs: list[tuple[str, str, int]]) -> dict[str, list[Results]]:
    def run(job: tuple[str, str, int], cores: list[int]) -> Results:
        method, name, seed = job
        out, env = scratch / f"{method}{name}{seed}", f"benchmarks.families:{name}"
        result = train_and_evaluate(out, method, env, "--seed", seed, cores=cores, trials=2048)
        print(*job, result["trial_return"], f"{result['seconds']:.0f} s", flush=True)
        return {key: result[key] for key in ("trial_return", "seconds", "frames")}

    results: dict[str, list[Results]] = {}
    for (_, name, _), result in zip(jobs, side_by_side(run, jobs), strict=True):
        results.setdefault(name, []).append(result)
    return results


def known(scratch: Path) -> Results:
    return {name: kind.known_returns() for name, kind in SUITE.items()}


def suite(seed: int, scratch: Path) -> Results:
    return _runs(scratch, [("varibad", name, seed) for name in SUITE])


def memoryless(scratch: Path) -> Results:
    return _runs(scratch, [("memoryless", name, 0) for name in SUITE])


def rescaled(scratch: Path) -> Results:
    return _runs(
        scratch, [("varibad", f"{name}_{kind}", 0) for name in RESCALED for kind in VARIANTS]
    )


def cheetah(scratch: Path) -> list[Results]:
    def run(seed: int, cores: list[int]) -> Results:
        out = scratch / str(seed)
        return train_and_evaluate(
            out, "varibad", "cheetah-vel", "--seed", seed, cores=cores, trials=128
        )

    return side_by_side(run, SEEDS)


def export(scratch: Path) -> Results:
    """Whole trials of a briefly trained cheetah agent."""
    settings = {"run.frames": 250_000, "run.evaluations": 1}
    run = beliefrl.train(
        "varibad",
        "cheetah-vel",
        out=scratch / "run",
        config=settings,
        calibrate=False,
        progress=False,
    )
    folder = beliefrl.export(run, out=scratch / "export")
    loaded, exported = beliefrl.load(run), runpy.run_path(str(folder / "agent.py"))["Agent"]()
    family, difference, seconds = find_env("cheetah-vel").family(), 0.0, []
    for seed in SEEDS:
        env, steps = family.make_env(family.sample_task(np.random.default_rng(seed))), []
        loaded.new_task()
        for episode in range(2):
            observation, _ = env.reset(seed=2 * seed + episode)
            for step in range(200):
                action = loaded.act(observation)
                following, reward, *_ = env.step(action)
                loaded.observe(following, reward, step == 199)
                steps.append((observation, action, (following, reward, step == 199)))
                observation = following
        exported.new_task()
        for observation, action, outcome in steps:
            started = time.perf_counter()
            chosen = exported.act(observation)
            exported.observe(*outcome)
            seconds.append(time.perf_counter() - started)
            difference = max(difference, float(np.abs(chosen - action).max()))
    return {"difference": difference, "microseconds": 1e6 * median(seconds)}


def _closed(results: Results, name: str, trial_return: float) -> float:
    low, high = results["memoryless"][name][0]["trial_return"], results["known"][name]["best"]
    return (trial_return - low) / (high - low)


def _suite_runs(results: Results, name: str) -> list[Results]:
    return [results[part][name][0] for seed in SEEDS if (part := f"suite{seed}") in results]


def _families_figure(results: Results) -> str:
    returns = {name: [run["trial_return"] for run in _suite_runs(results, name)] for name in SUITE}
    passed = sum(_closed(results, name, mean(values)) >= 0.8 for name, values in returns.items())
    return f"{passed} of {len(SUITE)}"


def _rescaled_figure(results: Results) -> str:
    changes = []
    for variant, (run,) in results["rescaled"].items():
        name, kind = variant.split("_")
        usual = _closed(results, name, results["suite0"][name][0]["trial_return"])
        changes.append(
            abs(_closed(results, name, run["trial_return"] / REWARD_FACTORS[kind]) - usual)
        )
    return f"{max(changes):.1%} of the gap"


def _cheetah_figure(results: Results) -> str:
    returns = [run["trial_return"] for run in results["cheetah"]]
    minutes = max(run["seconds"] for run in results["cheetah"]) / 60
    each = ", ".join(f"{value:.0f}" for value in returns)
    return f"median {median(returns):.0f} ({each}), in {minutes:.1f} min on one core"


def _export_figure(results: Results) -> str:
    difference, time = results["export"]["difference"], results["export"]["microseconds"]
    return f"{difference:.1e}; {time:.0f} µs"


# The part that each needs, and its label.
FIGURES = {
    _families_figure: ("suite0", "Families where 80% of the gap is closed"),
    _rescaled_figure: ("rescaled", "Change with rewards ×1000, ×0.001 or observations +1000"),
    _cheetah_figure: ("cheetah", "cheetah-vel with its preset, a trial of two episodes"),
    _export_figure: ("export", "Export: difference from `load`; time a step"),
}


def render(results: Results) -> str:
    families, figures = [], []
    for name, kind in SUITE.items():
        runs, known = _suite_runs(results, name), results["known"][name]
        shares = [_closed(results, name, run["trial_return"]) for run in runs]
        families.append(
            [
                kind.__doc__ + " *" * (kind in later.FAMILIES),
                f"{results['memoryless'][name][0]['trial_return']:.2f}",
                f"{mean(run['trial_return'] for run in runs):.2f}",
                f"{known['best']:.2f} ({known['kind']})",
                f"{known['oracle']:.2f}",
                f"{mean(shares):.0%} ({', '.join(f'{share:.0%}' for share in shares)})",
                f"{max(run['seconds'] for run in runs):.0f} s",
            ]
        )
    for figure, (part, label) in FIGURES.items():
        figures.append([label, figure(results) if part in results else "not measured"])
    header = [
        "Family",
        "Memoryless",
        "VariBAD",
        "Best known",
        "Oracle",
        "Gap closed (seeds)",
        "Time",
    ]
    return table(header, families) + "\n\n" + table(["Figure", "Measured"], figures)


if __name__ == "__main__":
    parts = {f.__name__: f for f in (known, memoryless, rescaled, cheetah, export)}
    parts |= {f"suite{seed}": partial(suite, seed) for seed in SEEDS}
    main("untuned", parts, render, needed=("known", "memoryless", "suite0"))
