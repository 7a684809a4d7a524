"""Running commands under measurement, and writing the figures into the docs."""

import argparse
import json
import math
import os
import platform
import queue
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.numpy import load_file
from scipy import stats

ROOT = Path(__file__).parents[1]
CORES = sorted(os.sched_getaffinity(0))[:2]
BELIEFRL = (sys.executable, "-m", "beliefrl")
RESULTS = ROOT / "benchmarks" / "results"
STUDIES = ROOT / "benchmarks" / "study_files"
NO_SIMULATOR = object()
Results = dict[str, Any]


class Finished(NamedTuple):
    seconds: float
    peak_gb: float
    lines: list[tuple[float, str]]
    """Each line of output, with the seconds since the process was started."""

    def evaluations(self) -> list[tuple[float, int, float]]:
        """(seconds, frames, return) of each progress line."""
        found = ((t, re.search(r"([\d,]+) of .* frames, return (\S+)", x)) for t, x in self.lines)
        return [(t, int(m[1].replace(",", "")), float(m[2])) for t, m in found if m]


def execute(
    *command: object,
    cache: Path | None = None,
    cores: Sequence[int] = CORES,
    until: Callable[[str], bool] = lambda line: False,
    limit: float = math.inf,
) -> Finished:
    """Run a command on `cores`, to its end or until a line of its output satisfies `until`.

    The first line after `limit` seconds ends it too.
    """
    environment = dict(os.environ)
    if cache:
        # As in the library's own cache; JAX alone would leave out programs of under a second.
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
        environment["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    pinned = ["taskset", "-c", ",".join(map(str, cores)), *map(str, command)]
    started, lines, stopped = time.monotonic(), [], False
    process = subprocess.Popen(
        pinned,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
        cwd=ROOT,
    )
    assert process.stdout is not None
    for line in process.stdout:
        lines.append((time.monotonic() - started, line.rstrip()))
        if not stopped and (stopped := until(line) or lines[-1][0] >= limit):
            os.kill(process.pid, 9)
    _, status, usage = os.wait4(process.pid, 0)
    if status and not stopped:
        raise RuntimeError("\n".join([" ".join(pinned), *(line for _, line in lines)]))
    return Finished(time.monotonic() - started, usage.ru_maxrss * 1024 / 1e9, lines)


def first_release(scratch: Path) -> tuple[str, str]:
    """The start of a command that runs release 0.1.0 instead."""
    source = subprocess.check_output(["git", "archive", "0d50278", "src"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", scratch], input=source, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", scratch / "src"], check=True)
    return "env", f"PYTHONPATH={scratch / 'src'}"


def train_and_evaluate(
    out: Path,
    method: str,
    env: str,
    *flags: object,
    cores: Sequence[int],
    trials: int = 4096,
    split: str = "test",
) -> Results:
    """With the flag NO_SIMULATOR, `env` is given only for the evaluation."""
    early, late = ((), ("--env", env)) if NO_SIMULATOR in flags else ((env,), ())
    flags = tuple(flag for flag in flags if flag is not NO_SIMULATOR)
    flags += ("--no-calibrate",)
    trained = execute(*BELIEFRL, "train", method, *early, "--out", out, *flags, cores=cores)
    asked = ("--json", "--trials", trials, "--split", split, *late)
    evaluated = execute(*BELIEFRL, "evaluate", out, *asked, cores=cores)
    evaluation = json.loads(evaluated.lines[-1][1])
    kept = {name: evaluation[name] for name in ("trial_return", "episode_returns", "references")}
    frames = int(max(Path(out, "checkpoints").glob("*.safetensors")).stem)
    return kept | {"seconds": trained.seconds, "frames": frames}


def study(
    name: str, out: Path, *flags: object, cache: Path | None = None
) -> tuple[Finished, list[Results]]:
    """Runs one of the study files. Also gives the outcome of each of its runs."""
    done = execute(*BELIEFRL, "study", STUDIES / f"{name}.toml", "--out", out, *flags, cache=cache)
    return done, json.loads((out / "results.json").read_text())["outcomes"]


def contents(run: Any) -> tuple[bytes, dict[str, bytes]]:
    """Its metrics and its last checkpoint."""
    arrays = load_file(max(Path(run, "checkpoints").glob("*.safetensors")))
    return Path(run, "metrics.csv").read_bytes(), {k: x.tobytes() for k, x in arrays.items()}


def side_by_side(job: Callable[[Any, list[int]], Any], items: Iterable[Any]) -> list[Any]:
    """`job(item, cores)` for each item, two at a time, each on a core of its own."""
    free: queue.Queue[int] = queue.Queue()
    for core in CORES:
        free.put(core)

    def on_a_core(item: Any) -> Any:
        core = free.get()
        try:
            return job(item, [core])
        finally:
            free.put(core)

    with ThreadPoolExecutor(len(CORES)) as pool:
        return list(pool.map(on_a_core, items))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def with_margin(values: Sequence[float], form: str = ".1f") -> str:
    """The mean, and half of its 95% interval."""
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{statistics.mean(values):{form}} ± {half:{form}}"


def lead(values: Sequence[float], control: Sequence[float], form: str = "+.1f") -> str:
    """The difference of the means, with Welch's 95% interval."""
    low, high = stats.ttest_ind(values, control, equal_var=False).confidence_interval()
    difference = statistics.mean(values) - statistics.mean(control)
    return f"{difference:{form}} ({low:{form}} to {high:{form}})"


def listed(values: Iterable[float], form: str) -> str:
    return ", ".join(format(value, form) for value in values)


def stored(name: str) -> Results:
    """What that benchmark has measured so far."""
    file = RESULTS / f"{name}.json"
    return json.loads(file.read_text()) if file.exists() else {}


def main(
    name: str,
    parts: Mapping[str, Callable[[Path], Any]],
    render: Callable[[Results], str],
    needed: Iterable[str] | None = None,
) -> None:
    """Measure the parts asked for, keep their results, and rewrite the marked block in the docs."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--only", nargs="*", choices=list(parts), default=list(parts))
    for part in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            measured = parts[part](Path(scratch))
        print(part, json.dumps(measured, default=float), flush=True)
        results = stored(name)
        results |= {part: measured, "machines": results.get("machines", {}) | {part: _machine()}}
        rounded = json.loads(
            json.dumps(results, default=float), parse_float=lambda text: float(f"{float(text):.6g}")
        )
        entries = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rounded.items())
        (RESULTS / f"{name}.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
    results = stored(name)
    if missing := set(needed or parts) - results.keys():
        sys.exit(f"The table is written once these are measured too: {', '.join(missing)}")
    opening, closing = f"<!-- {name} -->\n", f"<!-- /{name} -->"
    (page,) = (page for page in (ROOT / "docs").rglob("*.md") if opening in page.read_text())
    before, rest = page.read_text().split(opening)
    block = f"{render(results)}\n\n{_footer(results['machines'].values())}\n"
    page.write_text(before + opening + block + closing + rest.split(closing)[1])
    print(block)


def _machine() -> list[object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    software = f"Python {platform.python_version()}, JAX {version('jax')}"
    return [len(CORES), model[1] if model else platform.machine(), software]


def _footer(machines: Iterable[Sequence[object]]) -> str:
    cores, models, software = (
        " or ".join(sorted(set(map(str, column)))) for column in zip(*machines, strict=True)
    )
    return f"Measured on {cores} core{'s' * (cores != '1')} ({models}), no GPU, {software}."
