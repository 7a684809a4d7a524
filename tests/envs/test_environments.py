import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Doors, Scripted, request

import beliefrl
from beliefrl.collection.compiled import CompiledCollector
from beliefrl.core.trials import sum_by_episode
from beliefrl.envs.compiled import describe, grid_values
from beliefrl.envs.compiled.associations import Associations
from beliefrl.envs.compiled.bandit import Bandit
from beliefrl.envs.compiled.episodes import random_returns
from beliefrl.envs.compiled.gridworld import Gridworld
from beliefrl.envs.compiled.points import PointRobot, Semicircle, Wind

STAY, UP, RIGHT, DOWN, LEFT = range(5)
SEARCH = [RIGHT] * 4 + [UP, LEFT, LEFT, UP, RIGHT, RIGHT, UP, LEFT, LEFT, LEFT, DOWN]
SEARCH += [UP] * 4 + [RIGHT] * 4 + [STAY] * 37


def collector(env, train=None, test=None):
    return CompiledCollector(env, {"train": train, "test": test})


def script(actions, *privileges):
    return Scripted(jnp.array(actions, float).reshape(len(actions), -1), privileges)


def play_grid(goal, knows_goal):
    env, returns, found = Gridworld(), np.zeros(4), knows_goal
    for time in range(60):
        cell = np.zeros(2, int) if time % 15 == 0 else cell
        direct = RIGHT if cell[0] < goal[0] else UP if cell[1] < goal[1] else STAY
        cell, _, reward, _, _ = env.step(goal, cell, direct if found else SEARCH[time], None)
        returns[time // 15] += reward
        found = found or reward > 0
    return returns


@pytest.mark.parametrize(
    ("name", "expected"),
    [("oracle", [11.0714] * 4), ("bayes_optimal", [4.0, 11.0714, 11.0714, 11.0714])],
)
def test_scripted_grid_policies_earn_the_reference_returns(name, expected):
    goals = Gridworld().tasks("test")
    assert len(goals) == 21
    played = np.mean([play_grid(goal, name == "oracle") for goal in goals], axis=0)
    np.testing.assert_allclose(played, expected, atol=1e-4)
    np.testing.assert_allclose(Gridworld().references()[name], expected, atol=1e-4)


def test_route_search_matches_trying_every_route():
    size, episodes, steps = 3, 2, 4
    walks = set()
    for moves in itertools.product(grid_values.MOVES, repeat=steps):
        walk = itertools.accumulate(moves, lambda c, m: np.clip(np.add(c, m), 0, 2), initial=(0, 0))
        cells = [tuple(cell) for cell in walk]
        walks.add(tuple(cells.index(g) if g in cells else 0 for g in grid_values.goals(size)))

    def hits(first, second):
        return sum(
            (5 - a) + (5 - sum(goal)) if a else 5 - b if b else 0
            for goal, a, b in zip(grid_values.goals(size), first, second, strict=True)
        )

    best = max(itertools.starmap(hits, itertools.product(walks, repeat=2))) / 5
    assert sum(grid_values.bayes_optimal_hits(size, episodes, steps)) == pytest.approx(best)


def test_exact_random_return_matches_simulation():
    np.testing.assert_allclose(
        Gridworld().references()["random"], random_returns(Gridworld()), atol=0.06
    )


def test_the_policy_sees_the_reset_and_the_encoder_the_final_observation():
    trials = collector(Gridworld()).collect(script(SEARCH), request(21, tasks=21))
    steps = trials.steps
    assert trials.valid.shape == (21, 60) and trials.valid.all()
    assert (np.flatnonzero(steps.truncated[0]) + 1).tolist() == [15, 30, 45, 60]
    assert not steps.terminated.any()
    assert np.flatnonzero(trials.trial_end[0]).tolist() == [59]
    assert steps.next_observation[0, 14].tolist() == [1, 2]
    assert steps.observation[0, 15].tolist() == [0, 0]
    np.testing.assert_array_equal(trials.extras.observation, steps.observation)
    np.testing.assert_array_equal(steps.observation[:, 1:15], steps.next_observation[:, :14])


def test_only_a_policy_that_asks_is_shown_the_task():
    source = collector(Gridworld())
    plain = source.collect(script(SEARCH), request(21, tasks=21))
    assert plain.extras.task is None and plain.extras.exact_belief is None
    told = source.collect(script(SEARCH, "task"), request(21, tasks=21))
    np.testing.assert_array_equal(told.extras.task[:, 0], Gridworld().tasks("train"))


def test_exact_grid_belief_is_uniform_over_the_goals_that_fit_the_history():
    trials = collector(Gridworld()).collect(script(SEARCH, "exact_belief"), request(21, tasks=21))
    cells = (trials.task @ jnp.array([5.0, 1.0])).astype(int)
    rewards = np.asarray(trials.steps.reward)
    for row, time in itertools.product(range(21), range(0, 30, 3)):
        fits = (rewards[:, :time] == rewards[row, :time]).all(axis=1)
        expected = np.bincount(cells[fits], minlength=25) / fits.sum()
        np.testing.assert_allclose(trials.extras.exact_belief[row, time], expected, atol=1e-6)


def test_early_termination_shortens_a_trial_and_padding_is_zero():
    actions = [2, 2, 1, 1, 1, 1, 0, 0, 2, 2, 2, 2]
    trials = collector(Doors()).collect(script(actions), request(4))
    assert trials.valid.sum(axis=1).tolist() == [8] * 4
    assert np.flatnonzero(trials.steps.terminated[0]).tolist() == [1, 7]
    assert np.flatnonzero(trials.steps.truncated[0]).tolist() == [5]
    assert not any(leaf[:, 8:].any() for leaf in trials.steps)
    returns = sum_by_episode(trials, trials.steps.reward, 3)
    np.testing.assert_array_equal(returns, np.asarray(trials.task) * [1, 0, -1])


def test_bandit_optimum_matches_exact_search_over_histories():
    def value(history, left):
        def pull(arm):
            seen = [reward for pulled, reward in history if pulled == arm]
            chance = Fraction(sum(seen) + 1, len(seen) + 2)
            won, lost = (value([*history, (arm, reward)], left - 1) for reward in (1, 0))
            return chance * (1 + won) + (1 - chance) * lost

        return max(pull(0), pull(1)) if left else 0

    assert sum(Bandit(pulls=6).references()["bayes_optimal"]) == pytest.approx(float(value([], 6)))
    assert sum(Bandit().references()["bayes_optimal"]) == pytest.approx(6.0218, abs=1e-4)
    assert "bayes_optimal" not in Bandit(arms=10, pulls=100).references()


def test_bandit_pays_at_its_hidden_rates_and_counts_them():
    trials = collector(Bandit(pulls=400)).collect(script([1] * 400, "exact_belief"), request(16))
    wins = trials.steps.reward.sum(axis=1)
    np.testing.assert_allclose(wins / 400, trials.task[:, 1], atol=0.08)
    np.testing.assert_array_equal(
        trials.info["next_exact_belief"][:, -1, 2:].T, [1 + wins, 401 - wins]
    )


@pytest.mark.slow
@pytest.mark.parametrize("pause", [0, 3])
def test_a_table_of_the_answers_shown_earns_the_best_return_on_associations(pause):
    env, returns = Associations(cues=5, pause=pause), np.zeros(2)
    for key in jax.random.split(jax.random.key(0), 8):
        task, known = env.sample_task(key), {}
        for episode in range(2):
            state, seen = env.reset(task, jax.random.fold_in(key, episode))
            asked = []
            for _ in range(env.max_episode_steps):
                asked.append(cue := int(seen[0]))
                state, seen, reward, *_ = env.step(task, state, known.get(cue, 0) % 4, key)
                known[cue] = int(seen[1])
                returns[episode] += reward / 8
                assert (known[cue] < 4) == (len(asked) != pause + 1)
            assert set(asked[: pause + 1]) == {5} and sorted(asked[pause:]) == [*range(6)]
    assert returns == pytest.approx(env.references()["bayes_optimal"], abs=0.7) and returns[1] == 5


def test_point_oracles_match_geometry():
    # After k steps the point can be anywhere in a square of half-width 0.1 k.
    steps, angle = np.arange(1, 61)[:, None, None], np.linspace(0, np.pi, 2001)[None, :, None]
    goals = np.abs(np.concatenate([np.cos(angle), np.sin(angle)], axis=-1))
    within = np.linalg.norm(np.maximum(goals - 0.1 * steps, 0), axis=-1) <= 0.2
    returns = describe.references(Semicircle(), {"test": None}, "test")
    np.testing.assert_allclose(returns["oracle"], within.sum(axis=0).mean(), atol=0.05)
    assert sum(returns["random"]) < 5 and 90 < sum(returns["scripted"]) < sum(returns["oracle"])
    arrival = np.ceil(0.97 / (0.1 + np.linspace(-0.08, 0.08, 2001)))
    assert Wind().references()["oracle"][0] == pytest.approx((76 - arrival).mean(), abs=0.4)


@pytest.mark.parametrize(("dense", "expected"), [(False, [0, 0.85]), (True, [-0.9, -0.15])])
def test_point_robot_rewards(dense, expected):
    goal, up = jnp.array([0.0, 1.0]), jnp.array([0.0, 1.0])
    rewards = [
        PointRobot(dense=dense).step(goal, jnp.array([0, y]), up, None)[2] for y in (0, 0.75)
    ]
    np.testing.assert_allclose(rewards, expected, atol=1e-6)


def test_held_out_tasks_never_appear_in_training():
    source = collector(Wind(), train=5, test=3)
    policy = script(np.zeros((75, 2)))
    train = source.collect(policy, request(10, tasks=5)).task
    test = source.collect(policy, request(10, tasks=3)._replace(split="test")).task
    train, test = ({tuple(row) for row in np.asarray(tasks)} for tasks in (train, test))
    assert (len(train), len(test), len(train | test)) == (5, 3, 8)
    assert source.spec.holds_out_tasks and not collector(Gridworld()).spec.holds_out_tasks


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_space": spaces.Text(2)}, "No method can act in"),
        ({"observation_space": spaces.Box(0, 1, (3,))}, r"shape \(1,\), but its space has shape"),
        ({"step": lambda self, task, state, action, key: (state, state, 0.0)}, "step returns"),
        ({"reset": lambda self, task, key: (jnp.zeros(1, bool), jnp.zeros(1))}, "same shapes and"),
        ({"sample_task": lambda self, key: 1.0 if jax.random.uniform(key) else 0.0}, "pure JAX"),
    ],
)
def test_mistakes_in_a_compiled_environment_are_named(tmp_path, changes, message):
    with pytest.raises(beliefrl.UsageError, match=message):
        beliefrl.train("rl2", type("Broken", (Doors,), changes), out=tmp_path / "run", frames=1)
    assert not (tmp_path / "run").exists()
