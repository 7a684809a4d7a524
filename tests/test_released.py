"""What each release stored must open in every later one.

Run this file at a release, to add an archive of what it stores. Never change an old archive.
"""

import json
import os
import runpy
import shutil
import tempfile
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from helpers import latest_checkpoint
from safetensors.numpy import load_file

import beliefrl
from beliefrl.data.logs.config import DataConfig
from beliefrl.data.logs.reading import read_logs
from beliefrl.envs.spaces import categories, vector_to_observation
from beliefrl.methods.distillation.objectives import OBJECTIVES
from beliefrl.methods.registry import BUILT_IN, find_method
from beliefrl.runs.folder import Folder
from beliefrl.runs.setup import plan
from beliefrl.settings.tree import flatten

ARCHIVES = Path(__file__).with_name("released")
LOGS = ("logs.csv", "logs.parquet", "logs.npz")
ENVS = dict.fromkeys(BUILT_IN, "gridworld") | {"drqv2": "pixel-pendulum", "sdvt": "relay"}
ENVS |= dict.fromkeys(("rl2", "ldm", "borel", "mql", "sac"), "semicircle")
ENVS |= dict.fromkeys(("dqn", *OBJECTIVES), "cartpole") | {"imitation": "gridworld"}
# A student of an agent with memory carries that agent's encoder.
TEACHERS = dict.fromkeys(OBJECTIVES, "dqn") | {"imitation": "varibad"}
SHORT = {"run.frames": 600, "run.trials_per_iteration": 4, "run.evaluations": 1}
SHORT |= {"run.evaluation_trials": 4, "run.keep_checkpoints": 1, "run.workers": 0}
STUDY = 'methods = ["memoryless"]\nenvs = ["bandit"]\nseeds = [0, 1]\n'
SMALL = {"buffer_trials": 8, "capacity": 200, "minibatches": 2, "batch_steps": 8, "updates": 2}
SMALL |= {"channels": 2, "trunk": 4, "width": 4, "hidden_size": 8}


def expectations(archive):
    with ZipFile(archive) as opened:
        return json.loads(opened.read("expected.json"))


def stored(kind):
    return [
        pytest.param(archive, name, id=f"{archive.stem}-{name}")
        for archive in sorted(ARCHIVES.glob("*.zip"))
        for name in expectations(archive)[kind]
    ]


