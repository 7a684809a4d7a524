"""A controller as a teacher. A run may pass its memory on to the student."""

from pathlib import Path
from typing import Any, NamedTuple

from beliefrl.agents.policy import ContextPolicy
from beliefrl.controllers.finding import Controller, find_controller, is_run, of_stored
from beliefrl.controllers.model_files import require_spaces
from beliefrl.controllers.user_code import maker_of
from beliefrl.core.policy import Policy, as_teacher
from beliefrl.deploy.agent import Agent
from beliefrl.deploy.stepwise import Stepwise
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.store.agents import load_agent, policy_hash, rebuild_learner
from beliefrl.store.folder import Folder
from beliefrl.store.record import Record

_ROLE = "teacher"
NO_MEMORY = (
    "The student does not get this teacher's memory. It can follow the teacher only as far as "
    "recent observations decide the action."
)


class Teacher(NamedTuple):
    controller: Controller
    record: Record | None = None
    """The teacher's record, if it is a run."""
    tracker: ContextPolicy | None = None
    """The teacher itself, if its actions depend on more than the observation."""


def find_teacher(teacher: Any) -> Teacher:
    if is_run(teacher) and (path := Path(teacher).expanduser()).is_dir():
        return _of_run(path.resolve())
    return Teacher(find_controller(teacher, _ROLE))


def _of_run(path: Path) -> Teacher:
    folder = Folder(path)
    record = folder.read_record()
    if ":" in record.method:
        raise UsageError(f"{path} cannot teach as a run, as its method is not built in. Export it.")
    # The best was ranked on the held-out classes, which must not choose the teacher. Under a
    # limit, it may be one that breaks that.
    is_ranked = record.has_simulator and not (record.spec.task_classes or record.limits)
    checkpoint = "best" if is_ranked else "last"
    policy = as_teacher(load_agent(folder, checkpoint, rebuild_learner(record, None)[1])[0])
    # An agent in use takes whole images, and a teacher is shown the shrunk ones.
    if "shrunk" in str(record.spec.observation_space) or _passes_memory_on(record, policy):
        return teacher_from(str(path), record, policy)
    agent = Agent(Stepwise(policy, record.spec), None)
    own = record.spec.observation_space, record.spec.action_space
    return Teacher(of_stored(path, maker_of(agent), policy_hash(policy), _ROLE, *own), record)


def _passes_memory_on(record: Record, policy: Policy) -> bool:
    built_in = not record.distillation and ":" not in record.method
    return built_in and record.has_simulator and isinstance(policy, ContextPolicy)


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
        require_spaces(record.spec.observation_space, record.spec.action_space, spec, _ROLE)
        return policy

    remembers = set(policy.config.policy.inputs) != {"state"}
    return Teacher(
        Controller(name, policy_hash(policy), fitted), record, policy if remembers else None
    )
