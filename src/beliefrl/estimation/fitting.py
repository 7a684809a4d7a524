"""Fitting the task model to trials whose tasks are known."""

from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from beliefrl.compiling import compile_program
from beliefrl.core.trials import Transition
from beliefrl.estimation.model import TaskModel, model_inputs
from beliefrl.estimation.prediction import Prediction
from beliefrl.estimation.readout import COMPONENTS, LOG_SCALES
from beliefrl.nets.layers import parameter
from beliefrl.nets.normaliser import Normaliser
from beliefrl.rl.optimiser import Adam, adam_state, descend

_BATCH_STEPS, _LEAST_BATCH, _JUDGED = 1024, 8, 384
_ROUND, _RATE, _ORTHOGONAL, _EARLY = 25, 4e-3, 1.5, 1.3


class Targets(NamedTuple):
    """The training targets for each task. The real parameters' outputs come first."""

    ranks: Float[Any, "*task real"]
    choices: Float[Any, "*task option"]
    """One-hot for each discrete parameter."""


class Priors(NamedTuple):
    log_chances: Float[Array, " option"]
    groups: Float[Array, "option discrete"]
    """1 where an option belongs to a parameter."""


def fit(
    model: TaskModel,
    scales: Normaliser,
    data: tuple[Transition, Bool[np.ndarray, "trial time"], Int[np.ndarray, "trial time+1"]],
    targets: Targets,
    priors: Priors,
    updates: int,
    rng: np.random.Generator,
) -> TaskModel:
    """`data` has the steps, which of them are valid, and the row of `targets` at each time."""
    (count, length), rounds = data[1].shape, -(-updates // _ROUND)
    size = max(_LEAST_BATCH, _BATCH_STEPS // length)
    order = np.concatenate(
        [rng.permutation(count) for _ in range(1 + rounds * _ROUND * size // count)]
    )
    # Neighbouring steps teach much the same, so only some are judged, and more early ones.
    judged, parts = min(length + 1, max(4, _JUDGED // size)), {"model": model}
    state = adam_state(parts)
    for index, rows in enumerate(order[: rounds * _ROUND * size].reshape(rounds, _ROUND, size)):
        steps, valid, which = jax.tree.map(itemgetter(rows), data)
        shares = ((np.arange(judged) + rng.random((*rows.shape, judged))) / judged) ** _EARLY
        times = (shares * (valid.sum(axis=-1, keepdims=True) + 1)).astype(np.int32)
        rate = np.float32(_RATE * min(1, 1.5 * (1 - (index + 0.5) / rounds)))
        true = jax.tree.map(itemgetter(np.take_along_axis(which, times, axis=-1)), targets)
        # One round ahead at most, or the batches of all rounds would pile up.
        jax.block_until_ready(parts)
        parts, state = _round()(parts, state, scales, priors, (steps, valid, true, times), rate)
    return jax.tree.map(_halved, parts["model"])


def _halved(weights: Array) -> Array:
    """Rounds matrices to float16, to fit a microcontroller. Calibration comes after this."""
    if weights.ndim < 2:
        return weights
    rounded = np.asarray(weights).astype(np.float16)
    return parameter(np.where(np.abs(rounded) < np.finfo(np.float16).tiny, 0, rounded))


@cache
def _round() -> Any:
    """A compiled round of updates. Its shapes ignore the number of trials, so it caches well."""

    def descended(parts: Any, state: Any, scales: Any, priors: Any, batches: Any, rate: Any) -> Any:
        def loss(parts: Any, batch: Any) -> Any:
            total = _loss(parts["model"], scales, priors, *batch)
            return total, {"loss": total}

        return descend(loss, parts, state, batches, Adam(rate, 1.0, 0.9, _ORTHOGONAL))[:2]

    return compile_program(descended)


def _loss(
    model: TaskModel,
    scales: Normaliser,
    priors: Priors,
    steps: Transition,
    valid: Bool[Array, "trial time"],
    targets: Targets,
    times: Int[Array, "trial some"],
) -> Float[Array, ""]:
    seen, x = model_inputs(scales, steps)
    rows = jnp.arange(len(valid))[:, None]
    kept = model.at(x, times)
    seen = jax.tree.map(lambda leaf: leaf[rows, times], seen)
    summary = model.summary(kept)
    predicted = model.next_step(kept, summary, seen)
    followed = times < valid.sum(axis=1, keepdims=True)
    of_steps = Prediction(scales, predicted, seen).loss()
    of_task = _task_loss(model.task(summary), targets, priors)
    return jnp.where(followed, of_steps, 0).mean() + of_task.mean()


def _task_loss(outputs: Float[Array, "trial time _"], targets: Targets, priors: Priors) -> Array:
    """The negative log likelihood of the true task."""
    real, discrete = targets.ranks.shape[-1], priors.groups.shape[-1]
    size, total = real * 3 * COMPONENTS, jnp.zeros(outputs.shape[:2])
    if real:
        by_part = outputs[..., :size].reshape(*outputs.shape[:2], real, 3, COMPONENTS)
        logits, means, log_scales = by_part.transpose(3, 4, 2, 0, 1)
        log_scales = jnp.clip(log_scales, *LOG_SCALES)
        far = jnp.abs(targets.ranks.transpose(2, 0, 1)[None] - means) * jnp.exp(-log_scales)
        each = logits - far - 2 * jnp.log(1 + jnp.exp(-far)) - log_scales
        total += (_log_sum(logits) - _log_sum(each)).sum(axis=0)
    if discrete:
        logits = jnp.clip(outputs[..., size:] + priors.log_chances[None, None], -40, 40)
        total += jnp.log(jnp.exp(logits) @ priors.groups).sum(axis=-1)
        total -= (logits * targets.choices).sum(axis=-1)
    return total / max(1, real + discrete) ** 0.5


def _log_sum(x: Array) -> Array:
    top = jax.lax.stop_gradient(x.max(axis=0))
    return top + jnp.log(jnp.exp(x - top[None]).sum(axis=0))
