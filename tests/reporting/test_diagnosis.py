import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import beliefrl
from beliefrl.reporting.diagnosis import diagnose
from beliefrl.reporting.source import RunData

BEST = {"run.default_agent": "best"}


def symptoms(run, **changes):
    return [name for name, _ in diagnose(dataclasses.replace(run, **changes))]


def scaled(run, where, factor):
    return eqx.tree_at(where, run.policy, replace_fn=lambda weight: factor * weight)


def test_a_reward_that_is_never_found_is_named_on_the_page(tmp_path):
    settings = {
        "run.frames": 600,
        "env.max_episode_steps": 3,
        "run.trials_per_iteration": 8,
        "run.evaluations": 1,
    }
    run = beliefrl.train(
        "memoryless", "semicircle", out=tmp_path / "run", config=settings, progress=False
    )
    assert "No reward seen" in beliefrl.report(run).read_text()
    data = RunData.read(run, None)
    assert symptoms(data) == ["No reward seen"]
    steps = data.examples.steps
    pinned = data.examples._replace(steps=steps._replace(action=jnp.sign(steps.action + 1e-9)))
    assert "Actions are saturated" in symptoms(data, examples=pinned)


@pytest.fixture(scope="module")
def grid(tiny_run):
    return RunData.read(tiny_run, None)


def test_a_frozen_belief_is_collapsed_and_so_ignored(grid):
    frozen = scaled(grid, lambda policy: policy.belief_model.posterior.head.weight, 0)
    assert symptoms(grid) == []
    assert symptoms(grid, policy=frozen) == [
        "The belief has collapsed to the prior",
        "The policy ignores its belief",
    ]


def test_a_policy_can_ignore_a_live_belief(grid):
    deaf = scaled(grid, lambda policy: policy.actor_critic.actor.layers[0].weight, 0)
    assert symptoms(grid, policy=deaf) == ["The policy ignores its belief"]


@pytest.mark.parametrize(("iteration", "expected"), [(5, ["Entropy collapsed"]), (35, [])])
def test_entropy_may_vanish_only_late(grid, iteration, expected):
    entropy = np.where(np.arange(40) < iteration, 1.0, 1e-3)
    assert symptoms(grid, metrics=grid.metrics | {"policy/entropy": entropy}) == expected


@pytest.mark.parametrize(("above", "expected"), [(0.1, True), (-0.1, False)])
def test_a_return_is_called_below_random_only_if_its_interval_is(grid, above, expected):
    references = {"random": grid.evaluation.interval[1] + above}
    found = symptoms(grid, evaluation=dataclasses.replace(grid.evaluation, references=references))
    assert ("It earns less than random actions" in found) == expected


@pytest.mark.parametrize(
    ("returns", "margin", "expected"),
    [
        ([-900, -280, -440], 100, True),
        ([-900, -280, -400], 100, False),
        ([-900, -440, -280], 0, False),
        ([-900, -280, -285], 0, False),
        ([-900, -280, -440], np.nan, False),
        ([np.nan] * 3, 0, False),
    ],
)
def test_a_relapse_is_a_fall_of_some_size_beyond_chance(grid, returns, margin, expected):
    returns = np.insert(np.array(returns, float), [0, 2, 3], np.nan)
    metrics = {"frames": np.arange(6.0), "eval/return": returns, "eval/high": returns + margin}
    assert symptoms(grid, metrics=metrics) == ["An earlier agent was better"] * expected
    for change in ({"limits": {"require": ["x"]}}, {"settings": grid.record.settings | BEST}):
        record = dataclasses.replace(grid.record, **change)
        assert symptoms(grid, metrics=metrics, record=record) == []
