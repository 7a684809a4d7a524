import dataclasses
import json
import os
import shutil
import signal
import time

import host_envs
import numpy as np
import pytest
from helpers import Doors, assert_same_run, fingerprint, flags, refusal, start
from study_project import QUICK, comparable, project

import beliefrl
from beliefrl.store.folder import Folder
from beliefrl.store.metrics import read_columns
from beliefrl.training.starting import train_together

SEARCH = "[search]\nseeds = [7]\nsettings.ppo.learning_rate = [1e-9, 0.03, 1e30]\n"
STUDY = f'methods = ["memoryless"]\nenvs = ["line.py:family"]\nseeds = [0, 1]\n{QUICK}{SEARCH}'
SMALL = {"run.trials_per_iteration": 8, "run.evaluations": 1, "run.evaluation_trials": 8}


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searched")
    return beliefrl.study(
        project(folder / "code", STUDY), out=folder / "out", jobs=1, progress=False
    )


@pytest.fixture
def moved(searched, tmp_path):
    """(the study's file, its folder) in another place"""
    shutil.copytree(searched.path.parent, tmp_path, dirs_exist_ok=True)
    return tmp_path / "code" / "study.toml", tmp_path / "out"


def test_settings_are_chosen_on_other_seeds_and_a_failure_stops_nothing(searched):
    (search,) = json.loads((searched.path / "results.json").read_text())["tuning"]
    still, learned, diverged = search["returns"]
    assert diverged is None and learned > still and search["chosen"] == 1
    assert [x["seed"] for x in searched.results] == [0, 1] and not searched.failures
    assert {x.name for x in searched.path.glob("tuning/*/*/*/seed-*")} == {"seed-7"}
    (run,) = searched.path.glob("runs/*/*/seed-1")
    assert Folder(run).read_record().settings["ppo.learning_rate"] == 0.03
    assert beliefrl.evaluate(run).trial_return == pytest.approx(
        searched.results[1]["evaluation"]["trial_return"]
    )
    assert "The search" in searched.report.read_text() and "memoryless" in str(searched)


@pytest.mark.slow
def test_a_candidate_whose_process_is_killed_once_still_counts(searched, tmp_path):
    file = project(tmp_path / "code", STUDY.replace("[0, 1]", "[0]").replace("1e-9, ", ""))
    with file.with_name("line.py").open("a") as source:
        source.write(
            "import sys\n"
            f"if sys.argv[0].endswith('processes.py') and os.getpid() != {os.getpid()}:\n"
            f"    if not os.path.exists(mark := '{tmp_path}/killed'):\n"
            "        os.mkdir(mark)\n"
            "        os.kill(os.getpid(), 9)\n"
        )
    study = beliefrl.study(file, out=tmp_path / "out", jobs=1, progress=False)
    assert (tmp_path / "killed").exists()
    assert study.results[0]["evaluation"] == searched.results[0]["evaluation"]


def test_running_again_does_only_what_is_missing(searched, moved, capsys):
    file, out = moved
    (cell,) = out.glob("runs/*/*")
    before = fingerprint(cell / "seed-0") | fingerprint(out / "tuning")
    (cell / "seed-1" / "outcome.json").unlink()
    max((cell / "seed-1" / "checkpoints").iterdir()).unlink()
    file.write_text(STUDY.replace("[0, 1]", "[0, 1, 2]"))
    with (file.parent / "line_helper.py").open("a") as helper:
        helper.write("# A comment changes nothing.\n")
    again = beliefrl.study(file, out=out, jobs=1)
    assert "Added to seeds: 2." in capsys.readouterr().err
    assert comparable(again)[:2] == comparable(searched) and len(again.results) == 3
    assert fingerprint(cell / "seed-0") | fingerprint(out / "tuning") == before
    assert_same_run(cell / "seed-1", *searched.path.glob("runs/*/*/seed-1"))


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("study.toml", "480", "960", "run.frames 480 is now 960"),
        ("study.toml", "0.03", "0.02", "search"),
        ("study.toml", "[settings]", "[evaluate]\ntrials = 9\n[settings]", "evaluate.trials"),
        ("line_helper.py", "2.0", "3.0", "the file line_helper.py"),
        ("gain.txt", "1.5", "2.5", "the file gain.txt"),
    ],
)
def test_an_edited_study_says_what_changed_and_touches_nothing(
    moved, capsys, name, old, new, expected
):
    file, out = moved
    edited, before = file.with_name(name), fingerprint(out)
    edited.write_text(edited.read_text().replace(old, new))
    assert expected in refusal(capsys, "study", file, "--out", out)
    assert fingerprint(out) == before


def test_redone_runs_are_set_aside_and_failures_are_reported(moved):
    file, out = moved
    old = {key.replace(str(out), ""): x for key, x in fingerprint(out / "runs").items()}
    wild = '{ name = "wild", method = "memoryless", settings.ppo.learning_rate = 1e30 }'
    diverging = f'[{wild}, "memoryless"]'
    file.write_text(
        STUDY.replace(SEARCH, "").replace('["memoryless"]', diverging).replace("[0, 1]", "[0]")
    )
    process = start("study", file, "--out", out, "--redo-changed", "--jobs", 1)
    printed, said = process.communicate()
    assert process.returncode == 1 and "1 of the runs failed" in said and "not finite" in said
    assert "memoryless" in printed and "wild" not in printed
    aside = out / "superseded" / "1"
    assert {key.replace(str(aside), ""): x for key, x in fingerprint(aside / "runs").items()} == old
    assert "not finite" in (out / "report.html").read_text()


