"""SDVT on Meta-World. Run on an idle Linux machine; it takes about four hours of one core."""

import dataclasses
import json
import multiprocessing
import threading
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np
import psutil

from beliefrl.data.acting import Request
from beliefrl.envs.classes import deal
from beliefrl.envs.registry import find_env
from beliefrl.runs.folder import Folder
from beliefrl.runs.metrics import read_columns
from beliefrl.runs.setup import plan
from beliefrl.runs.storage import load_arrays, load_facts, save_tree
from benchmarks.common import BELIEFRL, CORES, ROOT, Results, execute, main, table, verdict

PROTOCOLS = ("sdvt", "farama")
REACH = {
    "SDVT": ("sdvt",),
    "Memoryless": ("memoryless",),
}
# Kept, so that an interrupted benchmark goes on from where it was. Delete them to start anew.
KEPT = ROOT / "runs"
CURVE = "ml10.png"
# Batches in which workers still build simulators; the bare ones are built beforehand too.
WARM_UP = 5


def _evaluated(run: Path, *flags: object) -> Results:
    return json.loads(execute(*BELIEFRL, "evaluate", run, "--json", *flags).lines[-1][1])


def _progress(run: Path) -> Results:
    return load_facts(max(Folder(run).checkpoints().values()))


def reach(label: str, scratch: Path) -> Results:
    (method, *flags), out = REACH[label], KEPT / f"benchmark-reach{list(REACH).index(label)}"
    started = ("train", method, "metaworld:ML1/reach", "--out", out, *flags)
    execute(*BELIEFRL, *(("resume", out) if out.exists() else started))
    scored = {name: _evaluated(out, "--protocol", name) for name in PROTOCOLS}
    kept = ("success", "trial_return", "trials")
    scores = {name: {key: found[key] for key in kept} for name, found in scored.items()}
    return _progress(out) | scores | {"cores": len(CORES)}


def ml10(scratch: Path) -> Results:
    out = KEPT / "benchmark-ml10"
    if not out.exists():
        execute(*BELIEFRL, "train", "sdvt", "metaworld:ML10", "--out", out, "--max-seconds", 1200)
    execute(*BELIEFRL, "resume", out)
    classes = [
        {key: value for key, value in row.items() if key != "composition"}
        for split, trials in (("train", 30), ("test", 20))
        for row in _evaluated(out, "--protocol", "sdvt", "--split", split, "--trials", trials)[
            "classes"
        ]
    ]
    columns = read_columns(out / "metrics.csv")
    stretches = np.array_split(np.arange(len(columns["frames"])), 10)
    curve = {"frames": [columns["frames"][rows[-1]] for rows in stretches]}
    for name in ("train/return", "eval/return"):
        curve[name] = [float(np.nanmean(columns[name][rows])) for rows in stretches]
    return _progress(out) | {"classes": classes, "curve": curve}


def _peak_gb(*arguments: object) -> float:
    """Of a command and its simulator processes together."""
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.05):
            with suppress(psutil.Error):
                children = psutil.Process().children(recursive=True)
                peak = max(peak, sum(child.memory_info().rss for child in children))

    threading.Thread(target=watch, daemon=True).start()
    finished = execute(*BELIEFRL, *arguments)
    done.set()
    return max(peak / 1e9, finished.peak_gb)


def _fill_buffer(checkpoint: Path) -> float:
    """With copies of the trials that it has. Returns its size in GB."""
    arrays, facts = load_arrays(checkpoint)
    held, size = int(arrays["belief.buffers.0.size"]), 0
    for name, values in arrays.items():
        if name.startswith("belief.buffers.0.rows."):
            arrays[name] = values[np.arange(len(values)) % held]
            arrays["belief.buffers.0.size"], size = np.int32(len(values)), size + values.nbytes
    save_tree(checkpoint, arrays, facts)
    return size / 1e9


def ml45(scratch: Path) -> Results:
    """One iteration, then a second with the buffer full, then one trial of each class."""
    out, batch = scratch / "run", 50_000
    flags = ("--preset", "paper", "--env.variants", 1, "--run.workers", 2, "--frames", batch)
    flags += ("--run.evaluations", 1, "--run.evaluation-trials", 5)
    peaks = {"start": _peak_gb("train", "sdvt", "metaworld:ML45", "--out", out, *flags)}
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        buffer = pool.apply(_fill_buffer, [max(Folder(out).checkpoints().values())])
    peaks["resume and train"] = _peak_gb("resume", out, "--frames", 2 * batch)
    asked = ("--split", "both", "--protocol", "sdvt", "--trials", 2)
    peaks["evaluate"] = _peak_gb("evaluate", out, *asked)
    assert _progress(out)["frames"] >= 2 * batch
    return {"buffer": buffer, "peaks": peaks}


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


