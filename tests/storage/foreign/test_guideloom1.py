"""The directories of GuideLoom 1.x: in place, with the user's format, and converted."""

import json
import pickle

import numpy as np
import pytest
from foreign.files import documents_in, old_documents, old_spans, old_stream, patch, tokens_in

from guideloom import (
    BatchLoader,
    CausalLMDataset,
    DocumentJsonFormat,
    DocumentPickleFormat,
    DocumentStorage,
    DocumentStorageFormat,
    StreamNumpyFormat,
    StreamStorage,
    StreamStorageFormat,
    StreamWithMetaStorage,
    StreamWithMetaStorageFormat,
    convert,
    open_storage,
    verify,
)
from guideloom.errors import SchemaError, ShardCorruptError, ShardExistsError, UnsafeDataError

ROW = np.dtype([("tokens", "<i4"), ("reward", "<f4"), ("loss_mask", "?")])
OBJECTS = [[{"n": 0}, {"n": [1]}], [], [{"n": "two"}]]


class Segments(StreamStorageFormat):
    def pack(self, data):
        return np.asarray(data, self.stream_dtype)

    def unpack(self, stream, shard_lengths, shards):
        return stream.tolist(), shard_lengths.tolist(), shards.tolist()


class Texts(DocumentStorageFormat):
    def pack(self, data):
        return data.encode()

    def unpack(self, encoded_data, shard):
        return shard, str(encoded_data, "utf-8")


class Labelled(StreamWithMetaStorageFormat):
    def unpack(self, stream_data, document_shard, document_index, document_data):
        labels = [(int(document_shard[n]), bytes(document_data[n])) for n in document_index]
        return list(zip(stream_data.tolist(), labels, strict=True))


def counting(folder):
    return old_stream(folder, np.split(np.arange(10, dtype="<u2"), [4, 4]))


def test_a_stream_with_the_users_format_in_place_and_converted(tmp_path):
    convert(counting(tmp_path / "old"), tmp_path / "new", dtype="uint16")
    for name in ("old", "new"):
        with StreamStorage(tmp_path / name, Segments(np.uint16)).sync_reader() as reader:
            assert (reader.num_shards, reader.total_length) == (3, 10)
            assert reader.read(3, 3) == ([3, 4, 5], [1, 2], [0, 2])
            assert reader.read(9, 2) == ([9, 0], [1, 1], [2, 0])


def test_a_stream_by_its_dtype(tmp_path):
    with pytest.raises(SchemaError, match="Pass dtype.*stream_dtype"):
        open_storage(counting(tmp_path / "plain"))
    assert tokens_in(open_storage(tmp_path / "plain", dtype="uint16")) == list(range(10))
    old_stream(tmp_path, [np.array([(1, 0.5, True), (2, 1.5, False), (3, 2.5, True)], ROW)])
    for storage in (open_storage(tmp_path, dtype=ROW), StreamStorage(tmp_path, StreamNumpyFormat(ROW))):
        assert tokens_in(storage, "reward") == [0.5, 1.5, 2.5]
        assert next(iter(BatchLoader(CausalLMDataset(storage, 2, shift_labels=True))))["labels"].tolist() == [[-100, 3]]


def test_documents_with_the_users_format_in_place_and_converted(tmp_path):
    old_documents(tmp_path / "old", [[b"a", b"", b"bc"], [], [b"def"]])
    convert(tmp_path / "old", tmp_path / "new")
    for name in ("old", "new"):
        assert documents_in(DocumentStorage(tmp_path / name, Texts()), None) == [
            (0, "a"),
            (0, ""),
            (0, "bc"),
            (2, "def"),
        ]
        assert verify(tmp_path / name) == []
        with pytest.raises(SchemaError, match=r"DocumentStorage\(path, your_format\)"):
            open_storage(tmp_path / name, allow_pickle=True)
    old_documents(tmp_path, [[json.dumps(item).encode() for item in shard] for shard in OBJECTS])
    assert documents_in(DocumentStorage(tmp_path, DocumentJsonFormat()), None) == OBJECTS[0] + OBJECTS[2]


def test_pickles_need_the_opt_in(tmp_path):
    old_documents(tmp_path / "old", [list(map(pickle.dumps, shard)) for shard in OBJECTS])
    convert(tmp_path / "old", tmp_path / "new")
    for folder in (tmp_path / "old", tmp_path / "new"):
        with pytest.raises(UnsafeDataError):
            open_storage(folder)
        for storage in (open_storage(folder, allow_pickle=True), DocumentStorage(folder, DocumentPickleFormat())):
            assert documents_in(storage, None) == OBJECTS[0] + OBJECTS[2]


