"""Our methods on Meta-World. Run on an idle Linux machine; it takes ten hours of one core."""

import json
import multiprocessing
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import psutil

from beliefrl.store.files import load_arrays, load_facts, save_tree
from beliefrl.store.folder import Folder
from beliefrl.store.metrics import read_columns
from benchmarks.common import BELIEFRL, CORES, ROOT, Results, execute, main, table

PROTOCOLS = ("sdvt", "farama")
REACH = {
    "SDVT": ("sdvt",),
    "Memoryless": ("memoryless",),
}
ML10 = {
    "varibad": ("VariBAD, told the task in training", ("--preset", "short"), (100, 50)),
    "rl2": ("RL²", ("--preset", "short"), (50, 50)),
    "sdvt": ("SDVT", (), (30, 20)),
}
"""A label, flags, and the trials that are scored in each split."""
# Kept, so that an interrupted benchmark goes on from where it was. Delete them to start anew.
KEPT = ROOT / "runs"
CURVE = "ml10.png"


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


def ml10(method: str, scratch: Path) -> Results:
    out, (_, flags, trials) = KEPT / f"benchmark-ml10-{method}", ML10[method]
    started = ("train", method, "metaworld:ML10", *flags, "--out", out)
    execute(*BELIEFRL, *(("resume", out) if out.exists() else started), "--no-calibrate")
    published = ("--protocol", "sdvt", "--steps", 500)
    classes = [
        {key: value for key, value in row.items() if key != "composition"}
        for split, count in zip(("train", "test"), trials, strict=True)
        for row in _evaluated(out, *published, "--split", split, "--trials", count)["classes"]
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
    flags += ("--no-calibrate",)
    peaks = {"start": _peak_gb("train", "sdvt", "metaworld:ML45", "--out", out, *flags)}
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        buffer = pool.apply(_fill_buffer, [max(Folder(out).checkpoints().values())])
    peaks["resume, train and calibrate"] = _peak_gb("resume", out, "--frames", 2 * batch)
    asked = ("--split", "both", "--protocol", "sdvt", "--trials", 2)
    peaks["evaluate"] = _peak_gb("evaluate", out, *asked)
    assert _progress(out)["frames"] >= 2 * batch
    return {"buffer": buffer, "peaks": peaks}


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


def _class_table(runs: dict[str, Results]) -> str:
    def cell(rows: list[Results]) -> str:
        success, earned = (mean(x[key] for x in rows) for key in ("success", "episode_return"))
        return f"{success:.2f} ({earned:,.0f})"

    rows = [["Frames", *(f"{run['frames']:,}" for run in runs.values())]]
    for split in ("train", "test"):
        classes = [[x for x in run["classes"] if x["split"] == split] for run in runs.values()]
        rows += [[row[0]["name"], *(cell([x]) for x in row)] for row in zip(*classes, strict=True)]
        rows.append([f"**{split} mean**", *(f"**{cell(x)}**" for x in classes)])
        rows.append(["Trials a class", *(x[0]["trials"] for x in classes)])
    return table(["ML10, `sdvt` protocol: success (return)", *runs], rows)


def _draw_curves(runs: dict[str, Results]) -> str:
    from matplotlib.figure import Figure

    figure = Figure((7, 3), layout="constrained")
    titles = {"train/return": "Training classes", "eval/return": "Held-out classes"}
    for axes, (name, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        for label, run in runs.items():
            frames, returns = (np.array(run["curve"][key]) for key in ("frames", name))
            axes.plot(frames / 1e6, returns / 2, "o-", label=label)
        axes.set(title=title, xlabel="million frames", ylabel="return in 200 steps", xlim=0, ylim=0)
        axes.label_outer()
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(ROOT / "docs" / "methods" / CURVE, dpi=110)
    return f"![Learning curves on ML10]({CURVE})"


def render(results: Results) -> str:
    memory = results["ml45"]
    peaks = [f"{size:.1f} GB" for size in memory["peaks"].values()]
    row = [f"ML45 `paper`, its {memory['buffer']:.2f} GB buffer full", *peaks]
    sizes = table(["Peak memory to", *memory["peaks"]], [row])
    runs = {label: results[f"ml10_{method}"] for method, (label, *_) in ML10.items()}
    short = {label: run for label, run in runs.items() if label != "SDVT"}
    return "\n\n".join([_reach_table(results), _class_table(runs), _draw_curves(short), sizes])


if __name__ == "__main__":
    parts = {f"reach{index}": partial(reach, label) for index, label in enumerate(REACH)}
    parts |= {f"ml10_{method}": partial(ml10, method) for method in ML10} | {"ml45": ml45}
    main("meta_world", parts, render)
