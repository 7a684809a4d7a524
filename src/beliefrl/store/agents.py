"""Reading a run's stored agents, with the learner that gives them their shape."""

import hashlib
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from beliefrl.core.method import GivenMethod, Learner, Method, MethodConfig
from beliefrl.core.policy import Branch, Branched, Policy
from beliefrl.core.randomness import Stream, generator
from beliefrl.core.trials import Trials, blank_trials
from beliefrl.envs.host.family import POSES
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError, warn
from beliefrl.evaluation.results import Evaluation, read_evaluation
from beliefrl.evaluation.scoring import CLASS_EXAMPLES, EXAMPLES
from beliefrl.methods.registry import find_method
from beliefrl.settings.tree import override
from beliefrl.settings.values import read_value
from beliefrl.store.files import DamagedFile, load_tree, stored_shapes
from beliefrl.store.folder import Folder
from beliefrl.store.record import Record, part_names


@runtime_checkable
class RebuildsFromRecord(Protocol):
    """A method whose learner depends on more of its run's record than settings and spaces."""

    def rebuild(self, config: Any, record: Record) -> Learner: ...


def rebuild_learner(record: Record, method: GivenMethod | None) -> tuple[MethodConfig, Learner]:
    """Imports nothing that the record names: an outside method must be named again."""
    definition = record.built_in_method
    if method is not None and not isinstance(definition, RebuildsFromRecord):
        definition = find_method(method)
    if definition is None and record.distillation:
        raise DamagedFile("This run's run.json is damaged (its objective is unknown). Restore it.")
    if definition is None:
        raise UsageError(
            f"This run was trained with the outside method {record.method}. Opening a run never "
            "executes code that it names, so name the method again with method= or --method."
        )
    defaults = definition.defaults(record.spec)
    if method is not None and isinstance(definition, Method):
        config = _given_config(record, method, defaults)
    else:
        config = override(defaults, record.settings)
    if isinstance(definition, RebuildsFromRecord):
        return config, definition.rebuild(config, record)
    return config, definition.build(config, record.spec)


def _given_config(record: Record, method: GivenMethod, defaults: MethodConfig) -> MethodConfig:
    """Also checks that it is the run's method: a variant of the same shapes would act wrongly."""
    if (parts := part_names(defaults)) != record.parts:
        then, now = (", ".join(map("=".join, x.items())) or "none" for x in (record.parts, parts))
        raise UsageError(
            f"This run of {record.method} was trained with other parts ({then}) than the given "
            f"method has ({now}). Give its own method. If a class was only renamed, correct "
            "`parts` in run.json."
        )
    try:
        config = override(defaults, record.settings)
    except UsageError as error:
        raise UsageError(f"The given method does not take this run's settings. {error}") from None
    if isinstance(method, str) and record.method != "python:method":
        then, now = (x.rpartition(":")[2] for x in (record.method, method))
        if then != now:
            warn(f"This run was trained with the method {then}, and is now given {now}.")
    return config


def policy_hash(policy: Policy) -> str:
    """SHA-256 of all that decides how it acts."""
    digest = hashlib.sha256(policy.description.encode())
    for leaf in map(np.asarray, jax.tree.leaves(policy)):
        digest.update(str(leaf.shape).encode() + leaf.tobytes())
    return digest.hexdigest()


def load_agent(
    folder: Folder, checkpoint: str | int | None, learner: Learner, branch: Branch | None = None
) -> tuple[Policy, dict[str, Any]]:
    """The chosen policy and its facts, even while the run trains."""
    return folder.read_agent(checkpoint, lambda file: load_policy(file, learner, branch))


def load_policy(
    file: Path, learner: Learner, branch: Branch | None = None
) -> tuple[Policy, dict[str, Any]]:
    try:
        like = learner.policy(learner.init(generator(0, Stream.INIT)))
    except (MemoryError, OverflowError):
        raise UsageError(f"The settings behind {file} need more memory than there is.") from None
    tree, facts = load_tree(file, {"policy": like})
    if branch := read_value("branch", branch, Branch | None):
        if not isinstance(like, Branched) or like.default_branch is None:
            raise UsageError(
                "This agent has one policy, so there is no branch to choose. Leave that out, or "
                "train with branches.exploit_share above 0."
            )
        return tree["policy"].acting_by(branch), facts
    return tree["policy"], facts


def load_examples(file: Path, spec: Spec) -> tuple[dict[str, Trials], Evaluation | None]:
    shapes = stored_shapes(file)
    steps = shapes["examples.valid"][-1]
    shape = shapes.get(f"examples.info.{POSES}")
    poses: Any = {POSES: np.zeros(shape, np.float32)} if shape else {}
    like = {"examples": blank_trials(spec, len(EXAMPLES), steps)._replace(info=poses)}
    if spec.task_classes:
        like["class_examples"] = blank_trials(spec, CLASS_EXAMPLES, steps)
    tree, facts = load_tree(file, like)
    scored = facts["evaluation"]
    return jax.device_get(tree), scored and read_evaluation(scored)
