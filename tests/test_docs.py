"""The manual builds, and its examples run."""

import importlib
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import trimesh
from helpers import calibrating
from log_samples import HEADER, loop_logs, sample_rows, save

from beliefrl.cli.main import main
from beliefrl.distillation import teaching
from beliefrl.training import setup

ROOT = Path(__file__).parents[1]
# The tutorial has a test of its own, at its full budget.
PAGES = [
    x for x in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if x.stem != "tutorial"
]
NOT_OURS = ("pip", "make", "storm", "unshare", "python -m benchmarks")


def examples(page):
    """(files by name, steps): a step is a command's words, or Python source."""
    files, steps = {}, []
    for language, block in re.findall(
        r"```(sh|python|toml)\n(.*?)```", page.read_text("utf-8"), re.S
    ):
        if named := re.match(r"# (\w+\.(py|toml))\n", block):
            files[named[1]] = block
        elif language == "sh":
            lines = [
                x for x in block.replace("\\\n", "").splitlines() if not x.startswith(NOT_OURS)
            ]
            steps += [shlex.split(line, comments=True) for line in lines]
        else:
            steps.append(block)
    return files, steps


@pytest.fixture
def small_budgets(monkeypatch):
    study = importlib.import_module("beliefrl.studies.study")
    with_settings, read_toml = setup.with_settings, study.read_toml

    def shortened(config, settings):
        small = {"run.frames": config.run.frames // 200, "run.evaluations": 1}
        return with_settings(config, small | {"run.evaluation_trials": 2} | settings)

    def small_study(path):
        content = read_toml(path) | {"seeds": [0], "frames": 20_000}
        content.get("search", {}).update(samples=1, seeds=[9])
        for step in content.get("offline", ()):
            step["collect"]["frames"] = 20_000
        for step in content.get("distill", ()):
            step.update(frames=5_000, episodes=100)
        return content

    for module in (setup, teaching):
        monkeypatch.setattr(module, "with_settings", shortened)
    monkeypatch.setattr(study, "read_toml", small_study)


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if examples(x)[1]], ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch, small_budgets):
    files, steps = examples(page)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    trimesh.creation.box((4, 3, 4)).export("flat.glb")
    renamed = {"task": "site", "obs_0": "temperature", "obs_1": "flow"}
    save(tmp_path / "plant.csv", sample_rows(), [renamed.get(name, name) for name in HEADER])
    logged = loop_logs(0.05, steps=200).steps
    signals = np.c_[
        np.arange(4000) % 200, np.arange(4000) // 200, logged.observation[:, :2], logged.action
    ]
    save(
        tmp_path / "historian.csv",
        signals,
        ["Timestamp", "Unit", "Level (m)", "Set point", "Valve %"],
    )
    for name, text in files.items():
        Path(name).write_text(text, encoding="utf-8")
    fewer = {
        "evaluate": ["--trials", "2"],
        "certify": ["--model-episodes", "64", "--episodes", "256"],
    }
    fewer["tour"] = ["--tours", "1", "--renders", "20"]
    with calibrating() if "agent.estimate" in str(steps) else nullcontext():
        for step in steps:
            if isinstance(step, str):
                exec(step, {"__name__": "__main__"})
            else:
                assert step[0] == "beliefrl"
                brief = ["--adapt.trials", "2", "--adapt.new-updates", "2"] * ("--adapt" in step)
                main([*step[1:], *fewer.get(step[1], ()), *brief])


def test_the_site_builds_with_every_link_and_the_reference(tmp_path):
    command = [
        sys.executable,
        "-m",
        "sphinx",
        "--fail-on-warning",
        "--quiet",
        ROOT / "docs",
        tmp_path,
    ]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert "The same seed gives the same run" in (tmp_path / "api.html").read_text("utf-8")
