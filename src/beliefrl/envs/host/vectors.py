"""Gymnasium's `VectorEnv`, EnvPool and Stable-Baselines3's `VecEnv`, behind the same calls."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from jaxtyping import Bool

from beliefrl.envs.host.conventions import NO_TASK, close_env, modern_space, time_limit
from beliefrl.envs.host.family import TaskFamily
from beliefrl.envs.host.masks import asker, offered
from beliefrl.envs.spec import MaskSource
from beliefrl.errors import UsageError

Flags = Bool[np.ndarray, " row"]
Starts = list[tuple[Any, Any]]
_SUCCESS = ("success", "is_success")


def is_batched(env: Any) -> bool:
    return isinstance(env, VectorEnv) or all(hasattr(env, x) for x in ("num_envs", "step_wait"))


def row_of(batch: Any, row: int) -> Any:
    if isinstance(batch, dict):
        return {key: row_of(part, row) for key, part in batch.items()}
    return tuple(row_of(part, row) for part in batch) if isinstance(batch, tuple) else batch[row]


class Vector:
    """A Gymnasium `VectorEnv`. Each of its rows plays one trial."""

    def __init__(self, env: Any) -> None:
        self.env, self.size, inner = env, int(env.num_envs), env.unwrapped
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        # The attribute comes first: vectors of one class share their metadata, and overwrite it.
        mode = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        try:
            self.mode = AutoresetMode(mode)
        except ValueError:
            raise UsageError(
                f"The autoreset mode of this {type(inner).__name__} is {mode!r}. Set its "
                "metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
            ) from None
        self.has_processes = isinstance(inner, AsyncVectorEnv)
        self.resets_rows = (
            isinstance(inner, SyncVectorEnv | AsyncVectorEnv) or self.mode == AutoresetMode.DISABLED
        )
        if self.has_processes and not inner.shared_memory and self.mode == AutoresetMode.NEXT_STEP:
            raise UsageError(
                "With shared_memory=False, an AsyncVectorEnv in the autoreset mode NEXT_STEP may "
                "reset again at the step after a reset. Use shared memory, or SAME_STEP."
            )

    def declared_limit(self) -> int | None:
        inner = self.env.unwrapped
        if isinstance(inner, SyncVectorEnv):
            return _latest([time_limit(env) for env in inner.envs])
        if isinstance(inner, AsyncVectorEnv):
            return _latest([x and x.max_episode_steps for x in inner.get_attr("spec")])
        return getattr(inner, "max_episode_steps", None) or time_limit(inner)

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        return self.env.reset(seed=seed)

    def reset_rows(self, rows: Flags) -> Starts:
        """The first observation and the info of each."""
        observations, info = self.env.reset(options={"reset_mask": rows.copy()})
        return [
            (row_of(observations, x), self.info(info, x)) for x in np.flatnonzero(rows).tolist()
        ]

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, Any]:
        return self.env.step(actions)

    def final(self, info: Any, row: int) -> tuple[Any, Any]:
        """The last observation and info of a row that was reset within the step."""
        if "final_obs" not in info:
            raise UsageError(
                "The autoreset mode is SAME_STEP, but an episode ended without info['final_obs']. "
                "Give it, or set metadata['autoreset_mode'] to the mode that it really has."
            )
        return row_of(info["final_obs"], row), self.info(info.get("final_info", {}), row)

    def info(self, info: Any, row: int) -> dict[str, Any]:
        return {
            key: self.info(values, row) if isinstance(values, dict) else values[row]
            for key, values in info.items()
            if not (str(key)[:1] == "_" and key[1:] in info)
            and (isinstance(values, dict) or np.shape(values)[:1] == (self.size,))
            and (f"_{key}" not in info or info[f"_{key}"][row])
        }

    def first_info(self, info: Any, row: int) -> dict[str, Any]:
        """The info of the reset that this step made."""
        return self.info({k: x for k, x in info.items() if "final_" not in str(k)}, row)

    def latest(self, observations: Any, info: Any, ended: Flags | None = None) -> Starts:
        """Each row's observation and info, after a reset or after a step that `ended` some."""
        fresh = (
            np.ones(self.size) if ended is None else ended & (self.mode == AutoresetMode.SAME_STEP)
        )
        return [
            (row_of(observations, x), (self.first_info if fresh[x] else self.info)(info, x))
            for x in range(self.size)
        ]

    def masks(self, latest: Starts) -> tuple[MaskSource, Any] | None:
        """Where its action masks come from, and that of each row; None if it has none."""
        told = self.called_masks()
        offers = [
            offered(partial(told.__getitem__, row) if told else None, *state)
            for row, state in enumerate(latest)
        ]
        if (first := next(filter(None, offers), None)) is None:
            return None
        # An episode's last state need not have a mask.
        return first[0], np.stack([x[1] if x else np.ones_like(first[1]) for x in offers])

    def called_masks(self) -> list[Any] | None:
        inner = self.env.unwrapped
        if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
            has = all(inner.call("has_wrapper_attr", "action_masks"))
            return list(inner.call("action_masks")) if has else None
        return list(ask()) if (ask := asker(self.env)) else None

    def successes(self, info: Any) -> Any:
        """For each row, or None if none says."""
        return next((info[name] for name in _SUCCESS if name in info), None)

    def close(self) -> None:
        close_env(self.env)


