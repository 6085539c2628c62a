"""A storage as a sequence of records: `len`, indexing and iteration, also while its dataset changes."""

import multiprocessing
import pickle
import shutil
import tempfile
import tracemalloc
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from foreign import files
from hypothesis import given
from hypothesis import strategies as st
from support import token_storage

import guideloom as gl
from guideloom.storage import StorageSpec

SHARDS = [[[1, 2], [], [3]], [], [[4, 5, 6], [7]]]
RECORDS = [record for shard in SHARDS for record in shard]


def tokens(records):
    return [record["tokens"].tolist() for record in records]


def by_index(storage):
    return tokens(storage[index] for index in range(len(storage)))


def write(storage, shard, records, seal=False):
    with storage.sync_writer(overwrite=True) as writer:
        writer.extend(shard, [{"tokens": record} for record in records])
    if seal:
        storage.seal()


def counting_opens():
    return mock.patch.object(StorageSpec, "open_shards", autospec=True, side_effect=StorageSpec.open_shards)


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return token_storage(tmp_path_factory.mktemp("data"), SHARDS)


@given(st.none() | st.lists(st.integers(0, 4), min_size=1, max_size=4), st.slices(6))
def test_a_storage_and_a_selection_index_like_a_list(storage, chosen, some):
    records = RECORDS if chosen is None else [RECORDS[number] for number in chosen]
    storage = storage if chosen is None else storage.take(chosen)
    assert (len(storage), storage.num_records, storage.num_rows) == (len(records), len(records), sum(map(len, records)))
    assert tokens(storage) == by_index(storage) == tokens(gl.DocumentDataset(storage)) == records
    assert tokens(storage[some]) == records[some] and tokens(reversed(storage)) == records[::-1]
    assert tokens([storage[-len(records)], storage[np.uint8(len(records) - 1)]]) == [records[0], records[-1]]
    assert not storage[0]["tokens"].flags.writeable
    for index in (len(records), -len(records) - 1, 2**70):
        with pytest.raises(IndexError, match="out of range"):
            storage[index]


@pytest.mark.parametrize(
    ("key", "way_out"), [("score", "column"), ([0], "take"), (np.array([0]), "take"), (1.0, "take"), (True, "take")]
)
def test_other_keys_are_refused(storage, key, way_out):
    with pytest.raises(TypeError, match=f"integer or a slice.*{way_out}"):
        storage[key]


def test_spans_and_documents_come_as_their_formats_decode_them(tmp_path):
    spans = gl.StreamWithMetaStorage(tmp_path / "spans", gl.StreamSpanFormat([("tokens", "u2")]))
    documents = gl.DocumentStorage(tmp_path / "documents", gl.DocumentJsonFormat())
    with spans.sync_writer() as first, documents.sync_writer() as second:
        first.append(0, {"tokens": [1, 2, 3], "spans": [(1, "a"), (2, "b")]})
        second.extend(0, [{"a": 1}, None, "text"])
    np.testing.assert_equal(spans[0], gl.DocumentDataset(spans)[0])
    assert list(documents) == documents[:] == [{"a": 1}, None, "text"] and documents[1] is None


def test_a_storage_is_true_without_being_read_and_is_no_array(tmp_path, storage):
    empty = token_storage(tmp_path / "empty", [[]])
    assert empty and len(empty) == 0 and list(empty) == empty[:] == []
    assert gl.DocumentStorage(tmp_path / "absent", gl.DocumentJsonFormat())
    for swallow in (np.asarray, storage.take, lambda given: gl.Subset(gl.DocumentDataset(storage), given)):
        with pytest.raises(TypeError, match="is not an array"):
            swallow(storage.take([0]))


