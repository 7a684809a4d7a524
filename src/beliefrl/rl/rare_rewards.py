"""Help with exploring while rewards are rare, which switches itself off once they are not."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from beliefrl.core.method import Metrics
from beliefrl.core.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.nets.layers import Module, parameter
from beliefrl.nets.normaliser import Normaliser
from beliefrl.rl.bonus import BonusConfig, IntrinsicReward, cell_hashes
from beliefrl.rl.policy_gradient import Steps, masked_mean

_CELLS, _PLACES, _NEW_PLACES = 4096, 64, 8
_RARE, _COMMON, _SMOOTHING = 0.25, 0.5, 0.2
_ENOUGH_BY_CHANCE, _FIRST_BATCHES = 0.2, 3
_STEP_SHARE, _NEAR, _STAY = 0.1, 0.03, 30


class RareRewardBonus(Module):
    """A count-based bonus until a reward is found, and then one for being near rewarded states.

    A trial is eventful if any of its rewards is not the usual one, or an episode of it terminates
    early. The bonus fades as the share of those rises from a quarter to a half, and never returns.
    Where a half holds in the first batch, it pays nothing at all. It also ends if a fifth holds
    over the first few: chance then finds enough, and it would only hold the agent at easy rewards.
    """

    need: Float[Array, ""]
    """The factor on the bonus, which only falls, from 1 to 0."""
    eventful: Float[Array, ""]
    """The recent share of eventful trials."""
    batches: Float[Array, ""]
    largest_reward: Float[Array, ""]
    visits: Float[Array, " cell"]
    places: Float[Array, "place observation"]
    """The latest observations that came with more than the usual reward."""
    found: Float[Array, ""]
    fined: Float[Array, ""]
    """1 once a reward was below the usual. New states may then be just what to avoid."""
    config: BonusConfig = eqx.field(static=True)
    spec: Spec = eqx.field(static=True)

    def __init__(self, config: BonusConfig, spec: Spec) -> None:
        self.config, self.spec, self.visits = config, spec, parameter(np.zeros(_CELLS))
        self.places = parameter(np.zeros((_PLACES, len(spec.observation_categories))))
        starts = (parameter(np.zeros(())) for _ in range(5))
        self.eventful, self.batches, self.largest_reward, self.found, self.fined = starts
        self.need = parameter(np.ones(()))

    @property
    def unit(self) -> Float[Array, ""]:
        return jnp.where(self.largest_reward > 0, self.largest_reward, 1)

    def intrinsic_reward(
        self,
        normaliser: Normaliser,
        trials: Trials,
        progress: ArrayLike,
        key: PRNGKeyArray,
        surprise: Any = None,
    ) -> tuple[Self, IntrinsicReward, Metrics]:
        updated = self.after(normaliser, trials)
        paid = updated.paid(normaliser, trials, progress)
        return updated, paid, {"bonus/need": updated.need}

    def after(self, normaliser: Normaliser, trials: Trials) -> Self:
        """The statistics after a new batch of trials."""
        return jax.lax.cond(self.need > 0, lambda: self._after(normaliser, trials), lambda: self)

    def paid(self, normaliser: Normaliser, trials: Trials, progress: ArrayLike) -> IntrinsicReward:
        # It also ends with the run, so that the last agent serves the real reward alone.
        weight = self.config.weight * jnp.minimum(self.need, 4 * (1 - jnp.asarray(progress)))
        earned = jax.lax.cond(
            weight > 0,
            lambda: jnp.where(trials.valid, self._earned(normaliser, trials), 0),
            lambda: jnp.zeros(trials.valid.shape),
        )
        return IntrinsicReward(self.unit, weight * earned)

    def _after(self, normaliser: Normaliser, trials: Trials) -> Self:
        steps, valid = trials.steps, trials.valid
        usual = jnp.nanmedian(jnp.where(valid, steps.reward, jnp.nan))
        unusual = valid & (steps.reward != usual)
        share = (unusual | self._ends_early(trials)).any(axis=1).mean()
        batches = self.batches + 1
        rate = jnp.where(batches <= _FIRST_BATCHES, 1 / batches, _SMOOTHING)
        eventful = self.eventful + rate * (share - self.eventful)
        need = jnp.clip((_COMMON - eventful) / (_COMMON - _RARE), 0, self.need)
        needless = (batches == _FIRST_BATCHES) & (eventful >= _ENOUGH_BY_CHANCE)
        pays = unusual & (steps.reward > usual)
        # The first paying step of a few trials, so that one long stay does not fill the list.
        rows = jnp.nonzero(pays.any(axis=1), size=_NEW_PLACES, fill_value=-1)[0]
        spots = jnp.where(rows < 0, _PLACES, (self.found + jnp.arange(_NEW_PLACES)) % _PLACES)
        seen = steps.next_observation[rows, pays.argmax(axis=1)[rows]]
        return self.replace(
            need=jnp.where(needless, 0, need),
            batches=batches,
            eventful=eventful,
            largest_reward=jnp.maximum(self.largest_reward, jnp.abs(steps.reward).max()),
            visits=self.visits.at[self._cells(normaliser, trials)].add(1.0 * valid),
            places=self.places.at[spots.astype(int)].set(seen, mode="drop"),
            found=self.found + (rows >= 0).sum(),
            fined=jnp.maximum(self.fined, (unusual & ~pays).any()),
        )

    def _ends_early(self, trials: Trials) -> Bool[Array, "trial time"]:
        """Terminations. They count only with a reward, as they otherwise change no return."""
        steps = trials.steps
        return steps.terminated & (steps.reward != 0) & (self.spec.max_episode_steps > 1)

    def _earned(self, normaliser: Normaliser, trials: Trials) -> Steps:
        novelty = jax.lax.rsqrt(1 + self.visits[self._cells(normaliser, trials)])
        novelty /= masked_mean(novelty, trials.valid)
        here, there = map(normaliser.state, (trials.steps.next_observation, self.places))
        squared = (here**2).sum(-1)[..., None] - 2 * here @ there.T + (there**2).sum(-1)[None, None]
        known = (jnp.arange(_PLACES) < self.found)[None, None]
        distance = jnp.sqrt(jnp.maximum(squared.min(axis=-1, where=known, initial=1e6), 0))
        earned = jnp.where(self.found > 0, -jnp.log(distance + _NEAR), novelty * (1 - self.fined))
        # An episode that terminates is paid as if it stayed there. Hovering beside a goal would
        # otherwise beat reaching it.
        stays = jnp.where(trials.steps.terminated, min(self.spec.max_episode_steps, _STAY), 1)
        return _STEP_SHARE * stays * (earned - masked_mean(earned, trials.valid))

    def _cells(self, normaliser: Normaliser, trials: Trials) -> Array:
        hashes = cell_hashes(normaliser, trials.steps.next_observation, self.config.resolution)
        return (hashes >> 20).astype(int)
