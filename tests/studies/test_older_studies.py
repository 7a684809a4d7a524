"""A study that began before a default changed goes on with the settings that it had."""

import pytest

from beliefrl.core.method import RunConfig
from beliefrl.envs.registry import find_env
from beliefrl.methods.registry import find_method
from beliefrl.studies.checking import Checker
from beliefrl.studies.definition import read_definition
from beliefrl.studies.folder import _forget_added_defaults
from beliefrl.studies.older import as_begun
from beliefrl.training.setup import make_collector

LATER = ("core.competes", "decoder.peaks", "virtual.steady", "virtual.ramp", "latent.quantised")
LATER += ("adapt.validation_trials", "vae.settling", "ppo.orthogonal")


def cells(study, stored=None):
    return Checker(read_definition(study | {"seeds": [0]}), stored).cells


def assert_goes_on(study, as_it_was):
    stored = {
        cell.key: {name: x for name, x in cell.facts.items() if not name.endswith(LATER)}
        for cell in cells(study | as_it_was)
    }
    assert [x.facts for x in cells(study)] != [x.facts for x in cells(study | as_it_was)]
    going_on = cells(study, stored)
    for cell in going_on:
        _forget_added_defaults(cell, stored[cell.key])
        assert cell.facts == stored[cell.key]
    return going_on[-1]


@pytest.mark.parametrize(("method", "more"), [("ldm", []), ("sdvt", []), ("sdvt", ["sd"])])
def test_on_the_ring_grid(method, more):
    def methods(presets):
        return {"methods": [{"name": "m", "method": method, "preset": "+".join(presets)}]}

    study = methods(more or ["default"]) | {"envs": ["ring-grid"]}
    assert assert_goes_on(study, methods(["0.1.0", *more])).frames == 2_000_000


def test_varibad_keeps_its_longer_training_on_the_gridworld():
    entry = {"name": "m", "method": "varibad"}
    study, before = {"methods": [entry], "envs": ["gridworld"]}, [entry | {"preset": "0.1.0"}]
    assert assert_goes_on(study, {"methods": before}).frames == 2_000_000


def test_its_modules_do_not_begin_to_compete():
    entry = {"name": "m", "method": "bimrl", "preset": "full"}
    before = {"methods": [entry | {"settings": {"core.competes": False}}]}
    cell = assert_goes_on(
        {"methods": [entry], "envs": ["minigrid:MiniGrid-MultiRoom-N2-S4-v0"]}, before
    )
    assert cell.arguments["config"]["core.competes"] is False


@pytest.mark.parametrize(
    ("objective", "former"),
    [("imitation", {"latent.quantised": False}), ("vae", {"vae.settling": 0})],
)
def test_its_distillations_stay_as_they_were(objective, former):
    entry = {
        "name": "s",
        "teacher": "varibad",
        "objective": objective,
        "labels": {"a": "obs[0] > 0"},
    }
    study = {"methods": ["varibad"], "envs": ["semicircle"], "distill": [entry]}
    assert_goes_on(study, {"distill": [entry | {"settings": former}]})


@pytest.mark.parametrize(("stored", "off"), [({}, True), ({"data.judge": True}, False)])
def test_its_logs_do_not_begin_to_be_judged(stored, off):
    spec = make_collector(find_env("bandit"), RunConfig()).spec
    begun = as_begun(find_method("borel"), "default", "bandit", spec, stored, has_data=True)
    assert (begun.settings.get("data.judge") is False) == ("data.judge" in begun.unstored) == off
