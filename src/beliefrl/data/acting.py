"""The two sides of collection: policies, and the collectors that play them."""

from abc import abstractmethod
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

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

    def composition(self, memory: PyTree) -> Float[Array, "*batch subtask"] | None:
        """The share of each learned subtask in the task, where the belief is a mixture."""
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
    REPLAY = 7
    ADAPT = 8


def generator(seed: int, stream: Stream, index: int = 0) -> np.random.Generator:
    """Randomness that depends on nothing else, so a checkpoint has none to store."""
    return np.random.default_rng([int(stream), index, seed])


def draw_key(rng: np.random.Generator) -> UInt32[np.ndarray, "2"]:
    """The data of a JAX key, made without a call into JAX."""
    return rng.integers(2**32, size=2, dtype=np.uint32)


def key_variant(key: Any, index: Any) -> Any:
    """The data of another key for each index, and of the same one for 0."""
    return key ^ np.array([0, 1], np.uint32) * index


class Imagination(eqx.Module):
    """Replaces the rewards that a policy's memory sees, in some of a batch's trials.

    Collectors store them as `info["imagined"]`, beside the real rewards and `info["virtual"]`.
    """

    @abstractmethod
    def draw(self, policy: Policy, key: PRNGKeyArray, count: int, steps: int) -> tuple[Any, Any]:
        """(what holds through the batch, noise with a first axis of time)"""

    @abstractmethod
    def rewards(
        self, policy: Policy, memory: PyTree, steps: Transition, drawn: tuple[Any, Any]
    ) -> tuple[Float[Array, " trial"], Bool[Array, " trial"]]:
        """(one step's reward in each trial, whether that trial is virtual)"""


def observe_batch(
    policy: Policy,
    imagination: Imagination | None,
    memory: PyTree,
    steps: Transition,
    valid: Bool[Array, " trial"],
    drawn: Any,
) -> tuple[PyTree, dict[str, Array]]:
    """Each trial's memory after a step, and what to add to the step's info."""
    if imagination is None:
        return jax.vmap(policy.observe)(memory, steps), {}
    imagined, virtual = imagination.rewards(policy, memory, steps, drawn)
    steps = steps._replace(reward=jnp.where(virtual, imagined, steps.reward))
    # A trial that is over keeps its last memory, since other trials may be imagined from it.
    memory = jax.vmap(observe_if, (None, 0, 0, 0))(policy, valid, memory, steps)
    return memory, {"imagined": steps.reward, "virtual": virtual}


def observe_if(policy: Policy, valid: Array, memory: PyTree, step: Transition) -> PyTree:
    updated = policy.observe(memory, step)
    return jax.tree.map(lambda new, old: jnp.where(valid, new, old), updated, memory)


def imagine(
    imagination: Imagination | None, policy: Policy, key_data: Array, count: int, steps: int
) -> tuple[Any, Any]:
    """`Imagination.draw`, from a key that the trials themselves do not use."""
    if imagination is None:
        return None, None
    return imagination.draw(policy, jax.random.wrap_key_data(~key_data), count, steps)


class Request(NamedTuple):
    """One batch of trials to play."""

    key: UInt32[np.ndarray, "2"]
    split: Split
    task_ids: Int[np.ndarray, " trial"]
    """One entry for each trial; its value counts only where the split lists its tasks."""
    deterministic: bool
    imagination: Imagination | None = None
    task_key: UInt32[np.ndarray, "2"] | None = None
    """Draws the tasks in place of `key`, so that they can be played again with other noise."""
    trimmed: bool = False
    """Whether the batch may end soon after its longest trial, and not at the time limit."""


class Collector(Protocol):
    spec: Spec
    warnings: list[str]
    """What looks wrong with the family, short of stopping a run."""
    caveats: list[str]
    """Those among them that may make its trials unlike those of the user's own loop."""
    signature: list[float]
    """Numbers that change if the family's behaviour does; empty where there are none."""

    def collect(self, policy: Policy, request: Request) -> Trials: ...

    def label_with(self, labeller: Labeller) -> None:
        """From now on, `info["labels"]` has the labels from before and after each step."""

    def references(self, split: Split = "test") -> References: ...

    def close(self) -> None: ...