@pytest.fixture
def release(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    return tmp_path


def conduct(agent, run):
    """Its actions, and its belief if it has one, on a made-up trial."""
    spec, rng, said = Folder(run).read_record().spec, np.random.default_rng(0), []
    counts = np.array(categories(spec.observation_space))

    def observation():
        drawn = rng.random(len(counts))
        vector = np.where(
            counts, np.floor(drawn * counts), drawn * (255 if len(counts) > 99 else 1)
        )
        return vector_to_observation(spec.observation_space, vector)

    agent.new_task(np.ones(spec.task_size) if run.name == "oracle" else None)
    for step in range(12):
        said += np.ravel(agent.act(observation())).tolist()
        agent.observe(observation(), rng.normal(), step == 5)
    return said + np.ravel(getattr(agent, "belief", None) or []).tolist()


def sums(logs):
    """Of every column, weighted by the row so that the order counts."""
    read = read_logs(logs, DataConfig())
    columns = (*read.steps, read.borders, read.episode_task, read.parameters)
    return [float(np.sum(np.arange(1, len(x) + 1) @ np.float64(x))) for x in columns]


def test_the_newest_release_kept_a_run_of_every_method():
    newest = max(ARCHIVES.glob("*.zip"), key=lambda x: [*map(int, x.stem.split("."))])
    assert expectations(newest)["runs"].keys() >= {*BUILT_IN, *OBJECTIVES}


@pytest.mark.parametrize(("archive", "name"), stored("runs"))
def test_a_released_run_acts_as_it_did_and_its_training_state_opens(release, archive, name):
    run = release / name
    found = conduct(beliefrl.load(run), run)
    np.testing.assert_allclose(found, expectations(archive)["runs"][name], atol=1e-4)
    if name != "adapted":
        frames = beliefrl.Run(run).frames
        assert beliefrl.resume(run, progress=False, **moved(release, name)).frames == frames > 0


@pytest.mark.slow
@pytest.mark.parametrize(("archive", "name"), stored("runs"))
def test_a_released_run_is_evaluated_reported_and_trained_further(release, archive, name):
    run = beliefrl.Run(release / name)
    assert np.isfinite(beliefrl.evaluate(run, trials=4).trial_return)
    page = beliefrl.report(run).read_text(encoding="utf-8")
    assert archive.stem in page
    if name != "adapted":
        assert "<img" in page
        frames, before = run.frames + 1, load_file(latest_checkpoint(run))
        beliefrl.resume(run, frames=frames, progress=False, **moved(release, name))
        after = load_file(latest_checkpoint(run))
        assert run.frames >= frames and any((before[x] != after[x]).any() for x in before)


@pytest.mark.parametrize(("archive", "name"), stored("logs"))
def test_released_logs_hold_the_same_steps(release, archive, name):
    assert sums(release / name) == pytest.approx(expectations(archive)["logs"][name], rel=1e-6)


@pytest.mark.parametrize(("archive", "name"), stored("exports"))
def test_a_released_export_acts_as_it_did_with_its_own_runner_and_a_new_one(release, archive, name):
    folder, run = release / name, release / "rl2"
    fresh = beliefrl.export(run, out=release / "fresh")
    for runner in (shutil.copy(folder / "agent.py", release), fresh / "agent.py"):
        agent = runpy.run_path(shutil.copy(runner, folder))["Agent"]()
        np.testing.assert_allclose(
            conduct(agent, run), expectations(archive)["exports"][name], atol=1e-4
        )


@pytest.mark.parametrize(("archive", "name"), stored("certificates"))
def test_a_released_certificate_is_still_that_of_its_controller(release, archive, name):
    controller = expectations(archive)["certificates"][name]
    assert controller in beliefrl.report(release / name).read_text(encoding="utf-8")
    exported = beliefrl.export(release / name, out=release / "fresh") / "agent.json"
    assert json.loads(exported.read_text())["controller"] == controller


@pytest.mark.parametrize(("archive", "name"), stored("studies"))
def test_a_released_study_keeps_its_results_and_takes_another_seed(release, archive, name):
    file = release / f"{name}.toml"
    file.write_text(file.read_text().replace("[0, 1]", "[0, 1, 2]"))
    *kept, added = beliefrl.study(file, out=release / name, jobs=1, progress=False).results
    for now, before in zip(kept, expectations(archive)["studies"][name], strict=True):
        assert now.items() >= before.items() and added["settings"] == now["settings"]


def moved(release, name):
    if name in OBJECTIVES:
        return {"teacher": release / TEACHERS[name]}
    return {"data": release / LOGS[1]} if name == "borel" else {}


def tiny(definition, env):
    spec = plan("memoryless", env, "default", 0, {"run.workers": 0}).record.spec
    settings = {}
    for name, value in flatten(definition.defaults(spec)).items():
        if name.endswith("layers"):
            settings[name] = [8]
        elif value and (last := name.rpartition(".")[2]) in SMALL:
            settings[name] = SMALL[last]
    if env not in ("relay", "bandit"):
        settings["env.max_episode_steps"] = 10
    return settings | SHORT | ({"env.size": 24} if env == "pixel-pendulum" else {})


def store_one_of_everything():
    """In the working directory. Returns what later versions must find."""
    quiet = {"progress": False}
    few = {"run.trials_per_iteration": 4, "env.max_episode_steps": 10}
    beliefrl.collect("semicircle", out=LOGS[1], tasks=4, frames=1600, config=few, **quiet)
    for name in LOGS[::2]:
        beliefrl.data_convert(LOGS[1], out=name)
    for name, env in ENVS.items():
        config = tiny(OBJECTIVES.get(name) or find_method(name), env)
        if name in OBJECTIVES:
            given = {"teacher": TEACHERS[name], "objective": name}
            beliefrl.distill(env, out=name, config=config, **given, **quiet)
        else:
            given = {"borel": {"data": LOGS[1]}, "bimrl": {"preset": "full"}}.get(name, {})
            beliefrl.train(name, env, out=name, config=config, **given, **quiet)
    path = np.linspace([0, 0], [1, 0], 11)
    walk = {"observations": path, "actions": 10 * np.diff(path, axis=0), "rewards": np.zeros(10)}
    beliefrl.adapt("mql", [walk], out="adapted")
    certificate = beliefrl.certify("imitation", episodes=200, **quiet)
    settings = "".join(f"{k} = {v}\n" for k, v in tiny(find_method("memoryless"), "bandit").items())
    Path("study.toml").write_text(f"{STUDY}[settings]\n{settings}")
    study = beliefrl.study("study.toml", out="study", **quiet)
    for page in Path("study").glob("report*"):
        shutil.rmtree(page) if page.is_dir() else page.unlink()
    exported = runpy.run_path(str(beliefrl.export("rl2", out="export") / "agent.py"))["Agent"]()
    return {
        "runs": {x: conduct(beliefrl.load(x), Path(x)) for x in (*ENVS, "adapted")},
        "logs": {name: sums(name) for name in LOGS},
        "exports": {"export": conduct(exported, Path("rl2"))},
        "certificates": {"imitation": certificate.controller},
        "studies": {"study": study.results},
    }


if __name__ == "__main__":
    archive = ARCHIVES.resolve() / f"{beliefrl.__version__}.zip"
    assert not archive.exists(), "Raise the version first."
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("expected.json").write_text(json.dumps(store_one_of_everything()))
        shutil.make_archive(str(archive).removesuffix(".zip"), "zip")
