"""Intrinsic rewards, which an agent learns from but never sees or is scored on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt32

from beliefrl.core.method import Metrics
from beliefrl.core.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.nets.layers import MLP, Module, parameter, relu
from beliefrl.nets.normaliser import Normaliser
from beliefrl.rl.episodes import EpisodeGrid
from beliefrl.rl.optimiser import Adam, AdamState, Params, adam_state, annealed, descend
from beliefrl.rl.policy_gradient import Steps, masked_mean
from beliefrl.settings.values import Fraction, NonNegative, Positive, Rare, Width

_UPDATES, _BATCH = 4, 256


@dataclass(frozen=True, kw_only=True)
class BonusConfig:
    kind: Literal["none", "rare", "curiosity", "bebold"] = "none"
    """An intrinsic reward: `rare` acts only while rewards are rare, `curiosity` pays for the
    decoders' errors, and `bebold` for a step to a newer state."""
    weight: NonNegative = 1.0
    """What an episode with a typical bonus at every step earns, in units of the largest reward."""
    final_weight: Rare[Fraction] = 0.0
    """The weight falls linearly to this fraction of its start."""
    raw_units: Rare[bool] = False
    """Add the weight times the bonus as it is to each reward as it is."""
    episodic: Rare[bool] = True
    """Scale curiosity by the distance to the episode's earlier states; pay BeBold only once."""
    state_error: Rare[NonNegative] = 1.0
    """Curiosity's weight on the error in the next state."""
    action_error: Rare[NonNegative] = 0.0
    """Curiosity's weight on the error in the action."""
    reward_error: Rare[NonNegative] = 0.0
    """Curiosity's weight on the error in the reward."""
    resolution: Rare[Positive] = 0.5
    """Real numbers in one cell this many standard deviations wide count as the same state."""
    layers: Rare[tuple[Width, ...]] = (64, 32)
    """Layers of the random network that states are compared by."""
    learning_rate: Rare[Positive] = 1e-3
    """Adam's step size for the network that BeBold trains to imitate it."""

    @property
    def error_weights(self) -> dict[str, float]:
        named = {
            "state": self.state_error,
            "action": self.action_error,
            "reward": self.reward_error,
        }
        return {name: x for name, x in named.items() if x and self.kind == "curiosity"}

    def check(self, predicted: set[str]) -> None:
        """`predicted` is what the agent's decoders predict."""
        if not self.layers:
            raise UsageError("bonus.layers needs at least one entry.")
        if self.kind == "curiosity" and not predicted:
            raise UsageError(
                "Curiosity needs a belief model, whose errors it pays for. Use bonus.kind = bebold."
            )
        if self.kind == "curiosity" and not self.error_weights:
            raise UsageError("Curiosity has no error to pay for. Set bonus.state_error above 0.")
        if unmet := self.error_weights.keys() - predicted:
            raise UsageError(
                f"Curiosity pays for errors in the {min(unmet)}, which no decoder predicts. Turn "
                f"one on (decoder.*, or lookahead.targets), or set bonus.{min(unmet)}_error to 0."
            )


class Surprise(NamedTuple):
    """An agent's prediction errors, from which the curiosity bonus is computed."""

    errors: Mapping[str, Steps]
    """Each decoder's loss on each step, under the belief before it."""
    key_of: Callable[[Array], Array] | None = None
    """Embeds states for measuring distances; by default a random network does that."""


class IntrinsicReward(NamedTuple):
    """An agent with a bonus learns from reward / unit + bonus."""

    unit: Float[Array, ""]
    bonus: Steps

    def added_to(self, trials: Trials) -> Trials:
        reward = trials.steps.reward / self.unit + self.bonus
        return trials._replace(steps=trials.steps._replace(reward=reward))


