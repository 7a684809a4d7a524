import dataclasses
import json
import re

import gauges
import numpy as np
import pytest
from gauges import STEPS, Averaging, Gauge, family, fixed, play
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from helpers import refusal
from masked_envs import ByInfo
from scipy import stats

import beliefrl
from beliefrl.cli.main import main

SHORT = {"run.frames": 1536, "run.trials_per_iteration": 64, "run.evaluations": 2, "run.workers": 0}


def returns(folder):
    return np.load(folder / "trials.npz")["episode_returns"].sum(axis=1)


def test_a_comparison_is_paired_and_its_interval_is_students(tmp_path):
    found = beliefrl.evaluate(
        Averaging, env=family, baseline=[fixed, Averaging()], out=tmp_path / "a"
    )
    alone = beliefrl.evaluate(fixed, env=family, out=tmp_path / "b")
    # The mean of the absolute value of a Gaussian.
    assert alone.interval[0] < -STEPS * gauges.PRIOR_SPREAD * (2 / np.pi) ** 0.5 < alone.interval[1]
    other, itself = found.baselines
    test = stats.ttest_rel(returns(tmp_path / "a"), returns(tmp_path / "b"))
    assert other.difference_interval == pytest.approx(tuple(test.confidence_interval()), rel=1e-4)
    assert other.trial_return == pytest.approx(alone.trial_return)
    assert other.worst_tenth == pytest.approx(np.sort(returns(tmp_path / "b"))[:26].mean())
    assert (itself.difference_interval, itself.ahead, itself.behind) == ((0, 0), 0, 0)
    assert "Better than fixed" in str(found) and "No clear difference from Averaging" in str(found)
    level = found.by_task[0]
    leads = [x.baselines[0].difference for x in level.slices]
    assert level.name == "level" and leads[0] > 0 > leads[4] and leads[-1] > 0
    assert sum(x.trials for x in level.slices) == found.trials
    for worst in found.worst_tasks:
        again = sum(reward for _, reward in play(Averaging(), Gauge(worst.task), worst.seed))
        assert again == pytest.approx(worst.trial_return, rel=1e-4)


def test_a_nameless_baseline_and_wide_margins_print_plainly():
    text = str(beliefrl.evaluate(Averaging, env=family, baseline=lambda _: [150.0], trials=64))
    assert "Lead on baseline" in text and re.search(r"± \d\d0\b", text) and "e+" not in text


def test_the_command_sweeps_past_the_range_and_gives_labels_by_task(capsys, tmp_path):
    (tmp_path / "labels.toml").write_text('function = "gauges:labels"\nfar = "reward < -100.5"')
    asked = ["--env", "gauges:family", "--labels", str(tmp_path / "labels.toml"), "--steps", "3"]
    main(["evaluate", "gauges:fixed", *asked, "--vary", "level=200,240,350", "tilt=5..6", "--json"])
    found = json.loads(capsys.readouterr().out)
    level, tilt, *_ = found["by_task"]
    rows = [
        (x["low"], x["trial_return"], x["labels"]["high"]["share"], x["labels"]["far"]["share"])
        for x in level["slices"]
    ]
    assert rows == [(200, 0, 0, 0), (240, -120, 1, 0), (350, -450, 1, 1)]
    assert 5 < tilt["slices"][0]["low"] < tilt["slices"][-1]["high"] < 6
    assert found["worst_tenth"] == -450 and level["explained"] == 1


def test_a_compiled_family_is_swept_and_an_export_ties_with_its_run(tiny_run, tmp_path):
    export = beliefrl.export(tiny_run, out=tmp_path / "export")
    found = beliefrl.evaluate(tiny_run, baseline=export, vary=["goal[0]=0..1"], trials=32)
    assert {x.low[0] for x in found.by_task[0].slices} == {0, 1}
    assert found.baselines[0].difference == 0 and list(found.references) == ["random"]


