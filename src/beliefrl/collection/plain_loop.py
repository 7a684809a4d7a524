"""Whether a certificate's trials are those that the user's own loop would have played."""

import numpy as np

from beliefrl.collection.host import HostCollector
from beliefrl.core.collector import Request
from beliefrl.core.trials import Trials
from beliefrl.envs.host.checks import THOROUGH
from beliefrl.envs.host.choosing import Arrays, ScriptedActor
from beliefrl.envs.host.episodes import alike
from beliefrl.envs.host.pool import examine_family, start_pool
from beliefrl.envs.host.replaying import Recorded, differs_with_age, first_difference
from beliefrl.envs.host.seeding import is_one_env
from beliefrl.envs.host.simulator import Simulator
from beliefrl.envs.spec import Split
from beliefrl.errors import UsageError

_REFUSAL = (
    "No certificate can be given, as its trials are not independent draws of the real system."
)
_LEAST_TRIALS, _LEAST_STEPS = 128, 100_000


class PlainLoopCheck:
    """Replays trials on a used environment, and raises UsageError if they differ. Close it."""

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
        """Replays a batch's first `count` trials, until enough are checked."""
        batched = self._collector.family.batch_size
        with self._pool.in_use():
            where = (self._in_groups if batched else self._one_by_one)(request, trials, count)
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
        if self._collector.seeding.each_step and not self._collector.seeding.shared:
            reseeded = ", ".join(filter(None, ["Python's and NumPy's global ones", reseeded]))
        if self._collector.family.batch_size:
            return (
                "Under random actions, a seed repeats its batch on a simulator that was used.",
                "The environments of a batch do not all go through the same chance.",
                f"{self._trials:,} replays of the certified {unit}, in their batches, gave the "
                "same observations, rewards and labels.",
            )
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

    @property
    def _enough(self) -> bool:
        """Never if some attribute advances across resets: all trials are then replayed."""
        enough = self._trials >= _LEAST_TRIALS and self._steps >= _LEAST_STEPS
        return enough and not self._found.advances

    def _one_by_one(self, request: Request, trials: Trials, count: int) -> str | None:
        recorded, labels = [], trials.info.get("labels")
        for row, ticket in enumerate(self._collector.tickets(request)[:count]):
            if self._enough:
                break
            steps, length = trials.steps, int(np.sum(trials.valid[row]))
            parts = (steps.action, steps.next_observation, steps.reward, labels)
            cut = [None if x is None else np.asarray(x[row, :length]) for x in parts]
            recorded.append(Recorded(ticket, *cut))  # type: ignore[arg-type]
            self._trials, self._steps = self._trials + 1, self._steps + length
        given = (self._collector.spec, self._collector.seeding, recorded)
        (where,) = self._pool.broadcast(first_difference, *given) if recorded else (None,)
        if recorded and where is None and self._found.ages:
            (where,) = self._pool.broadcast(differs_with_age, *given)
        return where

    def _in_groups(self, request: Request, trials: Trials, count: int) -> str | None:
        if self._enough:
            return None
        collector, steps, given = self._collector, trials.steps, 0

        def actions(until: int) -> Arrays:
            """Zeros follow the recorded ones, for a replay that goes on for longer."""
            nonlocal given
            padded = np.pad(steps.action, [(0, 0), (0, until), (0, 0)])
            return [padded[:, given : (given := until)]]

        self._pool.draw(tickets := collector.tickets(request))
        parts = self._pool.play(collector.spec, collector.seeding, ScriptedActor(), actions, True)
        self._trials, self._steps = self._trials + count, self._steps + int(trials.valid.sum())
        for rows, played in parts:
            for again, before in zip(played.columns, steps, strict=False):
                if not alike(again, np.asarray(before)[rows, : again.shape[1]]):
                    return f"the steps of the batch with seed {tickets[rows[0]].seed}"
        if (labels := trials.info.get("labels")) is not None:
            (found,) = self._pool.broadcast(Simulator.labels, labels.shape[1])
            valid = np.asarray(trials.valid)
            return (
                None if alike(found[valid], np.asarray(labels)[valid]) else "the labels of a batch"
            )
        return None