@pytest.mark.slow
def test_a_stopped_study_saves_its_runs_and_has_one_writer(tmp_path, capsys):
    content = STUDY.replace(SEARCH, "").replace("480", "1e9")
    content = content.replace("run = {", "run = { checkpoint_seconds = 0.1,")
    file, out = project(tmp_path / "code", content), tmp_path / "out"
    process, deadline = start("study", file, "--out", out, "--jobs", 1), time.monotonic() + 180
    while not list(out.glob("runs/*/*/*/checkpoints/*.safetensors")):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.1)
    assert "in use" in refusal(capsys, "study", file, "--out", out)
    process.send_signal(signal.SIGTERM)
    assert "The same command goes on" in process.communicate()[1] and process.returncode
    (run,) = out.glob("runs/*/*/*")
    with Folder(run).locked():
        assert read_columns(run / "metrics.csv")["frames"][-1] == beliefrl.Run(run).frames


@pytest.mark.slow
def test_a_process_that_dies_fails_only_its_own_run(tmp_path):
    parent = os.getpid()

    def make_env(task):
        if "PJRT_NPROC" in os.environ and os.getppid() == parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return host_envs.doors().make_env(task)

    envs = [{"name": "fatal", "env": dataclasses.replace(host_envs.doors(), make_env=make_env)}]
    envs.append(
        {"name": "doors", "env": host_envs.doors(), "settings": {"env.episodes_per_trial": 3}}
    )
    asked = {
        "methods": ["memoryless"],
        "envs": envs,
        "seeds": range(1),
        "frames": 50,
        "settings": SMALL,
    }
    done = beliefrl.study(asked, out=tmp_path, jobs=1, progress=False)
    assert "died of signal SIGKILL" in done.failures["runs/fatal/memoryless/seed-0"]
    assert [(x["env"], len(x["evaluation"]["episode_returns"])) for x in done.results] == [
        ("doors", 3)
    ]


@pytest.mark.slow
def test_logs_lead_to_an_offline_agent_and_that_to_a_certified_controller(tmp_path):
    offline = {"name": "logged", "frames": 2000, "collect": {"tasks": 4, "frames": 800}}
    distill = {
        "teacher": "logged",
        "frames": 200,
        "labels": {"paid": "reward > 0.5"},
        "settings": SMALL,
    }
    distill |= {"properties": ['P=? [F "paid"]'], "episodes": 64}
    asked = {"envs": ["bandit"], "seeds": [3], "offline": [offline], "distill": [distill]}
    asked |= {"settings": {"run.evaluations": 1}, "evaluate": {"trials": 16}}
    done = beliefrl.study(asked, out=tmp_path, jobs=1, progress=False)
    assert not done.failures
    teacher, student = done.results
    assert (teacher["method"], student["teacher"]) == ("logged", "logged")
    assert 0 <= student["claims"][0]["low"] < student["claims"][0]["high"] <= 1
    logs = Folder(tmp_path / "runs/bandit/logged/seed-3").read_record().logs["path"]
    assert logs.startswith(str(tmp_path)) and (tmp_path / "report" / "certificates.tex").exists()


def test_seeds_in_one_program_learn_what_each_learns_alone(tmp_path):
    # Trials differ in length, so the seeds finish at different iterations.
    settings = SMALL | {"run.frames": 325}
    outs = {seed: tmp_path / str(seed) for seed in (4, 5, 6)}
    assert train_together(outs, "memoryless", Doors(), "default", settings)
    together = [read_columns(out / "metrics.csv") for out in outs.values()]
    assert len({len(x["frames"]) for x in together}) > 1
    beliefrl.train(
        "memoryless", Doors(), out=tmp_path / "one", seed=5, config=settings, progress=False
    )
    for name, values in read_columns(tmp_path / "one" / "metrics.csv").items():
        np.testing.assert_allclose(together[1][name], values, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_batches_spread_over_devices(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    asked = {"methods": ["memoryless"], "envs": ["bandit"], "seeds": [0, 1, 2, 3], "frames": 160}
    done = beliefrl.study(
        asked | {"settings": SMALL}, out=tmp_path, jobs=2, batch=2, progress=False
    )
    devices = [result["device"] for result in done.results]
    assert devices[0] == devices[1] != devices[2] == devices[3]
    assert len({result["training_return"] for result in done.results}) > 1
    assert (tmp_path / "workers.log").read_text() == ""


@pytest.mark.slow
def test_metrics_reach_an_offline_weights_and_biases_run(tmp_path, monkeypatch):
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    settings = SMALL | {"run.frames": 160, "run.wandb": "my-project"}
    process = start("train", "memoryless", "bandit", "--out", tmp_path / "run", *flags(settings))
    assert "Weights" not in process.communicate()[1] and process.returncode == 0
    (file,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    content, metrics = file.read_bytes(), read_columns(tmp_path / "run" / "metrics.csv")
    assert all(text.encode() in content for text in ("my-project", "ppo.clip", "eval/return"))
    assert f"{metrics['loss/value'][-1]:.9f}"[:6].encode() in content
