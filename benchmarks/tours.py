"""Tours in held-out rooms: what sight adds, adapting to a scene, and the terms of the reward."""

from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from PIL import Image

import beliefrl
from beliefrl.deploy.agent import Agent
from beliefrl.deploy.stepwise import Stepwise
from beliefrl.envs.tour.camera import Camera
from beliefrl.envs.tour.family import SightedTour, Task, Tour, TourEnv, resized
from beliefrl.envs.tour.flights import Flown, draw_start, fly, jerk, separation
from beliefrl.envs.tour.planners import PLANNERS
from beliefrl.envs.tour.rooms import Room
from beliefrl.store.folder import Folder
from beliefrl.workflows.adapt import adapted_to
from benchmarks.common import (
    BELIEFRL,
    ROOT,
    Results,
    execute,
    lead,
    listed,
    main,
    table,
    with_margin,
)

SEEDS, FEW_SEEDS, ROOMS, SEARCHED_ROOMS, STARTS = range(5), range(3), 64, 8, 24
# Adaptation was tuned after a look at the first five.
ADAPTED_SEEDS = range(5, 10)
FAMILIES = {"tour": Tour(), "tour-v2": SightedTour()}
SCENE = ROOT / "benchmarks" / "scenes" / "workshop.xml"
BLIND = ("--inputs.ignored", "image")
SHORT = (*BLIND, "--frames", 24_000, "--td.frames-per-update", 1.5, "--run.evaluations", 1)
TERMS = {
    "both": (),
    "no-diversity": ("--env.diversity", "none"),
    "no-smoothness": ("--env.smoothness", "none"),
}
BASELINES = {
    "cma": "CMA-ES, 300 renders a step",
    "mpc": "MPC, 300 renders a step",
    "still": "Standing still",
    "random": "Random",
}


def _rooms(tour: Tour, count: int) -> list[Task]:
    return [Room(number, True, tour.rooms) for number in range(count)]


def _flights(tour: Tour, tasks: list[Task], pilot: Any) -> list[list[Flown]]:
    """Three tours of each, from a start that depends on its place in the list alone."""
    found = []
    with closing(TourEnv(tour.studio(), tasks[0])) as env:
        for seed, task in enumerate(tasks):
            env.set_task(task)
            options = {"start": draw_start(rng := np.random.default_rng(seed)), "radius": 1.0}
            flying = partial(PLANNERS[pilot], env, 300, rng) if isinstance(pilot, str) else pilot
            found.append(fly(env, flying, 3, options, seed))
    return found


def _flown(tour: Tour, tasks: list[Task], pilot: Any) -> Results:
    found = _flights(tour, tasks, pilot)
    return {
        "returns": [round(mean(float(x.rewards.sum()) for x in three), 2) for three in found],
        "score": float(np.mean([[x.scores for x in three] for three in found])),
        "distance": mean(map(separation, found)),
        "jerk": mean(map(jerk, found)),
    }


def trained(name: str, seed: int, flags: tuple[object, ...], rooms: int, scratch: Path) -> Results:
    out, tour = scratch / "run", FAMILIES[name]
    done = execute(*BELIEFRL, "train", "drqv2", name, "--seed", seed, "--out", out, *flags)
    facts = {"seconds": done.seconds, "frames": beliefrl.Run(out).frames}
    return facts | _flown(tour, _rooms(tour, rooms), beliefrl.load(out))


def seeing(seed: int, scratch: Path) -> Results:
    found = trained("tour-v2", seed, (), ROOMS, scratch)
    if seed == 0:
        _draw(beliefrl.load(scratch / "run"))
    return found


def adapting(seed: int, scratch: Path) -> Results:
    """Adapts an agent to a scene, as `tour --adapt` does, and flies both from many starts."""
    run, own = Folder(scratch / "run"), SightedTour(scene=str(SCENE))
    execute(*BELIEFRL, "train", "drqv2", "tour-v2", "--seed", seed, "--out", run.path)
    policy = adapted_to(own.only(None), run, None, {}, np.random.default_rng(seed)).policy
    pilots = {
        "before": beliefrl.load(run.path),
        "after": Agent(Stepwise(policy, run.read_record().spec), None),
    }
    return {k: mean(_flown(own, [None] * STARTS, x)["returns"]) for k, x in pilots.items()}


def _draw(agent: Agent, side: int = 128) -> None:
    """Every second view of the first tour of the first five held-out rooms."""
    tour, rows = FAMILIES["tour-v2"], []
    studio, rooms = tour.studio(), _rooms(tour, 5)
    for room, (first, *_) in zip(rooms, _flights(tour, rooms, agent), strict=True):
        with closing(Camera(scene := studio.scene_of(room), studio.backend, 2 * side)) as camera:
            views = [camera.look(scene.box.view(pose), 2 * side) for pose in first.poses[::2]]
        rows.append(np.hstack([resized(view, side) for view in views]))
    Image.fromarray(np.vstack(rows)).save(ROOT / "docs" / "tours.png", optimize=True)


