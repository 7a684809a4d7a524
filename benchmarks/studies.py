"""Studies: many seeds at once, Ray against local processes, and a report on 1,000 runs."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

from beliefrl.store.folder import Folder
from benchmarks.common import (
    BELIEFRL,
    STUDIES,
    Results,
    contents,
    execute,
    main,
    study,
    table,
)

KILL_AFTER_SECONDS = 30


def ten_seeds(scratch: Path) -> Results:
    """Each command starts with an empty compilation cache."""
    train = (*BELIEFRL, "train", "varibad", "gridworld", "--no-calibrate", "--out")
    alone = [execute(*train, scratch / x, cache=scratch / f"{x}.cache").seconds for x in "abc"]
    found: Results = {"alone": sorted(alone)[1]}
    for name, flags in {"processes": (), "vmap": ("--batch", 5)}.items():
        done, outcomes = study("ten_seeds", scratch / name, *flags, cache=scratch / f"{name}.cache")
        returns = [x["evaluation"]["trial_return"] for x in outcomes]
        found[name] = {"seconds": done.seconds, "returns": returns}
    return found


def _contents(out: Path) -> dict[str, object]:
    return {
        run.name: (contents(run), json.loads((run / "outcome.json").read_text())["evaluation"])
        for run in out.glob("runs/*/*/*")
    }


def ray(scratch: Path) -> Results:
    local, outcomes = study("minute_runs", scratch / "local", cache=scratch / "1")
    remote, _ = study("minute_runs", scratch / "ray", "--ray", "local", cache=scratch / "2")
    killing = (STUDIES / "minute_runs.toml", scratch / "killed", KILL_AFTER_SECONDS)
    killed = execute(sys.executable, "-m", "benchmarks.two_nodes", *killing, cache=scratch / "2")
    expected = _contents(scratch / "local")
    return {
        "run_seconds": [x["seconds"] for x in outcomes],
        "seconds": {"local": local.seconds, "ray": remote.seconds, "killed": killed.seconds},
        "runs": {name: len(_contents(scratch / name)) for name in ("local", "ray", "killed")},
        "same": {name: _contents(scratch / name) == expected for name in ("ray", "killed")},
    }


def report(scratch: Path) -> Results:
    """Ten real runs, copied under the names of 10 methods on 10 environments."""
    study("ten_seeds", scratch / "real")
    folders = []
    for source in scratch.glob("real/runs/*/*/*"):
        record = Folder(source).read_record()
        for index in range(100):
            folders.append(scratch / f"{index}-{record.seed}")
            shutil.copytree(source, folders[-1], copy_function=lambda x, y: Path(y).hardlink_to(x))
            names = {"env_label": f"family {index // 10}", "preset": f"variant {index % 10}"}
            dataclasses.replace(record, **names).write(Folder(folders[-1]).record_file)
    done = execute(*BELIEFRL, "report", *folders, "--out", page := scratch / "page.html")
    size = page.stat().st_size / 1e6
    return {"runs": len(folders), "seconds": done.seconds, "peak_gb": done.peak_gb, "page_mb": size}


def render(results: Results) -> str:
    seeds, ray, page = results["ten_seeds"], results["ray"], results["report"]

    def together(name: str) -> str:
        ratio, worst = seeds[name]["seconds"] / seeds["alone"], min(seeds[name]["returns"])
        text = f"{seeds[name]['seconds']:.0f} s, {ratio:.1f}× one cold run's {seeds['alone']:.1f} s"
        return f"{text}; worst return {worst:.1f}"

    def sameness(name: str) -> str:
        count = f"{ray['runs'][name]} of {ray['runs']['local']} runs"
        return f"{count}, {'identical' if ray['same'][name] else 'different'}"

    seconds = ray["seconds"]
    slower = seconds["ray"] / seconds["local"] - 1
    rows = [
        ["10 seeds of gridworld VariBAD", together("processes")],
        ["The same with `--batch 5`", together("vmap")],
        [
            f"`--ray local`, runs of {min(ray['run_seconds']):.0f} s or more",
            f"{sameness('ray')}; {seconds['ray']:.0f} s against {seconds['local']:.0f} s, "
            f"{slower:+.0%}",
        ],
        [f"One of two nodes killed {KILL_AFTER_SECONDS} s into a run", sameness("killed")],
        [
            f"A report on {page['runs']:,} runs",
            f"{page['seconds']:.0f} s, {page['peak_gb']:.2f} GB; a {page['page_mb']:.1f} MB page",
        ],
    ]
    return table(["Figure", "Measured"], rows)


if __name__ == "__main__":
    main("studies", {"ten_seeds": ten_seeds, "ray": ray, "report": report}, render)
