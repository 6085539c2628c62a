"""One suite for every backend, under both drivers."""

import asyncio
import gc
import os
import pickle
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from shards.by_hand import sparse_dataset
from support import TOKENS, counting_storage, python

from guideloom import (
    Backend,
    BatchLoader,
    DocumentDataset,
    DocumentJsonFormat,
    DocumentStorage,
    FsspecIO,
    MmapIO,
    PosixPreadIO,
    SeekIO,
    StreamDataset,
    StreamNumpyFormat,
    StreamSpanFormat,
    StreamStorage,
    StreamWithMetaStorage,
    open_storage,
)
from guideloom.errors import ReadError, ShardCorruptError


class Minimal:
    def __init__(self):
        self.reads = []

    def size(self, path):
        return Path(path).stat().st_size

    def read(self, paths, starts, sizes):
        assert all(sizes)
        self.reads.append(list(zip(paths, starts, sizes, strict=True)))
        return [bytearray(Path(path).read_bytes()[start : start + size]) for path, start, size in self.reads[-1]]


class Complete(Minimal):
    def hint(self, paths, starts, sizes):
        assert len(paths) == len(starts) == len(sizes)

    async def read_async(self, paths, starts, sizes):
        await asyncio.sleep(0)
        return Minimal().read(paths, starts, sizes)


BUILT_IN = [MmapIO, PosixPreadIO, SeekIO]


@pytest.fixture(params=[*BUILT_IN, FsspecIO, Minimal, Complete])
def backend(request):
    return pickle.loads(pickle.dumps(request.param()))


@pytest.fixture(params=["blocking", "awaiting"])
def ask(request):
    """Give a function that opens a reader of some source, puts one question to it, and closes it."""

    def blocking(source, question):
        with source.sync_reader() as reader:
            return question(reader)

    async def awaiting(source, question):
        async with source.async_reader() as reader:
            return await question(reader)

    return blocking if request.param == "blocking" else lambda *arguments: asyncio.run(awaiting(*arguments))


def test_the_protocol_itself(backend, tmp_path):
    (tmp_path / "a").write_bytes(b"0123456789")
    (tmp_path / "b").write_bytes(b"abc")
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    assert isinstance(backend, Backend)
    assert backend.size(a) == 10
    assert list(map(bytes, backend.read([b, a, a, b], [1, 7, 0, 1], [2, 3, 9, 2]))) == [
        b"bc",
        b"789",
        b"012345678",
        b"bc",
    ]
    assert list(backend.read([], [], [])) == []
    with pytest.raises(FileNotFoundError):
        backend.size(str(tmp_path / "c"))


def test_rows_are_right_read_only_and_outlive_the_reader(backend, ask, tmp_path):
    storage = counting_storage(tmp_path, [5000, 0, 3, 4000], read_interface=backend)
    cases = [(0, 1), (10, 4990), (4999, 6), (9000, 10), (7, 0), (1, 20_000)]
    results = [ask(storage, lambda reader, case=case: reader.read(*case))["tokens"] for case in cases]
    gc.collect()
    for (start, length), tokens in zip(cases, results, strict=True):
        assert tokens.tolist() == [row % 9003 for row in range(start, start + length)]
        assert not tokens.flags.writeable


@pytest.mark.parametrize(
    ("length", "indices"),
    [(7, [1, 1285, 0, 1]), (7, [714, 3]), (40_000, [0]), (3, []), (7, [*range(700, 730), 729, 5, 6, 4])],
)
def test_batches_are_right_and_writable(backend, ask, tmp_path, length, indices):
    view = StreamDataset(counting_storage(tmp_path, [5000, 0, 3, 50_000], read_interface=backend), length)
    tokens = ask(view, lambda reader: reader.read_batch(indices))["tokens"]
    np.testing.assert_array_equal(tokens, np.arange(length) + length * np.array(indices)[:, None])
    assert tokens.flags.writeable and tokens.flags.c_contiguous


