"""Kills, full disks and other faults; growth with size; and memory over an hour.

It mounts small disks of its own, so run it under `unshare --map-root-user --mount`.
"""

import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

import beliefrl
from beliefrl.store.folder import Folder
from benchmarks.common import BELIEFRL, ROOT, Results, contents, execute, main, table

OFTEN = {"run.trials_per_iteration": 8, "run.checkpoint_seconds": 0.02, "run.evaluation_trials": 8}
PENDULUM = {"env.vary": "g=2..15", "env.max_episode_steps": 20, "run.workers": 2}
PENDULUM |= {"run.env_timeout": 10}
OVERLAP = OFTEN | PENDULUM | {"run.frames": 32_000, "run.overlap": True}
RUNS_ON = {"env.continuing": True, "env.change_every": 50}
JOBS = {
    "compiled": ("varibad", "gridworld", OFTEN | {"run.frames": 96_000}),
    "replay": ("mql", "gym:Pendulum-v1", OFTEN | PENDULUM | {"run.frames": 9_600}),
    "overlap": ("varibad", "gym:Pendulum-v1", OVERLAP),
    "plateau": ("oracle", "gridworld", OFTEN | {"run.stop": "plateau", "run.frames": 600_000}),
    "limit": ("varibad", "gym:Pendulum-v1", OVERLAP | RUNS_ON),
}
LABELS = ROOT / "benchmarks" / "families" / "swing.toml"
ARGUMENTS = {"limit": {"labels": LABELS, "require": 'P<=0.1 [F "fast"]'}}
SIZES = {
    "Trial length": ("wind", "--env.max-episode-steps", 75),
    "Trial length in Python": ("gym:Pendulum-v1", "--env.max-episode-steps", 50),
    "Tasks": ("semicircle", "--run.train-tasks", 10_000),
}
ITERATIONS, TRIALS, HOUR = 30, 32, 3600


def _train(job: str, out: Path) -> beliefrl.Run:
    method, env, settings = JOBS[job]
    given = {"config": settings, "progress": False} | ARGUMENTS.get(job, {})
    return beliefrl.train(method, env, out=out, **given, calibrate=False)


def _finish(job: str, out: Path) -> object:
    if not Folder(out).record_file.exists():
        return contents(_train(job, out))
    return contents(beliefrl.resume(out, progress=False, calibrate=False))


def _start(job: str, out: Path) -> psutil.Popen:
    method, env, settings = JOBS[job]
    flags = (f"--{k}={x}" for k, x in (settings | ARGUMENTS.get(job, {})).items())
    command = ["train", method, env, "--out", out, *flags]
    command = ["resume", out] if Folder(out).record_file.exists() else command
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return psutil.Popen([*BELIEFRL, *map(str, command), "--quiet", "--no-calibrate"], **pipes)


def _await_progress(process: psutil.Popen, out: Path) -> None:
    before = beliefrl.Run(out).frames
    while process.poll() is None and beliefrl.Run(out).frames == before:
        time.sleep(0.005)


def _refused(call: Callable[..., object], *arguments: object, saying: str = "") -> bool:
    try:
        call(*arguments)
    except beliefrl.BeliefRLError as error:
        return saying in str(error)
    return False


