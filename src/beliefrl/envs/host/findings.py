"""What the examination of a family reports."""

from typing import Literal, NamedTuple

ONE_TASK = "This family has one task"
TASK_SHOWS = "The first observation depends on the task"
"""Both begin warnings that matter only to an agent with memory."""


class Finding(NamedTuple):
    severity: Literal["fatal", "mistake", "warning"]
    """Training refuses a fatal mistake, and goes on after the others with a message."""
    message: str
    skews: bool = False
    """Whether our trials may not be a fair sample of the user's own loop. Then `certify` refuses,
    and evaluations and exports repeat the message."""


NO_LIMIT = Finding(
    "fatal", "Episodes have no time limit, or none that stays the same. Set max_episode_steps."
)
IGNORES_MASK = (
    "The environment has an action mask, which this agent does not read. It may choose actions "
    "that are not allowed."
)
