"""Conditions, groups and joins."""

import gzip
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import python

import guideloom as gl

SCORES, LANGUAGES = [0.1, 0.9, 0.5, 0.8, 0.7, 0.3], ["en", "de", "en", "en", None, "de"]


def built(path, ids=range(6)):
    gl.corpus.build(({"text": "x" * (at + 1), "id": id} for at, id in enumerate(ids)), path, shard_bytes=90, workers=1)
    return gl.open_storage(path)


@pytest.fixture
def storage(tmp_path):
    storage = built(tmp_path / "data")
    storage.add_column("score", SCORES)
    storage.add_column("language", LANGUAGES)
    storage.add_column("tags", [["a"], [], ["a", "b"], ["b"], [], []])
    return storage


@pytest.mark.parametrize(
    ("condition", "records"),
    [
        ("score > 0.7 AND language = 'en'", [3]),
        ("SCORE >= 0.7 -- a comment", [1, 3, 4]),
        ("language IS NULL OR id IN (0, 1)", [0, 1, 4]),
        ("length > 5 AND line = record + 1 AND file IS NULL", [4, 5]),
        ("score > (SELECT median(score) FROM documents)", [1, 3, 4]),
        ("record IN (SELECT record FROM documents WHERE score < 0.4 AND language LIKE 'e%')", [0]),
        ("rank() OVER (PARTITION BY language ORDER BY score DESC) = 1", [1, 3, 4]),
        ("list_contains(tags, 'b')", [2, 3]),
        ("age(TIMESTAMP '2020-01-03', TIMESTAMP '2020-01-01') = INTERVAL (record) DAY", [2]),
        ("record IN (FROM range(2))", [0, 1]),
        ("true", [0, 1, 2, 3, 4, 5]),
    ],
)
def test_conditions(storage, condition, records):
    assert storage.where(condition).column("record").tolist() == records


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("scor > 1", "no column 'scor'.*Did you mean 'score'"),
        ('language = "en"', "single quotes"),
        ("user != 'a'", "no column 'user'"),
        ("meta.language = 'en'", "last part"),
        ("text LIKE '%a%'", "add columns"),
        ("score", "must be true or false"),
        ("length", "must be true or false"),
        ("score >", "not one SQL condition"),
        ("true) OR (true", "not one SQL condition"),
        ("true; DROP TABLE documents", "not one SQL condition"),
        ("true FROM documents", "not one SQL condition"),
        (" ", "1 to"),
        ("(" * 5000 + "true" + ")" * 5000 + " AND", "not one SQL condition"),
        ("language > 0.5", "language is text"),
        ("language::INT = 1", "Could not convert"),
        ("score > avg(score)", "subquery"),
        ("random() < 0.5", "other records each time"),
        ("current_date > '2020-01-01'", "other records each time"),
        ("record IN (SELECT record FROM documents USING SAMPLE 2)", "other records each time"),
        ("ago(INTERVAL 1 DAY) > '2020-01-01'", "other records each time"),
        ("age('2020-01-01'::TIMESTAMP) > INTERVAL 1 DAY", "other records each time"),
        ("(FROM query('SELECT random()')) < 2", r"query\(\), which is disabled"),
        ("unnest(tags) = 'a'", "list_contains"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_conditions(storage, condition, message):
    with pytest.raises(gl.ColumnError, match=message):
        storage.where(condition)


def test_a_condition_reads_no_file(storage, tmp_path):
    (tmp_path / "ids.csv").write_text("id\n1\n")
    with pytest.raises(gl.ColumnError, match="disabled"):
        storage.where(f"id IN (SELECT id FROM read_csv('{tmp_path}/ids.csv'))")


def test_an_empty_selection_is_an_error(storage):
    with pytest.raises(gl.SelectionError, match=r"None of the 6 records.*1 of 6 records lack"):
        storage.where("language = 'fr'")


def test_groups_and_selections_of_selections(storage):
    groups = storage.take([5, 4, 3, 3, 1, 0]).group_by("language")
    found = [(value, group.column("record").tolist()) for value, group in groups.items()]
    assert found == [("de", [5, 1]), ("en", [3, 3, 0]), (None, [4])]
    assert groups["en"].where("score > 0.5").column("record").tolist() == [3, 3]


ROWS = [{"id": id, "quality": id / 2, "meta": {"kind": f"k{id}", "safe": id > 2}} for id in (5, 3, 2, 1, 0, 77)]


def save(kind, folder):
    flat = pd.DataFrame([{"id": row["id"], "quality": row["quality"], **row["meta"]} for row in ROWS])
    path = folder / f"table.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=2)
    elif kind == "jsonl.gz":
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode()))
    elif kind == "json":
        path.write_text(json.dumps(ROWS, indent=2))
    elif kind in ("csv", "tsv"):
        flat.to_csv(path, index=False, sep="," if kind == "csv" else "\t", encoding="utf-8-sig")
    return {"arrow": pa.Table.from_pylist(ROWS), "pandas": flat.set_index("id")}.get(kind, path)


