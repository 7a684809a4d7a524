"""Collecting trials from a compiled environment, a whole batch in one call or a few."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, UInt32

from beliefrl.compiling import compile_for_seeds
from beliefrl.core.collector import Drawn, Request
from beliefrl.core.policy import Imagination, Percept, Policy, imagine, observe_batch, privileged
from beliefrl.core.randomness import key_variant
from beliefrl.core.trials import Transition, Trials, swapped, with_length, zero_padding
from beliefrl.envs.compiled import describe
from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.compiled.episodes import advance, start_trial
from beliefrl.envs.labelling import Labeller, LabelLog
from beliefrl.envs.names import names_of
from beliefrl.envs.parameters import plain
from beliefrl.envs.spaces import task_to_vector, vector_to_observation
from beliefrl.envs.spec import References, Spec, Split

_WHOLE, _STRETCH = 256, 32
"""Trials longer than `_WHOLE` steps are played `_STRETCH` steps at a time, until all have ended."""


class _Asked(NamedTuple):
    """A `Request` as arrays."""

    key: Any
    testing: Any
    task_ids: Any
    deterministic: Any
    imagination: Imagination | None
    task_key: Any

    @staticmethod
    def of(request: Request) -> "_Asked":
        return _Asked(request.key, request.split == "test", *request[2:6])


class CompiledCollector:
    """One program serves training and evaluation on either split, so it compiles only once."""

    def __init__(
        self, env: CompiledEnv, task_counts: dict[Split, int | None], masks: bool = True
    ) -> None:
        describe.check(env)
        self._env = env
        self._task_lists = describe.list_tasks(env, task_counts)
        self._labeller: Labeller | None = None
        self.warnings: list[str] = []
        self.caveats: list[str] = []
        self.signature: list[float] = []
        self.spec = describe.describe(env, self._task_lists, masks)
        self.names = names_of(env, self.spec)
        limit = self.spec.trial_steps
        self._length = limit if limit <= _WHOLE else _STRETCH
        self._alone = self.for_seeds(1)

    def collect(self, policy: Policy, request: Request) -> Trials:
        (trials,) = self._alone([(policy, request)])
        if self._labeller is None:
            return trials
        labels: Any = _labels(self._labeller, jax.device_get(trials), self.spec)
        return trials._replace(info=trials.info | {"labels": labels})

    def for_seeds(self, seeds: int) -> Callable[[Sequence[tuple[Policy, Request]]], list[Trials]]:
        """`collect` for several policies in one call, without labels."""
        whole, start, stretch = (
            compile_for_seeds(x, seeds) for x in (self._play_batch, self._start, self._stretch)
        )

        def play(asked: Sequence[tuple[Policy, Request]]) -> list[Trials]:
            calls, limit = [(policy, _Asked.of(x)) for policy, x in asked], self.spec.trial_steps
            if self._length == limit:
                return whole(calls)
            carried, pieces = start(calls), []
            for index in np.arange(-(-limit // _STRETCH), dtype=np.uint32):
                played = stretch([(*x, y, index) for x, y in zip(calls, carried, strict=True)])
                carried = [carry for carry, _, _ in played]
                pieces.append(jax.device_get([trials for _, trials, _ in played]))
                if not any(goes_on for _, _, goes_on in played):
                    break
            length = min(limit, len(pieces) * _STRETCH) if asked[0][1].trimmed else limit
            return [with_length(_in_turn(x), length) for x in zip(*pieces, strict=True)]

        return play

    def tasks_of(self, request: Request, trials: Trials) -> list[Drawn]:
        leaves, structure = jax.tree.flatten(self._task_shapes)
        pieces = np.split(
            np.asarray(trials.task), np.cumsum([x.size for x in leaves], dtype=int), 1
        )
        columns = [
            piece.reshape(len(piece), *leaf.shape).astype(leaf.dtype)
            for piece, leaf in zip(pieces, leaves, strict=False)
        ]
        tasks = (
            jax.tree.unflatten(structure, [x[row] for x in columns])
            for row in range(len(trials.task))
        )
        return [Drawn(plain(task)) for task in tasks]

    @cached_property
    def _task_shapes(self) -> PyTree:
        return jax.eval_shape(lambda: self._env.sample_task(jax.random.key(0)))

    def label_with(self, labeller: Labeller) -> None:
        self._labeller = labeller

    def references(self, split: Split = "test") -> References:
        return describe.references(self._env, self._task_lists, split)

    def close(self) -> None:
        """Nothing is held open."""

    def _play_batch(self, policy: Policy, asked: _Asked) -> Trials:
        return self._stretch(policy, asked, self._start(policy, asked), None)[1]

    def _keys(self, key_data: Array, count: int) -> tuple[PRNGKeyArray, PRNGKeyArray]:
        """The key of the policy's noise, and each trial's keys for its start and each step."""
        keys = jax.random.split(
            jax.random.wrap_key_data(key_data), 1 + count * 2 * (1 + self._length)
        )
        return keys[0], keys[1:].reshape(count, 1 + self._length, 2)

    def _start(self, policy: Policy, asked: _Asked) -> Any:
        count = len(asked.task_ids)
        task_keys, start_keys = self._keys(asked.key, count)[1][:, 0].T
        if asked.task_key is not None:
            task_keys = jax.random.split(jax.random.wrap_key_data(asked.task_key), count)
        tasks = jax.vmap(self._task, (None, 0, 0))(asked.testing, asked.task_ids, task_keys)

        def start(task: PyTree, key: PRNGKeyArray) -> Any:
            prior = self._env.prior() if "exact_belief" in policy.privileges else None
            return (start_trial(self._env, task, key), prior), policy.start()

        return tasks, jax.vmap(start)(tasks, start_keys)

    def _stretch(
        self, policy: Policy, asked: _Asked, carried: Any, index: UInt32[Array, ""] | None
    ) -> tuple[Any, Trials, Bool[Array, ""]]:
        """Plays one stretch. Returns the carry, its steps, and whether any trial goes on."""
        (tasks, carry), count, length = carried, len(asked.task_ids), self._length
        key_data = asked.key if index is None else key_variant(asked.key, index)
        # Drawn for all steps at once: inside the scan, the generator would be most of the work.
        noise_key, keys = self._keys(key_data, count)
        noise = jnp.where(asked.deterministic, 0, policy.noise(noise_key, (count, length)))
        vectors = jax.vmap(lambda task: task_to_vector(task, jnp))(tasks)
        shown, imagination = privileged(policy, vectors, asked.task_ids), asked.imagination
        held, imagined_noise = imagine(imagination, policy, asked.key, count, length)
        if index is not None:
            imagined_noise = imagine(imagination, policy, key_data, count, length)[1]

        def step(carry: Any, drawn: Any) -> tuple[Any, Any]:
            world, memory = carry
            world, valid, (steps, info, extras) = jax.vmap(self._step, (None, 0, 0, 0, 0, 0))(
                policy, tasks, shown, world, memory, drawn[:2]
            )
            memory, imagined = observe_batch(
                policy, imagination, memory, steps, valid, (held, drawn[2])
            )
            return (world, memory), (valid, (steps, info | imagined, extras))

        along = (keys[:, 1:].swapaxes(0, 1), noise.swapaxes(0, 1), imagined_noise)
        carry, by_time = jax.lax.scan(step, carry, along)
        valid, played = swapped(by_time)
        steps, info, extras = zero_padding(valid, played)
        goes_on = (carry[0][0].episode < self.spec.episodes_per_trial).any()
        return (tasks, carry), Trials(steps, valid, vectors, asked.task_ids, info, extras), goes_on

    def _task(self, testing: Array, task_id: Array, key: PRNGKeyArray) -> PyTree:
        train, test = (
            self._env.sample_task(key)
            if listed is None
            else jax.tree.map(lambda leaf: jnp.asarray(leaf)[task_id], listed)
            for listed in (self._task_lists["train"], self._task_lists["test"])
        )
        return jax.tree.map(lambda a, b: jnp.where(testing, a, b), test, train)

    def _step(
        self, policy: Policy, task: PyTree, shown: Any, world: Any, memory: PyTree, drawn: Any
    ) -> tuple[Any, Bool[Array, ""], PyTree]:
        """One step of one trial. `world` is its position and its exact belief."""
        (position, exact_belief), (keys, noise) = world, drawn
        percept = Percept(position.observation, exact_belief=exact_belief, **shown)
        action, extras = policy.act(memory, percept, noise)
        following, outcome = advance(self._env, task, position, action, keys, exact_belief)
        transition = Transition(
            position.observation,
            action,
            outcome.reward,
            outcome.observation,
            outcome.terminated,
            outcome.truncated,
        )
        info = dict(outcome.info)
        if outcome.exact_belief is not None:
            info |= {"exact_belief": exact_belief, "next_exact_belief": outcome.exact_belief}
        return (following, outcome.exact_belief), outcome.valid, (transition, info, extras)


def _in_turn(pieces: Sequence[Trials]) -> Trials:
    timed = [(x.steps, x.valid, x.info, x.extras) for x in pieces]
    steps, valid, info, extras = jax.tree.map(lambda *x: np.concatenate(x, axis=1), *timed)
    return pieces[0]._replace(steps=steps, valid=valid, info=info, extras=extras)


def _labels(labeller: Labeller, trials: Trials, spec: Spec) -> Float[np.ndarray, "..."]:
    steps, space, ends = trials.steps, spec.observation_space, trials.steps.episode_end
    log = LabelLog(labeller, *trials.valid.shape)
    for trial, time in np.argwhere(trials.valid).tolist():
        if not time or ends[trial, time - 1]:
            first = vector_to_observation(space, steps.observation[trial, time])
            log.started(trial, time, first, {})
        following = vector_to_observation(space, steps.next_observation[trial, time])
        info = {name: values[trial, time] for name, values in trials.info.items()}
        log.stepped(trial, time, following, float(steps.reward[trial, time]), info)
    return log.table
