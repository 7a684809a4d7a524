"""Local losses and the value gap, as estimates during training. Only `certify` gives limits."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from beliefrl.core.method import Metrics
from beliefrl.distillation.controller import Choice, Code
from beliefrl.distillation.objective import Objective
from beliefrl.distillation.paths import Paths
from beliefrl.distillation.relaxations import bernoulli_log_prob, logistic
from beliefrl.rl.policy_gradient import masked_mean

_DISCOUNT, _ROLLOUTS = 0.99, 8


def local_errors(
    objective: Objective,
    student: Any,
    visited: Paths,
    codes: Bool[Array, "trial place code"],
    key: PRNGKeyArray,
) -> Metrics:
    """Local losses and the value gap of the student's networks, in the environment's units."""
    size, moved = codes.shape[-1], ~visited.is_reset[:, :-1].ravel()
    code, following = (1.0 * x.reshape(-1, size) for x in (codes[:, :-1], codes[:, 1:]))
    choice = _chosen(student, code)
    logits = student.model["transition"].logits(objective.context(code, choice), following)
    paid = _paid(objective, student, code, choice, following)
    places = visited.reward.shape[1]
    starts = jnp.repeat(1.0 * codes[:, 0], _ROLLOUTS, axis=0)
    latent = _imagined_returns(objective, student, starts, places, key).reshape(-1, _ROLLOUTS)
    real = visited.reward @ _DISCOUNT ** jnp.arange(places)
    return {
        "model/transition_loss": masked_mean(
            1 - jnp.exp(bernoulli_log_prob(following, logits)), moved
        ),
        "model/reward_loss": masked_mean(jnp.abs(paid - visited.reward[:, :-1].ravel()), moved),
        "model/value_gap": jnp.abs(real - latent.mean(axis=1)).mean(),
    }


def _imagined_returns(
    objective: Objective, student: Any, starts: Code, places: int, key: PRNGKeyArray
) -> Float[Array, " batch"]:
    reset = objective.blueprint.label_bits - 1

    def step(carry: Any, noise: Array) -> Any:
        code, going = carry
        choice = _chosen(student, code)
        context = objective.context(code, choice)
        following = student.model["transition"].sample(context, noise, lambda x: 1.0 * (x > 0))[0]
        reward = going * _paid(objective, student, code, choice, following)
        return (following, going * (1 - following[:, reset])), reward

    noise = logistic(jax.random.uniform(key, (places, 1, *starts.shape)))
    rewards = jax.lax.scan(step, (starts, jnp.ones(len(starts))), noise)[1]
    return _DISCOUNT ** jnp.arange(places) @ rewards


def _chosen(student: Any, code: Code) -> Choice:
    blueprint = student.blueprint
    return jax.vmap(student.choose)(blueprint.visible(code)) * blueprint.acts(code)[:, None]


def _paid(
    objective: Objective, student: Any, code: Code, choice: Choice, following: Code
) -> Float[Array, " batch"]:
    context = objective.reward_context(code, choice, following)
    return student.blueprint.acts(code) * objective.expected_reward(student, context)
