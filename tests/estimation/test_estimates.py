import dataclasses
import enum
import json
import runpy
import shutil
from typing import NamedTuple
from unittest import mock

import c_programs
import gauges
import jax
import numpy as np
import pytest
from c_programs import InC, on_a_cortex_m4, self_tested
from gauges import STEPS, Secretive, draw, play
from helpers import TINY, calibrating, fingerprint
from scipy import stats

import beliefrl
from beliefrl.envs.parameters import find_parameters, plain, with_value, within_limit
from beliefrl.estimation import fitting
from beliefrl.estimation.alarm import Alarm, fit_alarm, with_threshold
from beliefrl.reporting import curves
from beliefrl.reporting.source import RunData
from beliefrl.store.estimates import remembered
from beliefrl.store.folder import Folder

SHORT = {"run.frames": 768, "run.trials_per_iteration": 64, "run.evaluations": 1, "run.workers": 0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The policy is hardly trained: the estimate needs only its trials."""
    out = tmp_path_factory.mktemp("gauge") / "run"
    beliefrl.train("memoryless", "gauges:secretive", out=out, config=SHORT, progress=False)
    before = fingerprint(out)
    asked = {"baseline": "gauges:fixed", "labels": gauges.labels, "trials": 4000}
    beliefrl.calibrate(out, progress=False, **asked)
    assert before.items() <= fingerprint(out).items()
    return out


@pytest.fixture(scope="module")
def played(run):
    """By step: each trial's task, readings so far, estimates and alarm."""
    agent, rng, found = beliefrl.load(run), np.random.default_rng(1), {2: [], STEPS: []}
    for seed in range(600):
        readings = []
        for observation, _ in play(agent, Secretive(task := draw(rng)), seed):
            readings.append(observation[0])
            if len(readings) in found:
                found[len(readings)].append((task, [*readings], agent.estimate(0.9), agent.alarm))
    return found


@pytest.mark.parametrize("steps", [2, STEPS])
def test_intervals_are_calibrated_and_as_narrow_as_the_exact_posterior(played, steps):
    tasks, readings, estimates, _ = zip(*played[steps], strict=True)
    for name in ("level", "tilt", "age"):
        _, low, high = np.transpose([x[name] for x in estimates])
        truth = np.array([x[name] for x in tasks])
        assert ((low <= truth) & (truth <= high)).mean() == pytest.approx(0.9, abs=0.04)
    variance = 1 / (gauges.PRIOR_SPREAD**-2 + steps / gauges.NOISE**2)
    evidence = gauges.PRIOR_MEAN / gauges.PRIOR_SPREAD**2 + np.sum(readings, 1) / gauges.NOISE**2
    value, low, high = np.transpose([x["level"] for x in estimates])
    assert 0.9 < np.mean(high - low) / (2 * stats.norm.ppf(0.95) * variance**0.5) < 1.15
    assert np.abs(value - variance * evidence).mean() < 0.25 * variance**0.5


def test_it_keeps_the_prior_for_what_is_hidden_and_both_peaks_for_what_is_ambiguous(played):
    _, low, high = np.transpose([x["age"] for _, _, x, _ in played[STEPS]])
    np.testing.assert_allclose(np.log([low.mean(), high.mean()]), [-1.645, 1.645], atol=0.2)
    for task, _, estimate, _ in played[STEPS][:50]:
        if (size := abs(task["tilt"])) > 0.3:
            assert estimate["tilt"][1:] == pytest.approx([-size, size], abs=0.15)


def test_choices_get_probabilities_that_start_at_the_prior(run, played):
    first = beliefrl.load(run).estimate()
    assert list(first) == ["level", "tilt", "age", "<b>make</b>"]
    make = first["<b>make</b>"]
    assert tuple(make) == ("quiet", None, None) and first["age"].probabilities is None
    assert make.probabilities == pytest.approx({"loud": 0.25, "quiet": 0.75}, abs=0.03)
    right = [x["<b>make</b>"].probabilities[t["<b>make</b>"]] for t, _, x, _ in played[STEPS]]
    assert np.mean(right) > 0.97
    with pytest.raises(beliefrl.UsageError, match=r"such as 0\.9, not 90"):
        beliefrl.load(run).estimate(90)


class Stuck(Secretive):
    def step(self, guess):
        seen, *rest = super().step(guess)
        return np.array([seen[0], 0.5, seen[2]]), *rest


@pytest.mark.parametrize(
    "make", [Stuck, lambda x: Secretive(x, noise=3), lambda x: Secretive(x | {"tilt": 2.0})]
)
def test_the_alarm_is_rare_in_the_family_and_comes_with_a_fault(run, played, make):
    assert np.mean([alarm for *_, alarm in played[STEPS]]) <= 0.025
    agent, rng, alarms = beliefrl.load(run), np.random.default_rng(2), []
    for seed in range(40):
        list(play(agent, make(draw(rng)), seed))
        alarms.append(agent.alarm)
        assert agent.alarm == (agent.surprise > 1)
    assert np.mean(alarms) >= 0.9
    agent.new_task()
    assert agent.surprise == 0


def test_the_threshold_gives_the_stated_rate_on_fresh_trials():
    rng, valid = np.random.default_rng(0), np.ones((4000, 30), bool)
    taught, fresh, later = rng.standard_t(3, (3, *valid.shape, 40)).astype(np.float32)
    alarm = fit_alarm(taught, valid)
    alarm = with_threshold(alarm, alarm.surprises(fresh, valid, False)[:, -1], 0.01)
    assert (alarm.surprises(later, valid, False)[:, -1] > 1).mean() == pytest.approx(
        0.01, abs=0.005
    )
    watch = alarm.start()
    for signs in later[0]:
        watch = Alarm(*alarm).step(watch, signs, False)
    assert watch.surprise[0] == pytest.approx(alarm.surprises(later, valid, False)[0, -1], rel=1e-4)


def test_an_export_says_the_same_also_past_the_trials_length(run, tmp_path):
    folder = beliefrl.export(run, out=tmp_path / "export")
    exported = runpy.run_path(str(folder / "agent.py"))["Agent"]
    agents, task = (beliefrl.load(run), exported()), draw(np.random.default_rng(3))
    for _ in zip(*(play(x, Secretive(task), 0, 3 * STEPS) for x in agents), strict=True):
        one, other = (x.estimate(0.8) for x in agents)
        assert other["level"] == pytest.approx(one["level"], rel=1e-3)
        assert agents[1].surprise == pytest.approx(agents[0].surprise, abs=0.01)
    assert other["<b>make</b>"].value == task["<b>make</b>"]
    with pytest.raises(ValueError, match="estimates=False"):
        exported(estimates=False).estimate()


def test_c_files_that_disagree_on_the_estimate_cannot_be_built(run, tmp_path):
    folder = beliefrl.export(run, out=tmp_path / "c", format="c")
    c_programs.run(folder, "gcc", "-c", "controller.c")
    for size, complaint in ((0, "undefined reference"), (1, "is a size")):
        sources = (f"-DCONTROLLER_EVIDENCE={size}", "self_test.c", "controller.o", "-lm")
        with pytest.raises(AssertionError, match=complaint):
            c_programs.run(folder, "gcc", *sources)


def test_c_says_the_same_here_and_on_a_cortex_m4(run, tmp_path):
    folder = beliefrl.export(run, out=tmp_path / "c", format="c")
    assert "passed" in self_tested(folder) and "passed" in self_tested(
        folder, "-DCONTROLLER_EVIDENCE=0"
    )
    agents, task = (beliefrl.load(run), InC(folder)), draw(np.random.default_rng(3))
    for _ in zip(*(play(x, Secretive(task), 0, 3 * STEPS) for x in agents), strict=True):
        *real, make = agents[0].estimate(0.5).values()
        np.testing.assert_allclose(agents[1].estimate(0.5, 4)[:3], real, rtol=2e-3, atol=2e-3)
        assert agents[1].probabilities(3, 2) == pytest.approx(
            [*make.probabilities.values()], abs=1e-3
        )
    assert agents[1].names(4)[3] == "<b>make</b>"
    assert "passed" in on_a_cortex_m4(folder)


def test_the_report_opens_with_the_questions_and_keeps_names_as_text(run, tmp_path):
    page = beliefrl.report(run, out=tmp_path / "page.html").read_text()
    order = ["Is it better?", "from fixed", "Where does it fail?", "No range", "The label high"]
    order += ["How soon", "age: trials reveal next to nothing", "Return by task", "Labels by task"]
    order += ["What it sees and does", "The estimate over a trial", "be trusted?", "Returns on"]
    assert [page.index(x) for x in order] == sorted(page.index(x) for x in order)
    assert "&lt;b&gt;make" in page and "<b>make" not in page
    shown = json.loads((run / "assessment.json").read_text())["examples"][0]["played"]["fixed"]
    assert shown["actions"] == [["guess", [200.0] * STEPS]]


def test_a_damaged_estimate_leaves_the_agent_able_to_act(run, tmp_path):
    (file,) = (shutil.copytree(run, tmp_path / "run") / "estimates").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    list(
        play(agent := beliefrl.load(tmp_path / "run"), Secretive(draw(np.random.default_rng(0))), 0)
    )
    with pytest.raises(beliefrl.UsageError, match=r"damaged.*beliefrl calibrate"):
        _ = agent.alarm


def test_training_ends_with_it_and_another_checkpoint_says_why_it_has_none(tiny_run, tmp_path):
    with pytest.raises(beliefrl.UsageError, match=r"not been calibrated.*beliefrl calibrate"):
        beliefrl.load(tiny_run).estimate()
    with calibrating():
        beliefrl.train("varibad", "gridworld", out=tmp_path / "run", config=TINY, progress=False)
    agent = beliefrl.load(tmp_path / "run")
    assert agent.estimate()["goal"].probabilities[4, 4] == pytest.approx(1 / 21, abs=0.02)
    assert "no adaptation" in beliefrl.report(tmp_path / "run").read_text()
    with pytest.raises(beliefrl.UsageError, match="for another of its agents"):
        beliefrl.load(tmp_path / "run", checkpoint=4800).estimate()


@pytest.mark.slow
@pytest.mark.parametrize("write", ["save_assessment", "save_estimate"])
def test_resume_finishes_a_calibration_that_was_cut_off(tiny_run, tmp_path, write):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    with calibrating():
        cut = mock.patch(f"beliefrl.training.calibration.{write}", side_effect=SystemExit)
        with cut, pytest.raises(SystemExit):
            beliefrl.resume(run, progress=False)
        beliefrl.resume(run, progress=False)
    assert "goal" in beliefrl.load(run).estimate()
    assert RunData.read(beliefrl.Run(run), None).assessment is not None


class Kind(enum.Enum):
    A, B = 1, 2


class Pair(NamedTuple):
    gain: float
    cell: tuple


@dataclasses.dataclass(frozen=True)
class Unit:
    kind: Kind
    pair: Pair
    table: np.ndarray
    serial: str
    broken: bool


def test_fitting_queues_no_round_behind_another(run, tmp_path, monkeypatch):
    """Each waiting round holds its batches, which are gigabytes on long trials."""
    program, ready = fitting._round(), []

    def watched(parts, *others):
        ready.append(all(x.is_ready() for x in jax.tree.leaves(parts)))
        return program(parts, *others)

    monkeypatch.setattr(fitting, "_round", lambda: watched)
    beliefrl.calibrate(shutil.copytree(run, tmp_path / "run"), trials=600, progress=False)
    assert len(ready) > 2 and all(ready[1:])


def test_parameters_are_found_and_changed_by_the_users_names():
    def unit(rng, index):
        pair = Pair(rng.random(), (index % 2, index % 3))
        return Unit(Kind(1 + index % 2), pair, rng.random((2, 40)), f"n{index}", index > 3)

    rng = np.random.default_rng(0)
    units = [unit(rng, index) for index in range(40)]
    found = {x.name: x for x in find_parameters([*map(plain, units)], "task")}
    assert found["kind"].options == ("A", "B") and found["pair.gain"].options is None
    assert len(found["pair.cell"].options) == 6 and "serial" not in found
    kept = [x.name for x in within_limit([*found.values()])]
    assert kept == ["kind", "pair.gain", "pair.cell", "broken"]
    for name, value in {"kind": "B", "pair.gain": 7.0, "table[1][5]": 9.0}.items():
        changed = with_value(units[0], found[name].path, value)
        assert found[name].of(plain(changed)) == value != found[name].of(plain(units[0]))
        assert type(changed) is Unit and type(changed.pair) is Pair


def test_the_learning_curve_has_a_line_at_the_baseline_s_return(run):
    (fixed,) = beliefrl.evaluate(run, baseline="gauges:fixed", trials=2000).baselines
    figure = curves.returns([RunData.read(run, None)]).figure
    legend = figure.legends[0]
    (label,) = (x.get_text() for x in legend.get_texts() if x.get_text().startswith(fixed.name))
    level = float(label.split()[-1])
    assert level == pytest.approx(fixed.trial_return, rel=0.1)
    assert any(
        list(x.get_ydata()) == pytest.approx([level] * 2, 1e-3) for x in figure.axes[0].lines
    )


def test_an_edited_assessment_or_calibration_is_refused(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    file = copy / "assessment.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"frames": 1}))
    with pytest.raises(beliefrl.UsageError, match=r"assessment\.json is damaged.*calibrate"):
        beliefrl.report(copy)
    (copy / "calibration.json").write_text('{"format_version": 1, "baselines": 3}')
    with pytest.raises(beliefrl.UsageError, match=r"calibration\.json is damaged"):
        remembered(Folder(copy))
