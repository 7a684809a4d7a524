"""Observations and actions as flat float vectors, and back. Needs only NumPy.

A space is described by plain JSON, so that a stored agent can use it without Gymnasium. In vector
form a discrete entry is its index from zero, and a bounded action lies in [-1, 1].

A Dict or Tuple of actions is described as one flat array with a `layout`. An observation's `mask`
says where its action mask comes from; one from outside is appended to the vector.
"""

import math
from typing import Any

import numpy as np

Space = dict[str, Any]
MASK = "action_mask"


def categories(space: Space) -> tuple[int, ...]:
    """For each entry of the vector, how many values it takes, or 0 if it is a real number."""
    if space.get("padded"):
        return (0,)
    if space["kind"] in ("dict", "tuple"):
        return tuple(count for _, part in space["parts"] for count in categories(part))
    if "counts" in space:
        return tuple(space["counts"])
    return (0,) * math.prod(space.get("shrunk") or space["shape"])


def offsets(space: Space) -> Any:
    """What an observation's vector lacks of its own values: the `start` of discrete entries."""
    if space.get("padded"):
        return np.zeros(1, np.float32)
    if space["kind"] in ("dict", "tuple"):
        return np.concatenate([np.zeros(0, np.float32), *(offsets(x) for _, x in space["parts"])])
    return np.array(space.get("start", categories(space)), np.float32)


def has_appended_mask(space: Space) -> bool:
    return space.get("mask") in ("method", "info")


def mask_entries(space: Space) -> slice | None:
    """Where an observation's vector holds the action mask."""
    start = 0
    for key, part in space["parts"] if "mask" in space else ():
        if key == MASK:
            return slice(start, start + len(categories(part)))
        start += len(categories(part))
    return None


def checked_mask(actions: Space, mask: Any) -> Any:
    """`mask`, unless it leaves some choice no option. Leading axes are kept."""
    counts = np.array(categories(actions))
    if not np.logical_or.reduceat(mask > 0, np.cumsum(counts) - counts, axis=-1).all():
        raise ValueError("The action mask allows no action. End the episode there, or allow one.")
    return mask


def shrink_images(space: Space, side: int, large: Any = None) -> Space:
    """The same space, with each large array averaged down to at most `side` along every axis.

    An image with fewer channels, such as depth, shrinks with a large one of its size.
    """
    large = _large_sizes(space, side) if large is None else large
    if space["kind"] in ("dict", "tuple"):
        parts = [[key, shrink_images(part, side, large)] for key, part in space["parts"]]
        return space | {"parts": parts}
    if space["kind"] == "box" and sorted(space["shape"])[-2:] in large:
        return space | {"shrunk": [min(length, side) for length in space["shape"]]}
    return space


def _large_sizes(space: Space, side: int) -> list[list[int]]:
    if space["kind"] in ("dict", "tuple"):
        return [size for _, part in space["parts"] for size in _large_sizes(part, side)]
    shape = space["shape"]
    is_large = space["kind"] == "box" and len(shape) >= 2 and math.prod(shape) > 4 * side**2
    return [sorted(shape)[-2:]] if is_large else []


def observation_to_vector(space: Space, value: Any, xp: Any = np, name: str = "observation") -> Any:
    """`xp` is NumPy or a module like it. Raises ValueError where the structure is wrong."""
    if space.get("padded"):
        return xp.zeros(1, xp.float32)
    if has_appended_mask(space):
        value = {"observation": value, MASK: np.ones(space["parts"][1][1]["shape"])}
    if "layout" in space and isinstance(value, dict | tuple):
        return observation_to_vector(space["layout"], value, xp, name)
    if space["kind"] in ("dict", "tuple"):
        vectors = [xp.zeros(0, xp.float32)] * (not space["parts"])
        for key, part in space["parts"]:
            try:
                entry = value[key]
            except (KeyError, IndexError, TypeError):
                raise ValueError(f"The {name} has no entry {key!r}.") from None
            vectors.append(observation_to_vector(part, entry, xp, f"{name}[{key!r}]"))
        return xp.concatenate(vectors)
    try:
        array = xp.asarray(value, dtype=xp.float32)
    except (TypeError, ValueError):
        raise ValueError(f"The {name} must be numbers, got {type(value).__name__}.") from None
    shape = tuple(space["shape"])
    if array.shape != shape and not array.size == math.prod(shape) == 1:
        raise ValueError(f"The {name} has shape {array.shape}, but its space has shape {shape}.")
    for axis, length in enumerate(space.get("shrunk", ())):
        if length < shape[axis]:
            borders = np.arange(length + 1) * shape[axis] // length
            widths = np.diff(borders).astype(np.float32).reshape(-1, *[1] * (len(shape) - axis - 1))
            array = np.add.reduceat(array, borders[:-1], axis) / widths
    vector = array if array.ndim == 1 else array.reshape(-1)
    return vector - xp.asarray(space["start"], xp.float32) if "start" in space else vector


