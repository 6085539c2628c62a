import datetime
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from guideloom import (
    DocumentDataset,
    DocumentJsonFormat,
    DocumentMsgpackFormat,
    DocumentNumpyFormat,
    DocumentPickleFormat,
    DocumentStorage,
    DocumentStorageFormat,
    StreamDataset,
    StreamNumpyFormat,
    StreamSpanFormat,
    StreamStorage,
    StreamStorageFormat,
    StreamWithMetaStorage,
    open_storage,
)
from guideloom.errors import RecordError, SchemaError

FIELDS = np.dtype([("tokens", "<u2"), ("mask", "u1")])
NUMBERS = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]


def round_trip(storage, records):
    with storage.sync_writer() as writer:
        writer.extend(0, records)
    return DocumentDataset(storage)[:]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"tokens": [1, 70000], "mask": [1, 1]}, ["'tokens'", "70000"]),
        ({"tokens": np.array([-100, 1]), "mask": [1, 1]}, ["'tokens'", "-100"]),
        ({"tokens": [1, 2], "mask": [1.9, 1]}, ["'mask'", "1.9"]),
        ({"tokens": np.array([np.nan]), "mask": [1]}, ["'tokens'", "nan"]),
        ({"tokens": [1, 2**70], "mask": [1, 1]}, ["'tokens'", str(2**70)]),
        ({"tokens": ["7"], "mask": [1]}, ["'tokens'", "'7'"]),
        ({"tokens": [1, None], "mask": [1, 1]}, ["'tokens'", "None"]),
        ({"tokens": np.array([object()]), "mask": [1]}, ["'tokens'", "object"]),
        ({"tokens": np.ma.array([1, 2], "u2", mask=[0, 1]), "mask": [1, 1]}, ["'tokens'", "masked"]),
        ({"tokens": [1, 2, 3, 4], "mask": [1]}, ["'tokens': 4", "'mask': 1"]),
        ({"tokens": [1, 2, 3, 4], "mask": [1, 1, 1]}, ["'tokens': 4", "'mask': 3"]),
        ({"tokens": [1, 2], "mask": 1}, ["'mask'", "shape"]),
        ({"tokens": [[1, 2]], "mask": [1]}, ["'tokens'", "(1, 2)"]),
        ({"tokens": [[1, 2], [3]], "mask": [1, 1]}, ["'tokens'", "regular"]),
        ({"tokens": [1]}, ["lacks ['mask']"]),
        ({"tokens": [1], "mask": [1], "label": [1]}, ["unknown ['label']"]),
        (np.zeros(2, [("tokens", "u2"), ("other", "u1")]), ["lacks ['mask']", "unknown ['other']"]),
        ([1, 2], ["dict", "tokens"]),
    ],
)
def test_a_bad_record_is_named_and_leaves_nothing_behind(tmp_path, record, words):
    storage = StreamStorage(tmp_path, StreamNumpyFormat(FIELDS))
    with storage.sync_writer() as writer:
        writer.append(0, {"tokens": [5], "mask": [True]})
        with pytest.raises(RecordError) as caught:
            writer.append(0, record)
        writer.append(0, {"mask": np.array([0.0]), "tokens": np.array([65535], np.int64)})
    assert all(word in str(caught.value) for word in words), caught.value
    assert [sample["tokens"].tolist() for sample in DocumentDataset(storage)] == [[5], [65535]]


ARRAYS = st.builds(
    np.array, st.lists(st.sampled_from([0, 1, 255, 300]), max_size=2), st.sampled_from(["u2", "i8", "f4"])
)
SPANS = st.lists(st.tuples(st.integers(-1, 2), st.sampled_from(["a", {"b": 1}, {2}])), max_size=2)
GOOD = st.integers(0, 3).map(lambda n: {"tokens": np.arange(n), "mask": np.ones(n, "u1"), "spans": [(n, {"id": n})]})
DOUBTFUL = st.fixed_dictionaries({"tokens": ARRAYS, "mask": ARRAYS, "spans": SPANS}, optional={"more": ARRAYS})


@pytest.mark.slow
@settings(max_examples=150)
@given(st.lists(GOOD, max_size=2), st.lists(DOUBTFUL, max_size=2), st.booleans())
def test_extend_with_a_list_does_what_append_does(tmp_path_factory, good, doubtful, with_spans):
    records = [{key: value for key, value in r.items() if with_spans or key != "spans"} for r in good + doubtful + good]
    outcomes = []
    for form in (list, iter):
        folder = tmp_path_factory.mktemp("extend")
        kind, storage_format = (
            (StreamWithMetaStorage, StreamSpanFormat) if with_spans else (StreamStorage, StreamNumpyFormat)
        )
        with kind(folder, storage_format(FIELDS)).sync_writer() as writer:
            try:
                outcomes.append(writer.extend(0, form(records)))
            except RecordError as error:
                outcomes.append(str(error))
            writer.commit(0)
        outcomes.append((folder / "0000000.json").read_text())
    assert outcomes[:2] == outcomes[2:]


