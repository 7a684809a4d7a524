"""A study file is checked whole before anything starts."""

import gymnasium
import pytest
from helpers import refusal

import beliefrl
from beliefrl.settings.files import read_toml
from beliefrl.store.user_code import script_facts
from beliefrl.studies.checking import Checker
from beliefrl.studies.definition import read_definition
from beliefrl.studies.searching import Span, candidates
from beliefrl.studies.watching import Watch

BASE = {"methods": '["rl2", "varibad"]', "envs": '["bandit"]', "seeds": "[0, 1]"}


def text(changes="", **keys):
    lines = [f"{name} = {value}" for name, value in (BASE | keys).items() if value]
    return "\n".join([*lines, changes.replace("; ", "\n")])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (text(seeds=None), "The key seeds is missing"),
        (text(seeds="5"), "seeds must be a list"),
        (text(seeds="[]"), "seeds is empty"),
        (text(seeds="[0, 1.5]"), "seeds[1] must be a whole number"),
        (text(seeds="[3, 3]"), "seeds has 3 twice"),
        (text(frame="10"), "Did you mean 'frames'?"),
        (text(frames="-1"), "frames must be at least 1"),
        (text(methods='["rl2", "rl2"]'), "methods has 'rl2' twice"),
        (text(methods='["rl2", "varibd"]'), "methods[1] (varibd on bandit): Unknown method"),
        (text(methods='["rl2", "sac"]'), "methods[1] (sac on bandit)"),
        (text(methods='["borel"]'), "Put it under [[offline]]"),
        (text(methods='[{ method = "rl2", presets = "x" }]'), "'methods[0].preset'?"),
        (
            text(methods='["rl2", { method = "varibad", settings.env.arms = 3 }]'),
            "env.arms 2 against 3",
        ),
        (text(envs='["bandit", "gridwrld"]'), "envs[1] (gridwrld): Unknown environment"),
        (text(envs='[{ env = "bandit", references = [2, 1] }]'), "envs[0].references"),
        (text(files='["missing/*.xml"]'), "files[0]: nothing matches"),
        (text("[settings]; ppo.clpi = 0.1"), "in settings: 'ppo.clpi'. Did you mean 'ppo.clip'?"),
        (text("[settings]; belief.kl_weight = -1"), "(varibad on bandit): belief.kl_weight must"),
        (text("[evaluate]; frames = 10"), "goes above all headings"),
        (text('[evaluate]; split = "both"'), "evaluate.split"),
        (text("[search]; seeds = [1]; settings.ppo.clip = [0.1]"), "search.seeds and seeds both"),
        (text("[search.settings]; ppo.clip = 0.1"), "search.settings.ppo.clip must be a list"),
        (text("[search.settings]; ppo.minibatches = [4, 7]"), '{"ppo.minibatches": 7}'),
        (text("[search.settings]; ppo.clip = { low = 0.1, high = 0.3 }"), "needs search.samples"),
        (text("[search.settings]; ppo.clpi = [0.1]"), "in search.settings: 'ppo.clpi'"),
        (text('[[distill]]; teacher = "rl3"'), "distill[0].teacher"),
        (text('[[distill]]; teacher = "rl2"'), "distill[0] (rl2 distilled on bandit): Give labels"),
        (text('[[offline]]; data = "missing.csv"'), "offline[0] (borel on bandit)"),
        (text("[[offline]]; collect.settings.nothing = 1"), "collect: Unknown setting"),
        ("methods = [", "is not valid TOML"),
    ],
)
def test_a_mistake_is_named_by_its_key(tmp_path, capsys, content, expected):
    (tmp_path / "s.toml").write_text(content)
    assert expected in refusal(capsys, "study", tmp_path / "s.toml", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def cells(tmp_path, content, encoding="utf-8"):
    (tmp_path / "s.toml").write_bytes(content.encode(encoding))
    return Checker(read_definition(read_toml(tmp_path / "s.toml"))).cells


@pytest.mark.parametrize(("count", "encoding"), [("1e6", "utf-8-sig"), ("1_000_000", "utf-16")])
def test_files_as_people_save_them_mean_the_same(tmp_path, count, encoding):
    saved = cells(tmp_path, text(frames=count).replace("\n", "\r\n"), encoding)
    assert [x.facts for x in saved] == [x.facts for x in cells(tmp_path, text(frames="1000000"))]
    assert {cell.frames for cell in saved} == {10**6}


def test_a_setting_reaches_those_that_have_it_and_the_nearest_wins(tmp_path):
    methods = '["rl2", { method = "varibad", settings.ppo.clip = 0.3 }]'
    more = "[settings]; ppo.clip = 0.1; belief.updates = 5; [search.settings]; env.arms = [2, 3]"
    found = cells(tmp_path, text(f"{more}; belief.kl_weight = [0.1, 1]", methods=methods))
    names = ("env.arms", "ppo.clip", "belief.updates")
    assert [(x.label, *map(x.facts.get, names), len(x.candidates)) for x in found] == [
        (f"{method} on bandit, arms {arms}", arms, *rest)
        for arms in (2, 3)
        for method, *rest in (("rl2", 0.1, None, 0), ("varibad", 0.3, 5, 2))
    ]


def test_a_random_search_covers_its_ranges_and_repeats():
    space = {
        "rate": Span(low=1e-5, high=1e-1, log=True),
        "epochs": Span(low=1, high=3),
        "kind": ["a", "b"],
    }
    drawn = candidates(space, 300, whole={"epochs"})
    assert drawn == candidates(space, 300, {"epochs"}) and len({*map(repr, drawn)}) == 300
    assert {(x["epochs"], x["kind"]) for x in drawn} == {(n, k) for n in (1, 2, 3) for k in "ab"}
    assert all(1e-5 <= x["rate"] <= 0.1 for x in drawn)
    assert 120 < sum(x["rate"] < 1e-3 for x in drawn) < 180


def test_code_behind_a_registered_id_is_watched_even_while_the_study_runs(tmp_path, monkeypatch):
    (file := tmp_path / "my_pole.py").write_text(
        "from gymnasium.envs.classic_control import CartPoleEnv as Pole\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    entry = gymnasium.envs.registration.EnvSpec("Mine-v0", "my_pole:Pole", max_episode_steps=5)
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", entry)
    study = {"methods": ["rl2"], "envs": ["gym:Mine-v0"], "seeds": [0]}
    (cell,) = Checker(read_definition(study | {"settings": {"run.workers": 0}})).cells
    (watch := Watch(tmp_path)).require_unchanged(cell)
    file.write_text(file.read_text() + "Pole.edited = True\n")
    with pytest.raises(beliefrl.UsageError, match="was edited while the study ran"):
        watch.require_unchanged(cell)


def test_a_script_s_functions_count_but_not_their_comments():
    def facts(source):
        exec(source, script := {"__name__": "__main__"})
        return script_facts([script["Env"]])

    source = "class Env:\n    def step(self):\n        return 1\n"
    assert facts(source) == facts(f"# A note.\n{source}") != facts(source.replace("1", "2"))
