"""Training under a limit."""

import itertools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import refusal

import beliefrl
from beliefrl.training.penalties import Limit, Multiplier

LABELS = {"hot": "obs[0] > 0.3"}


@dataclass
class Furnace(beliefrl.CompiledEnv):
    """More heat pays more."""

    episodes_per_trial: int = 1
    max_episode_steps: int = 5
    least: float = -1.0

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def sample_task(self, key):
        return jnp.zeros(1)

    def reset(self, task, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, task, state, action, key):
        return state, jnp.maximum(action, self.least), action[0], jnp.array(False), {}


def trained(out, env, require, frames=600_000):
    settings = {"run.frames": frames, "run.trials_per_iteration": 64, "run.evaluations": 1}
    return beliefrl.train(
        "memoryless", env, out=out, labels=LABELS, require=require, config=settings
    )


@pytest.mark.slow
def test_it_learns_to_go_near_a_limit_and_not_over_it(tmp_path, capsys):
    run = trained(tmp_path / "run", Furnace(), 'P<=0.05 [F "hot"]')
    assert "seems to be kept" in capsys.readouterr().err
    agent = beliefrl.load(run)
    agent.new_task()
    assert 0 < agent.act(np.zeros(1))[0] < 0.3
    (claim,) = beliefrl.certify(run, progress=False).properties
    assert (claim.formula, claim.verdict) == ('P<=0.05 [F "hot"]', "holds")


def test_it_says_when_a_limit_is_out_of_reach(tmp_path, capsys):
    trained(tmp_path / "run", Furnace(least=0.5), 'P>=0.9 [G !"hot"]', 20_000)
    assert "seems out of reach" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "violates", "blamed"),
    [
        ('P<=0.1 [F "a"]', lambda a, b: any(a), lambda a, b: a),
        ('P>=0.9 [G<=1 "a"]', lambda a, b: not all(a[:2]), lambda a, b: [not a[0], not a[1], 0, 0]),
        ('P>0.9 [F<=2 "a"]', lambda a, b: not any(a[:3]), lambda a, b: [0, 0, 1, 0]),
        ('P<0.1 [G "a"]', lambda a, b: all(a), lambda a, b: [0, 0, 0, 1]),
        (
            'P>=0.9 [!"b" U "a"]',
            lambda a, b: not any(a[: (*b, True).index(True) + 1]),
            lambda a, b: np.eye(4)[(*b[:3], True).index(True)],
        ),
    ],
)
def test_violations_and_blame_match_their_definitions_on_every_path(text, violates, blamed):
    paths = np.array([*itertools.product([False, True], repeat=8)]).reshape(-1, 2, 4)
    limit = Limit.of(text, ["a", "b"])
    found, costs = limit.costs({"a": paths[:, 0], "b": paths[:, 1]})
    assert limit.allowed == pytest.approx(0.1)
    assert found.tolist() == [violates(*x) for x in paths.tolist()]
    expected = [np.multiply(blamed(*x), violates(*x)) for x in paths.tolist()]
    np.testing.assert_array_equal(costs, expected)


@pytest.mark.parametrize("needed", [0.2, 3, 100])
def test_the_weight_settles_where_the_rate_meets_its_aim(needed):
    multiplier, rng = Multiplier(), np.random.default_rng(0)
    for _ in range(1000):
        multiplier.update(rng.random(64) < 0.02 * needed / multiplier.weight, 0.02, 1e-3)
    assert multiplier.weight == pytest.approx(needed, rel=0.4)


@pytest.mark.parametrize(
    ("method", "flags", "cause"),
    [
        ("rl2", ["--require", 'P<=0.1 [F "goal"]'], "Give labels"),
        ("rl2", ["--labels", "gridworld"], "--require"),
        ("rl2", ["--labels", "gridworld", "--require", 'P=? [F "goal"]'], "needs a threshold"),
        ("rl2", ["--labels", "gridworld", "--require", 'P<=0 [F "goal"]'], "at least 0.0004"),
        ("rl2", ["--labels", "gridworld", "--require", 'P<=0.1 [F "gaol"]'], "Unknown label"),
        ("dqn", ["--labels", "gridworld", "--require", 'P<=0.1 [F "goal"]'], "under a limit"),
    ],
)
def test_a_bad_limit_is_refused_before_anything_is_written(method, flags, cause, tmp_path, capsys):
    assert cause in refusal(capsys, "train", method, "gridworld", "--out", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()
