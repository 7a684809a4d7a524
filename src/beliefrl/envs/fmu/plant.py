"""`fmu:plant.toml`: a family of tasks on an FMU."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from beliefrl.envs.fmu.model import Archive, Model
from beliefrl.envs.fmu.wiring import KEYS, Wiring, can_change, read_wiring
from beliefrl.envs.host.conventions import NO_TASK
from beliefrl.envs.host.family import Recipe, TaskFamily
from beliefrl.envs.host.vary import Ranges
from beliefrl.errors import UsageError, unknown_name
from beliefrl.settings.files import read_toml
from beliefrl.settings.tree import NOT_A_SETTING, field_defaults, override
from beliefrl.settings.values import Count, Positive, read_value


@dataclass(frozen=True, kw_only=True)
class FmuPlant(Recipe):
    wiring: Wiring = field(metadata=NOT_A_SETTING)
    file: str = field(metadata=NOT_A_SETTING)
    fmu: str = field(metadata=NOT_A_SETTING)
    step: Positive = 1.0
    """The seconds between two actions."""
    episodes_per_trial: Count = 1
    """Episodes played on each task."""
    max_episode_steps: Count | None = None
    """The time limit of an episode; for a continuing job, the steps of a window."""
    continuing: bool = False
    """The job never ends."""
    change_every: Count | None = None
    """The mean steps between redraws of the parameters in mid-run."""
    shows_reward: bool = True
    """If false, the agent in use gets no reward, so its memory reads none."""

    @property
    def files(self) -> tuple[str, ...]:
        return self.file, self.fmu

    def family(self) -> TaskFamily:
        wiring, variables = self.wiring, Archive.of(Path(self.fmu)).variables
        if not (self.continuing or self.max_episode_steps):
            raise UsageError(f"{self.file} needs max_episode_steps, or continuing = true.")
        fixed = [name for name in wiring.parameters if not can_change(variables[name])]
        if self.change_every and (fixed or not wiring.parameters):
            raise UsageError(
                "change_every needs [parameters] that the FMU takes while it runs: inputs, or "
                f"tunable parameters.{f' It fixes {fixed[0]} at its start.' if fixed else ''}"
            )
        return TaskFamily(
            partial(FmuEnv, Path(self.fmu), wiring, self.step),
            Ranges(wiring.parameters) if wiring.parameters else None,
            train_tasks=None if wiring.parameters else NO_TASK,
            set_task=partial(FmuEnv.set_task, at_once=bool(self.change_every)),
            observation_names=[x.text for x in wiring.observations],
            action_names=[*wiring.actions],
            **{k: getattr(self, k) for k in field_defaults(FmuPlant) if k != "step"},
        )


def read_plant(name: str) -> FmuPlant:
    path = Path(name).expanduser().resolve()
    if path.suffix.lower() == ".fmu":
        raise UsageError(
            f"An FMU does not say what to control. Write a plant.toml that names {path.name}, its "
            "signals and the reward, and give fmu:plant.toml."
        )
    content = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    try:
        settings = field_defaults(FmuPlant)
        for key in content.keys() - {"fmu", *KEYS, *settings}:
            raise unknown_name("key", key, ("fmu", *KEYS, *settings))
        for needed in ("fmu", "step"):
            if needed not in content:
                raise UsageError(f"It needs {needed}, above all [tables].")
        beside = Path(read_value("fmu", content["fmu"], str).replace("\\", "/")).expanduser()
        wiring = read_wiring(content, Archive.of(fmu := path.parent / beside).variables)
        plant = FmuPlant(wiring=wiring, file=str(path), fmu=str(fmu))
        return override(plant, {k: x for k, x in content.items() if k in settings})
    except UsageError as error:
        raise UsageError(f"In {path.name}: {error}") from error


class FmuEnv(gymnasium.Env):
    """Observations have the sensors' noise. The reward, the end and `info` have the true values."""

    def __init__(self, fmu: Path, wiring: Wiring, seconds: float, task: Any) -> None:
        self._model, self._wiring, self._seconds = Model(fmu), wiring, seconds
        self._task, self._runs = dict(task), False
        self.observation_space = spaces.Box(-np.inf, np.inf, (len(wiring.observations),))
        low, high = np.transpose([*wiring.actions.values()])
        self.action_space = spaces.Box(low, high, dtype=np.float64)

    def set_task(self, task: Any, at_once: bool) -> None:
        self._task = dict(task)
        if at_once and self._runs:
            self._model.write(self._task)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        wiring, rng = self._wiring, self.np_random
        start = {name: values.draw(rng) for name, values in wiring.start.items()}
        self._given = {name: x.values.draw(rng) for name, x in wiring.set_points.items()}
        self._given |= {
            name: min(max(0.0, low), high) for name, (low, high) in wiring.actions.items()
        }
        self._model.start(self._task | start | self._inputs())
        self._runs, signals = True, self._model.read(wiring.read) | self._given
        return self._seen(signals), self._defined(signals)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        wiring, rng = self._wiring, self.np_random
        self._given.update(zip(wiring.actions, action.tolist(), strict=True))
        self._model.write(self._inputs())
        self._runs = not self._model.advance(self._seconds)
        true = self._defined(signals := self._model.read(wiring.read) | self._given)
        for name, (values, every) in wiring.set_points.items():
            if every and rng.random() * every < 1:
                signals[name] = self._given[name] = values.draw(rng)
        ends = not self._runs or bool(wiring.terminate and wiring.terminate(true))
        return self._seen(signals), wiring.reward(true), ends, False, true

    def close(self) -> None:
        self._model.close()
        self._runs = False

    def _inputs(self) -> dict[str, float]:
        return {name: self._given[name] for name in (*self._wiring.actions, *self._wiring.driven)}

    def _defined(self, signals: dict[str, float]) -> dict[str, Any]:
        values = dict(signals)
        for name, formula in self._wiring.definitions.items():
            values[name] = formula(values)
        return values

    def _seen(self, signals: dict[str, float]) -> np.ndarray:
        noise, normal = self._wiring.noise.items(), self.np_random.standard_normal
        values = self._defined(signals | {k: signals[k] + x * normal() for k, x in noise})
        return np.array([formula(values) for formula in self._wiring.observations], np.float32)
