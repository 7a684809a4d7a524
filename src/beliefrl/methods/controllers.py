"""One DQN or SAC learner for each training task, all in one batch. `collect` keeps their logs."""

import dataclasses
from dataclasses import dataclass, field
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from beliefrl.agents.defaults import difficulty, is_small, td_discount, trials_for
from beliefrl.agents.off_policy import OffPolicyState, ValuePolicy
from beliefrl.agents.off_policy_config import OffPolicyConfig, ReplayConfig
from beliefrl.agents.policy import Memory
from beliefrl.core.method import Method, Metrics, Phase, RunConfig, Update
from beliefrl.core.policy import Percept, Policy
from beliefrl.core.trials import Transition, Trials
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.methods.presets import read_presets
from beliefrl.methods.single_task import SingleTask
from beliefrl.nets.values import ValuePolicyConfig
from beliefrl.rl.algorithm import TDConfig
from beliefrl.rl.dqn import DQNConfig
from beliefrl.rl.sac import SACConfig
from beliefrl.settings.values import Fraction


@dataclass(frozen=True, kw_only=True)
class ReplayingConfig:
    share: Fraction = 0.0
    """The chance that another task's controller plays an episode (policy replaying)."""


@dataclass(frozen=True, kw_only=True)
class ControllersConfig(OffPolicyConfig):
    """Frames and trials in `run` and `replay.warmup_frames` count all tasks together."""

    replaying: ReplayingConfig = field(default_factory=ReplayingConfig)


class Controllers(Policy):
    """The tasks' policies, stacked. The task's index says which of them acts."""

    stacked: ValuePolicy
    replaying: float = eqx.field(static=True)

    @property
    def privileges(self) -> tuple[str, ...]:
        return ("task_id",)

    def start(self) -> Memory:
        return self._of(0).start()

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        """Two draws for each episode, the same at every step of a trial, choose its controller."""
        own_key, choice_key = jax.random.split(key)
        draws = jax.random.uniform(choice_key, (*shape[:-1], 1, 2 * self._episodes))
        draws = jnp.broadcast_to(draws, (*shape, 2 * self._episodes))
        return jnp.concatenate([draws, self._of(0).noise(own_key, shape)], axis=-1)

    def act(self, memory: Memory, percept: Percept, noise: Array) -> tuple[Array, None]:
        draws, noise = jnp.split(noise, [2 * self._episodes])
        whether, which = draws.reshape(-1, 2)[memory.clock[1].astype(int)]
        count, own = len(self.stacked.progress), percept.task_id
        assert own is not None
        other = (own + 1 + (which * (count - 1)).astype(int)) % count
        return self._of(jnp.where(whether > 1 - self.replaying, other, own)).act(
            memory, percept, noise
        )

    def observe(self, memory: Memory, transition: Transition) -> Memory:
        return self._of(0).observe(memory, transition)

    @property
    def _episodes(self) -> int:
        return self.stacked.spec.episodes_per_trial

    def _of(self, task: int | Array) -> ValuePolicy:
        return jax.tree.map(lambda leaf: leaf[task], self.stacked)


class ControllersLearner:
    """Trains one `SingleTask` learner for each task, by mapping its update over them."""

    def __init__(self, config: ControllersConfig, spec: Spec) -> None:
        self._config, self._tasks, run = config, spec.train_tasks or 1, config.run
        spec.require_one_task("collecting logs")
        if self._tasks < 2:
            raise UsageError("Logs need at least 2 tasks, and this family has 1 to train on.")
        if run.trials_per_iteration % self._tasks:
            raise UsageError(
                f"run.trials_per_iteration must be a multiple of the {self._tasks} tasks."
            )
        each = dataclasses.replace(
            run, trials_per_iteration=run.trials_per_iteration // self._tasks
        )
        self._each = SingleTask(dataclasses.replace(config, run=each), spec)

    @property
    def phases(self) -> tuple[Phase, ...]:
        return tuple(
            x._replace(update=partial(self._for_each, x.update)) for x in self._each.phases
        )

    def init(self, rng: np.random.Generator) -> OffPolicyState:
        states = [self._each.init(rng) for _ in range(self._tasks)]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *states)

    def lengthened(self, state: OffPolicyState, steps: int) -> OffPolicyState:
        return self._each.lengthened(state, steps)

    def policy(self, state: OffPolicyState) -> Controllers:
        return Controllers(state.policy, self._config.replaying.share)

    def _for_each(
        self, update: Update, state: OffPolicyState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[OffPolicyState, Metrics]:
        rows = jnp.argsort(trials.task_id).reshape(self._tasks, -1)
        by_task = jax.tree.map(lambda leaf: leaf[rows], trials)
        updated, metrics = jax.vmap(update)(state, by_task, jax.random.split(key, self._tasks))
        # All anneal by the run's frames, however long their own episodes are.
        updated = updated.replace(frames=state.frames + trials.valid.sum())
        return updated, {name: values.mean() for name, values in metrics.items()}


def defaults(spec: Spec) -> ControllersConfig:
    tasks, trials = spec.train_tasks or 1, trials_for(spec, 240)
    frames = int(round(20_000 * difficulty(spec), -3))
    return ControllersConfig(
        run=RunConfig(
            frames=tasks * frames,
            trials_per_iteration=tasks * trials,
            evaluations=5,
            evaluation_trials=2 * tasks,
            evaluation_split="train",
            keep_log=True,
        ),
        policy=ValuePolicyConfig(
            inputs=("state",), layers=(32, 32) if is_small(spec) else (64, 64)
        ),
        td=TDConfig(
            discount=td_discount(spec),
            learning_rate=5e-3,
            final_rate=0.2,
            target_rate=0.05,
            updates=32,
            batch_steps=64,
        ),
        replay=ReplayConfig(
            buffer_trials=trials_for(spec, frames),
            batch_trials=trials_for(spec, 4000),
            warmup_frames=tasks * frames // 5,
        ),
        dqn=DQNConfig(final_epsilon=0.1),
        sac=SACConfig(),
    )


CONTROLLERS = Method(
    summary="One DQN or SAC learner for each task",
    defaults=defaults,
    build=ControllersLearner,
    presets=read_presets("controllers"),
)
