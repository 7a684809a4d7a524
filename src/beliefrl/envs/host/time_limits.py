"""Finding the time limit of an environment that declares none, by playing until it truncates."""

import time

from beliefrl.envs.host.conventions import close_env, five_values, hinted_limit
from beliefrl.envs.host.masks import permitted
from beliefrl.envs.host.probe import random_actions
from beliefrl.envs.host.seeding import Seeding, build, start_trial
from beliefrl.envs.host.simulator import Simulator
from beliefrl.envs.spec import MOST_TRIAL_STEPS

_EPISODES, _SECONDS = 6, 5.0


def own_limit(simulator: Simulator) -> int | None:
    """The latest, if tasks differ. If it is too low, playing says so, and cuts nothing."""
    deadline, limits = time.monotonic() + _SECONDS, []
    for trial in range(len(simulator.tasks)):
        limit = _of_task(simulator, trial, deadline)
        limits += [limit] if limit else []
        if time.monotonic() > deadline:
            break
        if limit is None:
            return None
    return max(limits, default=None)


def _of_task(simulator: Simulator, trial: int, deadline: float) -> int | None:
    family, task = simulator.family, simulator.tasks[trial]
    simulator.at(trial, 0)
    env, cuts, lengths = build(family, task, 0), set(), []
    for episode in range(_EPISODES):
        observation, info = start_trial(family, env, task, episode, Seeding(own=True))
        for step, (action, _) in enumerate(random_actions(env, episode), 1):
            simulator.at(trial, step)
            action = permitted(env, action, observation, info)
            observation, _, terminated, truncated, info = five_values(env.step(action), False)
            if terminated or truncated or time.monotonic() > deadline or step > MOST_TRIAL_STEPS:
                break
        if not (terminated or truncated):
            break
        lengths.append(step)
        cuts |= {step} if truncated else set()
    hint = hinted_limit(env)
    close_env(env)
    if cuts:
        return max(cuts) if cuts == {max(lengths)} else None
    if len(lengths) < _EPISODES:
        return None
    if hint is not None and hint >= max(lengths):
        return hint
    return lengths[0] if len(set(lengths)) == 1 else None