class Bonus(Module):
    """BIMRL's bonus for sparse rewards: curiosity, or BeBold (Zhang et al., 2020).

    BeBold measures novelty by random network distillation (RND; Burda et al., 2019).
    """

    random: MLP
    predictor: MLP | None
    adam: AdamState | None
    largest_reward: Float[Array, ""]
    config: BonusConfig = eqx.field(static=True)
    spec: Spec = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, config: BonusConfig, spec: Spec, inputs: int
    ) -> None:
        self.config, self.spec, self.largest_reward = config, spec, parameter(np.zeros(()))
        self.random = MLP(rng, [inputs, *config.layers], relu)
        self.predictor = None
        self.adam = None
        if config.kind == "bebold":
            self.predictor = MLP(rng, [inputs, *config.layers[:1], config.layers[-1]], relu, 0.1)
            self.adam = adam_state(self.predictor)

    @property
    def unit(self) -> Float[Array, ""]:
        scaled = (self.largest_reward > 0) & (not self.config.raw_units)
        return jnp.where(scaled, self.largest_reward, 1)

    def intrinsic_reward(
        self,
        normaliser: Normaliser,
        trials: Trials,
        progress: ArrayLike,
        key: PRNGKeyArray,
        surprise: Surprise | None = None,
    ) -> tuple[Self, IntrinsicReward, Metrics]:
        """(updated networks, each step's bonus, metrics). Only curiosity takes a `surprise`."""
        config = self.config
        if surprise is None:
            earned = self.bebold(normaliser, trials)
            updated, losses = self.update_rnd(normaliser, trials, key)
        else:
            earned, updated, losses = self.curiosity(normaliser, trials, surprise), self, {}
        earned = jnp.where(trials.valid, earned, 0)
        paid = annealed(config.weight, config.final_weight, progress) * earned
        if not config.raw_units:
            paid /= self.spec.max_episode_steps * (masked_mean(earned, earned > 0) + 1e-12)
        largest = jnp.maximum(self.largest_reward, jnp.abs(trials.steps.reward).max())
        updated = updated.replace(largest_reward=largest)
        metrics = {
            "bonus/return": paid.sum(axis=1).mean(),
            "bonus/paying_steps": masked_mean(1.0 * (earned > 0), trials.valid),
        }
        return updated, IntrinsicReward(updated.unit, paid), metrics | losses

    def novelty(self, state: Float[Array, "*batch state"]) -> Float[Array, "*batch"]:
        """N(o) = |f(o) - f*(o)|, which falls as states like o are seen."""
        assert self.predictor is not None
        return jnp.sqrt(((self.predictor(state) - self.random(state)) ** 2).sum(axis=-1) + 1e-12)

    def bebold(self, normaliser: Normaliser, trials: Trials) -> Steps:
        """max(N(o') - N(o) / 2, 0), at the first sight of o' in an episode."""
        sides = (trials.steps.observation, trials.steps.next_observation)
        before, after = (self.novelty(normaliser.state(x)) for x in sides)
        gain = jnp.maximum(after - before / 2, 0)
        if not self.config.episodic:
            return gain
        hashes = [cell_hashes(normaliser, x, self.config.resolution) for x in sides]
        return gain * self._least_so_far(lambda new, old: 1.0 * (new != old), hashes, trials)

    def curiosity(self, normaliser: Normaliser, trials: Trials, surprise: Surprise) -> Steps:
        """The weighted errors, times the distance from the next state to the nearest so far."""
        weighted = [x * surprise.errors[name] for name, x in self.config.error_weights.items()]
        error = jnp.stack(weighted).sum(axis=0)
        if not self.config.episodic:
            return error
        sides = (trials.steps.observation, trials.steps.next_observation)
        keys = [(surprise.key_of or self.random)(normaliser.state(x)) for x in sides]
        squared = self._least_so_far(lambda new, old: ((new - old) ** 2).sum(-1), keys, trials)
        # A Gaussian's loss can be negative.
        return jnp.maximum(error, 0) * jnp.sqrt(squared)

    def update_rnd(
        self, normaliser: Normaliser, trials: Trials, key: PRNGKeyArray
    ) -> tuple[Self, Metrics]:
        """Train the predictor on the batch's states."""
        assert self.adam is not None
        seen = trials.steps.next_observation.reshape(trials.valid.size, -1)
        shares = trials.valid.ravel() / trials.valid.sum()
        batches = seen[jax.random.choice(key, len(seen), (_UPDATES, _BATCH), p=shares)]

        def loss(params: Params, batch: Array) -> tuple[Array, Metrics]:
            mean = self.replace(predictor=params["novelty"]).novelty(normaliser.state(batch)).mean()
            return mean, {"loss/novelty": mean}

        params, options = {"novelty": self.predictor}, Adam(self.config.learning_rate)
        params, adam, metrics = descend(loss, params, self.adam, batches, options)
        return self.replace(predictor=params["novelty"], adam=adam), metrics

    def _least_so_far(
        self, distance: Callable[[Array, Array], Array], sides: list[Array], trials: Trials
    ) -> Steps:
        """The least distance from each step's next state to the earlier states of its episode."""

        def of_trial(before: Array, after: Array, ends: Array, valid: Array) -> Array:
            grid = EpisodeGrid.of(ends, valid, self.spec)
            pairs = distance(grid.split(after)[:, :, None], grid.split(before)[:, None])
            so_far = np.tri(pairs.shape[-1], dtype=bool)[None]
            return grid.join(pairs.min(axis=-1, where=so_far, initial=jnp.inf))

        return jax.vmap(of_trial)(sides[0], sides[1], trials.steps.episode_end, trials.valid)


def cell_hashes(
    normaliser: Normaliser, observation: Float[Array, "trial time size"], resolution: float
) -> UInt32[Array, "trial time"]:
    """A hash of each observation, with real entries binned at `resolution` standard deviations."""
    real = np.array(normaliser.observation_categories) == 0
    cells = normaliser.observation_moments.standardise(observation) / resolution
    codes = jnp.where(real[None, None], jnp.floor(cells), observation)
    factors = np.random.default_rng(0).integers(2**32, size=len(real), dtype=np.uint32) | 1
    return (codes.astype(jnp.int32).astype(jnp.uint32) * factors[None, None]).sum(axis=-1)
