"""Rewards for exploring, which only PPO sees: curiosity, and BeBold (Zhang et al., 2020)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, UInt32

from beliefrl.data.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.learners.descent import AdamState, Metrics, adam_state, descend
from beliefrl.losses.policy_gradient import Steps, masked_mean
from beliefrl.nets.episodes import EpisodeGrid
from beliefrl.nets.features import Features
from beliefrl.nets.layers import MLP, parameter, relu
from beliefrl.settings.values import Fraction, NonNegative, Positive, Width

_UPDATES, _BATCH = 4, 256


@dataclass(frozen=True, kw_only=True)
class BonusConfig:
    kind: Literal["none", "curiosity", "bebold"] = "none"
    """`curiosity` pays for the decoders' errors; `bebold` for a step to a less known state."""
    weight: NonNegative = 1.0
    """What an episode with a typical bonus at every step earns, in units of the largest reward."""
    final_weight: Fraction = 0.0
    """The weight falls linearly to this fraction of its start."""
    raw_units: bool = False
    """Add the weight times the bonus as it is to each reward as it is."""
    episodic: bool = True
    """Scale curiosity by the distance to the episode's earlier states; pay BeBold only once."""
    state_error: NonNegative = 1.0
    """Curiosity's weight on the error in the next state."""
    action_error: NonNegative = 0.0
    """Curiosity's weight on the error in the action."""
    reward_error: NonNegative = 0.0
    """Curiosity's weight on the error in the reward."""
    resolution: Positive = 0.5
    """For BeBold, real numbers in one cell this many standard deviations wide are the same."""
    layers: tuple[Width, ...] = (64, 32)
    """Layers of the random network that states are compared by."""
    learning_rate: Positive = 1e-3
    """Adam's step size for the network that BeBold trains to imitate it."""

    @property
    def error_weights(self) -> dict[str, float]:
        named = {
            "state": self.state_error,
            "action": self.action_error,
            "reward": self.reward_error,
        }
        return {name: x for name, x in named.items() if x and self.kind == "curiosity"}


class Bonus(NamedTuple):
    random: MLP
    predictor: MLP | None
    adam: AdamState | None
    largest_reward: Float[Array, ""]

    @staticmethod
    def create(rng: np.random.Generator, config: BonusConfig, inputs: int) -> "Bonus":
        random, predictor, adam = MLP(rng, [inputs, *config.layers], relu), None, None
        if config.kind == "bebold":
            predictor = MLP(rng, [inputs, *config.layers[:1], config.layers[-1]], relu, 0.1)
            adam = adam_state({"novelty": predictor})
        return Bonus(random, predictor, adam, parameter(np.zeros(())))

    def novelty(self, state: Float[Array, "*batch state"]) -> Float[Array, "*batch"]:
        """N(o) = |f(o) - f*(o)|, which falls as states like o are seen (Burda et al., 2019)."""
        assert self.predictor is not None
        return jnp.sqrt(((self.predictor(state) - self.random(state)) ** 2).sum(axis=-1) + 1e-12)


def bebold(
    config: BonusConfig, bonus: Bonus, features: Features, trials: Trials, spec: Spec
) -> Steps:
    """max(N(o') - N(o) / 2, 0), at the first sight of o' in an episode."""
    sides = (trials.steps.observation, trials.steps.next_observation)
    before, after = (bonus.novelty(features.state(x)) for x in sides)
    gain = jnp.maximum(after - before / 2, 0)
    if not config.episodic:
        return gain
    before, after = (_hashes(config, features, x) for x in sides)
    return gain * _least_so_far(lambda new, old: 1.0 * (new != old), before, after, trials, spec)


def curiosity(
    config: BonusConfig,
    errors: Mapping[str, Steps],
    keys: tuple[Float[Array, "trial time key"], Float[Array, "trial time key"]],
    trials: Trials,
    spec: Spec,
) -> Steps:
    """The weighted errors, times the distance from the next state's key to the nearest so far.

    `keys` are of the state before each step and after it.
    """
    error = jnp.stack([x * errors[name] for name, x in config.error_weights.items()]).sum(axis=0)
    if not config.episodic:
        return error
    squared = _least_so_far(lambda new, old: ((new - old) ** 2).sum(axis=-1), *keys, trials, spec)
    # A Gaussian's loss can be negative.
    return jnp.maximum(error, 0) * jnp.sqrt(squared)


def with_bonus(
    config: BonusConfig, bonus: Bonus, earned: Steps, trials: Trials, spec: Spec, progress: Array
) -> tuple[Bonus, Steps, Metrics]:
    """The rewards that PPO learns from."""
    reward, earned = trials.steps.reward, jnp.where(trials.valid, earned, 0)
    largest = jnp.maximum(bonus.largest_reward, jnp.abs(reward).max())
    paid = config.weight * (1 - progress * (1 - config.final_weight)) * earned
    if not config.raw_units:
        reward /= jnp.where(largest > 0, largest, 1)
        paid /= spec.max_episode_steps * (masked_mean(earned, earned > 0) + 1e-12)
    metrics = {
        "bonus/return": paid.sum(axis=1).mean(),
        "bonus/paying_steps": masked_mean(1.0 * (earned > 0), trials.valid),
    }
    return bonus._replace(largest_reward=largest), reward + paid, metrics


def familiarise(
    config: BonusConfig, bonus: Bonus, features: Features, trials: Trials, key: PRNGKeyArray
) -> tuple[Bonus, Metrics]:
    """Train BeBold's predictor on the batch's states."""
    if bonus.predictor is None or bonus.adam is None:
        return bonus, {}
    seen = trials.steps.next_observation.reshape(trials.valid.size, -1)
    shares = trials.valid.ravel() / trials.valid.sum()
    batches = seen[jax.random.choice(key, len(seen), (_UPDATES, _BATCH), p=shares)]

    def loss(parts: dict[str, Any], batch: Array) -> tuple[Array, Metrics]:
        mean = bonus._replace(predictor=parts["novelty"]).novelty(features.state(batch)).mean()
        return mean, {"loss/novelty": mean}

    parts, adam, metrics = descend(
        loss, {"novelty": bonus.predictor}, bonus.adam, batches, config.learning_rate, None
    )
    return bonus._replace(predictor=parts["novelty"], adam=adam), metrics


def _hashes(config: BonusConfig, features: Features, observation: Array) -> UInt32[Array, "..."]:
    real = np.array(features.observation_categories) == 0
    cells = jnp.floor(features.observation_moments.standardise(observation) / config.resolution)
    codes = jnp.where(real[None, None], cells, observation).astype(jnp.int32).astype(jnp.uint32)
    factors = np.random.default_rng(0).integers(2**32, size=len(real), dtype=np.uint32) | 1
    return (codes * factors[None, None]).sum(axis=-1)


def _least_so_far(
    distance: Callable[[Array, Array], Array],
    before: Array,
    after: Array,
    trials: Trials,
    spec: Spec,
) -> Steps:
    """The least distance from what follows each step to all that its episode has acted in."""

    def of_trial(before: Array, after: Array, ends: Bool[Array, " time"], valid: Array) -> Array:
        grid = EpisodeGrid.of(ends, valid, spec.episodes_per_trial, spec.max_episode_steps)
        pairs = distance(grid.split(after)[:, :, None], grid.split(before)[:, None])
        so_far = np.tri(pairs.shape[-1], dtype=bool)[None]
        return grid.join(pairs.min(axis=-1, where=so_far, initial=jnp.inf))

    return jax.vmap(of_trial)(before, after, trials.steps.episode_end, trials.valid)
