import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, Doors, refusal
from scipy import stats
from tensorboardX.proto.event_pb2 import Event

import beliefrl
from beliefrl.cli.main import main
from beliefrl.envs.compiled.gridworld import Gridworld
from beliefrl.evaluation.scoring import margins
from beliefrl.store.metrics import read_columns

SHORT = {"run.frames": 3000, "run.evaluations": 2, "run.trials_per_iteration": 16}


def play_grid(agent, goal, **told):
    env, total = Gridworld(), 0.0
    agent.new_task(**told)
    for time in range(60):
        cell = np.zeros(2, int) if time % 15 == 0 else cell
        action = agent.act(cell)
        assert env.action_space.contains(action)
        cell, _, reward, _, _ = env.step(goal, cell, action, None)
        agent.observe(cell, reward, time % 15 == 14)
        total += float(reward)
    return total


def test_a_loaded_agent_earns_what_evaluate_reports(tiny_run, capsys):
    main(["evaluate", str(tiny_run), "--json"])
    printed = json.loads(capsys.readouterr().out)
    agent = beliefrl.load(tiny_run)
    played = np.mean([play_grid(agent, goal) for goal in Gridworld().tasks("test")])
    assert printed["trial_return"] == pytest.approx(played, abs=1e-4)
    assert printed["interval"] == [printed["trial_return"]] * 2
    assert sum(printed["episode_returns"]) == pytest.approx(played, abs=1e-4)
    assert "all 21" in printed["protocol"] and 0 <= printed["success"] <= 1
    assert printed["references"]["bayes_optimal"] == pytest.approx(37.214, abs=1e-3)


def test_new_task_forgets_and_an_executed_action_is_believed(tmp_path):
    run = beliefrl.train("varibad", Doors(), out=tmp_path / "run", config=SHORT, progress=False)
    agent = beliefrl.load(run, seed=0)
    prior = agent.belief

    def belief_after(**executed):
        agent.new_task()
        np.testing.assert_array_equal(agent.belief, prior)
        chosen = agent.act([0.0])
        agent.observe([1.0], 0.0, False, **executed)
        return chosen, agent.belief.mean

    chosen, mean = belief_after()
    np.testing.assert_array_equal(belief_after(action=chosen)[1], mean)
    assert (belief_after(action=-1 if chosen != -1 else 1)[1] != mean).any()
    sampled = {agent.new_task() or int(agent.act([0.0], deterministic=False)) for _ in range(200)}
    assert len(sampled) > 1 and sampled <= {-1, 0, 1}
    with pytest.raises(beliefrl.UsageError, match="built in Python"):
        beliefrl.evaluate(run.path)
    result = beliefrl.evaluate(run.path, env=Doors(), trials=20)
    assert "fresh tasks" in result.protocol and beliefrl.evaluate(run, trials=20) == result
    assert "step by step" in beliefrl.report(run).read_text()


def test_misuse_of_an_agent_is_named(tiny_run):
    agent = beliefrl.load(tiny_run)

    def refused(message, call, *arguments, **named):
        with pytest.raises(beliefrl.UsageError, match=message):
            call(*arguments, **named)

    refused("new_task", agent.act, [0, 0])
    refused("does not read the task", agent.new_task, task=[1, 1])
    agent.new_task()
    refused("must follow act", agent.observe, [0, 0], 0.0, False)
    refused(r"shape \(3,\)", agent.act, [0, 0, 0])
    refused("outside", agent.act, [0, 5])
    agent.act([0, 0])
    refused("twice", agent.act, [0, 0])
    refused("reward must be", agent.observe, [0, 1], float("nan"), False)
    refused("outside", agent.observe, [0, 1], 0.0, False, action=9)
    agent.observe([0, 1], 0.0, False)


def test_best_and_earlier_agents_are_kept(tiny_run, capsys):
    metrics = read_columns(tiny_run / "metrics.csv")
    rows = np.isfinite(metrics["eval/return"])
    returns = dict(
        zip(metrics["frames"][rows].astype(int), metrics["eval/return"][rows], strict=True)
    )
    assert list(returns) == [4800, 9600, 14_400, 19_200]
    for checkpoint, expected in (("best", max(returns.values())), (4800, returns[4800])):
        assert beliefrl.evaluate(tiny_run, checkpoint=checkpoint).trial_return == pytest.approx(
            expected
        )
    assert "last, best, 4800" in refusal(capsys, "evaluate", tiny_run, "--checkpoint", "7")
    assert len(list((tiny_run / "checkpoints").iterdir())) == 2
    assert {"gradient/encoder", "weights/policy", "loss/kl"} <= metrics.keys()


