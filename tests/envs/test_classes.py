import csv
import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Doors, Scripted, fingerprint, refusal, request
from scipy import ndimage

import beliefrl
from beliefrl.cli.main import main
from beliefrl.collection.compiled import CompiledCollector
from beliefrl.core.randomness import Stream
from beliefrl.distillation.teachers import find_teacher
from beliefrl.envs.compiled.relay import BEACONS, Relay
from beliefrl.envs.compiled.ring_grid import RingGrid
from beliefrl.evaluation.protocols import PROTOCOLS
from beliefrl.evaluation.scoring import Schedule, score
from beliefrl.methods.registry import built_in
from beliefrl.store.folder import Folder
from beliefrl.store.score_files import write_scores

LISTED = {"train": None, "test": None}


@dataclasses.dataclass
class Button(Doors):
    """Each step pays 1, and succeeds if its action is the last of three."""

    def tasks(self, split):
        return [{"side": np.float32(split == "test")}]

    def task_class(self, task):
        return '=1+1, "held" <b>out</b>' if task["side"] else "é"

    def step(self, task, state, action, key):
        return state, state, 1.0, False, {"success": action == 1}


def pressed(protocol, presses):
    rules = PROTOCOLS[protocol]
    collector = CompiledCollector(Button(episodes_per_trial=rules.episodes), LISTED)
    policy = Scripted(jnp.zeros((60, 1)).at[jnp.array(presses)].set(2))
    return score(collector, policy, Schedule("test", 2, 2, Stream.EVALUATE, 0, rules), {})


@pytest.mark.parametrize("presses", [[37], [36, 38, 39]])
def test_success_counts_once_an_episode(presses):
    found = pressed("sdvt", presses).evaluation
    assert (found.success, found.final_success, found.trial_return) == (0.1, 1, 40)
    assert found.classes[0].success == pytest.approx(0.1) and "sdvt protocol" in found.protocol


def test_farama_scores_three_episodes_from_the_adapted_memory_and_stops_on_success(tmp_path):
    # The script's memory is its step, so all three replay steps 40 to 43.
    scored = pressed("farama", [5, 41, 42])
    assert scored.evaluation.episode_returns == (2, 2, 2) and scored.evaluation.success == 1
    assert pressed("farama", [5, 45]).evaluation.success == 0
    write_scores(tmp_path, {"test": scored}, "farama", 7)
    (row,) = csv.DictReader((tmp_path / "classes.csv").open(encoding="utf-8-sig"))
    assert row["class"] == '\'=1+1, "held" <b>out</b>' and row["protocol"] == "farama"


def test_a_large_family_with_uneven_classes_plays_only_the_trials_asked_for():
    class Crowd(Button):
        def tasks(self, split):
            return [{"side": np.float32(index == 0)} for index in range(1100)]

    collector, policy = CompiledCollector(Crowd(), LISTED), Scripted(jnp.zeros((12, 1)))
    found = score(collector, policy, Schedule("test", 4, 4, Stream.EVALUATE, 0), {}).evaluation
    assert [(row.name, row.trials) for row in found.classes] == [("é", 4)]


def test_relay_pays_what_geometry_says_and_holds_out_whole_pairs():
    env = Relay()
    train, test = ({tuple(task) for task in env.tasks(split)} for split in ("train", "test"))
    assert (len(train), len(test)) == (8, 4) and not train & test
    for leg in range(2):
        assert np.bincount([task[leg] for task in train]).tolist() == [2] * 4
    # Dynamic programming, on a lattice with four points to a step.
    places, best = np.moveaxis(np.mgrid[-1:1:33j, -1:1:33j], 0, -1), 0
    for beacon in np.repeat(BEACONS[[3, 0]], 10, axis=0):
        reward = 10 * np.maximum(0, 1 - np.linalg.norm(places - beacon, axis=-1) / 0.6)
        best = ndimage.maximum_filter(best + reward, 9, mode="nearest")
    assert env.references()["oracle"] == pytest.approx([best[16, 16]] * 2, abs=0.01)


@pytest.mark.parametrize(("leaving", "solved"), [(9, [[0, 1]]), (5, []), (13, [])])
def test_relay_succeeds_after_half_of_each_leg_at_its_beacon(leaving, solved):
    route = np.zeros((20, 2))
    route[:2], route[leaving : leaving + 4] = 2 * BEACONS[0], BEACONS[1] - BEACONS[0]
    policy = Scripted(jnp.tile(route, (2, 1)))
    trials = CompiledCollector(Relay(), LISTED).collect(policy, request(8, tasks=8))
    assert trials.task[trials.info["success"].any(axis=1)].tolist() == solved


def test_the_ring_grid_holds_out_the_middle_rings():
    rings = [sorted(max(goal) for goal in RingGrid().tasks(split)) for split in ("train", "test")]
    assert rings == [[2] * 5 + [6] * 13, [3] * 7 + [4] * 9 + [5] * 11]


def test_the_table_the_csv_and_the_arrays_agree(tmp_path, relay_run, capsys):
    command = ["evaluate", relay_run, "--split", "both", "--trials", 16, "--out", tmp_path / "out"]
    main([str(word) for word in command])
    printed = capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "out/classes.csv").open(encoding="utf-8-sig")))
    arrays = np.load(tmp_path / "out/trials.npz")
    assert [row["split"] for row in rows] == ["train"] * 8 + ["test"] * 4
    for row in rows:
        returns = arrays["episode_returns"][arrays["class"] == row["class"]]
        assert len(returns) == int(row["trials"]) == (2 if row["split"] == "train" else 4)
        assert float(row["episode_return"]) == pytest.approx(returns.mean())
        assert float(row["final_return"]) == pytest.approx(returns[:, -1].mean())
        assert f"{row['class']} " in printed and f"{returns.mean():.5g}" in printed
    assert "own protocol" in printed and arrays["protocol"] == "own"
    before = fingerprint(tmp_path)
    assert "already exists" in refusal(capsys, *command) and fingerprint(tmp_path) == before

    agent, env, task = beliefrl.load(relay_run), Relay(), Relay().tasks("test")[arrays["task"][-1]]
    agent.new_task()
    for time in range(40):
        if time % 20 == 0:
            state, observation = env.reset(task, None)
        state, observation, reward, *_ = env.step(task, state, agent.act(observation), None)
        agent.observe(observation, float(reward), time % 20 == 19)
    np.testing.assert_allclose(arrays["composition"][-1], agent.composition, atol=1e-4)
    np.testing.assert_allclose(arrays["belief_mean"][-1], agent.belief.mean, atol=1e-4)


def test_the_report_shows_classes_subtasks_and_imagined_tasks(tmp_path, relay_run):
    page = beliefrl.report(relay_run, out=tmp_path / "page.html").read_text()
    titles = ("Success by class", "Which subtasks", "composition over a trial", "imagined tasks")
    assert all(title in page for title in titles) and "3 then 2" in page


def test_held_out_classes_choose_no_checkpoint(relay_run, monkeypatch):
    asked, choose = [], Folder.read_agent
    monkeypatch.setattr(Folder, "read_agent", lambda *x: asked.append(x[1]) or choose(*x))
    find_teacher(relay_run)
    assert asked == ["last"]
    spec = Folder(relay_run).read_record().spec
    assert {x.defaults(spec).run.evaluation_split for x in built_in("distill").values()} == {
        "train"
    }


def test_a_family_with_no_classes_has_no_table_of_both(tiny_run, capsys):
    assert "no classes" in refusal(capsys, "evaluate", tiny_run, "--split", "both")
