"""The families of published tables, and the default that they get."""

from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Scripted, request
from scipy import integrate, stats

import beliefrl
from beliefrl.core.method import RunConfig
from beliefrl.envs.compiled.key_door import KeyDoor
from beliefrl.envs.compiled.random_mdp import RandomMDP, Tables
from beliefrl.envs.registry import find_env
from beliefrl.methods.registry import find_method, preset_config
from beliefrl.settings.tree import flatten, override
from beliefrl.training.setup import make_collector
from beliefrl.workflows.check import EnvCheck
from benchmarks import classical


def test_a_random_mdp_steps_by_its_tables():
    task = Tables(jnp.tile(jnp.array([0.1, 0.6, 0.3]), (3, 2, 1)), jnp.arange(6.0).reshape(3, 2))
    keys = jax.random.split(jax.random.key(0), 20_000)
    step = jax.jit(jax.vmap(lambda key: RandomMDP(3, 2).step(task, 2, 1, key)[1:3]))
    states, rewards = map(np.asarray, step(keys))
    np.testing.assert_allclose(np.bincount(states) / len(keys), [0.1, 0.6, 0.3], atol=0.012)
    assert stats.kstest(rewards, stats.norm(5, 1).cdf).pvalue > 0.01


def test_the_mdps_oracle_earns_the_mean_of_the_best_reward_in_a_single_step():
    best = (
        1 + integrate.quad(lambda x: 5 * x * stats.norm.pdf(x) * stats.norm.cdf(x) ** 4, -9, 9)[0]
    )
    assert RandomMDP(max_episode_steps=1).references()["oracle"][0] == pytest.approx(best, abs=0.05)


def test_the_key_pays_once_the_door_needs_it_and_attempts_start_again():
    class OneRoom(KeyDoor):
        def sample_task(self, key):
            return jnp.array([[0, 0], [0, 2], [0, 1]])

    up, down, stay = 1, 3, 0
    actions = jnp.float32([up, up, stay, down, up, up, stay, stay, stay, up])[:, None]
    env = OneRoom(size=3, attempt_steps=5, max_episode_steps=10)
    steps = make_collector(env, RunConfig()).collect(Scripted(actions), request(1)).steps
    assert steps.reward[0].tolist() == [0, 1, 0, 1, 0, 1, 0, 0, 0, 0]
    assert steps.next_observation[0, :, 1].tolist() == [1, 2, 2, 0, 1, 2, 2, 2, 0, 1]
    assert steps.next_observation[0, :, 2].tolist() == [0, 1, 1, 0, 0, 1, 1, 1, 0, 0]


def test_the_key_doors_oracle_matches_a_count_over_every_room():
    def earned(start, key, door):
        first, second = (max(1, np.abs(x - y).sum()) for x, y in ((start, key), (key, door)))
        total = age = 0
        for _ in range(11):
            age += 1
            total += age in (first, first + second)
            age *= age not in (first + second, 3)
        return total

    expected = np.mean([earned(*np.reshape(x, (3, 2))) for x in np.ndindex(*[2] * 6)])
    assert KeyDoor(2, 3, 11).references()["oracle"][0] == pytest.approx(expected, abs=0.02)


def test_gittins_indices_match_the_published_table():
    # Gittins (1989), for a discount of 0.9: Beta(1, 1), Beta(2, 1) and Beta(1, 2).
    found = classical.gittins_indices(2, 0.9)[[0, 1, 0], [0, 0, 1]]
    np.testing.assert_allclose(found, [0.7029, 0.8001, 0.5001], atol=1.1e-3)


def test_popgym_is_found_by_either_name_and_a_trial_is_one_whole_episode():
    for name, steps in (("RepeatPreviousEasy", 51), ("popgym-ConcentrationEasy-v0", 104)):
        with closing(make_collector(find_env(f"popgym:{name}"), RunConfig(workers=0))) as found:
            assert (found.spec.trial_steps, found.warnings[1:]) == (steps, [])
    with pytest.raises(beliefrl.UsageError, match="CountRecallEasy"):
        find_env("popgym:CountRecalEasy").family()


def settings(env, preset="default", **changes):
    spec = make_collector(override(find_env(env), changes), RunConfig()).spec
    return flatten(preset_config(find_method("varibad"), preset, env, spec))


def test_a_large_bandit_and_the_preset_none_get_what_a_strangers_family_would():
    assert settings("bandit")["decoder.reward_heads"] == "action"
    assert settings("bandit", arms=10) == settings("bandit", "none", arms=10)
    assert settings("bandit", "none")["encoder.cell"] == "gru+keyed"
    assert settings("key-door")["encoder.cell"] == "linear+keyed"
    assert settings("wind", "none")["encoder.cell"] == "gru+pooled"


@pytest.mark.parametrize("env", ["gridworld", "random-mdp"])
def test_the_published_preset_keeps_the_policy_to_state_and_belief_on_any_family(env):
    found = settings(env, "published")
    assert found["policy.inputs"] == ("state", "belief") and not found["belief.policy_gradient"]


def test_check_env_advises_the_off_policy_learner_only_for_a_slow_simulator():
    assert "2.8 hours" in str(EnvCheck((), (), 100.0)) and "rl2-off-policy" in str(
        EnvCheck((), (), 100.0)
    )
    assert str(EnvCheck((), (), 10_000.0)) == "No mistakes found."