def baseline(planner: str, scratch: Path) -> Results:
    tour, count = FAMILIES["tour-v2"], SEARCHED_ROOMS if planner in ("cma", "mpc") else ROOMS
    return _flown(tour, _rooms(tour, count), planner)


def pose_share(scratch: Path) -> dict[str, float]:
    """The share of the score's variance that the pose explains, over held-out rooms: 1 less the
    variance among rooms at one pose, over that of all scores."""
    poses, shares = np.random.default_rng(0).uniform(-1, 1, (256, 5)), {}
    for name, tour in FAMILIES.items():
        scores = np.zeros((ROOMS, len(poses)))
        with closing(TourEnv(tour.studio(), Room(0, True, tour.rooms))) as env:
            for room, index in np.ndindex(scores.shape):
                env.set_task(Room(room, True, tour.rooms))
                env.reset(options={"start": poses[index]})
                scores[room, index] = env.step(np.zeros(5))[-1]["score"]
        shares[name] = 1 - scores.var(axis=0, ddof=1).mean() / scores.var()
    return shares


def _returns(runs: list[Results], rooms: int = ROOMS) -> list[float]:
    return [mean(run["returns"][:rooms]) for run in runs]


def _sight_table(ours: list[Results], blind: list[Results]) -> str:
    both = _returns(ours), _returns(blind)
    minutes = max(run["seconds"] for run in ours) / 60
    training = f"{ours[0]['frames']:,} frames, {minutes:.0f} min"
    row = [*(listed(x, ".1f") for x in both), lead(*both), training]
    header = ["Return a tour on `tour-v2`, each seed", "Without the image", "Lead of sight"]
    return table([*header, "Training"], [row])


def _pilot_table(results: Results, ours: list[Results], blind: list[Results]) -> str:
    flown = {"DrQ-v2": ours, "The same without the image": blind}
    flown |= {label: [results[name]] for name, label in BASELINES.items()}
    forms = {"score": ".1f", "distance": ".2f", "jerk": ".3f"}
    rows = [
        [
            label,
            with_margin(np.mean([x["returns"][:SEARCHED_ROOMS] for x in runs], axis=0).tolist()),
            *(format(mean(x[key] for x in runs), form) for key, form in forms.items()),
        ]
        for label, runs in flown.items()
    ]
    header = [f"Return a tour, first {SEARCHED_ROOMS} rooms", "Score a view", "Distance", "Jerk"]
    return table(["On `tour-v2`", *header], rows)


def render(results: Results) -> str:
    ours, blind = ([results[f"{name}{seed}"] for seed in SEEDS] for name in ("seeing", "blind"))
    moved = [results[f"adapting{seed}"] for seed in ADAPTED_SEEDS]
    before, after = (np.array([run[key] for run in moved]) for key in ("before", "after"))
    adapted = ["Return a tour", listed(before, ".1f"), listed(after, ".1f")]
    terms = [
        [
            name.replace("-", " ").capitalize(),
            *(
                listed((results[f"{name}{seed}"][measure] for seed in FEW_SEEDS), form)
                for measure, form in (("distance", ".2f"), ("jerk", ".3f"))
            ),
        ]
        for name in TERMS
    ]
    return "\n\n".join(
        [
            table(
                ["Family", "Score's variance due to the pose"],
                [[f"`{name}`", f"{share:.0%}"] for name, share in results["pose_share"].items()],
            ),
            _sight_table(ours, blind),
            _pilot_table(results, ours, blind),
            table(
                [f"In `{SCENE.name}`", "As trained, each seed", "With `--adapt`", "Gain"],
                [[*adapted, with_margin((after - before).tolist())]],
            ),
            table(["Terms in the reward", "Distance, each seed", "Jerk, each seed"], terms),
        ]
    )


if __name__ == "__main__":
    parts = {"pose_share": pose_share}
    parts |= {name: partial(baseline, name) for name in BASELINES}
    for seed in SEEDS:
        parts[f"seeing{seed}"] = partial(seeing, seed)
        parts[f"blind{seed}"] = partial(trained, "tour-v2", seed, BLIND, ROOMS)
    parts |= {f"adapting{seed}": partial(adapting, seed) for seed in ADAPTED_SEEDS}
    for seed in FEW_SEEDS:
        for name, flags in TERMS.items():
            asked = ("tour", seed, (*SHORT, *flags), 24)
            parts[f"{name}{seed}"] = partial(trained, *asked)
    main("tours", parts, render)
