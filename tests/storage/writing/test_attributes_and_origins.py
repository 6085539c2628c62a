"""A user's own writer stores attributes and origins, as a build does."""

import datetime
import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
from corpus_support import jsonl, tree, word_tokenizer
from support import cli

import guideloom as gl
from guideloom.corpus import build
from guideloom.errors import GuideLoomError, RecordError, SchemaError


def stream(path):
    return gl.StreamStorage(path, gl.StreamNumpyFormat([("tokens", "u2")]))


def record(*ids):
    return {"tokens": np.array(ids, "u2")}


def written(path, attributes, ids=(3, 4, 2), shard=0, overwrite=False):
    with stream(path).sync_writer(overwrite, attributes=attributes) as writer:
        writer.append(shard, record(*ids), origin={"file": "mill.txt", "line": 7, "id": "m"})
    return stream(path)


def attributes_of(path):
    with gl.open_storage(path).sync_reader() as reader:
        return reader.attributes


def origins_of(storage):
    with gl.DocumentDataset(storage).sync_reader() as reader:
        return [(part.file, part.line, part.id) for index in range(len(reader)) for part in reader.trace(index)]


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize("sealed", [False, True])
def test_attributes_come_back_whole(tmp_path, sealed):
    given = {"織": ["\0é", -(2**63), 0.1, 1e300, True, None], "a": {"": {}}, "deep": nested(150), "n": np.int64(3)}
    storage = written(tmp_path, given)
    if sealed:
        storage.seal()
    assert attributes_of(tmp_path) == given and gl.verify(tmp_path) == []


def test_attributes_are_copied_when_the_writer_is_made(tmp_path):
    given = {"classes": ["warp"]}
    with stream(tmp_path).sync_writer(attributes=given) as writer:
        given["classes"].append("weft")
        writer.commit(0)
    assert attributes_of(tmp_path) == {"classes": ["warp"]}


@pytest.mark.parametrize(
    "value",
    [float("nan"), [float("inf")], (1, 2), {1: 2}, {1}, b"x", "\ud800", datetime.date.min, np.arange(2), nested(5000)],
    ids=lambda value: type(value).__name__,
)
def test_an_attribute_that_json_would_change_is_refused(tmp_path, value):
    with pytest.raises(ValueError, match=r"attributes\['odd'\] is .* JSON would not give back"):
        written(tmp_path / "out", {"fine": 1, "odd": value})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("attributes", "error", "words"),
    [
        (["a"], TypeError, "must be a dict"),
        ({1: "a"}, TypeError, "string keys"),
        ({"text": "x" * 2**20}, ValueError, "limit is 1,048,576"),
        ({"tokenizer": 5}, TypeError, "tokenizer must be"),
    ],
)
def test_other_bad_attributes_are_refused(tmp_path, attributes, error, words):
    with pytest.raises(error, match=words):
        written(tmp_path / "out", attributes)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("stored", [None, {"version": 1}])
def test_attributes_must_agree_with_the_shards_that_are_there(tmp_path, first, stored):
    written(tmp_path, stored, shard=first)
    before = tree(tmp_path)
    with pytest.raises(SchemaError, match=r"attributes\['version'\] is (1|absent) in .* but 2 for this writer"):
        written(tmp_path, {"version": 2}, shard=1)
    assert tree(tmp_path) == before


def test_later_writers_repeat_inherit_or_overwrite_attributes(tmp_path):
    written(tmp_path, {"version": 1})
    written(tmp_path, {"version": 1}, shard=1)
    written(tmp_path, None, shard=2)
    assert attributes_of(tmp_path) == {"version": 1}
    for shard in (2, 1, 0):
        written(tmp_path, {"version": 2}, shard=shard, overwrite=True)
    assert attributes_of(tmp_path) == {"version": 2}


