"""What would have happened in a logged stretch, had the agent been acting (Buesing et al., 2019).

Each step is the logged one, plus the difference that the model predicts between the agent's
situation and the logged one. Set points, disturbances and noise so stay as they really were, and
the model's error shrinks to nothing as the agent's actions approach the logged ones.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from beliefrl.agents.imitation import without_noise
from beliefrl.agents.ppo_policy import PPOPolicy
from beliefrl.core.trials import Transition, Trials, swapped
from beliefrl.methods.hindsight.plant import Member, Plant

_FARTHEST = 8.0
"""The most that a replay may leave the log, in standard deviations, so that it stays finite."""
_STEEPEST = 0.3


class Stretches(NamedTuple):
    steps: Transition
    pasts: Float[Array, "trial time past lag"]
    valid: Bool[Array, "trial time"]

    @staticmethod
    def of(plant: Plant, trials: Trials, continuing: bool) -> "Stretches":
        """In a continuing job, the first `lags` steps serve only as the model's history."""
        whole = Stretches(trials.steps, plant.pasts(trials.steps), trials.valid)
        return jax.tree.map(lambda x: x[:, plant.config.lags * continuing :], whole)

    @property
    def size(self) -> Array:
        """The number of valid steps, or 1 if there are none."""
        return jnp.maximum(self.valid.sum(), 1)

    def mean(self, values: Float[Array, "trial time"]) -> Array:
        return values.sum(where=self.valid) / self.size


class Replayed(NamedTuple):
    steps: Transition
    excess: Float[Array, "trial time action"]
    """How far beyond their limits the policy wanted its actions."""


def replay(
    plant: Plant,
    member: Member,
    policy: PPOPolicy,
    logged: Stretches,
    key: PRNGKeyArray | None,
    mismatch: float = 0.0,
) -> Replayed:
    """A counterfactual rollout. Each unit's latent is sampled with a key, and else the mean."""
    fits = plant.fits(member, *logged)
    unit, payer = (fit.mean for fit in fits)
    gain, offset = (jnp.zeros_like(logged.steps.action[:, 0]),) * 2
    if key is not None:
        unit_key, actuator_key = jax.random.split(key)
        unit = fits[0].sample(jax.random.normal(unit_key, unit.shape))
        gain, offset = mismatch * jax.random.normal(actuator_key, (2, *gain.shape))
    spread = policy.normaliser.observation_moments.std[None]

    def change(steps: Transition, past: Array) -> Array:
        inputs = plant.dynamics_inputs(steps, past)
        return member.dynamics.predict(plant.dynamics_scales, inputs, unit)

    def pay(steps: Transition) -> Array:
        inputs = plant.reward_inputs(steps)
        return member.reward.predict(plant.reward_scales, inputs, payer)[..., 0]

    def step(carry: Any, at: Any) -> tuple[Any, Replayed]:
        (memory, apart, past), (real, expected, surplus) = carry, at
        seen = real.observation + apart
        action, wanted = without_noise(policy, memory, seen)
        sent, excess = _tamed(action), wanted - action
        # The mismatch fades towards the limits, which stay as they are.
        action = sent + (gain * sent + offset) * (1 - jnp.minimum(sent**2, 1))
        own = real._replace(
            observation=seen, action=action, next_observation=real.next_observation + apart
        )
        apart = apart + (change(own, past) - expected) @ plant.spreading
        apart = spread * _tamed(jnp.clip(apart / spread, -_FARTHEST, _FARTHEST))
        own = own._replace(next_observation=real.next_observation + apart)
        own = own._replace(reward=pay(own) + surplus)
        past = jnp.concatenate([plant.lag(own)[:, None], past[:, :-1]], axis=1)
        goes_on = ~real.episode_end[:, None]
        carry = (
            jax.vmap(policy.observe)(memory, own._replace(action=sent)),
            apart * goes_on,
            past * goes_on[..., None],
        )
        return carry, Replayed(own, excess)

    steps, pasts, valid = logged
    along = (steps, change(steps, pasts), steps.reward - pay(steps))
    memory = jax.vmap(lambda _: policy.start())(valid)
    start = memory, jnp.zeros_like(steps.observation[:, 0]), pasts[:, 0]
    return swapped(jax.lax.scan(step, start, swapped(along))[1])


@jax.custom_vjp
def _tamed(x: Array) -> Array:
    """The identity with a clipped gradient, since an unstable loop's grows without bound."""
    return x


_tamed.defvjp(lambda x: (x, None), lambda _, slope: (jnp.clip(slope, -_STEEPEST, _STEEPEST),))
