"""The interface of a policy, and of what may replace the rewards that it sees."""

from abc import abstractmethod
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from beliefrl.core.trials import Transition, tree_where

Branch = Literal["exploration", "exploitation"]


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
    """Acts in one trial. Its memory and its noise are arguments, so it is a pure function.

    Collectors map it over a batch of trials, and `export` translates it to ONNX.
    """

    @property
    def privileges(self) -> tuple[str, ...]:
        """The privileged fields of `Percept` that it reads."""
        return ()

    @property
    def description(self) -> str:
        """Settings that affect its actions. They are hashed together with its arrays."""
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


@runtime_checkable
class Branched(Protocol):
    """A policy that may hold a second one, which a user can choose when loading it."""

    @property
    def default_branch(self) -> Branch | None:
        """None if there is no second policy."""

    def acting_by(self, branch: Branch) -> Policy: ...


@runtime_checkable
class FollowsActions(Protocol):
    """A policy that goes on from whatever action was executed, and so would echo a student's."""

    def unswayed(self) -> Policy: ...


def as_teacher(policy: Policy) -> Policy:
    return policy.unswayed() if isinstance(policy, FollowsActions) else policy


def no_noise(policy: Policy) -> Float[Array, " noise"]:
    """Zero noise for one step, which makes `act` deterministic."""
    return jnp.zeros(jax.eval_shape(lambda: policy.noise(jax.random.key(0), ())).shape)


def privileged(policy: Policy, task: Any, task_id: Any) -> dict[str, Any]:
    """The fields of `Percept` that reveal the task, as far as the policy asks for them."""
    known = {"task": task, "task_id": task_id}
    return {name: value for name, value in known.items() if name in policy.privileges}


class Imagination(eqx.Module):
    """Replaces the rewards that a policy's memory sees, in some of a batch's trials.

    Collectors store them as `info["imagined"]`, beside the real rewards and `info["virtual"]`.
    """

    @abstractmethod
    def draw(self, policy: Policy, key: PRNGKeyArray, count: int, steps: int) -> tuple[Any, Any]:
        """(draws that are fixed for the batch, per-step noise with time as its first axis)"""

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
    return tree_where(valid, policy.observe(memory, step), memory)


def imagine(
    imagination: Imagination | None, policy: Policy, key_data: Array, count: int, steps: int
) -> tuple[Any, Any]:
    """`Imagination.draw`, from a key that the trials themselves do not use."""
    if imagination is None:
        return None, None
    return imagination.draw(policy, jax.random.wrap_key_data(~key_data), count, steps)