@pytest.mark.parametrize("form", ["bytes", "file", "object"])
def test_a_tokenizer_is_stored_as_a_build_stores_it_and_show_decodes(tmp_path, form):
    tokenizer, ids = "bytes", [*b"warp weft", 256]
    if form != "bytes":
        tokenizers = pytest.importorskip("tokenizers")
        path, ids = word_tokenizer(tmp_path / "tokenizer.json", ["warp", "weft"]), [3, 4, 2]
        tokenizer = path if form == "file" else tokenizers.Tokenizer.from_file(str(path))
    build(iter(["warp"]), tmp_path / "built", tokenizer=tokenizer)
    written(tmp_path / "own", {"tokenizer": tokenizer}, ids).seal()
    written(tmp_path / "copied", attributes_of(tmp_path / "built"))
    assert attributes_of(tmp_path / "own") == attributes_of(tmp_path / "copied") == attributes_of(tmp_path / "built")
    (tmp_path / "tokenizer.json").unlink(missing_ok=True)
    shown = cli("show", tmp_path / "own", "0").stdout
    assert "warp weft" in shown and "mill.txt, line 7, id m" in shown
    assert gl.verify(tmp_path / "own") == []


def test_show_decodes_data_that_was_overwritten_with_another_tokenizer(tmp_path):
    pytest.importorskip("tokenizers")
    written(tmp_path / "own", {"tokenizer": word_tokenizer(tmp_path / "tokenizer.json", ["warp", "weft"])})
    written(tmp_path / "own", {"tokenizer": "bytes"}, [*b"reed"], overwrite=True)
    assert "| reed" in cli("show", tmp_path / "own", "0").stdout


def test_a_mix_checks_the_tokenizer_of_a_users_writer(tmp_path):
    build(iter(["warp and weft"]), tmp_path / "built")

    def mix(name, tokenizer):
        storages = {
            "built": gl.open_storage(tmp_path / "built"),
            name: written(tmp_path / name, {"tokenizer": tokenizer}),
        }
        views = {key: gl.StreamDataset(storage, 2) for key, storage in storages.items()}
        return len(gl.MixedDataset(views, weights=dict.fromkeys(views, 1), num_samples=4))

    assert mix("same", "bytes") == 4
    with pytest.raises((GuideLoomError, ValueError), match="Their ids mean different"):
        mix("other", "ids:300")