@contextmanager
def _disk(place: Path, size: object) -> Iterator[Callable[[str], object]]:
    """Gives a function that changes its options."""
    place.mkdir()
    subprocess.check_call(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", place])
    try:
        yield lambda options: subprocess.check_call(["mount", "-o", f"remount,{options}", place])
    finally:
        subprocess.check_call(["umount", place])


def _kill_often(job: str, least: int, scratch: Path) -> list[bool]:
    """Kills runs again and again until each ends, a fifth of the times in the start-up. A kill
    passes if its run loses nothing and ends identical."""
    rng, passed, unbroken = np.random.default_rng(0), [], _train(job, scratch / job)
    if job == "plateau" and unbroken.frames >= JOBS[job][2]["run.frames"]:
        raise RuntimeError("The run did not stop on a plateau.")
    while len(passed) < least:
        out, kept = scratch / "killed", []
        while True:
            process, early = _start(job, out), rng.random() < 0.2
            if not early:
                _await_progress(process, out)
            time.sleep(rng.uniform(0, 4 if early else 0.6))
            if process.poll() is not None:
                break
            saved = beliefrl.Run(out).frames
            process.kill()
            process.communicate()
            opens = not saved or not _refused(beliefrl.load, out)
            kept.append(opens and beliefrl.Run(out).frames >= saved)
            if saved == unbroken.frames:
                break
        same = _finish(job, out) == contents(unbroken)
        passed += [same and each for each in kept]
        shutil.rmtree(out)
    return passed


def kills(scratch: Path) -> list[bool]:
    return _kill_often("compiled", 50, scratch) + _kill_often("replay", 50, scratch)


def kills_in_overlap(scratch: Path) -> list[bool]:
    return _kill_often("overlap", 15, scratch)


def kills_to_a_plateau(scratch: Path) -> list[bool]:
    return _kill_often("plateau", 15, scratch)


def kills_under_a_limit(scratch: Path) -> list[bool]:
    return _kill_often("limit", 15, scratch)


def full_disks(scratch: Path) -> list[bool]:
    passed = []
    for job in ("compiled", "replay"):
        whole = _train(job, scratch / job)
        size = sum(file.stat().st_size for file in whole.path.rglob("*") if file.is_file())
        for share in (0.002, 0.1, 0.4, 0.7, 0.95):
            with _disk(place := scratch / f"{job}{share}", int(share * size)) as change:
                stopped = _refused(_train, job, place / "run", saying="No space left")
                change("size=1g")
                passed.append(stopped and _finish(job, place / "run") == contents(whole))
    return passed


def read_only(scratch: Path) -> list[bool]:
    """Writing is refused, and reading works."""
    with _disk(place := scratch / "disk", "1g") as change:
        run = _train("compiled", place / "run")
        change("ro")
        writers = [
            lambda: beliefrl.resume(run, frames=200_000),
            lambda: _train("compiled", place / "other"),
            lambda: beliefrl.report(run),
            lambda: beliefrl.export(run, out=place / "export"),
        ]
        readers = [
            lambda: beliefrl.load(run),
            lambda: beliefrl.evaluate(run),
            lambda: beliefrl.report(run, out=scratch / "page.html"),
            lambda: beliefrl.export(run, out=scratch / "export"),
        ]
        refused = [_refused(call, saying="Read-only") for call in writers]
        return refused + [not _refused(call) for call in readers]


def _harm_workers(harm: signal.Signals, saying: str, scratch: Path) -> list[bool]:
    passed = []
    for job in ("replay", "overlap"):
        whole, out, told = contents(_train(job, scratch / job)), scratch / f"harmed {job}", []
        for _ in range(3):
            _await_progress(process := _start(job, out), out)
            (worker := process.children()[-1]).send_signal(harm)
            said = process.communicate()[1]
            clear = process.returncode == 1 and saying in said and "Traceback" not in said
            told.append(clear and not worker.is_running())
        same = _finish(job, out) == whole
        passed += [same and each for each in told]
    return passed


def dead_workers(scratch: Path) -> list[bool]:
    return _harm_workers(signal.SIGKILL, "SIGKILL", scratch)


def hung_workers(scratch: Path) -> list[bool]:
    return _harm_workers(signal.SIGSTOP, "hung", scratch)


def two_writers(scratch: Path) -> list[bool]:
    whole, passed = contents(_train("compiled", scratch / "whole")), []
    for attempt in range(5):
        both = [_start("compiled", out := scratch / str(attempt)) for _ in range(2)]
        said = "".join(process.communicate()[1] for process in both)
        codes = sorted(process.returncode for process in both)
        passed.append(codes == [0, 2] and "Traceback" not in said and contents(out) == whole)
    return passed


def damage(scratch: Path) -> list[bool]:
    """A cut or a flipped bit, half of them in the header. It passes if resuming refuses it."""
    run, rng, passed = _train("compiled", scratch / "run"), np.random.default_rng(0), []
    whole, file = contents(run), Folder(run).checkpoint_file(run.frames)
    original = file.read_bytes()
    for attempt in range(100):
        header = 8 + int.from_bytes(original[:8], "little")
        harmed, at = bytearray(original), rng.integers(header if attempt % 2 else len(original))
        harmed[at] ^= 1 << int(rng.integers(8))
        file.write_bytes(harmed if attempt % 4 < 2 else original[:at])
        passed.append(_refused(beliefrl.resume, run, saying=file.name))
    file.unlink()
    same = _finish("compiled", run.path) == whole
    return [same and each for each in passed]


def growth(scratch: Path) -> Results:
    """The same number of iterations at each size; the time leaves out the first third."""

    def measure(env: str, flag: str, size: int) -> Results:
        steps = {"wind": size, "gym:Pendulum-v1": 2 * size}.get(env, 120)
        flags = ("--frames", ITERATIONS * TRIALS * steps, "--run.trials-per-iteration", TRIALS)
        flags += (flag, size, "--run.evaluations", 3, "--run.evaluation-trials", TRIALS)
        out = scratch / f"{env[:3]}{size}"
        done = execute(*BELIEFRL, "train", "varibad", env, "--no-calibrate", "--out", out, *flags)
        (start, *_), *_, (end, *_) = done.evaluations()
        return {"size": size, "seconds": end - start, "peak_gb": done.peak_gb}

    return {
        name: [measure(env, flag, size * times) for times in (1, 10)]
        for name, (env, flag, size) in SIZES.items()
    }


def hour(scratch: Path) -> Results:
    """The memory of the trainer and its two workers, each minute, without mapped files."""
    command = ("train", "varibad", "gym:Pendulum-v1", "--vary", "g=2..15", "--out", scratch / "run")
    flags = ("--frames", "1e9", "--run.evaluations", 5000, "--run.workers", 2, "--quiet")
    flags += ("--no-calibrate",)
    process = psutil.Popen([*BELIEFRL, *map(str, (*command, *flags, "--max-seconds", HOUR))])
    gb = []
    while True:
        with suppress(psutil.TimeoutExpired):
            if code := process.wait(60):
                raise RuntimeError(f"The run ended with {code}.")
            return {"gb": gb, "frames": beliefrl.Run(scratch / "run").frames}
        held = [x.memory_info() for x in (process, *process.children())]
        gb.append(sum(x.rss - x.shared for x in held) / 1e9)


FAULTS = {
    kills: ("`kill -9` at a random moment", "loses no checkpoint, and ends identical"),
    kills_in_overlap: ("The same, while it collects and learns at once", "likewise"),
    kills_to_a_plateau: ("The same, up to a stop on a plateau", "likewise"),
    kills_under_a_limit: ("The same, on a continuing job under `--require`", "likewise"),
    full_disks: ("A disk that fills", "says so, and ends identical once there is room"),
    read_only: ("A read-only folder", "refuses each write, and serves each read"),
    dead_workers: ("A worker killed", "says so, and ends identical"),
    hung_workers: ("A worker frozen", "says so, ends that worker, and ends identical"),
    two_writers: ("Two trainings started on one folder", "refuses one, and ends identical"),
    damage: ("A checkpoint cut short, or one bit flipped", "refuses it; the one before serves"),
}


def render(results: Results) -> str:
    faults = [
        [name, expected, f"{sum(passed := results[part.__name__])} of {len(passed)}"]
        for part, (name, expected) in FAULTS.items()
    ]
    sizes = []
    for name, (usual, large) in results["growth"].items():
        time, memory = (large[key] / usual[key] for key in ("seconds", "peak_gb"))
        label = f"{name}, {usual['size']:,} to {large['size']:,}"
        sizes.append([label, f"time {time:.1f}×, memory {memory:.1f}×"])
    gb, frames = results["hour"]["gb"], results["hour"]["frames"]
    # Against the lowest so far, or memory that is given back once would hide a leak.
    levels = np.array([np.median(minutes) for minutes in np.array_split(gb, 12)])
    rise = (levels / np.minimum.accumulate(levels)).max() - 1
    measured = f"{levels[0]:.2f} GB, {levels[-1]:.2f} GB at the end; largest rise {rise:.1%}"
    label = f"Memory over an hour and {frames / 1e6:.0f} million frames"
    sizes.append([label, measured])
    tables = (["Fault", "The run", "Passed"], faults), (["Size", "Measured"], sizes)
    return "\n\n".join(table(*each) for each in tables)


if __name__ == "__main__":
    main("faults", {part.__name__: part for part in (*FAULTS, growth, hour)}, render)
