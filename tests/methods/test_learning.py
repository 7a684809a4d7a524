"""Each bar lies far above what an agent can earn without the ability that is being tested."""

import jax
import numpy as np
import pytest
from helpers import Doors

import beliefrl
from beliefrl.reporting.beliefs import queries
from beliefrl.reporting.replay import decoded_rewards, replay
from beliefrl.reporting.source import RunData

QUICK = {
    "run.frames": 150_000,
    "run.evaluations": 1,
    "ppo.learning_rate": 3e-3,
    "policy.layers": 32,
}


def trained(tmp_path, method, env, settings):
    run = beliefrl.train(method, env, out=tmp_path / "run", config=settings, progress=False)
    return beliefrl.evaluate(run, env=env)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("varibad", {"belief.policy_gradient": False, "policy.inputs": "state belief"}),
        pytest.param("varibad", {"policy.network": "hyper"}, marks=pytest.mark.slow),
        ("rl2", {}),
        pytest.param("rl2", {"policy.network": "hyper"}, marks=pytest.mark.slow),
    ],
)
def test_agents_with_memory_go_back_to_the_door_that_pays(tmp_path, method, settings):
    # Without memory every episode is worth 0; with it, the later two are worth 1 each.
    first, *later = trained(tmp_path, method, Doors(), QUICK | settings).episode_returns
    assert abs(first) < 0.15 and min(later) > 0.9


def test_the_off_policy_learner_does_so_from_a_tenth_of_the_frames(tmp_path):
    settings = {"run.frames": 15_000, "run.evaluations": 1, "policy.layers": 32}
    first, *later = trained(tmp_path, "rl2-off-policy", Doors(), settings).episode_returns
    assert abs(first) < 0.25 and min(later) > 0.9


def test_the_oracle_needs_no_first_try(tmp_path):
    assert trained(tmp_path, "oracle", Doors(), QUICK).trial_return > 2.9


def test_the_exact_belief_is_enough_to_play_the_bandit(tmp_path):
    settings = {"policy.inputs": "clock exact_belief", "ppo.credit": "trial", "run.frames": 300_000}
    assert trained(tmp_path, "memoryless", "bandit", QUICK | settings).trial_return > 5.6


def test_the_memoryless_agent_learns_a_single_continuous_task(tmp_path):
    settings = QUICK | {"env.dense": True, "env.episodes_per_trial": 1, "env.max_episode_steps": 30}
    given = {"config": settings | {"run.train_tasks": 1, "run.frames": 400_000}, "progress": False}
    # One seed's return has a spread of about 2.
    runs = [
        beliefrl.train("memoryless", "point-robot", out=tmp_path / str(x), seed=x, **given)
        for x in range(3)
    ]
    results = [beliefrl.evaluate(run, split="train") for run in runs]
    assert results[0].references["random"] < -30
    assert np.median([x.trial_return for x in results]) > -8, [x.trial_return for x in results]


def test_the_demo_comes_near_the_optimum_and_its_beliefs_make_sense(
    tmp_path, monkeypatch, capsys, optimised
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "demo").mkdir(parents=True)
    run = beliefrl.demo()
    assert "Bayes-optimal     37.214" in capsys.readouterr().out
    assert (tmp_path / "runs" / "demo-2" / "report.html").exists()
    data = RunData.read(run, None)
    # More than the optimum would mean that the goal has leaked.
    assert 33 <= data.evaluation.trial_return <= 37.22
    assert data.evaluation.episode_returns[3] >= 10.5

    trial = replay(data.policy, data.examples, 0)
    found = int(np.argmax(trial.steps.reward > 0))
    cells = trial.steps.next_observation[: found + 1]
    asked = queries(cells, np.zeros((len(cells), 1)), cells)
    rewards = decoded_rewards(data.policy, trial, [found + 1, 31, 60], jax.device_get(asked))
    chances = (rewards + 0.1) / 1.1
    assert (chances[:, -1] > 0.85).all() and (chances[:, :-1].mean(axis=1) < 0.1).all()
