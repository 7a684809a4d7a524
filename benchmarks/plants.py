"""Continuing control loops with no reward in use, played by the compiled C beside tuned PIs."""

import ctypes
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import beliefrl
from beliefrl.deploy.c.running import compiled
from beliefrl.importing import import_object
from beliefrl.verify.properties import parse_property
from beliefrl.verify.sequential import Tally
from benchmarks import tuned_pi
from benchmarks.common import BELIEFRL, Results, execute, main, side_by_side, table
from benchmarks.families.loops import Loop, Motor, motor, overspeed

PLANTS = {"motor": "loops", "drive": "drive", "reactor": "processes", "tanks": "processes"}
HOMES = PLANTS | {"exchanger": "regulators"}
SEEDS, UNITS, STEPS, LONG_STEPS, HELD_STEPS = (0, 1, 2), 200, 1000, 100_000, 1000
LIMIT = 'P<=0.01 [F "overspeed"]'
STAGES = {
    "After 1,500 steps": (1500, lambda task, rng: task),
    "100 steps after a jump": (100, lambda task, rng: Motor.draw(rng)),
    "100 steps into a fault: twice the most friction": (100, lambda x, _: x | {"friction": 0.012}),
    "400 steps after its repair": (400, lambda task, rng: Motor.draw(rng)),
}
Make = Callable[[Loop], Any]


class InC:
    """An export, with as little as possible around its calls."""

    def __init__(self, library: Any, env: Loop) -> None:
        self._library, self._started = library, False
        self._state = ctypes.create_string_buffer(library.controller_state_size())
        sizes = (env.observation_space.shape, env.loops)
        self._seen, self._action = (np.zeros(x, np.float32) for x in sizes)
        self._given = [ctypes.c_void_p(x.ctypes.data) for x in (self._seen, self._action)]
        library.controller_new_task(self._state)

    def act(self, observation: np.ndarray) -> np.ndarray:
        self._seen[:] = observation
        if self._started:
            assert not self._library.controller_observe(self._state, self._given[0], _NO_REWARD, 0)
        assert not self._library.controller_act(self._state, *self._given)
        self._started = True
        return self._action


_NO_REWARD = ctypes.c_float(np.nan)


class Unit:
    def __init__(self, plant: type[Loop], make: Make, seed: int) -> None:
        self.env = plant(plant.draw(np.random.default_rng(seed)))
        self.controller, self.seen = make(self.env), self.env.reset(seed=seed)[0]

    def rewards(self, steps: int) -> np.ndarray:
        step, act, seen, rewards = self.env.step, self.controller.act, self.seen, []
        for _ in range(steps):
            seen, reward, *_ = step(act(seen))
            rewards.append(reward)
        self.seen = seen
        return np.array(rewards)

    def unsettled(self) -> list[bool]:
        """(oscillates, has drifted off), after one set point was held. Both count from a tenth of
        the error that costs 1, which is about three times the sensor's noise."""
        self.env.holds, errors = True, []
        self.rewards(HELD_STEPS - 100)
        for _ in range(100):
            self.rewards(1)
            errors.append(np.subtract(self.env.values, self.env.wanted))
        sizes = np.std(errors, axis=0), np.abs(np.mean(errors, axis=0))
        return [bool(x.max() > self.env.scale / 10) for x in sizes]


def plant_of(name: str) -> type[Loop]:
    return import_object(f"benchmarks.families.{HOMES[name]}:{name.title()}")


def of_run(run: Path) -> Make:
    return partial(InC, compiled(beliefrl.export(run, out=run.with_suffix(".c"), format="c")))


def of_schedule(schedule: Any) -> Make:
    return lambda env: tuned_pi.PI(type(env), tuned_pi.gains_for(type(env), schedule, env.task))


def score(plant: type[Loop], make: Make, units: int = UNITS) -> float:
    """The return of 100 steps, as a mean over the first 1,000."""
    return 100 * float(np.mean([Unit(plant, make, x).rewards(STEPS) for x in range(units)]))


