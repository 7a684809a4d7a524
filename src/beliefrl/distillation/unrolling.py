"""The finite model that a student's transition and reward networks describe."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import sparse

from beliefrl.compiling import compile_program
from beliefrl.distillation.learner import Student
from beliefrl.distillation.objective import Objective
from beliefrl.distillation.relaxations import logistic
from beliefrl.errors import UsageError
from beliefrl.verify.finite import FiniteModel
from beliefrl.verify.latent import Codes, LatentModel, labels_of, packed, reset_after, unpacked

_ALL_DRAWS, _DRAWS_AT_ONCE, _REWARD_DRAWS = 2**22, 2**16, 4
_MOST_STATES = 2**17


def network_model(
    student: Student, objective: Objective, starts: Codes, reward_range: tuple[float, float]
) -> LatentModel:
    """The networks as a finite model, over the codes that can be reached from `starts`.

    The networks give every code some chance, so each row is the frequencies of a fixed number of
    draws. A certificate measures its losses against these rows, and so stays sound.
    """
    blueprint = objective.blueprint
    size, labels, choices = blueprint.code_bits, blueprint.label_bits, blueprint.choices
    draws = int(np.clip(_ALL_DRAWS // (choices << size - 1), 16, 4096))
    at_once = max(1, _DRAWS_AT_ONCE // (draws * choices))
    expand = compile_program(lambda *given: _expand(objective, draws, *given))
    found: list[tuple[np.ndarray, ...]] = []
    known = waiting = np.unique(starts)
    while len(waiting):
        following = []
        for part in np.split(waiting, range(at_once, len(waiting), at_once)):
            bits = unpacked(np.resize(part, at_once), size).astype(np.float32)
            drawn, rewards, chosen = (
                x[: len(part)] for x in jax.device_get(expand(student, bits, len(found)))
            )
            codes, own = packed(drawn), part[:, None, None]
            over = ((codes | own) >> labels - 1 & 1).astype(bool)
            following.append(np.where(over, reset_after(own, labels), codes))
            acts = part[:, None] >> labels - 2 & 3 == 0
            found.append((part, following[-1], acts * np.clip(rewards, *reward_range), chosen))
        waiting = np.setdiff1d(np.concatenate(following), known)
        if len(known := np.union1d(known, waiting)) > _MOST_STATES:
            raise UsageError(
                f"The networks reach over {_MOST_STATES:,} codes. Use --model counts, or distil "
                "with fewer bits."
            )
    codes, reached, rewards, chosen = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(codes)
    columns = np.searchsorted(known, reached[order].ravel()).astype(np.int32)
    entries = (np.full(len(columns), 1 / draws), columns, np.arange(0, len(columns) + 1, draws))
    decisions = FiniteModel(
        sparse.csr_array(entries, shape=(len(known) * choices, len(known))),
        rewards[order].ravel().astype(float),
        np.bincount(np.searchsorted(known, starts), minlength=len(known)) / len(starts),
        labels_of(known, blueprint.labels.names),
    )
    return LatentModel(
        decisions.under(chosen[order]), known, np.zeros_like(known), False, decisions
    )


def _expand(
    objective: Objective, draws: int, student: Student, codes: Float[Array, "code bit"], index: int
) -> tuple[Any, ...]:
    """For each code and choice, the next codes and the reward; and the controller's choice."""
    blueprint, count = objective.blueprint, len(codes)
    choices, size = blueprint.choices, blueprint.code_bits
    code = jnp.repeat(codes, choices, axis=0)
    ended = code[:, blueprint.label_bits - 2, None]
    choice = jnp.tile(jnp.eye(choices), (count, 1)) * (1 - ended)
    noise = logistic(jax.random.uniform(jax.random.key(index), (draws, len(code), size)))
    context = objective.context(code, choice)
    drawn = student.model["transition"].sample(context, noise, lambda x: 1.0 * (x > 0))
    paid = jax.vmap(objective.reward_context, (None, None, 0))(code, choice, drawn[:_REWARD_DRAWS])
    rewards = objective.expected_reward(student, paid).mean(axis=0)
    return (
        jnp.moveaxis(drawn > 0.5, 0, 1).reshape(count, choices, draws, size),
        rewards.reshape(count, choices),
        student.preferences(blueprint.visible(codes)).argmax(axis=-1),
    )
