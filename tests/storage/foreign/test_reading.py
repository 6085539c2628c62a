"""Every layout gives what our own format gives for the same documents, under every view and loader."""

import asyncio
import gzip
import pickle
import shutil
from functools import partial

import numpy as np
import pytest
from foreign import files
from foreign.files import DOCUMENTS, LAYOUTS, WITH_BOUNDARIES, WITHOUT_BOUNDARIES, documents_in, flat, tokens_in
from hypothesis import given, settings
from hypothesis import strategies as st
from support import python, token_storage

from guideloom import (
    BatchLoader,
    CausalLMDataset,
    DocumentDataset,
    MixedDataset,
    MmapIO,
    PackedDataset,
    PosixPreadIO,
    SeekIO,
    StreamDataset,
    StreamStorage,
    convert,
    open_storage,
)
from guideloom.data import DataLoader
from guideloom.errors import CheckpointError, SchemaError, ShardCorruptError, ShardExistsError

SHARDS = [files.random_documents(30), [], [[], *files.random_documents(20, seed=1), [], []], [[7]]]
WINDOW_VIEWS = [
    lambda storage: StreamDataset(storage, 7),
    lambda storage: CausalLMDataset(storage, 7, shift_labels=True),
    lambda storage: MixedDataset(
        {"a": StreamDataset(storage, 5), "b": StreamDataset(storage, 5)}, {"a": 1, "b": 2}, num_samples=50
    ),
]
DOCUMENT_VIEWS = [
    DocumentDataset,
    lambda storage: CausalLMDataset(storage, 7, shift_labels=True, document_masking=True),
    lambda storage: PackedDataset(storage, 32, shift_labels=True),
]


def arguments_for(layout):
    """Among bare tokens, a file without any is taken only if the layout is named."""
    return LAYOUTS[layout][1] | ({"layout": layout} if layout == "raw" else {})


def written(folder, layout, shards=SHARDS, **options):
    write, _ = LAYOUTS[layout]
    folder.mkdir(exist_ok=True)
    for number, documents in enumerate(shards):
        write(folder, f"part-{5 * number}", documents)
    return open_storage(folder, **arguments_for(layout), **options)


def batches(view, **options):
    with BatchLoader(view, local_batch_size=3, shuffle=True, drop_last=False, **options) as loader:
        return list(loader)


def assert_alike(theirs, ours, views):
    for view in views:
        expected = batches(view(ours))
        assert expected
        np.testing.assert_equal(batches(view(theirs)), expected)


@pytest.mark.parametrize("backend", [MmapIO(), PosixPreadIO(), SeekIO()], ids=repr)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_give_what_our_format_gives(tmp_path, layout, backend):
    theirs, ours = written(tmp_path / "theirs", layout, read_interface=backend), token_storage(tmp_path / "a", SHARDS)
    assert_alike(theirs, ours, WINDOW_VIEWS + DOCUMENT_VIEWS * (layout in WITH_BOUNDARIES))


@pytest.mark.slow
@given(st.lists(st.lists(st.lists(st.integers(1, 999), max_size=9), max_size=6), min_size=1, max_size=3))
@settings(max_examples=25)
def test_any_documents_read_back(tmp_path_factory, shards):
    shards = [*shards, [list(range(1, 12)), [1]]]
    ours = token_storage(tmp_path_factory.mktemp("ours"), shards)
    for layout in WITH_BOUNDARIES:
        assert_alike(written(tmp_path_factory.mktemp(layout), layout, shards), ours, DOCUMENT_VIEWS)


def test_a_loss_mask_in_files_of_its_own_is_a_field(tmp_path):
    for number, documents in enumerate(SHARDS):
        files.datatrove(tmp_path, f"part-{number}", documents, loss=True)
    theirs = open_storage(tmp_path, dtype="uint16")
    ours = StreamStorage(tmp_path / "ours", theirs.storage_format)
    with ours.sync_writer() as writer:
        for number, documents in enumerate(SHARDS):
            writer.extend(number, ({"tokens": d, "loss_mask": np.array(d, int) % 2} for d in documents))
            writer.commit(number)
    views = [WINDOW_VIEWS[0], WINDOW_VIEWS[2], DocumentDataset]
    views.append(partial(PackedDataset, sequence_length=32, shift_labels=True, overflow="split"))
    windows = partial(CausalLMDataset, sequence_length=7, shift_labels=True, overflow="split")
    assert_alike(theirs, ours, [*views, windows, partial(windows, document_masking=True)])
    with theirs.sync_reader() as reader:
        assert not reader.read(3, 4)["loss_mask"].flags.writeable


@pytest.mark.parametrize("view", DOCUMENT_VIEWS)
@pytest.mark.parametrize("layout", WITHOUT_BOUNDARIES)
def test_a_file_is_not_taken_for_a_document(tmp_path, layout, view):
    storage = written(tmp_path, layout)
    with pytest.raises(SchemaError, match="--eos-id"):
        len(view(storage))