def collection(scratch: Path) -> Results:
    """Frames a second, in turns: an untrained SDVT policy on ML10, and the bare simulators."""
    setup, ours, bare = plan("sdvt", "metaworld:ML10", "default", 0, {}), [], []
    rng = np.random.default_rng(0)
    state = setup.learner.init(rng)
    imagination = dataclasses.replace(state.virtual, ratio=np.float32(0.1))
    with closing(setup.collector), multiprocessing.get_context("spawn").Pool(len(CORES)) as pool:
        for turn in range(WARM_UP + 7):
            ids = deal(rng, setup.record.spec, "train", setup.config.run.trials_per_iteration)
            request = Request(np.uint32([0, turn]), "train", ids, False, imagination)
            started = time.perf_counter()
            frames = setup.collector.collect(state.policy, request).valid.sum()
            ours.append(frames / (time.perf_counter() - started))
            if turn >= WARM_UP:
                bare.append(frames / mean(pool.map(_bare_seconds, np.array_split(ids, len(CORES)))))
    return {
        "collector": median(ours[WARM_UP:]),
        "warming": median(ours[1:WARM_UP]),
        "bare": median(bare),
    }


def _reach_table(results: Results) -> str:
    rows = [
        [
            label,
            *(f"{run[name]['success']:.2f}" for name in PROTOCOLS),
            f"{run['sdvt']['trial_return'] / 10:,.0f}",
            f"{run['frames']:,}",
            f"{run['seconds'] / 60:.0f} min on {run['cores']} core{'s' * (run['cores'] > 1)}",
        ]
        for index, label in enumerate(REACH)
        if (run := results.get(f"reach{index}"))
    ]
    header = ["Success (`sdvt`)", "Success (`farama`)", "Return (`sdvt`)", "Frames", "Time"]
    return table(["ML1 reach, held-out goals", *header], rows)


def _class_table(run: Results) -> str:
    scores = {"episode_return": ",.0f", "success": ".2f", "final_return": ",.0f"}
    scores["final_success"] = ".2f"
    rows = []
    for split in ("train", "test"):
        classes = [row for row in run["classes"] if row["split"] == split]
        means = {key: mean(row[key] for row in classes) for key in scores}
        total = {"name": f"**{split} mean**", "trials": sum(row["trials"] for row in classes)}
        for row in [*classes, means | total]:
            rows.append([row["name"], row["trials"], *(format(row[k], scores[k]) for k in scores)])
    title = f"ML10 after {run['frames']:,} frames (`sdvt` protocol)"
    return table([title, "Trials", "Return", "Success", "Final return", "Final success"], rows)


def _draw_curve(curve: Results) -> str:
    from matplotlib.figure import Figure

    figure = Figure((6, 3), layout="constrained")
    axes, frames = figure.subplots(), np.array(curve["frames"]) / 1e6
    lines = {"train/return": "training classes, sampled actions"}
    lines["eval/return"] = "held-out classes, deterministic actions"
    for name, label in lines.items():
        axes.plot(frames, np.array(curve[name]) / 2, "o-", label=label)
    axes.set(xlabel="million frames", ylabel="return an episode", xlim=0, ylim=0)
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs" / "methods" / CURVE, dpi=110)
    return f"![SDVT's learning curve on ML10]({CURVE})"


def render(results: Results) -> str:
    agent, memory, rates = results["reach0"], results["ml45"], results["collection"]
    figures = [
        [
            f"ML1 reach, `{name}` protocol",
            f"{agent[name]['success']:.2f}",
            "≥ 0.6 in 45 min",
            verdict(agent[name]["success"] >= 0.6 and agent["seconds"] <= 45 * 60),
        ]
        for name in PROTOCOLS
    ]
    peaks, share = memory["peaks"], rates["collector"] / rates["bare"]
    figures += [
        [
            f"ML45 `paper`, its {memory['buffer']:.2f} GB buffer full",
            ", ".join(f"{step} {size:.1f} GB" for step, size in peaks.items()),
            "≤ 8 GB",
            verdict(max(peaks.values()) <= 8),
        ],
        [
            "Collection on ML10",
            f"{rates['collector']:,.0f} frames/s, {share:.0%} of the bare simulators'"
            f" ({rates['warming'] / rates['bare']:.0%} while they are being built)",
            "≥ 70%",
            verdict(share >= 0.7),
        ],
    ]
    blocks = [table(["Figure", "Measured", "Target", ""], figures), _reach_table(results)]
    return "\n\n".join(
        [*blocks, _draw_curve(results["ml10"]["curve"]), _class_table(results["ml10"])]
    )


if __name__ == "__main__":
    parts = {f"reach{index}": partial(reach, label) for index, label in enumerate(REACH)}
    parts |= {part.__name__: part for part in (ml10, ml45, collection)}
    main("meta_world", parts, render)
