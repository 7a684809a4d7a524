"""Actions from models that other tools trained: ONNX files and Stable-Baselines3's."""

import json
import math
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from beliefrl.envs import spaces
from beliefrl.envs.onnx_models import dtype_of, open_model
from beliefrl.envs.spec import Spec, describe_actions, describe_observations
from beliefrl.errors import UsageError, warn
from beliefrl.importing import describe_failure, import_extra

_SB3_ALGORITHMS = {"dqn": "DQN", "sac": "SAC", "td3": "TD3", "common": "PPO"}


def as_observations(rows: np.ndarray, spec: Spec) -> list[Any]:
    return [spaces.vector_to_observation(spec.observation_space, row) for row in rows]


def require_spaces(
    observations: spaces.Space, actions: spaces.Space, spec: Spec, role: str = "controller"
) -> None:
    pairs = {
        "observation": (observations, spec.observation_space),
        "action": (actions, spec.action_space),
    }
    for name, (own, given) in pairs.items():
        if spaces.categories(own) != spaces.categories(given) or any(
            own.get(key) != given.get(key) for key in ("low", "high", "start")
        ):
            raise UsageError(
                f"The {role} was made for the {name} space {own}, and this environment has "
                f"{given}. Give the environment that it was trained on."
            )


def onnx_actions(path: Path, spec: Spec) -> Callable[[Any], Any]:
    """One input, the observation. The first output is the action, or a score for each choice."""
    port, *others = (session := open_model(path)).get_inputs()
    space, size = spec.observation_space, len(spec.observation_categories)
    own = space.get("shrunk") or space.get("shape") or [size]
    batched = len(port.shape) > 1 and not isinstance(port.shape[0], int)
    shape = _resolved(port.shape[batched:] or own, own)
    axes = [[length for length in x if length > 1] for x in (shape, own)]
    reordered = len(axes[0]) > 1 and len(axes[1]) > 1 and axes[0] != axes[1]
    channels_first = reordered and len(own) == 3 and shape[-3:] == [own[2], *own[:2]]
    if others or np.prod(shape) != size or reordered != channels_first:
        found = ", ".join(f"{x.name} {x.shape}" for x in session.get_inputs())
        raise UsageError(
            f"{path} takes {found}, but a controller takes one input: the {size} numbers of an "
            f"observation, flat or as {own}. For an export of beliefrl, give its folder instead."
        )
    counts, output = spec.action_categories, session.get_outputs()[0].name

    def actions_for(rows: np.ndarray) -> Any:
        inputs = (rows + spaces.offsets(space)).astype(dtype_of(port))
        if channels_first:
            inputs = np.moveaxis(inputs.reshape(-1, *own), -1, 1)
        inputs = inputs.reshape(-1, *shape)
        given = [
            session.run([output], {port.name: x})[0] for x in ([inputs] if batched else inputs)
        ]
        outputs = np.reshape(given, (len(rows), -1))
        if all(counts) and outputs.shape[1] == sum(counts) != len(counts):
            scores = np.split(outputs, np.cumsum(counts)[:-1], axis=1)
            outputs = np.stack([x.argmax(axis=1) for x in scores], 1) + spec.action_space["start"]
        fits = outputs.shape[1] == len(counts)
        return outputs.reshape(len(rows), *spec.action_space["shape"]) if fits else outputs

    return actions_for


def _resolved(shape: list[Any], own: list[int]) -> list[int]:
    """Fills in a model's symbolic axes from the observation's shape, or else from its size."""
    fixed = [length if isinstance(length, int) else 1 for length in shape]
    free = [axis for axis, length in enumerate(shape) if not isinstance(length, int)]
    if len(free) > 1 and len(shape) == len(own):
        options = (own, [own[-1], *own[:-1]])
        fitting = (x for x in options if all(x[i] == y or i in free for i, y in enumerate(fixed)))
        return next(fitting, fixed)
    if free:
        fixed[free[-1]] = math.prod(own) // max(1, math.prod(fixed))
    return fixed


def load_sb3(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            package, family, *_ = json.loads(archive.read("data"))["policy_class"][
                "__module__"
            ].split(".")
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError):
        raise UsageError(f"{path} is not a model that Stable-Baselines3 saved.") from None
    if package != "stable_baselines3" or family not in _SB3_ALGORITHMS:
        raise UsageError(
            f"{path} has a policy from {package}. Load it yourself, and give the model, or a "
            "function that calls it, in its place."
        )
    library = import_extra("stable_baselines3", "sb3")
    warn(
        f"Stable-Baselines3 files hold pickles, so loading {path} runs any code that its author "
        "put there. Use only files that you trust."
    )
    try:
        return getattr(library, _SB3_ALGORITHMS[family]).load(path, device="cpu")
    except Exception as error:
        raise UsageError(f"Cannot load {path}: {describe_failure(error)}") from error


def sb3_actions(model: Any, spec: Spec) -> Callable[[Any], Any]:
    own = describe_observations(model.observation_space), describe_actions(model.action_space)
    require_spaces(*own, spec)
    if getattr(model, "_last_original_obs", None) is not None:
        warn(
            "This model was trained behind VecNormalize, and gets the observations as they are. If "
            "those were normalised, give a function that applies the saved statistics first."
        )

    def actions_for(rows: np.ndarray) -> Any:
        each = as_observations(rows, spec)
        if isinstance(each[0], dict):
            batch: Any = {key: np.stack([x[key] for x in each]) for key in each[0]}
        else:
            batch = np.stack(each)
        return model.predict(batch, deterministic=True)[0]

    return actions_for
