"""A controller's FMU, played by FMPy."""

import fmpy
import gymnasium as gym
import numpy as np
import pytest
from helpers import TINY

import beliefrl


class Arms(gym.Env):
    """It shows nothing but its mask."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (0,)), gym.spaces.Discrete(3)

    def __init__(self, task):
        self.task = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(0, np.float32), {}

    def action_masks(self):
        return np.array([True, True, False])

    def step(self, action):
        return np.zeros(0, np.float32), self.task * (action == 0), False, False, {}


@pytest.fixture(scope="module")
def unit(tmp_path_factory):
    folder, lengths = tmp_path_factory.mktemp("fmu"), {"max_episode_steps": 5}
    family = beliefrl.TaskFamily(Arms, lambda x: x.normal(), action_names=["reward"], **lengths)
    settings = {k: x for k, x in TINY.items() if k.startswith("run.")} | {"run.workers": 0}
    run = beliefrl.train("rl2", family, out=folder / "run", config=settings, max_seconds=1e-3)
    return beliefrl.export(run, out=folder / "out", format="fmu") / "controller.fmu"


def played(unit, **start):
    return fmpy.simulate_fmu(unit, stop_time=2, output_interval=1, start_values=start)


@pytest.mark.parametrize("arm", range(3))
def test_each_input_of_a_mask_allows_its_own_action(unit, arm):
    assert set(played(unit, **{f"action_mask[{arm}]": 1})["reward_"]) == {arm}


def test_the_documented_names_keep_their_meaning(unit):
    roles = {x.name: x.causality for x in fmpy.read_model_description(unit).modelVariables}
    assert (roles["reward"], roles["reward_"]) == ("input", "output")


@pytest.mark.parametrize("period", [np.nan, np.inf, -1])
def test_a_sample_time_that_would_never_come_is_an_error(unit, period):
    with pytest.raises(fmpy.fmi1.FMICallException, match="fmi2SetReal"):
        played(unit, sample_time=period, **{"action_mask[0]": 1})
