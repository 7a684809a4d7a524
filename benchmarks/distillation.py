"""Distillation and certificates: the five single tasks, the gridworld and model size."""

import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import beliefrl
from beliefrl.envs.compiled.gridworld import HIT, Gridworld
from benchmarks.common import BELIEFRL, Results, execute, listed, main, side_by_side, table

SEEDS, PILOT_SEED = (0, 1, 2), 100


class Task(NamedTuple):
    teacher: str
    published_loss: float
    """Of the best WAE-MDP checkpoint in the authors' release."""
    failure: str
    reached: str
    """The label of the step-bounded property."""
    bounds: range


TASKS = {
    "lunar-lander": Task(
        "memoryless",
        0.131,
        'F "reset" & !("contact" & "at_rest")',
        "contact",
        range(60, 400, 10),
    ),
    "acrobot": Task("dqn", 0.649, '!"goal" U "reset"', "goal", range(60, 120, 2)),
    "pendulum": Task("sac", 0.540, 'F "reset" & !"upright"', "upright", range(2, 60, 2)),
    "mountain-car": Task("dqn", 0.382, '!"goal" U "reset"', "goal", range(84, 130)),
    "cartpole": Task("dqn", 0.405, 'F "off_track" | "tilted"', "drifted", range(1, 200, 4)),
}


def _json(*command: object, cores: Sequence[int]) -> tuple[Results, float]:
    done = execute(*BELIEFRL, *command, "--json", cores=cores)
    return json.loads(next(x for _, x in done.lines if x.startswith("{"))), done.seconds


def _return(run: Path, cores: Sequence[int], *flags: object) -> float:
    return _json("evaluate", run, "--trials", 100, *flags, cores=cores)[0]["trial_return"]


def _taught(folder: Path, method: str, env: str, seed: int, cores: Sequence[int]) -> Results:
    command = ("train", method, env, "--out", folder / "teacher", "--seed", seed)
    seconds = execute(*BELIEFRL, *command, cores=cores).seconds
    return {
        "return": _return(folder / "teacher", cores, "--checkpoint", "best"),
        "seconds": seconds,
    }


def _distilled(folder: Path, objective: str, env: str, seed: int, cores: Sequence[int]) -> Results:
    given = ("--teacher", folder / "teacher", "--objective", objective, "--seed", seed)
    done = execute(*BELIEFRL, "distill", env, *given, "--out", folder / objective, cores=cores)
    return {"return": _return(folder / objective, cores), "seconds": done.seconds}


def _certified(run: Path, paths: Sequence[str], cores: Sequence[int], *flags: object) -> Results:
    asked = [part for path in paths for part in ("--property", f"P=? [{path}]")]
    certificate, seconds = _json("certify", run, *asked, *flags, cores=cores)
    kept = {name: certificate[name] for name in ("episodes", "properties", "trial_return", "model")}
    return kept | {
        "transition_loss": certificate["transition_loss"],
        "seconds": seconds,
    }


def _single(folder: Path, name: str, seed: int, cores: Sequence[int]) -> Results:
    task, run = TASKS[name], folder / "imitation"
    found = {"teacher": _taught(folder, task.teacher, name, seed, cores)}
    for objective in ("imitation", "vae", "wae")[: 3 if name == "cartpole" else 1]:
        found[objective] = _distilled(folder, objective, name, seed, cores)
    # Other episodes choose the bound whose probability is nearest a half, the hardest to pin down.
    paths = [task.failure, *(f'F<={bound} "{task.reached}"' for bound in task.bounds)]
    pilot = _certified(
        run, paths, cores, "--model=counts", "--episodes=768", f"--seed={PILOT_SEED}"
    )
    index = min(range(1, len(paths)), key=lambda i: abs(pilot["properties"][i]["observed"] - 0.5))
    found["counts"] = {
        "transition_loss": pilot["transition_loss"]["estimate"],
        "latent": [pilot["properties"][i]["latent"] for i in (0, index)],
    }
    flags = ("--seed", seed, "--model-episodes", 4096)
    return found | {"certificate": _certified(run, [paths[0], paths[index]], cores, *flags)}


def _gridworld(folder: Path, seed: int, cores: Sequence[int]) -> Results:
    found = {"teacher": _taught(folder, "varibad", "gridworld", seed, cores)}
    found["imitation"] = _distilled(folder, "imitation", "gridworld", seed, cores)
    paths = ['F "goal"', 'F<=15 "goal"']
    flags = ("--seed", seed, "--model-episodes", 8192)
    found["certificate"] = _certified(folder / "imitation", paths, cores, *flags)
    return found | {"exact": _exact(beliefrl.load(folder / "imitation"))}


def _exact(agent: beliefrl.Agent) -> list[float]:
    """The share of goals that the loaded agent finds at all, and in its first episode."""
    env, first_hits = Gridworld(), []
    for goal in env.tasks("test"):
        agent.new_task()
        paid = []
        for step in range(env.episodes_per_trial * env.max_episode_steps):
            if not step % env.max_episode_steps:
                cell = np.zeros(2, np.int32)
            cell, _, reward, _, _ = env.step(goal, cell, agent.act(np.asarray(cell)), None)
            agent.observe(np.asarray(cell), float(reward), not (step + 1) % env.max_episode_steps)
            paid.append(reward == HIT)
        first_hits.append(np.argmax(paid) if any(paid) else np.inf)
    return [float(np.mean(np.array(first_hits) < limit)) for limit in (np.inf, 15)]


