"""Playing a trial again for its pictures. This runs in a worker, as renderers can crash."""

from typing import Any

import numpy as np
from jaxtyping import Float

from beliefrl.envs.host.pixels import render_without_screen
from beliefrl.envs.host.seeding import Seeding
from beliefrl.envs.host.simulator import Simulator, Stepped
from beliefrl.envs.spec import Spec

_WIDTH = 320


def film(
    simulator: Simulator,
    spec: Spec,
    seeding: Seeding,
    steps: tuple[Float[np.ndarray, "time action"], Float[np.ndarray, "time observation"]],
    times: list[int],
) -> list[Any] | None:
    """RGB pictures after these numbers of steps; None if it cannot render or does not repeat."""
    render_without_screen()
    simulator.begin(spec, seeding)
    env = getattr(simulator.env_of(0), "unwrapped", None)
    if env is None or "rgb_array" not in env.metadata.get("render_modes", ()):
        return None
    env.render_mode = "rgb_array"
    pictures = []
    for time in range(times[-1] + 1):
        if time:
            reached = Stepped.view(simulator.step(steps[0][time - 1][None])).next_observation
            if not np.allclose(reached[0], steps[1][time - 1], atol=1e-5):
                return None
        if time in times:
            pictures.append(_shrunk(env.render()))
    return pictures


def _shrunk(picture: Any) -> Any:
    from PIL import Image

    image = Image.fromarray(np.asarray(picture, np.uint8)).convert("RGB")
    image.thumbnail((_WIDTH, _WIDTH))
    return np.asarray(image)
