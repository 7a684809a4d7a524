"""From a run, a file or the user's code to a policy."""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from beliefrl.collection.adapting import Adapted
from beliefrl.controllers.calling import Adviser, Called, CalledWithMemory, History
from beliefrl.controllers.model_files import (
    as_observations,
    load_sb3,
    onnx_actions,
    require_spaces,
    sb3_actions,
)
from beliefrl.controllers.user_code import (
    CALLS,
    ControllerPerTrial,
    Make,
    maker_of,
    mask_giver,
    require_no_state,
    require_separate_state,
)
from beliefrl.core.needs import require_its_inputs
from beliefrl.core.policy import Policy
from beliefrl.deploy.c.running import SOURCES, CompiledAgent, compiled
from beliefrl.deploy.calls import AgentCalls
from beliefrl.envs import spaces
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.importing import absolute_reference, describe_failure, import_extra, import_object
from beliefrl.jax_options import callers_options
from beliefrl.store.agents import load_agent, policy_hash, rebuild_learner
from beliefrl.store.files import DamagedFile, read_versioned
from beliefrl.store.folder import Folder

_EXPORT = "agent.json"


class Controller(NamedTuple):
    """Anything that can act, before it is fitted to a family."""

    name: str | None
    """The path or reference that loads it; None if it was built in Python."""
    fingerprint: str | None
    policy: Callable[[Spec], Policy]
    """Raises UsageError if it does not fit the family."""
    code: Any = None
    """The reference or the object, if it is the user's code."""
    examine: Callable[[Spec, list[Any]], list[str]] = lambda spec, observations: []
    """Tries it on some observations. Raises UsageError, or returns warnings."""
    remembers: bool = False
    """Whether it keeps a state outside JAX."""

    def tried(self, policy: Policy, spec: Spec, vectors: np.ndarray) -> list[str]:
        """Tries the policy on some observation vectors. Raises UsageError, or returns warnings."""
        if isinstance(policy, CalledWithMemory):
            start = History(np.zeros(1, int), np.ones(1, bool), policy.start()[2])
            policy.adviser.advise(vectors[:1], start)
        elif isinstance(policy, Called):
            policy.adviser.advise(vectors[:1])
        return self.examine(spec, as_observations(vectors, spec))


def is_run(given: Any) -> bool:
    """Whether `given` is meant as a run: any path that names no other kind of controller."""
    if not isinstance(given, str | os.PathLike):
        return False
    path = Path(given).expanduser()
    if path.is_dir():
        return not (path / _EXPORT).is_file()
    return ":" not in os.fspath(given) and path.suffix.lower() not in (".py", ".onnx", ".zip")


def find_controller(given: Any, role: str) -> Controller:
    """`role` is what messages call it."""
    if not isinstance(given, str | os.PathLike):
        return _of_object(None, given, role)
    text, path = os.fspath(given), Path(given).expanduser()
    if (path / _EXPORT).is_file():
        return _of_export(path.resolve(), role)
    if path.is_dir():
        return _of_run(path.resolve(), role)
    if path.suffix == ".py":
        raise UsageError(f"Say which function in {text} is the {role}: {text}:name.")
    if not path.exists() and ":" in text:
        return _of_object(absolute_reference(text), import_object(text), role)
    readers = {".onnx": onnx_actions, ".zip": lambda path, spec: sb3_actions(load_sb3(path), spec)}
    if not path.is_file() or path.suffix.lower() not in readers:
        problem = "is none of these" if path.exists() else "does not exist"
        raise UsageError(
            f"A {role} is a run's or an export's folder, an .onnx file, a Stable-Baselines3 .zip "
            f"file or file.py:name, and {text} {problem}."
        )
    read, fingerprint = readers[path.suffix.lower()], hashlib.sha256(path.read_bytes()).hexdigest()
    name = str(path.resolve())
    return Controller(name, fingerprint, lambda spec: _called(read(path, spec), spec, role))


def is_single_episode_export(given: Any) -> bool:
    """Whether it is the export of an agent whose trials had one episode."""
    if not isinstance(given, str | os.PathLike):
        return False
    path = Path(given).expanduser()
    return (path / _EXPORT).is_file() and _export_facts(path).get("job", {}).get("episodes") == 1


def of_stored(
    path: Path, make: Make, fingerprint: str, role: str, *own: spaces.Space
) -> Controller:
    """An agent that is called like the user's. `own` are the spaces that it was made for."""
    controller = _of_calls(str(path), make, role)

    def fitted(spec: Spec) -> Policy:
        require_spaces(own[0], own[1], spec, role)
        return controller.policy(spec)

    return controller._replace(fingerprint=fingerprint, policy=fitted)


