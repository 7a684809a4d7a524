"""Bounds on the value gap of VAE-MDP's own networks, on the five single tasks."""

from functools import partial
from pathlib import Path

import numpy as np

import beliefrl
from beliefrl.core.randomness import Stream, generator
from beliefrl.distillation.sampling import Sampler
from beliefrl.store.agents import load_agent
from beliefrl.store.folder import Folder
from beliefrl.training.reopening import reopen
from benchmarks import coverage
from benchmarks.common import Results, listed, main, table
from benchmarks.distillation import TASKS

EPISODES, DISCOUNT = 2048, 0.99
REPEATS, RISK, HAZARDS = 1000, 0.05, (0.0005, 0.03)
SHOWN = ("Return gap", "Return gap, by values", "Return gap from the start, by values")


def _of_a_constant(run: Path) -> float:
    """The mean gap of the one value that suits all states best: what a model should beat."""
    folder = Folder(run)
    setup = reopen(folder, folder.read_record(), None, None)
    try:
        sampler = Sampler(
            setup.collector, load_agent(folder, "last", setup.learner)[0], "test", 256
        )
        walks = [x.walks for x in sampler.play(generator(0, Stream.EVALUATE), 256)]
    finally:
        setup.close()
    returns = np.concatenate([x.returns(DISCOUNT)[x.playing] for x in walks])
    return float(np.abs(returns - np.median(returns)).mean())


def bounded(name: str, scratch: Path) -> Results:
    quiet, out = {"progress": False}, scratch / "student"
    teacher = beliefrl.train(
        TASKS[name].teacher, name, out=scratch / "teacher", calibrate=False, **quiet
    )
    beliefrl.distill(name, teacher=teacher, objective="vae", out=out, **quiet)
    found = beliefrl.certify(
        out, checkpoint="last", model="network", episodes=EPISODES, model_episodes=256, **quiet
    )
    return {
        "teacher": beliefrl.evaluate(teacher, trials=100, checkpoint="best").trial_return,
        "return": found.trial_return.observed,
        "transition_loss": found.transition_loss.estimate,
        "bounds": {x.name: x.value for x in found.bounds},
        "trivial": found.bounds[0].trivial,
        "constant": _of_a_constant(out),
    }


def covered(scratch: Path) -> list[dict[str, int]]:
    return [coverage.misses(REPEATS, RISK, hazard) for hazard in HAZARDS]


def render(results: Results) -> str:
    rows = [
        [
            name,
            *(f"{run[x]:.1f}" for x in ("teacher", "return")),
            f"{run['transition_loss']:.2f}",
            *(
                f"{x:,.1f}"
                for x in (run["trivial"], *map(run["bounds"].get, SHOWN), run["constant"])
            ),
        ]
        for name in reversed(TASKS)
        if (run := results.get(name))
    ]
    header = ["Task", "Teacher", "Controller", "Transition loss", "Trivial gap", "Classic bound"]
    header += ["By values", "From the start", "A constant's gap"]
    wrong = [
        (label, listed([x[name] for x in results["covered"]], "d"))
        for name, label in (
            ("certificate", f"Any limit of a certificate, where {RISK * REPEATS:.0f} may be"),
            ("gaps", "A bound on a return gap"),
            ("steps", "Hoeffding's limit on the transition loss, over consecutive steps"),
        )
    ]
    counts = table([f"Wrong, in {REPEATS:,} repeats", "On each of two chains"], wrong)
    return f"{table(header, rows)}\n\n{counts}"


if __name__ == "__main__":
    parts = {name: partial(bounded, name) for name in TASKS}
    main("value_bounds", parts | {"covered": covered}, render, needed=["covered"])