def test_rows_of_a_two_dimensional_array_are_records(tmp_path):
    first, second = np.arange(40, dtype="i4").reshape(5, 8), np.arange(24, dtype="i4").reshape(3, 8)
    np.save(tmp_path / "a.npy", first)
    np.save(tmp_path / "b.npy", second)
    np.testing.assert_equal(DocumentDataset(open_storage(tmp_path)).__getitems__([6]), [{"tokens": second[1]}])
    assert batches(DocumentDataset(open_storage(tmp_path)))[0]["tokens"].shape == (3, 8)
    np.save(tmp_path / "c.npy", second.reshape(8, 3))
    shards = [first, second, second.reshape(8, 3)]
    ours = token_storage(tmp_path / "ours", shards, np.dtype([("tokens", "i4")]))
    assert_alike(open_storage(tmp_path), ours, DOCUMENT_VIEWS)


def test_the_fields_of_an_array_are_kept(tmp_path):
    np.save(tmp_path / "a.npy", np.array([(1, 0), (2, 1), (3, 0)], [("tokens", "u4"), ("loss_mask", "?")]))
    assert CausalLMDataset(open_storage(tmp_path / "a.npy"), 2, shift_labels=True)[0]["labels"].tolist() == [2, -100]


def test_llama_shards_of_llmc(tmp_path):
    path = files.llmc(tmp_path, "shard", [[128000, 70000, 3]], magic=20240801, version=7, dtype="<u4")
    assert tokens_in(open_storage(path)) == [128000, 70000, 3]


def large_lengths(kind):
    rng, count = np.random.default_rng(0), 1_100_000
    if kind == "even":
        return rng.geometric(0.3, count) - 1
    # Sorted by length, with a giant and a long run of empty documents: no estimate from the average comes near.
    lengths = np.sort(rng.pareto(1.2, count).astype(np.int64).clip(0, 5000))
    lengths[1000] = 3_000_000
    return lengths


class Counting(PosixPreadIO):
    rounds = size_read = 0

    def read(self, paths, starts, sizes):
        self.rounds, self.size_read = self.rounds + 1, self.size_read + sum(sizes)
        return super().read(paths, starts, sizes)


@pytest.mark.parametrize(("kind", "most_rounds"), [("even", 8), ("uneven", 16)])
@pytest.mark.parametrize("layout", ["datatrove", "megatron", "sentences"])
def test_a_large_index_is_searched(tmp_path, layout, kind, most_rounds):
    lengths = large_lengths(kind)
    boundaries = np.append(np.arange(0, len(lengths), 3 if layout == "sentences" else 1), len(lengths))
    edges = np.append(0, lengths.cumsum())[boundaries]
    with open(tmp_path / ("b.ds" if layout == "datatrove" else "b.bin"), "wb") as data:
        data.truncate(2 * edges[-1])
    if layout == "datatrove":
        edges[1:].tofile(tmp_path / "b.ds.index")
        files.datatrove(tmp_path, "a", [[1] * 100])
    else:
        (tmp_path / "b.idx").write_bytes(files.megatron_index(lengths, boundaries))
        files.megatron(tmp_path, "a", [[1] * 100])
    edges, backend = np.append(0, edges + 100), Counting()
    view = CausalLMDataset(
        open_storage(tmp_path, read_interface=backend), 200, shift_labels=True, document_masking=True
    )
    with view.sync_reader() as reader:
        indices = np.r_[0, 1, len(reader) - 1, np.random.default_rng(1).integers(len(reader), size=200)]
        backend.rounds = backend.size_read = 0
        positions = reader.read_batch(indices)["position_ids"]
        # Megatron's index takes two reads for each step of the search.
        assert backend.rounds <= most_rounds * (1 if layout == "datatrove" else 2)
        assert backend.size_read < 8_000_000 or kind == "uneven"  # There, a window may hold most documents.
    rows = 200 * indices[:, None] + np.arange(200)
    begun = edges[edges.searchsorted(rows, "right") - 1]
    np.testing.assert_equal(positions, rows - np.maximum(begun, rows[:, :1]))
    with DocumentDataset(open_storage(tmp_path)).sync_reader() as reader:
        numbers = np.r_[0, 1, 2, len(reader) - 1, np.arange(0, len(reader), 9973)]
        assert [len(record["tokens"]) for record in reader.__getitems__(numbers)] == np.diff(edges)[numbers].tolist()


