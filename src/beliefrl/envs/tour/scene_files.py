"""The user's own scenes: MJCF, OBJ, STL and glTF."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from beliefrl.envs.tour.scene import EXTRA, CameraBox, Scene, Surface, build_model, painted
from beliefrl.errors import UsageError
from beliefrl.importing import describe_failure, import_extra

Up = Literal["auto", "y", "z"]
Bounds = Float[np.ndarray, "2 3"]
_MJCF, _MESHES = (".xml", ".mjcf"), (".obj", ".stl", ".gltf", ".glb")
_Y_TO_Z = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])
# The default camera box, as shares of the scene's bounds.
_INSET = np.array([[0.15, 0.15, 0.35], [0.85, 0.85, 0.8]])
_LARGEST_TEXTURE, _PLAIN_COLOUR = 2048, (215, 208, 195)


def read_scene(path: Path, up: Up, box: tuple[float, ...] | None, turn_degrees: float) -> Scene:
    """`box` has the two corners, in the file's coordinates, before it is turned."""
    kind = path.suffix.lower()
    if kind not in _MJCF + _MESHES:
        raise UsageError(f"Cannot read the scene {path}. Use {', '.join(_MJCF + _MESHES)}.")
    if not path.is_file():
        raise UsageError(f"There is no scene file {path}.")
    if kind in _MJCF and up == "y":
        raise UsageError("In MJCF, z is always up. Leave out env.up.")
    y_up = up == "y" or (up == "auto" and kind in (".obj", ".gltf", ".glb"))
    upright = _Y_TO_Z if y_up else np.eye(3)
    try:
        model, bounds = _read_mjcf(path) if kind in _MJCF else _read_mesh(path, upright)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot read the scene {path}: {describe_failure(error)}") from error
    corners = bounds[0] + _INSET * np.ptp(bounds, axis=0)
    if box is not None:
        corners = np.sort(np.reshape(box, (2, 3)) @ upright.T, axis=0)
    placed = CameraBox(corners.mean(axis=0), np.ptp(corners, axis=0) / 2, np.radians(turn_degrees))
    slack, (low, high) = 0.01 * np.ptp(bounds, axis=0).max(), bounds
    # Over a scene with no roof, its top may be higher than everything.
    floor = placed.corners[:4]
    if (floor < low - slack).any() or (floor > high + slack).any():
        own = " ".join(f"{x:.4g}" for x in np.sort(bounds @ upright, axis=0).ravel())
        raise UsageError(f"The camera box reaches outside {path.name}. Keep env.box within {own}.")
    return Scene(model, bounds, placed, upright)


def _read_mjcf(path: Path) -> tuple[Any, Bounds]:
    mujoco = import_extra("mujoco", EXTRA)
    model = mujoco.MjModel.from_xml_path(str(path))
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    centres, halves = model.geom_aabb[:, :3].copy(), model.geom_aabb[:, 3:].copy()
    planes = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
    centres[planes], halves[planes] = 0, model.geom_size[planes] * [1, 1, 0]
    axes = data.geom_xmat.reshape(-1, 3, 3)
    centres = data.geom_xpos + np.einsum("gij,gj->gi", axes, centres)
    halves = np.einsum("gij,gj->gi", np.abs(axes), halves)
    return model, _bounds(path, np.concatenate([centres - halves, centres + halves]))


def _read_mesh(path: Path, upright: np.ndarray) -> tuple[Any, Bounds]:
    trimesh = import_extra("trimesh", EXTRA)
    loaded = trimesh.load(path, force="scene", process=False) if path.stat().st_size else None
    meshes = [x for x in (loaded.dump() if loaded else []) if len(getattr(x, "faces", ()))]
    surfaces = [_surface(mesh, upright) for mesh in meshes]
    points = [surface.triangles.reshape(-1, 3) for surface in surfaces]
    bounds = _bounds(path, np.concatenate([np.zeros((0, 3)), *points]))
    return build_model(surfaces), bounds


def _surface(mesh: Any, upright: np.ndarray) -> Surface:
    triangles, visual = np.asarray(mesh.triangles) @ upright.T, mesh.visual
    if visual.kind != "texture":
        colours = visual.face_colors[:, :3] if visual.defined else _PLAIN_COLOUR
        return painted(triangles, np.full((len(triangles), 3), colours, np.uint8))
    material = visual.material
    image = getattr(material, "baseColorTexture", None) or getattr(material, "image", None)
    # glTF multiplies a texture or the vertices' colours by a factor. Only its hue is taken, since
    # some exporters write a dark grey where they mean none.
    factor = getattr(material, "baseColorFactor", None)
    tint = np.ones(3) if factor is None else factor[:3] / max(1, factor[:3].max())
    # Where a texture is missing, trimesh puts a grey one of two pixels a side.
    if image is None or visual.uv is None or image.size == (2, 2):
        colours = material.main_color[:3]
        if (own := visual.vertex_attributes.get("color")) is not None:
            scale = 255 / np.iinfo(own.dtype).max if own.dtype.kind == "u" else 255
            colours = tint * scale * own[mesh.faces, :3].mean(axis=1)
        return painted(triangles, np.full((len(triangles), 3), np.round(colours), np.uint8))
    image = image.convert("RGB")
    image.thumbnail((_LARGEST_TEXTURE, _LARGEST_TEXTURE))
    texture = (np.asarray(image) * tint).round().astype(np.uint8)
    return Surface(triangles, visual.uv[mesh.faces][..., :2] * [1, -1] + [0, 1], texture)


def _bounds(path: Path, points: Float[np.ndarray, "point 3"]) -> Bounds:
    if not np.isfinite(points).all():
        raise UsageError(f"The scene {path} has coordinates that are not finite.")
    if not len(points) or not np.ptp(points, axis=0).all():
        raise UsageError(f"The scene {path} is empty or flat, so there is nothing to tour.")
    return np.array([points.min(axis=0), points.max(axis=0)])