def test_training_shows_the_baseline_also_after_a_resume(capsys, tmp_path):
    run = beliefrl.train(
        "memoryless", "gauges:family", out=tmp_path / "r", config=SHORT, baseline="gauges:fixed"
    )
    assert capsys.readouterr().err.count("against fixed") == 2
    beliefrl.resume(run.path, frames=2304)
    assert "against fixed" in capsys.readouterr().err
    (gone := tmp_path / "gone.py").write_text("from gauges import fixed as agent")
    beliefrl.resume(run.path, frames=3072, baseline=f"{gone}:agent")
    assert "against agent (1)" in capsys.readouterr().err
    gone.unlink()
    assert beliefrl.resume(run.path, frames=3840).finished
    assert beliefrl.resume(run.path, frames=4608, baseline=failing).finished
    assert "The baseline failing is left out" in capsys.readouterr().err


def wound_up(observation, total=[0.0]):  # noqa: B006
    total[0] += 1
    return np.array(total)


def failing(observation):
    return np.array([1 / int(observation[1] < 0.9)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gauges:fixed"], "Give this controller one with --env"),
        (["gauges:fixed", "--env", "gridworld"], "controller's action"),
        (["gauges:fixed", "--env", "gauges:family", "--checkpoint", "best"], "Only a run has"),
        (["gauges:fixed", "--env", "gauges:family", "--vary", "levle=1..2"], "level"),
        (["gauges:fixed", "--env", "gauges:family", "--baseline", "nowhere"], "does not exist"),
        ([f"{__name__}:wound_up", "--env", "gauges:family"], "controller keeps state"),
        ([f"{__name__}:failing", "--env", "gauges:family"], "ZeroDivisionError"),
    ],
)
def test_a_wrong_request_is_refused(capsys, arguments, message):
    assert message in refusal(capsys, "evaluate", *arguments)


def test_names_must_fit_the_spaces():
    with pytest.raises(beliefrl.UsageError, match="observation_names must be 3 texts"):
        beliefrl.evaluate(fixed, env=dataclasses.replace(family, observation_names=["one"]))


@dataclasses.dataclass
class Derived:
    level: float
    tilt: float = dataclasses.field(init=False)

    def __post_init__(self):
        self.tilt = 2 * self.level


def test_a_sweep_builds_each_task_anew_and_keeps_real_numbers_real():
    def make(task):
        return Gauge(gauges.draw(np.random.default_rng(0)) | {"level": task.tilt})

    listed = beliefrl.TaskFamily(make, train_tasks=[Derived(2), Derived(0.5)], max_episode_steps=1)
    found = beliefrl.evaluate(fixed, env=listed, vary="level=1..3", trials=8)
    for worst in found.worst_tasks:
        assert worst.task["level"] % 1
        assert worst.trial_return == pytest.approx(2 * (2 * worst.task["level"] - 200))
    with pytest.raises(beliefrl.UsageError, match="whole numbers only"):
        beliefrl.evaluate(lambda seen: 0, env="gridworld", vary="goal[0]=0.2..0.9")


def test_a_function_is_given_the_mask_and_must_keep_to_it():
    masked = beliefrl.TaskFamily(
        lambda task: ByInfo(), train_tasks=[True, False], max_episode_steps=6
    )
    found = beliefrl.evaluate(lambda seen, action_mask: action_mask.argmax(), env=masked, trials=2)
    assert [x.low for x in found.by_task[0].slices] == [False, True]
    with pytest.raises(beliefrl.UsageError, match="the mask forbids"):
        beliefrl.evaluate(lambda seen: 0, env=masked, trials=2)


def test_controllers_in_python_play_a_batched_simulator(tmp_path):
    def make(tasks):
        return SyncVectorEnv([lambda x=x: TimeLimit(Gauge(x), STEPS) for x in tasks])

    batched = dataclasses.replace(family, make_env=make, batch_size=4)
    found = beliefrl.evaluate(fixed, env=batched, baseline=Averaging, trials=12)
    for worst in found.worst_tasks:
        again = sum(reward for _, reward in play(Averaging(), Gauge(worst.task), worst.seed))
        assert again == pytest.approx(worst.baselines["Averaging"], rel=1e-4)
    assert beliefrl.certify(fixed, env=batched, episodes=12, progress=False).episodes == 12