@pytest.mark.parametrize("as_id", [int, str])
@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz", "json", "csv", "tsv", "arrow", "pandas"])
def test_a_join_reports_both_sides(tmp_path, kind, as_id):
    storage = built(tmp_path / "data", map(as_id, range(6)))
    with pytest.warns(UserWarning, match="No row matches 1 of"), pytest.warns(UserWarning, match="No record matches 1"):
        report = storage.join_columns(save(kind, tmp_path))
    assert (report.columns, report.matched_records) == (("quality", "kind", "safe"), 5)
    assert [*map(int, report.unmatched_record_keys + report.unmatched_row_keys)] == [4, 77]
    assert storage.column("kind").tolist() == ["k0", "k1", "k2", "k3", None, "k5"]
    assert storage.column("safe").tolist() == [False, False, False, True, None, True]
    assert storage.where("coalesce(quality, 0) > 1").column("record").tolist() == [3, 5]


@pytest.mark.filterwarnings("ignore:No r")
@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz"])
def test_keep_mark_and_other_keys(storage, tmp_path, kind):
    storage.take([5, 4, 0]).join_columns(save(kind, tmp_path), on="record=id", keep="sort=meta.kind", mark="listed")
    assert storage.column("sort").tolist() == ["k0", None, None, None, None, "k5"]
    assert storage.column("listed").tolist() == [True, None, None, None, False, True]
    storage.join_columns({"language": ["en", "de"], "weight": [1, 2]}, on="language")
    assert storage.column("weight").tolist() == [1, 2, 1, 1, None, 2]
    storage.join_columns({"id": [1, 1, 2]}, mark="twice")
    assert storage.where("twice").num_records == 2


def test_cells_are_typed_by_their_whole_column(tmp_path):
    storage = built(tmp_path / "data", range(4))
    (tmp_path / "a.csv").write_text("id,zip,n,x,country,big\n0,10,1,1,NA,1\n1,20,NA,2,,2\n")
    (tmp_path / "b.csv").write_text("id,zip,n,x,country,big\n2,007, 3,1e-3,DE,3\n3,,,0.5,FR,12345678901234567890\n")
    storage.join_columns(tmp_path / "*.csv")
    assert [storage.column(name).tolist() for name in ("zip", "n", "x", "country", "big")] == [
        ["10", "20", "007", None],
        [1, None, 3, None],
        [1, 2, 0.001, 0.5],
        ["NA", None, "DE", "FR"],
        ["1", "2", "3", "12345678901234567890"],
    ]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"id": [1, 2, 1], "x": [1, 2, 3]}, {}, "2 rows with the key 1"),
        ({"id": ["a"], "x": [1]}, {}, "No row of the table matches"),
        ({"key": [1], "x": [1]}, {}, "--on id=NAME"),
        ({"id": [1]}, {}, "--mark"),
        ({"id": [1], "x": [1]}, {"keep": "y"}, "no field 'y'"),
        ({"id": [1], "x": [1], "score": [1]}, {}, "--overwrite"),
        ({"id": [1], "length": [1]}, {}, "--keep NAME=length"),
        (pa.table({"id": [1], "a": [{"x": 1}], "b": [{"x": 2}]}), {}, "both become the column 'x'"),
        ({"id": [1], "x": [1]}, {"on": "url"}, "no column 'url'"),
    ],
)
def test_a_refused_join_writes_nothing(storage, table, options, message):
    with pytest.raises(gl.ColumnError, match=message):
        storage.join_columns(table, **options)
    assert storage.column_names[5:] == ["language", "score", "tags"]