def test_damage_inside_a_large_index_is_named(tmp_path):
    edges = 2 * np.arange(1, 1_100_001)
    (tmp_path / "a.ds").write_bytes(bytes(2 * edges[-1]))
    edges[500_000] = 5
    edges.tofile(tmp_path / "a.ds.index")
    storage = open_storage(tmp_path)
    with pytest.raises(ShardCorruptError, match=r"a\.ds\.index holds offsets"):
        CausalLMDataset(storage, 100, shift_labels=True, document_masking=True)[10_000]
    with pytest.raises(ShardCorruptError, match=r"a\.ds\.index holds offsets"):
        DocumentDataset(storage)[500_000]


@pytest.mark.parametrize("layout", WITH_BOUNDARIES)
def test_async_reads_and_traces(tmp_path, layout):
    async def read():
        async with StreamDataset(written(tmp_path, layout, [DOCUMENTS]), 5).async_reader() as reader:
            return await reader[0], await reader.trace(0)

    sample, traces = asyncio.run(read())
    assert sample["tokens"].tolist() == flat(DOCUMENTS)[:5]
    assert [(trace.record, trace.start, trace.length) for trace in traces] == [(0, 0, 3), (1, 0, 1), (3, 0, 1)]


def test_the_record_loader_takes_the_storage_itself(tmp_path):
    loader = DataLoader(written(tmp_path, "datatrove", [DOCUMENTS]))
    assert [record["tokens"].tolist() for record in loader] == DOCUMENTS


@pytest.mark.slow
def test_worker_processes_get_a_small_description(tmp_path):
    view = PackedDataset(written(tmp_path, "megatron", [DOCUMENTS] * 200), 8, shift_labels=True)
    assert len(view) and len(pickle.dumps(view)) < 1500
    np.testing.assert_equal(batches(view, num_workers=2, parallel_method="process"), batches(view))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_fits_a_copy_but_not_changed_data(tmp_path, layout):
    def loader(storage):
        return BatchLoader(StreamDataset(storage, 4), local_batch_size=2, shuffle=True)

    first = loader(written(tmp_path / "here", layout))
    steps = iter(first)
    next(steps)
    state = first.state_dict()
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    second = loader(open_storage(tmp_path / "there" / "part-*", **arguments_for(layout)))
    second.load_state_dict(state)
    np.testing.assert_equal(list(second), list(steps))
    with pytest.raises(CheckpointError, match="data"):
        loader(written(tmp_path / "changed", layout, [*SHARDS[:-1], [[8]]])).load_state_dict(state)


FINGERPRINTS = {
    "megatron": "c52aa186c4c6c713248b6544f06c402a",
    "datatrove": "9e6a0a61b5575a48d9c332df07fef36f",
    "dolma": "d2a2f444f3e32c1de72c52b1b3682995",
    "llm.c": "7a7b28b569dd325ae63a9b94a70ffc2d",
    "npy": "702e3293b5751e59b978c440ed323c35",
    "raw": "c879057de40f129f52ed3b2d159b8dc4",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fingerprints_never_change(tmp_path, layout):
    storage = written(tmp_path, layout, [DOCUMENTS, [np.arange(300_000) % 50_021]])
    assert BatchLoader(StreamDataset(storage, 4)).state_dict()["data_fingerprint"] == FINGERPRINTS[layout]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_tools_files_are_read_only(tmp_path, layout):
    storage, before = written(tmp_path, layout), sorted(tmp_path.iterdir())
    for change in (storage.sync_writer, lambda: storage.sync_writer(overwrite=True), storage.seal):
        with pytest.raises(ShardExistsError, match="read-only"):
            change()
    assert sorted(tmp_path.iterdir()) == before


def test_our_own_format_loads_no_layout(tmp_path):
    token_storage(tmp_path, [DOCUMENTS])
    code = """
        import sys, guideloom
        guideloom.StreamDataset(guideloom.open_storage(sys.argv[1]), 2)[0]
        print([name for name in sys.modules if name.startswith("guideloom.storage.foreign")])
    """
    assert python(code, tmp_path).stdout == "[]\n"


@pytest.mark.slow
def test_large_dolma_sidecars_are_read_only_on_request(tmp_path):
    files.dolma(tmp_path, "part-0", DOCUMENTS)
    lines = gzip.decompress((tmp_path / "part-0.csv.gz").read_bytes()) + f"12,12,{'x' * 100_000}\n".encode() * 340
    (tmp_path / "part-0.csv.gz").write_bytes(gzip.compress(lines, compresslevel=0))
    storage = open_storage(tmp_path, dtype="uint16")
    assert tokens_in(storage) == flat(DOCUMENTS)
    with pytest.raises(SchemaError, match="does not say where its documents end"):
        documents_in(storage)
    assert documents_in(open_storage(tmp_path, dtype="uint16", layout="dolma"))[:5] == DOCUMENTS
    convert(tmp_path, tmp_path / "out", dtype="uint16")
    assert documents_in(open_storage(tmp_path / "out"))[:5] == DOCUMENTS
