import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_run, refusal
from log_samples import Lag, loop_logs
from scipy import stats

import beliefrl
from beliefrl.core.trials import Transition
from beliefrl.evaluation.from_logs import Returns, estimate
from beliefrl.logs.config import DataConfig
from beliefrl.logs.fitting import infer_spec
from beliefrl.logs.windows import LoggedWindows
from beliefrl.methods.hindsight.method import Hindsight, defaults
from beliefrl.methods.hindsight.plant import ModelConfig, Regression
from beliefrl.methods.hindsight.replay import Stretches, replay
from beliefrl.settings.tree import override

COLUMNS = {"data.columns.obs": "y,wanted,error", "data.columns.action": "u", "data.window": 30}
SMALL = COLUMNS | {"run.frames": 1_200_000, "run.evaluations": 6, "policy.layers": [32]}
SMALL |= {"encoder.hidden_size": 16, "model.layers": [16]}
REWARD = "-abs(wanted - next_y)"


def bent(error):
    return 2 * np.tanh(error) + error


def historian(file, dither, **controller):
    logs = loop_logs(dither, **controller)
    table = pd.DataFrame(np.c_[logs.steps[:2]], columns=["y", "wanted", "error", "u"])
    table.assign(unit=table.index // 500, time=table.index % 500).to_csv(file, index=False)
    return file


def played(run, steps=300, units=30):
    """The return of 30 steps on new units."""
    plant, agents, total = Lag(units, seed=7), [beliefrl.load(run)], 0
    agents[0].new_task()
    agents += [copy.deepcopy(agents[0]) for _ in range(units - 1)]
    for step in range(steps):
        actions = [agent.act(x)[0] for agent, x in zip(agents, plant.seen(), strict=True)]
        total += plant.step(np.array(actions)).mean() * (step >= 30)
        for agent, seen in zip(agents, plant.seen(), strict=True):
            agent.observe(seen)
    return 30 * total / (steps - 30)


def test_the_loss_is_the_marginal_likelihood_and_the_mean_is_the_posterior_s():
    rng = np.random.default_rng(0)
    model = Regression(rng, ModelConfig(latent_size=2), 3, 2, smooth=True)
    model = model.replace(linear=30 * model.linear, log_noise=jnp.log(jnp.array([0.5, 2.0])))
    x, y = rng.standard_normal((2, 5, 3)), rng.standard_normal((2, 5, 2))
    counts = np.arange(5)[None].repeat(2, axis=0) < 4
    fit, terms = model.fit(x, y, counts), np.float64(model.terms(x))[:, :4].reshape(2, 8, 3)
    likelihoods = []
    for own, seen, mean in zip(terms, y[:, :4].reshape(2, 8), fit.mean, strict=True):
        shape = own[:, 1:] @ own[:, 1:].T + np.diag([0.25, 4.0] * 4)
        likelihoods.append(stats.multivariate_t(own[:, 0], shape, df=4).logpdf(seen))
        expected = own[:, 1:].T @ np.linalg.solve(shape, seen - own[:, 0])
        np.testing.assert_allclose(mean, expected, atol=1e-4)
    assert np.diff(fit.loss) == pytest.approx(-np.diff(likelihoods), abs=1e-3)


def test_a_fit_stays_finite_where_there_is_hardly_any_noise():
    rng = np.random.default_rng(0)
    model = Regression(rng, ModelConfig(), 1, 1, smooth=False).replace(log_noise=jnp.full(1, -15.0))
    x = np.float32(rng.uniform(1, 1.01, (8, 200, 1)))
    assert np.isfinite(model.fit(x, x, np.ones((8, 200), bool)).loss).all()


def test_a_replay_is_what_the_plant_would_have_done_under_the_same_chance():
    logs = loop_logs(0.05)
    spec = infer_spec(logs, DataConfig(window=30, action_low=(-5,), action_high=(5,)))
    settings = {"model.replayed": [1], "model.derived": [2], "model.frames": 600_000}
    learner = Hindsight(override(defaults(spec), settings | {"policy.output_gain": 0.1}), spec)
    rng, source = np.random.default_rng(0), LoggedWindows(logs, spec, np.arange(20), 2)
    state = jax.jit(learner.measure)(learner.init(rng), source.draw(rng, 256), None)[0]
    learn = jax.jit(learner.learn_model)
    while state.frames < 600_000:
        state = learn(state, source.draw(rng, 256), None)[0]
    trials = source.draw(rng, 16)
    logged = Stretches.of(state.plant, trials, continuing=True)
    member = jax.tree.map(lambda leaf: leaf[0], state.plant.members)
    own = Transition(
        *map(np.asarray, replay(state.plant, member, state.policy, logged, None).steps)
    )
    pushed = 5 * (own.action - logged.steps.action)[..., 0] * Lag(20).gain[trials.task_id, None]
    expected = np.zeros_like(pushed)
    for step in range(1, pushed.shape[1]):
        expected[:, step] = 0.9 * expected[:, step - 1] + pushed[:, step - 1]
    moved, wanted, error = np.moveaxis(own.next_observation - logged.steps.next_observation, -1, 0)
    assert np.std(moved - expected) < 0.15 * np.std(expected)
    assert not wanted.any() and np.allclose(error, -moved, atol=1e-3)


def test_the_interval_covers_the_mean_over_tasks_and_the_models_doubt():
    rng, held = np.random.default_rng(0), []

    def returns(count):
        """One task in ten leads by far less, and the mean lead is 2."""
        tasks = np.arange(8 * count) % count
        logged = rng.normal(-30, 5, count)[tasks] + rng.normal(0, 2, len(tasks))
        leads = rng.normal(3, 1, count) - 10 * (rng.random(count) < 0.1)
        return Returns(logged, np.tile(logged + leads[tasks], (2, 1)), tasks)

    for _ in range(400):
        lead = estimate(returns(8), returns(32)).lead
        held.append(lead.low <= 2 <= lead.high)
    assert 0.88 < np.mean(held) < 0.99
    sure = returns(8)
    torn = sure._replace(replayed=sure.logged + np.array([[1.0], [9.0]]))
    assert estimate(torn, torn).lead.low < 0


@pytest.mark.slow
def test_from_a_dithered_table_it_beats_the_controller_and_knows_by_how_much(tmp_path, capsys):
    given = {"data": historian(tmp_path / "a.csv", 0.05), "reward": REWARD, "config": SMALL}
    run = beliefrl.train("borel", out=tmp_path / "run", **given)
    said, found, real = capsys.readouterr().err, run.estimated_return, played(run)
    assert "so hindsight learns from them" in said and "clearly better" in said
    assert real > 0.75 * 30 * loop_logs(0).steps.reward.mean()
    assert found.agent.low < real < found.agent.high and found.tasks == 4
    page = beliefrl.report(run).read_text()
    assert "clearly better" in page and "What it would have done" in page and "chatters" not in page
    logged, agent = np.mean([row[1:] for row in found.replays["by_task"]], axis=0)
    assert (logged, agent) == pytest.approx((found.logger.mean, found.agent.mean))
    ((_, travel, _),), moves = found.replays["travel"], np.diff(loop_logs(0.05).steps.action[:, 0])
    assert travel == pytest.approx(np.abs(moves).mean(), rel=0.3)
    assert "The lead is" in refusal(capsys, "evaluate", run.path)
    lows = pd.read_csv(run.path / "metrics.csv")["estimate/low"]
    assert found.lead.low == pytest.approx(lows.max(), rel=1e-4)

    stopped = beliefrl.train("borel", out=tmp_path / "other", max_seconds=3, **given)
    assert not stopped.finished
    assert_same_run(run, beliefrl.resume(stopped))


@pytest.mark.slow
def test_with_no_dither_it_keeps_to_the_controller_and_gives_no_estimate(tmp_path, capsys):
    given = {"data": historian(tmp_path / "a.csv", 0, law=bent), "reward": REWARD, "config": SMALL}
    run = beliefrl.train("borel", out=tmp_path / "run", **given)
    said = capsys.readouterr().err
    assert run.estimated_return is None and "support no estimate" in said and "dither" in said
    assert played(run) > 1.1 * 30 * loop_logs(0, law=bent).steps.reward.mean()


def test_a_setting_that_only_borel_has_keeps_the_logs_with_borel(tmp_path, capsys):
    given = {"data": historian(tmp_path / "a.csv", 0.05), "reward": REWARD, "max_seconds": 0.01}
    run = beliefrl.train(
        "borel", out=tmp_path / "a", config=COLUMNS | {"td.discount": 0.9}, **given
    )
    record = json.loads((run.path / "run.json").read_text())
    assert record["method"] == "borel" and record["settings"]["td.conservative"] == 1
    assert "It has no td.discount" in capsys.readouterr().err
    assert record["spec"]["continuing"] and record["names"]["actions"] == ["u"]