def test_data_frames_as_they_come_and_an_empty_list_of_marks(storage, tmp_path):
    pd.DataFrame({"id": range(6), "x": range(6)}).iloc[[5, 1, 0, 3, 2, 4]].to_parquet(tmp_path / "x.parquet")
    assert storage.join_columns(tmp_path / "x.parquet").columns == ("x",)
    with pytest.warns(UserWarning, match="several kinds"):
        storage.join_columns(pd.DataFrame({"id": range(6), "y": [1, "a", 2.5, 1, 1, 1]}))
    (tmp_path / "none").mkdir()
    with pytest.warns(UserWarning, match="nothing is marked"):
        storage.join_columns(tmp_path / "none", mark="removed")
    assert storage.where("NOT removed AND y = 'a'").column("x").tolist() == [1]


def test_an_id_that_the_dataset_repeats_is_refused(tmp_path):
    with pytest.raises(gl.ColumnError, match="2 records with the id 'a'"):
        built(tmp_path / "data", "aba").join_columns({"id": ["a"], "x": [1]})


@pytest.mark.slow
def test_a_join_that_is_larger_than_duckdbs_memory(tmp_path):
    code = """
        import sys
        import numpy as np, pyarrow as pa, guideloom as gl
        from guideloom.storage.writing import JoinedRecords
        count, storage = 4_500_000, gl.StreamStorage(sys.argv[1], gl.StreamNumpyFormat("u2"))
        with storage.sync_writer() as writer:
            for shard in range(3):
                writer.extend(shard, JoinedRecords(np.ones(count // 3, "u2"), np.ones(count // 3, int)))
                writer.commit(shard)
        order = np.random.default_rng(0).permutation(count)
        table = {"record": order, **{f"x{n}": order + n for n in range(6)}}
        storage.join_columns(table, on="record")
        assert (storage.column("x5") == np.arange(count) + 5).all()
    """
    python(code, tmp_path, env={"GUIDELOOM_SQL_MEMORY": "256MB"})


@pytest.mark.parametrize(
    ("values", "condition", "meant"),
    [
        ("9 10 100", "{} > (SELECT median({}) FROM documents)", "TRY_CAST(value AS DOUBLE)"),
        ("9 ? 10", "row_number() OVER (ORDER BY {} DESC, record) = 1", "TRY_CAST(value AS DOUBLE)"),
        ("9,5 2 10,5", "record = (SELECT arg_max(record, {}) FROM documents)", "replace(value, ',', '.')::DOUBLE"),
        ("9 8 10", "coalesce({}, '0') > '9'", "value::INTEGER"),
        ("28/12/2023 15/01/2024 02/03/2024", "{} >= '2024-02-01'", "strptime(value, '%d/%m/%Y')"),
        ("2023/12/28 2024/01/15 2024/03/02", "{} BETWEEN '2024-02-01' AND '2025-01-01'", "value::DATE"),
        ("28-Dec-2023 15-Jan-2024 2-Mar-2024", "{} >= '2024-02-01'", "strptime(value, '%d-%b-%Y')"),
    ],
)
def test_numbers_and_dates_are_not_ordered_by_their_spelling(tmp_path, values, condition, meant):
    storage = built(tmp_path, range(3))
    storage.add_column("value", values.split())
    with pytest.raises(gl.ColumnError, match=r"'value' holds text such as .* by its spelling"):
        storage.where(condition.replace("{}", "value"))
    assert storage.where(condition.replace("{}", meant)).column("record").tolist() == [2]


@pytest.mark.parametrize(
    ("values", "condition"),
    [
        (["", "2024-01-15", "2024-03-02T10:00:00Z"], "value >= '2024-02'"),
        (["2023/12/28", "2024/01/15", "2024/03/02"], "value >= '2024/02/01'"),
        (["007", "010", "100"], "value > '099'"),
        (["1f", "77", "a0"], "value > '8'"),
        (["10", "100", "9"], "value::TEXT > '8'"),
        (["10", "100", "9"], "value = '9' AND row_number() OVER (ORDER BY record, value) = 3"),
    ],
)
def test_text_that_sorts_as_it_is_meant_is_compared(tmp_path, values, condition):
    storage = built(tmp_path, range(3))
    storage.add_column("value", values)
    assert storage.where(condition).column("record").tolist() == [2]


def test_a_mask_of_zeros_and_ones_is_not_taken_for_record_numbers(storage):
    mask = [0, 1, 1, 0, 0, 1]
    with pytest.raises(ValueError, match="give booleans"):
        storage.take(mask)
    assert storage.take([0, 1]).take(mask).column("record").tolist() == mask