@given(st.sampled_from(NUMBERS).flatmap(lambda kind: arrays.arrays(kind, 2)), st.sampled_from(NUMBERS), st.booleans())
@pytest.mark.filterwarnings("error")
def test_a_cast_is_refused_exactly_when_it_would_change_a_value(values, target, as_list):
    if values.dtype.kind == np.dtype(target).kind == "f":
        return
    with np.errstate(all="ignore"):
        fits = values.astype(target).tolist() == values.tolist()
    given_values = values.tolist() if as_list else values
    if fits:
        assert StreamNumpyFormat(target).pack(given_values).tolist() == values.tolist()
    else:
        with pytest.raises(RecordError):
            StreamNumpyFormat(target).pack(given_values)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.array([2**53 + 1]), "f8"),
        (np.array([2**63 - 1]), "f8"),
        (np.array([2.0**63]), "i8"),
        ([2**53 + 1, 1.0], "i8"),
        ([1e300], "f4"),
        ([2], "?"),
        (["long"], "U3"),
        ([1j], "f8"),
    ],
)
def test_edge_values_that_would_change_are_refused(values, dtype):
    with pytest.raises(RecordError):
        StreamNumpyFormat(dtype).pack(values)


def test_floats_are_rounded_to_a_narrower_float():
    np.testing.assert_array_equal(
        StreamNumpyFormat("f4").pack([0.1, np.inf, np.nan]), np.float32([0.1, np.inf, np.nan])
    )


@pytest.mark.parametrize("dtype", [[("tokens", "u2"), ("note", "O")], [("note", "U")], [("note", np.longdouble)]])
def test_a_field_without_a_portable_form_is_refused(dtype):
    with pytest.raises(SchemaError, match="'note'"):
        StreamNumpyFormat(dtype)


def test_big_endian_padded_and_strided_input_is_stored_packed_and_little_endian(tmp_path):
    dtype = np.dtype([("flag", "u1"), ("tokens", ">i4")], align=True)
    tokens = np.arange(10, dtype=">i4")[::-2]
    reordered = np.array([(300, 1)], [("tokens", ">i8"), ("flag", "i2")])
    round_trip(StreamStorage(tmp_path, StreamNumpyFormat(dtype)), [{"tokens": tokens, "flag": [0] * 5}, reordered])
    on_disk = np.memmap(next(tmp_path.glob("*.rows")), [("flag", "u1"), ("tokens", "<i4")], "r")
    assert on_disk.tolist() == [(0, 9), (0, 7), (0, 5), (0, 3), (0, 1), (1, 300)]


@pytest.mark.parametrize("others", [[], [("inner", [("a", "i1"), ("when", "M8[s]")]), ("name", "U2")]])
def test_sub_array_and_nested_fields(tmp_path, others):
    rows = np.zeros(6, [("image", "f4", (2, 3)), *others])
    rows["image"] = np.arange(36).reshape(6, 2, 3)
    fields = {name: rows[name] for name in rows.dtype.names}
    round_trip(StreamStorage(tmp_path, StreamNumpyFormat(rows.dtype)), [fields, dict.fromkeys(fields, ())])
    with StreamDataset(open_storage(tmp_path), 3).sync_reader() as reader:
        for name in fields:
            np.testing.assert_array_equal(reader[1][name], rows[name][3:], strict=True)
            np.testing.assert_array_equal(reader.read_batch([1, 0])[name][1], rows[name][:3], strict=True)


def test_an_array_that_is_reused_after_append_is_stored_as_it_was(tmp_path):
    storage, buffer = StreamStorage(tmp_path, StreamNumpyFormat("u1")), np.zeros(300_000, "u1")
    with storage.sync_writer() as writer:
        for value, size in enumerate([3, 300_000, 2]):
            buffer[:] = value
            writer.append(0, buffer[:size])
    assert [(set(record.tolist()), len(record)) for record in DocumentDataset(storage)] == [
        ({0}, 3),
        ({1}, 300_000),
        ({2}, 2),
    ]


class Int32s(DocumentStorageFormat):
    def pack(self, data):
        return memoryview(np.array(data, np.int32)[::-1])

    def unpack(self, encoded_data, shard):
        return np.frombuffer(encoded_data, np.int32)[::-1].tolist()


def test_pack_may_return_any_buffer(tmp_path):
    records = [[1, 2, 3], [], [70000]]
    assert round_trip(DocumentStorage(tmp_path, Int32s()), records) == records
    with pytest.raises(SchemaError, match="your_format"):
        open_storage(tmp_path)


