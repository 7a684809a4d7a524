"""The two sides of collection: policies, and the collectors that play them."""

from abc import abstractmethod
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from beliefrl.data.trials import Transition, Trials
from beliefrl.envs.labelling import Labeller
from beliefrl.envs.spec import References, Spec, Split


class Percept(NamedTuple):
    """What a policy is shown. Collectors fill a privileged field only if the policy asks for it."""

    observation: Float[Array, "*batch observation"]
    task: Float[Array, "*batch task"] | None = None
    exact_belief: Float[Array, "*batch belief"] | None = None
    task_id: Int[Array, "*batch"] | None = None


class Belief(NamedTuple):
    """A diagonal Gaussian over the latent task variable."""

    mean: Float[Array, "*batch latent"]
    std: Float[Array, "*batch latent"]


class Policy(eqx.Module):
    """Acts in one trial, with explicit memory. Collectors batch it."""

    @property
    def privileges(self) -> tuple[str, ...]:
        """The privileged fields of `Percept` that it reads."""
        return ()

    @property
    def description(self) -> str:
        """What decides its actions beside its arrays, for its hash."""
        return ""

    @abstractmethod
    def start(self) -> PyTree:
        """The memory at the start of a trial."""

    @abstractmethod
    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape noise"]:
        """All the randomness of `act`, for many steps at once. Zeros make it deterministic."""

    @abstractmethod
    def act(
        self, memory: PyTree, percept: Percept, noise: Float[Array, " noise"]
    ) -> tuple[Float[Array, " action"], PyTree]:
        """An action within its bounds, and what to keep in `Trials.extras`."""

    @abstractmethod
    def observe(self, memory: PyTree, transition: Transition) -> PyTree:
        """The memory after a step."""

    def belief(self, memory: PyTree) -> Belief | None:
        return None

    def without_history(self, memory: PyTree) -> PyTree | None:
        """`memory` with all that it has learned of the task erased; None if it learns nothing."""
        return None

    def expected_reward(
        self, belief: Belief, noise: Float[Array, "sample latent"], steps: Transition
    ) -> Float[Array, " step"] | None:
        """The decoded reward of each step, averaged over samples of one belief; None if unknown."""
        return None


def privileged(policy: Policy, task: Any, task_id: Any) -> dict[str, Any]:
    """What the policy has asked to be told of its task, as fields of `Percept`."""
    known = {"task": task, "task_id": task_id}
    return {name: value for name, value in known.items() if name in policy.privileges}


class Stream(IntEnum):
    """Uses of randomness that must never overlap."""

    INIT = 0
    COLLECT = 1
    UPDATE = 2
    MONITOR = 3
    EVALUATE = 4
    MODEL = 5
    CERTIFY = 6


def generator(seed: int, stream: Stream, index: int = 0) -> np.random.Generator:
    """Randomness that depends on nothing else, so a checkpoint has none to store."""
    return np.random.default_rng([int(stream), index, seed])


def draw_key(rng: np.random.Generator) -> UInt32[np.ndarray, "2"]:
    """The data of a JAX key, made without a call into JAX."""
    return rng.integers(2**32, size=2, dtype=np.uint32)


class Request(NamedTuple):
    """One batch of trials to play."""

    key: UInt32[np.ndarray, "2"]
    split: Split
    task_ids: Int[np.ndarray, " trial"]
    """One entry for each trial; its value counts only where the split lists its tasks."""
    deterministic: bool


class Collector(Protocol):
    spec: Spec
    warnings: list[str]
    """What looks wrong with the family, short of stopping a run."""

    def collect(self, policy: Policy, request: Request) -> Trials: ...

    def label_with(self, labeller: Labeller) -> None:
        """From now on, `info["labels"]` has the labels from before and after each step."""

    def references(self) -> References: ...

    def close(self) -> None: ...
