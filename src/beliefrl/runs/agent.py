"""A trained agent, for use one step at a time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from beliefrl.compiling import compile_program
from beliefrl.data.acting import Belief, Percept, Policy, draw_key
from beliefrl.data.trials import Transition
from beliefrl.envs import spaces
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.runs.folder import Folder, PathLike
from beliefrl.runs.saving import load_policy
from beliefrl.runs.setup import rebuild_learner


def load(
    run: PathLike,
    *,
    checkpoint: str | int = "last",
    seed: int | None = None,
    method: str | None = None,
) -> "Agent":
    """A run's agent. Needs neither the environment nor its code, and executes nothing stored.

    Args:
        run: The run, or its folder.
        checkpoint: `last`, `best`, or the frames of an earlier evaluation.
        seed: For actions that are sampled.
        method: The method again, if it is not built in.
    """
    folder = Folder(run)
    record = folder.read_record()
    _, learner = rebuild_learner(record, method)
    policy, _ = load_policy(folder.choose_agent(checkpoint), learner)
    return Agent(policy, record.spec, seed)


class Agent:
    """Made by `load`. Call `new_task`, then `act` and `observe` in turn."""

    def __init__(self, policy: Policy, spec: Spec, seed: int | None) -> None:
        def act(memory: Any, percept: Percept, key_data: Any, deterministic: Any) -> Any:
            noise = policy.noise(jax.random.wrap_key_data(key_data), ())
            return policy.act(memory, percept, jnp.where(deterministic, 0, noise))[0]

        self._act = compile_program(act)
        self._observe = compile_program(lambda memory, step: policy.observe(memory, step))
        self._policy, self._spec, self._rng = policy, spec, np.random.default_rng(seed)
        self._memory: Any = None
        self._task: Any = None
        self._started = False
        self._pending: tuple[Any, Any] | None = None

    def new_task(self, task: Any = None) -> None:
        """Start a trial: forget everything. Only an agent that reads the task takes `task`."""
        self._task = self._privileged("task", task, self._spec.task_size)
        self._memory, self._started, self._pending = self._policy.start(), True, None

    def act(self, observation: Any, *, deterministic: bool = True, exact_belief: Any = None) -> Any:
        """The action to take, in the environment's own type.

        Only an agent that was trained on the exact belief takes `exact_belief`.
        """
        if not self._started:
            raise UsageError("Call new_task() before the first act().")
        if self._pending is not None:
            raise UsageError("act() was called twice in a row. Call observe() after each step.")
        vector = self._vector(spaces.observation_to_vector, "observation", observation)
        given = self._privileged("exact_belief", exact_belief, self._spec.exact_belief_size)
        percept = Percept(vector, self._task, given)
        action = np.asarray(self._act(self._memory, percept, draw_key(self._rng), deterministic))
        self._pending = (vector, action)
        return spaces.vector_to_action(self._spec.action_space, action)

    def observe(
        self, next_observation: Any, reward: float, episode_end: bool, *, action: Any = None
    ) -> None:
        """Learn from the step just taken.

        At an episode's end, give the final observation here and the reset one to the next `act`.
        Give `action` if another one was executed than `act` returned.
        """
        if self._pending is None:
            raise UsageError("observe() must follow act(), once for each step.")
        observation, executed = self._pending
        if action is not None:
            executed = self._vector(spaces.action_to_vector, "action", action)
        following = self._vector(spaces.observation_to_vector, "observation", next_observation)
        earned = _numbers("reward", reward, 1)[0]
        ended = _numbers("episode_end", episode_end, 1)[0] != 0
        step: Any = (observation, executed, earned, following, ended, np.False_)
        self._memory, self._pending = self._observe(self._memory, Transition(*step)), None

    @property
    def belief(self) -> Belief | None:
        """The Gaussian over the latent task, as NumPy `mean` and `std`; None without one."""
        memory = self._memory if self._started else self._policy.start()
        return jax.device_get(self._policy.belief(memory))

    def _vector(self, convert: Any, kind: str, value: Any) -> Any:
        space = getattr(self._spec, f"{kind}_space")
        try:
            return spaces.checked(space, convert(space, value), kind)
        except ValueError as error:
            raise UsageError(str(error)) from None

    def _privileged(self, name: str, value: Any, size: int) -> Any:
        if name not in self._policy.privileges:
            if value is not None:
                raise UsageError(f"This agent does not read the {name}. Leave out {name}=.")
            return None
        if value is None:
            raise UsageError(f"This agent was trained to read the {name}. Give it with {name}=.")
        return _numbers(name, value, size)


def _numbers(name: str, value: Any, size: int) -> Any:
    try:
        return spaces.finite_numbers(name, value, size)
    except ValueError as error:
        raise UsageError(str(error)) from None
