"""A historian's table with a row for each tag, or with columns for each unit."""

import numpy as np
import pandas as pd
import pytest
from historian_samples import NAMES, SAVED, assert_steps, saved, table
from log_samples import read

import beliefrl

BY_UNIT = {"columns__obs": "{unit}.Temp (°C),{unit}.Set point", "columns__action": "{unit}.Valve %"}


def refusal(file, **names):
    with pytest.raises(beliefrl.UsageError) as refused:
        read(file, **names)
    return str(refused.value)


def by_tag(frame=None):
    frame = table() if frame is None else frame
    return frame.melt(["Timestamp", "Unit"], var_name="Tag", value_name="Value")


def by_full_tag():
    frame = by_tag()
    return frame.assign(Tag=frame.pop("Unit") + "." + frame.Tag)


def wide():
    return by_full_tag().pivot(index="Timestamp", columns="Tag", values="Value").reset_index()


LAYOUTS = {"tags": (by_tag, NAMES), "full tags": (by_full_tag, BY_UNIT), "wide": (wide, BY_UNIT)}


@pytest.mark.parametrize("way", ["iso", "german", "month names", "parquet", "xlsx"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_logs_of_the_plain_table(tmp_path, layout, way):
    make, names = LAYOUTS[layout]
    frame, plain = make().sample(frac=1, random_state=0), read(saved(tmp_path, table()), **NAMES)
    if way in SAVED:
        file = saved(tmp_path, frame, **SAVED[way])
    else:
        file = tmp_path / f"plant.{way}"
        (frame.to_parquet if way == "parquet" else frame.to_excel)(file, index=False)
    logs = read(file, **names)
    assert (logs.fingerprint(), logs.names) == (plain.fingerprint(), plain.names)
    assert not [x for x in logs.notes if "Unicode" not in x]


def test_a_formula_names_a_column_without_its_unit(tmp_path):
    config = {f"data.{name.replace('__', '.')}": x for name, x in BY_UNIT.items()}
    info = beliefrl.data_info(saved(tmp_path, wide()), config=config, reward="Set_point")
    assert info.returns["mean"] == pytest.approx(21.5 * 39)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_only_a_used_tags_bad_quality_is_a_gap(tmp_path, kind):
    frame = by_tag(table().assign(Spare=1.0)).assign(Quality="Good")
    frame.loc[[20, len(frame) - 9], "Quality"] = "Bad"
    getattr(frame, f"to_{kind}")(file := tmp_path / f"plant.{kind}", index=False)
    assert_steps(logs := read(file, **NAMES), [9, 28, 39])
    assert any("1 cells" in x and "the time of row 2" in x and "Temp" in x for x in logs.notes)
    assert "These columns are not used: Spare." in logs.notes


def test_other_tags_and_units_may_have_other_times(tmp_path):
    frame = by_full_tag()
    frame.loc[frame.Tag.str.startswith("Oslo"), "Timestamp"] += pd.Timedelta("7s")
    times = pd.date_range(frame.Timestamp[0], periods=500, freq="1s")
    frame = pd.concat([frame, pd.DataFrame({"Timestamp": times, "Tag": "Wind", "Value": 1})])
    assert_steps(read(saved(tmp_path, frame), **BY_UNIT), [39, 39])


def test_a_column_of_units_of_measure_names_no_task(tmp_path):
    frame = by_full_tag()
    frame["Unit"] = np.where(frame.Tag.str.endswith("%"), "%", "°C")
    assert_steps(read(saved(tmp_path, frame), **BY_UNIT), [39, 39])


def test_repeated_rows_count_once_and_contradicting_ones_are_refused(tmp_path):
    frame = by_tag()
    assert_steps(read(saved(tmp_path, pd.concat([frame, frame[5:50]])), **NAMES), [39, 39])
    file = saved(tmp_path, frame.drop(columns="Unit"))
    assert "--data.columns.task" in refusal(file, **NAMES)


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.assign(Timestamp=x.Timestamp + pd.to_timedelta(3 * (x.Tag == "Valve %"), "s")),
        lambda x: x[(x.Tag != "Valve %") | (x.index % 10 < 2)].query("Timestamp > Timestamp.min()"),
    ],
    ids=["clocks of their own", "logged on change"],
)
def test_tags_with_other_times_are_never_joined_silently(tmp_path, edit):
    try:
        said = " ".join(read(saved(tmp_path, edit(by_tag())), **NAMES).notes)
    except beliefrl.UsageError as error:
        said = str(error)
    assert "Export all tags at the same times" in said


def test_other_headers_are_named_and_mistakes_list_what_there_is(tmp_path):
    file = saved(tmp_path, by_tag().rename(columns={"Tag": "Sensor", "Value": "Reading"}))
    named = {"columns__tag": "Sensor", "columns__value": "Reading"}
    assert_steps(read(file, **NAMES, **named), [39, 39])
    assert "--data.columns.value" in refusal(file, **NAMES, columns__tag="Sensor")
    assert "Set point, Temp (°C), Valve %" in refusal(file, **named)
    assert "fits {unit}" in refusal(file, **BY_UNIT)


def test_columns_tag_and_value_beside_an_observation_are_only_unused(tmp_path):
    assert_steps(read(saved(tmp_path, table().assign(Tag="a", Value=1)), **NAMES), [39, 39])


def test_units_may_share_a_column_and_one_that_lacks_its_own_is_named(tmp_path):
    frame = wide().drop(columns="Oslo.Set point").rename(columns={"Köln.Set point": "Set point"})
    names = BY_UNIT | {"columns__obs": "{unit}.Temp (°C),Set point"}
    logs = read(saved(tmp_path, frame.assign(**{"Graz.Valve %": 1})), **names)
    assert_steps(logs, [39, 39])
    assert "These units lack some of the columns, and are left out: Graz." in logs.notes
