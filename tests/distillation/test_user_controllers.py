"""Teachers with state: one for each trial."""

import copy
from contextlib import closing
from types import SimpleNamespace
from typing import ClassVar

import jax
import ledge
import numpy as np
import pytest
from helpers import Doors, request

import beliefrl
from beliefrl.distillation.teaching import plan_distillation

LABELS = {"left": "obs[0] < 0"}


class Integrator:
    """Goes right, and turns round when its rewards or its sum of places say so."""

    def new_task(self):
        self.total = 0.0

    def act(self, observation):
        return 1 + int(self.total % 3 < 1.5)

    def observe(self, next_observation, reward, episode_end):
        self.total += float(next_observation[0]) + 2 * reward + episode_end


class OnDoors(Integrator):
    def act(self, observation):
        return 2 * super().act(observation) - 3


def taught(env, teacher, count=16, labels=LABELS, **settings):
    settings |= {"run.workers": 0}
    with closing(
        setup := plan_distillation(env, teacher, labels, "imitation", "default", 0, settings)
    ):
        student = setup.learner.policy(setup.learner.init(np.random.default_rng(0)))
        # Twice, so that the second batch has used controllers.
        batches = [setup.source.play([(student, request(count, seed))], 1)[0] for seed in (0, 1)]
    return jax.device_get(batches[1]), setup


def advice_of(controller, trials):
    """By a plain loop over the same steps."""
    advice = np.zeros(trials.valid.shape)
    for row, time in np.argwhere(trials.valid):
        step = jax.tree.map(lambda leaf, at=(row, time): leaf[at], trials.steps)
        if not time:
            controller.new_task()
        advice[row, time] = controller.act(step.observation)
        executed = {"action": step.action[0]} if isinstance(controller, beliefrl.Agent) else {}
        controller.observe(step.next_observation, step.reward, step.episode_end, **executed)
    return advice[trials.valid]


@pytest.mark.parametrize(
    ("env", "teacher", "first"),
    [(ledge.family, Integrator, 1), (ledge.family, Integrator(), 1), (Doors(), OnDoors, -1)],
)
def test_each_trial_has_a_controller_of_its_own(env, teacher, first):
    trials, setup = taught(env, teacher, **{"env.episodes_per_trial": 2})
    expected = advice_of(teacher() if isinstance(teacher, type) else copy.copy(teacher), trials)
    np.testing.assert_array_equal(trials.extras[trials.valid][:, 0] + first, expected)
    assert len(set(expected)) == 2 and "does not get this teacher's memory" in setup.warnings[-1]


def test_an_export_and_a_loaded_agent_teach_as_they_act(tmp_path, tiny_run):
    export = beliefrl.export(tiny_run, out=tmp_path / "export")
    (export / "agent.py").write_text("raise SystemExit")
    for teacher in (export, beliefrl.load(tiny_run)):
        trials, _ = taught("gridworld", teacher, 4, None)
        expected = advice_of(beliefrl.load(tiny_run), trials)
        np.testing.assert_array_equal(trials.extras[trials.valid][:, 0], expected)


def test_a_run_that_cannot_pass_its_memory_on_teaches_as_a_controller(tmp_path):
    settings = {"run.frames": 100, "run.evaluations": 1, "steps.updates": 1, "run.workers": 0}
    given = {"teacher": ledge.teacher, "labels": LABELS, "config": settings}
    run = beliefrl.distill(ledge.family, out=tmp_path, progress=False, **given)
    trials, setup = taught(ledge.family, run)
    assert setup.record.distillation["teacher_fingerprint"]
    agent, first = beliefrl.load(run), trials.extras[:, 0, 0] + 1
    agent.new_task()
    assert set(first) == {agent.act([0.0])}


TOTAL = 0.0


def with_a_global(observation):
    global TOTAL
    TOTAL += 1
    return 1 + int(TOTAL % 2)


def with_a_default(observation, last=[0.0]):  # noqa: B006
    before, last[0] = last[0], observation[0]
    return 1 + int(before < observation[0])


def slowly(observation, total=[0.0]):  # noqa: B006
    total[0] += 1
    return 1 + int(total[0] > 500)


class InTheClass(Integrator):
    steps: ClassVar = {"count": 0}

    def new_task(self):
        self.total = self.steps["count"] = 0

    def act(self, observation):
        self.steps["count"] += 1
        return 1 + int(self.steps["count"] > 200)


class Called(Integrator):
    total = 0.0

    def action(self, observation):
        self.observe(observation, 1.0, False)
        return self.act(observation)


def in_a_closure():
    inner = Integrator()
    return SimpleNamespace(
        new_task=lambda: inner.new_task(),
        act=lambda x: inner.act(x),
        observe=lambda *x: inner.observe(*x),
    )


@pytest.mark.parametrize(
    ("teacher", "cause"),
    [
        (with_a_global, r"keeps state between calls \(TOTAL\)"),
        (with_a_default, "keeps state"),
        (Called().action, r"keeps state between calls \(self.total\)"),
        (slowly, "keeps state"),
        (InTheClass, "share their state"),
        (in_a_closure(), "share their state"),
        (SimpleNamespace(act=lambda observation: 1), "lacks new_task and observe"),
        (type("Needy", (Integrator,), {"__init__": lambda self, gain: None}), "needs no arguments"),
    ],
)
def test_state_that_trials_would_share_is_refused(teacher, cause):
    with pytest.raises(beliefrl.UsageError, match=cause):
        taught(ledge.family, teacher)


def test_chance_is_no_state_and_a_log_gets_only_a_warning():
    rng, calls = np.random.default_rng(0), []

    def teacher(observation):
        return 1 + int(rng.random() + np.random.random() < 1)

    assert not taught(ledge.family, teacher)[1].warnings
    assert "writes to calls" in taught(ledge.family, lambda x: calls.append(1) or 1)[1].warnings[0]


def test_copies_of_a_noisy_controller_draw_apart_and_repeat():
    class Noisy(Integrator):
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def act(self, observation):
            return self.rng.integers(1, 3)

        def observe(self, next_observation, reward, episode_end, action):
            assert action in (1, 2)

    one, again = (taught(ledge.family, Noisy())[0].extras[:, :2] for _ in range(2))
    assert len(np.unique(one, axis=0)) == 4 and (one == again).all()


def test_state_that_new_task_leaves_is_named():
    class Forgetful(Integrator):
        total = 0.0

        def new_task(self):
            pass

        def act(self, observation):
            return 1 + int(abs(self.total) > 1e4)

    assert "does not reset total" in taught(ledge.family, Forgetful)[1].warnings[0]
