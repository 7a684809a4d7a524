"""Logs as other programs write them all read as the same table."""

import gzip
import unicodedata
import zipfile

import h5py
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_works_or_is_refused_in_a_line, damaged, same
from hypothesis import given
from hypothesis import strategies as st
from log_samples import HEADER, as_text, read, sample_rows, save, without

import beliefrl
from beliefrl import UsageError

ROWS = sample_rows(("1", "2", "3"), episodes=4)
FRAME = pd.DataFrame(ROWS, columns=HEADER)
FLOATS = FRAME.astype(float)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read(save(tmp_path_factory.mktemp("clean") / "logs.csv", ROWS))


def savetxt(**options):
    return lambda path: np.savetxt(path, FLOATS, **options)


def as_text_type(kind):
    columns = {x: pa.array(FRAME[x].astype(str).tolist()).cast(kind) for x in HEADER}
    return lambda path: pq.write_table(pa.table(columns), path)


def sheets(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Exported on Monday"]}).to_excel(book, sheet_name="Notes")
        for task, rows in FRAME.groupby("task"):
            rows.drop(columns="task").to_excel(
                book, sheet_name=task, index=False, startrow=2, startcol=1
            )


def arrays_by_task(write):
    def each(folder):
        folder.mkdir()
        for task, rows in FRAME.groupby("task"):
            arrays = {
                "observations": rows[["obs_0", "obs_1"]].to_numpy(),
                "next_observations": rows[["next_obs_0", "next_obs_1"]].to_numpy(),
                "actions": rows[["action"]].to_numpy(),
                "rewards": rows["reward"].to_numpy(),
                "terminals": rows[["terminated"]].to_numpy(np.uint8),
                "timeouts": rows["truncated"].to_numpy(),
            }
            write(folder / task, arrays)

    return each


def d4rl(path, arrays):
    with h5py.File(path.with_suffix(".hdf5"), "w") as file:
        file.update(arrays | {"infos/qpos": arrays["observations"], "metadata/algorithm": "SAC"})


def npy(path, arrays):
    path.mkdir()
    for name, array in arrays.items():
        np.save(path / name, np.asfortranarray(array))


WRITERS = {
    "spaces.txt": savetxt(header=" ".join(HEADER)),
    "commas.csv": savetxt(header=",".join(HEADER), delimiter=","),
    "header in commas.txt": savetxt(header=",".join(HEADER)),
    "lined up.txt.gz": savetxt(header=" ".join(HEADER), fmt="%10.6g"),
    "pandas.csv": FLOATS.astype({"task": int}).to_csv,
    "pandas.csv.gz": FRAME.to_csv,
    "utf16.CSV.GZ": lambda x: x.write_bytes(gzip.compress(as_text(ROWS).encode("utf-16"))),
    "pandas.parquet": FLOATS.sample(frac=1, random_state=0).to_parquet,
    "categories.parquet": FRAME.astype({"task": "category"}).to_parquet,
    "polars.parquet": pl.from_pandas(FRAME).write_parquet,
    "polars.csv": pl.from_pandas(FRAME).write_csv,
    "large.parquet": as_text_type(pa.large_string()),
    "view.parquet": as_text_type(pa.string_view()),
    "bytes.parquet": as_text_type(pa.binary()),
    "partitions": lambda x: FRAME.to_parquet(x, partition_cols=["task", "episode"]),
    "polars partitions": lambda x: pl.from_pandas(FRAME).write_parquet(x, partition_by="task"),
    "pandas.xlsx": FRAME.to_excel,
    "sheets.xlsx": sheets,
    "d4rl": arrays_by_task(d4rl),
    "npy": arrays_by_task(npy),
    "no episodes.csv": FRAME.drop(columns="episode").to_csv,
    "flags alone.csv": FRAME.drop(columns=["episode", "step"]).to_csv,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_writer_gives_the_same_logs(tmp_path, clean, name):
    if name == "view.parquet":
        pytest.importorskip("pyarrow", "21", reason="An older one cannot write it.")
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name).fingerprint() == clean.fingerprint()


def test_numbers_with_no_header_are_named_by_their_place(tmp_path, clean):
    np.savetxt(file := tmp_path / "logs.txt", FLOATS)
    with pytest.raises(UsageError, match="It has: column_1, column_2"):
        read(file)
    names = {f"columns__{x}": f"column_{HEADER.index(x) + 1}" for x in HEADER if "obs" not in x}
    names |= {"columns__obs": "column_4,column_5", "columns__next_obs": "column_8,column_9"}
    assert read(file, **names).fingerprint() == clean.fingerprint()


@pytest.mark.parametrize("lacking", [(), ("episode",)])
def test_episodes_with_no_flags_are_cut_off_unless_a_flag_says_otherwise(tmp_path, clean, lacking):
    file = save(tmp_path / "a.csv", *without(ROWS, "terminated", "truncated", *lacking))
    logs, ended = read(file), read(file, ends="terminated")
    assert same(logs.borders, clean.borders) and not logs.continuing
    assert same(logs.steps.truncated, clean.steps.episode_end) and not logs.steps.terminated.any()
    assert "--data.ends" in logs.notes[-1]
    assert same(ended.steps.terminated, clean.steps.episode_end) and "--data.ends" not in str(
        ended.notes
    )


def test_a_lone_done_flag_at_the_full_length_is_a_time_limit(tmp_path):
    frame = FRAME.assign(done=FRAME.terminated | FRAME.truncated)
    frame.drop(columns=["terminated", "truncated", "episode"]).to_csv(file := tmp_path / "a.csv")
    logs = read(file)
    assert same(logs.steps.truncated[logs.borders[1:] - 1], logs.lengths == 4)
    assert "unless they have the full 4 steps" in logs.notes[0]
    assert not read(file, ends="truncated").steps.terminated.any()


def test_a_flag_after_which_episodes_go_on_marks_a_goal(tmp_path):
    path = np.random.default_rng(0).uniform(size=(3, 11, 2)).cumsum(axis=1)
    at_goal = np.arange(30) % 10 > 6
    arrays = {"obs": path[:, :-1].reshape(30, 2), "next_obs": path[:, 1:].reshape(30, 2)}
    npy(
        tmp_path / "goal",
        arrays | {"actions": np.ones(30), "rewards": at_goal, "terminals": at_goal},
    )
    logs = read(tmp_path)
    assert logs.lengths.tolist() == [10] * 3 and not logs.steps.terminated.any()
    assert "taken to mark a goal" in logs.notes[0]
    assert len(read(tmp_path, ends="terminated").lengths) == 9


@pytest.mark.parametrize("lacking", [(), ("episode", "step")])
@pytest.mark.parametrize("flag_on_step", [False, True])
@pytest.mark.parametrize("filler", ["", "NaN"])
def test_a_last_row_may_hold_only_the_final_observation(
    tmp_path, clean, lacking, flag_on_step, filler
):
    rows = []
    for row in ROWS:
        rows.append(row if flag_on_step else [*row[:-2], False, False])
        if any(row[-2:]):
            flags = ["", ""] if flag_on_step else row[-2:]
            rows.append([*row[:2], row[2] + 1, *row[7:9], filler, filler, 0, 0, *flags])
    logs = read(save(tmp_path / "a.csv", *without(rows, "next_obs_0", "next_obs_1", *lacking)))
    assert logs.fingerprint() == clean.fingerprint() and not logs.notes


def test_a_last_row_of_zeros_can_mean_two_things(tmp_path, clean):
    rows = []
    for row in ROWS:
        rows.append([*row[:-2], False, False])
        rows += [[*row[:2], row[2] + 1, *row[7:9], 0, 0, 0, 0, *row[-2:]]] * any(row[-2:])
    file = save(tmp_path / "a.csv", *without(rows, "next_obs_0", "next_obs_1"))
    assert any("--data.last-row step or observation" in x for x in read(file).notes)
    assert read(file, last_row="observation").fingerprint() == clean.fingerprint()


def renamed(tmp_path, names):
    rows = [[row[0], names[row[1]], *row[2:]] for row in ROWS]
    return save(tmp_path / "a.csv", rows[::-1])


@pytest.mark.parametrize(
    "names",
    [
        ["-10", "-2", "0", "1"],
        ["0.25", "0.5", "9", "1e1"],
        ["30.01.2026", "31.01.2026", "01.02.2026", "1.1.2027"],
        ["1/30/2026", "1/31/2026 9:00 AM", "1/31/2026 1:00 PM", "2/1/2026"],
        ["30-Jan-26", "01-Feb-26", "01-Apr-26", "01-Jan-27"],
    ],
)
def test_episodes_are_in_the_order_of_their_numbers_or_dates(tmp_path, clean, names):
    assert read(renamed(tmp_path, names)).fingerprint() == clean.fingerprint()


def test_dates_that_can_be_read_in_two_orders_ask_which(tmp_path, clean):
    file = renamed(tmp_path, ["03/01/2026", "01/02/2026", "02/02/2026", "01/03/2026"])
    with pytest.raises(UsageError, match="dates day_first or month_first"):
        read(file)
    assert read(file, dates="day_first").fingerprint() == clean.fingerprint()


def test_a_column_that_float32_flattens_is_named(tmp_path):
    FRAME.assign(obs_1=1.7e9 + 10 * FRAME.step, obs_0=1e5 + FRAME.obs_0).drop(
        columns=["next_obs_0", "next_obs_1"]
    ).to_csv(file := tmp_path / "a.csv")
    (note,) = (x for x in read(file).notes if "float32" in x)
    assert "obs_1 runs from 1700000000 to 1700000030" in note


@pytest.mark.parametrize("words", [("False", "True"), ("FALSCH", "WAHR"), ("off", "ON")])
def test_an_observation_may_be_true_or_false(tmp_path, words):
    frame = FRAME.drop(columns=["next_obs_0", "next_obs_1"])
    frame.assign(obs_0=[words[x % 2] for x in FRAME.step]).to_csv(file := tmp_path / "a.csv")
    assert same(read(file).steps.observation[:, 0], FRAME.step.to_numpy() % 2)


@pytest.mark.parametrize("given", [["flow", "flow %"], "flow,flow %", "FLOW, Flow %"])
def test_names_that_differ_by_a_symbol_are_different(tmp_path, clean, given):
    names = {"obs_0": "flow", "obs_1": "flow %"}
    frame = FRAME.rename(columns=names).assign(**{"reward %": 0})
    frame[frame.columns[::-1]].to_csv(file := tmp_path / "a.csv")
    assert read(file, columns__obs=given).fingerprint() == clean.fingerprint()


def test_a_file_name_is_the_same_in_each_unicode_form(tmp_path):
    for name in (unicodedata.normalize("NFD", "Köln"), "b"):
        save(tmp_path / f"{name}.csv", *without(ROWS[:5], "task"))
    for form in ("NFC", "NFD"):
        given = {"data.test_tasks": [unicodedata.normalize(form, "Köln")]}
        assert beliefrl.data_info(tmp_path, config=given).by_task["Köln"]["held_out"]


def test_an_empty_time_names_its_row(tmp_path, clean):
    rows = [[*row[:2], f"2026-03-01 08:0{row[2]}:00", *row[3:]] for row in ROWS]
    (file := tmp_path / "a.csv").write_text(as_text(rows).replace(",", ", "))
    assert read(file).fingerprint() == clean.fingerprint()
    rows[9][2] = ""
    with pytest.raises(UsageError, match="row 11, column step is empty"):
        read(save(file, rows))


def test_hdf5_reads_nothing_from_other_files(tmp_path):
    (secret := tmp_path / "other.bin").write_bytes(bytes(80))
    with h5py.File(file := tmp_path / "a.h5", "w") as stored:
        stored.create_dataset("observations", (10,), "f8", external=[(secret, 0, 80)])
        stored.update(actions=np.ones(10), rewards=np.ones(10), timeouts=np.arange(10) == 9)
    with pytest.raises(UsageError, match="no column obs_0"):
        read(file)


@pytest.mark.parametrize("name", ["a.xlsx", "a.h5", "a.csv.gz", "a/b.npy"])
def test_a_damaged_file_is_named(tmp_path, name):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_bytes(b"not what its name says")
    with pytest.raises(UsageError, match="Cannot read"):
        read(tmp_path / name.split("/")[0])


def test_a_late_letter_decides_the_encoding(tmp_path):
    rows = [*sample_rows(("a",), 2000), *sample_rows(("Köln €",))]
    for encoding in ("cp1252", "utf-8", "utf-16-be", "utf-32"):
        (file := tmp_path / "a.csv").write_bytes(as_text(rows).encode(encoding))
        assert read(file).tasks == ["Köln €", "a"]


def test_a_hidden_sheet_is_named_and_not_read(tmp_path, clean):
    with pd.ExcelWriter(file := tmp_path / "a.xlsx") as book:
        FRAME.to_excel(book, sheet_name="Logs", index=False)
        FRAME.assign(task=FRAME.task + " old").to_excel(book, sheet_name="Copy", index=False)
        book.sheets["Copy"].sheet_state = "hidden"
    logs = read(file)
    assert logs.fingerprint() == clean.fingerprint()
    assert logs.notes == ["These sheets are hidden and are not read: Copy."]


def test_a_sheets_error_is_no_empty_cell(tmp_path):
    frame = FRAME.astype({"action": object})
    # An empty action here would mark a final observation.
    frame.loc[1, "action"] = "#DIV/0!"
    frame.to_excel(file := tmp_path / "a.xlsx")
    with pytest.raises(UsageError, match="row 3, column action is '#DIV/0!'"):
        read(file)


def test_the_decimal_mark_is_for_a_sheets_text_and_leaves_its_numbers_alone(tmp_path):
    frame = FRAME.assign(reward=["1,5", *[1.125] * (len(FRAME) - 1)])
    frame.assign(obs_0=0, obs_1=0, next_obs_0=0, next_obs_1=0).to_excel(file := tmp_path / "a.xlsx")
    assert read(file, decimal="comma").steps.reward[:2].tolist() == [1.5, 1.125]


def test_hdf5_names_that_are_not_utf8_stay_apart_and_rows_may_be_arrays(tmp_path):
    with h5py.File(file := tmp_path / "a.h5", "w") as stored:
        stored["task"] = np.repeat([x.encode("cp1251") for x in ("юг", "яр")], 2)
        stored.update(actions=np.ones(4), rewards=np.ones(4), timeouts=[False, True] * 2)
        stored["obs"] = np.ones(4)
    assert len(read(file).tasks) == 2
    with h5py.File(file, "a") as stored:
        del stored["obs"]
        stored.create_dataset("obs", (4,), np.dtype(("f4", (2,))))[:] = np.eye(4, 2)
    np.testing.assert_array_equal(read(file).steps.observation, np.eye(4, 2))


@pytest.mark.parametrize("name", ["d4rl", "npy", "pandas.csv.gz", "spaces.txt", "pandas.xlsx"])
@given(st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, name, data):
    WRITERS[name](path := tmp_path_factory.mktemp("damaged") / name)
    file = min(x for x in (path, *path.rglob("*")) if x.is_file())
    if file.suffix == ".xlsx":
        # Inside the archive, or its checksum would catch everything.
        with zipfile.ZipFile(file) as archive:
            members = {x: archive.read(x) for x in archive.namelist()}
        harmed = data.draw(st.sampled_from([x for x in members if x.startswith("xl/w")]))
        with zipfile.ZipFile(file, "w") as archive:
            for member, content in members.items():
                archive.writestr(member, damaged(content, data) if member == harmed else content)
    else:
        file.write_bytes(damaged(file.read_bytes(), data))
    assert_works_or_is_refused_in_a_line(read, path)


@pytest.mark.parametrize(("name", "mark"), [("d4rl", b"TREE"), ("npy", b"), }")])
def test_a_damaged_header_names_its_file(tmp_path, name, mark):
    WRITERS[name](path := tmp_path / name)
    file = min(x for x in path.rglob("*") if x.is_file())
    file.write_bytes(file.read_bytes().replace(mark, b"(((("))
    with pytest.raises(UsageError, match=f"Cannot read .*{name}"):
        read(path)


def test_a_huge_array_is_refused_only_if_it_is_used(tmp_path, clean):
    WRITERS["d4rl"](path := tmp_path / "logs")
    with h5py.File(path / "1.hdf5", "a") as file:
        file.create_dataset("film", (len(file["rewards"]), 10**9), "u1", chunks=True)
    assert read(path).fingerprint() == clean.fingerprint()
    with pytest.raises(UsageError, match="film has 1,000,000,000 numbers in a row"):
        read(path / "1.hdf5", columns__obs="film", columns__next_obs="film")


def test_a_stray_cell_far_below_a_table_changes_nothing(tmp_path, clean):
    FRAME.to_excel(file := tmp_path / "logs.xlsx")
    (book := openpyxl.load_workbook(file)).active["A1048576"] = " "
    book.save(file)
    assert read(file).fingerprint() == clean.fingerprint()


def test_a_file_of_one_endless_line_is_refused(tmp_path):
    (file := tmp_path / "logs.csv.gz").write_bytes(gzip.compress(b"1," * 10**7))
    with pytest.raises(UsageError, match="no line break"):
        read(file)
