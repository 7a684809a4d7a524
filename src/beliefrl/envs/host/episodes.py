"""Single episodes under given actions, for comparing a new environment with a used one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from beliefrl.envs.host.contents import generators, reseed, snapshot
from beliefrl.envs.host.conventions import (
    close_env,
    five_values,
    modern_space,
    one_number,
    seed_globals,
    two_values,
)
from beliefrl.envs.host.family import LabelledFamily
from beliefrl.envs.host.masks import permitted
from beliefrl.envs.host.probe import condensed
from beliefrl.envs.host.seeding import Seeding, build, start_trial
from beliefrl.envs.host.simulator import Simulator
from beliefrl.envs.spaces import observation_to_vector
from beliefrl.envs.spec import describe_observations


class Episode(NamedTuple):
    outcomes: Float[np.ndarray, " value"]
    """Its observations, rewards and labels."""
    at_start: dict[str, Any]
    """The environment's numbers after the reset."""

    def like(self, other: "Episode") -> bool:
        return alike(self.outcomes, other.outcomes)


def alike(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and np.allclose(one, other, 1e-5, 1e-7, equal_nan=True)


class Player(NamedTuple):
    simulator: Simulator
    seeding: Seeding
    task: Any

    def build(self) -> Any:
        self.simulator.at(0, 0)
        return build(self.simulator.family, self.task, 0)

    @contextmanager
    def new(self) -> Iterator[Any]:
        env = self.build()
        try:
            yield env
        finally:
            close_env(env)

    def play(self, env: Any, seed: int | None, actions: Iterable[Any]) -> Episode:
        """With no seed it resets as a user's loop does, but with the same chance each time."""
        family = self.simulator.family
        if seed is None:
            reseed(generators(env), 0)
            seed_globals(0)
            if family.set_task is not None:
                family.set_task(env, self.task)
            observation, info = two_values(env.reset())
        else:
            observation, info = start_trial(family, env, self.task, seed, self.seeding)
        labeller = family.labeller if isinstance(family, LabelledFamily) else None
        space, at_start = describe_observations(modern_space(env.observation_space)), snapshot(env)
        outcomes: list[Any] = [condensed(observation_to_vector(space, observation))]
        for step, action in enumerate(actions, 1):
            self.simulator.at(0, step)
            action = permitted(env, action, observation, info)
            observation, reward, *ends, info = five_values(env.step(action), False)
            labels = labeller(observation, one_number(reward), info) if labeller else []
            outcomes.append(condensed(observation_to_vector(space, observation)))
            outcomes.append([one_number(reward), *labels])
            if any(ends):
                break
        return Episode(np.concatenate(outcomes), at_start)