def test_documents_and_spans(backend, ask, tmp_path):
    documents = DocumentStorage(tmp_path / "documents", DocumentJsonFormat(), backend)
    spans = StreamWithMetaStorage(tmp_path / "spans", StreamSpanFormat(TOKENS), backend)
    with documents.sync_writer() as first, spans.sync_writer() as second:
        for number in range(40):
            first.append(number // 15, {"number": number})
            second.append(number // 15, {"tokens": [number] * 200, "spans": [(200, number)]})
    assert ask(documents, lambda reader: reader.read_many([39, 0, 15])) == [{"number": n} for n in (39, 0, 15)]
    assert ask(documents, lambda reader: reader.read(7)) == {"number": 7}
    assert ask(DocumentDataset(documents), lambda reader: reader[-2:]) == [{"number": 38}, {"number": 39}]
    assert ask(spans, lambda reader: reader.read(2999, 202))["spans"] == [14, 15, 16]
    assert [trace.record for trace in ask(StreamDataset(spans, 450), lambda reader: reader.trace(6))] == [13, 14, 15]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"12")])
def test_a_damaged_file_is_named(backend, ask, tmp_path, damage):
    storage = counting_storage(tmp_path, [10], read_interface=backend)
    (path,) = tmp_path.glob("*.rows")
    damage(path)
    with pytest.raises(ShardCorruptError, match=path.name):
        ask(storage, lambda reader: reader.read(0, 1))


def test_threads_can_share_a_reader(backend, tmp_path):
    view = StreamDataset(counting_storage(tmp_path, [100] * 20, read_interface=backend), 8)
    with view.sync_reader() as reader, ThreadPoolExecutor(8) as pool:
        firsts = pool.map(lambda index: reader.read_batch([index, 0])["tokens"][0, 0], range(250))
        assert list(firsts) == list(range(0, 2000, 8))


@pytest.mark.parametrize("kind", BUILT_IN)
def test_closing_gives_back_descriptors_and_mappings(kind, tmp_path):
    assert kind.is_supported()
    storage, process = counting_storage(tmp_path, [100] * 5, read_interface=kind()), psutil.Process()
    gc.collect()
    before = process.num_fds()
    with storage.sync_reader() as reader:
        reader.read(0, 500)
    assert process.num_fds() <= before
    assert not [entry for entry in process.memory_maps() if str(tmp_path) in entry.path]


def test_a_mapped_read_within_a_shard_is_a_view(tmp_path):
    with counting_storage(tmp_path, [100]).sync_reader() as reader:
        assert np.shares_memory(reader.read(0, 10)["tokens"], reader.read(5, 10)["tokens"])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda buffers: [buffers[0][:-1]], "19 bytes for 20"),
        (lambda buffers: [], "0 buffers for 1"),
        (lambda buffers: [TimeoutError("slow")], "slow"),
    ],
)
def test_a_backend_is_not_taken_on_trust(ask, tmp_path, spoil, words):
    class Faulty(PosixPreadIO):
        def read(self, *ranges):
            buffers = super().read(*ranges)  # The checksums may be read first, or at the same time.
            return spoil(buffers) if ranges[0][0].endswith(".rows") else buffers

    with pytest.raises(ReadError, match=words):
        ask(counting_storage(tmp_path, [10], read_interface=Faulty()), lambda reader: reader.read(0, 2))


def test_the_number_of_reads_does_not_grow_with_the_batch(tmp_path):
    backend = Minimal()
    storage = StreamWithMetaStorage(tmp_path, StreamSpanFormat(TOKENS), backend)
    with storage.sync_writer() as writer:
        for number in range(300):
            writer.append(number % 3, {"tokens": [number] * 30, "spans": [(30, number)]})
    with StreamDataset(storage, 20).sync_reader() as reader:
        reader.read_batch(range(450))
        backend.reads.clear()
        reader.read_batch(range(0, 450, 2))
    parts = [{Path(path).suffix for path, _, _ in ranges} for ranges in backend.reads]
    assert parts[0::2] == [{".rows"}, {".spans"}, {".spans"}, {".payload_offsets"}, {".payloads"}]
    assert parts[1::2] == [{".checksums"}] * 5