def test_a_storage_is_not_taken_for_a_list_of_other_things(tmp_path, storage):
    paths = gl.DocumentStorage(tmp_path / "paths", gl.DocumentJsonFormat())
    with paths.sync_writer() as writer:
        writer.extend(0, [storage.storage_dir] * len(RECORDS))
    for call in (
        lambda: gl.merge(paths, tmp_path / "merged"),
        lambda: gl.corpus.overlap(storage, paths, column="leaked"),
        lambda: gl.ConcatDataset(paths),
        lambda: gl.SequenceDataset(paths),
        lambda: storage.add_column("path", paths),
    ):
        with pytest.raises(TypeError):
            call()
    (report,) = gl.corpus.dedup(paths, workers=1)
    assert (report.path, report.marked_documents) == (paths.storage_dir, len(RECORDS) - 1)


def test_iteration_holds_few_records_at_a_time(tmp_path):
    storage = gl.DocumentStorage(tmp_path, gl.DocumentMsgpackFormat(), gl.PosixPreadIO())
    with storage.sync_writer() as writer:
        writer.extend(0, [b""] * 5000 + [bytes(2**20)] * 40)
    tracemalloc.start()
    size = sum(map(len, storage))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 40 * 2**20 and peak < 24 * 2**20


@pytest.mark.parametrize("seal", [False, True])
@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_loop_opens_the_dataset_once_and_sees_every_change(tmp_path, place, seal):
    path = tmp_path / "data" if place == "disk" else f"memory://{uuid.uuid4().hex}/data"
    writing = token_storage(path, [[[1], [2]]], seal=seal)
    storage = gl.open_storage(path)
    with counting_opens() as opens:
        assert [tokens([storage[step % len(storage)]]) for step in range(10)] == [[[1]], [[2]]] * 5
    assert opens.call_count == 2  # The first `len` keeps nothing open.
    write(writing, 1, [[3]], seal)
    assert by_index(storage) == [[1], [2], [3]]
    for value in (8, 9, 8):  # No size changes.
        write(writing, 0, [[value], [value]], seal)
        assert by_index(storage) == [[value], [value], [3]]
    with writing.sync_writer() as writer:
        writer.append(2, {"tokens": [4]})
        with pytest.raises(gl.UnfinishedError):
            storage[0]
    assert tokens([storage[-1]]) == [[4]]


def test_a_dataset_that_is_deleted_and_made_again(tmp_path):
    storage = token_storage(tmp_path / "data", [[[1]]])
    selection = storage.take([0])
    assert by_index(storage) == by_index(selection) == [[1]]
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(gl.DatasetNotFoundError):
        storage[0]
    token_storage(tmp_path / "data", [[[2], [3]]])
    assert by_index(storage) == [[2], [3]]
    with pytest.raises(gl.SelectionError, match="has changed"):
        selection[0]


def test_a_saved_selection_that_is_replaced(storage, tmp_path):
    storage.take([0]).save(tmp_path / "some")
    saved = gl.open_storage(tmp_path / "some")
    assert by_index(saved) == [RECORDS[0]]
    storage.take([2]).save(tmp_path / "some", overwrite=True)
    with pytest.raises(gl.SelectionError, match="was replaced"):
        saved[0]


def test_indexing_keeps_no_replaced_files_but_an_iteration_keeps_its_version(tmp_path):
    storage = token_storage(tmp_path, [[[1]], [[2]]])
    assert by_index(storage) == [[1], [2]]
    write(storage, 1, [[3]], seal=True)
    assert len(list(tmp_path.glob("*.rows"))) == 2
    with mock.patch("guideloom.storage._indexing._RECORDS_AT_ONCE", 1):
        write(storage, 0, [[1], [1], [1]], seal=True)
        records = iter(storage)
        next(records)
        write(storage, 1, [[4]], seal=True)
        assert tokens(records) == [[1], [1], [3]]


def test_a_shard_that_is_replaced_during_a_read(tmp_path):
    class Interrupted(gl.PosixPreadIO):
        def read(self, *ranges):
            while interruptions:
                write(interruptions.pop(), 0, [[2, 2]], seal=True)
            return super().read(*ranges)

    interruptions = [token_storage(tmp_path, [[[1]]])]
    assert tokens([gl.open_storage(tmp_path, read_interface=Interrupted())[0]]) == [[2, 2]]


