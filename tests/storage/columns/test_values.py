"""Values and keys that are easy to change or misread on their way into a column."""

import datetime as dt
import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import cli, python

import guideloom as gl

pytestmark = pytest.mark.filterwarnings("ignore:No r")


def with_ids(path, ids):
    storage = gl.StreamStorage(path / "data", gl.StreamNumpyFormat("u2"))
    with storage.sync_writer() as writer:
        for id in ids:
            writer.append(0, [1], origin={"id": id})
    return storage


@pytest.fixture
def storage(tmp_path):
    return with_ids(tmp_path, [5, 6, 7])


def saved(path, text):
    path.write_text(text)
    return path


DAY, NOON = dt.date(2021, 3, 4), dt.datetime(2021, 3, 4, 12)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([b"x\0y", b"x\0z", b"x"]), [b"x\0y", b"x\0z", b"x"]),
        (np.array(["x\0y", "x\0z", "x"]), ["x\0y", "x\0z", "x"]),
        ([DAY, NOON, None], [NOON.replace(hour=0), NOON, None]),
        (pd.Series([DAY, NOON, pd.NaT], dtype=object), [NOON.replace(hour=0), NOON, None]),
        (["a", float("nan"), pd.NA], ["a", None, None]),
    ],
)
def test_no_part_of_a_value_is_lost(storage, values, expected):
    storage.add_column("added", values)
    storage.join_columns(pd.DataFrame({"id": [5, 6, 7], "joined": values}))
    assert storage.column("added").tolist() == storage.column("joined").tolist() == expected


@pytest.mark.parametrize(
    "values", [[NOON, NOON.replace(tzinfo=dt.UTC), None], [NOON, 5, None], np.array([1.5, True, None])]
)
def test_one_kind_of_value_does_not_become_another(storage, values):
    with pytest.warns(UserWarning, match="several kinds"):
        storage.add_column("x", values)
    assert [text.lower() for text in storage.column("x")[:2]] == [str(value).lower() for value in values[:2]]


@pytest.mark.parametrize(
    ("spans", "condition"),
    [
        ([[0, 4, 1.0], [4, 7, 0.5]], "spans[2][3] = 0.5"),
        ([[0, 4, "name"], [4, 7, "place"]], "(spans[2]->>2) = 'place'"),
        ([{"start": 0}, {"start": 4}], "(spans[2]->>'start') = '4'"),
    ],
)
def test_lists_of_spans_keep_their_lengths(storage, tmp_path, spans, condition):
    for id, own in {5: [], 6: spans, 7: []}.items():
        saved(tmp_path / f"{id}.jsonl", json.dumps({"id": id, "tags": {"spans": own}}))
    storage.join_columns(tmp_path / "*.jsonl")
    assert storage.where("len(spans) > 0").column("id").tolist() == [6]
    assert storage.where(f"len(spans) = 2 AND {condition}").num_records == 1