def _jobs(jobs: list[tuple[str, int]], scratch: Path) -> Results:
    def job(item: tuple[str, int], cores: list[int]) -> Results:
        name, seed = item
        folder = scratch / f"{name}{seed}"
        found = (
            _single(folder, name, seed, cores) if name in TASKS else _gridworld(folder, seed, cores)
        )
        print(name, seed, json.dumps(found), flush=True)
        return found

    done = side_by_side(job, jobs)
    names = dict.fromkeys(name for name, _ in jobs)
    return {
        name: [x for x, job in zip(done, jobs, strict=True) if job[0] == name] for name in names
    }


def control(scratch: Path) -> Results:
    return _jobs([(name, 0) for name in TASKS if name != "cartpole"], scratch)


def seeded(scratch: Path) -> Results:
    return _jobs([(name, seed) for name in ("cartpole", "gridworld") for seed in SEEDS], scratch)


def large(scratch: Path) -> Results:
    done = execute(sys.executable, "-m", "benchmarks.large_model", scratch)
    return json.loads(done.lines[-1][1]) | {"peak_gb": done.peak_gb}


def render(results: Results) -> str:
    runs = {name: (results["control"] | results["seeded"])[name] for name in [*TASKS][::-1]}
    tables = [_returns(runs, results["seeded"]["gridworld"]), _claims(runs), _losses(runs)]
    return "\n\n".join([*tables, _others(results)])


def _returns(runs: Results, grid: list[Results]) -> str:
    rows = []
    for name, seeds in (runs | {"gridworld": grid}).items():
        for objective in (x for x in ("imitation", "vae", "wae") if x in seeds[0]):
            returns = [seed[objective]["return"] for seed in seeds]
            minutes = max(seed[objective]["seconds"] for seed in seeds) / 60
            teachers = listed([seed["teacher"]["return"] for seed in seeds], ".1f")
            rows.append((name, objective, teachers, listed(returns, ".1f"), f"{minutes:.1f}"))
    return table(("Task", "Objective", "Teacher", "Controller", "Minutes"), rows)


def _claims(runs: Results) -> str:
    rows = []
    for name, seeds in runs.items():
        for seed in seeds:
            certificate = seed["certificate"]
            for index, claim in enumerate(certificate["properties"]):
                path = claim["formula"][5:-1].replace("|", "\\|")
                values = (claim["observed"], claim["latent"], seed["counts"]["latent"][index])
                interval = f"{claim['low']:.4f} to {claim['high']:.4f}"
                cells = (f"{certificate['episodes']:,}", interval, *(f"{x:.4f}" for x in values))
                rows.append((name, f"`{path}`", *cells))
    header = ("Task", "Path", "Episodes", "99% interval", "Observed", "Model", "`counts`")
    return table(header, rows)


def _losses(runs: Results) -> str:
    rows = []
    for name, seeds in runs.items():
        certificates = [seed["certificate"] for seed in seeds]
        rows.append(
            (
                name,
                listed([x["transition_loss"]["estimate"] for x in certificates], ".3f"),
                listed([x["transition_loss"]["high"] for x in certificates], ".3f"),
                listed([seed["counts"]["transition_loss"] for seed in seeds], ".3f"),
                f"{TASKS[name].published_loss:.3f}",
                listed([x["model"]["states"] for x in certificates], "d"),
                f"{max(x['seconds'] for x in certificates) / 60:.1f}",
            )
        )
    header = ("Transition loss", "At most", "`counts`", "Published", "States", "Minutes to certify")
    return table(("Task", *header), rows)


def _others(results: Results) -> str:
    runs, grid, big = (
        results["control"] | results["seeded"],
        results["seeded"]["gridworld"],
        results["large"],
    )
    below = sum(
        statistics.mean(x["certificate"]["transition_loss"]["estimate"] for x in runs[name])
        < task.published_loss
        for name, task in TASKS.items()
    )
    rows = [("Tasks below the published transition loss", f"{below} of 5")]
    for index, when in enumerate(("", " in its first episode")):
        model = [seed["certificate"]["properties"][index]["latent"] for seed in grid]
        exact = [seed["exact"][index] for seed in grid]
        measured = f"model {listed(model, '.3f')}; exact {listed(exact, '.3f')}"
        rows.append((f"The gridworld agent finds the goal{when}", measured))
    size = f"{big['states']:,} states, {big['transitions']:,} transitions"
    seconds = big["solve"] + big["export"] + big["storm"]
    rows += [
        (
            f"Solving, by both solvers, and exporting a 16-bit model ({size})",
            f"{seconds:.1f} s, {big['peak_gb']:.2f} GB; drawing it first took {big['build']:.1f} s",
        ),
    ]
    return table(("Figure", "Measured"), rows)


if __name__ == "__main__":
    parts = {"control": control, "seeded": seeded, "large": large}
    main("distillation", parts, render)
