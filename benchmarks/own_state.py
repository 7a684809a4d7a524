"""`certify` on environments with state of their own: how often it is right, wrong or refused."""

import contextlib
import io
import json
import shutil
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import beliefrl
from beliefrl.envs.host.carry_over import CarryOver
from beliefrl.envs.host.checks import QUICK
from beliefrl.envs.host.family import as_task_family
from beliefrl.envs.host.pool import examine_family
from beliefrl.envs.registry import find_env
from beliefrl.store.agents import rebuild_learner
from beliefrl.store.folder import Folder
from benchmarks import common, stateful
from benchmarks.stateful import GUSTY

REPEATS, CONFIDENCE, EPISODES = 1000, 0.9, 128
_SHARE = REPEATS // 2
FAMILIES = ["cheetah-vel", "ant-goal", "tour", "cartpole", "acrobot", "lunar-lander"]
FAMILIES += ["gym:Pendulum-v1", "gym:MountainCarContinuous-v0", "metaworld:ML10"]
FAMILIES += ["minigrid:MiniGrid-MultiRoom-N6-v0", "minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0"]


def kinds() -> dict[str, tuple[Any, float]]:
    """Each with its real rate of harm. The drawn one is that of the object that a user holds."""
    np.random.seed(1)
    drawn = stateful.DrawnInConstructor()
    of_drawn = 1 - (1 - drawn.gust) ** stateful.STEPS
    return {
        "A generator seeded in the constructor": (stateful.OwnGenerator, GUSTY),
        "A copied object with an unseeded generator": (stateful.OwnGenerator(None), GUSTY),
        "`random.Random` in a closure": (stateful.GeneratorInAClosure, GUSTY),
        "A generator of the module": (stateful.ModuleGenerator, GUSTY),
        "A generator made at the first reset": (stateful.GeneratorAtFirstReset, GUSTY),
        "A parameter drawn in the constructor; the object is given": (drawn, of_drawn),
        "The same; the class is given": (stateful.DrawnInConstructor, of_drawn),
        "A record of days": (stateful.Days, 0.4),
        "A record that Python cannot see into": (stateful.OpaqueRecord, 0.4),
        "Wear that is never repaired": (stateful.Wear, 1.0),
        "Wear that only a seed repairs": (stateful.WornFromASeed, 1.0),
        "A wrapper's running statistics": (stateful.normalised, GUSTY),
    }


def repeat(run: Path, seeds: range) -> dict[str, Counter[str]]:
    counts = {name: Counter[str]() for name in kinds()}
    sizes: Any = {"episodes": EPISODES, "model_episodes": 2, "confidence": CONFIDENCE}
    learner = rebuild_learner(Folder(run).read_record(), None)
    # The video and compiling anew would take most of a call, and have no part in the interval.
    with (
        mock.patch("beliefrl.workflows.certify._film"),
        mock.patch("beliefrl.training.reopening.rebuild_learner", lambda *arguments: learner),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        for kind, (name, (env, rate)) in enumerate(kinds().items()):
            for seed in (kind * REPEATS + each for each in seeds):
                try:
                    (claim,) = beliefrl.certify(
                        run, 'P=? [F "unsafe"]', env=env, seed=seed, solver="builtin", **sizes
                    ).properties
                    counts[name]["held" if claim.low <= rate <= claim.high else "missed"] += 1
                except beliefrl.UsageError:
                    counts[name]["refused"] += 1
                shutil.rmtree(run / "certificates", ignore_errors=True)
    return counts


def coverage(scratch: Path) -> dict[str, Counter[str]]:
    run = beliefrl.distill(
        stateful.Sound,
        teacher=lambda observation: 0,
        labels=stateful.LABELS,
        out=scratch / "run",
        frames=2000,
        config={"run.workers": 0},
    )

    def share(first: int, cores: list[int]) -> Any:
        copy = shutil.copytree(run, scratch / str(first))
        program = (
            "import sys; from benchmarks.own_state import print_share; print_share(*sys.argv[1:])"
        )
        return json.loads(
            common.execute(sys.executable, "-c", program, copy, first, cores=cores).lines[-1][1]
        )

    shares = common.side_by_side(share, range(0, REPEATS, _SHARE))
    return {name: sum((Counter(x[name]) for x in shares), Counter()) for name in kinds()}


def print_share(run: str, first: str) -> None:
    print(json.dumps(repeat(Path(run), range(int(first), int(first) + _SHARE))))


def start_up(scratch: Path) -> dict[str, Any]:
    """Seconds of the search for kept state at a training's start, and its alarms."""
    found, search = {}, CarryOver.findings

    def timed(*arguments: Any) -> list[Any]:
        started = time.perf_counter()
        findings = list(search(*arguments))
        found[name] = {"seconds": time.perf_counter() - started}
        return findings

    with mock.patch.object(CarryOver, "findings", timed):
        for name in FAMILIES:
            family: Any = find_env(name)
            findings = examine_family(as_task_family(family), QUICK, 60, False)[0].findings
            found[name]["alarms"] = sum(x.skews or x.severity != "warning" for x in findings)
    return found


def render(results: common.Results) -> str:
    rows = [
        (name, *(f"{x.get(outcome, 0):,}" for outcome in ("held", "missed", "refused")))
        for name, x in results["coverage"].items()
    ]
    worst = max(x.get("missed", 0) for x in results["coverage"].values()) / REPEATS
    start = results["start_up"]
    slowest = max(start, key=lambda name: start[name]["seconds"])
    return (
        common.table(("The environment has", "Held the rate", "Missed it", "Refused"), rows)
        + f"\n\nAt most {worst:.1%} missed, where {1 - CONFIDENCE:.0%} may. "
        f"On {len(start)} sound families, the "
        "search for kept state at a training's start raised "
        f"{sum(x['alarms'] for x in start.values())} alarms "
        f"and took at most {start[slowest]['seconds']:.1f} s (`{slowest}`)."
    )


if __name__ == "__main__":
    common.main("own_state", {"coverage": coverage, "start_up": start_up}, render)
