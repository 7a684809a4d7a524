"""Python environments, against their bare simulators. Run on an idle machine."""

import dataclasses
import multiprocessing
import os
import time
from contextlib import closing, suppress
from pathlib import Path
from statistics import mean, median
from typing import Any

import jax
import numpy as np
import psutil

from beliefrl.core.collector import Request
from beliefrl.envs.classes import deal
from beliefrl.envs.registry import find_env
from beliefrl.training.setup import plan
from benchmarks.common import BELIEFRL, CORES, ROOT, Results, execute, main, table

# Batches in which workers still build simulators; the bare ones are built beforehand too.
WARM_UP, BATCHES, SEEDS = 5, 7, range(3)


def _bare_rate(steps: int) -> float:
    family, rng = find_env("cheetah-vel").family(), np.random.default_rng(0)
    env, actions = family.make_env(family.sample_task(rng)), rng.normal(size=(200, 6)).clip(-1, 1)
    started = time.perf_counter()
    for _ in range(steps // len(actions)):
        env.reset()
        for action in actions:
            env.step(action)
    return steps / (time.perf_counter() - started)


def _bare_seconds(tasks: list[int]) -> float:
    """Meta-World's own environments, built beforehand, in plain loops of `reset` and `step`."""
    family, rng = find_env("metaworld:ML10").family(), np.random.default_rng(0)
    simulators = [family.make_env(family.train_tasks[task]).simulator for task in tasks]
    actions, started = rng.normal(size=(500, 4)).clip(-1, 1), time.perf_counter()
    for simulator in 2 * simulators:
        simulator.reset()
        for action in actions:
            simulator.step(action)
    return time.perf_counter() - started


def _batch(
    setup: Any, state: Any, ids: Any, turn: int, imagination: Any = None
) -> tuple[Any, float]:
    """An untrained policy's trials, and the frames a second."""
    started = time.perf_counter()
    request = Request(np.uint32([0, turn]), "train", ids, False, imagination)
    trials = setup.collector.collect(state.policy, request)
    return trials, trials.valid.sum() / (time.perf_counter() - started)


def cheetah(scratch: Path) -> Results:
    """In turns: local workers, Ray's actors, and the bare loops."""
    here, on_ray = (
        plan("varibad", "cheetah-vel", "default", 0, x) for x in ({}, {"run.ray": "local"})
    )
    state, rows = here.learner.init(np.random.default_rng(0)), []
    ids, same = np.zeros(here.config.run.trials_per_iteration, np.int32), True
    with (
        closing(here),
        closing(on_ray),
        multiprocessing.get_context("spawn").Pool(len(CORES)) as pool,
    ):
        for turn in range(WARM_UP + BATCHES):
            (trials, rate), (others, ray_rate) = (
                _batch(x, state, ids, turn) for x in (here, on_ray)
            )
            same &= jax.tree.all(jax.tree.map(np.array_equal, trials, others))
            bare = sum(pool.map(_bare_rate, [trials.valid.size // len(CORES)] * len(CORES)))
            rows.append((rate, ray_rate, bare, here.collector.acting_share))
    medians = np.median(rows[WARM_UP:], axis=0).tolist()
    return dict(zip(("collector", "ray", "bare", "acting"), medians, strict=True)) | {
        "same": bool(same)
    }


def ml10(scratch: Path) -> Results:
    setup, rows = plan("sdvt", "metaworld:ML10", "default", 0, {}), []
    state = setup.learner.init(rng := np.random.default_rng(0))
    imagination = dataclasses.replace(state.virtual, ratio=np.float32(0.1))
    with closing(setup), multiprocessing.get_context("spawn").Pool(len(CORES)) as pool:
        for turn in range(WARM_UP + BATCHES):
            ids = deal(rng, setup.record.spec, "train", setup.config.run.trials_per_iteration)
            trials, rate = _batch(setup, state, ids, turn, imagination)
            if turn >= WARM_UP:
                seconds = mean(pool.map(_bare_seconds, np.array_split(ids, len(CORES))))
                rows.append((rate, trials.valid.sum() / seconds, setup.collector.acting_share))
    return dict(zip(("collector", "bare", "acting"), np.median(rows, axis=0).tolist(), strict=True))


def _training_rate(out: Path, env: str, frames: int, *flags: object) -> float:
    """Frames a second between the first evaluation and the last."""
    command = (*BELIEFRL, "train", "varibad", env, "--out", out, "--frames", frames, *flags)
    (start, done, _), *_, (end, total, _) = execute(*command).evaluations()
    return (total - done) / (end - start)


def cheetah_training(scratch: Path) -> Results:
    """A fifth of the preset's frames, with evaluations as far apart as in the whole."""
    rows = []
    with multiprocessing.get_context("spawn").Pool(len(CORES)) as pool:
        for seed in SEEDS:
            before = sum(pool.map(_bare_rate, [40_000] * len(CORES)))
            flags = ("--seed", seed, "--run.evaluations", 2)
            rate = _training_rate(scratch / str(seed), "cheetah-vel", 400_000, *flags)
            rows.append((rate, mean([before, sum(pool.map(_bare_rate, [40_000] * len(CORES)))])))
    return dict(zip(("training", "bare"), np.median(rows, axis=0).tolist(), strict=True))


def long_limit(scratch: Path) -> float:
    """The time a frame with episodes of 10 steps under a limit of 2,000, against one of 10."""
    ratios = []
    for seed in SEEDS:
        short, long = (
            _training_rate(
                scratch / f"{limit}-{seed}",
                "benchmarks.families:Brief",
                300_000,
                *("--seed", seed, "--max-episode-steps", limit, "--run.evaluations", 4),
            )
            for limit in (10, 2000)
        )
        ratios.append(short / long)
    return median(ratios)


def memory(scratch: Path) -> float:
    """The most that a default training and its workers hold together, in GB, from a cold cache."""
    command = [*BELIEFRL, "train", "varibad", "benchmarks.families:Motor", "--out", scratch / "run"]
    variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(scratch / "cache")}
    process, peak = psutil.Popen([*command, "--quiet"], cwd=ROOT, env=variables), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(x.memory_info().rss for x in family))
        time.sleep(0.1)
    assert not process.returncode
    return peak / 1e9


def render(results: Results) -> str:
    rows = []
    for name, label in (("cheetah", "cheetah-vel"), ("ml10", "ML10")):
        rates = results[name]
        share = rates["collector"] / rates["bare"]
        measured = (
            f"{rates['collector']:,.0f} frames/s, {share:.0%} of the bare simulator's; "
            f"acting takes {rates['acting']:.0%} of the time"
        )
        rows.append((f"Collection on {label}", measured))
    rates = results["cheetah"]
    slower = rates["collector"] / rates["ray"] - 1
    measured = f"{'the same' if rates['same'] else 'other'} trials, {slower:+.0%} in time"
    rows.append(("cheetah-vel on Ray, against local workers", measured))
    share = results["cheetah_training"]["training"] / results["cheetah_training"]["bare"]
    longer, peak = results["long_limit"], results["memory"]
    rows += [
        ("Training on cheetah-vel", f"{share:.0%} of the bare simulator's rate"),
        ("A time limit 200 times the episodes' length", f"{longer:.2f} times the time a frame"),
        ("Peak memory of a default training, with its workers", f"{peak:.2f} GB"),
    ]
    return table(("Figure", "Measured"), rows)


if __name__ == "__main__":
    main(
        "speed",
        {x.__name__: x for x in (cheetah, ml10, cheetah_training, long_limit, memory)},
        render,
    )