class Segments(StreamStorageFormat):
    def pack(self, data):
        return np.array(data)

    def unpack(self, stream, shard_lengths, shards):
        assert shard_lengths.dtype == shards.dtype == np.int64
        return {"rows": stream, "segments": list(zip(shards.tolist(), shard_lengths.tolist(), strict=True))}


def test_a_stream_format_is_told_which_shards_a_read_crosses(tmp_path):
    storage = StreamStorage(tmp_path, Segments("u1"))
    with storage.sync_writer() as writer:
        writer.append(0, [1, 2, 3])
        writer.commit(1)
        writer.append(2, [4, 5])
        with pytest.raises(RecordError, match="256"):
            writer.append(2, [256])
    with storage.sync_reader() as reader:
        sample = reader.read(1, 5)
    assert (sample["rows"].tolist(), sample["segments"]) == ([2, 3, 4, 5, 1], [(0, 2), (2, 2), (0, 1)])
    with StreamDataset(storage, 2).sync_reader() as reader:
        assert reader.read_batch([1, 0])["rows"].tolist() == [[3, 4], [1, 2]]
        assert reader.read_batch([])["rows"].shape == (0, 2)


def test_a_subclass_of_a_built_in_format_is_called_in_batches_too(tmp_path):
    class Doubled(StreamNumpyFormat):
        def unpack(self, stream, shard_lengths, shards):
            return stream * 2

    storage = StreamStorage(tmp_path, Doubled("i4"))
    round_trip(storage, [[1, 2, 3, 4]])
    with StreamDataset(storage, 2).sync_reader() as reader:
        assert reader.read_batch([0, 1]).tolist() == [[2, 4], [6, 8]]


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(JSON, st.sampled_from([DocumentJsonFormat(), DocumentMsgpackFormat(), DocumentPickleFormat()]))
def test_plain_values_come_back_the_same(value, storage_format):
    result = storage_format.unpack(memoryview(storage_format.pack(value)), 0)
    assert repr(result) == repr(value)


def test_numpy_values_and_tuples_become_plain(tmp_path):
    record = {"ids": np.arange(2), "score": np.float32(0.5), "pair": (1, "a"), "big": 10**30}
    round_trip(DocumentStorage(tmp_path, DocumentJsonFormat()), [record])
    assert DocumentDataset(open_storage(tmp_path))[0] == {"ids": [0, 1], "score": 0.5, "pair": [1, "a"], "big": 10**30}


def test_msgpack_keeps_bytes_and_integer_keys(tmp_path):
    record = {1: b"\xff", "x": float("inf")}
    assert round_trip(DocumentStorage(tmp_path, DocumentMsgpackFormat()), [record]) == [record]


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("storage_format", "value", "words"),
    [
        (DocumentJsonFormat(), {"a": [1.0, float("nan")]}, "record['a'][1] holds nan"),
        (DocumentJsonFormat(), {"a": np.array([np.inf])}, "record['a'][0] holds inf"),
        (DocumentJsonFormat(), {1: "a"}, "the key 1"),
        (DocumentJsonFormat(), [b"raw"], "b'raw'"),
        (DocumentJsonFormat(), "\ud800", "surrogates"),
        (DocumentMsgpackFormat(), {"a": {1, 2}}, "record['a'] holds {1, 2}"),
        (DocumentMsgpackFormat(), datetime.date(2000, 1, 1), "datetime.date"),
        (DocumentMsgpackFormat(), 2**70, "MessagePack"),
        (DocumentMsgpackFormat(), LOOP, "200 deep"),
        (DocumentNumpyFormat(), {"a": [1, None]}, "'a'"),
        (DocumentNumpyFormat(), {"a": [[1], [1, 2]]}, "'a'"),
        (DocumentNumpyFormat(), np.zeros(2), "dict"),
    ],
)
def test_what_would_not_come_back_is_refused(storage_format, value, words):
    with pytest.raises(RecordError, match=re.escape(words)):
        storage_format.pack(value)


@given(
    st.dictionaries(
        st.text(max_size=4),
        arrays.arrays(
            arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
        ),
        max_size=3,
    )
)
def test_arrays_of_any_shape_come_back_as_views(record):
    storage_format = DocumentNumpyFormat()
    encoded = memoryview(bytes(storage_format.pack(record)))
    result = storage_format.unpack(encoded, 0)
    assert list(result) == list(record)
    for name, array in record.items():
        np.testing.assert_array_equal(result[name], array.astype(array.dtype.newbyteorder("<")), strict=True)
        assert not result[name].flags.writeable
        assert not array.size or np.shares_memory(result[name], np.asarray(encoded))
