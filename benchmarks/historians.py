"""Learning from a historian's table of one fixed PI, with no simulator and no settings."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import beliefrl
from benchmarks import plants, tuned_pi
from benchmarks.common import BELIEFRL, Results, execute, main, side_by_side, stored, table
from benchmarks.families.loops import Loop, Motor

PLANTS = (*plants.PLANTS, "exchanger")
QUICK = tuple(x for x in PLANTS if x != "drive")
GOING_ON = ("motor", "reactor", "tanks")
SEEDS, UNITS, STEPS, DITHER, WARM = (0, 1, 2), 40, 2500, 0.05, 100
OTHERS = {
    "A dither of 1%": {"dither": 0.01},
    "A dither of 2%, 15 units of 1,000 steps": {"dither": 0.02, "units": 15, "steps": 1000},
    "No dither, 2 units": {"dither": 0, "units": 2},
    "No dither, and gains that rise with the error": {"dither": 0, "bent": True},
}


class Dithered(tuned_pi.PI):
    def __init__(self, plant: type[Loop], gains: Any, dither: float, rng: Any, bent: bool) -> None:
        """If `bent`, it reacts up to half as much again to large errors, and is no PI."""
        super().__init__(plant, gains)
        self.errors, self.scale = (
            slice(2 * plant.loops, 3 * plant.loops),
            plant.scale if bent else np.inf,
        )
        self.spread, self.rng = dither * (self.high - self.low), rng

    def act(self, observation: Any) -> np.ndarray:
        seen = observation.copy()
        seen[self.errors] *= 1 + np.tanh(abs(seen[self.errors]) / self.scale) / 2
        action = super().act(seen)
        return np.clip(action + self.rng.normal(0, self.spread, len(action)), self.low, self.high)


def peers() -> Results:
    """The tuned PIs and the online agents."""
    own = stored("historians")
    return stored("plants") | {
        "exchanger_pi": own.get("exchanger_pi"),
        "exchanger": own.get("exchanger_online"),
    }


def online(name: str, scratch: Path) -> list[Results]:
    def job(seed: int, cores: list[int]) -> Results:
        trained = plants.train(name, out := scratch / str(seed), seed, cores)
        return {
            "frames": trained["frames"],
            "return": plants.score(plants.plant_of(name), plants.of_run(out)),
        }

    return side_by_side(job, SEEDS)


def logger(name: str, dither: float, seed: int, bent: bool = False) -> plants.Make:
    gains, rng = peers()[f"{name}_pi"]["fixed"]["gains"], np.random.default_rng(seed)
    return lambda env: Dithered(type(env), gains, dither, rng, bent)


def write_table(
    file: Path,
    name: str,
    seed: int,
    dither: float = DITHER,
    units: int = UNITS,
    steps: int = STEPS,
    bent: bool = False,
) -> list[str]:
    """Returns the flags that say what its columns are, and the plant's reward."""
    plant, make, parts = plants.plant_of(name), logger(name, dither, seed, bent), []
    loops = range(1, plant.loops + 1)
    signals = [f"{kind}{x}" for kind in ("PV", "SP", "Error") for x in loops]
    signals += ["Inlet"] * (name == "exchanger")
    outputs = [f"OP{x}" for x in loops]
    for number in range(units):
        unit, rows = plants.Unit(plant, make, 1_000_000 * (2 + seed) + number), []
        for _ in range(steps):
            rows.append([*unit.seen, *(action := unit.controller.act(unit.seen))])
            unit.seen = unit.env.step(action)[0]
        times = pd.date_range("2026-03-01", periods=steps, freq="s")
        about = {"Timestamp": times, "Unit": f"U{number + 1}"}
        parts.append(
            pd.DataFrame(about | dict(zip(signals + outputs, np.transpose(rows), strict=True)))
        )
    pd.concat(parts).sort_values("Timestamp", kind="stable").to_csv(
        file, index=False, float_format="%.6g"
    )
    middle, radius = np.mean(plant.actions), np.ptp(plant.actions) / 2
    reward = "".join(
        f"-abs(next_PV{x}-SP{x})/{plant.scale}-0.1*((OP{x}-{middle})/{radius})**2" for x in loops
    )
    reward += f"-2*(next_PV1>{Motor.LIMIT})" * (plant is Motor)
    return [
        "--data.columns.obs",
        ",".join(signals),
        "--data.columns.action",
        ",".join(outputs),
        "--reward",
        reward,
    ]


def returns(name: str, make: plants.Make) -> Results:
    """Of 100 steps on new units: over their first 1,000, and without the first 100."""
    plant = plants.plant_of(name)
    rewards = np.array(
        [plants.Unit(plant, make, x).rewards(plants.STEPS) for x in range(plants.UNITS)]
    )
    return {"return": 100 * rewards.mean(), "warm": 100 * rewards[:, WARM:].mean()}


