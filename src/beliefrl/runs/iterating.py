"""The two halves of an iteration, for one seed or for several at once."""

import time
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, UInt32

from beliefrl.compiling import compile_for_seeds
from beliefrl.data.acting import Imagination, Policy, Request, draw_key, key_variant
from beliefrl.data.compiled import CompiledCollector
from beliefrl.data.host import HostCollector
from beliefrl.data.padding import Padding, multiple
from beliefrl.data.trials import Trials, joined, with_length
from beliefrl.envs.classes import deal
from beliefrl.methods.base import Branches, Imagines, KeepsTrials, Learner, Update
from beliefrl.methods.virtual.base import real_trials
from beliefrl.runs.memory import require_room_for_update
from beliefrl.runs.metrics import Row
from beliefrl.runs.setup import Setup

Updated = tuple[PyTree, int, Row]
"""(the state, the frames that it took in, the metrics)"""


class Players(NamedTuple):
    """Who plays a batch of training."""

    policies: list[Policy]
    imagination: Imagination | None

    @staticmethod
    def of(learner: Learner, state: PyTree) -> "Players":
        shared = learner.players(state) if isinstance(learner, Branches) else None
        return Players(
            [policy for policy, _ in shared] if shared else [learner.policy(state)],
            learner.imagination(state) if isinstance(learner, Imagines) else None,
        )


class Turn(NamedTuple):
    """What one seed brings to the collection of a batch."""

    players: Players
    rng: np.random.Generator
    padding: Padding


class Lesson(NamedTuple):
    """What one seed brings to an update."""

    state: PyTree
    pieces: list[Trials]
    """The batch; in several, if its trials were longer than it was sized for."""
    key: UInt32[np.ndarray, "2"]


class Iteration:
    def __init__(self, setup: Setup, state: PyTree, seeds: int) -> None:
        self._setup, self._phases, self._alone = setup, setup.learner.phases, seeds == 1
        source, learner = "logs" if setup.offline else "train", setup.learner
        self._updates = [_compiled(phase.update, source, seeds) for phase in self._phases]
        self._play = self._play_each
        self._sized: set[int] = set()
        self._counts = [setup.config.run.trials_per_iteration]
        if isinstance(learner, Branches):
            self._counts = [count for _, count in learner.players(state)]
        if seeds > 1 and isinstance(setup.collector, CompiledCollector) and not setup.teaching:
            self._play = setup.collector.for_seeds(seeds)  # type: ignore[assignment]

    def collect(self, phase: int, turns: list[Turn]) -> tuple[list[Trials], dict[str, float]]:
        """Also returns the seconds, by what they went into."""
        setup, started = self._setup, time.monotonic()
        batches = jax.block_until_ready(self._collect(phase, turns))
        seconds = time.monotonic() - started
        collector = setup.teaching.collector if setup.teaching else setup.collector
        if setup.offline is not None:
            return batches, {"drawing from the logs": seconds}
        if isinstance(collector, HostCollector):
            acting = collector.acting_share * seconds
            return batches, {"the simulator": seconds - acting, "acting": acting}
        return batches, {"the simulator and acting, compiled together": seconds}

    def lesson(
        self, phase: int, state: PyTree, trials: Trials, padding: Padding, key: np.ndarray
    ) -> Lesson:
        """Gives the batch one of the shapes that the update is compiled for."""
        learner, limit = self._setup.learner, self._setup.record.spec.trial_steps
        if not self._phases[phase].trims:
            return Lesson(state, [trials], key)
        # Seeds that share a program share its shapes.
        steps = np.asarray(trials.valid).sum(axis=1) if self._alone else np.array([limit])
        if (length := padding.fit(steps, limit)) != trials.valid.shape[1]:
            trials = with_length(jax.device_get(trials), length)
        if isinstance(learner, KeepsTrials):
            state = learner.lengthened(state, max(padding.lengths))
        count = sum(self._counts) * self._multiple(phase, length)
        if count >= len(trials.valid):
            return Lesson(state, [trials], key)
        whole = jax.device_get(trials)
        starts = range(0, len(trials.valid), count)
        pieces = [jax.tree.map(itemgetter(slice(x, x + count)), whole) for x in starts]
        return Lesson(state, pieces, key)

    def update(self, phase: int, lessons: list[Lesson]) -> list[Updated]:
        if phase not in self._sized:
            self._sized.add(phase)
            state, (first, *_), _ = lessons[0]
            require_room_for_update(self._setup, self._phases[phase].update, state, first)
        states, results = [x.state for x in lessons], []
        for piece in range(len(lessons[0].pieces)):
            keys = [key_variant(x.key, piece) for x in lessons]
            calls = zip(states, [x.pieces[piece] for x in lessons], keys, strict=True)
            results.append(self._updates[phase](list(calls)))
            states = [state for state, _, _ in results[-1]]
        return [_summed(each) for each in zip(*results, strict=True)]

    def _multiple(self, phase: int, length: int) -> int:
        if not (self._phases[phase].widens and self._alone):
            return 1
        run, limit = self._setup.config.run, self._setup.record.spec.trial_steps
        return multiple(length, run.trials_per_iteration, limit, run.batch_steps)

    def _collect(self, phase: int, turns: list[Turn]) -> list[Trials]:
        offline, count = self._setup.offline, self._setup.config.run.trials_per_iteration
        if offline is not None:
            return [offline.training.draw(turn.rng, count) for turn in turns]
        requests = [self._requests(phase, turn) for turn in turns]
        by_player = [self._play(x) for x in zip(*requests, strict=True)]
        return [joined(batches) for batches in zip(*by_player, strict=True)]

    def _play_each(self, asked: tuple[tuple[Policy, Request], ...]) -> list[Trials]:
        source = self._setup.teaching or self._setup.collector
        assert source is not None
        return [source.collect(*pair) for pair in asked]

    def _requests(self, phase: int, turn: Turn) -> list[tuple[Policy, Request]]:
        setup, ((policies, imagination), rng, padding) = self._setup, turn
        spec = setup.teaching.collector.spec if setup.teaching else setup.record.spec
        counts = np.multiply(self._counts, self._multiple(phase, padding.planned))
        count, trims = int(counts.sum()), self._phases[phase].trims
        # Listed tasks are dealt out evenly, which steadies the gradient.
        if spec.task_classes:
            ids = deal(rng, spec, "train", count)
        else:
            tasks = spec.train_tasks or 1
            ids = np.resize(rng.choice(tasks, min(tasks, count), replace=False), count)
        shares = np.split(ids.astype(np.int32), counts.cumsum()[:-1])
        return [
            (policy, Request(draw_key(rng), "train", share, False, imagination, trimmed=trims))
            for policy, share in zip(policies, shares, strict=True)
        ]


