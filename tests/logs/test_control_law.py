"""PIDs as they are commonly written are recovered from their logs, and act the same elsewhere."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import same
from log_samples import Lag, loop_logs

import beliefrl
from beliefrl.core.policy import Percept, as_teacher
from beliefrl.core.trials import Transition
from beliefrl.logs.config import DataConfig
from beliefrl.logs.control_law import recover
from beliefrl.logs.fitting import infer_spec
from beliefrl.methods.hindsight.law import KeptLaw

BOUNDS = DataConfig(action_low=(-5,), action_high=(5,))


class PID:
    def __init__(self, kind, p=2.5, i=0.4, d=0.0):
        self.kind, self.gains, self.integral, self.before = kind, (p, i, d), 0.0, None

    def __call__(self, error):
        p, i, d = self.gains
        slope = 0 if self.before is None else error - self.before
        wanted = p * error + d * slope + self.integral
        action, self.before = np.clip(wanted, -5, 5), error
        push = i * error * (action == wanted if self.kind == "conditional" else 1)
        self.integral += push + {"velocity": 1, "tracking": 0.2}.get(self.kind, 0) * (
            action - wanted
        )
        self.integral = np.clip(self.integral, -5, 5) if self.kind == "clamped" else self.integral
        return action


@pytest.mark.parametrize(
    "asked",
    [
        {"kind": "conditional"},
        {"kind": "velocity"},
        {"kind": "tracking", "d": 1.5},
        {"kind": "clamped", "p": 4, "i": 1.0},
        {"kind": "proportional", "i": 0},
    ],
    ids=lambda asked: asked["kind"],
)
def test_a_recovered_law_repeats_its_controller_on_other_units(asked):
    logs = loop_logs(0, units=4, law=PID(**asked))
    assert (abs(logs.steps.action) == 5).any()
    spec = infer_spec(logs, BOUNDS)
    learner = KeptLaw(law := recover(logs, spec), spec)
    policy = learner.policy(learner.init(None))
    plant, controller, no = Lag(8, seed=5, delay=2), PID(**asked), np.zeros(8, bool)
    memory, errors = jax.vmap(lambda _: policy.start())(no), []
    # The logs do not show where an integral began.
    start = np.reshape(law.gains, (-1, 3)).sum(axis=0) @ law.centre
    memory = memory._replace(integral=0 * memory.integral + start)
    act, observe = jax.jit(jax.vmap(policy.act)), jax.jit(jax.vmap(policy.observe))
    for _ in range(200):
        seen = np.float32(plant.seen())
        own, action = act(memory, Percept(seen), no)[0], controller(seen[:, 2])
        reward, errors = plant.step(action), [*errors, 5 * own[:, 0] - action]
        memory = observe(memory, Transition(seen, own, reward, plant.seen(), no, no))
    assert np.abs(errors).max() < 0.02


@pytest.mark.parametrize(
    "other", [{"gains": (0.3, 1.5)}, {"law": lambda error: 3 * np.tanh(error)}, {"dither": 0.003}]
)
def test_other_controllers_are_not_taken_for_one(other):
    logs = loop_logs(**{"dither": 0} | other)
    assert recover(logs, infer_spec(logs, BOUNDS)) is None


def test_a_rounded_table_of_a_pi_gives_that_pi_as_a_run_that_ships(tmp_path, capsys):
    logs = loop_logs(0, units=1, steps=4000, law=PID("conditional"))
    table = pd.DataFrame(np.c_[logs.steps[:2]], columns=["obs_0", "obs_1", "obs_2", "action"])
    table.round(3).to_csv(file := tmp_path / "a.csv", index_label="time")
    run = beliefrl.train("borel", data=file, reward="-abs(obs_2)", out=tmp_path / "run")
    assert "follow a PID's law" in capsys.readouterr().err
    assert run.finished and run.estimated_return is None and beliefrl.report(run).exists()
    beliefrl.export(run, out=tmp_path / "c", format="c")
    agent, plant, rewards = beliefrl.load(run), Lag(1), []
    agent.new_task()
    for _ in range(4000):
        rewards.append(plant.step(agent.act(plant.seen()[0])))
        agent.observe(plant.seen()[0])
    assert np.mean(rewards[50:]) == pytest.approx(logs.steps.reward[50:].mean(), rel=0.005)


def test_a_recovered_law_takes_over_a_running_loop_without_a_bump():
    logs = loop_logs(0, units=4, law=PID("velocity"))
    spec = infer_spec(logs, BOUNDS)
    policy = KeptLaw(recover(logs, spec), spec).init(None)["policy"]
    plant, controller, memory = Lag(1, seed=5), PID("velocity"), policy.start()
    controller.integral, errors = 1.0, []
    for _ in range(6):
        seen = np.float32(plant.seen()[0])
        own = 5 * policy.act(memory, Percept(seen, None, None), None)[0]
        plant.step(executed := controller(seen[2:]))
        errors.append(abs(own - executed)[0])
        memory = policy.observe(memory, Transition(seen, executed / 5, 0, seen, False, False))
    assert errors[0] > 0.5 and max(errors[1:]) < 0.02
    teacher, steps = (
        as_teacher(policy),
        [Transition(seen, x, 0, seen, False, False) for x in (0, 1)],
    )
    assert same(*(teacher.observe(memory, step) for step in steps))
