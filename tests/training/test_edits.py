"""An answer is about the environment that was asked for, as its files are now."""

import dataclasses
import importlib
import shutil
import sys

import numpy as np
import pytest
import targets
from helpers import refusal

import beliefrl
from beliefrl.envs.registry import find_env
from beliefrl.importing import import_object
from beliefrl.store.folder import Folder

PLANT = """
import gymnasium as gym, numpy as np, beliefrl
import params

class Plant(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def __init__(self, pay):
        self.intrinsic_reward = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time > 7]), self.intrinsic_reward, False, False, {}

def make(task):
    return Plant(task * params.PRICE)

tasks = {"train_tasks": [1], "test_tasks": [3]}
family = beliefrl.TaskFamily(make, **tasks, episodes_per_trial=1, max_episode_steps=5)
longer = beliefrl.TaskFamily(make, lambda rng: 2, episodes_per_trial=2, max_episode_steps=20)

def teacher(observation):
    return 0

def labels(observation, reward, info):
    return {"paid": reward > 100}
"""
SHORT = {"run.frames": 40, "run.trials_per_iteration": 4, "run.evaluations": 1}
SHORT |= {"run.evaluation_trials": 4, "run.workers": 0}
LATE = 'P=? [F "late"]'
SIZES = {"episodes": 64, "model_episodes": 8, "progress": False}


def project(folder, price=1.0):
    folder.mkdir()
    (folder / "plant.py").write_text(PLANT)
    (folder / "params.py").write_text(f"PRICE = {price}\n")
    (folder / "labels.toml").write_text('function = "plant.py:labels"\nlate = "obs[0] > 0.5"\n')
    return folder / "plant.py"


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def trained(plant, **settings):
    given = {"out": plant.with_name("run"), "config": SHORT | settings, "progress": False}
    return beliefrl.train("memoryless", f"{plant}:family", **given)


def returns(run, **options):
    evaluation = beliefrl.evaluate(run, trials=4, **options)
    return evaluation.trial_return, evaluation.references["random"], evaluation.warnings


@pytest.fixture
def plant(tmp_path):
    return project(tmp_path / "a")


def test_another_family_or_split_has_its_own_length_and_references(plant):
    run = trained(plant, **{"env.max_episode_steps": 4})
    assert returns(run) == (12, 12, None)
    assert returns(run, split="train") == (4, 4, None)
    value, reference, (warning,) = returns(run, env=f"{plant}:longer")
    assert value == reference == 80 and "2 × 20 steps" in warning
    assert returns(run, env=import_object(f"{plant}:longer"))[:2] == (80, 80)
    moved = shutil.copytree(plant.parent, plant.parents[1] / "b")
    assert returns(run, env=f"{moved}/plant.py:family") == (12, 12, None)


def test_periodic_evaluations_show_the_references_of_their_split(plant):
    run = trained(plant, **{"run.evaluation_split": "train"})
    page = beliefrl.report(run).read_text("utf-8")
    assert "Random 5<" in page and "Random 15" not in page


def test_a_compiled_familys_references_follow_the_split(tmp_path):
    run = beliefrl.train("memoryless", "ring-grid", out=tmp_path, config=SHORT, progress=False)
    env = find_env("ring-grid")
    for split in ("train", "test"):
        hits = env.max_episode_steps + 1 - np.sum(env.tasks(split), axis=1).mean()
        oracle = env.episodes_per_trial * (1.1 * hits - 0.1 * env.max_episode_steps)
        assert beliefrl.evaluate(run, split=split).references["oracle"] == pytest.approx(oracle)


@pytest.mark.parametrize("method", ["varibad", "bimrl", "mql"])
def test_an_agent_with_memory_plays_longer_trials(tmp_path, plant, method):
    edit(plant, "gym.spaces.Discrete(2)", "gym.spaces.Box(-1, 1, (1,))")
    given = {"config": SHORT, "max_seconds": 1e-3, "progress": False}
    run = beliefrl.train(method, f"{plant}:family", out=tmp_path / "run", **given)
    assert returns(run, env=f"{plant}:longer")[0] == 80


def test_an_edit_is_named_and_a_harmless_one_is_not(plant, capsys):
    run = trained(plant)
    plant.write_text(f"# A note.\n{PLANT}\n\ndef plot():\n    pass\n")
    assert returns(run) == (15, 15, None)
    edit(plant.with_name("params.py"), "1.0", "2.0")
    said = "params.py (environment) has changed since training, in PRICE."
    assert returns(run) == (30, 30, (said,))
    capsys.readouterr()
    beliefrl.resume(run, frames=80, progress=False)
    assert said in capsys.readouterr().err
    assert returns(run) == (30, 30, None)
    assert f"from 40 frames after this edit: {said}" in beliefrl.report(run).read_text("utf-8")


def test_an_edited_time_limit_is_played_but_not_trained_on(plant, capsys):
    run = trained(plant)
    edit(plant, "max_episode_steps=5", "max_episode_steps=9")
    value, reference, warnings = returns(run)
    assert value == reference == 27 and "in family" in warnings[0] and "1 × 9" in warnings[-1]
    assert "max_episode_steps was 5 and is now 9" in refusal(capsys, "resume", run.path)
    # As 0.1.0 stored it.
    Folder(run).sources_file.unlink()
    value, _, (warning,) = returns(run)
    assert value == 15 and "of 5 is kept; the family's is 9" in warning


