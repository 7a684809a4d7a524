"""The estimate and the alarm, with no settings: coverage, exact posteriors, faults and cost."""

import dataclasses
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import beliefrl
from beliefrl.core.method import RunConfig
from beliefrl.deploy.agent import load_stepwise
from beliefrl.envs.compiled.as_host import as_family
from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.parameters import Parameter
from beliefrl.envs.registry import find_env
from beliefrl.envs.sweeping import swept
from beliefrl.estimation.calibrating import Known
from beliefrl.estimation.gathering import gather
from beliefrl.estimation.readout import Readout, stage_of
from beliefrl.store.estimates import load_estimate
from beliefrl.store.folder import Folder
from beliefrl.training.setup import make_collector
from benchmarks.common import BELIEFRL, ROOT, Results, execute, main, table
from benchmarks.families.faulty import with_fault
from benchmarks.families.known import Gauge, Servo

OURS = "benchmarks.families.known"
FAMILIES = {
    "servo": (f"{OURS}:servo", ["inertia=0.1", "drag=0.06"]),
    "pendulum": (f"{OURS}:pendulum", ["g=28.0", "m=2.6"]),
    "cartpole": (f"{OURS}:cartpole", ["force_mag=28.0", "gravity=24.0"]),
    "gauge": (f"{OURS}:gauge", ["tilt=2.0"]),
    "bandit": ("bandit", []),
    "gridworld": ("gridworld", []),
}
"""Each with its parameters at twice the top of their range."""
TRIALS, FAULTY_TRIALS = 4096, 128