def learn(out: Path, name: str, seed: int, cores: list[int], *flags: str, **logs: Any) -> Results:
    columns = write_table(file := out.with_suffix(".csv"), name, seed, **logs)
    asked = ("borel", "--data", file, *columns, "--out", out, "--seed", seed, *flags)
    done = execute(*BELIEFRL, "train", *asked, cores=cores)
    found = returns(name, plants.of_run(out))
    if logs.get("bent"):
        found["controller"] = returns(name, logger(name, 0, seed, bent=True))["return"]
    if (estimate := beliefrl.Run(out).estimated_return) is not None:
        logged = returns(name, logger(name, logs.get("dither", DITHER), seed))["warm"]
        found |= {"logger": logged, "agent": estimate.agent, "lead": estimate.lead}
    return found | {"warned": any("Do not use" in x or "Keep that" in x for _, x in done.lines)}


def seeds_on(name: str, scratch: Path) -> Results:
    def job(case: tuple[float, int], cores: list[int]) -> Results:
        dither, seed = case
        found = learn(out := scratch / f"{seed}{bool(dither)}", name, seed, cores, dither=dither)
        goes_on = dither and name in GOING_ON
        return found | ({"init": going_on(out, name, seed, cores)} if goes_on else {})

    rows = side_by_side(job, [(dither, seed) for dither in (DITHER, 0) for seed in SEEDS])
    return {"dithered": rows[: len(SEEDS)], "plain": rows[len(SEEDS) :]}


def other_logs(scratch: Path) -> list[Results]:
    def job(case: tuple[int, tuple[str, str]], cores: list[int]) -> Results:
        seed, (kind, name) = case
        return {"logs": kind, "plant": name} | learn(
            scratch / str(seed), name, seed, cores, **OTHERS[kind]
        )

    return side_by_side(job, enumerate([(kind, x) for kind in OTHERS for x in QUICK], len(SEEDS)))


def going_on(offline: Path, name: str, seed: int, cores: list[int]) -> Results:
    """With a third of the frames of a run from scratch. `least` is its worst evaluation."""
    out, frames = offline.with_name(f"online{seed}"), peers()[name][seed]["frames"] // 3
    flags = ("--init", str(offline), "--frames", str(frames), "--run.default-agent", "last")
    plants.train(name, out, seed, cores, *flags)
    curve = pd.read_csv(out / "metrics.csv")["eval/return"].dropna()
    found = {"first": curve.iloc[0], "least": curve.min(), "last": curve.iloc[-1]}
    return found | {"return": plants.score(plants.plant_of(name), plants.of_run(out))}


def render(results: Results) -> str:
    def each(rows: Any, text: Callable[[Any], str]) -> str:
        return ", ".join(map(text, rows))

    def shown(rows: Any, key: str = "return") -> str:
        return each(rows, lambda x: f"{x[key]:.1f}")

    def of_pi(name: str) -> float:
        return peers()[f"{name}_pi"]["fixed"]["return"]

    gains, starts = [], []
    for name in PLANTS:
        fixed, learned = of_pi(name), np.mean([x["return"] for x in peers()[name]])
        plain, dithered = results[name]["plain"], results[name]["dithered"]
        closed = each(
            [(x["return"] - fixed) / (learned - fixed) for x in dithered], "{:.0%}".format
        )
        gains.append(
            [name, f"{fixed:.1f}", f"{learned:.1f}", shown(plain), shown(dithered), closed]
        )
        if rows := [x["init"] for x in dithered if "init" in x]:
            cells = (shown(rows, key) for key in ("first", "least", "last"))
            starts.append([name, shown(peers()[name]), shown(rows), *cells])
    others = [
        [
            kind,
            *(
                f"{x['return']:.1f} ({x.get('controller', of_pi(x['plant'])):.1f})"
                for x in results["others"]
                if x["logs"] == kind
            ),
        ]
        for kind in OTHERS
    ]
    runs = [x for name in PLANTS for x in results[name]["dithered"]] + results["others"]
    runs = [x | {"real lead": x["warm"] - x["logger"]} for x in runs if "lead" in x]
    held = [
        sum(x[key][1] <= x[real] <= x[key][2] for x in runs)
        for key, real in (("agent", "warm"), ("lead", "real lead"))
    ]
    wrong = sum(x["lead"][1] > 0 > x["real lead"] for x in runs)
    heads = [
        "Plant",
        "Its PI",
        "Online agent",
        "No dither, by seed",
        "A dither of 5%, by seed",
        "Gap closed",
    ]
    return "\n\n".join(
        [
            table(heads, gains),
            table(["Other logs: agent (controller)", *QUICK], others),
            f"Of {len(runs)} trainings that gave an estimate, its 90% interval held the real "
            f"return in {held[0]} and the real lead in {held[1]}. {wrong} called a worse agent "
            f"clearly better, where {sum(x['real lead'] < 0 for x in runs)} were worse.",
            table(
                [
                    "`--init`",
                    "From scratch",
                    "With a third of the frames",
                    "First evaluation",
                    "Worst",
                    "Last",
                ],
                starts,
            ),
        ]
    )


if __name__ == "__main__":
    parts: dict[str, Any] = {"exchanger_pi": partial(plants.baselines, "exchanger")}
    parts |= {"exchanger_online": partial(online, "exchanger")}
    parts |= {name: partial(seeds_on, name) for name in PLANTS} | {"others": other_logs}
    main("historians", parts, render)
