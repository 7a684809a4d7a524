"""A user's folder: an environment in two files, and a number that it reads from a third."""

from pathlib import Path

LINE = """
import os
from pathlib import Path

import gymnasium
import numpy as np

import beliefrl


class Line(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, task):
        import line_helper

        gain = float((Path(__file__).parent / "gain.txt").read_text())
        self.gain = task * line_helper.GAIN * gain
        if "RAY_RAYLET_PID" in os.environ:
            assert not any(x.startswith({home!r}) for x in (__file__, line_helper.__file__))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1)
        return np.float32([self.place]), {{}}

    def step(self, action):
        self.place += 2 * action - 1
        return np.float32([self.place]), float(self.gain * (2 * action - 1)), False, False, {{}}


family = beliefrl.TaskFamily(Line, lambda rng: rng.uniform(-1, 2), max_episode_steps=3)
"""
QUICK = """
frames = 480
files = ["*.txt"]

[settings]
run = { trials_per_iteration = 8, evaluations = 2, evaluation_trials = 8 }
policy.layers = [8]
"""


def project(folder: Path, study: str) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "line.py").write_text(LINE.format(home=str(folder)))
    (folder / "line_helper.py").write_text("GAIN = 2.0\n")
    (folder / "gain.txt").write_text("1.5")
    (folder / "study.toml").write_text(study)
    return folder / "study.toml"


def comparable(study):
    return [result | {"seconds": None} for result in study.results]