def family(name: str, scratch: Path) -> Results:
    (reference, doubled), out = FAMILIES[name], scratch / "run"
    done = execute(*BELIEFRL, "train", "varibad", reference, "--out", out, cache=scratch / "cache")
    trained = next(time for time, line in done.lines if line.startswith("Calibrating"))
    folder, env = Folder(out), find_env(reference)
    policy = load_stepwise(out, None, None).policy
    estimator, facts = load_estimate(folder, folder.read_record(), policy)

    def play(env: Any, count: int) -> tuple[Known, Any, np.ndarray]:
        with closing(make_collector(env, RunConfig())) as collector:
            known = gather(collector, policy, count, 128, np.random.default_rng(0))
        outputs, signs = estimator.replay(known.steps)
        return known, outputs, estimator.surprises(signs, known.valid) > 1

    known, outputs, alarms = play(env, TRIALS)
    result = {"training": trained, "calibration": done.seconds - trained, "faults": {}}
    result |= {"false_alarms": alarms[:, -1].mean()} | _judged(name, facts, known, outputs)
    for fault, (faulty, onset) in _faults(env, doubled, known.valid.shape[1] // 4).items():
        alarms = play(faulty, FAULTY_TRIALS)[2]
        delays = alarms.argmax(axis=1)[alarms[:, -1]] + 1 - onset
        result["faults"][fault] = [alarms[:, -1].mean(), np.median(delays) if len(delays) else 0]
    return result


def picture(scratch: Path) -> None:
    """Draws the README's picture: the servo's inertia on the first three plants of seed 0."""
    from matplotlib.figure import Figure

    execute(*BELIEFRL, "train", "varibad", FAMILIES["servo"][0], "--out", scratch / "run")
    agent, rng = beliefrl.load(scratch / "run"), np.random.default_rng(0)
    figure = Figure((8, 2.4), layout="constrained")
    for seed, axes in enumerate(figure.subplots(1, 3, sharey=True)):
        plant = Servo(task := Servo.draw(rng))
        observation, _ = plant.reset(seed=seed)
        agent.new_task()
        estimates = [tuple(agent.estimate(0.9)["inertia"])]
        for _ in range(40):
            observation, reward, *_ = plant.step(agent.act(observation))
            agent.observe(observation, reward, episode_end=False)
            estimates.append(tuple(agent.estimate(0.9)["inertia"]))
        value, low, high = np.transpose(estimates)
        axes.axhline(task["inertia"], color="black", ls="--", lw=1, label="truth")
        axes.plot(value, label="estimate")
        axes.fill_between(range(len(value)), low, high, alpha=0.25, label="90% interval")
        axes.set(title=f"Motor {seed + 1}", xlabel="step", ylabel="inertia", xlim=(0, 40))
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(ROOT / "docs" / "estimate.png", dpi=110)


def _faults(env: Any, doubled: list[str], onset: int) -> dict[str, tuple[Any, int]]:
    """Each with the step after which it begins. A bandit has no sensor, and its arms are alike."""
    if env.max_episode_steps == 1:
        return {}
    plant = as_family(env) if isinstance(env, CompiledEnv) else env
    faults = {x: (with_fault(plant, x, onset), onset) for x in ("stuck", "reversed")}
    if plant is env:
        faults["noise"] = dataclasses.replace(env, make_env=partial(env.make_env, noise=3)), 0
    return faults | {entry: (swept(env, [entry], "train"), 0) for entry in doubled}


def _judged(name: str, facts: dict[str, Any], known: Known, outputs: Any) -> Results:
    length, found = known.valid.shape[1], {"coverage": [], "widths": []}
    for each in facts["parameters"]:
        readout, parameter = Readout(each), Parameter(each["name"], each["path"])
        truth = np.array([parameter.of(task) for task in known.tasks])
        if name == "gridworld":
            found["variation"] = _variations(readout, facts, known, outputs)
        for time in () if readout.options else (length // 10, length // 2, length):
            rows, stage = known.valid[:, time - 1], stage_of(facts["stages"], time)
            low, value, high = (
                readout.quantile(outputs[rows, time], stage, x) for x in (0.05, 0.5, 0.95)
            )
            found["coverage"].append(((low <= truth[rows]) & (truth[rows] <= high)).mean())
            if (exact := _exact_width(parameter, known, time)) is not None:
                found["widths"].append(np.mean(high - low) / exact)
            if parameter.name == "inertia":
                found["inertia"] = np.median(np.abs(value / truth[rows] - 1))
    return found


def _exact_width(parameter: Parameter, known: Known, time: int) -> float | None:
    if parameter.name == "level":
        return 2 * stats.norm.ppf(0.95) * (Gauge.PRIOR[1] ** -2 + time / Gauge.NOISE**2) ** -0.5
    if parameter.name == "colour":
        return np.ptp(stats.lognorm(1).interval(0.9))
    if not parameter.name.startswith("chance"):
        return None
    pulled = known.steps.action[:, :time, 0] == parameter.path[0]
    wins = (pulled * known.steps.reward[:, :time]).sum(axis=1)
    return np.ptp(stats.beta(1 + wins, 1 + pulled.sum(axis=1) - wins).interval(0.9), axis=0).mean()


def _variations(readout: Readout, facts: Any, known: Known, outputs: Any) -> list[float]:
    """The mean total variation after each step."""
    on_goal = (known.steps.next_observation[:, :, None] == np.array(readout.options)).all(axis=-1)
    possible = np.cumprod(on_goal == (known.steps.reward[..., None] > 0), axis=1)
    stages = stage_of(facts["stages"], 1 + np.arange(possible.shape[1]))
    exact = possible / possible.sum(axis=-1, keepdims=True)
    return (
        (np.abs(readout.probabilities(outputs[:, 1:], stages) - exact).sum(-1) / 2).mean(0).tolist()
    )


def render(results: Results) -> str:
    def span(values: list[float], layout: str) -> str:
        return f"{min(values):{layout}} to {max(values):{layout}}" if values else ""

    def caught(found: list[float] | None) -> str:
        return "" if found is None else f"{found[0]:.0%} ({found[1]:.0f})"

    estimates, alarms = [], []
    for name in FAMILIES:
        found, faults = results[name], dict(results[name]["faults"])
        exact = span(found["widths"], ".2f") + " times as wide" * bool(found["widths"])
        if variation := found.get("variation"):
            exact = (
                f"total variation {np.mean(variation):.3f}; {max(variation):.3f} at its worst step"
            )
        cost = f"{found['calibration']:.0f} s after {found['training']:.0f} s"
        cost += f" ({found['calibration'] / found['training']:.0%})"
        estimates.append([name, span(found["coverage"], ".1%"), exact, cost])
        common = [caught(faults.pop(x, None)) for x in ("stuck", "reversed", "noise")]
        doubled = ", ".join(f"`{x.partition('=')[0]}` {caught(y)}" for x, y in faults.items())
        alarms.append([name, f"{found['false_alarms']:.1%}", *common, doubled])
    first = ["Family", "Coverage of 90% intervals", "Against the exact posterior", "Calibration"]
    second = ["Family", "False alarms", "Stuck sensor", "Reversed actuator", "3 × the noise"]
    error = "After 100 steps, the servo's inertia has a median error of "
    error += f"{results['servo']['inertia']:.1%}."
    return "\n\n".join([table(first, estimates), error, table([*second, "2 × the range"], alarms)])


if __name__ == "__main__":
    parts = {name: partial(family, name) for name in FAMILIES}
    main("estimates", parts | {"picture": picture}, render, needed=FAMILIES)
