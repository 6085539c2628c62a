"""Whichever bit is damaged, a read gives the right samples or an error that names the file."""

import asyncio
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from remote.samples import plain
from remote.servers import Front
from support import TOKENS, counting_storage, token_storage

import guideloom as gl

V1 = Path(__file__).parent.parent / "storage" / "shards" / "fixtures" / "v1"


class OwnBackend:
    def size(self, path):
        return Path(path).stat().st_size

    def read(self, paths, starts, sizes):
        return [Path(path).read_bytes()[at : at + size] for path, at, size in zip(paths, starts, sizes, strict=True)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Write a dataset of each kind, with every part, and with several blocks in each file."""
    root, rng = tmp_path_factory.mktemp("checked"), np.random.default_rng(0)
    rows = [("tokens", "u2"), ("loss_mask", "u1")]
    stream = gl.StreamWithMetaStorage(root / "stream", gl.StreamSpanFormat(rows))
    notes = gl.DocumentStorage(root / "notes", gl.DocumentJsonFormat())
    with stream.sync_writer() as first, notes.sync_writer() as second:
        for number in range(300):
            tokens, origin = rng.integers(60_000, size=rng.integers(2, 40)), {"file": "a", "line": number + 1}
            spans = [(1, f"first of {number}"), (len(tokens) - 1, number)]
            first.append(number % 2, {"tokens": tokens, "loss_mask": tokens % 9 > 0, "spans": spans}, origin=origin)
            second.append(number % 2, {"tokens": tokens.tolist()}, origin=origin)
    stream.seal()
    notes.seal()
    token_storage(root / "plain", [[rng.integers(60_000, size=30) for _ in range(140)] for _ in range(2)])
    return root


@pytest.fixture(scope="module")
def url(root):
    with Front(folder=root) as front:
        yield f"http://127.0.0.1:{front.port}"


def masked(storage):
    return gl.CausalLMDataset(storage, 50, shift_labels=True, document_masking=True, overflow="split")


def mix(open_):
    sources = {"windows": masked(open_("plain")), "packs": gl.PackedDataset(open_("stream"), 50, shift_labels=True)}
    return gl.MixedDataset(sources, {"windows": 1, "packs": 1}, num_samples=340)


# Each view, and the datasets that it reads.
VIEWS = {
    "windows": (lambda open_: gl.StreamDataset(open_("plain"), 70), ["plain"]),
    "spans": (lambda open_: gl.StreamDataset(open_("stream"), 70), ["stream"]),
    "even records": (lambda open_: gl.DocumentDataset(open_("plain")), ["plain"]),
    "ragged records": (lambda open_: gl.DocumentDataset(open_("stream")), ["stream"]),
    "documents": (lambda open_: gl.DocumentDataset(open_("notes")), ["notes"]),
    "next tokens": (lambda open_: gl.CausalLMDataset(open_("plain"), 50, shift_labels=True), ["plain"]),
    "masked": (lambda open_: masked(open_("stream")), ["stream"]),
    "packs": (lambda open_: gl.PackedDataset(open_("stream"), 64, shift_labels=True, pad_id=3), ["stream"]),
    "mapped": (lambda open_: masked(open_("plain")).map(lambda sample: sample["labels"]), ["plain"]),
    "mix": (mix, ["plain", "stream"]),
}


def by_loader(view, results, **options):
    with gl.BatchLoader(view, local_batch_size=24, drop_last=False, **{"shuffle": True, **options}) as loader:
        for batch in loader:
            results.append(plain(batch))


def by_reader(view, results):
    with view.sync_reader() as reader:
        for index in range(0, len(reader), 37):
            results += [plain(reader[index]), [(trace.record, trace.line) for trace in reader.trace(index)]]


def by_awaiting(view, results):
    async def read():
        async with view.async_reader() as reader:
            for first in range(0, len(reader), 60):
                results.append(plain(await reader.read_batch(range(first, min(len(reader), first + 60)))))

    asyncio.run(read())


WAYS = {
    "loader": by_loader,
    "threads": lambda *arguments: by_loader(*arguments, num_workers=2),
    "blocks": lambda *arguments: by_loader(*arguments, shuffle=gl.BlockShuffle(block_size=8)),
    "reader": by_reader,
    "awaiting": by_awaiting,
}
BACKENDS = {"mapped": gl.MmapIO, "pread": gl.PosixPreadIO, "seek": gl.SeekIO, "own": OwnBackend, "http": gl.FsspecIO}


@contextmanager
def flipped(path, offset, bit=0):
    sound = path.read_bytes()
    path.write_bytes(sound[:offset] + bytes([sound[offset] ^ 1 << bit]) + sound[offset + 1 :])
    try:
        yield
    finally:
        path.write_bytes(sound)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [*BACKENDS, "cached"])
@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.filterwarnings("ignore:.*MixedDataset", "ignore:.*BlockShuffle")
def test_a_flipped_bit_never_reaches_a_batch(root, url, tmp_path, name, backend):
    make, datasets = VIEWS[name]
    files = sorted(path for dataset in datasets for path in (root / dataset).iterdir())
    expected, refused = {}, set()

    def open_damaged(dataset):
        cache = {"cache_dir": tmp_path / "cache", "cache_size": "1GB"}
        place = f"{url}/{dataset}" if backend in ("http", "cached") else root / dataset
        return gl.open_storage(place, read_interface=BACKENDS.get(backend, lambda: gl.FsspecIO(**cache))())

    def read_with_damage(path, offset, bit, way):
        if way not in expected:
            WAYS[way](make(lambda dataset: gl.open_storage(root / dataset)), expected.setdefault(way, []))
        results = []
        with flipped(path, offset, bit):
            try:
                WAYS[way](make(open_damaged), results)
                assert results == expected[way]
            except gl.GuideLoomError as error:
                assert path.name in str(error)
                assert results == expected[way][: len(results)]
                refused.add(path.suffix)

    @settings(max_examples=8 if backend in ("http", "cached") else 25, phases=["generate"])
    @given(st.integers(0, 2**64))
    def anywhere(seed):
        rng = np.random.default_rng([seed, *name.encode(), *backend.encode()])
        path = files[rng.integers(len(files))]
        read_with_damage(path, rng.integers(path.stat().st_size), int(rng.integers(8)), rng.choice(list(WAYS)))

    anywhere()
    for path in (root / datasets[0]).glob("0000001.*.*"):
        if path.suffix in (".rows", ".checksums"):
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
            read_with_damage(path, 5, 0, "loader")
    assert {".rows", ".checksums"} <= refused


@pytest.mark.parametrize("backend", BACKENDS.values())
@pytest.mark.parametrize("offset", [0, 1023, 1024, 70_000, 79_999])
def test_the_error_gives_the_block_and_other_blocks_stay_readable(tmp_path, backend, offset):
    storage = counting_storage(tmp_path, [10, 40_000], read_interface=backend())
    (path,), block = tmp_path.glob("0000001.*.rows"), offset - offset % 1024
    with flipped(path, offset), storage.sync_reader() as reader:
        with pytest.raises(gl.ShardCorruptError, match=re.escape(f"byte {block:,} of {path} ")):
            reader.read(0, 40_010)
        assert reader.read(0, 10 + block // 2)["tokens"].tolist() == list(range(10 + block // 2))


def test_damage_after_a_first_read_is_found_too(tmp_path):
    with counting_storage(tmp_path, [5000]).sync_reader() as reader:
        assert reader.read(0, 2)["tokens"].tolist() == [0, 1]
        with next(tmp_path.glob("*.rows")).open("r+b") as file:
            file.write(b"\7")
        with pytest.raises(gl.ShardCorruptError, match="byte 0 of"):
            reader.read(0, 2)


def test_a_worker_process_reports_damage(tmp_path):
    view = gl.CausalLMDataset(counting_storage(tmp_path, [5000]), 100, shift_labels=True)
    with flipped(next(tmp_path.glob("*.rows")), 7000), pytest.raises(gl.ShardCorruptError, match="byte 6,144 of"):
        list(gl.BatchLoader(view, num_workers=1, parallel_method="process"))


@pytest.mark.parametrize("backend", BACKENDS.values())
def test_without_check_the_checksums_are_not_read(tmp_path, backend):
    counting_storage(tmp_path, [4])
    next(tmp_path.glob("*.checksums")).unlink()
    made = gl.StreamStorage(tmp_path, gl.StreamNumpyFormat(TOKENS), backend(), check=False)
    with flipped(next(tmp_path.glob("*.rows")), 0, bit=3):
        for storage in (made, gl.open_storage(tmp_path, read_interface=backend(), check=False)):
            assert gl.StreamDataset(storage, 4)[0]["tokens"].tolist() == [8, 1, 2, 3]
    with pytest.raises(gl.ShardCorruptError, match=r"\.checksums is missing.*guideloom upgrade"):
        gl.StreamDataset(gl.open_storage(tmp_path, read_interface=backend()), 4)[0]


def test_check_is_a_flag_and_no_part_of_a_checkpoint(tmp_path):
    counting_storage(tmp_path, [40])
    with pytest.raises(TypeError, match="check"):
        gl.open_storage(tmp_path, check="no")
    loaders = [gl.BatchLoader(gl.StreamDataset(gl.open_storage(tmp_path, check=on), 4)) for on in (True, False)]
    assert loaders[0].state_dict() == loaders[1].state_dict()


@pytest.mark.parametrize("backend", BACKENDS.values())
def test_new_shards_beside_those_of_version_1_are_checked(tmp_path, backend):
    folder = shutil.copytree(V1 / "stream", tmp_path / "data")
    storage = gl.open_storage(folder, read_interface=backend())
    old = [token for record in gl.DocumentDataset(storage) for token in record["tokens"].tolist()]
    with storage.sync_writer() as writer:
        writer.append(3, {"tokens": np.arange(902), "weights": np.ones((902, 2))})
    storage.seal()
    with gl.StreamDataset(storage, 10).sync_reader() as reader:
        assert reader.read_batch(range(301))["tokens"].ravel().tolist() == [*old, *range(902)]
    with flipped(next(folder.glob("0000003.*.rows")), 3000), gl.StreamDataset(storage, 10).sync_reader() as reader:  # noqa: SIM117
        with pytest.raises(gl.ShardCorruptError, match=r"byte 2,048 of .*0000003"):
            reader.read_batch(range(301))


def test_bytes_that_were_damaged_on_the_way_are_read_again(tmp_path):
    class Flaky(OwnBackend):
        faults = 2

        def read(self, paths, starts, sizes):
            buffers = super().read(paths, starts, sizes)
            if paths[0].endswith(".rows") and self.faults:
                self.faults -= 1
                return [bytes(len(buffer)) for buffer in buffers]
            return buffers

    storage = counting_storage(tmp_path, [8], read_interface=Flaky())
    assert gl.StreamDataset(storage, 4)[1]["tokens"].tolist() == [4, 5, 6, 7]