KINDS = {
    "stream": (stream, record),
    "spans": (
        lambda path: gl.StreamWithMetaStorage(path, gl.StreamSpanFormat([("tokens", "u2")])),
        lambda id: record(id) | {"spans": [(1, "x")]},
    ),
    "documents": (lambda path: gl.DocumentStorage(path, gl.DocumentJsonFormat()), lambda id: id),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_origins_come_back_however_they_were_given(tmp_path, kind):
    rng, (make, one) = random.Random(0), KINDS[kind]
    storage, expected = make(tmp_path), {0: [], 1: []}

    def origin():
        fields = {"file": rng.choice(["é\n.txt", None]), "line": rng.randrange(9), "id": rng.choice([-5, 0, "7", ""])}
        return rng.choice([None, dict(rng.sample(list(fields.items()), rng.randrange(4)))])

    with storage.sync_writer() as writer:
        for way, count in itertools.product(["none", "append", "list", "iterators", "mixed"], [0, 3, 600]):
            shard, records = rng.randrange(2), [one(id) for id in range(count)]
            origins = [None if way == "none" else origin() for _ in records]
            if way == "none":
                writer.extend(shard, records)
            elif way == "append":
                for data, given in zip(records, origins, strict=True):
                    writer.append(shard, data, origin=given)
            else:
                records = iter(records) if way == "iterators" else records
                writer.extend(shard, records, origins=origins if way == "list" else iter(origins))
            expected[shard] += [tuple(map((given or {}).get, ("file", "line", "id"))) for given in origins]
    assert origins_of(storage) == expected[0] + expected[1] and gl.verify(tmp_path) == []


def test_an_origin_may_hold_a_path_and_numpy_values(tmp_path):
    with stream(tmp_path).sync_writer() as writer:
        writer.append(0, record(1), origin={"file": Path("a.txt"), "line": np.uint8(2), "id": np.str_("x")})
    assert origins_of(stream(tmp_path)) == [("a.txt", 2, "x")]


@pytest.mark.parametrize(
    ("origin", "words"),
    [
        ({"url": "x"}, "unknown field `url`"),
        ({1: "x"}, "must be a dict with any of"),
        ({"line": "3"}, r"\$.line"),
        ({"line": True}, r"\$.line"),
        ({"line": -1}, r"\$.line"),
        ({"id": float("nan")}, r"\$.id"),
        ({"file": b"x"}, r"\$.file"),
        ({"file": "\udc80"}, "surrogates"),
        ({"id": "x" * 2**16}, "limit is 65,536"),
        ("a.txt", "must be a dict with any of"),
    ],
)
def test_a_bad_origin_writes_nothing_and_the_writer_goes_on(tmp_path, origin, words):
    with stream(tmp_path).sync_writer() as writer:
        with pytest.raises(RecordError, match=words):
            writer.append(1, record(1), origin=origin)
        with pytest.raises(RecordError, match=r"origins\[600\]"):
            writer.extend(1, [record(1)] * 601, origins=[{}] * 600 + [origin])
        writer.append(0, record(2), origin={"id": 2})
    assert origins_of(stream(tmp_path)) == [(None, None, 2)]


def test_counts_that_differ_are_refused(tmp_path):
    with stream(tmp_path).sync_writer() as writer:
        for origins, words in [([{}], "but 1 origins"), ([], "but 0 origins"), (itertools.repeat({}), "but more")]:
            with pytest.raises(ValueError, match=f"2 records {words}"):
                writer.extend(0, [record(1), record(2)], origins=origins)
        with pytest.raises(TypeError, match="several origins"):
            writer.extend(0, [record(1)], origins={"id": 1})
        assert writer.length(0) == 0
        with pytest.raises(ValueError, match="origins ended after 1"):
            writer.extend(0, iter([record(1), record(2)]), origins=[{"id": 1}])
        with pytest.raises(ValueError, match="records ended after 0"):
            writer.extend(0, iter([]), origins=[{"id": 2}])
    assert origins_of(stream(tmp_path)) == [(None, None, 1)]


def test_a_refused_record_leaves_the_other_origins_in_place(tmp_path):
    with stream(tmp_path).sync_writer() as writer:
        with pytest.raises(RecordError, match="70000"):
            writer.extend(0, [record(1), {"tokens": [70000]}], origins=[{"id": 1}, {"id": 2}])
        writer.append(0, record(3), origin={"id": 3})
    assert [id for _, _, id in origins_of(stream(tmp_path))] == [1, 3]


def test_a_users_writer_can_make_the_very_shard_of_a_build(tmp_path):
    records = [{"id": "long" * 3, "text": "warp"}, {"id": 2, "text": "weft"}]
    jsonl(tmp_path / "in.jsonl", records)
    build(tmp_path / "in.jsonl", tmp_path / "built")
    with stream(tmp_path / "own").sync_writer(attributes={"tokenizer": "bytes"}) as writer:
        for line, each in enumerate(records, 1):
            origin = {"file": tmp_path / "in.jsonl", "line": line, "id": each["id"]}
            writer.append(0, record(*each["text"].encode(), 256), origin=origin)
    own, built = (json.loads((tmp_path / name / "0000000.json").read_text()) for name in ("own", "built"))
    assert own == built


def test_a_build_keeps_ids_past_the_limit_of_an_origin(tmp_path):
    build(iter([{"id": "x" * 2**17, "text": "warp"}]), tmp_path)
    assert origins_of(gl.open_storage(tmp_path)) == [(None, 1, "x" * 2**17)]


def test_attributes_and_origins_go_to_a_url(tmp_path):
    url = f"memory://{tmp_path.name}/out"
    assert origins_of(written(url, {"tokenizer": "bytes"})) == [("mill.txt", 7, "m")]
    with pytest.raises(SchemaError, match=r"attributes\['tokenizer'\]"):
        written(url, {"tokenizer": "ids:9"}, shard=1)
