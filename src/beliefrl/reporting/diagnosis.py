"""Why a run may be failing, in plain words."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from beliefrl.agents.ppo_policy import PPOPolicy
from beliefrl.compiling import compile_program
from beliefrl.core.policy import Percept, Policy
from beliefrl.core.trials import Transition
from beliefrl.evaluation.relapse import relapse
from beliefrl.evaluation.results import is_below_random
from beliefrl.reporting.source import RunData

# The entropy of a Gaussian with a standard deviation of 0.05.
_GAUSSIAN_ENTROPY = math.log(0.05 * math.sqrt(2 * math.pi * math.e))


def diagnose(run: RunData) -> Iterator[tuple[str, str]]:
    """(symptom, what it means and what to try)"""
    returns = run.metrics.get("train/return", run.metrics.get("logs/return", np.zeros(0)))
    if len(returns) > 1 and np.ptp(returns) <= 1e-6 * np.abs(returns).max():
        yield (
            "No reward seen",
            "Every batch of training had the same return, so there was nothing to learn from. Make "
            "the reward easier to find: start nearer the goal, or pay for getting closer.",
        )
    if run.evaluation and is_below_random(run.evaluation):
        yield (
            "It earns less than random actions",
            "Train for longer if the run was short. Otherwise run check-env on the simulator, and "
            "then lower the learning rate.",
        )
    if run.record.relies_on_last_return and (fall := relapse(run.metrics)):
        yield "An earlier agent was better", fall
    yield from _of_memory(run)
    if isinstance(run.policy, PPOPolicy):
        yield from _of_actions(run)


def _of_memory(run: RunData) -> Iterator[tuple[str, str]]:
    if run.policy.privileges or run.policy.without_history(run.policy.start()) is None:
        return
    if run.traits.images:
        # Its examples are single steps, from which no memory can be rebuilt.
        return
    valid = run.examples.valid
    replayed = compile_program(jax.vmap(_replayed, (None, 0)))(run.policy, run.examples.steps)
    actions, blind_actions, beliefs = jax.device_get(replayed)
    if beliefs is not None:
        moved = np.abs(beliefs.mean - beliefs.mean[:, :1]) / beliefs.std[:, :1]
        narrowed = np.abs(np.log(beliefs.std / beliefs.std[:, :1]))
        if np.maximum(moved, narrowed)[valid].max() < 0.25:
            yield (
                "The belief has collapsed to the prior",
                "It hardly moves during a trial. Run check-env to see whether the tasks differ, "
                "then lower belief.kl_weight.",
            )
    if np.minimum(np.abs(actions - blind_actions), 1)[valid].mean() < 0.02:
        yield (
            f"The policy ignores its {'memory' if beliefs is None else 'belief'}",
            "It acts the same when its history is erased. Either one behaviour suits all tasks, or "
            "it has not yet learned to adapt: compare it with memoryless, and train for longer.",
        )


def _replayed(policy: Policy, steps: Transition) -> Any:
    noise = jnp.zeros_like(policy.noise(jax.random.key(0), ()))

    def step(memory: Any, transition: Transition) -> Any:
        percept, blank = Percept(transition.observation), policy.without_history(memory)
        actions = [policy.act(which, percept, noise)[0] for which in (memory, blank)]
        return policy.observe(memory, transition), (*actions, policy.belief(memory))

    return jax.lax.scan(step, policy.start(), steps)[1]


def _of_actions(run: RunData) -> Iterator[tuple[str, str]]:
    counts = run.record.spec.action_categories
    # Entropy is meant to fall towards the end of a run, so only the first third counts.
    entropy = run.metrics.get("policy/entropy", np.zeros(0))
    early = run.metrics["frames"][: len(entropy)] <= run.record.settings["run.frames"] / 3
    least = 0.02 * np.log(counts).sum() if all(counts) else len(counts) * _GAUSSIAN_ENTROPY
    if (entropy[early] < least).any():
        yield (
            "Entropy collapsed",
            "The policy stopped exploring in the first third of the run. Unless it had solved the "
            "family by then, raise ppo.entropy_weight or lower ppo.learning_rate.",
        )
    if run.evaluation is None:
        # The examples then have the logged controller's actions.
        return
    spec, examples = run.record.spec, run.examples
    travel = np.abs(np.diff(examples.steps.action, axis=1))[examples.valid[:, 1:]]
    # Actions are in half ranges.
    share = travel.mean(axis=0).max() / 2 if len(travel) else 0
    if spec.continuing and spec.has_bounded_reals and share > 0.1:
        yield (
            "An action chatters",
            f"It moves by {share:.0%} of its range in a mean step, which wears an actuator. "
            "Charge for movement in the reward, or give policy.max_change.",
        )
    saturated = (np.abs(run.examples.steps.action[run.examples.valid]) == 1).mean()
    if not all(counts) and saturated > 0.9:
        yield (
            "Actions are saturated",
            f"{saturated:.0%} of them lie on a bound, where learning is slow. Unless full effort "
            "is best here, raise ppo.action_prior or widen the action space.",
        )
