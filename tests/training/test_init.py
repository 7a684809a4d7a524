import json

import pandas as pd
import pytest
from helpers import assert_same_run, refusal

import beliefrl


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    out = tmp_path_factory.mktemp("teacher") / "run"
    return beliefrl.train("rl2", "bandit", out=out, frames=200_000, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["varibad", "rl2"])
def test_a_run_starts_as_good_as_the_agent_that_it_is_given(tmp_path, teacher, method):
    given = {
        "init": teacher,
        "frames": 100_000,
        "progress": False,
        "config": {"run.evaluations": 4},
    }
    run = beliefrl.train(method, "bandit", out=tmp_path / "a", **given)
    known = beliefrl.evaluate(teacher, trials=2048)
    lead = known.trial_return - known.references["random"]
    curve = pd.read_csv(run.path / "metrics.csv").dropna(subset="eval/return")
    assert 0 < curve.frames.iloc[0] <= 25_000
    for frames in curve.frames:
        found = beliefrl.evaluate(run, trials=2048, checkpoint=frames)
        assert found.trial_return > known.trial_return - 0.2 * lead
    assert json.loads((run.path / "run.json").read_text())["init"]["run"] == str(teacher.path)
    stopped = beliefrl.train(method, "bandit", out=tmp_path / "b", max_seconds=0.01, **given)
    assert not stopped.finished
    assert_same_run(run, beliefrl.resume(stopped, progress=False))


@pytest.mark.slow
def test_what_does_not_fit_is_refused_and_leaves_nothing(tmp_path, teacher, capsys):
    asked = ("--out", tmp_path / "a", "--init")
    assert "entries" in refusal(capsys, "train", "varibad", "semicircle", *asked, teacher.path)
    assert "learns by PPO" in refusal(capsys, "train", "dqn", "bandit", *asked, teacher.path)
    assert "is not a run" in refusal(capsys, "train", "rl2", "bandit", *asked, tmp_path)
    assert not any(tmp_path.iterdir())