def _summed(results: tuple[Updated, ...]) -> Updated:
    rows = [metrics for _, _, metrics in results]
    names = dict.fromkeys(name for row in rows for name in row)
    means = {name: sum(row.get(name, 0) for row in rows) / len(rows) for name in names}
    return results[-1][0], sum(frames for _, frames, _ in results), means


def _compiled(update: Update, source: str, seeds: int) -> Callable[[list[Any]], list[Updated]]:
    """The update as one program, which works in place and returns its metrics as one array."""
    names: list[str] = []

    def packed(state: PyTree, trials: Trials, key_data: Array) -> tuple[PyTree, Array, Array]:
        state, metrics = update(state, trials, jax.random.wrap_key_data(key_data))
        steps = trials.steps
        observed = (
            jnp.isfinite(steps.observation).all() & jnp.isfinite(steps.next_observation).all()
        )
        # A virtual trial did not try to earn its real rewards.
        real = real_trials(trials)
        collected = {
            "real_trials": real.sum(dtype=jnp.float32),
            "observation": jnp.where(observed, 0, jnp.nan),
            f"{source}/return": steps.reward.sum(axis=1).mean(where=real),
        }
        metrics = collected | dict(sorted(metrics.items()))
        names[:] = metrics
        return state, trials.valid.sum(), jnp.stack(list(metrics.values()))

    def unpacked(state: PyTree, frames: Array, values: Array) -> Updated:
        metrics = dict(zip(names, np.asarray(values).tolist(), strict=True))
        if not metrics.pop("real_trials"):
            del metrics[f"{source}/return"]
        if metrics["observation"] == 0:
            del metrics["observation"]
        return state, int(frames), metrics

    program = compile_for_seeds(packed, seeds, donate_argnums=0)
    return lambda calls: [unpacked(*result) for result in program(calls)]
