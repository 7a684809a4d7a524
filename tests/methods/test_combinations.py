"""Every method on every environment that `beliefrl list` shows."""

from contextlib import closing
from functools import cache

import jax
import numpy as np
import pytest

from beliefrl.core.method import KeepsTrials, RunConfig
from beliefrl.core.policy import Percept, privileged
from beliefrl.core.trials import blank_trials
from beliefrl.envs import registry
from beliefrl.errors import UsageError
from beliefrl.methods.registry import built_in
from beliefrl.training.setup import make_collector, plan

ENVS = [*registry.BUILT_IN, "metaworld:ML1/reach", "metaworld:ML10", "metaworld:ML45"]
ENVS += ["minigrid:MiniGrid-MemoryS7-v0", "gym:CartPole-v1"]
NEEDS = {
    "discrete actions": (lambda env, spec: all(spec.action_categories), "discrete"),
    "continuous actions": (lambda env, spec: not any(spec.action_categories), "continuous"),
    "images": (lambda env, spec: env in ("tour", "tour-v2", "pixel-pendulum"), "image"),
    "numbers as tasks": (lambda env, spec: spec.task_size > 0, "not numbers"),
}


@cache
def described(env, image_size):
    run = RunConfig(workers=0, image_size=image_size)
    with closing(make_collector(registry.find_env(env), run)) as collector:
        collector.references = dict
        return collector


def trace_an_iteration(setup):
    """Every phase's update on a batch that the policy could have played, without compiling."""
    learner, spec = setup.learner, setup.record.spec
    state = learner.init(np.random.default_rng(0))
    if isinstance(learner, KeepsTrials):
        state = learner.lengthened(state, spec.trial_steps)

    def iteration(state):
        policy, key = learner.policy(state), jax.random.key(0)
        blank = blank_trials(spec, 1)
        count = setup.config.run.trials_per_iteration
        trials = jax.tree.map(lambda x: jax.numpy.zeros((count, *x.shape[1:]), x.dtype), blank)

        def step(task, transition):
            percept = Percept(transition.observation, **privileged(policy, task, 0))
            memory = policy.observe(policy.start(), transition)
            return policy.act(memory, percept, policy.noise(key, ()))

        actions, extras = jax.vmap(jax.vmap(step, (None, 0)))(trials.task, trials.steps)
        assert actions.shape == trials.steps.action.shape
        info = {"imagined": trials.steps.reward, "virtual": trials.valid}
        info = info if getattr(state, "virtual", None) else {}
        trials = trials._replace(extras=extras, info=info)
        return [x.update(state, trials, key)[0] for x in learner.phases if x.until_frames]

    for after in jax.eval_shape(iteration, state):
        assert [x.shape for x in jax.tree.leaves(after)] == [
            np.shape(x) for x in jax.tree.leaves(state)
        ]


@pytest.mark.slow
@pytest.mark.parametrize("method", built_in())
@pytest.mark.parametrize("env", ENVS)
def test_it_fits_or_is_refused_for_the_reason_that_list_gives(env, method):
    definition = built_in()[method]
    spec, needs = described(env, RunConfig.image_size).spec, definition.summary.partition("[")[2]
    unmet = [word for need, (has, word) in NEEDS.items() if need in needs and not has(env, spec)]
    given = {"collectors": lambda family, run, masks: described(env, run.image_size)}
    given["logs_to_come"] = definition.from_logs
    if not unmet:
        trace_an_iteration(plan(method, env, "default", 0, {}, **given))
        return
    with pytest.raises(UsageError, match="|".join(unmet)):
        plan(method, env, "default", 0, {}, **given)