def _of_run(path: Path, role: str) -> Controller:
    folder = Folder(path)
    record = folder.read_record()
    if ":" in record.method:
        raise UsageError(f"{path} cannot be a {role}, as its method is not built in. Export it.")
    policy, own = load_agent(folder, None, rebuild_learner(record, None)[1])[0], record.spec

    def fitted(spec: Spec) -> Policy:
        require_its_inputs(policy, own, spec, str(path))
        if not record.has_simulator:
            return Adapted(policy, own, spec)
        require_spaces(own.observation_space, own.action_space, spec, role)
        told = ("task_size", "exact_belief_size") if policy.privileges else ()
        if any(getattr(own, x) != getattr(spec, x) for x in told):
            raise UsageError(f"{path} reads its task, and this family's tasks are of another kind.")
        return policy

    return Controller(str(path), policy_hash(policy), fitted)


def _export_facts(path: Path) -> dict[str, Any]:
    import_extra("onnxruntime", "onnx")
    from beliefrl.deploy import export_runner

    return read_versioned(path / _EXPORT, export_runner.EXPORT_VERSION)


def _of_export(path: Path, role: str) -> Controller:
    """ONNX is played by our own runner, so none of the folder's code is executed. C is compiled."""
    facts = _export_facts(path)
    from beliefrl.deploy import export_runner

    names = ("controller", "observation_space", "action_space")
    if not facts.keys() >= set(names):
        raise DamagedFile(f"{path / _EXPORT} is damaged. Export the run again.")
    fingerprint, *own = (facts[name] for name in names)
    make: Make = partial(export_runner.Agent, path, estimates=False)
    if (path / SOURCES[0]).is_file():
        make = partial(CompiledAgent, compiled(path), facts)
    # Our own agents share no state, and the examination would run them past their trial.
    return of_stored(path, make, fingerprint, role, *own)._replace(examine=lambda *_: [])


def _of_calls(name: str | None, make: Make, role: str) -> Controller:
    def fitted(spec: Spec) -> Policy:
        return CalledWithMemory(_called(ControllerPerTrial(make, spec), spec, role).adviser)

    examine = partial(require_separate_state, make, role)
    return Controller(name, None, fitted, examine=examine, remembers=True)


def _of_object(name: str | None, given: Any, role: str) -> Controller:
    code = name or given
    if hasattr(given, "predict") and hasattr(given, "observation_space"):
        if hasattr(getattr(given, "policy", None), "lstm_actor"):
            raise UsageError(
                "This model is recurrent, and predict alone would forget at each step. Wrap it in "
                "a class with new_task, act and observe that keeps its state."
            )
        return Controller(name, None, lambda x: _called(sb3_actions(given, x), x, role), name)
    is_function = callable(given) and not isinstance(given, type)
    has_calls = (all if is_function else any)(hasattr(given, call) for call in CALLS)
    if has_calls or isinstance(given, type):
        found = _of_calls(name, maker_of(given), role)._replace(code=code)
        # Our own agents keep scratch space that the examination would take for stale state.
        return found._replace(examine=lambda *_: []) if isinstance(given, AgentCalls) else found
    if not callable(given):
        raise UsageError(
            f"The {role} is a {type(given).__name__}. Give a run, a file, a Stable-Baselines3 "
            "model, a function from an observation to an action, or an object with new_task, act "
            "and observe."
        )

    def fitted(spec: Spec) -> Policy:
        def actions_for(rows: np.ndarray) -> list[Any]:
            each = zip(as_observations(rows, spec), rows, strict=True)
            return [given(seen, **mask(row)) for seen, row in each]

        mask = mask_giver(given, spec)
        return _called(actions_for, spec, role)

    return Controller(name, None, fitted, code, partial(require_no_state, given, role))


def _called(actions_for: Callable[..., Any], spec: Spec, role: str) -> Called:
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
            raise UsageError(f"The {role} failed: {describe_failure(error)}") from error
        try:
            name = f"{role}'s action"
            vectors = np.stack([spaces.observation_to_vector(space, x, np, name) for x in actions])
            vectors = spaces.checked(space, vectors, name)
        except ValueError as error:
            raise UsageError(str(error)) from None
        if spec.mask is not None and not _allowed(vectors, observations[:, spec.mask], spec):
            raise UsageError(
                f"The {role} chose an action that the mask forbids. A function or an act() with "
                "the argument action_mask is given it."
            )
        if space["kind"] == "discrete":
            return vectors
        return (np.clip(vectors, low, high) - centre) / radius

    return Called(Adviser(advise, spec))


def _allowed(actions: np.ndarray, masks: np.ndarray, spec: Spec) -> bool:
    starts = np.cumsum([0, *spec.action_categories[:-1]])
    return bool(np.take_along_axis(masks, starts + actions.astype(int), axis=1).all())
