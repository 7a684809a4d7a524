"""Plants as FMUs, which PythonFMU builds here for FMI 2 and 3."""

import math
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import fmpy
import numpy as np
import pytest
from helpers import assert_works_or_is_refused_in_a_line, damaged
from hypothesis import given
from hypothesis import strategies as st
from plants import SMALL

import beliefrl
from beliefrl.envs.registry import find_env
from beliefrl.errors import UsageError

MODEL = """
import math
from {package} import Fmi{n}Causality as Causality, Fmi{n}Slave, Fmi{n}Variability as Variability
from {package} import {real} as Real


class Block{n}(Fmi{n}Slave):
    def __init__(self, **options):
        super().__init__(**options)
        self.time = self.power = self.first = self.rise = 0.0
        self.gain, self.lag = 1.0, 2.0
        {clock}
        self.register_variable(Real("power", causality=Causality.input))
        for name, kind in (("gain", "tunable"), ("lag", "fixed"), ("first", "fixed")):
            options = dict(causality=Causality.parameter, variability=Variability[kind])
            self.register_variable(Real(name, **options))
        warmth = Real("block.T", causality=Causality.output, getter=lambda: self.first + self.rise)
        self.register_variable(warmth, nested=False)

    def do_step(self, time, size):
        wanted = self.gain * self.power - self.first
        self.rise = wanted + (self.rise - wanted) * math.exp(-size / self.lag)
        return self.power < 9
"""
PLANT = """
fmu = "Block2.fmu"
step = 0.5
observations = ["block.T", "error"]
reward = "-abs(error) - 0.1 * power**2"
continuing = true
max_episode_steps = 20
shows_reward = false

[actions]
power = "0..4"

[parameters]
gain = "0.5..2"
lag = "1, 2"

[start]
first = 0.25

[set_points]
wanted = { values = "1..2", every = 5 }

[define]
error = "wanted - block.T"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fmu")
    clock = 'self.register_variable(Real("time", causality=Causality.independent))'
    for n, package, real in ((2, "pythonfmu", "Real"), (3, "pythonfmu3", "Float64")):
        source = MODEL.format(n=n, package=package, real=real, clock=clock * (n == 3))
        (folder / f"block{n}.py").write_text(source)
        command = [sys.executable, "-m", package, "build", "-f", f"block{n}.py"]
        subprocess.run(command, cwd=folder, check=True)
    return folder


def plant(folder, text=PLANT, encoding="utf-8"):
    (folder / "plant.toml").write_text(text, encoding)
    return f"fmu:{folder / 'plant.toml'}"


def played(name, steps=30):
    task = {"gain": 1.5, "lag": 2.0}
    with closing(find_env(name).family().make_env(task)) as env:
        first = env.reset(seed=0)[0]
        return first, [env.step(np.array([2.0])) for _ in range(steps)]


@pytest.mark.parametrize("version", [2, 3])
def test_it_follows_the_closed_form_and_pays_for_the_set_point_that_was_shown(folder, version):
    seen, steps = played(plant(folder, PLANT.replace("Block2", f"Block{version}")))
    assert seen[0] == 0.25
    for number, (following, reward, _, _, info) in enumerate(steps, 1):
        true = 3 - 2.75 * math.exp(-number * 0.5 / 2)
        assert following[0] == pytest.approx(true) == info["block.T"]
        assert reward == pytest.approx(-abs(seen.sum() - true) - 0.4, abs=1e-6)
        seen = following
    assert len({round(float(x[0].sum()), 4) for x in steps}) > 2


def test_noise_reaches_the_observations_alone_and_a_condition_ends_the_run(folder):
    text = 'terminate = "block.T > 2.9"' + PLANT + "[noise]\nblock.T = 0.1"
    clean, noisy = (played(plant(folder, x), 200)[1] for x in (PLANT, text))
    assert np.std([x[0][0] - x[4]["block.T"] for x in noisy]) == pytest.approx(0.1, rel=0.2)
    assert [x[4]["block.T"] for x in clean] == [x[4]["block.T"] for x in noisy]
    assert [x[2] for x in noisy].index(True) == math.ceil(4 * math.log(27.5)) - 1


def test_a_model_that_ends_its_simulation_ends_the_episode(folder):
    with closing(find_env(plant(folder)).family().make_env({})) as env:
        for _ in range(2):
            env.reset(seed=0)
            assert [env.step(np.array([x]))[2] for x in (2.0, 9.0)] == [False, True]


def test_a_library_that_cannot_be_loaded_leaves_the_working_folder_alone(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with zipfile.ZipFile("Block2.fmu") as whole, zipfile.ZipFile("Broken.fmu", "w") as broken:
        for name in whole.namelist():
            broken.writestr(name, b"" if name.startswith("binaries") else whole.read(name))
    with pytest.raises(Exception, match="Failed to load"):
        played(plant(folder, PLANT.replace("Block2", "Broken")))
    assert Path.cwd() == folder


def test_a_file_as_windows_saves_it_means_the_same(folder):
    expected = played(plant(folder))[1][-1][0]
    text = (
        PLANT.replace("\n", "\r\n").replace('"Block2', '".\\\\Block2').replace('"0..4"', "[0, 4]")
    )
    np.testing.assert_array_equal(played(plant(folder, text, "utf-16"))[1][-1][0], expected)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("Block2", "Missing", "no FMU at"),
        ("Block2.fmu", "block2.py", "as an FMU"),
        ("step = 0.5", "", "needs step"),
        ("continuing", "continuous", "Did you mean 'continuing'"),
        ('["block.T"', '["block.t"', "Did you mean 'block.T'"),
        ('["block.T"', '["gain * 2"', "hidden parameter"),
        ("-abs(error)", "__import__('os')", "Unknown name"),
        ("-abs(error)", "error.real", "Unknown name"),
        ('power = "0..4"', 'lag = "0..4"', "does not take while it runs"),
        ('power = "0..4"', "power = 4", "needs the bounds"),
        ('"0.5..2"', "[0.5, 2]", "a range or choices"),
        ("first =", "block.T =", "computes itself"),
        ("first =", "gain =", "under both"),
        ("[start]", '[start]\nreward = "1"', "above all"),
        ("continuing = true", "change_every = 9", "fixes lag"),
        ("continuing = true\nmax_episode_steps = 20", "", "needs max_episode_steps"),
    ],
)
def test_a_mistake_in_the_file_is_named(folder, old, new, cause):
    with pytest.raises(UsageError, match=cause):
        find_env(plant(folder, PLANT.replace(old, new))).family()


@pytest.mark.slow
def test_a_controller_fmu_runs_in_a_closed_loop_with_its_plant_fmu(folder, tmp_path, capsys):
    text = "change_every = 40" + PLANT.replace('lag = "1, 2"', "")
    name, settings = plant(folder, text), SMALL | {"run.frames": 320, "run.workers": 1}
    run = beliefrl.train("rl2", name, out=tmp_path / "run", config=settings, progress=False)
    file = beliefrl.export(run, out=tmp_path / "out", format="fmu") / "controller.fmu"
    units, at = [], {}
    for each in (folder / "Block2.fmu", file):
        about = fmpy.read_model_description(each)
        units.append(unit := fmpy.instantiate_fmu(fmpy.extract(each, tmp_path / each.stem), about))
        at[unit] = {x.name: x.valueReference for x in about.modelVariables}
        unit.setupExperiment(startTime=0.0)
        unit.enterInitializationMode()
        unit.exitInitializationMode()
    (block, controller), agent, warmth = units, beliefrl.load(run), 0.0
    assert controller.getReal([at[controller]["sample_time"]]) == [0.5]
    agent.new_task()
    for time in np.arange(50) * 0.5:
        (measured,) = block.getReal([at[block]["block.T"]])
        assert measured == pytest.approx(warmth, abs=1e-4)
        inputs = [at[controller][x] for x in ("block.T", "error")]
        controller.setReal(inputs, [measured, 1.5 - measured])
        controller.doStep(time, 0.5)
        block.setReal([at[block]["power"]], controller.getReal([at[controller]["power"]]))
        block.doStep(time, 0.5)
        (power,) = agent.act([warmth, 1.5 - warmth])
        warmth = power + (warmth - power) * math.exp(-0.25)
        agent.observe([warmth, 1.5 - warmth])
    plant(folder, text.replace("0.5..2", "0.5..3"))
    beliefrl.evaluate(run, trials=2)
    assert "plant.toml (environment) has changed" in capsys.readouterr().err


@given(st.data())
def test_a_damaged_plant_file_is_read_or_refused(folder, data):
    (file := folder / "damaged.toml").write_bytes(damaged(PLANT.encode(), data))
    assert_works_or_is_refused_in_a_line(lambda x: find_env(x).family(), f"fmu:{file}")
