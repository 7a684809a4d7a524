"""The two compiled halves of an iteration, for one seed or for several at once."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, UInt32

from beliefrl.compiling import compile_for_seeds
from beliefrl.data.acting import Policy, Request, draw_key
from beliefrl.data.compiled import CompiledCollector
from beliefrl.data.host import HostCollector
from beliefrl.data.trials import Trials, joined, trimmed
from beliefrl.envs.classes import deal
from beliefrl.methods.base import Branches, Imagines, Update
from beliefrl.methods.virtual.base import real_trials
from beliefrl.runs.memory import require_room_for_update
from beliefrl.runs.metrics import Row
from beliefrl.runs.setup import Setup

LEARNING = "learning"
Updated = tuple[PyTree, int, Row]
"""(the state, the frames that it took in, the metrics)"""


class Turn(NamedTuple):
    """What one seed brings to an iteration."""

    state: PyTree
    rng: np.random.Generator
    update_key: UInt32[np.ndarray, "2"]


class Iteration:
    def __init__(self, setup: Setup, seeds: int) -> None:
        self._setup, self._phases, self._alone = setup, setup.learner.phases, seeds == 1
        source = "logs" if setup.offline else "train"
        self._updates = [_compiled(phase.update, source, seeds) for phase in self._phases]
        self._play = self._play_each
        self._sized: set[int] = set()
        self.seconds: dict[str, float] = {}
        """Of the last iteration, by what they went into."""
        if seeds > 1 and isinstance(setup.collector, CompiledCollector) and not setup.teaching:
            self._play = setup.collector.for_seeds(seeds)  # type: ignore[assignment]

    def collect(self, turns: list[Turn]) -> list[Trials]:
        setup, started = self._setup, time.monotonic()
        batches = jax.block_until_ready(self._collect(turns))
        seconds = time.monotonic() - started
        collector = setup.teaching.collector if setup.teaching else setup.collector
        if setup.offline is not None:
            self.seconds = {"drawing from the logs": seconds}
        elif isinstance(collector, HostCollector):
            acting = collector.acting_share * seconds
            self.seconds = {"the simulator": seconds - acting, "acting": acting}
        else:
            self.seconds = {"the simulator and acting, compiled together": seconds}
        return batches

    def update(self, phase: int, turns: list[Turn], batches: list[Trials]) -> list[Updated]:
        started = time.monotonic()
        if self._phases[phase].trims and self._alone:
            batches = [trimmed(batches[0])]
        if phase not in self._sized:
            self._sized.add(phase)
            update = self._phases[phase].update
            require_room_for_update(self._setup, update, turns[0].state, batches[0])
        calls = [(x.state, trials, x.update_key) for x, trials in zip(turns, batches, strict=True)]
        results = self._updates[phase](calls)
        self.seconds[LEARNING] = time.monotonic() - started
        return results

    def _collect(self, turns: list[Turn]) -> list[Trials]:
        offline, count = self._setup.offline, self._setup.config.run.trials_per_iteration
        if offline is not None:
            return [offline.training.draw(turn.rng, count) for turn in turns]
        by_player = [self._play(x) for x in zip(*map(self._requests, turns), strict=True)]
        return [joined(batches) for batches in zip(*by_player, strict=True)]

    def _play_each(self, asked: tuple[tuple[Policy, Request], ...]) -> list[Trials]:
        source = self._setup.teaching or self._setup.collector
        assert source is not None
        return [source.collect(*pair) for pair in asked]

    def _requests(self, turn: Turn) -> list[tuple[Policy, Request]]:
        setup, (state, rng, _) = self._setup, turn
        spec = setup.teaching.collector.spec if setup.teaching else setup.record.spec
        learner, count = setup.learner, setup.config.run.trials_per_iteration
        # Listed tasks are dealt out evenly, which steadies the gradient.
        if spec.task_classes:
            ids = deal(rng, spec, "train", count)
        else:
            tasks = spec.train_tasks or 1
            ids = np.resize(rng.choice(tasks, min(tasks, count), replace=False), count)
        imagination = learner.imagination(state) if isinstance(learner, Imagines) else None
        players: Any = [(learner.policy(state), count)]
        if isinstance(learner, Branches):
            players = learner.players(state)
        shares = np.split(ids.astype(np.int32), np.cumsum([size for _, size in players])[:-1])
        return [
            (policy, Request(draw_key(rng), "train", share, False, imagination))
            for (policy, _), share in zip(players, shares, strict=True)
        ]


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
