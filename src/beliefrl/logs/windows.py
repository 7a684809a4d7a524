"""Drawing trials from the logs of a plant that never stops."""

from typing import Any

import numpy as np
from jaxtyping import Int

from beliefrl.core.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.logs.mixing import LoggedTrials
from beliefrl.logs.table import Logs


class LoggedWindows(LoggedTrials):
    """A trial begins at any step, and never crosses a gap. A short stretch makes a short one."""

    def __init__(
        self, logs: Logs, spec: Spec, tasks: Int[np.ndarray, " task"], windows: int = 1
    ) -> None:
        """Each trial is as long as so many `windows`."""
        super().__init__(logs, spec, tasks)
        self.length = windows * spec.trial_steps
        lengths = logs.lengths
        self._starts = np.maximum(lengths - self.length + 1, 1)
        # So that each step is about equally likely, in a short stretch as in a long one.
        self._chances = np.pad(np.minimum(lengths, lengths**2 / self.length).cumsum(), (1, 0))
        # A task with less than one trial's steps counts for less.
        shares = np.minimum(self._chances[self._end] - self._chances[self._first], self.length)
        self._shares = shares / shares.sum()

    def draw(self, rng: np.random.Generator, count: int, mixed: bool = True) -> Trials:
        hosts = rng.choice(len(self._tasks), count, p=self._shares)
        low, high = (self._chances[x[hosts]] for x in (self._first, self._end))
        stretches = np.searchsorted(self._chances, rng.uniform(low, high), "right") - 1
        stretches = np.minimum(stretches, self._end[hosts] - 1)
        first = self._logs.borders[stretches] + rng.integers(self._starts[stretches])
        return self._from(hosts, first, self._logs.borders[stretches + 1])

    def _from(self, hosts: Any, first: Any, end: Any) -> Trials:
        rows = first[:, None] + np.arange(self.length)
        last = np.minimum(rows[:, -1:], end[:, None] - 1)
        steps = self._steps(kept := np.minimum(rows, last), kept)
        steps = steps._replace(truncated=(rows == last) & ~steps.terminated)
        origins = np.broadcast_to(hosts[:, None], rows.shape)
        return self._trials_of(hosts, steps, rows <= last, origins)
