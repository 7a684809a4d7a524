"""From a run, a file or a function to a policy that can teach."""

import hashlib
import json
import math
import os
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from beliefrl.data.acting import Policy
from beliefrl.data.guided import Adviser, Called
from beliefrl.envs import spaces
from beliefrl.envs.onnx_models import dtype_of, open_model
from beliefrl.envs.spec import Spec, describe_actions, describe_observations
from beliefrl.errors import UsageError
from beliefrl.importing import absolute_reference, describe_failure, import_extra, import_object
from beliefrl.methods.context import ContextPolicy
from beliefrl.runs.folder import Folder
from beliefrl.runs.record import Record
from beliefrl.runs.saving import load_policy, policy_hash
from beliefrl.runs.setup import rebuild_learner

_SB3_ALGORITHMS = {"dqn": "DQN", "sac": "SAC", "td3": "TD3", "common": "PPO"}


class Teacher(NamedTuple):
    name: str | None
    """What finds it again; None if it was built in Python."""
    fingerprint: str | None
    policy: Callable[[Spec], Policy]
    """Raises UsageError if the teacher does not fit the family."""
    record: Record | None = None
    """Of a teacher that is a run."""
    tracker: ContextPolicy | None = None
    """The teacher itself, if its actions depend on more than the observation."""


def find_teacher(teacher: Any) -> Teacher:
    if not isinstance(teacher, str | os.PathLike):
        return _of_object(None, teacher)
    text, path = os.fspath(teacher), Path(teacher).expanduser()
    if path.is_dir():
        return _of_run(path.resolve())
    if path.suffix == ".py":
        raise UsageError(f"Say which function in {text} is the teacher: {text}:name.")
    if not path.exists() and ":" in text:
        return _of_object(absolute_reference(text), import_object(text))
    readers = {".onnx": _onnx, ".zip": lambda path, spec: _sb3(_load_sb3(path), spec)}
    if not path.is_file() or path.suffix.lower() not in readers:
        problem = "is none of these" if path.exists() else "does not exist"
        raise UsageError(
            "A teacher is a run's folder, an .onnx file, a Stable-Baselines3 .zip file or "
            f"file.py:function, and {text} {problem}."
        )
    read, fingerprint = readers[path.suffix.lower()], hashlib.sha256(path.read_bytes()).hexdigest()
    return Teacher(str(path.resolve()), fingerprint, lambda spec: _called(read(path, spec), spec))


def _of_run(path: Path) -> Teacher:
    folder = Folder(path)
    record = folder.read_record()
    _require_built_in(str(path), record)
    # The best was ranked on the held-out classes, which must not choose the teacher.
    file = folder.choose_agent("last" if record.spec.task_classes else "best")
    return teacher_from(str(path), record, load_policy(file, rebuild_learner(record, None)[1])[0])


def _require_built_in(name: str, record: Record) -> None:
    if record.distillation or ":" in record.method or not record.has_simulator:
        raise UsageError(
            f"{name} cannot teach as a run: that needs a built-in method trained with an "
            "environment. Wrap its agent in a function of the observation."
        )


def teacher_from(name: str, record: Record, policy: Policy) -> Teacher:
    _require_built_in(name, record)
    if not isinstance(policy, ContextPolicy):
        raise UsageError(
            f"A run of {record.method} cannot teach, as its memory is a window of raw steps. "
            "Train the teacher with varibad, rl2 or sac."
        )
    if policy.privileges:
        raise UsageError(
            f"The teacher reads the {policy.privileges[0].replace('_', ' ')}, which a controller "
            "may not see. Choose a teacher that works its task out."
        )

    def fitted(spec: Spec) -> Policy:
        _require_spaces(record.spec.observation_space, record.spec.action_space, spec)
        return policy

    remembers = set(policy.assembly.policy.inputs) != {"state"}
    return Teacher(name, policy_hash(policy), fitted, record, policy if remembers else None)


