"""`DocumentFieldsFormat` gives back what it was given, copies nothing large, and refuses the rest."""

import enum
import io
import multiprocessing
import pickle
import random
import tracemalloc
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import guideloom as gl
from guideloom.data import DataLoader

FORMAT = gl.DocumentFieldsFormat()
RECORD = {
    "jpg": b"\xff\xd8 ends in zeros \0\0",
    "nothing": [None, b"", "", [], {}, (), np.zeros((0, 3), "f2")],
    "numbers": [True, 1, 1.0, -0.0, float("nan"), -(2**63), 2**63, -(10**5000), 1.5 - 2j, Decimal("0.10")],
    "ids": [0, 2**64],
    "scalars": (np.float64(0.1), np.uint8(7), np.bool_(True), np.datetime64("2020-01-02"), np.array(3)),
    "image": {"bytes": b"PNG", "path": None, "size": (2, (3, b"x")), 7: "größe"},
    "pixels": np.arange(24, dtype="u1").reshape(2, 3, 4).T,
    "words": np.array(["a", "bc"]),
    "when": [datetime(2020, 1, 2, 3, 4, 5, 6), datetime(1, 1, 1, tzinfo=UTC), date.max, time(1, 2), timedelta.min],
}


def assert_same(found, given):
    assert type(found) is (memoryview if type(given) is bytes else type(given))
    if isinstance(given, dict):
        assert_same(list(found.items()), list(given.items()))
    elif isinstance(given, list | tuple):
        for pair in zip(found, given, strict=True):
            assert_same(*pair)
    elif isinstance(given, np.ndarray | np.generic):
        assert (found.dtype, found.shape, found.tobytes()) == (given.dtype, given.shape, given.tobytes())
    else:
        assert repr(found) == repr(given) if isinstance(given, float | complex | Decimal) else found == given


def stored(folder, records):
    with gl.DocumentStorage(folder, FORMAT).sync_writer() as writer:
        writer.extend(0, records)
    return gl.open_storage(folder)


def test_everything_comes_back_as_it_was_without_an_argument(tmp_path):
    with stored(tmp_path, [RECORD, {}]).sync_reader() as reader:
        records = reader.read_many([0, 1])
    for found in (records, pickle.loads(ForkingPickler.dumps(records))):
        assert_same(found, [RECORD, {}])


LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), st.datetimes()),
    arrays.arrays(st.sampled_from(["?", "u1", "<i2", "<f4", "<c16"]), arrays.array_shapes(min_dims=0, min_side=0)),
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.dictionaries(st.text(), VALUES, max_size=4))
def test_any_record_comes_back(record):
    assert_same(FORMAT.unpack(memoryview(FORMAT.pack(record)), 0), record)


def test_bytes_and_arrays_are_aligned_views_of_the_file(tmp_path):
    records = [{"name": "x" * n, "file": bytes(n), "array": np.arange(n + 1.0)} for n in range(1, 20)]
    with stored(tmp_path, records).sync_reader() as reader:
        for first, again in zip(reader.read_many(range(19)), reader.read_many(range(19)), strict=True):
            assert np.shares_memory(np.frombuffer(first["file"], "u1"), np.frombuffer(again["file"], "u1"))
            assert np.shares_memory(first["array"], again["array"]) and first["array"].ctypes.data % 16 == 0
            assert first["file"].readonly and not first["array"].flags.writeable


def test_loaders_copy_no_bytes(tmp_path):
    storage = stored(tmp_path, [{"file": bytes([n]) * (2**20 + n)} for n in range(4)])
    view = gl.DocumentDataset(storage)
    mix = gl.MixedDataset({"a": view, "b": view.map(dict)}, {"a": 1, "b": 1}, num_samples=4)
    for source in (view, gl.DocumentDataset(storage.take([3, 1, 0, 2])), mix):
        loaders = gl.BatchLoader(source, list, local_batch_size=4), DataLoader(source, batch_size=4, collate_fn=list)
        for loader in loaders:
            list(loader)
            tracemalloc.start()
            (batch,) = loader
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert len(batch) == 4 and peak < 2**20


def endless():
    record = {}
    record["self"] = record
    return record


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([1], "must be a dict"),
        ({1: 2}, "must be a dict"),
        ({"a": [{"b": {1}}]}, r"record\['a'\]\[0\]\['b'\] holds \{1\}"),
        ({"a": enum.IntEnum("Class", "cat").cat}, "would not come back"),
        ({"a": {(1, 2): 3}}, r"record\['a'\] has the key \(1, 2\)"),
        ({"a": np.array([None])}, r"record\['a'\] cannot be stored"),
        ({"a": np.ma.masked_array([1], [True])}, "mask"),
        ({"a": "\ud800"}, "surrogates"),
        (endless(), "contains itself"),
    ],
)
def test_what_would_not_come_back_is_refused(record, message):
    with pytest.raises(gl.RecordError, match=message):
        FORMAT.pack(record)