def test_a_change_that_no_file_shows_is_seen_in_the_behaviour(tmp_path, plant):
    family = import_object(f"{plant}:family")
    run = beliefrl.train("memoryless", family, out=tmp_path / "run", config=SHORT, progress=False)
    assert returns(run) == (15, 15, None)
    family.make_env.__globals__["params"].PRICE = 2.0
    value, reference, (warning,) = returns(run)
    assert value == reference == 30 and "otherwise than in training" in warning


def test_a_certificate_names_what_it_was_played_on_and_what_was_edited(plant, capsys):
    run = beliefrl.distill(
        f"{plant}:family",
        teacher=f"{plant}:teacher",
        labels=plant.with_name("labels.toml"),
        out=plant.with_name("run"),
        config=SHORT | {"steps.updates": 1},
        progress=False,
    )
    own, other = (beliefrl.certify(run, LATE, env=x, **SIZES) for x in (None, f"{plant}:longer"))
    assert (own.properties[0].observed, other.properties[0].observed) == (0, 1)
    assert other.played_on["environment"].endswith("plant.py:longer")
    assert other.played_on["env.max_episode_steps"] == "20" and "after 20 steps" in str(other)
    edit(plant, "return 0", "return 1")
    edit(plant.with_name("labels.toml"), "0.5", "0.6")
    edited = beliefrl.certify(run, LATE, **SIZES)
    assert edited.played_on["plant.py"] != own.played_on["plant.py"]
    assert edited.played_on["params.py"] == own.played_on["params.py"]
    capsys.readouterr()
    beliefrl.resume(run, frames=80, progress=False)
    for said in (" ".join(edited.warnings), capsys.readouterr().err):
        assert "labels.toml (label file" in said and "changed since training, in teacher" in said


def test_an_edited_reward_function_is_noticed(tmp_path, capsys):
    (file := tmp_path / "pay.py").write_text(
        "def pay(task, obs, action, next_obs):\n    return obs[:, 0] * 1.0\n"
    )
    given = {"data": targets.random_logs("discrete", tmp_path / "logs.csv"), "max_seconds": 1e-3}
    run = beliefrl.train("borel", out=tmp_path / "run", reward=f"{file}:pay", **given)
    edit(file, "1.0", "2.0")
    beliefrl.resume(run, max_seconds=1e-3)
    assert "pay.py (reward) has changed since training, in pay" in capsys.readouterr().err


def test_each_environment_gets_the_module_beside_it(tmp_path, monkeypatch):
    cheap, dear = (project(tmp_path / name, price) for name, price in (("a", 1.0), ("b", 100.0)))
    (tmp_path / "params.py").write_text("PRICE = -1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    envs = [{"name": x.parent.name, "env": f"{x}:family"} for x in (cheap, dear)]
    asked = {"methods": ["memoryless"], "envs": envs, "seeds": [0], "settings": SHORT}
    results = beliefrl.study(asked, out=tmp_path / "study", jobs=1, progress=False).results
    assert [x["evaluation"]["trial_return"] for x in results] == [15, 1500]


def test_a_worker_gets_it_too_after_another_was_imported(tmp_path):
    cheap, dear = (project(tmp_path / name, price) for name, price in (("a", 1.0), ("b", 100.0)))
    edit(cheap, "TaskFamily(make, **tasks", "TaskFamily(lambda x: Plant(x * params.PRICE), **tasks")
    family, _ = (import_object(f"{file}:family") for file in (cheap, dear))
    given = {"config": SHORT | {"run.workers": 1}, "progress": False}
    assert returns(beliefrl.train("memoryless", family, out=tmp_path / "run", **given))[0] == 15


@pytest.mark.parametrize(
    ("place", "statement"),
    [
        ("lib/params.py", "from lib import params"),
        ("../params.py", "import sys; sys.path.append(f'{__file__[:-9]}/..'); import params"),
        (
            "params.py",
            "params = type('Late', (), {'__getattr__': lambda *x: __import__('params').PRICE})()",
        ),
    ],
    ids=["no __init__", "above", "late"],
)
def test_two_projects_at_once_keep_their_own_modules(tmp_path, place, statement):
    families = []
    for name, price in (("a", 1.0), ("b", 100.0)):
        (tmp_path / name).mkdir()
        plant = project(tmp_path / name / "src", price)
        (target := plant.parent / place).parent.mkdir(exist_ok=True)
        plant.with_name("params.py").rename(target)
        edit(plant, "import params", statement)
        families.append(import_object(f"{plant}:family"))
    assert [family.make_env(1).intrinsic_reward for family in families] == [1, 100]
    run = trained(plant)
    edit(target, "100.0", "200.0")
    value, reference, (warning,) = returns(run)
    assert value == reference == 3000 and ("params.py" in warning or "otherwise" in warning)


def test_the_callers_module_of_the_same_name_stays(plant, tmp_path, monkeypatch):
    (tmp_path / "params.py").write_text("PRICE = -1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "params", raising=False)
    own = importlib.import_module("params")
    assert import_object(f"{plant}:family").make_env(1).intrinsic_reward == 1
    assert importlib.import_module("params") is own and own.PRICE == -1


def test_other_test_tasks_get_references_of_their_own(plant):
    family = import_object(f"{plant}:family")
    run = beliefrl.train("memoryless", family, out=plant.with_name("run"), config=SHORT)
    value, reference, (warning,) = returns(run, env=dataclasses.replace(family, test_tasks=[9]))
    assert value == reference == 45 and "otherwise than in training" in warning