def long_run(plant: type[Loop], make: Make, units: range, steps: int = LONG_STEPS) -> Results:
    early, late, unsettled = [], [], []
    for unit in (Unit(plant, make, seed) for seed in units):
        rewards = unit.rewards(steps)
        early.append(100 * rewards[1000:2000].mean())
        late.append(100 * rewards[-1000:].mean())
        unsettled.append(unit.unsettled())
    oscillating, off = np.sum(unsettled, axis=0).tolist()
    margin = 1.96 * np.std(np.subtract(late, early)) / len(units) ** 0.5
    found = {"early": np.mean(early), "late": np.mean(late), "margin": margin}
    return found | {"units": len(units), "oscillating": oscillating, "off": off}


def after_a_jump(make: Make, units: int = 1000) -> list[float]:
    """The cost in each 25 steps after a new task, over that of a unit that always had this task
    and gets the same set points and noise."""
    costs = np.zeros((2, 200))
    for seed in range(units):
        jumping, steady = (Unit(Motor, make, seed) for _ in range(2))
        jumping.env.set_task(Motor.draw(np.random.default_rng([seed, 1])))
        for row, unit in enumerate((jumping, steady)):
            unit.rewards(500)
            unit.env.set_task(steady.env.task)
            costs[row] += unit.rewards(200)
    return np.divide(*costs.reshape(2, -1, 25).sum(axis=-1)).tolist()


def train(name: str, out: Path, seed: int, cores: list[int], *flags: str) -> Results:
    asked = ("varibad", f"benchmarks.families.{HOMES[name]}:{name}", "--out", out, "--seed", seed)
    done = execute(*BELIEFRL, "train", *asked, "--no-calibrate", *flags, cores=cores)
    return {"seconds": done.seconds, "frames": beliefrl.Run(out).frames}


def baselines(name: str, scratch: Path) -> Results:
    plant = plant_of(name)
    found = tuned_pi.tuned(plant).items()
    return {kind: {"gains": x, "return": score(plant, of_schedule(x))} for kind, x in found}


def agents(name: str, scratch: Path) -> list[Results]:
    trained = side_by_side(lambda x, cores: train(name, scratch / str(x), x, cores), SEEDS)
    for seed, row in zip(SEEDS, trained, strict=True):
        row |= measured(name, scratch / str(seed), seed)
    return trained


def measured(name: str, run: Path, seed: int) -> Results:
    """The seeds share the units of the long run, except on the motor. The drive is slow to play."""
    plant, make = plant_of(name), of_run(run)
    units = (
        range(UNITS)
        if plant is Motor
        else range(seed, 60 if name == "drive" else UNITS, len(SEEDS))
    )
    found = {"return": score(plant, make), "long": long_run(plant, make, units)}
    return found | ({"jump": after_a_jump(make)} if plant is Motor else {})


def limited(scratch: Path) -> list[Results]:
    flags = ("--labels", "benchmarks.families.loops:overspeed", "--require", LIMIT)
    rows = side_by_side(lambda x, cores: train("motor", scratch / str(x), x, cores, *flags), SEEDS)
    return [row | certified(scratch / str(seed)) for seed, row in zip(SEEDS, rows, strict=True)]


def certified(run: Path) -> Results:
    make, asked = of_run(run), {"labels": overspeed, "properties": [LIMIT], "progress": False}
    (claim,) = beliefrl.certify(run.with_suffix(".c"), env=motor, **asked).properties
    found = {name: getattr(claim, name) for name in ("verdict", "observed", "high", "episodes")}
    return found | {"return": score(Motor, make)}


def followed(scratch: Path) -> Results:
    return estimates(beliefrl.train("varibad", motor, out=scratch / "run"))