def test_a_loader_hints_at_batches_before_they_are_due(tmp_path):
    hinted = set()

    class Hinted(Minimal):
        def hint(self, paths, starts, sizes):
            hinted.update(start // 2 for start in starts)

    counting_storage(tmp_path, [400])
    storage = open_storage(tmp_path, read_interface=Hinted(), check=False)  # So that only the samples are asked for.
    batches = iter(BatchLoader.from_storage(storage, sequence_length=1, local_batch_size=4, shuffle=True))
    next(batches), next(batches)
    early = set(hinted)
    assert all(set(next(batches)["tokens"].ravel().tolist()) <= early for _ in range(3))


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs to evict files")
def test_an_epoch_from_the_disk_is_right_and_closing_leaves_no_thread(tmp_path):
    storage, threads = counting_storage(tmp_path, [30_000, 30_000]), set(threading.enumerate())
    for path in tmp_path.glob("*.rows"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with BatchLoader.from_storage(storage, sequence_length=1, local_batch_size=3000, shuffle=True) as loader:
        expected = [loader.sample_ids(step) for step in range(len(loader))]
        assert [batch["tokens"].ravel().tolist() for batch in loader] == expected
    assert set(threading.enumerate()) <= threads


def test_async_reads_leave_the_event_loop_free(tmp_path):
    both_reading, loop_ran = threading.Barrier(2), threading.Event()

    class Waiting(Minimal):
        def read(self, *ranges):
            both_reading.wait(60)
            assert loop_ran.wait(60)
            return Minimal().read(*ranges)

    async def main():
        async with StreamDataset(counting_storage(tmp_path, [8], read_interface=Waiting()), 2).async_reader() as reader:
            assert len(reader) == 4
            asyncio.get_running_loop().call_later(0.05, loop_ran.set)
            return await asyncio.gather(reader[3], reader[0:1])

    one, (other,) = asyncio.run(main())
    assert (one["tokens"].tolist(), other["tokens"].tolist()) == ([6, 7], [0, 1])


@pytest.mark.slow
def test_thousands_of_shards_under_a_low_descriptor_limit(tmp_path):
    code = f"""
        import resource, sys
        from guideloom import *
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with StreamStorage(sys.argv[1], StreamNumpyFormat("i4")).sync_writer() as writer:
            for value in range(4000):
                writer.append(value % 2000, [value] * 600)
        for backend in {", ".join(f"{kind.__name__}()" for kind in BUILT_IN)}:
            storage = open_storage(sys.argv[1], read_interface=backend)
            loader = BatchLoader.from_storage(storage, local_batch_size=50, shuffle=True, num_workers=3)
            print(sorted(int(record[0]) for batch in loader for record in batch) == list(range(4000)))
    """
    assert python(code, tmp_path).stdout.split() == ["True"] * len(BUILT_IN)


@pytest.mark.slow
def test_many_readers_under_a_low_descriptor_limit(tmp_path):
    counting_storage(tmp_path, [1] * 10)
    code = """
        import resource, sys
        from guideloom import *
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        readers = [open_storage(sys.argv[1], read_interface=PosixPreadIO()).sync_reader().open() for _ in range(200)]
        print(sum(int(reader.read(0, 10)["tokens"].sum()) for reader in readers))
    """
    assert python(code, tmp_path).stdout == "9000\n"


@pytest.mark.slow
def test_many_threads_under_a_low_descriptor_limit(tmp_path):
    counting_storage(tmp_path, [1500] * 40)
    code = """
        import resource, sys
        from guideloom import *
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        sys.setswitchinterval(1e-5)
        view = StreamDataset(open_storage(sys.argv[1], read_interface=PosixPreadIO()), 2)
        loader = BatchLoader(view, local_batch_size=100, shuffle=True, num_workers=12)
        print(sum(int(batch["tokens"].sum()) for _ in range(2) for batch in loader) == 2 * sum(range(60_000)))
    """
    assert python(code, tmp_path, timeout=300).stdout == "True\n"


@pytest.mark.slow
def test_a_refused_mapping_falls_back_to_positional_reads(tmp_path):
    storage = counting_storage(tmp_path, [10])
    with storage.sync_writer() as writer:
        writer.append(1, {"tokens": np.full(2**25, 7, "u2")})
    code = """
        import psutil, resource, sys
        from guideloom import *
        room = psutil.Process().memory_info().vms + 2**25
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        with StreamDataset(open_storage(sys.argv[1]), 4).sync_reader() as reader:
            print(reader.read_batch([0, 2, -1])["tokens"].tolist())
            print([line[-5:-1] for line in open("/proc/self/maps") if "0000001." in line and ".rows" in line])
    """
    assert python(code, tmp_path).stdout == "[[0, 1, 2, 3], [8, 9, 7, 7], [7, 7, 7, 7]]\n[]\n"


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "readers", "mapped"), [(-1, 1, 2**33), (-1, 12, 2**36), (2**37, 12, 2**34)])
def test_a_process_maps_no_more_than_64_gib_or_an_eighth_of_its_address_space(tmp_path, limit, readers, mapped):
    sparse_dataset(tmp_path, 2**33, tail=[1, 2, 3])
    code = """
        import resource, sys
        from guideloom import *
        resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[2]),) * 2)
        for _ in range(2):  # What was closed no longer counts.
            readers = [open_storage(sys.argv[1]).sync_reader().open() for _ in range(int(sys.argv[3]))]
            assert all(reader.read(2**33 - 3, 3).tolist() == [1, 2, 3] for reader in readers)
            print(2**33 * sum(".rows" in line for line in open("/proc/self/maps")))
            for reader in readers:
                reader.close()
    """
    assert python(code, tmp_path, limit, readers).stdout.split() == [str(mapped)] * 2


