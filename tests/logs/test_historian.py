"""A table of time stamps, units and signals, with no episodes, flags or rewards."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_works_or_is_refused_in_a_line, damaged, refusal, same
from historian_samples import NAMES, SAVED, assert_steps, saved, table
from hypothesis import given
from hypothesis import strategies as st
from log_samples import read

import beliefrl
from beliefrl import UsageError
from beliefrl.cli.main import main
from beliefrl.logs.config import DataConfig
from beliefrl.logs.fitting import infer_spec
from beliefrl.logs.formulas import from_formula
from beliefrl.logs.held_out import with_a_fifth_held_out
from beliefrl.logs.windows import LoggedWindows

CONFIG = {f"data.{name.replace('__', '.')}": x for name, x in NAMES.items()}
FLAGS = [x for name, value in CONFIG.items() for x in (f"--{name}", *value.split(" "))]


def split_clock(frame):
    times = frame.pop("Timestamp").dt
    return frame.assign(Date=times.strftime("%d/%m/%Y"), Time=times.strftime("%H:%M:%S"))


@pytest.mark.parametrize("way", SAVED)
def test_times_in_each_form(tmp_path, way):
    logs = read(saved(tmp_path, table(), **SAVED[way]), **NAMES)
    assert_steps(logs, [39, 39])
    assert "every 30 s" in logs.understood["rows"]


@pytest.mark.parametrize(
    "edit",
    [
        split_clock,
        lambda x: x.assign(Timestamp=x.Timestamp - pd.Timestamp("2026-01-12")),
        lambda x: x.assign(Step=3, T=x.index),
        lambda x: x[::-1],
        lambda x: x.assign(Timestamp=x.Timestamp.astype("int64") // 10**6),
        lambda x: x.assign(Timestamp=x.Timestamp + pd.to_timedelta(x.index % 3, "s")),
        lambda x: pd.concat([x, x[10:30]]),
        lambda x: pd.concat([pd.DataFrame([["", "", "°C", "°C", "%"]], columns=x.columns), x]),
    ],
    ids=[
        "date and time",
        "spans",
        "other signals",
        "latest first",
        "numbers",
        "jitter",
        "overlap",
        "row of units",
    ],
)
def test_tables_as_historians_export_them(tmp_path, edit):
    assert_steps(read(saved(tmp_path, edit(table())), **NAMES), [39, 39])


def test_other_formats(tmp_path):
    frame = table()
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    frame.assign(Timestamp=frame.Timestamp.dt.tz_localize("Asia/Tokyo")).to_parquet(
        tmp_path / "parts", partition_cols=["Unit"]
    )
    for name in ("a.xlsx", "parts"):
        assert_steps(read(tmp_path / name, **NAMES), [39, 39])


def test_gaps_and_bad_cells_split_a_unit(tmp_path):
    frame = table().astype({"Temp (°C)": object}).drop([20, 22])
    frame.loc[41, "Temp (°C)"] = "I/O Timeout"
    logs = read(saved(tmp_path, frame), **NAMES)
    assert_steps(logs, [9, 27, 19, 18])
    assert "row 41, column Temp (°C) is 'I/O Timeout'" in logs.notes[0]


@pytest.mark.parametrize("cell", [-9999, "Off"])
def test_a_marker_for_no_value_is_a_gap(tmp_path, cell):
    frame = table().astype({"Valve %": object})
    frame.loc[6, "Valve %"] = cell
    logs = read(saved(tmp_path, frame), **NAMES)
    assert_steps(logs, [3, 35, 39])
    assert "row 8, column Valve %" in logs.notes[0]


def test_the_hour_that_clocks_repeat_is_left_out(tmp_path):
    frame = table("2026-10-24 20:00", 120, "5min")
    local = frame.Timestamp.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")
    logs = read(saved(tmp_path, frame.assign(Timestamp=local.dt.tz_localize(None))), **NAMES)
    assert_steps(logs, [47, 47, 47, 47])
    assert "clocks go back" in logs.notes[0]
    assert_steps(read(saved(tmp_path, frame.assign(Timestamp=local)), **NAMES), [119, 119])


@pytest.mark.parametrize(
    ("edit", "options", "words"),
    [
        (lambda x: x.rename(columns={"Unit": "Line"}), {}, "--data.columns.task"),
        (lambda x: x, {"date_format": "%d.%m.%Y %H:%M"}, "cut the times short"),
        (lambda x: x.drop(columns="Timestamp"), {}, "--data.continuing true"),
        (lambda x: x.assign(Date=x.Timestamp.dt.date), {}, "as another column does"),
        (lambda x: x.assign(Done=0), {}, "may end episodes or be a signal"),
        (lambda x: x.assign(time=1), {}, "several columns that may hold the time"),
        (lambda x: x.sample(frac=0.6, random_state=0), {}, "one fixed period"),
        (lambda x: table("2026-01-01 23:50"), SAVED["american"], "--data.dates"),
        (lambda x: x.assign(**{"Set point": "Bad"}), {}, "column Set point is 'Bad'"),
    ],
)
def test_what_cannot_be_understood_says_why(tmp_path, edit, options, words):
    with pytest.raises(UsageError, match=words):
        read(saved(tmp_path, edit(table()), **options), **NAMES)


def test_a_row_may_hold_the_action_that_led_to_it(tmp_path):
    frame = table()
    frame["Valve %"] -= 1.25
    assert_steps(read(saved(tmp_path, frame), action_row="next", **NAMES), [39, 39])


def test_info_shows_how_it_was_understood(tmp_path, capsys):
    file = saved(tmp_path, table())
    main(["data", "info", str(file), *FLAGS, "--reward", "-Valve/Set_point"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "never ends: task Unit step or time Timestamp observation Temp (°C), Set point" in shown
    assert f"Window return mean {-1.25 * 19 * 39 / 21.5:.5g}" in shown
    assert "--reward" in beliefrl.data_info(file, config=CONFIG).warnings[0]
    asked = ("train", "borel", "--data", file, *FLAGS, "--out", tmp_path / "run")
    assert "no column reward" in refusal(capsys, *asked)
    assert "Did you mean 'Valve'" in refusal(capsys, *asked, "--reward", "valve")
    assert "not finite at" in refusal(capsys, *asked, "--reward", "log(Valve)")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npz"])
def test_rewards_come_from_a_formula_or_a_function_and_convert_with_it(tmp_path, suffix):
    file, out = saved(tmp_path, table()), tmp_path / f"out.{suffix}"

    def reward(task, obs, action, next_obs):
        return -abs(next_obs[:, 0] - obs[:, 1])

    given = reward if suffix == "csv" else "-abs(next_Temp_C - Set_point)"
    logs = read(beliefrl.data_convert(file, out=out, reward=given, config=CONFIG))
    assert_steps(logs, [39, 39])
    assert same(logs.steps.reward, -abs(logs.steps.observation[:, 0] + 1 - 21.5))


def test_windows_stay_within_a_stretch_and_out_of_held_out_time(tmp_path):
    logs = read(saved(tmp_path, table(steps=400).drop([100, 701])), **NAMES)
    spec = infer_spec(logs, DataConfig(window=10))
    assert (spec.continuing, spec.shows_reward, spec.trial_steps) == (True, False, 10)
    logs, seen = with_a_fifth_held_out(logs, 10), []
    for part in (~logs.held_out, logs.held_out):
        source = LoggedWindows(logs, spec, np.flatnonzero(part), 2)
        trials = source.draw(np.random.default_rng(0), 4000)
        counts = trials.steps.observation[..., 0]
        assert (np.diff(counts)[trials.valid[:, 1:]] == 1).all()
        assert same(trials.steps.truncated, np.asarray(trials.trial_end))
        seen.append(set(counts[trials.valid]))
    assert not seen[0] & seen[1] and len(seen[0] | seen[1]) == len(logs.steps.reward)
    assert logs.held_out.sum() == 6 and len(seen[1]) == pytest.approx(len(seen[0]) / 4, abs=2)


@pytest.mark.parametrize("style", ["german", "american", "offset"])
@given(st.data())
def test_a_damaged_table_is_read_or_refused(tmp_path_factory, style, data):
    file = saved(tmp_path_factory.mktemp("damaged"), table(steps=8), **SAVED[style])
    file.write_bytes(damaged(file.read_bytes(), data))
    assert_works_or_is_refused_in_a_line(lambda x: read(x, **NAMES), file)


@given(st.data())
def test_a_damaged_formula_is_used_or_refused(data):
    text = damaged(b"-abs(Set_point - next_T) ** 2 - (0.1 if action[0] > 1 else 0)", data)
    names = {"obs": ["T", "Set point"], "action": ["u"]}
    assert_works_or_is_refused_in_a_line(lambda x: from_formula(x, names), text.decode("latin-1"))


def test_rows_of_bad_quality_are_gaps(tmp_path):
    frame = table().assign(Quality="Good")
    frame.loc[[20, 22], ["Temp (°C)", "Quality"]] = [[0, "Bad"], [0, "Uncertain (last value)"]]
    assert_steps(logs := read(saved(tmp_path, frame), **NAMES), [9, 27, 39])
    assert "row 22, column Quality is 'Bad'" in logs.notes[0] and len(logs.notes) == 1
    assert (
        read(saved(tmp_path, frame), **NAMES, columns__quality="none").lengths.tolist() == [39] * 2
    )
    assert_steps(
        read(saved(tmp_path, table().assign(**{"Spare Quality": "Bad"})), **NAMES), [39] * 2
    )
    codes = table().assign(Status=192)
    assert (
        "neither Good" in read(saved(tmp_path, codes), **NAMES, columns__quality="Status").notes[0]
    )


def test_rows_in_which_everything_is_frozen_are_gaps(tmp_path):
    frame, signals = table(steps=80), ["Temp (°C)", "Valve %"]
    frame.loc[20:100:2, signals] = frame.loc[20, signals].tolist()
    assert_steps(logs := read(saved(tmp_path, frame), **NAMES), [10, 28, 79])
    assert "Nothing changes in 40 rows" in logs.notes[0]
    frame.loc[:, signals] = frame[signals] // 50
    assert "they are kept" in read(saved(tmp_path, frame), **NAMES).notes[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("-abs(TIC-101.PV)", r"like `-abs\(next_TIC_101_PV.*signals are TIC_101_PV"),
        ("next_TIC_101_OP - TIC_101_OP", "cannot read next_TIC_101_OP.*max-change"),
    ],
)
def test_a_wrong_formula_is_told_the_columns_names(text, words):
    with pytest.raises(UsageError, match=words):
        from_formula(text, {"obs": ["TIC-101.PV"], "action": ["TIC-101.OP"]})


def test_data_info_refuses_limits_that_training_would(tmp_path):
    limits = {"data.action_low": 0, "data.action_high": 10}
    with pytest.raises(UsageError, match="Valve %"):
        beliefrl.data_info(saved(tmp_path, table()), config=CONFIG | limits)
