"""DrQ-v2: learning, the time of an update beside PyTorch's, and the size of the replay."""

import os
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import jax
import numpy as np

import beliefrl
from beliefrl.core.collector import Request
from beliefrl.envs.tour.family import Tour
from beliefrl.store.files import load_facts
from beliefrl.store.folder import Folder
from beliefrl.training.setup import plan
from benchmarks.common import CORES, Results, execute, main, table, train_and_evaluate

SEEDS, TURNS, UPDATES = range(3), 3, 4


def pendulum(seed: int, scratch: Path) -> Results:
    """Both agents are evaluated on the same starts."""
    return {
        method: train_and_evaluate(
            scratch / method, method, env, "--seed", seed, cores=CORES, trials=128
        )
        for method, env in (("drqv2", "pixel-pendulum"), ("sac", "pendulum"))
    }


def update(scratch: Path) -> Results:
    """Seconds for the paper's update, in turns. Ours includes drawing the batch from the replay."""
    settings = {
        "replay.rows": 2000,
        "replay.warmup_frames": 1,
        "td.frames_per_update": 200 / UPDATES,
    }
    setup, rng = plan("drqv2", "pixel-pendulum", "paper", 0, settings), np.random.default_rng(0)
    learner, state = setup.learner, setup.learner.init(rng)
    with closing(setup):
        request = Request(np.zeros(2, np.uint32), "train", np.zeros(1, int), False)
        trials = setup.collector.collect(learner.policy(state), request)
    state, replay = learner.measure(state, trials, jax.random.key(0))[0], learner.new_replay()
    state, ours, theirs = learner.train_from_replay(state, replay, trials, rng)[0], [], []
    python = os.environ.get("TORCH_PYTHON", sys.executable)
    for _ in range(TURNS):
        started = time.perf_counter()
        state = learner.train_from_replay(state, replay, trials, rng)[0]
        ours.append((time.perf_counter() - started) / UPDATES)
        seconds, parameters, version = (
            execute(python, "benchmarks/torch_drq.py").lines[-1][1].split()
        )
        theirs.append(float(seconds))
    nets = state.networks
    trained = jax.tree.leaves((nets.encoder.convolutions, nets.actor, nets.critic))
    assert sum(leaf.size for leaf in trained) == int(parameters)
    return {"ours": median(ours), "torch": median(theirs), "version": version, "cores": len(CORES)}


def replay(scratch: Path) -> Results:
    """Tours are the worst case: the smallest images, the most numbers and the shortest episodes."""
    settings = {"replay.warmup_frames": 5900, "run.evaluation_trials": 2, "run.frames": 6000}
    run = beliefrl.train("drqv2", "tour", out=scratch / "run", config=settings, progress=False)
    folder = Folder(run)
    sizes = [path.stat().st_size for path in folder.replay_folder.iterdir()]
    last = folder.checkpoints()[run.frames]
    assert len(load_facts(last)["replay"]["shards"]) == len(sizes)
    return {
        "ratio": sum(sizes) / (run.frames * Tour().view_size ** 2 * 3),
        "shards": len(sizes),
        "largest": max(sizes) / sum(sizes),
    }


def render(results: Results) -> str:
    runs = [results[f"pendulum{seed}"] for seed in SEEDS]
    random = runs[0]["sac"]["references"]["random"]
    seen, state = ([run[name]["trial_return"] for run in runs] for name in ("drqv2", "sac"))
    shares = [(x - random) / (median(state) - random) for x in seen]
    minutes = max(run["drqv2"]["seconds"] for run in runs) / 60
    frames = runs[0]["drqv2"]["frames"]
    timed, stored = results["update"], results["replay"]
    ratio = timed["ours"] / timed["torch"]
    rows = [
        [
            f"DrQ-v2 on `pixel-pendulum`, {frames:,} frames in {minutes:.1f} min",
            f"{', '.join(f'{x:.0f}' for x in seen)}: {min(shares):.0%} or more of the way from "
            f"random ({random:.0f}) to SAC on the state ({median(state):.0f})",
        ],
        [
            f"One update at 84×84, batch 256, on {timed['cores']} cores",
            f"{timed['ours']:.2f} s, {ratio:.2f}× the {timed['torch']:.2f} s of "
            f"PyTorch {timed['version']}",
        ],
        [
            "The replay of a `tour` run on disk",
            f"{stored['ratio']:.2f}× the bytes of one image a frame; each of {stored['shards']} "
            f"checkpoints wrote {stored['largest']:.0%} of it at most",
        ],
    ]
    return table(["Figure", "Measured"], rows)


if __name__ == "__main__":
    parts = {f"pendulum{seed}": partial(pendulum, seed) for seed in SEEDS}
    main("pixels", parts | {"replay": replay, "update": update}, render)
