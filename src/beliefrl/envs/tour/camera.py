"""Rendering a still scene with MuJoCo."""

from typing import Any

import numpy as np

from beliefrl.envs.opengl import gl_context
from beliefrl.envs.tour.scene import EXTRA, Picture, Scene, View
from beliefrl.importing import import_extra

FIELD_DEGREES = 60
_NEAREST, _NEAREST_IN_BOX, _FARTHEST, _SMALLEST_FONT = 0.004, 0.02, 20, 50


class Camera:
    def __init__(self, scene: Scene, backend: str, largest: int) -> None:
        """`largest` is the most pixels a side that will be asked for."""
        self._mujoco = mujoco = import_extra("mujoco", EXTRA)
        self._gl, self.scene, model = gl_context(backend), scene, scene.model
        self._extent = float(np.linalg.norm(np.ptp(scene.bounds, axis=0)))
        model.vis.global_.offwidth = model.vis.global_.offheight = largest
        model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        data, self._shapes = mujoco.MjData(model), mujoco.MjvScene(model, 2 * model.ngeom + 1000)
        mujoco.mj_forward(model, data)
        everything = (mujoco.MjvOption(), None, mujoco.MjvCamera(), mujoco.mjtCatBit.mjCAT_ALL)
        mujoco.mjv_updateScene(model, data, *everything, self._shapes)
        # Without culling, walls that face outwards are seen from inside too.
        for name in ("SHADOW", "REFLECTION", "CULL_FACE"):
            self._shapes.flags[getattr(mujoco.mjtRndFlag, f"mjRND_{name}")] = False
        self._gl.make_current()
        self._context: Any = mujoco.MjrContext(model, _SMALLEST_FONT)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)

    def look(self, view: View, side: int) -> Picture:
        # A wide floor must not push the near plane through the walls of a small box.
        box = 2 * float(np.linalg.norm(self.scene.box.half)) or self._extent
        near = min(_NEAREST * self._extent, _NEAREST_IN_BOX * box)
        return self._render(view, side, near, near * np.tan(np.radians(FIELD_DEGREES / 2)), False)

    def plan(self, side: int) -> tuple[Picture, tuple[float, float, float, float]]:
        """From above, cut at the camera box's top; and its (left, right, bottom, top)."""
        x, y, _ = self.scene.bounds.mean(axis=0)
        reach = 0.53 * np.ptp(self.scene.bounds, axis=0)[:2].max()
        above = np.array([x, y, self.scene.box.corners[-1, 2] + self._extent])
        view = View(above, np.array([0, 0, -1]), np.array([0, 1, 0]))
        picture = self._render(view, side, self._extent, reach, True)
        return picture, (x - reach, x + reach, y - reach, y + reach)

    def close(self) -> None:
        if self._context is not None:
            self._gl.make_current()
            self._context.free()
            self._context = None

    def _render(self, view: View, side: int, near: float, half: float, flat: bool) -> Picture:
        for eye in self._shapes.camera:
            eye.pos, eye.forward, eye.up = view
            eye.frustum_near, eye.frustum_far = near, _FARTHEST * self._extent
            eye.frustum_bottom, eye.frustum_top, eye.frustum_center = -half, half, 0
            eye.orthographic, eye.frustum_width = flat, half
        if self._shapes.nlight and (lamp := self._shapes.lights[0]).headlight:
            lamp.pos, lamp.dir = view.position, view.forward
        area, picture = self._mujoco.MjrRect(0, 0, side, side), np.empty((side, side, 3), np.uint8)
        self._gl.make_current()
        self._mujoco.mjr_setBuffer(self._mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._mujoco.mjr_render(area, self._shapes, self._context)
        self._mujoco.mjr_readPixels(picture, None, area, self._context)
        return picture[::-1].copy()
