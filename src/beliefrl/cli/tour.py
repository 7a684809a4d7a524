import dataclasses
from json import dumps
from pathlib import Path
from typing import Literal

import beliefrl
from beliefrl.cli.output import print_result
from beliefrl.cli.parsing import run_command, split_settings
from beliefrl.settings.files import gather_settings


def main(arguments: list[str]) -> None:
    def tour(
        run: Path | None = None,
        /,
        *,
        scene: Path | None = None,
        room: int = 0,
        out: Path | None = None,
        tours: int = 3,
        start: tuple[float, float, float, float, float] | None = None,
        radius: float = 1.0,
        planner: Literal["agent", "cma", "mpc", "random", "still"] = "agent",
        renders: int = 300,
        video: Literal["mp4", "gif", "none"] = "mp4",
        size: int = 384,
        seed: int = 0,
        config: Path | None = None,
        checkpoint: str | None = None,
        method: str | None = None,
        json: bool = False,
    ) -> None:
        """Fly distinct tours from one start, and write videos, pictures and the camera's poses.
        The env.* settings of `beliefrl train drqv2 tour --help` are flags here too.

        Args:
            run: A run that was trained on tour. Other planners than `agent` need none.
            scene: An MJCF, OBJ, STL or glTF file. By default the run's own, or a held-out room.
            room: Which held-out room.
            out: A new or empty folder; by default a numbered one under `tours` in the run.
            tours: How many, up to five. Each keeps away from where the earlier ones ended.
            start: x, y, z, yaw and pitch, each from -1 to 1. By default it is drawn from the seed.
            radius: How far to keep away.
            planner: The run's agent, or a baseline.
            renders: The views that `cma` and `mpc` may try for each step.
            video: The videos' format.
            size: Pixels a side of the videos.
            seed: For the start and the baselines.
            config: A TOML file of env.* settings. Flags win over it.
            checkpoint: `last`, `best`, or the frames of an earlier evaluation.
            method: The method again, if it is not built in.
            json: Print JSON.
        """
        flown = beliefrl.tour(
            run,
            scene=scene,
            room=room,
            out=out,
            tours=tours,
            start=start,
            radius=radius,
            planner=planner,
            renders=renders,
            video=video,
            size=size,
            seed=seed,
            config=gather_settings(config) | settings,
            checkpoint=checkpoint,
            method=method,
        )
        print_result(dumps(dataclasses.asdict(flown), default=str) if json else flown)

    arguments, settings = split_settings(tour, arguments)
    run_command(tour, "tour", arguments)
