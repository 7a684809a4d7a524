"""What a run stores, in an order that a kill at any moment cannot harm."""

import dataclasses
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from beliefrl.collection.fleet import Units
from beliefrl.collection.padding import Padding
from beliefrl.core.method import KeepsTrials, Learner, RunConfig
from beliefrl.core.policy import Policy
from beliefrl.core.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.evaluation.from_logs import LoggedEstimate
from beliefrl.evaluation.plateau import Plateau
from beliefrl.evaluation.results import Evaluation
from beliefrl.rl.replay import Replays
from beliefrl.store import metrics
from beliefrl.store.files import (
    PARTIAL,
    DamagedFile,
    load_arrays,
    load_facts,
    named,
    save_tree,
    tree_of,
    writing,
)
from beliefrl.store.folder import ESTIMATE, PLATEAU, UNEVALUATED, Folder
from beliefrl.store.record import Record
from beliefrl.store.shards import Shards
from beliefrl.store.step_log import Piece, save_pieces, unpadded
from beliefrl.training.penalties import Multiplier
from beliefrl.training.tensorboard import write_events
from beliefrl.training.trial_sources import Players
from beliefrl.training.wandb import Tracker

_EVENTS_PER_CHECKPOINT, _PADDING, _BEHIND = 10, "padding", "behind"
_UNITS, _MULTIPLIERS = "units", "penalties"


@dataclass
class Progress:
    iteration: int = 0
    frames: int = 0
    seconds: float = 0.0
    """Wall time in the loop, compilation included, over all resumptions."""


class Restored(NamedTuple):
    """All that a checkpoint holds."""

    state: PyTree
    progress: Progress
    shards: Shards | None
    unevaluated: metrics.Row | None
    """The metrics of the last iteration, if its evaluation is still to be made."""
    padding: Padding
    plateau: Plateau | None
    behind: Players | None
    """The policies from before the last update, which play the next batch if the two overlap."""
    units: Units | None = None
    multipliers: list[Multiplier] | None = None


def restore(folder: Folder, learner: Learner, spec: Spec, initial: PyTree) -> Restored:
    """The latest checkpoint, or the start if there is none. Changes no file."""
    files = list(folder.checkpoints().values())
    shards = Shards(folder, learner.new_replay()) if isinstance(learner, Replays) else None
    if not files:
        return Restored(jax.device_put(initial), Progress(), shards, None, Padding(), None, None)
    try:
        arrays, facts = load_arrays(files[-1])
    except DamagedFile as error:
        fallback = files[-2].name if len(files) > 1 else "the start"
        raise DamagedFile(f"{error} Move it away to resume from {fallback}.") from error
    limit = spec.trial_steps
    padding = Padding(**facts.pop(_PADDING, {"lengths": [limit], "planned": limit}))
    if isinstance(learner, KeepsTrials) and padding.lengths:
        initial = learner.lengthened(initial, max(padding.lengths))
    state, behind = tree_of(arrays, initial, files[-1]), None
    if any(name.startswith(f"{_BEHIND}.") for name in arrays):
        behind = tree_of(arrays, {_BEHIND: Players.of(learner, state)}, files[-1])[_BEHIND]
    if shards is not None:
        shards.restore(facts.pop("replay"))
    plateau = Plateau(**facts.pop(PLATEAU)) if PLATEAU in facts else None
    unevaluated = facts.pop(UNEVALUATED, None)
    stored = [arrays.get(f"{_UNITS}.{name}") for name in Units._fields]
    units = None if stored[0] is None else Units._make(stored)
    multipliers = [Multiplier(**x) for x in facts.pop(_MULTIPLIERS, ())]
    return Restored(
        state, Progress(**facts), shards, unevaluated, padding, plateau, behind, units, multipliers
    )


def discard_after(folder: Folder, restored: Restored) -> None:
    """Remove what a killed run wrote after its last checkpoint; it is about to be made again."""
    progress = restored.progress
    metrics.keep_rows(folder.metrics_file, progress.iteration - bool(restored.unevaluated))
    numbered = [*folder.evaluated_agents().items(), *folder.step_logs().items()]
    stale = [path for frames, path in numbered if frames > progress.frames]
    events = folder.events_folder.glob("events.out.tfevents.*")
    stale += [path for path in events if path.suffix[1:] >= f"{progress.frames:012d}"]
    with writing(folder.path):
        for path in [*stale, *folder.path.rglob(f"*{PARTIAL}")]:
            path.unlink()


