"""Damaged files give a clear error or a result, and never another exception."""

import json
import shutil

import pytest
from helpers import assert_works_or_is_refused_in_a_line, damaged, refusal, varibad_config
from hypothesis import given, settings
from hypothesis import strategies as st

import beliefrl
from beliefrl.reporting.source import RunData
from beliefrl.settings.files import gather_settings, read_toml
from beliefrl.settings.tree import override
from beliefrl.studies.definition import read_definition
from beliefrl.studies.searching import read_space
from beliefrl.verify.labels import read_labels

MISSING = object()
JUNK = st.sampled_from(
    [MISSING, None, True, -1, 0, 7, 10**12, 0.5, float("nan"), "", "x", [], [[]], [0], {}, {"": 1}]
)
FILES = {
    "config": b"[ppo]\nclip = 0.1\nepochs = 2\n[policy]\nlayers = [8, 8]\ninputs = ['state']\n",
    "labels": b"reward_range = [0, 1]\n[define]\na = 'obs[0] + 1'\n[labels]\nb = 'a > 2'\n",
    "study": b"methods = ['rl2', {method = 'sac'}]\nenvs = ['wind']\nseeds = [0]\n[search]\n"
    b"samples = 2\nsettings.ppo.clip = {low = 0.1, high = 0.2}\n[[distill]]\nteacher = 'rl2'\n",
}
READERS = {
    "config": lambda file: override(varibad_config(), gather_settings(file)),
    "labels": read_labels,
    "study": lambda file: read_space(read_definition(read_toml(file)).search),
}
USES = (beliefrl.load, lambda x: RunData.read(x, None), lambda x: beliefrl.Run(x).finished)


def times(count):
    return settings(max_examples=count * settings().max_examples)


def places(value, path=()):
    entries = value.items() if isinstance(value, dict) else ()
    for key, entry in enumerate(value[:2]) if isinstance(value, list) else entries:
        yield (*path, key)
        yield from places(entry, (*path, key))


@pytest.fixture(scope="module")
def copies(tmp_path_factory, tiny_run, relay_run):
    base = tmp_path_factory.mktemp("fuzz")
    runs = [shutil.copytree(run, base / str(i)) for i, run in enumerate((tiny_run, relay_run))]
    return {run: (run / "run.json").read_text() for run in runs}


@times(8)
@given(data=st.data())
def test_any_change_to_a_record(copies, data):
    run = data.draw(st.sampled_from(list(copies)))
    record = parent = json.loads(copies[run])
    part = data.draw(st.sampled_from(["spec", "spec", "settings", *record]))
    *path, key = data.draw(st.sampled_from([x for x in places(record) if x[0] == part]))
    for step in path:
        parent = parent[step]
    parent[key] = data.draw(JUNK)
    if parent[key] is MISSING:
        del parent[key]
    (run / "run.json").write_text(json.dumps(record))
    for use in USES:
        assert_works_or_is_refused_in_a_line(use, run)


@pytest.mark.parametrize("use", USES)
def test_an_undamaged_record_is_not_refused(tiny_run, use):
    assert use(tiny_run)


@pytest.mark.parametrize("kind", FILES)
@times(8)
@given(data=st.data())
def test_any_change_to_a_typed_file(tmp_path_factory, kind, data):
    content, file = FILES[kind], tmp_path_factory.getbasetemp() / f"{kind}.toml"
    file.write_bytes(content)
    READERS[kind](file)
    file.write_bytes(damaged(content, data))
    assert_works_or_is_refused_in_a_line(READERS[kind], file)


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 9999, "a" + ".a" * 3000 + " = 1", "a = " + "9" * 9999, "#" * 2**20],
    ids=["nested", "dotted", "digits", "long"],
)
def test_files_far_past_any_use_are_refused(tmp_path, kind, text):
    (tmp_path / "file.toml").write_text(text)
    with pytest.raises(beliefrl.UsageError):
        READERS[kind](tmp_path / "file.toml")


@pytest.mark.parametrize("env", ["wind", "gym:CartPole-v1"])
def test_an_endless_trial_is_refused_before_it_is_played(tmp_path, capsys, env):
    command = ("train", "rl2", env, "--max-episode-steps", "1e9", "--out", tmp_path / "run")
    assert "the most is 100,000" in refusal(capsys, *command)
