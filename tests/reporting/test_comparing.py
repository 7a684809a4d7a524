"""A comparison's statistics against SciPy, and its tables and page."""

import csv
import dataclasses
import shutil

import numpy as np
import pytest
from helpers import refusal
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import beliefrl
from beliefrl.reporting.comparing import statistics
from beliefrl.reporting.comparing.scores import Comparison
from beliefrl.reporting.comparing.tables import all_tables
from beliefrl.store.folder import Folder
from beliefrl.store.outcomes import Outcome, Results

RUNS = st.lists(st.integers(-3, 3), min_size=1, max_size=7).map(lambda x: np.array(x) / 2)
SAMPLE = [np.random.default_rng(n).normal(n / 10, n / 20, n) for n in (8, 12, 10)]
OTHER = [np.random.default_rng(n).normal(1, 0.5, n) for n in (9, 7, 11)]


def chance(scores, others):
    pairs = zip(scores, others, strict=True)
    u = [
        stats.mannwhitneyu(x, y, axis=-1, method="asymptotic")[0] / x.shape[-1] / y.shape[-1]
        for x, y in pairs
    ]
    return np.mean(u, axis=0)


@given(st.lists(st.tuples(RUNS, RUNS), min_size=1, max_size=4))
def test_point_estimates_match_scipy(pairs):
    scores, others = zip(*pairs, strict=True)
    assert statistics.interquartile_mean(scores) == pytest.approx(
        stats.trim_mean(np.concatenate(scores), 0.25)
    )
    assert statistics.improvement(scores, others).value == pytest.approx(chance(scores, others))
    thresholds = np.array([-1, 0, 0.2])
    above = np.mean([stats.ecdf(x).sf.evaluate(thresholds) for x in scores], axis=0)
    np.testing.assert_allclose(statistics.profile(scores, thresholds).value, above, atol=1e-12)
    gap = np.mean([np.mean([max(0, 1 - x) for x in runs]) for runs in scores])
    assert statistics.optimality_gap(scores) == pytest.approx(gap)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            lambda: statistics.estimate(statistics.interquartile_mean, SAMPLE),
            lambda *x, axis: stats.trim_mean(np.concatenate(x[:3], axis), 0.25, axis),
        ),
        (
            lambda: statistics.estimate(statistics.median, SAMPLE),
            lambda *x, axis: np.median([runs.mean(axis) for runs in x[:3]], 0),
        ),
        (lambda: statistics.improvement(SAMPLE, OTHER), lambda *x, axis: chance(x[:3], x[3:])),
        (
            lambda: statistics.profile(SAMPLE, np.ones(1)),
            lambda *x, axis: np.mean([(runs > 1).mean(axis) for runs in x[:3]], 0),
        ),
    ],
)
def test_intervals_match_scipy_s_bootstrap_of_each_sample_apart(ours, theirs):
    found = stats.bootstrap([*SAMPLE, *OTHER], theirs, method="percentile", rng=1)
    low, high = found.confidence_interval
    np.testing.assert_allclose(np.ravel(ours()[1:]), (low, high), atol=0.06 * (high - low))


def outcome(method="a", env="e", seed=0, value=5.0, references=None, **protocol):
    evaluation = {"trial_return": value, "episode_returns": [value], "protocol": "some trials"}
    return Outcome(
        env=env,
        method=method,
        seed=seed,
        frames=10,
        seconds=1.0,
        evaluation=evaluation | {"references": references or {"random": 1.0}},
        training_return=None,
        curve=[[5, 0.0], [10, value]],
        protocol={"protocol": "own", "split": "test"} | protocol,
        settings="",
    )


@pytest.mark.parametrize(
    ("references", "scales", "score"),
    [
        ({"random": 1, "oracle": 17, "bayes_optimal": 9}, {}, 0.5),
        ({"random": 1, "oracle": 17, "scripted": 9}, {}, 0.25),
        ({"random": 1}, {}, 0.8),
        ({"random": 1, "oracle": 17}, {"e": [4, 14]}, 0.1),
        ({"random": 8}, {}, -1),
    ],
)
def test_scores_run_from_random_to_the_best_reference(references, scales, score):
    outcomes = [outcome(x, value=y, references=references) for x, y in (("a", 5), ("b", 6))]
    assert Comparison(Results(outcomes=outcomes, scales=scales)).scores["a"] == [score]


