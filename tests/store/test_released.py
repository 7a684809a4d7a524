"""What each release stored must open in every later one.

Run this file at a release, with PYTHONPATH=tests, to add an archive of what it stores. Never
change an old archive. Those in `released/added` were written later, by the same release's code.
"""

import hashlib
import json
import os
import runpy
import shutil
import tempfile
import zlib
from importlib.metadata import version
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from helpers import TESTS, latest_checkpoint
from safetensors.numpy import load_file

import beliefrl
from beliefrl.deploy.agent import load_stepwise
from beliefrl.envs.spaces import categories, vector_to_observation
from beliefrl.logs.config import DataConfig
from beliefrl.logs.reading import read_logs
from beliefrl.methods.registry import built_in, find_method
from beliefrl.reporting.comparing.gathering import gather
from beliefrl.settings.tree import flatten
from beliefrl.store.agents import policy_hash
from beliefrl.store.files import load_arrays, save_tree
from beliefrl.store.folder import Folder
from beliefrl.training.setup import plan

ARCHIVES = TESTS / "released"
UNRELEASED = {"rl2-off-policy", "hindsight"} if version("beliefrl") == "0.1.0" else set()
LOGS = ("logs.csv", "logs.parquet", "logs.npz")
ENVS = dict.fromkeys(built_in(), "gridworld") | {"drqv2": "pixel-pendulum", "sdvt": "relay"}
ENVS |= dict.fromkeys(("rl2", "ldm", "borel", "mql", "sac"), "semicircle")
ENVS |= dict.fromkeys(("dqn", *built_in("distill")), "cartpole") | {"imitation": "gridworld"}
# A student of an agent with memory carries that agent's encoder.
TEACHERS = dict.fromkeys(built_in("distill"), "dqn") | {"imitation": "varibad"}
SHORT = {"run.frames": 600, "run.trials_per_iteration": 4, "run.evaluations": 1}
SHORT |= {"run.evaluation_trials": 4, "run.keep_checkpoints": 1, "run.workers": 0}
STUDIES = {"study": "memoryless", "belief-study": "varibad"}
SMALL = {"buffer_trials": 8, "capacity": 200, "minibatches": 2, "batch_steps": 8, "updates": 2}
SMALL |= {"channels": 2, "trunk": 4, "width": 4, "hidden_size": 8}


def parts(archive):
    return [archive, *ARCHIVES.glob(f"added/{archive.name}")]


def expectations(archive):
    found = {}
    for part in parts(archive):
        with ZipFile(part) as opened:
            for kind, entries in json.loads(opened.read("expected.json")).items():
                found.setdefault(kind, {}).update(entries)
    return found


def stored(kind):
    return [
        pytest.param(archive, name, id=f"{archive.stem}-{name}")
        for archive in sorted(ARCHIVES.glob("*.zip"))
        for name in expectations(archive)[kind]
    ]


@pytest.fixture
def release(archive, tmp_path):
    for part in parts(archive):
        shutil.unpack_archive(part, tmp_path)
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


def controller_hash(run):
    return policy_hash(load_stepwise(run, None, None).policy)


def next_step(release, name):
    """Trains one more iteration. Returns each tensor's change: its length and four projections."""
    run = beliefrl.Run(release / name)
    before = load_file(latest_checkpoint(run))
    beliefrl.resume(run, frames=run.frames + 1, progress=False, **moved(release, name))
    changes = {}
    for tensor, after in load_file(latest_checkpoint(run)).items():
        change = np.ravel(np.float64(after) - before[tensor])
        directions = np.random.default_rng(zlib.crc32(tensor.encode())).normal(
            size=(4, change.size)
        )
        changes[tensor] = [float(np.linalg.norm(change)), *(directions @ change).tolist()]
    return changes


def assert_same_step(found, expected):
    assert found.keys() == expected.keys() and any(x[0] for x in expected.values())
    for tensor, change in expected.items():
        np.testing.assert_allclose(
            found[tensor], change, atol=0.02 * change[0] + 1e-5, err_msg=tensor
        )


def test_the_newest_release_kept_a_run_of_every_method():
    newest = max(ARCHIVES.glob("*.zip"), key=lambda x: [*map(int, x.stem.split("."))])
    for kind in ("runs", "hashes", "steps"):
        assert expectations(newest)[kind].keys() >= {*built_in(), *built_in("distill")} - UNRELEASED


@pytest.mark.parametrize(("archive", "name"), stored("runs"))
def test_a_released_run_acts_as_it_did_and_its_training_state_opens(release, archive, name):
    run = release / name
    found = conduct(beliefrl.load(run), run)
    np.testing.assert_allclose(found, expectations(archive)["runs"][name], atol=1e-4)
    assert controller_hash(run) == expectations(archive)["hashes"][name]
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
        assert_same_step(next_step(release, name), expectations(archive)["steps"][name])


@pytest.mark.parametrize("archive", [*ARCHIVES.glob("*.zip")], ids=lambda archive: archive.stem)
def test_a_step_from_reordered_moments_would_not_match(release, archive):
    file = latest_checkpoint(release / "varibad")
    arrays, facts = load_arrays(file)
    moments = {name: np.roll(x, 8) for name, x in arrays.items() if name.endswith((".mu", ".nu"))}
    save_tree(file, arrays | moments, facts)
    expected, found = expectations(archive)["steps"]["varibad"], next_step(release, "varibad")
    # The weights alone must show it.
    weights = [{k: x for k, x in each.items() if k not in moments} for each in (found, expected)]
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_same_step(*weights)


