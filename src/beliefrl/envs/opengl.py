"""Finding an OpenGL that works without a screen."""

import atexit
import importlib
import os
import subprocess
import sys
from functools import cache
from typing import Any

from beliefrl.errors import UsageError
from beliefrl.importing import import_extra

# Software first: it gives the same pictures everywhere, and leaves a GPU to the learner.
_BY_SYSTEM = {"linux": ("osmesa", "egl", "glfw"), "darwin": ("cgl", "glfw")}
_PLATFORMS, _PROBE_SECONDS = ("osmesa", "egl"), 60
_PROBE = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 50)
"""


def find_backend() -> str:
    """`MUJOCO_GL` chooses, if it is set."""
    asked = os.environ.get("MUJOCO_GL", "").strip().lower()
    known = _BY_SYSTEM.get(sys.platform, ("glfw",))
    if asked and asked not in known:
        raise UsageError(f"MUJOCO_GL is {asked!r}. Unset it, or use {' or '.join(known)}.")
    import_extra("mujoco", "tour")
    # PyOpenGL serves one platform in a process, and something may have chosen it already.
    taken = os.environ.get("PYOPENGL_PLATFORM", "").lower()
    open_to_us = [x for x in known if x not in _PLATFORMS or taken in ("", x)]
    tried = [asked] if asked else open_to_us
    for name in tried:
        if _works(name):
            return name
    remedy = "Unset MUJOCO_GL, or install" if asked else "Install"
    raise UsageError(
        f"MuJoCo cannot render here with {' or '.join(tried)}. {remedy} OSMesa: the package is "
        "libosmesa6 on Debian and Ubuntu, and mesa-libOSMesa on Fedora."
    )


@cache
def gl_context(backend: str) -> Any:
    """One for the process; each camera draws into a buffer of its own."""
    # Threads only slow such small pictures down.
    os.environ.setdefault("LP_NUM_THREADS", "0")
    context = importlib.import_module(f"mujoco.{backend}").GLContext(8, 8)
    # Its finaliser fails once Python has begun to unload modules.
    atexit.register(_release, context)
    return context


def _release(context: Any) -> None:
    context.free()
    context.free = lambda: None


@cache
def _works(backend: str) -> bool:
    """In another process, since a back end that fails may crash or stay loaded."""
    environment = os.environ | {"MUJOCO_GL": backend}
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE],
            env=environment,
            capture_output=True,
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False
    return probe.returncode == 0
