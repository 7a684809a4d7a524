"""What a run's pace follows: the steps that trials take, the overlap, and the plateau."""

import gc
import json
import shutil
from contextlib import closing

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Doors, assert_same_run, latest_checkpoint, request, same
from safetensors.numpy import load_file

import beliefrl
from beliefrl.agents.on_policy import OnPolicyState
from beliefrl.collection import compiled
from beliefrl.collection.padding import Padding, multiple
from beliefrl.core.trials import with_length
from beliefrl.errors import EnvironmentFailure
from beliefrl.evaluation import plateau
from beliefrl.evaluation.plateau import Plateau
from beliefrl.nets.distributions import Gaussian
from beliefrl.rl import ppo
from beliefrl.rl.optimiser import adam_state
from beliefrl.rl.orthogonal import orthogonalised
from beliefrl.store.metrics import read_columns
from beliefrl.training import stopping
from beliefrl.training.display import Display
from beliefrl.training.iterating import Iteration
from beliefrl.training.setup import plan


class Lever(gymnasium.Env):
    """Pays for the second action, and ends after as many steps as its task says."""

    observation_space, action_space = spaces.Box(0, 999, (1,)), spaces.Discrete(2)
    broken = False

    def __init__(self, steps):
        self.steps = steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert not self.broken
        self.time += 1
        reward = action + self.np_random.normal() / 2
        return np.float32([self.time]), reward, self.time >= self.steps, False, {}


def levers(*steps, limit=2000):
    return beliefrl.TaskFamily(Lever, lambda rng: rng.choice(steps), max_episode_steps=limit)


SMALL = {"run.workers": 0, "run.evaluations": 2, "run.evaluation_trials": 4, "policy.layers": [16]}


def test_only_a_family_without_a_preset_gets_the_pace_and_given_numbers_hold_exactly():
    def pace(env, settings, preset="default"):
        with closing(plan("varibad", env, preset, 0, settings | {"run.workers": 0})) as setup:
            return setup.config.run.stop, setup.config.run.batch_steps, setup.config.run.overlap

    assert pace(levers(3), {}) == ("plateau", 4096, True)
    exact = {"run.frames": 5000, "run.trials_per_iteration": 16}
    assert pace(levers(3), exact) == ("frames", None, True)
    assert pace(levers(3), exact | {"run.stop": "plateau"})[0] == "plateau"
    assert pace("gridworld", {}, "paper") == ("frames", None, False)


def test_a_length_is_left_only_once_its_padding_has_cost_a_compilation():
    padding, short, long = Padding(), np.full(100, 20), np.array([5, 300])
    assert [padding.fit(x, 4000) for x in (short, short, long, short, short)] == [
        20,
        20,
        900,
        900,
        20,
    ]
    assert padding.fit(np.array([1000]), 4000) == 4000
    padding = Padding([4000], 4000)
    lengths = [padding.fit(np.array([20] * 9 + [10]), 4000) for _ in range(10)]
    assert lengths == [4000] * 8 + [30] * 2
    assert [multiple(x, 32, 4000, 4096) for x in (0, 20, 120, 4000)] == [1, 8, 1, 1]
    assert multiple(30, 8, 30, 4096) == 1


def test_noise_is_drawn_as_far_as_trials_go_whatever_came_before():
    with closing(plan("rl2", levers(2, 90), "default", 0, SMALL)) as setup:
        policy, collect = (
            setup.learner.init(np.random.default_rng(0)).policy,
            setup.collector.collect,
        )
        setup.collector.close()
        first, again = (collect(policy, request(6)._replace(trimmed=True)) for _ in range(2))
        whole = collect(policy, request(6))
    assert first.valid.shape == (6, 180) and same(first, again)
    assert same(whole, with_length(first, 4000))
    noise = first.extras.noise[first.valid]
    assert len(np.unique(noise)) > 0.99 * noise.size


