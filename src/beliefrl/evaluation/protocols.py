"""How trials are played and scored: the run's own way, or one that Meta-World uses."""

from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from beliefrl.core.policy import Belief, Percept, Policy
from beliefrl.core.trials import Transition, Trials, sum_by_episode

ProtocolName = Literal["own", "sdvt", "farama"]
ByEpisode = Float[np.ndarray, "trial episode"]


class Protocol(NamedTuple):
    name: ProtocolName
    manner: str
    episodes: int | None = None
    """Episodes in a trial; None for as many as in training."""
    unscored: int = 0
    """Episodes to adapt in. Each later one then starts from their memory, and ends on success."""
    trials_per_class: int | None = None

    @property
    def deterministic(self) -> bool:
        return self.name == "own"

    def player(self, policy: Policy) -> Policy:
        return AdaptedFirst(policy, self.unscored) if self.unscored else policy

    def scores(self, trials: Trials, episodes: int) -> tuple[ByEpisode, ByEpisode | None]:
        """The return and the success of each scored episode."""
        reward, flags = trials.steps.reward, trials.info.get("success")
        if flags is None:
            return sum_by_episode(trials, reward, episodes)[:, self.unscored :], None
        if self.unscored:
            # No later episode depends on an earlier one, so leaving steps out equals stopping.
            earlier = np.cumsum(flags > 0, axis=1) - (flags > 0)
            starts = np.roll(trials.steps.episode_end, 1, axis=1)
            at_start = np.maximum.accumulate(np.where(starts, earlier, 0), axis=1)
            reward = reward * (earlier == at_start)
        returns, hits = (sum_by_episode(trials, x, episodes) for x in (reward, flags))
        return returns[:, self.unscored :], 1.0 * (hits[:, self.unscored :] > 0)


OWN = Protocol("own", "deterministic actions")
PROTOCOLS = {
    "own": OWN,
    "sdvt": Protocol("sdvt", "sampled actions, every episode scored whole", 10, 0, 50),
    "farama": Protocol(
        "farama",
        "10 to adapt with sampled actions, then 3 scored with deterministic ones, each from the "
        "adapted memory and ending on success",
        13,
        10,
        40,
    ),
}


class Adapting(NamedTuple):
    current: PyTree
    adapted: PyTree
    episode: Array


class AdaptedFirst(Policy):
    """Explores for `episodes`, then plays each further one from the memory that those left."""

    inner: Policy
    episodes: int = eqx.field(static=True)

    @property
    def privileges(self) -> tuple[str, ...]:
        return self.inner.privileges

    def start(self) -> Adapting:
        return Adapting(self.inner.start(), self.inner.start(), jnp.int32(0))

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return self.inner.noise(key, shape)

    def act(self, memory: Adapting, percept: Percept, noise: Array) -> tuple[Array, None]:
        noise = jnp.where(memory.episode < self.episodes, noise, 0)
        return self.inner.act(memory.current, percept, noise)[0], None

    def observe(self, memory: Adapting, transition: Transition) -> Adapting:
        def either(condition: Array, one: Any, other: Any) -> Any:
            return jax.tree.map(lambda a, b: jnp.where(condition, a, b), one, other)

        current, ended = self.inner.observe(memory.current, transition), transition.episode_end
        adapted = either(memory.episode < self.episodes, current, memory.adapted)
        return Adapting(either(ended, adapted, current), adapted, memory.episode + ended)

    def belief(self, memory: Adapting) -> Belief | None:
        return self.inner.belief(memory.current)

    def composition(self, memory: Adapting) -> Array | None:
        return self.inner.composition(memory.current)
