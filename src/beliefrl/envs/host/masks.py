"""Which actions an environment allows, however it says so."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from beliefrl.envs.host.conventions import attribute, modern_space
from beliefrl.envs.host.findings import Finding
from beliefrl.envs.spaces import (
    MASK,
    Space,
    categories,
    observation_to_vector,
    random_action,
    structured,
    task_to_vector,
    vector_to_action,
)
from beliefrl.envs.spec import MaskSource, describe_actions, mask_fits

Mask = Float[np.ndarray, " option"]
Asker = Callable[[], Any] | None
"""An environment's `action_masks`, if it has that method."""


def asker(env: Any) -> Asker:
    return method if callable(method := attribute(env, "action_masks")) else None


def offered(ask: Asker, observation: Any, info: Any) -> tuple[MaskSource, Mask] | None:
    if isinstance(observation, Mapping) and MASK in observation:
        return "observation", task_to_vector(observation[MASK])
    if ask is not None:
        return "method", task_to_vector(ask())
    if isinstance(info, Mapping) and MASK in info:
        return "info", task_to_vector(info[MASK])
    return None


def source_of(
    offer: tuple[MaskSource, Mask] | None, actions: Space
) -> tuple[MaskSource | None, list[Finding]]:
    if offer is None or mask_fits(len(offer[1]), actions):
        return offer and offer[0], []
    message = (
        f"The action mask has {len(offer[1])} entries, so it is not honoured. It needs discrete "
        "actions, and one entry for each option of each choice."
    )
    return None, [Finding("mistake", message)]


def mask_beside(source: MaskSource, ask: Asker, info: Any) -> Mask:
    """The mask of an environment that does not put it into its observation."""
    if source == "method" and ask is not None:
        return task_to_vector(ask())
    if MASK not in (info or ()):
        raise ValueError(f"The info has no {MASK!r}. Give it at every reset and step, or at none.")
    return task_to_vector(info[MASK])


def nearest_allowed(space: Space, vector: Any, mask: Any) -> Any:
    """`vector`, with each forbidden choice replaced by an allowed one."""
    counts = np.array(categories(space))
    places = (np.cumsum(counts) - counts + vector).astype(int)
    other = random_action(space, (vector + 0.5) / counts, np, mask)
    return np.where(np.take_along_axis(mask, places, -1) > 0, vector, other)


def permitted(env: Any, action: Any, observation: Any, info: Any) -> Any:
    """What a check plays in place of `action`, which was chosen before the mask was known."""
    if (offer := offered(asker(env), observation, info)) is None:
        return action
    space = describe_actions(modern_space(env.action_space))
    if not mask_fits(len(offer[1]), space):
        return action
    vector = nearest_allowed(space, observation_to_vector(space, action), offer[1])
    return structured(space, vector_to_action(space, vector))