class Pooled(Vector):
    """EnvPool takes a seed only as it is built."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._given, self.has_processes, self.resets_rows = env, True, False
        if env.config["batch_size"] != self.size:
            raise UsageError("This EnvPool is asynchronous. Leave out its batch_size.")

    def declared_limit(self) -> int | None:
        return self.env.config["max_episode_steps"]

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        if seed is not None:
            spec = self._given.spec
            config = spec.config._replace(seed=seed)
            if getattr(config, "env_seed", None):
                config = config._replace(env_seed=[])
            self.env = type(self._given)(type(spec)(config))
        return self.env.reset()

    def close(self) -> None:
        self.env = self._given
        super().close()


class Baselines(Vector):
    """Stable-Baselines3's `VecEnv`, which resets within the step that ends an episode."""

    def __init__(self, env: Any) -> None:
        self.env, self.size, self._inner = env, int(env.num_envs), getattr(env, "unwrapped", env)
        self.observation_space = modern_space(env.observation_space)
        self.action_space = modern_space(env.action_space)
        self.mode, self.has_processes = AutoresetMode.SAME_STEP, hasattr(self._inner, "processes")
        # A wrapper would not hear of the reset of a single row.
        self.resets_rows = self._inner is env and (self.has_processes or hasattr(env, "envs"))

    def declared_limit(self) -> int | None:
        if hasattr(self._inner, "envs"):
            return _latest([time_limit(env) for env in self._inner.envs])
        # A user's own VecEnv may have no `get_attr` or no spec, and then declares no limit.
        with suppress(AttributeError, NotImplementedError):
            return _latest([x and x.max_episode_steps for x in self._inner.get_attr("spec")])
        return None

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        if seed is not None:
            self.env.seed(seed)
        return self.env.reset(), None

    def reset_rows(self, rows: Flags) -> Starts:
        return self.env.env_method("reset", indices=np.flatnonzero(rows).tolist())

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, Any]:
        observations, rewards, done, infos = self.env.step(actions)
        cut = np.array([bool(info.get("TimeLimit.truncated")) for info in infos])
        return observations, rewards, np.logical_and(done, ~cut), np.logical_and(done, cut), infos

    def final(self, info: Any, row: int) -> tuple[Any, Any]:
        if "terminal_observation" not in info[row]:
            raise UsageError("An episode of the VecEnv ended without info['terminal_observation'].")
        return info[row]["terminal_observation"], info[row]

    def info(self, info: Any, row: int) -> dict[str, Any]:
        return info[row]

    def first_info(self, info: Any, row: int) -> dict[str, Any]:
        return getattr(self._inner, "reset_infos", [{}] * self.size)[row]

    def called_masks(self) -> list[Any] | None:
        if hasattr(type(self._inner), "action_masks"):
            return list(self._inner.action_masks())
        has = False
        # A user's own VecEnv may have no way to ask its rows.
        with suppress(AttributeError, NotImplementedError):
            has = self.env.has_attr("action_masks")
        return self.env.env_method("action_masks") if has else None

    def successes(self, info: Any) -> Any:
        said = [row.get("success", row.get("is_success")) for row in info]
        return None if all(x is None for x in said) else [bool(x) for x in said]


def as_vector(env: Any) -> Vector:
    if not is_batched(env):
        raise UsageError(
            f"With batch_size, make_env must return a VectorEnv or a VecEnv, not a "
            f"{type(env).__name__}."
        )
    if not isinstance(env, VectorEnv):
        return Baselines(env)
    return Pooled(env) if hasattr(env, "all_env_ids") else Vector(env)


def batched_family(env: Any, make: Callable[[], Any] | None) -> TaskFamily:
    """A family of one task. `make` builds another simulator like this one."""
    size = as_vector(env).size
    if make is None:
        return TaskFamily(_Borrowed(env), train_tasks=NO_TASK, batch_size=size)
    close_env(env)
    return TaskFamily(lambda tasks: make(), train_tasks=NO_TASK, batch_size=size)


class _Borrowed:
    """Stays in this process: a copy may lack its processes, or what was changed in it."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __call__(self, tasks: list[Any]) -> Any:
        return self._env

    def __reduce__(self) -> NoReturn:
        raise TypeError("A batched simulator that is given as an object cannot be copied.")


def _latest(limits: list[int | None]) -> int | None:
    return max(x or 0 for x in limits) if all(limits) else None