def test_a_method_that_lacks_an_environment_is_not_pooled():
    compared = Comparison(Results(outcomes=[outcome(), outcome(env="f"), outcome("b")]))
    assert compared.ranked == ["a"] and "lack of an environment: b" in compared.caveats[0]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (outcome("b", tasks=20), "different protocols"),
        (outcome(env="f", protocol="sdvt"), "protocol own against sdvt"),
        (outcome(env="f", split="train"), "split test against train"),
        (outcome(), "seed 0 twice"),
        (dataclasses.replace(outcome(seed=1), settings="other"), "differ in settings"),
    ],
)
def test_studies_that_cannot_be_pooled_are_refused(tmp_path, capsys, other, expected):
    files = [tmp_path / "one.json", tmp_path / "two.json"]
    for file, each in zip(files, (outcome(), other), strict=True):
        Results(outcomes=[each]).write(file)
    assert expected in refusal(capsys, "report", *files, "--out", tmp_path / "page.html")
    assert sorted(tmp_path.iterdir()) == files


def test_names_stay_text_in_every_format(tmp_path):
    names = ["=1+1", "<script>x</script>", r"[a_b] 50% & $\input{x}$ | RL²"]
    outcomes = [outcome(x, "@e", seed, -seed - len(x) / 3) for x in names for seed in range(3)]
    Results(outcomes=outcomes, failures={"<i>": "<u>"}).write(tmp_path / "results.json")
    page = beliefrl.report(tmp_path / "results.json").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and not any(x in page for x in ("<script", "<i>", "<u>"))
    folder = tmp_path / "report"
    with (folder / "returns.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(x["environment"], x["method"]) for x in rows] == [
        ("'@e", x) for x in ("'=1+1", *names[1:])
    ]
    assert [float(rows[0][f"trial_return{x}"]) for x in ("", "_high")] == pytest.approx(
        [-7 / 3, -4 / 3], abs=0.34
    )
    latex, markdown = ((folder / f"returns.{x}").read_text(encoding="utf-8") for x in ("tex", "md"))
    assert r"{[}a\_b{]} 50\% \& \$\textbackslash{}input\{x\}\$ \textbar{} RL² & 3" in latex
    assert r"| \[a\_b\] 50% \& \$\\input{x}\$ \| RL² | 3 |" in markdown
    for name in ("aggregates", "profiles", "improvement", "curves"):
        assert (folder / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("cell", "parts", "named"),
    [("gru", {}, "gru"), ("linear", {"a": "Term"}, "linear, Term"), ("gru", {"a": "Own"}, "Own")],
)
def test_a_comparison_names_each_method_s_memory_and_parts(tiny_run, cell, parts, named):
    folder = Folder(tiny_run)
    record = folder.read_record()
    record = dataclasses.replace(
        record, settings=record.settings | {"encoder.cell": cell}, parts=parts
    )
    known = {"env": "e", "method": "a", "protocol": outcome().protocol}
    found = Outcome.of(folder, record, outcome().evaluation, **known)
    rows = all_tables(Comparison(Results(outcomes=[found])))["parts"].rows
    assert [row[2] for row in rows] == [named]


def test_many_single_runs_are_compared_by_the_settings_that_differ(tmp_path, tiny_run, capsys):
    record = Folder(tiny_run).read_record()

    def copy(index, **changes):
        folder = Folder(shutil.copytree(tiny_run, tmp_path / f"run{index}"))
        settings = record.settings | {"ppo.clip": 0.1 + index % 2 / 10}
        dataclasses.replace(record, seed=index, settings=settings, **changes).write(
            folder.record_file
        )
        return folder.path

    runs = [copy(index) for index in range(13)]
    beliefrl.report(*runs, out=tmp_path / "all.html")
    rows = (tmp_path / "all" / "returns.csv").read_text().splitlines()[1:]
    assert [row.split(",")[1:3] for row in rows] == [
        ["varibad ppo.clip=0.1", "7"],
        ["varibad ppo.clip=0.2", "6"],
    ]
    other = copy(13, env_settings=record.env_settings | {"env.size": 7})
    assert "env.size 5 against 7" in refusal(capsys, "report", *runs, other)
