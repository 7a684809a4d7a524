"""The labels along each trial of any controller."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from beliefrl.collection.states import States
from beliefrl.compiling import compile_program
from beliefrl.core.collector import Collector
from beliefrl.core.trials import Trials, loosely_padded
from beliefrl.envs.labelling import Labeller
from beliefrl.verify.labels import END, RESET, LabelSource, checked_labels, read_labels


class LabelReader:
    """Evaluates labels along trials. It makes the collector call the label function, if any."""

    def __init__(self, source: LabelSource, collector: Collector, states: States) -> None:
        (labels, self.function), space = read_labels(source), collector.spec.observation_space
        self.labels, self.warnings = checked_labels(labels, self.function, space, *states[0])
        if self.function is not None:
            collector.label_with(Labeller(self.function, tuple(self.labels.function_names)))
        self._spec = collector.spec
        self._expressions = compile_program(
            jax.vmap(jax.vmap(lambda seen, reward: labels.of_expressions(space, seen, reward, jnp)))
        )

    def __call__(self, trials: Trials) -> dict[str, Bool[np.ndarray, " trial"]]:
        """Whether each of the user's labels ever holds in each trial."""
        paths: dict[str, Any] = self.paths(trials)
        return {name: x.any(axis=1) for name, x in paths.items() if name not in (END, RESET)}

    def paths(self, trials: Trials) -> dict[str, Bool[np.ndarray, "trial place"]]:
        """Each label in each state of a trial, then in a reset state with the last one's labels."""
        padded: Any = loosely_padded(trials, max(self._spec.trial_steps, trials.valid.shape[1]))
        steps, valid, ends = padded.steps, padded.valid, padded.steps.episode_end & padded.valid
        # An episode's first state has a reward of 0.
        before = [*self._expressions(steps.observation, 0 * steps.reward)]
        after = [*self._expressions(steps.next_observation, steps.reward)]
        if self.labels.function_names:
            called = np.moveaxis(np.asarray(padded.info["labels"]) > 0, (2, 3), (0, 1))
            before, after = [*before, *called[0]], [*after, *called[1]]
        first = valid & np.pad(ends[:, :-1], ((0, 0), (1, 0)), constant_values=True)
        places = np.arange(valid.shape[1]) + np.cumsum(ends, axis=1) - ends
        lengths = (valid.sum(axis=1) + ends.sum(axis=1))[:, None]
        every = np.arange(lengths.max() + 1)[None]

        def along(starts: Any, following: Any) -> Any:
            path = np.zeros((len(valid), every.size), bool)
            path[first.nonzero()[0], places[first]] = np.reshape(starts, valid.shape)[first]
            path[valid.nonzero()[0], places[valid] + 1] = np.reshape(following, valid.shape)[valid]
            return path

        last = np.minimum(every, lengths - 1)
        own = (np.take_along_axis(along(*x), last, axis=1) for x in zip(before, after, strict=True))
        found = dict(zip(self.labels.names, own, strict=False))
        return found | {END: along(np.zeros_like(ends), ends), RESET: every >= lengths}