def test_a_compiled_family_is_played_in_stretches_until_its_trials_end(monkeypatch):
    monkeypatch.setattr(compiled, "_STRETCH", 4)
    setup = plan("memoryless", Doors(max_episode_steps=500), "default", 0, {})
    policy = setup.learner.init(np.random.default_rng(0)).policy
    trials = setup.collector.collect(policy, request(16)._replace(trimmed=True))
    steps, longest = trials.steps, trials.valid.sum(axis=1).max()
    assert 8 < longest <= trials.valid.shape[1] < longest + 4
    assert (steps.terminated.sum(axis=1) == 3).all()
    onward = trials.valid[:, 1:] & ~steps.terminated[:, :-1]
    np.testing.assert_array_equal(
        steps.observation[:, 1:][onward], steps.next_observation[:, :-1][onward]
    )
    assert len(np.unique(noise := trials.extras.noise[trials.valid])) > 0.99 * noise.size


def test_a_long_limit_costs_no_room_and_a_late_long_trial_loses_no_step(tmp_path, monkeypatch):
    shapes, update = [], Iteration.update

    def noted(self, phase, lessons):
        shapes.append([x.valid.shape for x in lessons[0].pieces])
        taken.append(sum(x.valid.sum() for x in lessons[0].pieces))
        longer.append(len(shapes) >= 2)
        return update(self, phase, lessons)

    monkeypatch.setattr(Iteration, "update", noted)
    taken, longer = [], [False]
    family = beliefrl.TaskFamily(
        lambda task: Lever(20 if longer[-1] else 5),
        lambda rng: rng.random(),
        max_episode_steps=2000,
    )
    settings = SMALL | {"run.frames": 10_000, "run.overlap": False, "belief.updates": 1}
    settings |= {"ppo.orthogonal": 0, "belief.policy_gradient": False, "decoder.state": "none"}
    run = beliefrl.train("varibad", family, out=tmp_path / "run", config=settings, progress=False)
    assert shapes == [[(32, 10)], [(512, 10)], [(32, 120)] * 16]
    assert run.frames == sum(taken) == 320 + 5120 + 512 * 40
    assert load_file(latest_checkpoint(run))["belief.buffers.0.rows.valid"].shape[1] == 120


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """(a run with overlap that has stopped on a plateau, how it is trained)"""

    def train(out, **more):
        settings = SMALL | {"run.trials_per_iteration": 32, "run.frames": 100_000}
        settings |= {"run.stop": "plateau"} | more.pop("config", {})
        return beliefrl.train("rl2", levers(3, limit=3), out=out, config=settings, **more)

    return train(tmp_path_factory.mktemp("flat") / "run", progress=False), train


def test_a_run_anneals_and_stops_on_a_plateau_says_so_and_goes_on_for_more(flat, tmp_path, capsys):
    run = beliefrl.Run(shutil.copytree(flat[0], tmp_path / "run"), flat[0].env)
    done, metrics = run.frames, read_columns(run.path / "metrics.csv")
    assert run.finished and done < 60_000 and metrics["eval/return"][-1] > 5
    assert metrics["policy/step_kl"][-1] < 1e-3 * np.nanmax(metrics["policy/step_kl"])
    assert load_file(latest_checkpoint(run))["frames"] >= 100_000
    assert beliefrl.resume(run).frames == done
    assert (
        f"Stopped at {done:,} frames: the return had reached a plateau" in capsys.readouterr().err
    )
    assert beliefrl.resume(run, frames=done + 1920, progress=False).frames == done + 1920
    assert run.finished and load_file(latest_checkpoint(run))["frames"] == pytest.approx(run.frames)
    assert json.loads((run.path / "run.json").read_text())["settings"]["run.stop"] == "frames"


def test_a_run_that_ends_below_its_best_names_that_agent(flat, tmp_path, monkeypatch, capsys):
    run = beliefrl.Run(shutil.copytree(flat[0], tmp_path / "run"), flat[0].env)
    beliefrl.resume(run, calibrate=False)
    assert "clearly below" not in capsys.readouterr().err
    best, step = run.frames, Lever.step
    monkeypatch.setattr(Lever, "step", lambda self, action: step(self, -2))
    beliefrl.resume(run, frames=best + 192, calibrate=False)
    said = " ".join(capsys.readouterr().err.split())
    assert "clearly below" in said and f"at {best:,} frames" in said and "--checkpoint best" in said


