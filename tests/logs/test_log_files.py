import json
import unicodedata
from types import SimpleNamespace

import gymnasium
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import fingerprint, refusal, same
from hypothesis import given
from hypothesis import strategies as st
from log_samples import (
    CORRIDOR_HEADER,
    HEADER,
    TASKS,
    as_text,
    corridor_rows,
    read,
    sample_rows,
    save,
    without,
)

import beliefrl
from beliefrl.cli.main import main

ROWS = sample_rows()


def assert_is_sample(logs, tasks=TASKS):
    assert logs.tasks == list(tasks) and logs.lengths.tolist() == [2, 3, 4] * 3
    assert logs.episode_task.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    np.testing.assert_array_equal(
        np.column_stack(logs.steps), np.float32([row[3:] for row in ROWS])
    )


def respelled(change):
    return [[change(cell) for cell in row] for row in ROWS]


def german(cell):
    if isinstance(cell, bool):
        return "WAHR" if cell else "FALSCH"
    return str(cell).replace(".", ",") if isinstance(cell, float) else cell


LINES = as_text(ROWS).splitlines(keepends=True)
SAVED = {
    "clean": as_text(ROWS).encode(),
    "semicolons and decimal commas": as_text(respelled(german), delimiter=";").encode(),
    "quoted decimal commas": as_text(respelled(german)).encode(),
    "BOM and CRLF": as_text(ROWS, lineterminator="\r\n").encode("utf-8-sig"),
    "CR": as_text(ROWS, lineterminator="\r").encode(),
    "UTF-16 with tabs": as_text(ROWS, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "UTF-16 with no BOM": as_text(ROWS).encode("utf-16-be"),
    "titles": ("sep=,\nReward by task, all sites\n\n,,,\n" + as_text(ROWS)).encode(),
    "blank rows": "".join([*LINES[:3], "\n", "," * 10 + "\n", "  \n", *LINES[3:], "\n\n"]).encode(),
    "joined files": "".join([*LINES[:10], LINES[0], *LINES[10:]]).encode(),
    "case and spaces": as_text(ROWS, [f" {x.upper().replace('_', ' ')}" for x in HEADER]).encode(),
    "column order": as_text([row[::-1] for row in ROWS], HEADER[::-1]).encode(),
    "flags as numbers": as_text(respelled(lambda x: int(x) if isinstance(x, bool) else x)).encode(),
    "typeset minus": as_text(ROWS).replace("-", "\N{MINUS SIGN}").encode(),
    "decomposed accents": unicodedata.normalize("NFD", as_text(ROWS)).encode(),
    "trailing delimiters": as_text([[*row, ""] for row in ROWS]).encode(),
    "times as steps": as_text(
        [
            [*r[:2], f"2026-01-01 10:00:0{r[2] * (1 + (r[0] == TASKS[2]))}", *r[3:]]
            for r in ROWS[::-1]
        ]
    ).encode(),
    "a note of two lines": as_text(
        [[*row, "fine,\nthen not"] for row in ROWS], [*HEADER, "note"]
    ).encode(),
    "no last newline": as_text(ROWS).rstrip().encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_csv_gives_the_same_data_however_it_was_saved(tmp_path, form):
    (tmp_path / "logs.csv").write_bytes(SAVED[form])
    assert_is_sample(read(tmp_path / "logs.csv"))


@given(st.permutations(ROWS))
def test_a_step_column_orders_shuffled_rows(tmp_path_factory, rows):
    assert_is_sample(read(save(tmp_path_factory.mktemp("shuffled") / "logs.csv", rows)))


def test_other_names_can_be_mapped_and_unused_columns_are_named(tmp_path):
    header = [
        "Site",
        "run",
        "t",
        "Temp (°C)",
        "flow",
        "u",
        "profit",
        "y1",
        "y2",
        *HEADER[-2:],
        "note",
    ]
    file = save(tmp_path / "logs.csv", [[*row, "fine"] for row in ROWS], header)
    names = {"task": "site", "episode": "run", "step": "t", "obs": "temp_c,flow", "action": "u"}
    names |= {"reward": "profit", "next_obs": "y"}
    logs = read(file, **{f"columns__{role}": name for role, name in names.items()})
    assert_is_sample(logs)
    assert logs.notes == ["These columns are not used: note."]


def test_a_mapped_name_may_hold_a_comma(tmp_path):
    header = [{"obs_0": "Temp (°C)", "obs_1": "Humidity, %"}.get(name, name) for name in HEADER]
    file = save(tmp_path / "logs.csv", ROWS, header)
    for names in (["Temp (°C)", "Humidity, %"], "Temp (°C),Humidity, %"):
        assert beliefrl.data_info(file, config={"data.columns.obs": names}).observation_size == 2


def test_without_next_obs_no_step_is_lost(tmp_path):
    logs = read(save(tmp_path / "logs.csv", *without(ROWS, "next_obs_0", "next_obs_1")))
    expected = [row[3:5] if row[-1] or row[-2] else row[7:9] for row in ROWS]
    np.testing.assert_array_equal(logs.steps.next_observation, np.float32(expected))
    assert "no next_obs" in logs.notes[0]


def test_a_folder_may_have_one_file_for_each_task(tmp_path):
    for task in TASKS:
        save(tmp_path / f"{task}.csv", *without([row for row in ROWS if row[0] == task], "task"))
    (tmp_path / "notes.docx").touch()
    assert_is_sample(logs := read(tmp_path))
    assert "notes.docx" in logs.notes[0]


def test_an_old_code_page_is_named_or_given(tmp_path):
    tasks = ("Казань", "Москва", "Тверь")
    (file := tmp_path / "logs.csv").write_bytes(as_text(sample_rows(tasks)).encode("cp1251"))
    assert "data.encoding" in read(file).notes[0]
    assert_is_sample(read(file, encoding="cp1251"), tasks)


def test_converting_keeps_fractions_that_only_a_held_out_task_has(tmp_path):
    file = save(tmp_path / "logs.csv", edited(0, "action", 0.4))
    out = beliefrl.data_convert(
        file, out=tmp_path / "out", format="minari", config={"data.test_tasks": "Köln_2"}
    )
    assert read(out).steps.action[0] == np.float32(0.4) and read(out).held_out.tolist() == [
        True,
        False,
        False,
    ]
    with pytest.raises(beliefrl.UsageError, match=r"row 2, column action is 0\.4"):
        beliefrl.data_convert(file, out=tmp_path / "out.npz", config={"data.actions": "discrete"})


def test_thousands_are_never_guessed(tmp_path):
    rows = [["a", 0, 1, 0, "1,234", 2, 0, 1], ["b", 0, 1, 0, "12,500", 2, 0, 1]]
    file = save(tmp_path / "logs.csv", rows, CORRIDOR_HEADER)
    with pytest.raises(
        beliefrl.UsageError, match=r"row 2, column reward is '1,234'.*data\.decimal"
    ):
        read(file)
    assert read(file, decimal="point").steps.reward.tolist() == [1234, 12500]
    np.testing.assert_allclose(read(file, decimal="comma").steps.reward, [1.234, 12.5])


@pytest.mark.parametrize(
    ("out", "format"),
    [
        ("a.parquet", None),
        ("a.npz", None),
        ("a.csv", None),
        ("a", None),
        ("a", "minari"),
        ("minari:plant/a-v0", None),
    ],
)
def test_round_trip(tmp_path, monkeypatch, out, format):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    tasks = ("-1", "=SUM(A1)", 'Köln, "Süd"')
    rows = [
        [*row, 0.1 * tasks.index(row[0]), "test" if row[0] == "-1" else "train"]
        for row in sample_rows(tasks)
    ]
    first = read(save(tmp_path / "in.csv", rows, [*HEADER, "task_param_0", "split"]))
    beliefrl.data_convert("in.csv", out=out, format=format)
    assert_is_sample(again := read(out), tasks)
    assert again.held_out.tolist() == [True, False, False] and same(
        again.parameters, np.float32([[0], [0.1], [0.2]])
    )
    assert again.fingerprint() == first.fingerprint()
    with pytest.raises(beliefrl.UsageError, match="already exists"):
        beliefrl.data_convert("in.csv", out=out, format=format)
    if out == "a.csv":
        assert "'=SUM" in (tmp_path / out).read_text(encoding="utf-8")
    if out.startswith("minari:"):
        dataset = minari.load_dataset("plant/a-v0")
        assert dataset.total_steps == len(
            ROWS
        ) and dataset.action_space == gymnasium.spaces.Discrete(3, start=-1)
        np.testing.assert_allclose(
            dataset[1].observations, [row[3:5] for row in ROWS[2:5]] + [ROWS[4][7:9]], 1e-6
        )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_data_sets_recorded_by_minari_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    rewards = []
    for gravity, format in ((2, "hdf5"), (12, "arrow")):
        env = minari.DataCollector(
            gymnasium.make("Pendulum-v1", g=gravity, max_episode_steps=4), data_format=format
        )
        for seed in range(2):
            env.reset(seed=seed)
            rewards += [env.step(np.float32([1.5]))[1] for _ in range(4)]
        env.create_dataset(f"swing/g{gravity}-v0")
        env.close()
    logs = read("minari:swing")
    assert logs.tasks == ["g2-v0", "g12-v0"] and logs.facts["action_space"]["high"] == [2]
    np.testing.assert_allclose(logs.steps.reward, rewards, 1e-6)


class Ordered(gymnasium.Env):
    one = gymnasium.spaces.Box(0, 9, (1,))
    observation_space = gymnasium.spaces.Dict(position=one, goal=one)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.info = {"task": {"g": float(seed)}, "split": ("train", "test")[seed]}
        return {"position": np.float32([1]), "goal": np.float32([7])}, self.info

    def step(self, action):
        return {"position": np.float32([2]), "goal": np.float32([7])}, 0.0, True, False, self.info


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["hdf5", "arrow"])
def test_minari_keeps_the_order_of_a_dict_and_tasks_in_infos(tmp_path, monkeypatch, format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(Ordered(), record_infos=True, data_format=format)
    for seed in range(2):
        env.reset(seed=seed)
        env.step(0)
    env.create_dataset("ordered-v0")
    env.close()
    logs = read("minari:ordered-v0")
    assert logs.steps.observation.tolist() == [[1, 7]] * 2
    assert logs.tasks == ["{'g': 0.0}", "{'g': 1.0}"] and logs.held_out.tolist() == [False, True]


def test_matrices_and_lists_count_as_numbered_columns(tmp_path):
    task, episode, _, *rest = map(np.array, zip(*ROWS, strict=True))
    arrays = {"task": task, "episode": episode, "observations": np.array(rest[:2]).T}
    arrays |= {"actions": rest[2], "rewards": rest[3], "next_observations": np.stack(rest[4:6], 1)}
    arrays |= {"terminals": rest[6], "timeouts": 1.0 * rest[7]}
    np.savez_compressed(tmp_path / "logs.npz", **arrays)
    pq.write_table(pa.table({k: v.tolist() for k, v in arrays.items()}), tmp_path / "logs.parquet")
    assert_is_sample(read(tmp_path / "logs.npz"))
    assert_is_sample(read(tmp_path / "logs.parquet"))
    np.savez(tmp_path / "pickled.npz", **arrays | {"task": task.astype(object)})
    with pytest.raises(beliefrl.UsageError, match="column task holds pickled"):
        read(tmp_path / "pickled.npz")


def edited(row, column, value):
    rows = [list(row) for row in ROWS]
    rows[row][HEADER.index(column)] = value
    return rows


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "is empty"),
        (as_text([]), "has no rows"),
        (as_text(*without(ROWS, "action")), "no column action"),
        (as_text(*without(ROWS, "next_obs_1")), "no column next_obs_1"),
        (as_text(edited(4, "obs_1", "NaN")), "row 6, column obs_1 is 'NaN'"),
        (
            "Title\n\n" + as_text(edited(4, "reward", "")).replace("\n", "\n \n", 1),
            "row 9, column reward is empty",
        ),
        (as_text(edited(4, "reward", "1e39")), "row 6, column reward"),
        (as_text(edited(4, "reward", "0,5")), "row 6, column reward is '0,5'"),
        (as_text(edited(4, "task", " ")), "row 6, column task is empty"),
        (as_text(edited(4, "truncated", "maybe")), "row 6, column truncated is 'maybe'"),
        (
            as_text(edited(1, "truncated", False)[::-1]),
            "row 27, column truncated: episode 0 of task 'Köln 2' stops",
        ),
        (as_text(edited(2, "terminated", True)), "row 4, column terminated ends the episode"),
        (as_text(ROWS[:6] + ROWS[7:]), "row 8, column step jumps from step 0 to 2"),
        (as_text(*without(ROWS[:6] + ROWS[7:], "step")), "row 7, column next_obs_0"),
        (as_text([*ROWS, ROWS[0]]), "row 29, column step repeats"),
        (
            as_text([[*row, "x"] for row in ROWS], [*HEADER, "note"]).replace(
                "True,x", 'True,"', 2
            ),
            "row 3, column note opens",
        ),
        (as_text([*ROWS[:3], ROWS[3][:7]]), "row 5, has 7 cells"),
        (as_text([[*row, 2] for row in ROWS], [*HEADER, "format_version"]), "Upgrade beliefrl"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_bad_logs_name_their_place(tmp_path, capsys, text, expected):
    (tmp_path / "logs.csv").write_text(text, encoding="utf-8")
    message = refusal(capsys, "data", "info", tmp_path / "logs.csv")
    assert expected in message and "logs.csv" in message


@pytest.mark.parametrize("suffix", ["csv", "npz", "parquet"])
@given(st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, suffix, data):
    folder = tmp_path_factory.mktemp("damaged")
    file = beliefrl.data_convert(save(folder / "in.csv", ROWS), out=folder / f"logs.{suffix}")
    content = file.read_bytes()
    assert len(read(file).steps.reward) == len(ROWS)
    at, gap = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([0, 1, 4, 10_000]))
    file.write_bytes(content[:at] + data.draw(st.binary(max_size=4)) + content[at + gap :])
    try:
        assert np.isfinite(np.column_stack(read(file).steps)).all()
    except beliefrl.UsageError as error:
        assert file.name in str(error)


def test_a_quotation_that_outgrows_a_block_is_placed(tmp_path, monkeypatch):
    lines = as_text(sample_rows(episodes=300)).splitlines(keepends=True)
    lines[1200] = f'"{lines[1200]}'
    (file := tmp_path / "logs.csv").write_text("".join(lines), encoding="utf-8")
    monkeypatch.setattr("beliefrl.logs.csv_file._CHUNK", 4096)
    with pytest.raises(beliefrl.UsageError, match="row 1201, opens a quotation that never closes"):
        read(file)


def test_data_too_large_is_refused_before_it_is_read(tmp_path, monkeypatch):
    file = save(tmp_path / "logs.csv", edited(0, "reward", "never read"))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(beliefrl.UsageError, match="GB of memory"):
        read(file)


def test_data_info_counts_and_finds_ambiguity(tmp_path, capsys):
    def info(slip):
        file = save(tmp_path / "logs.csv", corridor_rows(slip=slip), CORRIDOR_HEADER)
        before = fingerprint(tmp_path)
        main(["data", "info", str(file), "--json"])
        assert fingerprint(tmp_path) == before
        return json.loads(capsys.readouterr().out)

    apart, shared = info(0), info(0.7)
    assert (apart["tasks"], apart["episodes"], apart["transitions"]) == (2, 400, 3200)
    assert apart["returns"]["mean"] == apart["by_task"]["left"]["mean_return"] == 7
    assert apart["overlap"] == 0 and apart["ambiguous"] and "ambiguous" in apart["warnings"][0]
    assert shared["overlap"] == pytest.approx(1) and not shared["warnings"]
