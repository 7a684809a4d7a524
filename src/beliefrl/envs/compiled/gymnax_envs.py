"""`gymnax:ID --vary name=low..high`: a gymnax environment, whose parameters are the task."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from beliefrl.envs.compiled.base import CompiledEnv, Step
from beliefrl.envs.host.vary import Ranges, Values, parse_ranges
from beliefrl.envs.spec import Split
from beliefrl.errors import UsageError
from beliefrl.importing import describe_failure, import_extra
from beliefrl.settings.tree import NOT_A_SETTING
from beliefrl.settings.values import Count

PREFIX, _LIMIT, _HELD_OUT_TASKS = "gymnax:", "max_steps_in_episode", 256


@dataclass(eq=False)
class Gymnax(CompiledEnv):
    env: Any = field(metadata=NOT_A_SETTING)
    params: Any = field(metadata=NOT_A_SETTING)
    max_episode_steps: Count = 1
    """The time limit of an episode."""
    vary: tuple[str, ...] = ()
    """Parameters to draw for each task: name=low..high or name=a,b,c."""
    vary_test: tuple[str, ...] = ()
    """Other values of the same names, held out for evaluation."""
    episodes_per_trial: Count = 2
    """Episodes played on each task."""

    def __post_init__(self) -> None:
        known = {x.name: getattr(self.params, x.name) for x in dataclasses.fields(self.params)}
        known = {k: x for k, x in known.items() if k != _LIMIT and not np.ndim(x)}
        self._train, self._test = parse_ranges(self.vary, self.vary_test, known)
        for name, values in (*self._train.items(), *self._test.items()):
            if not all(isinstance(x, int | float) for x in values.options):
                raise UsageError(f"A gymnax parameter takes numbers, and {name} was given text.")
        tested = self._train | self._test
        self._whole = {
            name: all(
                isinstance(x, int) for x in (known[name], *values.options, *tested[name].options)
            )
            for name, values in self._train.items()
        }
        self.observation_space = _space(self.env.observation_space(self._params({})))
        self.action_space = _space(self.env.action_space(self._params({})))

    def sample_task(self, key: PRNGKeyArray) -> dict[str, Array]:
        return {
            name: drawn(values, jax.random.fold_in(key, index)).astype(self._dtype(name))
            for index, (name, values) in enumerate(sorted(self._train.items()))
        }

    def tasks(self, split: Split) -> list[dict[str, Any]] | None:
        if split == "train" or not self._test:
            return None
        rng, held_out = np.random.default_rng(0), Ranges(self._train | self._test)
        tasks = (held_out(rng) for _ in range(_HELD_OUT_TASKS))
        return [{name: self._dtype(name)(x) for name, x in task.items()} for task in tasks]

    def reset(self, task: Any, key: PRNGKeyArray) -> tuple[Any, Any]:
        observation, state = self.env.reset_env(key, self._params(task))
        return state, observation

    def step(self, task: Any, state: Any, action: Array, key: PRNGKeyArray) -> Step:
        observation, state, reward, terminated, info = self.env.step_env(
            key, state, action, self._params(task)
        )
        return state, observation, reward, terminated, {k: info[k] for k in {"success"} & {*info}}

    def _params(self, task: dict[str, Any]) -> Any:
        # Some environments declare their limit as a float, and need it to stay one.
        kind = float if isinstance(getattr(self.params, _LIMIT), float) else int
        return dataclasses.replace(self.params, **task, **{_LIMIT: kind(self.max_episode_steps)})

    def _dtype(self, name: str) -> Any:
        return np.int32 if self._whole[name] else np.float32


def by_name(name: str) -> Gymnax:
    gymnax = import_extra("gymnax", "gymnax")
    try:
        return adapted(gymnax.make(name))
    except ValueError as error:
        raise UsageError(f"Cannot make {PREFIX}{name}: {describe_failure(error)}") from error


def is_gymnax(found: Any) -> bool:
    """An environment, or the pair (environment, parameters) that `gymnax.make` gives."""
    env = found[0] if isinstance(found, tuple) and len(found) == 2 else found
    return all(hasattr(env, name) for name in ("step_env", "reset_env", "default_params"))


def adapted(found: Any) -> Gymnax:
    env, params = found if isinstance(found, tuple) else (found, found.default_params)
    if not hasattr(type(env), "step_env"):
        raise UsageError(
            f"A {type(env).__name__} wraps the step that resets by itself, which trials do not "
            "use. Give the gymnax environment inside it, or a subclass of that."
        )
    return Gymnax(env, params, int(getattr(params, _LIMIT)))


def drawn(values: Values, key: PRNGKeyArray) -> Array:
    if not values.is_range:
        return jax.random.choice(key, jnp.array(values.options))
    low, high = values.options
    if type(low) is int:
        return jax.random.randint(key, (), low, high + 1)
    return jax.random.uniform(key, (), minval=low, maxval=high)


def _space(space: Any) -> spaces.Space:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if not hasattr(space, "spaces"):
        low, high = (np.broadcast_to(x, space.shape) for x in (space.low, space.high))
        return spaces.Box(low.astype(np.float32), high.astype(np.float32))
    if isinstance(space.spaces, dict):
        return spaces.Dict({key: _space(part) for key, part in space.spaces.items()})
    return spaces.Tuple(map(_space, space.spaces))
