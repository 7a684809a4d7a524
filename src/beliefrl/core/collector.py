"""What plays a policy in a family of tasks, and what it is asked for."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Int, UInt32

from beliefrl.core.policy import Imagination, Policy
from beliefrl.core.trials import Trials
from beliefrl.envs.labelling import Labeller
from beliefrl.envs.names import Names
from beliefrl.envs.spec import References, Spec, Split


class Request(NamedTuple):
    """One batch of trials to play."""

    key: UInt32[np.ndarray, "2"]
    split: Split
    task_ids: Int[np.ndarray, " trial"]
    """One entry for each trial; its value counts only where the split lists its tasks."""
    deterministic: bool
    imagination: Imagination | None = None
    task_key: UInt32[np.ndarray, "2"] | None = None
    """Draws the tasks in place of `key`, so that they can be played again with other noise."""
    trimmed: bool = False
    """Whether the batch may end soon after its longest trial, and not at the time limit."""


class Drawn(NamedTuple):
    """The random draws behind one trial: its tasks, as plain data, and its seed."""

    task: Any
    seed: int | None = None
    """The seed that its environment was reset with."""
    changes: Sequence[tuple[int, Any]] = ()
    """(steps so far, the new task) for each change of task within the trial."""


class Collector(Protocol):
    """Plays a policy on a family's tasks, and returns whole trials."""

    spec: Spec
    warnings: list[str]
    """Problems with the family that are not serious enough to stop a run."""
    caveats: list[str]
    """The warnings that mean its trials may differ from those of the user's own loop."""
    names: Names
    signature: list[float]
    """Numbers that change if the family's behaviour does; empty where there are none."""

    def collect(self, policy: Policy, request: Request) -> Trials: ...

    def tasks_of(self, request: Request, trials: Trials) -> list[Drawn]:
        """The draws behind each trial. Only valid for the batch that was collected last."""

    def label_with(self, labeller: Labeller) -> None:
        """From now on, `info["labels"]` has the labels from before and after each step."""

    def references(self, split: Split = "test") -> References: ...

    def close(self) -> None: ...
