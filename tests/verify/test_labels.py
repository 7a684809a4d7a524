import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st

from beliefrl import UsageError
from beliefrl.envs.labelling import Labeller
from beliefrl.envs.spaces import observation_to_vector, vector_to_observation
from beliefrl.envs.spec import describe_observations
from beliefrl.verify.labels import read_labels, shipped_labels

SPACE = describe_observations(
    spaces.Dict(arm=spaces.Box(-9, 9, (2, 2)), mode=spaces.Discrete(3, start=-1))
)
OBSERVATION = {"arm": np.array([[1, -2], [0.5, 4]], np.float32), "mode": np.int64(-1)}
VECTOR = observation_to_vector(SPACE, OBSERVATION)


def values(source, space=SPACE, vector=VECTOR):
    labels = read_labels(source)[0]
    labels.check(space)
    with np.errstate(all="ignore"):
        found = labels.of_expressions(space, vector, np.float32(2), np)
    return dict(zip(labels.expressions, map(bool, found), strict=True))


def test_an_observation_comes_back_from_its_vector():
    np.testing.assert_equal(vector_to_observation(SPACE, VECTOR), OBSERVATION)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abs(obs['arm'][0, 1]) >= 2 and not obs['mode'] == 0", True),
        ("0 < observation['arm'][-1][0] < 0.5", False),
        ("sqrt(obs['arm'][1, 1]) + reward ** 3 / -4 == 0", True),
        ("(1 if obs['mode'] < 0 else 5) > max(cos(pi), clip(9, 0, 1))", False),
        ("obs[“mode”] ≤ −1 or false", True),
    ],
)
def test_expressions(text, expected):
    assert values({"x": text}) == {"x": expected}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"x": "__import__('os').getcwd() > 0"}, "not allowed"),
        ({"x": "open('f') > 0"}, "Unknown function 'open'"),
        ({"x": "obs.__class__ > 0"}, "not allowed"),
        ({"x": "9 ** 9 ** 9 > 0"}, "not allowed"),
        ({"x": "obs['arm'][2, 0] > 0"}, "there are 2 entries"),
        ({"x": "obs['leg'] > 0"}, "Unknown entry 'leg'"),
        ({"x": "obs['arm'] > 0"}, "several entries"),
        ({"x": "reward"}, "is a number"),
        ({"x": "reward >"}, "Write it like"),
        ({"x": "info['cost'] > 0"}, "Use a function"),
        ({"x": "y", "y": "x"}, "Unknown name 'y'"),
        ({"reset": "true"}, "taken"),
        ({"too hot": "true"}, "letters, digits"),
        ({"define": {"x": "1"}, "labels": {"x": "true"}}, "twice"),
        ({"lables": {"x": "true"}}, "Did you mean 'labels'"),
        ({"x": "true", "reward_range": [1, 0]}, "the lowest and then"),
        ({}, "from 1 to"),
    ],
)
def test_bad_labels_are_refused(table, cause):
    with pytest.raises(UsageError, match=cause):
        values(table)


@given(
    st.lists(st.sampled_from([*"()[]<-*/,.1'x\0", "obs", "'arm'", "not ", "min", " if ", "1e99"]))
)
@example(["1"])
def test_any_text_is_a_label_or_refused(pieces):
    try:
        found = values({"x": "".join(pieces) + " > 0"})
    except UsageError:
        assert pieces != ["1"]
    else:
        assert found["x"] in (True, False)


def test_a_file_as_windows_saves_it(tmp_path):
    text = 'reward_range = [0, 1]\r\n[define]\r\nr = "reward"\r\n[labels]\r\npaid = "r > 1"\r\n'
    (file := tmp_path / "labels.toml").write_bytes(text.encode("utf-16"))
    assert values(file) == {"paid": True}


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda o, r, i: [True], "must return"),
        (lambda o, r, i: {"x": 0.5}, "true or false"),
        (lambda o, r, i: {"y" if r else "x": True}, "every label"),
        (lambda o: {}, "called with"),
    ],
)
def test_bad_label_functions_are_refused(function, cause):
    with pytest.raises(UsageError, match=cause):
        Labeller.discover(function, 0, {})(0, 1.0, {})


def test_no_label_is_true_in_a_first_state_by_an_invented_value():
    def labels(observation, reward, info):
        return {"far": info["distance"] > 1, "up": observation > 0, "unpaid": reward > -0.5}

    labeller = Labeller.discover(labels, 1, {})
    assert labeller.at_start(1, {}) == [False, True, True]
    assert labeller.true_for_no_reward(1, {}) == ["unpaid"]
    expressions = read_labels({"a": "reward == 0", "b": "obs['mode'] < 0", "c": "reward > 0"})[0]
    assert expressions.true_for_no_reward(SPACE, VECTOR) == ["a"]
    near = Labeller(lambda o, r, info: {"near": info["distance"] < 0.1}, ("near",))
    assert near.at_start(1, {"distance": 0}) == [True]
    with pytest.raises(UsageError, match=r"info.get\('distance'"):
        near.at_start(1, {})


def test_the_shipped_labels_fit_their_tasks_and_acrobots_goal_is_its_own():
    sizes = {"cartpole": 4, "mountain-car": 2, "acrobot": 6, "pendulum": 3, "lunar-lander": 8}
    boxes = {x: describe_observations(spaces.Box(-9, 9, (size,))) for x, size in sizes.items()}
    assert set(shipped_labels()) == {*sizes, "gridworld"}
    assert all(values(name, boxes[name], np.zeros(size, "f")) for name, size in sizes.items())
    env = gym.make("Acrobot-v1").unwrapped
    for env.state in np.random.default_rng(0).uniform(-3, 3, (30, 4)):
        assert values("acrobot", boxes["acrobot"], env._get_ob())["goal"] == env._terminal()
