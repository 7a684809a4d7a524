import numpy as np
import pytest

import beliefrl
from beliefrl.envs.host.checks import QUICK
from beliefrl.envs.registry import find_env

SIZES = {
    "cheetah-dir": 20,
    "cheetah-vel": 20,
    "ant-dir": 27,
    "ant-goal": 113,
    "ant-semicircle": 29,
    "walker": 17,
    "hopper": 11,
}


def robot(name, task=None):
    family = find_env(name).family()
    return family.make_env(
        family.sample_task(np.random.default_rng(0)) if task is None else np.array(task)
    )


def play(env, steps=30):
    env.reset(seed=0)
    actions = np.random.default_rng(0).uniform(-1, 1, (steps, *env.action_space.shape))
    return [env.step(action)[:3] for action in actions]


@pytest.mark.parametrize("name", SIZES)
def test_each_family_is_sound_and_a_reused_robot_equals_a_new_one(name, monkeypatch):
    monkeypatch.setattr("beliefrl.workflows.check.THOROUGH", QUICK)
    assert beliefrl.check_env(name, config={"run.workers": 0}).mistakes == ()
    used, task = robot(name), find_env(name).sample_task(np.random.default_rng(1))
    assert used.observation_space.shape == (SIZES[name],)
    play(used)
    used.set_task(task)
    np.testing.assert_equal(play(used), play(robot(name, task)))


@pytest.mark.parametrize(
    ("name", "task", "expected"),
    [
        ("cheetah-dir", [-1.0], lambda v, xy, a: -v[0] - 0.05 * a),
        ("cheetah-vel", [2.0], lambda v, xy, a: -abs(v[0] - 2) - 0.05 * a),
        ("ant-dir", [np.pi], lambda v, xy, a: -v[0] + 1 - 0.5 * a),
        ("ant-goal", [1.0, -2.0], lambda v, xy, a: -abs(xy[0] - 1) - abs(xy[1] + 2) - 0.1 * a),
        ("ant-semicircle", [0.1, 0.0], lambda v, xy, a: 1 - 0.1 * a),
        ("hopper", None, lambda v, xy, a: v[0] + 1 - 0.001 * a),
    ],
)
def test_rewards(name, task, expected):
    env = robot(name, task)
    env.reset(seed=0)
    before, action = env.data.qpos[:2].copy(), np.full(env.action_space.shape, 0.3)
    reward = env.step(action)[1]
    place = env.data.qpos[:2]
    assert env.data.time == pytest.approx(0.016 if name == "hopper" else 0.05)
    assert reward == pytest.approx(
        expected((place - before) / env.data.time, place, action @ action)
    )


def test_the_ant_feels_the_ground_and_the_hopper_falls():
    assert np.abs([observation[29:] for observation, _, _ in play(robot("ant-goal"))]).max() == 1
    assert any(ended for _, _, ended in play(robot("hopper"), 100))


def test_a_physics_task_scales_each_entry():
    env = robot("walker")
    env.set_task(np.full_like(env.task, 2))
    np.testing.assert_allclose(env.model.body_mass, 1.5**2 * env.nominal["body_mass"])
    np.testing.assert_allclose(env.model.dof_damping, 1.3**2 * env.nominal["dof_damping"])


def test_the_cheetah_has_its_published_mass_and_loads_quietly(capfd):
    assert robot("cheetah-vel").model.body_mass.sum() == pytest.approx(14)
    assert capfd.readouterr() == ("", "")
