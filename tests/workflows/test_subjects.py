"""The environment that `evaluate` and `certify` play a controller in, and what they record."""

from dataclasses import dataclass

import gauges
import ledge
import pytest

import beliefrl
from beliefrl.envs.host.family import Recipe


@dataclass(frozen=True)
class Sampled(Recipe):
    """Has a setting that its family lacks, as an FMU's plant does."""

    step: float = 0.5

    def family(self):
        return gauges.family


def test_a_certificate_with_vary_records_the_settings_of_a_recipe():
    asked = {"vary": "level=200..210", "episodes": 2, "progress": False}
    assert beliefrl.certify(gauges.fixed, env=Sampled(), **asked).played_on["env.step"] == "0.5"


@pytest.mark.filterwarnings("error:This agent was trained on trials")
def test_a_distilled_export_plays_one_episode_a_trial_as_its_run_does(tmp_path):
    config = {"run.frames": 600, "run.evaluations": 1, "run.workers": 0, "steps.updates": 1}
    given = {"teacher": ledge.teacher, "labels": ledge.labels, "config": config, "progress": False}
    run = beliefrl.distill("ledge:family", out=tmp_path / "run", **given)
    export = beliefrl.export(run, out=tmp_path / "export")
    own, exported = (beliefrl.evaluate(x, env="ledge:family", trials=8) for x in (run, export))
    assert len(exported.episode_returns) == len(own.episode_returns) == 1