def test_damaged_records_are_refused():
    packed, rng = FORMAT.pack({**RECORD, "numbers": 1}), random.Random(0)
    for damaged in [packed[:size] for size in range(len(packed))] + [packed + bytes(16)]:
        with pytest.raises(gl.RecordError, match="shard 3 is not valid"):
            FORMAT.unpack(memoryview(damaged), 3)
    refused = 0
    for _ in range(5000):  # Only checksums can tell a changed value. But no change may raise another error.
        damaged = bytearray(packed)
        damaged[rng.randrange(len(packed))] = rng.randrange(256)
        try:
            FORMAT.unpack(memoryview(damaged), 0)
        except gl.RecordError:
            refused += 1
    assert refused > 1000


def test_only_multiprocessing_pickles_views_and_only_read_only_views_of_bytes(tmp_path):
    record = stored(tmp_path, [{"file": b"PNG"}])[0]
    with pytest.raises(TypeError, match="cannot pickle"):
        pickle.dumps(record)
    for view in (memoryview(bytearray(4)), memoryview(bytes(4)).cast("i"), memoryview(bytes(4)).cast("B", (2, 2))):
        with pytest.raises(TypeError, match="cannot pickle"):
            ForkingPickler.dumps(view)


def test_a_record_with_views_can_be_stored_as_a_pickle(tmp_path):
    pickles = gl.DocumentStorage(tmp_path / "pickles", gl.DocumentPickleFormat())
    with pickles.sync_writer() as writer:
        writer.extend(0, stored(tmp_path / "fields", [{"file": b"PNG"}]))
    assert_same(pickles[:], [{"file": b"PNG"}])


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_views_come_back_from_torchs_workers(tmp_path, start_method):
    torch = pytest.importorskip("torch")
    records = [{"file": bytes([n]) * n} for n in range(4)]
    storage = stored(tmp_path, records)
    both = torch.utils.data.ConcatDataset([storage, gl.DocumentDataset(storage)])
    options = {"num_workers": 1, "multiprocessing_context": start_method, "timeout": 300}
    assert_same(list(torch.utils.data.DataLoader(both, 4, collate_fn=list, **options)), [records, records])


@pytest.mark.slow
def test_views_come_back_from_a_process_that_opens_no_storage(tmp_path):
    records = stored(tmp_path, [{"file": b"PNG"}])[:]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same(pool.map(dict, records), [{"file": b"PNG"}])


@pytest.mark.slow
def test_views_reach_dasks_workers(tmp_path):
    distributed = pytest.importorskip("distributed")
    records = [{"file": bytes([n]) * n} for n in range(1, 4)]
    storage = stored(tmp_path / "data", records)

    def keep(record):
        yield {"file": record["file"], "is_view": isinstance(record["file"], memoryview)}

    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, worker_dashboard_address="127.0.0.1:0", **loopback) as cluster:
        gl.corpus.write(storage, tmp_path / "copy", keep, scheduler=cluster.scheduler_address)
    assert_same(gl.open_storage(tmp_path / "copy")[:], [record | {"is_view": True} for record in records])


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "parallel_method": "process"}])
def test_batches_of_bytes(tmp_path, workers):
    records = [{"file": bytes([n]) * 100 * n, "label": n} for n in range(8)]
    view = gl.DocumentDataset(stored(tmp_path, records))
    assert_same(list(gl.BatchLoader(view, local_batch_size=4, **workers)), [records[:4], records[4:]])
    _, batch = gl.BatchLoader(view.map(dict), local_batch_size=4, **workers)
    assert_same(batch, {"file": [record["file"] for record in records[4:]], "label": np.arange(4, 8)})


def test_the_record_loader_keeps_equally_long_bytes_apart(tmp_path):
    view = gl.DocumentDataset(stored(tmp_path, [{"file": bytes([n, 0]), "label": n} for n in range(4)]))
    (batch,) = DataLoader(view, batch_size=4, worker_count=2)
    assert batch["file"].shape == (4,) and list(batch["file"]) == [bytes([n, 0]) for n in range(4)]


def test_arrays_of_one_shape_are_stacked_whatever_their_labels(tmp_path):
    labels = [0, 300, 2**40]
    records = [{"x": np.ones(3), **dict.fromkeys("abcd", label)} for label in labels]
    (batch,) = gl.BatchLoader(gl.DocumentDataset(stored(tmp_path, records)), local_batch_size=3)
    assert batch["x"].shape == (3, 3) and batch["a"].tolist() == labels


def test_pillow_decodes_the_bytes(tmp_path):
    image = pytest.importorskip("PIL.Image")
    pixels, file = np.arange(48, dtype="u1").reshape(4, 4, 3), io.BytesIO()
    image.fromarray(pixels).save(file, "PNG")
    view = gl.DocumentDataset(stored(tmp_path, [{"png": file.getbuffer()}]))
    assert np.array_equal(image.open(io.BytesIO(view[0]["png"])), pixels)
    with pytest.raises(gl.RecordError, match="store the bytes of its file"):
        FORMAT.pack({"png": image.fromarray(pixels)})
