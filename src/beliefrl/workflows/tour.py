"""Flying a set of tours from one start."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from beliefrl.core.method import GivenMethod
from beliefrl.deploy.agent import Agent, load
from beliefrl.deploy.stepwise import Stepwise
from beliefrl.envs.spaces import shrink_images
from beliefrl.envs.spec import describe_observations
from beliefrl.envs.tour.family import Tour, TourEnv
from beliefrl.envs.tour.flights import Flown, draw_start, fly, jerk, separation
from beliefrl.envs.tour.planners import LEAST_RENDERS, PLANNERS, PlannerName
from beliefrl.envs.tour.rooms import Room
from beliefrl.envs.tour.rules import SLOTS
from beliefrl.envs.tour.scene import EXTRA
from beliefrl.envs.tour.scorers import ScorerSettings
from beliefrl.errors import UsageError, warn
from beliefrl.importing import import_extra
from beliefrl.jax_options import with_our_options
from beliefrl.reporting.tours import write_tours
from beliefrl.settings.files import gather_settings
from beliefrl.settings.tree import flatten, override, section
from beliefrl.settings.values import Natural, Positive, Range, read_value
from beliefrl.store.files import require_empty
from beliefrl.store.folder import Folder, PathLike
from beliefrl.store.record import Record
from beliefrl.workflows.adapt import adapted_to

Video = Literal["mp4", "gif", "none"]
_ABOUT_THE_SCENE = ("env.scene", "env.up", "env.box", "env.box_turn")
_ABOUT_THE_SCORER = flatten(ScorerSettings(), "env.")


@dataclass(frozen=True, kw_only=True)
class Tours:
    """What `tour` flew. Distances are between poses, whose five numbers run from -1 to 1."""

    path: Path
    returns: tuple[float, ...]
    in_bounds: float
    """The share of steps that ended in the camera's box."""
    distance: float | None
    """The mean distance between the tours' ends; None for a single tour."""
    jerk: float | None
    """The mean size of a pose's third difference; None for tours of under three steps."""
    unadapted: tuple[float, ...] | None = None
    """With `adapt`, what the original agent earns on the same tours."""

    def __str__(self) -> str:
        lines = [f"{f'Tour {number}':<15}{x:>9.4g}" for number, x in enumerate(self.returns, 1)]
        if self.unadapted is not None:
            lines = [
                f"{x}   not adapted {y:.4g}" for x, y in zip(lines, self.unadapted, strict=True)
            ]
        lines.append(f"{'In bounds':<15}{self.in_bounds:>9.1%}   of steps")
        measures = {"Distance": self.distance, "Jerk": self.jerk}
        lines += [f"{name:<15}{x:>9.3g}" for name, x in measures.items() if x is not None]
        return "\n".join([*lines, f"Files: {self.path}"])


