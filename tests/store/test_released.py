"""What each release stored must open in every later one. `releases.py` made the archives."""

import hashlib
import json
import runpy
import shutil
from zipfile import ZipFile

import fmpy
import numpy as np
import pytest
from c_programs import self_tested
from helpers import latest_checkpoint
from releases import (
    ARCHIVES,
    SHORT_TOUR,
    conduct,
    controller_hash,
    moved,
    next_step,
    regulated,
    signals,
    sums,
)

import beliefrl
from beliefrl.methods.registry import built_in
from beliefrl.reporting.comparing.gathering import gather
from beliefrl.store.files import load_arrays, save_tree

pytestmark = pytest.mark.slow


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
        for name in expectations(archive).get(kind, ())
    ]


@pytest.fixture
def release(archive, tmp_path):
    for part in parts(archive):
        shutil.unpack_archive(part, tmp_path)
    return tmp_path


def assert_same_step(found, expected):
    assert found.keys() == expected.keys() and any(x[0] for x in expected.values())
    for tensor, change in expected.items():
        np.testing.assert_allclose(
            found[tensor], change, atol=0.02 * change[0] + 1e-5, err_msg=tensor
        )


def test_the_newest_release_kept_a_run_of_every_method():
    newest = max(ARCHIVES.glob("*.zip"), key=lambda x: [*map(int, x.stem.split("."))])
    for kind in ("runs", "hashes", "steps"):
        assert expectations(newest)[kind].keys() >= {*built_in(), *built_in("distill")}


@pytest.mark.parametrize(("archive", "name"), stored("runs"))
def test_a_released_run_acts_as_it_did_and_its_training_state_opens(release, archive, name):
    run = release / name
    found = conduct(beliefrl.load(run), run)
    np.testing.assert_allclose(found, expectations(archive)["runs"][name], atol=1e-4)
    assert controller_hash(run) == expectations(archive)["hashes"][name]
    if name != "adapted":
        frames = beliefrl.Run(run).frames
        assert beliefrl.resume(run, progress=False, **moved(release, name)).frames == frames > 0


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


@pytest.mark.parametrize(("archive", "name"), stored("plants"))
def test_a_released_plant_run_regulates_and_trains_on_as_it_did(release, archive, name):
    run, expected = release / name, expectations(archive)["plants"][name]
    np.testing.assert_allclose(regulated(beliefrl.load(run)), expected["said"], 1e-3, 1e-4)
    page = beliefrl.report(run).read_text(encoding="utf-8")
    assert expected["certified"] in page and "Is it better?" in page
    assert_same_step(next_step(release, name), expected["step"])


@pytest.mark.parametrize(("archive", "name"), stored("plants"))
def test_each_kind_of_released_export_regulates_as_its_run_did(release, archive, name):
    said = expectations(archive)["plants"][name]["said"]
    onnx, c, fmu = (release / f"{name}-{kind}" for kind in ("onnx", "c", "fmu"))
    fresh = beliefrl.export(release / name, out=release / "fresh")
    for runner in (shutil.copy(onnx / "agent.py", release), fresh / "agent.py"):
        agent = runpy.run_path(shutil.copy(runner, onnx))["Agent"]()
        np.testing.assert_allclose(regulated(agent), said, 5e-3, 1e-3)
    assert "passed" in self_tested(c)
    family = {"env": "gym:Pendulum-v1", "trials": 4}
    family["config"] = {"env.continuing": True, "env.max_episode_steps": 20}
    returns = [beliefrl.evaluate(x, **family).trial_return for x in (fresh, onnx, c, fmu)]
    assert returns == pytest.approx(returns[:1] * 4, rel=1e-3)
    start = {f"observation[{at}]": x for at, x in enumerate(signals()[0].tolist())}
    played = fmpy.simulate_fmu(fmu / "controller.fmu", stop_time=1, start_values=start)
    assert played["action"][0] == pytest.approx(said[0], abs=1e-4)


@pytest.mark.parametrize(("archive", "name"), stored("historians"))
def test_a_released_run_from_a_historian_keeps_its_estimate_and_trains_on(release, archive, name):
    run = beliefrl.Run(release / name)
    assert [*run.estimated_return.lead] == expectations(archive)["historians"][name]
    assert "What it would have done" in beliefrl.report(run).read_text(encoding="utf-8")
    more = {"frames": run.frames + 1, "data": release / "historian.csv", "progress": False}
    assert beliefrl.resume(run, **more).frames >= more["frames"]


@pytest.mark.parametrize("archive", [x for x in ARCHIVES.glob("*.zip") if x.stem != "0.1.0"])
def test_scores_and_poses_are_still_written_with_all_that_they_had(release, archive):
    """Only users' own programs read these."""
    beliefrl.evaluate(release / "sdvt", trials=4, out=release / "scores-now")
    asked = {"planner": "random", "tours": 1, "video": "none", "config": SHORT_TOUR}
    beliefrl.tour(out=release / "tour-now", **asked)

    def layout(suffix):
        scores, tour = release / f"scores{suffix}", release / f"tour{suffix}"
        found = {(k, x.dtype.kind, x.shape) for k, x in np.load(scores / "trials.npz").items()}
        found |= {*(scores / "classes.csv").read_text().splitlines()[0].split(",")}
        json.loads((tour / "poses.json").read_text(), object_hook=found.update)
        return found

    assert layout("-now") >= layout("") > {"position", "format_version", "success"}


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