def _of_object(name: str | None, teacher: Any) -> Teacher:
    if hasattr(teacher, "predict") and hasattr(teacher, "observation_space"):
        return Teacher(name, None, lambda spec: _called(_sb3(teacher, spec), spec))
    if not callable(teacher):
        raise UsageError(
            f"The teacher is a {type(teacher).__name__}. Give a run, a file, a Stable-Baselines3 "
            "model, or a function from an observation to an action."
        )

    def fitted(spec: Spec) -> Policy:
        return _called(lambda rows: [teacher(x) for x in _observations(rows, spec)], spec)

    return Teacher(name, None, fitted)


def _called(actions_for: Callable[[Any], Any], spec: Spec) -> Called:
    """`actions_for` takes observation vectors, and gives actions in the environment's units."""
    space = spec.action_space
    centre, radius, low, high = spaces.action_scaling(space)

    def advise(observations: np.ndarray) -> np.ndarray:
        try:
            actions = actions_for(observations)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"The teacher failed: {describe_failure(error)}") from error
        try:
            name = "teacher's action"
            vectors = np.stack([spaces.observation_to_vector(space, x, np, name) for x in actions])
            vectors = spaces.checked(space, vectors, name)
        except ValueError as error:
            raise UsageError(str(error)) from None
        if space["kind"] == "discrete":
            return vectors
        return (np.clip(vectors, low, high) - centre) / radius

    return Called(Adviser(advise, spec))


def _observations(rows: np.ndarray, spec: Spec) -> list[Any]:
    return [spaces.vector_to_observation(spec.observation_space, row) for row in rows]


def _require_spaces(observations: spaces.Space, actions: spaces.Space, spec: Spec) -> None:
    pairs = {
        "observation": (observations, spec.observation_space),
        "action": (actions, spec.action_space),
    }
    for name, (own, given) in pairs.items():
        if spaces.categories(own) != spaces.categories(given) or any(
            own.get(key) != given.get(key) for key in ("low", "high", "start")
        ):
            raise UsageError(
                f"The teacher was made for the {name} space {own}, and this environment has "
                f"{given}. Give the environment that it was trained on."
            )


def _onnx(path: Path, spec: Spec) -> Callable[[Any], Any]:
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
            f"{path} takes {found}, but a teacher takes one input: the {size} numbers of an "
            f"observation, flat or as {own}. For an export of beliefrl, give its run instead."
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
    """A model's open axes: those of the observation, or else the last takes what is left."""
    fixed = [length if isinstance(length, int) else 1 for length in shape]
    free = [axis for axis, length in enumerate(shape) if not isinstance(length, int)]
    if len(free) > 1 and len(shape) == len(own):
        options = (own, [own[-1], *own[:-1]])
        fitting = (x for x in options if all(x[i] == y or i in free for i, y in enumerate(fixed)))
        return next(fitting, fixed)
    if free:
        fixed[free[-1]] = math.prod(own) // max(1, math.prod(fixed))
    return fixed


def _load_sb3(path: Path) -> Any:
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
            "function that calls it, as the teacher."
        )
    library = import_extra("stable_baselines3", "sb3")
    print(
        f"Warning: Stable-Baselines3 files hold pickles, so loading {path} runs any code that its "
        "author put there. Use only files that you trust.",
        file=sys.stderr,
    )
    try:
        return getattr(library, _SB3_ALGORITHMS[family]).load(path, device="cpu")
    except Exception as error:
        raise UsageError(f"Cannot load {path}: {describe_failure(error)}") from error


def _sb3(model: Any, spec: Spec) -> Callable[[Any], Any]:
    own = describe_observations(model.observation_space), describe_actions(model.action_space)
    _require_spaces(*own, spec)

    def actions_for(rows: np.ndarray) -> Any:
        each = _observations(rows, spec)
        if isinstance(each[0], dict):
            batch: Any = {key: np.stack([x[key] for x in each]) for key in each[0]}
        else:
            batch = np.stack(each)
        return model.predict(batch, deterministic=True)[0]

    return actions_for
