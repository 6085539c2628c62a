"""A selection must give what a storage of just its records would, under every view."""

import asyncio
import pickle
import shutil
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, python, token_storage

import guideloom as gl

VIEWS = {
    "documents": lambda storage, length: gl.DocumentDataset(storage),
    "windows": gl.StreamDataset,
    "causal": partial(gl.CausalLMDataset, shift_labels=True),
    "masked": lambda storage, length: gl.CausalLMDataset(storage, length, shift_labels=True, document_masking=True),
    "packed": partial(gl.PackedDataset, shift_labels=True),
    "truncated": lambda storage, length: gl.PackedDataset(storage, length, overflow="truncate", shift_labels=False),
}
BACKENDS = [None, gl.PosixPreadIO(), gl.SeekIO()]


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else np.asarray(value).tolist()


def numbered(lengths):
    """Make shards of records with these lengths, whose tokens count up from 1."""
    tokens = iter(range(1, 2**16))
    return [[list(islice(tokens, length)) for length in shard] for shard in lengths]


@st.composite
def choices(draw):
    shards = numbered(draw(st.lists(st.lists(st.integers(0, 40), max_size=8), min_size=1, max_size=4).filter(any)))
    count = sum(map(len, shards))
    return shards, draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=30))


def variants(folder, shards, chosen, backend=None):
    """Return the same records written plainly, and as a selection: in memory, saved and copied."""
    records = [record for shard in shards for record in shard]
    selection = token_storage(folder / "all", shards, read_interface=backend).take(chosen)
    selection.save(folder / "saved")
    selection.save(folder / "copied", copy=True)
    saved, copied = (gl.open_storage(folder / name, read_interface=backend) for name in ("saved", "copied"))
    return token_storage(folder / "plain", [[records[at] for at in chosen]]), selection, saved, copied


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@given(choices(), st.integers(2, 25), st.sampled_from(BACKENDS))
def test_every_view_of_a_selection_equals_that_of_a_copy(choice, length, backend):
    with tempfile.TemporaryDirectory() as folder:
        expected, *others = variants(Path(folder), *choice, backend)
        for name, view in VIEWS.items():
            with view(expected, length).sync_reader() as wanted:
                order = np.random.default_rng(0).permutation(len(wanted))
                for storage in others:
                    with view(storage, length).sync_reader() as reader:
                        assert plain(list(reader)) == plain(list(wanted)), name
                        if name != "documents" and len(order):
                            assert plain(reader.read_batch(order)) == plain(wanted.read_batch(order)), name


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@given(choices(), st.sampled_from(["causal", "masked", "packed"]), st.integers(0, 3), st.sampled_from([1, 4]))
def test_a_mix_of_selections_restores_on_another_world_size(choice, name, stop, later_ranks):
    def steps(storage, ranks, state, count):
        sources = {"some": VIEWS[name](storage, 3), "other": VIEWS[name](other, 3)}
        mix = gl.MixedDataset(sources, {"some": 3, "other": 1}, num_samples=40)
        shares = []
        for rank in range(ranks):
            with gl.BatchLoader(mix, local_batch_size=4 // ranks, rank=rank, world_size=ranks) as loader:
                if state:
                    loader.load_state_dict(state)
                shares.append([batch["input_ids"].tolist() for batch in islice(loader, count)])
                reached = loader.state_dict()
        return [sorted(row for batch in step for row in batch) for step in zip(*shares, strict=True)], reached

    shards, chosen = choice
    shards[0].insert(0, list(range(9)))
    with tempfile.TemporaryDirectory() as folder:
        expected, selection, saved, _ = variants(Path(folder), shards, [*chosen, 0])
        other = token_storage(Path(folder, "other"), numbered([[50]]))
        first, state = steps(selection, 2, None, stop)
        assert first + steps(saved, later_ranks, state, 10)[0] == steps(expected, 1, None, 10)[0]


@pytest.mark.slow
@given(choices(), st.data())
def test_readers_and_traces(choice, data):
    shards, chosen = choice
    records = [record for shard in shards for record in shard]
    stream = [token for at in chosen for token in records[at]]
    with tempfile.TemporaryDirectory() as folder:
        for selection in variants(Path(folder), shards, chosen)[1:3] if stream else ():
            start, length = data.draw(st.integers(0, len(stream) - 1)), data.draw(st.integers(0, 2 * len(stream)))
            with selection.sync_reader() as reader:
                assert reader.read(start, length)["tokens"].tolist() == (3 * stream)[start : start + length]
            with gl.StreamDataset(selection, 5).sync_reader() as reader:
                for at, window in enumerate(reader):
                    traced = [records[part.record][part.start :][: part.length] for part in reader.trace(at)]
                    assert [token for part in traced for token in part] == window["tokens"].tolist()
            with gl.DocumentDataset(selection).sync_reader() as reader:
                assert [reader.trace(at)[0].record for at in range(len(reader))] == chosen


@pytest.fixture
def storage(tmp_path):
    return token_storage(tmp_path / "pair" / "data", numbered([[5, 9, 7, 12], [], [8, 6, 11, 4]]))


def test_a_checkpoint_knows_the_records_and_not_the_condition(storage):
    def loader(selection):
        return gl.BatchLoader(gl.CausalLMDataset(selection, 4, shift_labels=True), local_batch_size=2, shuffle=True)

    state = loader(storage.where("length > 7")).state_dict()
    for same in (
        storage.where("NOT length <= 7"),
        storage.take([1, 3, 4, 6]),
        storage.take(range(1, 7)).take([0, 2, 3, 5]),
    ):
        loader(same).load_state_dict(state)
    for other in (storage.take([3, 1, 4, 6]), storage):
        with pytest.raises(gl.CheckpointError):
            loader(other).load_state_dict(state)
    loader(storage.take(range(8))).load_state_dict(loader(storage).state_dict())


def test_take_accepts_masks_and_refuses_nonsense(storage):
    assert storage.take(storage.column("length") > 8).column("record").tolist() == [1, 3, 6]
    assert storage.take([-1, 0, 0]).num_rows == 14
    for records, error in [([], gl.SelectionError), ([8], IndexError), ([True], ValueError), (3, TypeError)]:
        with pytest.raises(error):
            storage.take(records)
    with pytest.raises(TypeError):
        storage.take([0.5])
    with pytest.raises(gl.ShardExistsError, match="read-only"):
        storage.take([0]).sync_writer()


def test_a_split_storage_feeds_the_training_views_by_document(storage):
    train, validation = gl.train_validation_split(storage, 3, seed=1)
    for part in (train, validation):
        tokens = [token for document in part for token in document["tokens"].tolist()]
        assert [window["tokens"][0] for window in gl.StreamDataset(part, 1)] == tokens
        packed = [row["input_ids"] for row in gl.PackedDataset(part, 16, shift_labels=False)]
        assert set(np.concatenate(packed).tolist()) - {0} == set(tokens)
    with pytest.raises(TypeError, match="train_validation_split"):
        gl.CausalLMDataset(train.map(lambda document: document), 4, shift_labels=True)


def test_a_split_refuses_repeats_and_warns_of_shared_records(storage):
    with pytest.raises(ValueError, match="repeats records"):
        gl.train_validation_split(storage.take([0, 1, 1, 2]), 1)

    def both(one, other):
        return gl.ConcatDataset([gl.StreamDataset(storage.take(records), 2) for records in (one, other)])

    with pytest.warns(UserWarning, match="same data"):
        gl.train_validation_split(both([0, 1], [1, 2]), 1, by="sample")


def test_other_kinds_of_storage(tmp_path):
    documents = gl.DocumentStorage(tmp_path / "documents", gl.DocumentJsonFormat())
    with documents.sync_writer() as writer:
        writer.extend(0, [{"n": n} for n in range(5)], origins=[None, {"id": 7}, None, {"id": 9}, None])
        writer.commit(0)
    documents.where("id IS NOT NULL").take([1, 0, 1]).save(tmp_path / "some")
    gl.open_storage(tmp_path / "some").save(tmp_path / "copy", copy=True)

    async def read(name):
        async with gl.open_storage(tmp_path / name).async_reader() as reader:
            return await reader.read_many([0, 1, 2])

    assert asyncio.run(read("some")) == asyncio.run(read("copy")) == [{"n": 3}, {"n": 1}, {"n": 3}]
    assert gl.open_storage(tmp_path / "copy").column("id").tolist() == [9, 7, 9]


def test_spans_and_formats_of_the_users_own(tmp_path):
    class Own(gl.StreamSpanFormat):
        pass

    def written(name, numbers):
        storage = gl.StreamWithMetaStorage(tmp_path / name, Own(np.dtype([("tokens", "u2")])))
        with storage.sync_writer() as writer:
            for n in numbers:
                writer.append(0, {"tokens": [n] * (n + 2), "spans": [(n + 1, {"n": n}), (1, "end")]})
            writer.commit(0)
        return storage

    def windows(storage):
        return [
            (each["tokens"].tolist(), each["span_index"].tolist(), each["spans"])
            for each in gl.StreamDataset(storage, 3)
        ]

    whole, expected = written("all", range(4)), windows(written("plain", [3, 0, 3]))
    for name in ("saved", "copied"):
        whole.take([3, 0, 3]).save(tmp_path / name, copy=name == "copied")
        assert windows(gl.open_storage(tmp_path / name, storage_format=whole.storage_format)) == expected


def test_a_saved_selection_finds_its_dataset_after_a_move(storage, tmp_path):
    storage.take([2, 0]).save(tmp_path / "pair" / "some")
    shutil.copytree(tmp_path / "pair" / "some", tmp_path / "alone")
    assert gl.open_storage(tmp_path / "alone").storage_dir == storage.storage_dir
    (tmp_path / "pair").rename(tmp_path / "moved")
    selection = pickle.loads(pickle.dumps(gl.open_storage(tmp_path / "moved" / "some")))
    assert [len(document["tokens"]) for document in gl.DocumentDataset(selection)] == [7, 5]
    with pytest.raises(gl.SelectionError, match="is gone or has changed"):
        gl.open_storage(tmp_path / "alone")


def test_a_selection_is_pointed_at_a_dataset_that_moved_without_it(storage, tmp_path):
    storage.take([2, 0]).save(tmp_path / "some")
    Path(storage.storage_dir).rename(tmp_path / "moved")
    with pytest.raises(gl.SelectionError, match="holds other records"):
        gl.relink(tmp_path / "some", token_storage(tmp_path / "other", [[[1]]]).storage_dir)
    with pytest.raises(gl.SchemaError, match="Name the selection first"):
        gl.relink(tmp_path / "moved", tmp_path / "some")
    cli("relink", tmp_path / "some", tmp_path / "moved")
    assert gl.open_storage(tmp_path / "some").column("record").tolist() == [2, 0]
    assert gl.verify(tmp_path / "some") == []


def test_saving_again_leads_to_the_dataset_and_the_columns_that_it_was_saved_from(storage, tmp_path):
    storage.add_column("label", [0] * 8)
    storage.take([2, 0]).save(tmp_path / "some")
    twin = shutil.copytree(storage.storage_dir, tmp_path / "twin")
    for label, options in enumerate([{}, {"columns_dir": tmp_path / "notes"}], 1):
        source = gl.open_storage(twin, **options)
        source.add_column("label", [label] * 8, overwrite=True)
        source.take([2, 0]).save(tmp_path / "some")
        assert gl.open_storage(tmp_path / "some").column("label").tolist() == [label, label]


@pytest.mark.parametrize("changed", [[7, 8], [None, 0]])
def test_copying_again_replaces_a_changed_column_only_when_asked(storage, tmp_path, changed):
    storage.add_column("label", [0] * 8)
    storage.take([2, 0]).save(tmp_path / "copy", copy=True)
    copy = gl.open_storage(tmp_path / "copy")
    copy.add_column("label", changed, overwrite=True)
    with pytest.raises(gl.ColumnError, match="--overwrite"):
        storage.take([2, 0]).save(tmp_path / "copy", copy=True)
    assert copy.column("label").tolist() == changed
    storage.take([2, 0]).save(tmp_path / "copy", copy=True, overwrite=True)
    assert copy.column("label").tolist() == [0, 0]


def test_a_selection_of_changed_data_is_refused(storage, tmp_path):
    selection = storage.take([0, 1])
    selection.save(tmp_path / "some")
    with storage.sync_writer(overwrite=True) as writer:
        writer.append(0, {"tokens": [1, 2]})
        writer.commit(0)
    storage.seal()
    with pytest.raises(gl.SelectionError, match="has changed"):
        len(gl.DocumentDataset(selection))
    assert "now holds other data" in gl.verify(tmp_path / "some")[0].message


def test_saving_replaces_only_a_selection_and_only_when_asked(storage, tmp_path):
    storage.take([0]).save(tmp_path / "some")
    storage.take([0]).save(tmp_path / "some")
    with pytest.raises(gl.ShardExistsError, match="--overwrite"):
        storage.take([1]).save(tmp_path / "some")
    opened = gl.open_storage(tmp_path / "some")
    storage.take([1, 2]).save(tmp_path / "some", overwrite=True)
    assert gl.open_storage(tmp_path / "some").num_records == 2
    with pytest.raises(gl.SelectionError, match="was replaced"):
        len(gl.DocumentDataset(opened))
    for copy in (False, True):
        with pytest.raises(gl.ShardExistsError):
            storage.take([1]).save(storage.storage_dir, copy=copy, overwrite=True)
    with pytest.raises(gl.SchemaError, match="is a selection"):
        gl.merge([tmp_path / "some"], tmp_path / "merged")


@pytest.mark.slow
@given(st.data())
def test_a_flipped_bit_in_a_saved_selection_never_gives_other_records(data):
    with tempfile.TemporaryDirectory() as folder:
        expected = variants(Path(folder), numbered([[5, 9], [7, 12]]), [3, 0, 2])[0]
        file = data.draw(st.sampled_from(sorted(Path(folder, "saved").iterdir())))
        content = bytearray(file.read_bytes())
        content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
        file.write_bytes(content)
        try:
            found = list(gl.StreamDataset(gl.open_storage(Path(folder, "saved")), 4))
        except gl.GuideLoomError as error:
            assert "saved" in str(error)
        else:
            assert plain(found) == plain(list(gl.StreamDataset(expected, 4)))


@pytest.mark.slow
def test_a_saved_selection_opens_without_the_extra_and_in_worker_processes(storage, tmp_path):
    storage.where("length > 7").save(tmp_path / "some")
    code = """
        import sys
        sys.modules["duckdb"] = sys.modules["pyarrow"] = None
        import guideloom as gl
        view = gl.StreamDataset(gl.open_storage(sys.argv[1]).take([0, 1]), 7)
        with gl.BatchLoader(view, local_batch_size=1, num_workers=2, parallel_method="process") as loader:
            print([int(batch["tokens"][0, 0]) for batch in loader])
    """
    assert python(code, tmp_path / "some").stdout == "[6, 13, 27]\n"


def test_a_dataset_counts_its_records_and_rows_as_a_selection_does(tmp_path):
    data = token_storage(tmp_path, numbered([[3, 4], [5]]))
    assert (data.num_records, data.num_rows) == (3, 12)
    assert data.take(range(0, data.num_records, 2)).num_rows == 8
