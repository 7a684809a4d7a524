"""A reward function for each logged task, learned from that task's own steps."""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from beliefrl.core.method import Metrics
from beliefrl.core.trials import Transition, Trials, flattened
from beliefrl.envs.spec import Spec
from beliefrl.nets.layers import MLP, parameter, relu
from beliefrl.nets.normaliser import Normaliser
from beliefrl.rl.optimiser import Adam, AdamState, annealed, descend
from beliefrl.settings.values import Count, Frames, NonNegative, Positive, Width

_READ = ("state", "action", "next_state")


@dataclass(frozen=True, kw_only=True)
class RewardModelConfig:
    frames: Frames[Count] = 3_000_000
    """Logged steps that it learns from, before anything else does."""
    learning_rate: Positive = 5e-3
    """Adam's step size, which falls linearly to zero."""
    updates: Count = 32
    """Gradient steps in each iteration. They divide its transitions among them."""
    task_size: Width = 8
    """Width of each task's learned description."""
    layers: tuple[Width, ...] = (64, 64)
    """Hidden layers."""
    pessimism: NonNegative = 0.02
    """Weight on taking other tasks' steps to pay little in this one. It decides only where this
    task has no data, and keeps the model from paying for every task's goal."""


class RewardModel(eqx.Module):
    """Predicts the reward's class where the rewards are few, and else its standardised value."""

    descriptions: Float[Array, "task size"]
    network: MLP
    values: tuple[float, ...] = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, config: RewardModelConfig, spec: Spec, sizes: dict[str, int]
    ) -> None:
        self.descriptions = parameter(
            0.1 * rng.standard_normal((spec.logged_tasks, config.task_size))
        )
        self.values = tuple(spec.reward_values or ())
        inputs = config.task_size + sum(sizes[name] for name in _READ)
        self.network = MLP(rng, [inputs, *config.layers, len(self.values) or 1], relu, 0.1)

    def error(self, task: Int[Array, "*batch"], steps: Transition, normaliser: Normaliser) -> Array:
        output = self._output(task, steps, normaliser)
        if not self.values:
            target = normaliser.reward_moments.standardise(steps.reward[..., None])
            return (output - target)[..., 0] ** 2
        values = jnp.broadcast_to(jnp.array(self.values), output.shape)
        nearest = jnp.abs(steps.reward[..., None] - values).argmin(-1)
        truth = jax.nn.one_hot(nearest, len(self.values))
        return -(truth * jax.nn.log_softmax(output)).sum(axis=-1)

    def relabel(self, trials: Trials, normaliser: Normaliser) -> Trials:
        """Gives borrowed steps the likeliest reward under their trial's task."""
        hosts = jnp.broadcast_to(trials.task_id[:, None], trials.valid.shape)
        output, moments = self._output(hosts, trials.steps, normaliser), normaliser.reward_moments
        if self.values:
            reward = jnp.array(self.values)[output.argmax(axis=-1)]
        else:
            reward = moments.mean[0] + moments.std[0] * output[..., 0]
        borrowed = trials.valid & (trials.info["origin"] != hosts)
        steps = trials.steps._replace(reward=jnp.where(borrowed, reward, trials.steps.reward))
        return trials._replace(steps=steps)

    def _output(self, task: Array, steps: Transition, normaliser: Normaliser) -> Array:
        inputs = normaliser.of_steps(steps)
        params = [self.descriptions[task], *(inputs[name] for name in _READ)]
        return self.network(jnp.concatenate(params, axis=-1))


def train_reward_model(
    config: RewardModelConfig,
    model: RewardModel,
    adam: AdamState,
    normaliser: Normaliser,
    trials: Trials,
    progress: Float[Array, ""],
    key: PRNGKeyArray,
) -> tuple[RewardModel, AdamState, Metrics]:
    """Every step still has the reward that it was logged with, in the task `info["origin"]`."""
    flat = flattened((trials.steps, trials.info["origin"]))
    valid, tasks = trials.valid.ravel(), len(model.descriptions)
    little = jnp.nanquantile(jnp.where(valid, flat[0].reward, jnp.nan), 0.1, method="lower")
    row_key, task_key = jax.random.split(key)
    shape = (config.updates, -(-len(valid) // config.updates))
    places = jnp.nonzero(valid, size=len(valid))[0]
    rows = places[jax.random.randint(row_key, shape, 0, valid.sum())]

    def loss(params: dict[str, Any], drawn: Any) -> tuple[Array, Metrics]:
        steps, origin = jax.tree.map(lambda leaf: leaf[drawn[0]], flat)
        current = params["reward_model"]
        error = current.error(origin, steps, normaliser).mean()
        elsewhere = steps._replace(reward=jnp.minimum(steps.reward, little))
        doubt = current.error((origin + drawn[1]) % tasks, elsewhere, normaliser).mean()
        return error + config.pessimism * doubt, {"loss/reward_model": error}

    batches = (rows, jax.random.randint(task_key, shape, 1, tasks))
    options = Adam(annealed(config.learning_rate, 0, progress), max_grad_norm=1.0)
    params, adam, metrics = descend(loss, {"reward_model": model}, adam, batches, options)
    return params["reward_model"], adam, metrics
