"""What a release stored must open in every later one. The files under fixtures/ are frozen: never write them anew."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from shards import by_hand

import guideloom as gl

V1, V2 = (Path(__file__).parent / "fixtures" / name for name in ("v1", "v2"))
for_each_version = pytest.mark.parametrize("root", [V1, V2], ids=["v1", "v2"])

ROW = [("tokens", "<u2"), ("weights", "<f2", (2,))]
LENGTHS = [[3, 0, 2100], [], [5]]
STREAM = [
    [{"tokens": np.arange(n) + shard, "weights": np.full((n, 2), 0.5)} for n in lengths]
    for shard, lengths in enumerate(LENGTHS)
]
SPANS = [
    [{"tokens": [1, 2, 3], "spans": [(1, "ä"), (2, {"score": 0.5, 7: b"\xff"})]}],
    [{"tokens": [9] * 2050, "spans": [(2049, None), (1, [1, 2])]}],
]
VALUES = [[{"text": "☃", "ids": [1, 2]}, None], [2**40]]
ARRAYS = [[{"image": np.arange(6, dtype="u1").reshape(2, 3), "label": np.array(-1.5)}, {}]]
DATASETS = {
    "stream": (gl.StreamStorage, gl.StreamNumpyFormat(ROW), STREAM),
    "spans": (gl.StreamWithMetaStorage, gl.StreamSpanFormat(ROW[:1]), SPANS),
    "json": (gl.DocumentStorage, gl.DocumentJsonFormat(), VALUES),
    "msgpack": (gl.DocumentStorage, gl.DocumentMsgpackFormat(), VALUES),
    "pickle": (gl.DocumentStorage, gl.DocumentPickleFormat(), VALUES),
    "arrays": (gl.DocumentStorage, gl.DocumentNumpyFormat(), ARRAYS),
}


def write(folder, name):
    kind, storage_format, shards = DATASETS[name]
    storage = kind(folder / name, storage_format)
    with storage.sync_writer() as writer:
        for shard, records in enumerate(shards):
            writer.extend(shard, records)
            writer.commit(shard)
    if name != "json":  # One stays unsealed.
        storage.seal()


def as_read(record):
    if not isinstance(record, dict) or "spans" not in record:
        return record
    lengths, spans = zip(*record["spans"], strict=True)
    return {"tokens": record["tokens"], "spans": list(spans), "span_index": np.repeat(range(len(spans)), lengths)}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@for_each_version
@pytest.mark.parametrize("name", DATASETS)
def test_each_version_opens_whole(root, name):
    assert gl.verify(root / name) == []
    records = gl.DocumentDataset(gl.open_storage(root / name, allow_pickle=True))[:]
    np.testing.assert_equal(records, [as_read(record) for shard in DATASETS[name][2] for record in shard])


@pytest.mark.parametrize("name", sorted(DATASETS.keys() - {"pickle"}))
def test_the_writer_still_makes_version_2_with_the_data_files_of_version_1(tmp_path, name):
    write(tmp_path, name)
    assert contents(tmp_path / name) == contents(V2 / name)
    assert contents(by_hand.to_version_1(tmp_path / name)) == contents(V1 / name)


@pytest.mark.parametrize("name", [*DATASETS, "origins"])
def test_an_upgrade_of_version_1_gives_version_2(tmp_path, name):
    folder = shutil.copytree(V1 / name, tmp_path / name)
    assert gl.upgrade(folder) == len(list(folder.glob("*.rows")))
    assert contents(folder) == contents(V2 / name)


def test_version_1_may_list_block_checksums(tmp_path):
    folder = shutil.copytree(V2 / "stream", tmp_path / "stream")
    for path in folder.glob("*.json"):
        by_hand.save(path, by_hand.load(path), version=1)
    assert (gl.verify(folder), gl.upgrade(folder)) == ([], 0)
    np.testing.assert_equal(gl.DocumentDataset(gl.open_storage(folder))[:], sum(STREAM, []))


@for_each_version
def test_origins_and_attributes_open(root):
    storage = gl.open_storage(root / "origins")
    with storage.sync_reader() as reader, gl.DocumentDataset(storage).sync_reader() as records:
        assert reader.attributes == {"tokenizer": {"name": "bytes", "eos_id": 256}}
        origins = [(trace.file, trace.line, trace.id) for index in range(2) for trace in records.trace(index)]
    assert origins == [("a.jsonl", 3, "first"), (None, None, None)]


@for_each_version
def test_a_version_1_checkpoint_resumes_at_the_same_batch(root):
    frozen = json.loads((V1 / "checkpoint.json").read_text())
    loader = gl.BatchLoader.from_storage(
        gl.open_storage(root / "stream"), sequence_length=8, local_batch_size=4, shuffle=True, shuffle_seed=11
    )
    loader.load_state_dict(frozen["state"])
    state = loader.state_dict()
    assert state == frozen["state"] | {"version": 2, "view": state["view"]}
    assert [batch["tokens"][:, 0].tolist() for batch in loader] == frozen["first_tokens_of_the_batches_that_follow"]


@pytest.mark.parametrize("name", [*DATASETS, "origins"])
def test_the_format_page_is_enough_to_check_each_block(name):
    assert by_hand.crc32c(b"123456789") == 0xE3069283
    for record in (V2 / name).glob("0*.json"):
        assert by_hand.read_shard(V2 / name, by_hand.load(record)["shards"][0])["checksums"]


@for_each_version
def test_the_format_page_is_enough_to_read_it(root):
    content = by_hand.load(root / "spans" / "manifest.json")
    for shard, (record,) in zip(content["shards"], SPANS, strict=True):
        assert by_hand.load(root / "spans" / f"{shard['number']:07d}.json")["shards"] == [shard]
        parts = by_hand.read_shard(root / "spans", shard)
        edges = parts["payload_offsets"]
        payloads = [msgspec.msgpack.decode(parts["payloads"][edges[n] : edges[n + 1]]) for n in range(shard["spans"])]
        assert list(zip(np.diff(parts["spans"]), payloads, strict=True)) == record["spans"]
        assert np.frombuffer(parts["rows"], "<u2").tolist() == record["tokens"]

    parts = by_hand.read_shard(root / "arrays", by_hand.load(root / "arrays" / "manifest.json")["shards"][0])
    record = parts["rows"][: parts["offsets"][1]]
    position = 4 + int.from_bytes(record[:4], "little")
    for name, scalar, shape in json.loads(record[4:position]):
        array = np.ndarray(shape, scalar, record, position := position + -position % 16)
        np.testing.assert_array_equal(array, ARRAYS[0][0][name], strict=True)
        position += array.nbytes
    assert len(record) == position + -position % 16
