"""A scene as a MuJoCo model with z up, and the box that its camera moves in."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

from beliefrl.envs.tour.rules import Pose
from beliefrl.importing import import_extra

EXTRA = "tour"
Point = Float[np.ndarray, "3"]
Triangles = Float[np.ndarray, "face 3 3"]
Picture = UInt8[np.ndarray, "height width 3"]
_PALETTE_SIDE = 64


class View(NamedTuple):
    position: Point
    forward: Point
    up: Point


class CameraBox(NamedTuple):
    centre: Point
    half: Point
    turn: float = 0.0
    """Radians about the upward axis."""

    def view(self, pose: Pose) -> View:
        yaw, pitch = self.turn + np.pi * pose[3], np.pi / 2 * pose[4]
        level, sky = np.array([np.cos(yaw), np.sin(yaw), 0]), np.array([0, 0, 1])
        return View(
            self.place(pose[:3]),
            np.cos(pitch) * level + np.sin(pitch) * sky,
            np.cos(pitch) * sky - np.sin(pitch) * level,
        )

    def place(self, shares: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch 3"]:
        return self.centre + (self.half * shares) @ about_z(self.turn).T

    @property
    def corners(self) -> Float[np.ndarray, "8 3"]:
        """The lower four in turn, and then the upper."""
        ring = ((-1, -1), (1, -1), (1, 1), (-1, 1))
        return self.place(np.array([[*corner, z] for z in (-1, 1) for corner in ring]))


class Scene(NamedTuple):
    model: Any
    bounds: Float[np.ndarray, "2 3"]
    box: CameraBox
    upright: Float[np.ndarray, "3 3"] = np.eye(3)
    """Turns the coordinates of its file into those of the model."""


class Surface(NamedTuple):
    triangles: Triangles
    places: Float[np.ndarray, "face 3 2"]
    """Where each corner lies in the texture, from its top left."""
    texture: Picture


def about_z(angle: float) -> Float[np.ndarray, "3 3"]:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def painted(triangles: Triangles, colours: UInt8[np.ndarray, "face 3"]) -> Surface:
    """Flat colours as one texture, since software rendering pays for each separate shape."""
    palette, chosen = np.unique(colours, axis=0, return_inverse=True)
    if len(palette) > _PALETTE_SIDE**2:
        return painted(triangles, colours // 16 * 17)
    texture = np.resize(palette, (_PALETTE_SIDE, _PALETTE_SIDE, 3)).astype(np.uint8)
    cells = np.column_stack(np.divmod(chosen.ravel(), _PALETTE_SIDE)[::-1])
    return Surface(triangles, np.repeat((cells[:, None] + 0.5) / _PALETTE_SIDE, 3, 1), texture)


def build_model(surfaces: Iterable[Surface]) -> Any:
    mujoco = import_extra("mujoco", EXTRA)
    spec = mujoco.MjSpec()
    spec.visual.headlight.ambient, spec.visual.headlight.diffuse = [0.58] * 3, [0.1] * 3
    spec.visual.headlight.specular = [0] * 3
    for index, (triangles, places, picture) in enumerate(surfaces):
        name = f"surface{index}"
        # MuJoCo wants four vertices at least.
        triangles, places = (np.repeat(x, 1 + (len(x) == 1), 0) for x in (triangles, places))
        texture = spec.add_texture(name=name, type=mujoco.mjtTexture.mjTEXTURE_2D, nchannel=3)
        (texture.height, texture.width), texture.data = picture.shape[:2], picture.tobytes()
        material = spec.add_material(name=name, specular=0)
        material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = name
        mesh = spec.add_mesh(name=name, inertia=mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL)
        mesh.uservert, mesh.usertexcoord = triangles.ravel().tolist(), places.ravel().tolist()
        mesh.userface = mesh.userfacetexcoord = list(range(3 * len(triangles)))
        shape = spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=name)
        shape.material, shape.rgba, shape.contype, shape.conaffinity = name, [1] * 4, 0, 0
    for direction, strength in (([0.5, 0.3, -0.8], 0.3), ([-0.4, -0.8, 0.45], 0.2)):
        light = spec.worldbody.add_light(dir=direction, diffuse=[strength] * 3, specular=[0] * 3)
        # Later versions of MuJoCo have a type in place of the flag.
        if hasattr(light, "type"):
            light.type = mujoco.mjtLightType.mjLIGHT_DIRECTIONAL
        else:
            light.directional = True
    return spec.compile()