@pytest.mark.parametrize(("archive", "name"), stored("logs"))
def test_released_logs_hold_the_same_steps(release, archive, name):
    assert sums(release / name) == pytest.approx(expectations(archive)["logs"][name], rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("archive", sorted(ARCHIVES.glob("*.zip")), ids=lambda x: x.stem)
@pytest.mark.parametrize("name", ["varibad", "mql"])
def test_a_released_run_is_given_an_estimate_and_acts_as_before(release, archive, name):
    run = beliefrl.calibrate(release / name, progress=False).path
    found = conduct(agent := beliefrl.load(run), run)
    np.testing.assert_allclose(found, expectations(archive)["runs"][name], atol=1e-4)
    # That trial was made up.
    assert agent.alarm and all(name.startswith("goal") for name in agent.estimate())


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


@pytest.mark.parametrize("archive", [*ARCHIVES.glob("*.zip")], ids=lambda archive: archive.stem)
def test_a_study_goes_on_after_settings_are_added(release, archive):
    """The stored study loses some settings, as if they had been added since."""
    out, file = release / "belief-study", release / "belief-study.toml"
    added = ("ppo.clip", "env.arms", "evaluate.protocol")
    for path in out.rglob("*.json"):
        text = json.dumps(json.loads(path.read_text(), object_hook=lambda x: without(x, added)))
        path.write_text(text)
    text = file.read_text()
    file.write_text(f"{text}ppo.clip = 0.01\n")
    with pytest.raises(beliefrl.UsageError, match=r"ppo\.clip unset is now 0\.01"):
        beliefrl.study(file, out=out, jobs=1, progress=False)
    (facts,) = json.loads((out / "study.json").read_text())["cells"].values()
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]
    for path in out.rglob("outcome.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"settings": digest}))
    file.write_text(text.replace("[0, 1]", "[0, 1, 2]"))
    results = beliefrl.study(file, out=out, jobs=1, progress=False).results
    assert [x["seed"] for x in results] == [0, 1, 2] and results[2]["settings"] == digest
    pooled = gather(sorted(out.glob("runs/*/*/seed-*"))).outcomes
    assert len(pooled) == 3 and len({(x.method, x.settings) for x in pooled}) == 1


def without(table, names):
    return {key: value for key, value in table.items() if key not in names}


def moved(release, name):
    if name in built_in("distill"):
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
        config = tiny(built_in("distill").get(name) or find_method(name), env)
        if name in built_in("distill"):
            given = {"teacher": TEACHERS[name], "objective": name}
            beliefrl.distill(env, out=name, config=config, **given, **quiet)
        else:
            given = {"borel": {"data": LOGS[1]}, "bimrl": {"preset": "full"}}.get(name, {})
            beliefrl.train(name, env, out=name, config=config, **given, **quiet)
    path = np.linspace([0, 0], [1, 0], 11)
    walk = {"observations": path, "actions": 10 * np.diff(path, axis=0), "rewards": np.zeros(10)}
    beliefrl.adapt("mql", [walk], out="adapted")
    certificate = beliefrl.certify("imitation", episodes=200, **quiet)
    exported = runpy.run_path(str(beliefrl.export("rl2", out="export") / "agent.py"))["Agent"]()
    return {
        "runs": {x: conduct(beliefrl.load(x), Path(x)) for x in (*ENVS, "adapted")},
        "logs": {name: sums(name) for name in LOGS},
        "exports": {"export": conduct(exported, Path("rl2"))},
        "certificates": {"imitation": certificate.controller},
        "studies": {name: store_study(name, method) for name, method in STUDIES.items()},
        **pins(),
    }


def store_study(name, method):
    settings = "".join(f"{k} = {v}\n" for k, v in tiny(find_method(method), "bandit").items())
    lists = f'methods = ["{method}"]\nenvs = ["bandit"]\nseeds = [0, 1]\n'
    Path(f"{name}.toml").write_text(f"{lists}[settings]\n{settings}")
    study = beliefrl.study(f"{name}.toml", out=name, progress=False)
    for page in Path(name).glob("report*"):
        shutil.rmtree(page) if page.is_dir() else page.unlink()
    return study.results


def pins():
    """Both depend on the order of leaves, which no stored name or shape reveals."""
    steps = {}
    for name in ENVS:
        with tempfile.TemporaryDirectory() as copy:
            steps[name] = next_step(Path(shutil.copytree(".", copy, dirs_exist_ok=True)), name)
    return {"hashes": {x: controller_hash(x) for x in (*ENVS, "adapted")}, "steps": steps}


if __name__ == "__main__":
    archive = ARCHIVES.resolve() / f"{beliefrl.__version__}.zip"
    assert not archive.exists(), "Raise the version first."
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("expected.json").write_text(json.dumps(store_one_of_everything()))
        shutil.make_archive(str(archive).removesuffix(".zip"), "zip")