@pytest.mark.parametrize(
    ("values", "condition"),
    [
        (pa.array([1, 2, None], pa.duration("s")), "x > INTERVAL 1 SECOND"),
        (pa.array([1, 1001, None], pa.timestamp("ns", "Asia/Tokyo")), "x > '1970-01-01 00:00:00.0000005'"),
        (pa.array([[1], [2, 3], []], pa.list_(pa.duration("ms"))), "len(x) = 2"),
        (pa.array([np.zeros(1, "f2"), np.ones(1, "f2"), None]), "x[1] > 0.5"),
        (pa.array([decimal.Decimal("0.5"), 2, None], pa.decimal256(10, 2)), "x > 1"),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_types_that_sql_lacks_are_joined_and_asked_about(storage, values, condition):
    storage.add_column("added", values)
    storage.join_columns(pa.table({"id": [7, 6, 5], "x": values[::-1]}))
    assert str(storage.column("x")) == str(storage.column("added"))
    assert storage.where(f"coalesce({condition}, false)").column("id").tolist() == [6]


def test_durations_make_groups_and_huge_decimals_are_refused(storage):
    storage.add_column("lasts", [dt.timedelta(days=40), dt.timedelta(seconds=1), None])
    assert list(storage.group_by("lasts")) == [dt.timedelta(seconds=1), dt.timedelta(days=40), None]
    with pytest.raises(gl.ColumnError, match="no column can hold"):
        storage.add_column("x", pa.array([1, 2, 3], pa.decimal256(60, 0)))


@pytest.mark.slow
def test_times_are_compared_in_utc_on_any_machine(storage):
    storage.add_column("seen", [dt.datetime(2021, 3, 4, hour, tzinfo=dt.UTC) for hour in (1, 12, 23)])
    code = "import sys, guideloom as gl; print(gl.open_storage(sys.argv[1]).where(sys.argv[2]).num_records)"
    condition = "seen::DATE = '2021-03-04' AND seen >= '2021-03-04'"
    assert python(code, storage.storage_dir, condition, env={"TZ": "Pacific/Honolulu"}).stdout == "3\n"


LARGE = 2**60


@pytest.mark.parametrize(
    ("ids", "table"),
    [
        ([LARGE, LARGE + 1], pd.DataFrame({"id": [LARGE + 1, None]})),
        ([str(LARGE), "a"], {"id": [float(LARGE)]}),
        ([2**24, 2**24 + 1], {"id": np.array([2**24], "f4")}),
        ([LARGE, 5], f"id\n{LARGE}.0\n5.0\n"),
        ([123456789012, 5], "id\n1.23457E+11\n5\n"),
    ],
)
def test_an_id_that_may_have_been_rounded_is_refused(tmp_path, ids, table):
    table = saved(tmp_path / "ids.csv", table) if isinstance(table, str) else table
    with pytest.raises(gl.ColumnError, match="may be a rounded id"):
        with_ids(tmp_path, ids).join_columns(table, mark="listed")


@pytest.mark.parametrize("as_id", [int, str])
def test_small_ids_that_became_floats_match(tmp_path, as_id):
    storage = with_ids(tmp_path, map(as_id, [5, 6, 70]))
    frame = pd.DataFrame({"id": [70, None, 5, None], "stars": [3, 8, 1, 9]})
    frame.to_csv(tmp_path / "stars.csv", index=False)
    for table in (frame, tmp_path / "stars.csv"):
        storage.join_columns(table, overwrite=True)
        assert storage.column("stars").tolist() == [1, None, 3]


def test_ids_of_text_are_taken_as_they_are(tmp_path):
    storage = with_ids(tmp_path, ["5", "5.0", "5.00"])
    storage.join_columns(saved(tmp_path / "ids.csv", "id\n5.0\n"), mark="listed")
    assert storage.column("listed").tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("cells", "message", "options", "expected"),
    [
        (["0,5", "2", "1.200,25"], "numbers such as '0,5'", ["--decimal", ","], [0.5, 2, 1200.25]),
        (["1,100", "2", "1,200.25"], "numbers such as '1,100'", ["--decimal", "."], [1100, 2, 1200.25]),
        (["1.100", "950", "2.000"], "'1.100', whose point", ["--decimal", ","], [1100, 950, 2000]),
        (["1.100", "950", "2.000"], "'1.100', whose point", ["--decimal", "."], [1.1, 950, 2]),
        (["1", "?", "3"], "mostly numbers, but has '?'", ["--missing", "?"], [1, None, 3]),
        (["true", "maybe", "false"], "has 'maybe'", ["--missing", "maybe"], [True, None, False]),
        (["1", "2b", "3"], "mostly numbers, but has '2b'", ["--as-text", "x"], ["1", "2b", "3"]),
    ],
)
def test_cells_in_doubt_are_refused_until_told(storage, tmp_path, cells, message, options, expected):
    file = saved(tmp_path / "x.csv", "id;x\n" + "".join(f"{id};{cell}\n" for id, cell in enumerate(cells, 5)))
    assert message in cli("annotate", storage.storage_dir, file, check=False).stderr
    assert "x" not in storage.column_names
    cli("annotate", storage.storage_dir, file, *options)
    assert storage.column("x").tolist() == expected


def test_a_stray_text_among_numbers_in_json_is_refused_until_told(storage, tmp_path):
    file = saved(tmp_path / "x.jsonl", '{"id": 5, "x": 0.5}\n{"id": "6", "x": "n/a"}\n{"id": 7, "x": 2}\n')
    with pytest.raises(gl.ColumnError, match="several kinds"):
        storage.join_columns(file)
    storage.join_columns(file, missing="n/a")
    assert storage.where("x IS NULL OR x > 1").column("id").tolist() == [6, 7]


def test_a_column_that_is_declared_as_json_is_decoded(storage, tmp_path):
    declared = pa.field("meta", pa.string(), metadata={"ARROW:extension:name": "arrow.json"})
    texts = ['{"score": 0.5}', None, '{"score": 2, "lang": "de"}']
    table = pa.table([[5, 6, 7], texts], schema=pa.schema([("id", pa.int64()), declared]))
    pq.write_table(table, tmp_path / "x.parquet")
    storage.join_columns(tmp_path / "x.parquet", keep="meta.score")
    assert storage.where("coalesce(score, 0) > 1").column("id").tolist() == [7]