def test_overlap_and_the_plateau_resume_exactly_with_any_workers(flat, tmp_path, monkeypatch):
    whole, train = flat
    calls, last = iter(range(10**6)), whole.frames // 192
    stops = {3, last - 3}
    monkeypatch.setattr(stopping.Stopper, "reason", lambda x: "a test" * (next(calls) in stops))
    run = train(tmp_path / "run", progress=False, config={"run.workers": 2})
    for _ in stops:
        assert not run.finished
        beliefrl.resume(run, progress=False)
    assert_same_run(whole, run)


def test_a_run_leaves_none_of_its_states_in_memory(flat, tmp_path):
    def states():
        gc.collect()
        found = (x for x in gc.get_objects() if isinstance(x, OnPolicyState))
        return sum(not isinstance(jax.tree.leaves(x)[0], jax.core.Tracer) for x in found)

    before = states()
    flat[1](tmp_path / "run", progress=False)
    assert states() == before


def test_a_failure_beside_an_update_is_named_and_that_update_is_kept(flat, tmp_path, monkeypatch):
    calls, collect = iter(range(9)), Iteration.collect

    def breaking(*given):
        monkeypatch.setattr(Lever, "broken", next(calls) == 4)
        return collect(*given)

    monkeypatch.setattr(Iteration, "collect", breaking)
    with pytest.raises(EnvironmentFailure, match=r"task .*3.*, with seed \d+, at step 1 of"):
        flat[1](out := tmp_path / "run", progress=False)
    assert beliefrl.Run(out).frames == 4 * 192
    monkeypatch.undo()
    assert_same_run(flat[0], beliefrl.resume(out, env=flat[0].env, progress=False))


def test_the_decoupled_gradient_is_that_of_the_present_policy():
    """In expectation over the actions of the one that played."""
    played, logits, advantage = (
        np.array([0.5, 0.3, 0.2]),
        np.log([0.4, 0.4, 0.2]),
        np.array([1, -2, 3.0]),
    )
    batch = ppo.Batch(None, None, np.log(played), None, advantage, None, np.ones(3, bool))
    batch = ppo.decoupled(batch, logits)

    def surrogate(x):
        return played @ (jax.nn.softmax(x) / np.exp(batch.log_prob) * batch.advantage)

    exact = jax.grad(lambda x: jax.nn.softmax(x) @ advantage)(logits)
    np.testing.assert_allclose(jax.grad(surrogate)(logits), exact, atol=1e-6)


def test_an_action_that_the_present_policy_rules_out_does_not_overflow_the_ratio():
    def evaluate(params, inputs):
        return Gaussian(params["mean"] + inputs, np.full((2, 1), -4.0)), np.zeros(2), {}

    params, zeros, action = {"mean": np.zeros((1, 1), np.float32)}, np.zeros(2), np.zeros((2, 1))
    batch = ppo.Batch(action, action, np.full(2, 3.0), zeros, np.ones(2), zeros, np.ones(2, bool))
    batch = jax.device_put(ppo.decoupled(batch, np.array([3.0, -200.0])))
    config = ppo.PPOConfig(epochs=1, minibatches=1)
    params, _, metrics = ppo.improve(
        config, evaluate, params, adam_state(params), batch, 0.0, jax.random.key(0)
    )
    assert np.isfinite([params["mean"].sum(), *metrics.values()]).all()
    assert metrics["loss/policy"] == pytest.approx(-np.exp(1 - np.log(2 * np.pi) / 2) / 2)


def test_an_orthogonalised_step_keeps_its_singular_vectors_and_evens_their_values():
    rng = np.random.default_rng(0)
    like = [rng.normal(size=x) for x in ((16, 40), (5,), (48, 20), (40, 3), (16, 40))]
    step = np.concatenate([x.ravel() for x in like]).astype(np.float32)
    pieces = np.split(np.array(orthogonalised(step, like, 2)), np.cumsum([x.size for x in like]))
    for before, after in zip(like, pieces, strict=False):
        if before.ndim == 1 or before.shape[1] == 3:
            np.testing.assert_allclose(after, before.ravel(), rtol=1e-6)
            continue
        left, _, right = np.linalg.svd(before, full_matrices=False)
        values = left.T @ after.reshape(before.shape) @ right.T / (2 * max(before.shape) ** 0.5)
        np.testing.assert_allclose(values, np.eye(len(values)), atol=0.35)
        assert np.abs(values - np.diag(np.diag(values))).max() < 1e-4


