"""What is judged from logs, on loops whose dither, dead time and signals are known."""

import dataclasses

import numpy as np
import pytest
from log_samples import CORRIDOR_HEADER, corridor_rows, loop_logs, read, save

from beliefrl.logs.advice import advise
from beliefrl.logs.config import DataConfig
from beliefrl.logs.fitting import infer_spec
from beliefrl.logs.support import measure

BOUNDS = DataConfig(action_low=(-5,), action_high=(5,))


def judged(logs, function=measure, config=BOUNDS):
    return function(logs, infer_spec(logs, config))


@pytest.mark.parametrize("dither", [0.01, 0.05])
def test_it_finds_the_dither_and_the_part_of_each_signal(dither):
    support = judged(loop_logs(dither))
    assert support.variation[0] == pytest.approx(dither, rel=0.15)
    assert (support.replayed, support.derived, support.lags) == ((1,), (2,), 8)
    assert support.alike and not support.late_actions


def test_the_lags_cover_a_long_dead_time():
    assert judged(loop_logs(0.05, delay=12, gains=(0.1, 0.1))).lags == 16


@pytest.mark.parametrize(
    "controller",
    [
        {},
        {"gains": (0.3, 1.5)},
        {"law": lambda error: np.tanh(3 * error) * abs(error) ** 0.5},
        {"law": lambda error: 4.5 * np.sign(error)},
    ],
    ids=["fixed", "tuned for each unit", "nonlinear", "on and off"],
)
def test_no_kind_of_controller_passes_for_a_dither(controller):
    advice = judged(loop_logs(0, **controller), advise, DataConfig())
    assert advice.one_controller and not advice.improves
    assert "improvement.dither" not in advice.for_hindsight
    assert "about 5% of the range" in " ".join(advice.reasons)
    assert ("different controllers" in " ".join(advice.reasons)) == ("gains" in controller)


def changing_logs(change, order=range(10)):
    """The 40 units' logs stand for 4 tasks of 10 episodes."""
    stage = np.tile(order, 4) / 9
    logs = loop_logs(0.05 if change == "drift" else 0.1 - 0.08 * stage, units=40, steps=100)
    trend = np.repeat(stage, 100) * (change != "less dither")
    reward = np.float32(trend + np.random.default_rng(0).normal(size=4000))
    tasks = {"episode_task": np.arange(40) // 10, "tasks": list("abcd"), "held_out": stage[:4] < 0}
    return dataclasses.replace(logs, steps=logs.steps._replace(reward=reward), facts={}, **tasks)


@pytest.mark.parametrize("change", ["learning", "drift", "less dither"])
def test_a_controller_that_learned_is_not_taken_for_a_fixed_one_with_a_dither(change):
    assert judged(changing_logs(change), advise).one_controller == (change != "learning")


@pytest.mark.parametrize("change", ["learning", "drift", "less dither"])
def test_a_learner_s_shuffled_episodes_draw_a_caution(change):
    advice = judged(changing_logs(change, [4, 7, 0, 9, 2, 5, 8, 1, 6, 3]), advise)
    assert advice.one_controller
    assert ("out of order" in str(advice.reasons)) == (change == "learning")


def test_the_noise_of_an_action_s_sensor_is_no_dither():
    logs = loop_logs(0)
    logs.steps.action[:, 0] += np.random.default_rng(2).normal(0, 0.1, len(logs.steps.action))
    advice = judged(logs, advise)
    assert not advice.improves and "no signal answers to that" in advice.reasons[0]


def test_limits_that_are_only_the_logged_extremes_are_named():
    logs = loop_logs(0)
    assert "--data.action-low" in str(judged(logs, advise, DataConfig()).reasons)
    assert "--data.action-low" not in str(judged(logs, advise).reasons)


def test_actions_that_were_logged_a_row_late_are_noticed():
    logs = loop_logs(0.01)
    logs.steps.action[1:] = logs.steps.action[:-1]
    assert "--data.action-row next" in judged(logs, advise).reasons[1]


@pytest.mark.parametrize("slip", [0, 0.5])
def test_tasks_that_differ_in_their_rewards_borrow_with_learned_ones(tmp_path, slip):
    logs = read(save(tmp_path / "a.csv", corridor_rows(slip=slip), CORRIDOR_HEADER))
    advice = advise(logs, infer_spec(logs, DataConfig()))
    assert not advice.one_controller and advice.for_borel == {"mixing.rewards": "learned"}


def test_tasks_that_differ_in_their_dynamics_borrow_nothing(tmp_path):
    rows = corridor_rows(slip=0.6)
    for row in rows:
        row[3] *= -1 if row[0] == "left" else 1
    logs = read(save(tmp_path / "a.csv", rows, CORRIDOR_HEADER))
    advice = advise(logs, infer_spec(logs, DataConfig()))
    assert not advice.for_borel and "differ in their dynamics" in advice.reasons[1]


def compressed(column, deadband):
    """In place, as a historian holds a value until it has moved."""
    for row in range(1, len(column)):
        if abs(column[row] - column[row - 1]) < deadband:
            column[row] = column[row - 1]


@pytest.mark.parametrize("dither", [0, 0.05])
def test_a_historian_s_deadband_is_no_dither_and_does_not_hide_one(dither):
    logs = loop_logs(dither)
    compressed(logs.steps.action[:, 0], 0.1 if dither else 0.3)
    advice = judged(logs, advise)
    assert advice.improves == bool(dither)
    assert ("compression" in advice.reasons[0]) == (not dither)


def test_a_compressed_signal_is_named():
    logs = dataclasses.replace(loop_logs(0.05), names={"obs": ["level", "wanted", "error"]})
    assert "repeats exactly" not in str(judged(logs, advise).reasons)
    compressed(logs.steps.observation[:, 0], 0.15)
    assert "level often repeats exactly" in str(judged(logs, advise).reasons)
