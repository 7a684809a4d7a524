"""Whether a certificate's trials are those that the user's own loop would have played."""

import numpy as np

from beliefrl.data.acting import Request
from beliefrl.data.host import HostCollector
from beliefrl.data.trials import Trials
from beliefrl.envs.host.checks import THOROUGH
from beliefrl.envs.host.pool import examine_family, start_pool
from beliefrl.envs.host.replaying import Recorded, differs_with_age, first_difference
from beliefrl.envs.host.seeding import is_one_env
from beliefrl.envs.spec import Split
from beliefrl.errors import UsageError

_REFUSAL = (
    "No certificate can be given, as its trials are not independent draws of the real system."
)
_LEAST_TRIALS, _LEAST_STEPS = 128, 100_000


class PlainLoopCheck:
    """Raises UsageError as soon as the trials are seen to differ. Close it after use."""

    def __init__(self, collector: HostCollector, split: Split) -> None:
        family, options = collector.family, collector.options
        self._collector, self._trials, self._steps = collector, 0, 0
        in_worker = options.workers != 0
        self._found, _ = examine_family(family, THOROUGH, options.timeout, in_worker, split)
        findings = [*self._found.findings, *collector.examination.findings]
        if causes := [x.message for x in findings if x.skews or x.severity == "fatal"]:
            raise UsageError(f"{_REFUSAL} {causes[0]}")
        collector.seeding = collector.seeding.joined(self._found.seeding)
        self._pool = start_pool(family, int(in_worker), options.timeout)

    def replay(self, request: Request, trials: Trials, count: int) -> None:
        """The first `count` of a batch. All are replayed if some attribute advances."""
        recorded, labels = [], trials.info.get("labels")
        for row, ticket in enumerate(self._collector.tickets(request)[:count]):
            enough = self._trials >= _LEAST_TRIALS and self._steps >= _LEAST_STEPS
            if enough and not self._found.advances:
                break
            steps, length = trials.steps, int(np.sum(trials.valid[row]))
            parts = (steps.action, steps.next_observation, steps.reward, labels)
            cut = [None if x is None else np.asarray(x[row, :length]) for x in parts]
            recorded.append(Recorded(ticket, *cut))  # type: ignore[arg-type]
            self._trials, self._steps = self._trials + 1, self._steps + length
        with self._pool.in_use():
            given = (self._collector.spec, self._collector.seeding, recorded)
            (where,) = self._pool.broadcast(first_difference, *given)
            if where is None and self._found.ages:
                (where,) = self._pool.broadcast(differs_with_age, *given)
        if where is not None:
            raise UsageError(
                f"{_REFUSAL} Played again on an environment that was used before, {where} came out "
                "otherwise. So the environment or the label function keeps state across resets, or "
                "has a generator that no seed governs. Set all state afresh at every reset, and "
                "draw from self.np_random."
            )

    def checks(self, unit: str) -> tuple[str, ...]:
        """What has been checked so far, for the certificate."""
        reseeded, one_env = self._found.reseeded, is_one_env(self._collector.family)
        return (
            "Under random actions, a seed repeats its episode on a new and on a used environment.",
            "Under random actions, no running statistics or record made an episode depend on "
            + ("those before it." if one_env else "earlier trials."),
            "Copies of the environment are built alike."
            if one_env
            else "The same seed draws the same task.",
            f"These generators were reseeded for each trial: {reseeded}."
            if reseeded
            else "No generator was seen in use that reset(seed) does not govern.",
            f"{self._trials:,} replays of the certified {unit}, one after another on "
            f"{'one environment' if one_env else 'used environments'}, gave the same observations, "
            "rewards and labels.",
        )

    def close(self) -> None:
        self._pool.close()