@pytest.mark.slow
def test_kept_descriptors_leave_the_numbers_that_select_can_take(tmp_path):
    code = """
        import os, resource, sys
        from guideloom import *
        resource.setrlimit(resource.RLIMIT_NOFILE, (12_000, 12_000))
        with StreamStorage(sys.argv[1], StreamNumpyFormat("i4")).sync_writer() as writer:
            for shard in range(600):
                writer.append(shard, [shard])
        with open_storage(sys.argv[1], read_interface=PosixPreadIO()).sync_reader() as reader:
            assert reader.read(0, 600).tolist() == list(range(600))
            print(len(os.listdir("/proc/self/fd")) > 1200, os.open(os.devnull, os.O_RDONLY) < 600)
    """
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 12_000:
        pytest.skip("needs a higher limit on descriptors")
    assert python(code, tmp_path).stdout == "True True\n"


@pytest.mark.parametrize("kind", BUILT_IN)
def test_offsets_beyond_32_bits(kind, tmp_path):
    size = 2**33 + 5
    path = sparse_dataset(tmp_path, size, tail=[1, 2, 3])
    storage = open_storage(path, read_interface=kind())
    with storage.sync_reader() as reader:
        assert reader.read(size - 4, 5).tolist() == [0, 1, 2, 3, 0]
    assert DocumentDataset(storage)[1].tolist() == [1, 2, 3]
    with StreamDataset(storage, 1).sync_reader() as reader:
        assert reader.read_batch([-1, -3]).tolist() == [[3], [1]]
        assert (reader.trace(-4)[0].start, reader.trace(-2)[0].record) == (size - 4, 1)


@pytest.mark.parametrize("dtype", [TOKENS, [("tokens", "u2"), ("other", "u2")]])
def test_a_loader_reads_windows_across_the_edges_of_shards(backend, tmp_path, dtype):
    storage = StreamStorage(tmp_path, StreamNumpyFormat(dtype), backend)
    with storage.sync_writer() as writer:
        for shard, rows in enumerate(np.split(np.arange(3000), [400, 403, 403, 1111, 2222])):
            writer.append(shard, dict.fromkeys(np.dtype(dtype).names, rows))
    with BatchLoader.from_storage(storage, sequence_length=7, local_batch_size=4, shuffle=True) as loader:
        expected = 7 * np.array([loader.sample_ids(step) for step in range(len(loader))])[..., None] + np.arange(7)
        np.testing.assert_array_equal([batch["tokens"] for batch in loader], expected)
