"""The update that every objective shares: store moves, draw batches, descend."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from beliefrl.agents.policy import ContextPolicy
from beliefrl.core.method import Metrics, Phase
from beliefrl.core.trials import Trials
from beliefrl.distillation import paths
from beliefrl.distillation.checkups import local_errors
from beliefrl.distillation.controller import Controller
from beliefrl.distillation.objective import Batch, Model, Objective, bit_logits, decayed
from beliefrl.distillation.paths import Moves, Paths
from beliefrl.distillation.priorities import Priorities
from beliefrl.errors import UsageError
from beliefrl.nets.layers import parameter
from beliefrl.nets.normaliser import RunningMeanStd
from beliefrl.rl.buffer import Buffer
from beliefrl.rl.optimiser import (
    Adam,
    AdamState,
    Params,
    Tracked,
    adam_state,
    annealed,
    descend_tracking,
    progress_between,
)

_OF_CONTROLLER = ("encoder", "chooser", "action_decoder")
_FROZEN_WITH_BITS = ("encoder", "decoder")
_MOST_CHOICES, _ASSESSED_MOVES = 1024, 1024


class Student(Controller):
    """The controller, with the networks that model its world; acting uses none of them."""

    model: Model
    reward_moments: RunningMeanStd

    def __init__(
        self, rng: np.random.Generator, objective: Objective, tracker: ContextPolicy | None
    ) -> None:
        super().__init__(rng, objective.blueprint, tracker)
        self.model = objective.init(rng, len(self.moments.mean))
        self.reward_moments = RunningMeanStd.unit(1)

    @property
    def parts(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in _OF_CONTROLLER}
        return self.model | {name: part for name, part in own.items() if part is not None}

    def with_params(self, parts: dict[str, Any]) -> "Student":
        own = {name: parts.get(name) for name in _OF_CONTROLLER}
        return self.replace(model={name: parts[name] for name in self.model}, **own)


class State(NamedTuple):
    student: Student
    adam: AdamState
    turn: PyTree
    buffer: Buffer
    priorities: Priorities
    frames: Float[Array, ""]


class Distiller:
    """The learner of every objective: it stores the moves of each batch, and descends on draws."""

    def __init__(self, objective: Objective, tracker: ContextPolicy | None) -> None:
        self.objective, self.tracker = objective, tracker
        self.config = config = objective.blueprint.config
        if objective.blueprint.choices > _MOST_CHOICES:
            raise UsageError(
                f"Every combination of choices is a latent action, and "
                f"{objective.blueprint.choices:,} is more than the {_MOST_CHOICES:,} allowed."
            )
        if config.mimic.warmup_frames >= config.run.frames:
            raise UsageError("mimic.warmup_frames leaves nothing of run.frames. Lower it.")
        frozen_from = config.steps.policy_only_frames
        if frozen_from and not config.mimic.warmup_frames < frozen_from < config.run.frames:
            raise UsageError(
                "steps.policy_only_frames must lie between mimic.warmup_frames and run.frames."
            )

    @property
    def phases(self) -> tuple[Phase, ...]:
        return (
            Phase("warm up", self.store, self.config.mimic.warmup_frames),
            Phase("train", self.update, self.objective.frozen_from or np.inf),
            Phase("policy only", partial(self.update, policy_only=True)),
        )

    def init(self, rng: np.random.Generator) -> State:
        blueprint = self.objective.blueprint
        student = Student(rng, self.objective, jax.tree.map(np.array, self.tracker))
        capacity = self.config.replay.capacity

        def blank(*shape: int) -> Any:
            return np.zeros((capacity, *shape), np.float32)

        state, labels = len(student.moments.mean), blueprint.label_bits
        action = len(blueprint.spec.action_categories)
        origin = Paths(blank(state), blank(labels), blank(action), blank(action), blank())
        replay = (
            Buffer.empty(Moves(origin, blank(state), blank(labels))),
            Priorities.empty(capacity),
        )
        turn, frames = self.objective.first_turn(), parameter(np.zeros(()))
        return State(student, adam_state(student.parts), turn, *replay, frames)

    def policy(self, state: State) -> Student:
        return state.student

    def judge(self, state: State, played: Trials, key: PRNGKeyArray) -> Metrics:
        """How well its networks model the controller's own trials."""
        student, labels = state.student, self.objective.blueprint.labels
        if labels.function_names and "labels" not in played.info:
            return {}
        visited = student.paths(played)
        return local_errors(self.objective, student, visited, codes_of(student, visited), key)

    def store(
        self, state: State, trials: Trials, key: PRNGKeyArray, measure: bool = True
    ) -> tuple[State, Metrics]:
        student = state.student
        moves, valid = paths.moves(student.paths(trials), self.config.latent.reset_stay, key)
        if measure:
            student = student.replace(
                moments=student.moments.update(moves.origin.state, valid & ~moves.origin.is_reset),
                reward_moments=student.reward_moments.update(moves.origin.reward[:, None], valid),
            )
        fired = (moves.origin.labels * valid[:, None]).sum(axis=0) / valid.sum()
        names = self.objective.blueprint.labels.names[:-2]
        state = state._replace(
            student=student,
            buffer=state.buffer.add(moves, valid),
            priorities=state.priorities.of_new(state.buffer.places_for(valid)),
            frames=state.frames + trials.valid.sum(),
        )
        return state, {f"label/{name}": fired[index] for index, name in enumerate(names)}

    def update(
        self, state: State, trials: Trials, key: PRNGKeyArray, policy_only: bool = False
    ) -> tuple[State, Metrics]:
        config, steps, objective = self.config, self.config.steps, self.objective
        store_key, batch_key, assess_key = jax.random.split(key, 3)
        state, metrics = self.store(state, trials, store_key, measure=not policy_only)
        exponent = config.replay.exponent * (config.replay.priorities != "none")
        places, batches = self._batches(
            state, batch_key, (steps.updates, steps.batch_moves), exponent
        )

        def loss(parts: Params, batch: Batch, turn: PyTree) -> Any:
            student = state.student.with_params(parts)
            return objective.loss(student, student.model, batch, policy_only)

        def learns(part: str, turn: PyTree, update: Array) -> Any:
            if policy_only and part in _FROZEN_WITH_BITS:
                return False
            return objective.learns(part, turn, update)

        progress = progress_between(state.frames, 0, config.run.frames)
        rate = annealed(steps.learning_rate, steps.final_rate, progress)
        parts, adam, learned, turn, of_moves = descend_tracking(
            loss,
            state.student.parts,
            state.adam,
            batches,
            Adam(rate, steps.max_grad_norm, steps.momentum),
            Tracked(state.turn, lambda turn, _, loss: objective.next_turn(turn, loss), learns),
        )
        share = decayed(config.mimic.share, config.mimic.decay, batches.time[-1])
        student = state.student.with_params(parts).replace(own_share=share)
        priorities = state.priorities
        if config.replay.priorities == "bucket":
            priorities = priorities.by_bucket(places, codes_of(student, batches.moves.origin))
        elif config.replay.priorities == "loss":
            priorities = priorities.by_loss(places, of_moves)
        state = State(student, adam, turn, state.buffer, priorities, state.frames)
        return state, metrics | learned | self._assess(state, assess_key)

    def _batches(
        self, state: State, key: PRNGKeyArray, shape: tuple[int, int], exponent: float
    ) -> tuple[Int[Array, "update batch"], Batch]:
        replay, sizes = self.config.replay, self.objective.noise_sizes()
        updates = state.adam.count + jnp.arange(shape[0]) - self.config.steps.annealing_delay
        time = jnp.maximum(updates, 0).astype(jnp.float32)
        correction = 1 - decayed(1 - replay.correction, replay.correction_growth, time[:, None])
        draw_key, noise_key = jax.random.split(key)
        places, weights = state.priorities.draw(draw_key, shape, exponent, correction)
        moves = state.buffer.at(places)
        reward = state.student.reward_moments.standardise(moves.origin.reward[..., None])[..., 0]
        moves = moves._replace(origin=moves.origin._replace(reward=reward))
        uniform = jax.random.uniform(noise_key, (*shape, sum(sizes.values())))
        pieces = jnp.split(uniform, np.cumsum([*sizes.values()])[:-1], axis=-1)
        return places, Batch(moves, weights, dict(zip(sizes, pieces, strict=True)), time)

    def _assess(self, state: State, key: PRNGKeyArray) -> Metrics:
        student, count = state.student, self.objective.blueprint.label_bits
        batch = jax.tree.map(lambda x: x[0], self._batches(state, key, (1, _ASSESSED_MOVES), 0)[1])
        codes, real = 1.0 * codes_of(student, batch.moves.origin), ~batch.moves.origin.is_reset
        copies = ((2 * codes - 1) @ (2 * codes - 1).T == codes.shape[1]).sum(axis=1)
        shares = real @ codes[:, count:] / real.sum()
        return self.objective.assess(student, student.model, batch) | {
            "latent/codes": (real / copies).sum(),
            "latent/bits_used": ((shares > 0) & (shares < 1)).sum().astype(jnp.float32),
            "latent/own_share": student.own_share,
        }


def codes_of(controller: Controller, visited: Paths) -> Bool[Array, "*batch code"]:
    logits = bit_logits(controller, visited.state, visited.labels)
    return jnp.concatenate([visited.labels > 0.5, logits > 0], axis=-1)
