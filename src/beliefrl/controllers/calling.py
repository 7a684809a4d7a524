"""A controller in Python, as a policy that collectors can play."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from beliefrl.collection.host import HostCollector
from beliefrl.core.collector import Collector, Request
from beliefrl.core.policy import Percept, Policy
from beliefrl.core.trials import Transition, Trials
from beliefrl.envs.spec import Spec

Advise = Callable[..., Float[np.ndarray, "row action"]]
"""Takes a row of observations for each trial that goes on; and a `History`, if it has memory."""


class History(NamedTuple):
    """The last step of each row's trial, which a controller with memory has yet to observe."""

    trial: Int[np.ndarray, " row"]
    """The index of each row's trial in the batch."""
    begins: Bool[np.ndarray, " row"]
    last: Transition
    """The step before, unless the trial begins."""
    seed: int = 0
    """The batch's seed."""


class Adviser:
    """Calls Python from compiled code. An exception cannot cross that, so it waits in `failure`."""

    def __init__(self, advise: Advise, spec: Spec) -> None:
        self.advise, self.spec = advise, spec
        self.seed = 0
        self.failure: BaseException | None = None

    def __call__(
        self, observations: Any, playing: Any, *past: Any
    ) -> Float[np.ndarray, "row action"]:
        observations, playing = np.asarray(observations), np.asarray(playing)
        actions = np.zeros((*playing.shape, len(self.spec.action_categories)), np.float32)
        try:
            if self.failure is None and playing.any():
                rows = jax.tree.map(lambda leaf: np.asarray(leaf)[playing], past)
                history = (
                    [History(np.flatnonzero(playing), rows[0], rows[1], self.seed)] if past else []
                )
                actions[playing] = self.advise(observations[playing], *history)
        except BaseException as error:
            self.failure = error
        return actions


class Called(Policy):
    """A policy outside JAX. It is not asked about the padding after a trial's end."""

    adviser: Adviser = eqx.field(static=True)

    def start(self) -> Any:
        return jnp.zeros(())

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape 0"]:
        return jnp.zeros((*shape, 0))

    def act(self, memory: Any, percept: Percept, noise: Array) -> tuple[Array, None]:
        return self._ask(percept, memory), None

    def observe(self, memory: Any, transition: Transition) -> Any:
        return memory + transition.episode_end

    def _ask(self, percept: Percept, episodes: Array, *past: Any) -> Float[Array, " action"]:
        spec = self.adviser.spec
        shape = jax.ShapeDtypeStruct((len(spec.action_categories),), np.float32)
        given = (percept.observation, episodes < spec.episodes_per_trial, *past)
        return jax.pure_callback(self.adviser, shape, *given, vmap_method="broadcast_all")


class CalledWithMemory(Called):
    """Each call carries the step before it, so JAX can neither drop nor reorder one."""

    def start(self) -> Any:
        spec, no = self.adviser.spec, jnp.array(False)
        seen, action = (
            jnp.zeros(len(x)) for x in (spec.observation_categories, spec.action_categories)
        )
        return jnp.zeros(()), ~no, Transition(seen, action, jnp.zeros(()), seen, no, no)

    def act(self, memory: Any, percept: Percept, noise: Array) -> tuple[Array, None]:
        return self._ask(percept, *memory), None

    def observe(self, memory: Any, transition: Transition) -> Any:
        return memory[0] + transition.episode_end, jnp.array(False), transition


def batch_for(collector: Collector, policies: Iterable[Policy], usual: int) -> int:
    """The batch size. A Python controller acts for all trials, so they must fit one simulator."""
    size = collector.family.batch_size if isinstance(collector, HostCollector) else None
    return min(size, usual) if size and any(isinstance(x, Called) for x in policies) else usual


def collect_calling(
    collector: Collector, policy: Policy, request: Request, called: Policy
) -> Trials:
    """Plays `policy`, which is or wraps `called`, and re-raises any error of its Python code."""
    if not isinstance(called, Called):
        return collector.collect(policy, request)
    called.adviser.seed = int(request.key[0])
    try:
        return jax.block_until_ready(collector.collect(policy, request))
    finally:
        # It comes first: the environment may have failed only on the zeros that followed.
        if called.adviser.failure is not None:
            raise called.adviser.failure


def calling(collector: Collector, called: Policy) -> Collector:
    """A collector whose `collect` is `collect_calling`."""
    return cast(Collector, _Calling(collector, called))


class _Calling(NamedTuple):
    collector: Collector
    called: Policy

    def collect(self, policy: Policy, request: Request) -> Trials:
        return collect_calling(self.collector, policy, request, self.called)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.collector, name)
