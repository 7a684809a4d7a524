import contextlib
import dataclasses
from functools import cache

import pytest
from helpers import varibad_config
from hypothesis import given
from hypothesis import strategies as st

from beliefrl import UsageError
from beliefrl.cli.parsing import read_arguments
from beliefrl.core.method import RunConfig
from beliefrl.distillation.controller import Blueprint
from beliefrl.distillation.learner import Distiller
from beliefrl.envs.registry import find_env
from beliefrl.methods.controllers import CONTROLLERS
from beliefrl.methods.registry import built_in, preset_config
from beliefrl.settings.files import gather_settings
from beliefrl.settings.tree import flatten, override
from beliefrl.store.folder import Folder
from beliefrl.store.record import Record
from beliefrl.training.setup import make_collector
from beliefrl.verify.labels import read_labels
from beliefrl.workflows.collect import settings_for

TEXT = '# Réglages\n[run]\nframes\xa0= 1e6\n\n[policy]\nlayers = [8, 8]\nnetwork = "hyper"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_config_files_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "c.toml").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    config = override(varibad_config(), gather_settings(tmp_path / "c.toml"))
    assert (config.run.frames, config.policy.layers, config.policy.network) == (
        10**6,
        (8, 8),
        "hyper",
    )


def test_a_malformed_config_file_names_its_line(tmp_path):
    (tmp_path / "c.toml").write_text("[ppo]\nclip = 0,2\n")
    with pytest.raises(UsageError, match=r"c\.toml.*line 2"):
        gather_settings(tmp_path / "c.toml")


def test_flags_are_split_from_a_command_s_own():
    def command(method: str, env: str, *, out: str, config: str | None = None): ...

    line = (
        "rl2 wind --policy.layers 8 8 --out o --policy.initial-log-std -1 --a.b=2 --policy.one-hot"
    )
    given = read_arguments("train", command, line.split())
    settings = given.pop("config")
    assert given == {"method": "rl2", "env": "wind", "out": "o"}
    assert settings == {
        "policy.layers": "8 8",
        "policy.initial_log_std": "-1",
        "a.b": "2",
        "policy.one_hot": "true",
    }
    given = read_arguments("train", command, ["--a.b", "2", "rl2", "wind", "--out", "o"])
    assert (given["method"], given["config"]) == ("rl2", {"a.b": "2"})


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6)


@pytest.fixture(scope="module")
def record(tiny_run):
    return Folder(tiny_run).read_record()


@given(data=st.data())
def test_any_value_is_refused_or_survives_being_stored(record, tmp_path_factory, data):
    config, file = varibad_config(), tmp_path_factory.getbasetemp() / "stored.json"
    for name, usual in flatten(config).items():
        value = data.draw(SCALARS | st.lists(SCALARS, max_size=2) | st.just(str(usual)))
        with contextlib.suppress(UsageError):
            config = override(config, {name: value})
    config = override(config, {"ppo.clip": data.draw(st.floats(0.3, 0.9))})
    dataclasses.replace(record, settings=flatten(config)).write(file)
    assert override(varibad_config(), Record.read(file).settings) == config != varibad_config()


@cache
def spec_of(env, tasks):
    return make_collector(find_env(env), RunConfig(train_tasks=tasks, workers=0)).spec


METHODS = built_in() | {"collect": CONTROLLERS}


@pytest.mark.parametrize(
    ("name", "preset", "env"),
    [(m, p, e) for m, x in METHODS.items() for p, envs in x.presets.items() for e in envs],
)
def test_every_preset_fits_its_environment(name, preset, env):
    tasks = (
        settings_for(env, preset, {}, True).get("run.train_tasks") if name == "collect" else None
    )
    any_env = "pixel-pendulum" if name == "drqv2" else "relay"
    env = {"*": any_env, "metaworld:ML1": "metaworld:ML1/reach"}.get(env, env)
    method, spec = METHODS[name], spec_of(env, tasks)
    config = preset_config(method, preset, env, spec)
    assert config != method.defaults(spec)
    assert all(x.until_frames < config.run.frames for x in method.build(config, spec).phases[:-1])


@pytest.mark.parametrize(
    ("name", "env"),
    [(name, env) for name in ("vae", "wae") for env in built_in("distill")[name].presets["paper"]],
)
def test_every_published_distillation_fits_its_task(name, env):
    definition, spec = built_in("distill")[name], spec_of(env, None)
    config = preset_config(definition, "paper", env, spec)
    distiller = Distiller(definition.objective(Blueprint(config, spec, read_labels(env)[0])), None)
    assert distiller.config.run.frames == 16_000_000