def stop_of(mean, noise, iterations=400, success=1):
    """The iteration at which a plateau is found, in returns of a known course."""
    rng, found = np.random.default_rng(0), Plateau()
    for iteration in range(iterations):
        found.add(mean(iteration) + noise(rng, iteration), iteration + 1, iterations, success)
        found = Plateau(**json.loads(json.dumps(vars(found))))
    return found.reached


def normal_over(divisor):
    return lambda rng, iteration: normal(rng, iteration) / divisor


def normal(rng, iteration):
    return rng.normal(size=128)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-3, 0), (1e3, 1e7)])
def test_a_plateau_is_found_after_the_rise_in_any_units(scale, offset):
    found = stop_of(
        lambda x: offset - 10 * scale * np.exp(-x / 20), lambda *given: scale * normal(*given)
    )
    assert found == stop_of(lambda x: -10 * np.exp(-x / 20), normal) and 80 < found < 250


def test_no_plateau_is_found_before_a_rise_during_one_or_while_successes_are_rare():
    assert stop_of(lambda x: 0, normal) is None
    assert stop_of(lambda x: 0, lambda rng, x: np.zeros(128)) is None
    assert stop_of(lambda x: x / 40, normal) is None
    assert stop_of(lambda x: 10 * (x > 200), normal, 1000) > 300
    # Learning to avoid a huge penalty does not make what follows it look small.
    assert stop_of(lambda x: x / 40 - 1e5 * (x < 3), normal) is None

    def rare(rng, iteration):
        return normal(rng, iteration) / 10 + 20 * (rng.random(128) < 0.002)

    # It soon learns to save an action's cost, and hardly ever finds the goal.
    assert stop_of(lambda x: -5 * np.exp(-x / 3), rare) is None
    assert stop_of(lambda x: -1 - 50 * np.exp(-x / 3), normal_over(10)) is None
    assert stop_of(lambda x: -5 * np.exp(-x / 3), normal_over(10), success=0) is None
    assert stop_of(lambda x: -5 * np.exp(-x / 3), normal_over(10)) is not None
    assert stop_of(lambda x: 500 * (x > 5), normal_over(np.inf)) is not None


def test_a_return_that_sags_is_on_a_plateau_and_one_that_collapses_is_not():
    assert stop_of(lambda x: 100 * (x > 5) - x / 20, normal) is not None
    assert stop_of(lambda x: 100 * (x > 5) * 0.98**x, normal_over(100)) is None


def test_the_schedules_run_on_without_a_jump_and_end_with_the_run():
    found = Plateau(reached=200)
    end = found.end(1000)
    assert end == 200 * (1 + plateau.ANNEALING)
    assert [found.progress(x, 1000) for x in (200, end)] == pytest.approx([0.2, 1])
    assert (
        Plateau(reached=900).end(1000) == 1000 and Plateau(reached=900).progress(950, 1000) == 0.95
    )


def test_a_buffer_that_could_not_grow_to_the_limit_is_refused_at_the_start(tmp_path):
    settings = SMALL | {"belief.buffer_trials": 10**7}
    with pytest.raises(beliefrl.UsageError, match="GB of memory"):
        beliefrl.train("varibad", levers(3, 4, limit=50_000), out=tmp_path / "run", config=settings)
    assert not (tmp_path / "run").exists()


def test_the_time_left_leaves_out_a_compilation(monkeypatch, capsys):
    monkeypatch.setattr("rich.console.monotonic", lambda: now)
    now = 1
    display = Display("run", 0, 1000, shown=True)
    for now, frames in ((2, 100), (12, 200), (13, 300), (14, 400)):
        if now == 12:
            display.forget_speed()
        display.advance(frames)
    display.evaluated(400, 1.0)
    assert "400 of 1,000 frames, return 1 (0:00:06 left)" in capsys.readouterr().err
