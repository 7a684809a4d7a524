"""Refusing settings that cannot fit in memory, before that memory is touched."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jaxtyping import PyTree

from beliefrl.compiling import compile_program
from beliefrl.core.method import HeedsLimits, KeepsTrials, RunConfig, Update
from beliefrl.core.randomness import Stream, generator
from beliefrl.envs.spec import Spec
from beliefrl.errors import TrainingError, UsageError
from beliefrl.machine import total_memory
from beliefrl.rl.replay import Replays
from beliefrl.training.setup import Setup

_REMEDY = "Lower run.trials_per_iteration, the size of the buffer or the length of a trial."
# Below this many inputs and outputs, an update's own arrays are small beside the batch.
_WIDE = 4096
_FAILED_ALLOCATION = ("RESOURCE_EXHAUSTED", "Out of memory", "Unable to allocate", "bad_alloc")


def require_room_for_batch(spec: Spec, run: RunConfig, learns_on_it: bool = True) -> int:
    """Returns the least bytes that a batch takes. Networks read a discrete entry as one-hot."""
    observations, actions = spec.observation_categories, spec.action_categories
    # An update holds about five more copies of the observations, normalised and differenced.
    copies = 7 if learns_on_it else 2
    numbers = (
        copies * len(observations) + len(actions) + 64 + 2 * sum(observations) + 3 * sum(actions)
    )
    needed = 4 * numbers * run.trials_per_iteration * spec.trial_steps
    _require(needed, _remedy(spec))
    return needed


def initial_state(setup: Setup) -> PyTree:
    spec = setup.record.spec
    needed = require_room_for_batch(spec, setup.config.run, not isinstance(setup.learner, Replays))
    try:
        with out_of_memory_explained(spec):
            state = setup.learner.init(rng := generator(setup.record.seed, Stream.INIT))
            if setup.limits and isinstance(setup.learner, HeedsLimits):
                state = setup.learner.under_limits(state, rng)
    except (MemoryError, OverflowError, TrainingError):
        raise UsageError(_too_large(spec)) from None
    # Saving holds a second copy of the state.
    _require(needed := needed + 2 * _bytes(state), _remedy(spec))
    if isinstance(setup.learner, KeepsTrials):
        # Its buffers start one step long, and may have to grow to the time limit.
        each_step = _bytes(setup.learner.lengthened(state, 2)) - _bytes(state)
        _require(needed + 2 * each_step * (spec.trial_steps - 1), _remedy(spec))
    if isinstance(setup.learner, Replays):
        rows, size = setup.learner.replay_size
        remedy = f"The replay has {rows:,} rows of {size:,} bytes. Lower replay.rows."
        _require(needed + rows * size, remedy)
    return state


def require_room_for_update(setup: Setup, update: Update, state: PyTree, trials: Any) -> None:
    """Asks the compiler, which takes as long as compiling does, and so only for wide spaces."""
    spec = setup.record.spec
    wide = sum(x or 1 for x in (*spec.observation_categories, *spec.action_categories)) > _WIDE
    if wide and not isinstance(setup.learner, Replays) and jax.default_backend() == "cpu":
        program: Any = compile_program(update)
        scratch = program.lower(state, trials, jax.random.key(0)).compile().memory_analysis()
        _require(scratch.temp_size_in_bytes + _bytes((state, trials)), _remedy(spec))


@contextmanager
def out_of_memory_explained(spec: Spec) -> Iterator[None]:
    """Turns a failed allocation, which no estimate foresaw, into advice."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not any(words in str(error) for words in _FAILED_ALLOCATION):
            raise
        raise TrainingError(_too_large(spec)) from None


def _too_large(spec: Spec) -> str:
    return f"These settings need more memory than there is. {_remedy(spec)}"


def _require(needed: int, remedy: str) -> None:
    if needed > (total := total_memory()):
        raise UsageError(
            f"These settings need at least {needed / 1e9:,.1f} GB of memory, and this process can "
            f"have {total / 1e9:.1f} GB. {remedy}"
        )


def _remedy(spec: Spec) -> str:
    values = {"observation": spec.observation_categories, "action": spec.action_categories}
    wide = [
        f"The {name} space has {sum(counts):,} discrete values, and the networks a unit for each; "
        "split it into a MultiDiscrete of smaller entries, or use a Box."
        for name, counts in values.items()
        if max(counts, default=0) > _WIDE
    ]
    return " ".join([*wide, _REMEDY])


def _bytes(tree: PyTree) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