def test_tensorboard_events_match_the_table(tiny_run):
    logged = {}
    for file in (tiny_run / "tensorboard").iterdir():
        content = file.read_bytes()
        while content:
            length = int.from_bytes(content[:8], "little")
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            logged |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    metrics = read_columns(tiny_run / "metrics.csv")
    assert logged[19_200, "eval/return"] == pytest.approx(metrics["eval/return"][-1])
    assert logged[9600, "loss/kl"] == pytest.approx(metrics["loss/kl"][19])


def test_intervals_match_scipy_and_cover_the_truth():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(12, 1))
    assert margins(values, 1)[0] == pytest.approx(stats.t.ppf(0.975, 11) * stats.sem(values[:, 0]))
    task_means = np.array([0.0, 10.0, 50.0])
    played = np.tile(task_means, 4)[:, None] + rng.normal(size=(12, 4000))
    covered = np.abs(played.mean(axis=0) - task_means.mean()) <= margins(played, 3)
    assert covered.mean() == pytest.approx(0.95, abs=0.015)


def test_a_report_is_self_contained_and_keeps_names_as_text(tmp_path, tiny_run):
    odd = shutil.copytree(tiny_run, tmp_path / "_<img src=x> $a^$ & co")
    page = beliefrl.report(tiny_run, odd, out=tmp_path / "page.html").read_text()
    assert "_&lt;img src=x&gt; $a^$ &amp; co" in page and "<img src=x>" not in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    for title in (
        "Returns on gridworld",
        "decoded reward map",
        "latent over a trial",
        "Loss terms",
    ):
        assert title in page
    assert "Bayes-optimal 37.214" in page


def test_an_environment_file_serves_evaluate_but_is_never_run_by_load(
    tmp_path, monkeypatch, capsys
):
    source = tmp_path / "mine.py"
    source.write_text("from helpers import Doors\nprint('imported')\n")
    monkeypatch.chdir(tmp_path)
    settings = SHORT | {"env.episodes_per_trial": 2}
    beliefrl.train("oracle", "mine.py:Doors", out="run", config=settings, progress=False)
    monkeypatch.chdir(tmp_path / "run")
    result = beliefrl.evaluate(".", trials=10)
    assert len(result.episode_returns) == 2 and "is given the task" in result.protocol
    capsys.readouterr()
    agent = beliefrl.load(".")
    assert "no explicit belief" in beliefrl.report(".").read_text() and agent.belief is None
    assert "imported" not in capsys.readouterr().out
    with pytest.raises(beliefrl.UsageError, match="task="):
        agent.new_task()
    agent.new_task(task={"side": 1})
    assert agent.act([0.0]) in (-1, 0, 1)


def test_an_outside_method_opens_only_when_named_again(tmp_path):
    (tmp_path / "mine.py").write_text("from beliefrl.methods.baselines import MEMORYLESS as mine\n")
    method = f"{tmp_path}/mine.py:mine"
    run = beliefrl.train(method, Doors(), out=tmp_path / "run", config=SHORT, progress=False)
    with pytest.raises(beliefrl.UsageError, match="name the method again"):
        beliefrl.load(run)
    assert beliefrl.load(run, method=method).belief is None


def test_help_and_list(capsys):
    code = "import sys, beliefrl.cli.main as m; m.main(['-h']); sys.exit('jax' in sys.modules)"
    assert "evaluate" in subprocess.check_output([sys.executable, "-c", code], text=True)
    with pytest.raises(SystemExit, match="0"):
        main(["train", "varibad", "bandit", "--help"])
    main(["list"])
    printed = capsys.readouterr().out
    assert all(
        word in printed for word in ("--belief.kl-weight", "--env.arms", "point-robot", "paper")
    )


def test_the_example_environment_in_the_docs_trains(tmp_path):
    page = (ROOT / "docs" / "environments.md").read_text()
    (tmp_path / "cart.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    env = f"{tmp_path}/cart.py:Cart"
    run = beliefrl.train("varibad", env, out=tmp_path / "run", config=SHORT, progress=False)
    assert run.finished and "random" in beliefrl.evaluate(run, trials=8).references