@with_our_options
def tour(
    run: PathLike | None = None,
    *,
    scene: PathLike | None = None,
    room: int = 0,
    out: PathLike | None = None,
    tours: int = 3,
    start: Sequence[float] | None = None,
    radius: float = 1.0,
    planner: PlannerName = "agent",
    adapt: bool = False,
    renders: int = 300,
    video: Video = "mp4",
    size: int = 384,
    seed: int = 0,
    config: Mapping[str, Any] | PathLike | None = None,
    checkpoint: str | int | None = None,
    method: GivenMethod | None = None,
) -> Tours:
    """Fly distinct tours from one start, and write videos, pictures and the camera's poses.

    Args:
        run: A run that was trained on `tour-v2` or `tour`. Only the planner `agent` needs one.
        scene: An MJCF, OBJ, STL or glTF file. By default the run's own, or a held-out room.
        room: Which held-out room.
        out: A new or empty folder; by default a numbered one under `tours` in the run.
        tours: How many, up to five. Each keeps away from where the earlier ones ended.
        start: x, y, z, yaw and pitch, each from -1 to 1. By default it is drawn from the seed.
        radius: How far to keep away.
        planner: The run's `agent`, or a baseline: `cma`, `mpc`, `random` or `still`.
        adapt: First practise in this scene, and adapt a copy of the agent's weights to it.
        renders: The views that `cma` and `mpc` may try for each step.
        video: `mp4`, `gif` or `none`.
        size: Pixels a side of the videos.
        seed: For the start and the baselines.
        config: Changes to the `env.*` and `adapt.*` settings, as a dict or a TOML file.
        checkpoint: `last`, `best`, or the frames of an earlier evaluation.
        method: The method again, if it is not built in.
    """
    planner, video = read_value("planner", planner, PlannerName), read_value("video", video, Video)
    tours = read_value("tours", tours, Annotated[int, Range(1, SLOTS + 1)])
    renders = read_value("renders", renders, Annotated[int, Range(LEAST_RENDERS)])
    size = read_value("size", size, Annotated[int, Range(32, 2048)])
    rng = np.random.default_rng(read_value("seed", seed, Natural))
    options = {"start": _start(start, rng), "radius": read_value("radius", radius, Positive)}
    if run is None and planner == "agent":
        raise UsageError(
            "Give a run that was trained on tour, or choose a baseline with --planner."
        )
    record = None if run is None else Folder(run).read_record()
    folder = _folder(run, out)
    changes = gather_settings(config)
    adapting = section(changes, "adapt.")
    if (adapt := read_value("adapt", adapt, bool)) and (
        planner != "agent" or checkpoint is not None
    ):
        raise UsageError("adapt works on a run's last agent. Leave out planner and checkpoint.")
    if adapting and not adapt:
        raise UsageError(f"{min(adapting)} has no effect without --adapt.")
    rules = _rules(record, scene, {k: x for k, x in changes.items() if k not in adapting})
    if rules.scene and room:
        raise UsageError(f"room chooses a built-in room, but the scene is {rules.scene}.")
    task = None if rules.scene else Room(read_value("room", room, Natural), True, rules.rooms)
    if video == "mp4":
        import_extra("av", EXTRA)
    studio, unadapted, accepted = rules.studio(), None, False
    with closing(TourEnv(studio, task)) as env:
        if planner == "agent":
            assert run is not None and record is not None
            _require_same_observations(record, env)
            pilot: Any = load(run, checkpoint="last" if adapt else checkpoint, method=method)
        else:
            pilot = partial(PLANNERS[planner], env, renders, rng)
        flying = partial(fly, env, count=tours, options=options, seed=int(rng.integers(2**31)))
        flown: list[Flown] = flying(pilot)
        if adapt:
            assert run is not None and record is not None
            policy, _, accepted = adapted_to(rules.only(task), Folder(run), method, adapting, rng)
            unadapted, again = _returns(flown), flying(Agent(Stepwise(policy, record.spec), None))
            # Validation averages over starts, and an agent can win it and still lose at this one.
            if sum(_returns(again)) >= sum(unadapted):
                flown = again
            else:
                accepted = False
                warn("The adapted agent earns less from this start, so the original is used.")
    facts: dict[str, Any] = {"planner": planner, "scene": rules.scene or f"held-out room {room}"}
    facts |= {"scorer": rules.scorer, "adapted": accepted} | (
        {} if rules.scene else {"rooms": rules.rooms}
    )
    write_tours(folder, studio, task, flown, facts, video, size)
    return Tours(
        path=folder,
        returns=_returns(flown),
        in_bounds=float(np.mean([x.in_bounds for x in flown])),
        distance=separation(flown),
        jerk=jerk(flown),
        unadapted=unadapted,
    )


def _returns(flown: Sequence[Flown]) -> tuple[float, ...]:
    return tuple(float(x.rewards.sum()) for x in flown)


def _start(given: Any, rng: np.random.Generator) -> Sequence[float]:
    if given is None:
        return draw_start(rng).tolist()
    values = given.tolist() if isinstance(given, np.ndarray) else given
    pose = read_value("start", values, tuple[Annotated[float, Range(-1, 1)], ...])
    if len(pose) != 5:
        raise UsageError(f"start must be five numbers, x y z yaw pitch, got {len(pose)}.")
    return pose


def _folder(run: PathLike | None, out: PathLike | None) -> Path:
    if out is not None:
        require_empty(folder := Path(out).expanduser())
        return folder
    parent = (Path() if run is None else Folder(run).path) / "tours"
    return next(x for number in itertools.count(1) if not (x := parent / str(number)).exists())


def _rules(record: Record | None, scene: PathLike | None, changes: dict[str, Any]) -> Tour:
    settings = dict(record.env_settings) if record else {}
    if record and "env.view_size" not in settings:
        raise UsageError(f"This run was trained on {record.env_label}, not on tour.")
    if scene is not None:
        changes = {"env.scene": str(scene)} | changes
    for name, dependent in (("scene", _ABOUT_THE_SCENE), ("scorer", _ABOUT_THE_SCORER)):
        if (key := f"env.{name}") in changes:
            # Tour resolves paths as the run's were resolved.
            asked = getattr(override(Tour(), {key: changes[key]}, "env."), name)
            if asked != settings.get(key):
                settings = {k: x for k, x in settings.items() if k not in dependent}
    return override(Tour(), settings | {"env.exclusions": "earlier"} | changes, "env.")


def _require_same_observations(record: Record, env: TourEnv) -> None:
    shown = describe_observations(env.observation_space)
    if shrink_images(shown, record.settings["run.image_size"]) != record.spec.observation_space:
        raise UsageError(
            "These settings change what the agent observes. Leave env.view_size, env.window, "
            "env.radii and env.shows_* as they were in training."
        )
