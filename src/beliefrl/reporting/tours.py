"""The files of `beliefrl tour`: poses, a contact sheet, a plan and videos."""

import io
import json
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from PIL import Image

from beliefrl.envs.tour.camera import FIELD_DEGREES, Camera
from beliefrl.envs.tour.family import Studio, Task, resized
from beliefrl.envs.tour.flights import Flown
from beliefrl.envs.tour.rules import Pose
from beliefrl.envs.tour.scene import EXTRA, Picture, Scene
from beliefrl.importing import import_extra
from beliefrl.reporting.drawing import as_png, colour, style
from beliefrl.store.files import write_atomically

POSES_VERSION = 1
_FRAMES_PER_STEP, _FRAMES_PER_SECOND = 10, 25
_SHEET_COLUMNS, _SHEET_SIDE, _PLAN_SIDE = 6, 256, 900


def write_tours(
    folder: Path,
    studio: Studio,
    task: Task,
    flown: Sequence[Flown],
    facts: dict[str, Any],
    video: str,
    size: int,
) -> None:
    scene, side = studio.scene_of(task), size + size % 2
    write_atomically(folder / "poses.json", json.dumps(_poses(scene, flown, facts)).encode())
    with closing(Camera(scene, studio.backend, max(2 * side, _PLAN_SIDE))) as camera, style():
        for name, draw in (("sheet", _contact_sheet), ("plan", _plan)):
            write_atomically(folder / f"{name}.png", as_png(draw(camera, flown)))
        for number, one in enumerate(flown if video != "none" else (), 1):
            pictures = (_picture(camera, pose, side) for pose in one.smoothed(_FRAMES_PER_STEP))
            content = _mp4(pictures, side) if video == "mp4" else _gif(pictures)
            write_atomically(folder / f"tour-{number}.{video}", content)


def _poses(scene: Scene, flown: Sequence[Flown], facts: dict[str, Any]) -> dict[str, Any]:
    def camera(pose: Pose) -> dict[str, Any]:
        view = scene.box.view(pose)._asdict()
        return {name: ((x @ scene.upright).round(6) + 0).tolist() for name, x in view.items()}

    tours = [
        {
            "steps": [camera(pose) | {"pose": pose.tolist()} for pose in one.poses],
            "scores": one.scores.tolist(),
            "rewards": one.rewards.tolist(),
            "frames": [camera(pose) for pose in one.smoothed(_FRAMES_PER_STEP)],
        }
        for one in flown
    ]
    lens = {"field_of_view": FIELD_DEGREES, "frames_per_second": _FRAMES_PER_SECOND}
    return {"format_version": POSES_VERSION} | facts | lens | {"tours": tours}


def _picture(camera: Camera, pose: Pose, side: int) -> Picture:
    """Rendered at twice the size, for smooth edges."""
    return resized(camera.look(camera.scene.box.view(pose), 2 * side), side)


def _contact_sheet(camera: Camera, flown: Sequence[Flown]) -> Figure:
    steps = np.unique(np.linspace(0, len(flown[0].scores), _SHEET_COLUMNS).round().astype(int))
    figure = Figure((2 * len(steps), 2.15 * len(flown)), layout="constrained")
    grid = figure.subplots(len(flown), len(steps), squeeze=False)
    for number, (one, row) in enumerate(zip(flown, grid, strict=True)):
        for step, axes in zip(steps, row, strict=True):
            axes.imshow(_picture(camera, one.poses[step], _SHEET_SIDE))
            title = f"step {step}: score {one.scores[step - 1]:.3g}" if step else "start"
            axes.set(xticks=[], yticks=[], frame_on=False, title=title)
        row[0].set_ylabel(f"Tour {number + 1}", color=colour(number), weight="bold")
    return figure


def _plan(camera: Camera, flown: Sequence[Flown]) -> Figure:
    box, (picture, extent) = camera.scene.box, camera.plan(_PLAN_SIDE)
    figure = Figure((7, 6.8), layout="constrained")
    axes, halo = figure.subplots(), [withStroke(linewidth=4.5, foreground="white")]
    axes.imshow(picture, extent=extent, alpha=0.75)
    axes.plot(*box.corners[[0, 1, 2, 3, 0], :2].T, "k--", linewidth=1, label="camera box")
    for number, one in enumerate(flown):
        smooth = one.smoothed(_FRAMES_PER_STEP)
        path, places = (box.place(x[:, :3])[:, :2].T for x in (smooth, one.poses))
        looks = np.array([box.view(pose).forward[:2] for pose in one.poses]).T
        label = f"Tour {number + 1}"
        axes.plot(*path, color=colour(number), linewidth=2.5, path_effects=halo, label=label)
        arrows: Any = {
            "edgecolor": "white",
            "linewidth": 0.7,
            "scale": 22,
            "width": 0.005,
            "zorder": 3,
        }
        axes.quiver(*places, *looks, color=colour(number), **arrows)
    axes.plot(*box.place(flown[0].poses[0, :3])[:2], "ko", mfc="white", zorder=4, label="start")
    low, high = camera.scene.bounds
    margin, depth = 0.02 * (high - low).max(), "y" if camera.scene.upright[1, 1] else "−z"
    axes.set(xlabel="x", ylabel=depth, title="From above; arrows show where the camera looks")
    axes.set(xlim=(low[0] - margin, high[0] + margin), ylim=(low[1] - margin, high[1] + margin))
    figure.legend(loc="outside lower center", ncols=7, columnspacing=1)
    return figure


def _mp4(pictures: Iterable[Picture], side: int) -> bytes:
    av, buffer = import_extra("av", EXTRA), io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=_FRAMES_PER_SECOND)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = side, side, "yuv420p"
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()


def _gif(pictures: Iterable[Picture]) -> bytes:
    first, *rest = map(Image.fromarray, pictures)
    buffer, pause = io.BytesIO(), 1000 // _FRAMES_PER_SECOND
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=pause, loop=0)
    return buffer.getvalue()
