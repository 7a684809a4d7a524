"""Playing recorded trials again, one after another on one environment, as a user's loop would."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from beliefrl.envs.host.episodes import Player, alike
from beliefrl.envs.host.seeding import Seeding, is_one_env
from beliefrl.envs.host.simulator import Simulator, Stepped, Ticket
from beliefrl.envs.spaces import structured, vector_to_action
from beliefrl.envs.spec import Spec


class Recorded(NamedTuple):
    """One trial, without its padding."""

    ticket: Ticket
    actions: Float[np.ndarray, "time action"]
    next_observations: Float[np.ndarray, "time observation"]
    rewards: Float[np.ndarray, " time"]
    labels: Float[np.ndarray, "time 2 label"] | None


def first_difference(
    simulator: Simulator, spec: Spec, seeding: Seeding, trials: Sequence[Recorded]
) -> str | None:
    """Says where a trial came out otherwise. The environment lives on while its task can."""
    if not is_one_env(simulator.family):
        # Another task needs another environment, so one trial is repeated to age one.
        half = sorted(trials[: (len(trials) + 1) // 2], key=lambda trial: trial.ticket.task)
        trials = [*half, *half[-1:] * (len(trials) // 2)]
    for trial in trials:
        same_task = [x.task for x in simulator.tickets] == [trial.ticket.task]
        simulator.draw([trial.ticket])
        simulator.begin(spec, seeding, same_tasks=same_task)
        if part := _differing_part(simulator, trial):
            return f"{part} of the trial with seed {trial.ticket.seed}"
    return None


def differs_with_age(
    simulator: Simulator, spec: Spec, seeding: Seeding, trials: Sequence[Recorded]
) -> str | None:
    """The same actions on an environment that is never seeded again, and on one that just was."""
    if not simulator.spares:
        player = Player(simulator, seeding, simulator.tasks[0])
        simulator.spares = [player.build(), player.build(), player]
        player.play(simulator.spares[0], 0, ())
    old, young, player = simulator.spares
    for trial in trials:
        actions = vector_to_action(spec.action_space, trial.actions[: spec.max_episode_steps])
        one, other = ([structured(spec.action_space, x) for x in actions.copy()] for _ in range(2))
        player.play(young, 0, ())
        if not player.play(old, None, one).like(player.play(young, None, other)):
            return "a later episode without a seed"
    return None


def _differing_part(simulator: Simulator, trial: Recorded) -> str | None:
    outcomes = []
    for action in trial.actions:
        outcomes.append(simulator.step(action[None])[0])
        if not outcomes[-1][-1]:
            break
    again = Stepped.view(np.array(outcomes))
    if len(outcomes) < len(trial.actions) or again.going_on[-1]:
        return "the length"
    if not alike(again.next_observation, trial.next_observations):
        return "the observations"
    if not alike(again.reward, trial.rewards):
        return "the rewards"
    labels = simulator.labels(len(outcomes))
    if labels is not None and trial.labels is not None and not alike(labels[0], trial.labels):
        return "the labels"
    return None