def vector_to_observation(space: Space, vector: Any, xp: Any = np, typed: bool = True) -> Any:
    """The inverse of `observation_to_vector`, but a shrunk image stays small."""
    vector = vector[:0] if space.get("padded") else vector
    if space["kind"] in ("dict", "tuple"):
        entries, start = {}, 0
        for key, part in space["parts"]:
            stop = start + len(categories(part))
            entries[key], start = vector_to_observation(part, vector[start:stop], xp, typed), stop
        if has_appended_mask(space):
            return entries["observation"]
        return entries if space["kind"] == "dict" else tuple(entries.values())
    if "start" in space:
        vector = vector + xp.asarray(space["start"], xp.float32)
    array = vector.reshape(space.get("shrunk") or space["shape"])
    return array.astype(space["dtype"])[()] if typed else array


def task_to_vector(task: Any, xp: Any = np) -> Any:
    """The numbers in a task, taking the entries of a dict in the order of their names."""
    if isinstance(task, dict):
        task = [task[name] for name in sorted(task)]
    if isinstance(task, list | tuple):
        return xp.concatenate([xp.zeros(0, xp.float32), *(task_to_vector(x, xp) for x in task)])
    return xp.asarray(task, dtype=xp.float32).reshape(-1)


def action_scaling(space: Space) -> tuple[Any, Any, Any, Any]:
    """(centre, radius, low, high): an action is clip(centre + radius * vector, low, high)."""
    if space["kind"] == "discrete":
        start = np.array(space["start"], float)
        return start, np.ones_like(start), start, start + np.array(space["counts"]) - 1
    low = np.array([-np.inf if bound is None else bound for bound in space["low"]], float)
    high = np.array([np.inf if bound is None else bound for bound in space["high"]], float)
    bounded = np.isfinite(low) & np.isfinite(high)
    near = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high - 2, -1))
    far = np.where(bounded, high, near + 2)
    centre, radius = (near + far) / 2, np.where(far > near, (far - near) / 2, 1)
    whole = np.array(categories(space)) > 0
    return np.where(whole, low, centre), np.where(whole, 1, radius), low, high


def scaled_limits(space: Space) -> tuple[Any, Any]:
    """The least and the greatest action, in their vector form."""
    centre, radius, low, high = action_scaling(space)
    return (low - centre) / radius, (high - centre) / radius


def vector_to_action(space: Space, vector: Any, xp: Any = np, scaling: Any = None) -> Any:
    """A legal action as one array of the space's shape and type. Leading axes are kept."""
    centre, radius, low, high = scaling or action_scaling(space)
    return _as_declared(space, xp.minimum(xp.maximum(centre + radius * vector, low), high), xp)


def _as_declared(space: Space, action: Any, xp: Any) -> Any:
    dtype: Any = np.dtype(space["dtype"])
    if dtype.kind != "f":
        action = xp.round(action)
    if xp is not np:
        dtype = np.dtype(np.float32 if dtype.kind == "f" else np.int32)
    return action.astype(dtype).reshape((*action.shape[:-1], *space["shape"]))[()]


def structured(space: Space, action: Any, xp: Any = np) -> Any:
    """What the environment takes: the array itself, or the dict or tuple that it stands for."""
    layout, start, entries = space.get("layout", space), 0, {}
    if "parts" not in layout:
        return action
    for key, part in layout["parts"]:
        piece = action[..., start : (start := start + len(categories(part)))]
        entries[key] = (structured if "parts" in part else _as_declared)(part, piece, xp)
    return entries if layout["kind"] == "dict" else tuple(entries.values())


def random_action(space: Space, uniform: Any, xp: Any = np, mask: Any = None) -> Any:
    """A uniformly random action vector, from one draw in [0, 1) for each entry."""
    counts = np.array(categories(space))
    if mask is None:
        return xp.where(counts > 0, xp.floor(uniform * counts.astype(np.float32)), 2 * uniform - 1)
    ranks = [xp.cumsum(x > 0, axis=-1) for x in xp.split(mask, np.cumsum(counts)[:-1], axis=-1)]
    picks = [(x > uniform[..., i, None] * x[..., -1:]).argmax(-1) for i, x in enumerate(ranks)]
    return xp.stack(picks, axis=-1).astype(xp.float32)


def checked(space: Space, vector: Any, name: str) -> Any:
    """`vector`, unless it is not finite or one of its discrete entries is not a legal value."""
    if np.count_nonzero(np.isfinite(vector)) < vector.size:
        raise ValueError(f"The {name} is not finite.")
    if space["kind"] != "box" or "counts" in space:
        counts = np.array(categories(space))
        if ((counts > 0) & ((vector < 0) | (vector >= counts) | (vector % 1 != 0))).any():
            raise ValueError(f"The {name} is outside its discrete space.")
    return vector


def finite_numbers(name: str, value: Any, size: int) -> Any:
    try:
        vector = task_to_vector(value)
    except (TypeError, ValueError):
        vector = None
    if vector is None or vector.size != size or not np.isfinite(vector).all():
        raise ValueError(f"{name} must be {size} finite number{'s' * (size != 1)}, got {value!r}.")
    return vector
