"""Collecting trials from a compiled environment, a whole batch in one call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from beliefrl.compiling import compile_for_seeds, compile_program
from beliefrl.data.acting import (
    Imagination,
    Percept,
    Policy,
    Request,
    imagine,
    observe_batch,
    privileged,
)
from beliefrl.data.trials import Transition, Trials, zero_padding
from beliefrl.envs.compiled import describe
from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.compiled.episodes import advance, start_trial
from beliefrl.envs.labelling import Labeller, LabelLog
from beliefrl.envs.spaces import task_to_vector, vector_to_observation
from beliefrl.envs.spec import References, Spec, Split


class CompiledCollector:
    """One program serves training and evaluation on either split, so it compiles only once."""

    def __init__(self, env: CompiledEnv, task_counts: dict[Split, int | None]) -> None:
        describe.check(env)
        self._env = env
        self._task_lists = describe.list_tasks(env, task_counts)
        self._program = compile_program(self._play_batch)
        self._labeller: Labeller | None = None
        self.warnings: list[str] = []
        self.caveats: list[str] = []
        self.signature: list[float] = []
        self.spec = describe.describe(env, self._task_lists)

    def collect(self, policy: Policy, request: Request) -> Trials:
        trials = self._program(*_arguments(policy, request))
        if self._labeller is None:
            return trials
        labels: Any = _labels(self._labeller, jax.device_get(trials), self.spec)
        return trials._replace(info=trials.info | {"labels": labels})

    def for_seeds(self, seeds: int) -> Callable[[Sequence[tuple[Policy, Request]]], list[Trials]]:
        """`collect` for several policies in one call, without labels."""
        program = compile_for_seeds(self._play_batch, seeds)
        return lambda asked: program([_arguments(*pair) for pair in asked])

    def label_with(self, labeller: Labeller) -> None:
        self._labeller = labeller

    def references(self, split: Split = "test") -> References:
        return describe.references(self._env, self._task_lists, split)

    def close(self) -> None:
        """Nothing is held open."""

    def _play_batch(
        self,
        policy: Policy,
        imagination: Imagination | None,
        key_data: UInt32[Array, "2"],
        testing: Bool[Array, ""],
        task_ids: Int[Array, " trial"],
        deterministic: Bool[Array, ""],
        task_key: UInt32[Array, "2"] | None,
    ) -> Trials:
        count, length = len(task_ids), self.spec.trial_steps
        # Drawn for all steps at once: inside the scan, the generator would be most of the work.
        keys = jax.random.split(jax.random.wrap_key_data(key_data), 1 + count * (2 + 2 * length))
        noise = jnp.where(deterministic, 0, policy.noise(keys[0], (count, length)))
        keys = keys[1:].reshape(count, 1 + length, 2)
        task_keys = keys[:, 0, 0]
        if task_key is not None:
            task_keys = jax.random.split(jax.random.wrap_key_data(task_key), count)
        tasks = jax.vmap(self._task, (None, 0, 0))(testing, task_ids, task_keys)
        vectors = jax.vmap(lambda task: task_to_vector(task, jnp))(tasks)
        shown = privileged(policy, vectors, task_ids)
        held, imagined_noise = imagine(imagination, policy, key_data, count, length)

        def step(carry: Any, drawn: Any) -> tuple[Any, Any]:
            world, memory = carry
            world, valid, (steps, info, extras) = jax.vmap(self._step, (None, 0, 0, 0, 0, 0))(
                policy, tasks, shown, world, memory, drawn[:2]
            )
            memory, imagined = observe_batch(
                policy, imagination, memory, steps, valid, (held, drawn[2])
            )
            return (world, memory), (valid, (steps, info | imagined, extras))

        def start(task: PyTree, key: PRNGKeyArray) -> Any:
            prior = self._env.prior() if "exact_belief" in policy.privileges else None
            return (start_trial(self._env, task, key), prior), policy.start()

        along = (keys[:, 1:].swapaxes(0, 1), noise.swapaxes(0, 1), imagined_noise)
        by_time = jax.lax.scan(step, jax.vmap(start)(tasks, keys[:, 0, 1]), along)[1]
        valid, played = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), by_time)
        steps, info, extras = zero_padding(valid, played)
        return Trials(steps, valid, vectors, task_ids, info, extras)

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
        """Of one trial. `world` is its position and its exact belief."""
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


def _arguments(policy: Policy, request: Request) -> tuple[Any, ...]:
    key, split, task_ids, deterministic, imagination, task_key = request
    return policy, imagination, key, split == "test", task_ids, deterministic, task_key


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
