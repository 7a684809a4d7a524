"""From a run, a file or a function to a policy that can teach."""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from beliefrl.agents.policy import ContextPolicy
from beliefrl.core.policy import Policy
from beliefrl.deploy.agent import Agent
from beliefrl.deploy.stepwise import Stepwise
from beliefrl.distillation.dagger import Adviser, Called, CalledWithMemory, History
from beliefrl.distillation.model_files import (
    as_observations,
    load_sb3,
    onnx_actions,
    require_spaces,
    sb3_actions,
)
from beliefrl.distillation.user_controllers import (
    CALLS,
    ControllerPerTrial,
    Make,
    maker_of,
    require_no_state,
    require_separate_state,
)
from beliefrl.envs import spaces
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.importing import absolute_reference, describe_failure, import_extra, import_object
from beliefrl.jax_options import callers_options
from beliefrl.store.agents import load_agent, policy_hash, rebuild_learner
from beliefrl.store.files import DamagedFile, read_versioned
from beliefrl.store.folder import Folder
from beliefrl.store.record import Record

_NO_MEMORY = (
    "The student does not get this teacher's memory. It can follow the teacher only as far as "
    "recent observations decide the action."
)


class Teacher(NamedTuple):
    name: str | None
    """What finds it again; None if it was built in Python."""
    fingerprint: str | None
    policy: Callable[[Spec], Policy]
    """Raises UsageError if the teacher does not fit the family."""
    record: Record | None = None
    """The teacher's record, if it is a run."""
    tracker: ContextPolicy | None = None
    """The teacher itself, if its actions depend on more than the observation."""
    code: Any = None
    """The reference or the object, if it is the user's code."""
    examine: Callable[[list[Any]], list[str]] = lambda observations: []
    """Tries it on some observations. Raises UsageError, or returns warnings."""


def find_teacher(teacher: Any) -> Teacher:
    if not isinstance(teacher, str | os.PathLike):
        return _of_object(None, teacher)
    text, path = os.fspath(teacher), Path(teacher).expanduser()
    if (path / "agent.json").is_file():
        return _of_export(path.resolve())
    if path.is_dir():
        return _of_run(path.resolve())
    if path.suffix == ".py":
        raise UsageError(f"Say which function in {text} is the teacher: {text}:name.")
    if not path.exists() and ":" in text:
        return _of_object(absolute_reference(text), import_object(text))
    readers = {".onnx": onnx_actions, ".zip": lambda path, spec: sb3_actions(load_sb3(path), spec)}
    if not path.is_file() or path.suffix.lower() not in readers:
        problem = "is none of these" if path.exists() else "does not exist"
        raise UsageError(
            "A teacher is a run's or an export's folder, an .onnx file, a Stable-Baselines3 .zip "
            f"file or file.py:name, and {text} {problem}."
        )
    read, fingerprint = readers[path.suffix.lower()], hashlib.sha256(path.read_bytes()).hexdigest()
    return Teacher(str(path.resolve()), fingerprint, lambda spec: _called(read(path, spec), spec))


def _of_run(path: Path) -> Teacher:
    folder = Folder(path)
    record = folder.read_record()
    if ":" in record.method:
        raise UsageError(f"{path} cannot teach as a run, as its method is not built in. Export it.")
    # The best was ranked on the held-out classes, which must not choose the teacher.
    checkpoint = "last" if record.spec.task_classes or not record.has_simulator else "best"
    policy = load_agent(folder, checkpoint, rebuild_learner(record, None)[1])[0]
    # An agent in use takes whole images, and a teacher is shown the shrunk ones.
    if "shrunk" in str(record.spec.observation_space) or _passes_memory_on(record, policy):
        return teacher_from(str(path), record, policy)
    agent = Agent(Stepwise(policy, record.spec), None)
    own = record.spec.observation_space, record.spec.action_space
    return _of_stored(path, maker_of(agent), policy_hash(policy), *own)._replace(record=record)


