"""The default settings on Python environments, and exports. Run on an idle Linux machine."""

import multiprocessing
import runpy
import time
from contextlib import closing
from pathlib import Path
from statistics import mean, median

import numpy as np

import beliefrl
from beliefrl.envs.registry import find_env
from benchmarks.common import CORES, Results, main, side_by_side, table, train_and_evaluate, verdict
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


def suite(scratch: Path) -> Results:
    return _runs(scratch, [("varibad", name, seed) for name in SUITE for seed in SEEDS])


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


def _bare_rate(steps: int) -> float:
    family, rng = find_env("cheetah-vel").family(), np.random.default_rng(0)
    env, actions = family.make_env(family.sample_task(rng)), rng.normal(size=(200, 6)).clip(-1, 1)
    started = time.perf_counter()
    for _ in range(steps // len(actions)):
        env.reset()
        for action in actions:
            env.step(action)
    return steps / (time.perf_counter() - started)


def collection(scratch: Path) -> Results:
    """Frames a second, in turns: the collector with an untrained policy, and bare `step` loops."""
    from beliefrl.data.acting import Request
    from beliefrl.runs.setup import plan

    setup, ours, bare = plan("varibad", "cheetah-vel", "default", 0, {}), [], []
    policy = setup.learner.policy(setup.learner.init(np.random.default_rng(0)))
    ids = np.zeros(setup.config.run.trials_per_iteration, np.int32)
    with closing(setup.collector), multiprocessing.get_context("spawn").Pool(len(CORES)) as pool:
        for turn in range(10):
            started = time.perf_counter()
            trials = setup.collector.collect(
                policy, Request(np.uint32([0, turn]), "train", ids, False)
            )
            ours.append(trials.valid.sum() / (time.perf_counter() - started))
            bare.append(sum(pool.map(_bare_rate, [trials.valid.size // len(CORES)] * len(CORES))))
    return {"collector": median(ours[1:]), "bare": median(bare[1:])}


def export(scratch: Path) -> Results:
    """Whole trials of a briefly trained cheetah agent."""
    settings = {"run.frames": 250_000, "run.evaluations": 1}
    run = beliefrl.train(
        "varibad", "cheetah-vel", out=scratch / "run", config=settings, progress=False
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


def render(results: Results) -> str:
    def closed(name: str, trial_return: float) -> float:
        low, high = results["memoryless"][name][0]["trial_return"], results["known"][name]["best"]
        return (trial_return - low) / (high - low)

    rows, shares = [], {}
    for name, runs in results["suite"].items():
        each, best = [closed(name, run["trial_return"]) for run in runs], results["known"][name]
        shares[name] = mean(each)
        rows.append(
            [
                SUITE[name].__doc__ + " *" * (SUITE[name] in later.FAMILIES),
                f"{results['memoryless'][name][0]['trial_return']:.2f}",
                f"{mean(run['trial_return'] for run in runs):.2f}",
                f"{best['best']:.2f} ({best['kind']})",
                f"{best['oracle']:.2f}",
                f"{shares[name]:.0%} ({', '.join(f'{share:.0%}' for share in each)})",
                f"{max(run['seconds'] for run in runs):.0f} s",
            ]
        )
    changes = []
    for variant, (run,) in results["rescaled"].items():
        name, kind = variant.split("_")
        usual = closed(name, results["suite"][name][0]["trial_return"])
        changes.append(abs(closed(name, run["trial_return"] / REWARD_FACTORS[kind]) - usual))
    passed = sum(share >= 0.8 for share in shares.values())
    returns = [run["trial_return"] for run in results["cheetah"]]
    minutes = max(run["seconds"] for run in results["cheetah"]) / 60
    rates, exported = results["collection"], results["export"]
    ratio = rates["collector"] / rates["bare"]
    figures = [
        [
            "Families where 80% of the gap is closed",
            f"{passed} of {len(shares)}",
            "all but one",
            verdict(passed >= len(shares) - 1),
        ],
        [
            "Largest change with rewards ×1000, ×0.001, or observations +1000 (3 families)",
            f"{max(changes):.1%} of the gap",
            "≤ 10%",
            verdict(max(changes) <= 0.1),
        ],
        [
            "cheetah-vel",
            f"median {median(returns):.0f} ({', '.join(f'{x:.0f}' for x in returns)}), "
            f"in {minutes:.1f} min on one core",
            "≥ −160 in 30 min",
            verdict(median(returns) >= -160 and minutes <= 30),
        ],
        [
            "Collection on cheetah-vel",
            f"{rates['collector']:,.0f} frames/s, {ratio:.0%} of the bare simulator's",
            "≥ 70%",
            verdict(ratio >= 0.7),
        ],
        [
            "Export: largest difference from `load`",
            f"{exported['difference']:.1e}",
            "≤ 1e-5",
            verdict(exported["difference"] <= 1e-5),
        ],
        [
            "Export: `act` and `observe`",
            f"{exported['microseconds']:.0f} µs",
            "≤ 100 µs",
            verdict(exported["microseconds"] <= 100),
        ],
    ]
    header = [
        "Family",
        "Memoryless",
        "VariBAD",
        "Best known",
        "Oracle",
        "Gap closed (seeds)",
        "Time",
    ]
    return table(header, rows) + "\n\n" + table(["Figure", "Measured", "Target", ""], figures)


if __name__ == "__main__":
    parts = (known, suite, memoryless, rescaled, cheetah, collection, export)
    main("untuned", {part.__name__: part for part in parts}, render)