class Saver:
    """Holds metrics until the next checkpoint, and writes agents and checkpoints."""

    def __init__(self, folder: Folder, record: Record, config: RunConfig, start: Restored) -> None:
        self._folder, self._config, self._shards = folder, config, start.shards
        self._rows: list[tuple[float, metrics.Row]] = []
        self._steps: list[Piece] = []
        self._saved_frames, self._saved_at = start.progress.frames, time.monotonic()
        self.spent: Any = Counter(_spent_before(folder) if start.progress.frames else {})
        """Seconds by what they went into. Agents' files keep them, for the report."""
        self._tracker = Tracker(config.wandb, folder.path, record) if config.wandb else None

    def close(self) -> None:
        if self._tracker is not None:
            self._tracker.close()

    @property
    def overdue(self) -> bool:
        return time.monotonic() - self._saved_at >= self._config.checkpoint_seconds

    def log(self, row: metrics.Row) -> None:
        self._rows.append((time.time(), row))

    def log_steps(self, trials: Trials) -> None:
        if self._config.keep_log:
            self._steps.append(unpadded(trials))

    def keep_agent(
        self,
        policy: Policy,
        progress: Progress,
        evaluation: Evaluation | None,
        examples: dict[str, Trials],
        estimate: LoggedEstimate | None = None,
    ) -> None:
        scored = None if evaluation is None else dataclasses.asdict(evaluation)
        facts = dataclasses.asdict(progress) | {"evaluation": scored, "spent": self.spent}
        facts |= {ESTIMATE: dataclasses.asdict(estimate)} if estimate else {}
        tree = {"policy": policy, **examples}
        save_tree(self._folder.agent_file(progress.frames), tree, facts)

    def checkpoint(self, now: Restored, policy: Policy) -> None:
        """The checkpoint is written last, so that all it stands for is already on disk."""
        folder, progress, facts = self._folder, now.progress, dataclasses.asdict(now.progress)
        if not self._rows and progress.frames == self._saved_frames:
            if not progress.frames:
                save_tree(folder.last_agent_file, {"policy": policy}, facts)
            self._forget_agents()
            return
        if self._rows:
            metrics.append_rows(folder.metrics_file, [row for _, row in self._rows])
            stride = max(1, len(self._rows) // _EVENTS_PER_CHECKPOINT)
            write_events(folder.events_folder, self._saved_frames, self._rows[::-stride][::-1])
        if self._steps:
            save_pieces(folder.step_log_file(progress.frames), self._steps)
            self._steps = []
        save_tree(folder.last_agent_file, {"policy": policy}, facts | {"spent": self.spent})
        if self._shards is not None:
            facts["replay"] = self._shards.save()
        if now.unevaluated is not None:
            facts[UNEVALUATED] = now.unevaluated
        if now.plateau is not None:
            facts[PLATEAU] = dataclasses.asdict(now.plateau)
        facts[_PADDING] = dataclasses.asdict(now.padding)
        if now.multipliers:
            facts[_MULTIPLIERS] = [dataclasses.asdict(x) for x in now.multipliers]
        arrays = named(now.state) | named({_BEHIND: now.behind, _UNITS: now.units})
        save_tree(folder.checkpoint_file(progress.frames), arrays, facts)
        with writing(folder.path):
            for path in list(folder.checkpoints().values())[: -self._config.keep_checkpoints]:
                path.unlink()
        if self._shards is not None:
            self._shards.forget_unlisted()
        self._forget_agents()
        if self._tracker is not None:
            self._tracker.log([row for _, row in self._rows])
        self._rows, self._saved_frames, self._saved_at = [], progress.frames, time.monotonic()

    def _forget_agents(self) -> None:
        if self._config.keep_agents is None:
            return
        latest = list(self._folder.evaluated_agents().values())[-1:]
        with writing(self._folder.path):
            for path in self._folder.ranked_agents()[self._config.keep_agents :]:
                if path not in latest:
                    path.unlink()


def _spent_before(folder: Folder) -> dict[str, float]:
    """A run resumes without its agents' files too."""
    with suppress(UsageError):
        return load_facts(folder.last_agent_file).get("spent", {})
    return {}
