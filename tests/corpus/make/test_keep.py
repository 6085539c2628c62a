"""Fields that a build keeps as columns."""

import json
from itertools import repeat

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import guideloom as gl

ROWS = [
    {"text": f"text {n}" * (n % 7 > 0), "id": n, "score": n if n < 50 else n + 0.5, "meta": {"lang": f"l{n}"}}
    for n in range(100)
]


def save(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".csv":
        pd.json_normalize(rows).to_csv(path, index=False)
    else:
        pd.DataFrame(rows).to_parquet(path, row_group_size=20)
    return path


def check(path):
    storage = gl.open_storage(path)
    rows = [ROWS[int(id)] for id in storage.column("id")]
    assert storage.column("score").tolist() == [row["score"] for row in rows]
    assert storage.column("lang").tolist() == [row["meta"]["lang"] for row in rows]
    return len(rows)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "items"])
def test_values_stay_with_their_documents(tmp_path, kind):
    inputs = iter(ROWS) if kind == "items" else save(tmp_path / f"in.{kind}", ROWS)
    gl.corpus.build(inputs, tmp_path / "out", keep=["score", "meta.lang"], validation=0.3, shard_bytes=900, workers=2)
    assert check(tmp_path / "out") + check(tmp_path / "out" / "validation") == 85
    assert gl.verify(tmp_path / "out") == []


@pytest.mark.slow
def test_array_tasks_skipped_records_and_reruns(tmp_path):
    source, out = save(tmp_path / "in.jsonl", [*ROWS[:9], {"text": 5, "score": "bad"}, *ROWS[9:]]), tmp_path / "out"
    options = {"keep": ["score", "meta.lang"], "shard_bytes": 900, "workers": 1, "on_error": "skip"}
    for task in range(2):
        gl.corpus.build(source, out, task=task, tasks=2, **options)
    assert check(out) == 85
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*.parquet")}
    gl.corpus.build(source, out, **options)
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*.parquet")} == before
    summary = gl.corpus.build([source, save(tmp_path / "more.jsonl", ROWS[1:3])], out, overwrite=True, **options)
    assert summary.shards_kept and check(out) == 87
    with pytest.raises(gl.ShardExistsError, match="keep was"):
        gl.corpus.build(source, out, **options | {"keep": "points=score"})
    gl.corpus.build(source, out, overwrite=True, **options | {"keep": "points=score"})
    assert gl.open_storage(out).column_names[5:] == ["points"]


def test_missing_values_are_counted_and_names_are_checked(tmp_path):
    with pytest.warns(UserWarning, match="1 of 2 documents have no 'meta.x'"):
        gl.corpus.build(iter([{"text": "a", "meta": {"x": 1}}, "b"]), tmp_path / "out", keep="meta.x")
    for keep, message in [(["a.x", "b.x"], "both become"), ("meta.id", "every dataset has")]:
        with pytest.raises(gl.ColumnError, match=message):
            gl.corpus.build(iter("ab"), tmp_path / "other", keep=keep)
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "items"])
def test_a_field_that_no_record_has_is_refused_before_any_work(tmp_path, kind):
    inputs = iter(ROWS) if kind == "items" else save(tmp_path / f"in.{kind}", ROWS)
    advice = "Did you mean 'score'" if kind == "jsonl" else ""
    with pytest.raises(gl.ColumnError, match=f"No record has the field 'scores'.*{advice}"):
        gl.corpus.build(inputs, tmp_path / "out", keep=["meta.lang", "scores"], shard_bytes=900, workers=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "items"])
def test_a_field_that_only_the_last_record_has_is_kept(tmp_path, kind):
    rows = [*[{"text": "a"}] * 1100, {"text": "b", "note": 5}]
    inputs = iter(rows) if kind == "items" else save(tmp_path / "in.jsonl", rows)
    with pytest.warns(UserWarning, match="1,100 of 1,101 documents"):
        gl.corpus.build(inputs, tmp_path / "out", keep="note", shard_bytes=15_000, workers=2)
    assert gl.open_storage(tmp_path / "out").where("note = 5").column("record").tolist() == [1100]


def test_an_endless_iterable_without_the_field_is_refused(tmp_path):
    with pytest.raises(gl.ColumnError, match="give it to the first item too"):
        gl.corpus.build(repeat("a" * 2**20), tmp_path / "out", keep="note")


@pytest.mark.slow
def test_float32_scores_meet_their_threshold_and_hashes_stay_numbers(tmp_path):
    scores, hashes = np.array([0.6, 0.7, 0.8], "f4"), np.array([1, 2**64 - 1, 5], "u8")
    table = pa.table({"text": list("abc"), "meta": pa.StructArray.from_arrays([scores], ["score"]), "hash": hashes})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=1)
    items = ({"text": "a", "meta": {"score": score}, "hash": hash} for score, hash in zip(scores, hashes, strict=True))
    for name, inputs in {"file": tmp_path / "in.parquet", "items": items}.items():
        gl.corpus.build(inputs, tmp_path / name, keep=["meta.score", "hash"], shard_bytes=1, workers=1)
        storage = gl.open_storage(tmp_path / name)
        assert storage.where("score >= 0.7 AND hash < 10").column("record").tolist() == [2]
        assert storage.where("score = 0.7").column("hash").tolist() == [2**64 - 1]