def test_threads_forks_and_pickles(tmp_path):
    storage = token_storage(tmp_path, SHARDS)
    before = pickle.dumps(storage)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(by_index, [storage] * 8)) == [RECORDS] * 8
    assert pickle.dumps(storage) == before and by_index(pickle.loads(before)) == RECORDS

    def add_a_shard():
        assert by_index(storage) == RECORDS
        write(storage, 3, [[8]], seal=True)

    child = multiprocessing.get_context("fork").Process(target=add_a_shard)
    child.start()
    child.join()
    assert child.exitcode == 0 and by_index(storage) == [*RECORDS, [8]]


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(0, 1), max_size=2), st.booleans()), max_size=6))
def test_indexing_agrees_with_a_fresh_storage_after_any_writes(writes):
    with tempfile.TemporaryDirectory() as folder:
        storage = token_storage(folder, [[[0]], [[0]], [[0]]])
        with storage.sync_reader():  # Its lock keeps replaced files, so that a shard may come back under old names.
            for shard, values, seal in writes:
                write(storage, shard, [[value] for value in [1, *values]], seal)
                assert by_index(storage) == tokens(gl.DocumentDataset(gl.open_storage(folder)))


@pytest.mark.parametrize("layout", files.WITH_BOUNDARIES)
@pytest.mark.parametrize(("pattern", "folder"), [("a", "a"), ("a/part*", "a"), ("*/part*", "b"), ("**", "b")])
def test_other_tools_files_that_change(tmp_path, layout, pattern, folder):
    make, options = files.WITH_BOUNDARIES[layout]
    (tmp_path / "a").mkdir()
    (tmp_path / "b").mkdir()
    make(tmp_path / "a", "part1", [[1, 2], [3]])
    storage = gl.open_storage(tmp_path / pattern, **options)
    storage[0]
    with counting_opens() as opens:
        assert by_index(storage) == [[1, 2], [3]]
    assert not opens.called
    make(tmp_path / "a", "part1", [[4], [5, 6]])
    assert by_index(storage) == [[4], [5, 6]]
    make(tmp_path / folder, "part2", [[7]])
    assert by_index(storage) == tokens(storage) == [[4], [5, 6], [7]]


def test_a_directory_of_guideloom_1_that_is_written_again(tmp_path):
    storage = gl.DocumentStorage(tmp_path, gl.DocumentJsonFormat())
    for payloads in ([b"1", b"22"], [b"33", b"4", b"5"]):
        files.old_documents(tmp_path, [payloads])
        assert storage[-1] == int(payloads[-1]) and len(storage) == len(payloads)


def test_tokens_without_boundaries_have_no_records_to_read(tmp_path):
    storage = gl.open_storage(files.npy(tmp_path, "tokens", [[1, 2], [3]]))
    assert storage.num_rows == 3
    for read in (lambda: storage[0], lambda: list(storage), lambda: storage.text(0, tokenizer="bytes")):
        with pytest.raises(gl.SchemaError, match="does not say where its documents end"):
            read()


@pytest.mark.parametrize("is_foreign", [False, True])
def test_data_at_a_url_that_changes(site, tmp_path, is_foreign):
    def upload(name, shards):
        (tmp_path / name).mkdir()
        if is_foreign:
            for number, records in enumerate(shards):
                files.megatron(tmp_path / name, f"part{number}", records)
        else:
            token_storage(tmp_path / name, shards)
        site.upload(tmp_path / name)

    upload("first", [[[1], [2]]])
    storage = site.open()
    storage[0]
    with counting_opens() as opens:
        assert by_index(storage) == [[1], [2]]
    assert not opens.called
    upload("second", [[[3], [4]]])
    assert by_index(storage) == [[3], [4]]
    upload("third", [[[3], [4]], [[5]]])
    assert by_index(storage) == tokens(storage) == [[3], [4], [5]]