def _passes_memory_on(record: Record, policy: Policy) -> bool:
    built_in = not record.distillation and ":" not in record.method
    return built_in and record.has_simulator and isinstance(policy, ContextPolicy)


def _of_export(path: Path) -> Teacher:
    """Played by our own runner, so none of the folder's code is executed."""
    import_extra("onnxruntime", "onnx")
    from beliefrl.deploy import export_runner

    facts = read_versioned(path / "agent.json", export_runner.EXPORT_VERSION)
    names = ("controller", "observation_space", "action_space")
    if not facts.keys() >= set(names):
        raise DamagedFile(f"{path / 'agent.json'} is damaged. Export the run again.")
    return _of_stored(path, lambda: export_runner.Agent(path), *(facts[name] for name in names))


def _of_stored(path: Path, make: Make, fingerprint: str, *own: spaces.Space) -> Teacher:
    """`own` are the observation and action spaces that it was made for."""
    teacher = _of_controller(str(path), make)

    def fitted(spec: Spec) -> Policy:
        require_spaces(own[0], own[1], spec)
        return teacher.policy(spec)

    return teacher._replace(fingerprint=fingerprint, policy=fitted)


def _of_controller(name: str | None, make: Make) -> Teacher:
    def fitted(spec: Spec) -> Policy:
        return CalledWithMemory(_called(ControllerPerTrial(make, spec), spec).adviser)

    return Teacher(
        name, None, fitted, examine=lambda seen: [*require_separate_state(make, seen), _NO_MEMORY]
    )


def teacher_from(name: str, record: Record, policy: Policy) -> Teacher:
    """A run whose memory the student shares."""
    if not _passes_memory_on(record, policy):
        raise UsageError(
            f"{name} cannot teach here: a student cannot share the memory of this run of "
            f"{record.method}. Train the teacher in an environment, with varibad, rl2 or sac."
        )
    assert isinstance(policy, ContextPolicy)
    if policy.privileges:
        raise UsageError(
            f"The teacher reads the {policy.privileges[0].replace('_', ' ')}, which a controller "
            "may not see. Choose a teacher that works its task out."
        )

    def fitted(spec: Spec) -> Policy:
        require_spaces(record.spec.observation_space, record.spec.action_space, spec)
        return policy

    remembers = set(policy.config.policy.inputs) != {"state"}
    return Teacher(name, policy_hash(policy), fitted, record, policy if remembers else None)


def _of_object(name: str | None, teacher: Any) -> Teacher:
    code = name or teacher
    if hasattr(teacher, "predict") and hasattr(teacher, "observation_space"):
        if hasattr(getattr(teacher, "policy", None), "lstm_actor"):
            raise UsageError(
                "This model is recurrent, and predict alone would forget at each step. Wrap it in "
                "a class with new_task, act and observe that keeps its state."
            )
        return Teacher(
            name, None, lambda spec: _called(sb3_actions(teacher, spec), spec), code=name
        )
    is_function = callable(teacher) and not isinstance(teacher, type)
    has_calls = (all if is_function else any)(hasattr(teacher, call) for call in CALLS)
    if has_calls or isinstance(teacher, type):
        return _of_controller(name, maker_of(teacher))._replace(code=code)
    if not callable(teacher):
        raise UsageError(
            f"The teacher is a {type(teacher).__name__}. Give a run, a file, a Stable-Baselines3 "
            "model, a function from an observation to an action, or an object with new_task, act "
            "and observe."
        )

    def fitted(spec: Spec) -> Policy:
        return _called(lambda rows: [teacher(x) for x in as_observations(rows, spec)], spec)

    return Teacher(name, None, fitted, code=code, examine=partial(require_no_state, teacher))


def _called(actions_for: Callable[..., Any], spec: Spec) -> Called:
    """`actions_for` takes observation vectors, and gives actions in the environment's units."""
    space = spec.action_space
    centre, radius, low, high = spaces.action_scaling(space)

    def advise(observations: np.ndarray, *history: History) -> np.ndarray:
        try:
            with callers_options():
                actions = actions_for(observations, *history)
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