def estimates(run: beliefrl.Run, units: int = 200) -> Results:
    """How often the 90% interval holds the motor's inertia, and how often the alarm is on."""
    agent, rows = beliefrl.load(run), []
    for seed in range(units):
        env, row = Motor(Motor.draw(rng := np.random.default_rng(seed))), []
        seen = env.reset(seed=seed)[0]
        agent.new_task()
        for steps, change in STAGES.values():
            env.set_task(change(env.task, rng))
            for _ in range(steps):
                agent.observe(seen := env.step(agent.act(seen))[0])
            (value, low, high), true = agent.estimate(0.9)["inertia"], env.task["inertia"]
            row.append([low <= true <= high, agent.alarm, abs(value / true - 1)])
        rows.append(row)
    shares, errors = np.mean(rows, axis=0)[:, :2], np.median(rows, axis=0)[:, 2:]
    return dict(zip(STAGES, np.hstack([shares, errors]).tolist(), strict=True))


def verdicts(scratch: Path) -> dict[str, int]:
    """Of 1,000 tests of the limit on trials that violate it at exactly its threshold."""
    rng, found = np.random.default_rng(0), Counter[str]()
    for _ in range(1000):
        tally = Tally(parse_property(LIMIT, ["overspeed"]), None, risk=0.01, precision=0.02)
        while not tally.settled:
            tally.add(rng.random(128) < 0.01)
        found[str(tally.claim().verdict)] += 1
    return found


def render(results: Results) -> str:
    def each(rows: Any, text: Callable[[Any], str]) -> str:
        return ", ".join(map(text, rows))

    gaps, lasting = [], []
    for name in PLANTS:
        runs, (fixed, told) = results[name], (x["return"] for x in results[f"{name}_pi"].values())
        closed = [(x["return"] - fixed) / (told - fixed) for x in runs]
        cells = each(runs, lambda x: f"{x['return']:.1f}"), each(closed, "{:.0%}".format)
        minutes = f"{max(x['seconds'] for x in runs) / 60:.1f}"
        gaps.append([name, f"{fixed:.1f}", f"{told:.1f}", *cells, minutes])
        long = [x["long"] for x in runs]
        counts = [sum(x[key] for x in long) for key in ("units", "oscillating", "off")]
        change = each(long, lambda x: f"{x['late'] - x['early']:+.1f} ± {x['margin']:.1f}")
        lasting.append([name, *counts, change])
    jumps = np.max([x["jump"] for x in results["motor"]], axis=0)
    limits = [
        [x["verdict"], f"{x['observed']:.2%} of {x['episodes']:,}", f"{x['return']:.1f}"]
        for x in results["limited"]
    ]
    heads = ["Plant", "Fixed PI", "Told PI", "Agent, by seed", "Gap closed", "Minutes, one core"]
    ages = ["100,000 steps", "Units", "Oscillate", "Drift off", "Last 1,000 against the second"]
    spans = [f"{25 * i}-{25 * i + 25}" for i in range(len(jumps))]
    ratios = [["Cost against a unit with no jump, worst seed", *(f"{x:.2f}" for x in jumps)]]
    return "\n\n".join(
        [
            table(heads, gaps),
            table(ages, lasting),
            table(["Steps after a jump of the motor", *spans], ratios),
            table(
                ["The motor", "Inertia in the 90% interval", "Alarm on", "Median error"],
                [[k, *(f"{x:.0%}" for x in row)] for k, row in results["followed"].items()],
            ),
            table([f"`{LIMIT}` at 99%, by seed", "Windows with overspeed", "Return"], limits),
            f"At exactly that threshold, {1000 - results['verdicts']['undecided']} of 1,000 "
            "repeats of the test stopped on a verdict, where 10 would be allowed.",
        ]
    )


if __name__ == "__main__":
    parts: dict[str, Any] = {f"{x}_pi": partial(baselines, x) for x in PLANTS}
    parts |= {x: partial(agents, x) for x in PLANTS}
    main("plants", parts | {"limited": limited, "verdicts": verdicts, "followed": followed}, render)