def test_our_writer_makes_no_blend(tmp_path):
    stream = StreamStorage(counting(tmp_path / "stream"), Segments("u2"))
    documents = DocumentStorage(old_documents(tmp_path / "documents", [[b"a"]]), Texts())
    before = sorted(tmp_path.rglob("*"))
    for change in (stream.sync_writer, stream.seal, lambda: documents.sync_writer(overwrite=True)):
        with pytest.raises(ShardExistsError, match="1.x, which is read-only"):
            change()
    assert sorted(tmp_path.rglob("*")) == before


def test_damage_and_mismatches_are_named(tmp_path):
    stream, documents = counting(tmp_path / "stream"), old_documents(tmp_path / "documents", [[b"ab", b"c"]] * 2)
    with pytest.raises(ShardCorruptError, match=r"0000002\.in_band\.bin has 12 bytes.*Check the dtype"):
        open_storage(stream, dtype="int64")
    with pytest.raises(SchemaError, match="padded"):
        StreamStorage(stream, Segments(np.dtype([("a", "u1"), ("b", "u2")], align=True))).sync_reader().open()
    for storage in (DocumentStorage(stream, Texts()), StreamStorage(documents, Segments("u2"))):
        with pytest.raises(SchemaError, match="Use the class and dtype that wrote it"):
            storage.sync_reader().open()
    with pytest.raises(SchemaError, match="Give its directory"):
        open_storage(stream / "*.bin", dtype="uint16")
    (stream / "0000001.in_band.bin").unlink()
    with pytest.raises(ShardCorruptError, match=r"0000001\.in_band\.bin is missing"):
        open_storage(stream, dtype="uint16")
    patch(documents / "0000001.out_of_band.index", 8, b"\7")
    with pytest.raises(ShardCorruptError, match=r"0000001\.out_of_band\.index holds offsets"):
        documents_in(DocumentStorage(documents, Texts()), None)
    (documents / "0000000.out_of_band.bin").write_bytes(b"ab")
    with pytest.raises(ShardCorruptError, match=r"0000000\.out_of_band\.bin has 2 bytes"):
        documents_in(DocumentStorage(documents, Texts()), None)


@pytest.mark.parametrize("dtype", [np.dtype("<u2"), ROW])
def test_a_stream_with_metadata_is_converted(tmp_path, dtype):
    rows = np.arange(9).astype(dtype)
    shards = [[(rows[:3], b"one"), (rows[3:4], b""), (rows[4:6], b"one")], [], [(rows[6:], b"last")]]
    old = old_spans(tmp_path / "old", shards)
    for attempt in (
        lambda: open_storage(old, dtype=dtype),
        StreamWithMetaStorage(old, Labelled(dtype)).sync_reader().open,
        StreamStorage(old, Segments(dtype)).sync_reader().open,
    ):
        with pytest.raises(SchemaError, match="guideloom convert"):
            attempt()
    convert(old, tmp_path / "new", dtype=dtype)
    expected = [(row, (n, label)) for n, spans in enumerate(shards) for part, label in spans for row in part.tolist()]
    with StreamWithMetaStorage(tmp_path / "new", Labelled(dtype)).sync_reader() as reader:
        assert reader.read(0, 9) == expected
        assert reader.read(5, 2) == expected[5:7]
    assert verify(tmp_path / "new") == []


def test_spans_may_be_longer_than_what_is_converted_at_once(tmp_path):
    lengths = [2_000_000, 1, *[3] * 5000, 1_000_000]
    rows = np.zeros(sum(lengths), [("index", "<i4"), ("user", "<u2")])
    rows["index"] = rows["user"] = np.arange(len(lengths)).repeat(lengths)
    old_documents(old_stream(tmp_path / "old", [rows]), [[b"%d" % n for n in range(len(lengths))]])
    convert(tmp_path / "old", tmp_path / "new", dtype="uint16")
    with StreamWithMetaStorage(tmp_path / "new", Labelled("u2")).sync_reader() as reader:
        read = reader.read(1_999_999, 15_003) + reader.read(len(rows) - 1, 2)
    assert all(label == (0, b"%d" % token) for token, label in read)
    assert {token for token, _ in read} == set(range(len(lengths)))


@pytest.mark.parametrize("dtype", ["uint32", "int64"])
def test_the_wrong_dtype_for_a_stream_with_metadata_is_noticed(tmp_path, dtype):
    rows = np.arange(100, 124, dtype="<u2")
    old_spans(tmp_path / "old", [[(rows[:1], b"a"), (rows[1:2], b"b"), (rows[2:], b"c")]])
    with pytest.raises(ShardCorruptError, match=r"0000000\.in_band\.bin.*Check the dtype"):
        convert(tmp_path / "old", tmp_path / "new", dtype=dtype)
