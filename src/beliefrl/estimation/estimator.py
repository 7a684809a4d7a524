"""A fitted task model with its alarm, for one step at a time or for whole trials."""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.compiling import compile_program
from beliefrl.core.trials import Transition
from beliefrl.envs.spec import Spec
from beliefrl.estimation.alarm import Alarm, Signs, Valid, Watch
from beliefrl.estimation.model import Evidence, TaskModel, model_inputs
from beliefrl.estimation.prediction import Prediction, sign_count
from beliefrl.nets.normaliser import Normaliser

_CHUNK_STEPS = 8192
Memory = tuple[Evidence, Watch]


class Sizes(NamedTuple):
    outputs: int
    pools: int
    horizon: int
    fades: bool = False


class Replayed(NamedTuple):
    outputs: Float[np.ndarray, "trial time+1 output"]
    """Before each step, and after the last."""
    signs: Signs


class Estimator(NamedTuple):
    """Estimates the task and raises the alarm, from the steps alone."""

    scales: Normaliser
    model: TaskModel
    alarm: Alarm

    @staticmethod
    def create(rng: np.random.Generator, spec: Spec, sizes: Sizes) -> "Estimator":
        scales = Normaliser.for_family(spec)
        return Estimator(
            scales, TaskModel(rng, scales, *sizes), Alarm.blank(sign_count(scales, sizes.fades))
        )

    @property
    def fades(self) -> bool:
        """Whether it forgets, so as to follow a plant that runs on or changes."""
        return self.model.fading is not None

    def surprises(self, signs: Signs, valid: Valid) -> Float[np.ndarray, "trial time"]:
        return self.alarm.surprises(signs, valid, self.fades)

    def start(self) -> Memory:
        return self.model.start(), self.alarm.start()

    def observe(self, memory: Memory, transition: Transition) -> Memory:
        (kept, watch), model = memory, self.model
        seen, x = model_inputs(self.scales, transition)
        predicted = Prediction(self.scales, model.next_step(kept, model.summary(kept), seen), seen)
        return model.step(kept, x), self.alarm.step(
            watch, predicted.signs(transition, self.fades), self.fades
        )

    def read(self, memory: Memory) -> Float[Array, " 2+output"]:
        """The surprise, the steps seen, and the outputs about the task."""
        kept, watch = memory
        outputs = self.model.task(self.model.summary(kept))
        return jnp.concatenate([watch.surprise, kept.steps, outputs])

    def replay(self, steps: Transition) -> Replayed:
        """Runs on whole trials up to the horizon, in chunks of one shape that compile once."""
        count, length = steps.reward.shape
        shape, parts = (max(1, _CHUNK_STEPS // self.model.horizon), self.model.horizon), []
        for start in range(0, count, shape[0]):
            chunk = jax.tree.map(partial(_chunk, start, shape), steps)
            outputs, signs = jax.device_get(_replay()(self.scales, self.model, chunk))
            parts.append((outputs[:, : length + 1].copy(), signs[:, :length].copy()))
        return Replayed(*(np.concatenate(x)[:count] for x in zip(*parts, strict=True)))


def _chunk(start: int, shape: tuple[int, int], x: np.ndarray) -> np.ndarray:
    x = x[start : start + shape[0]]
    return np.pad(x, [(0, shape[0] - len(x)), (0, shape[1] - x.shape[1])] + [(0, 0)] * (x.ndim - 2))


@cache
def _replay() -> Any:
    def replayed(scales: Normaliser, model: TaskModel, steps: Transition) -> Any:
        seen, x = model_inputs(scales, steps)
        summary = model.summary(kept := model.unroll(x))
        before = jax.tree.map(lambda leaf: leaf[:, :-1], (kept, summary))
        predicted = Prediction(scales, model.next_step(before[0], before[1], seen), seen)
        return model.task(summary), predicted.signs(steps, model.fading is not None)

    return compile_program(replayed)
