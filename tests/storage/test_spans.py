import numpy as np
import pytest
from support import TOKENS

from guideloom import (
    BatchLoader,
    DocumentDataset,
    StreamDataset,
    StreamSpanFormat,
    StreamWithMetaStorage,
    StreamWithMetaStorageFormat,
    open_storage,
)
from guideloom.errors import RecordError, SchemaError


class Tagged(StreamWithMetaStorageFormat):
    """Packs row by row, from a list of (token, tag)."""

    def size(self, data):
        return len(data)

    def pack(self, data):
        for place, (_, tag) in enumerate(data):
            yield tag, tag.encode() if place == 0 or data[place - 1][1] != tag else None
        return np.array([token for token, _ in data])

    def unpack(self, stream_data, document_shard, document_index, document_data):
        assert (document_shard.dtype, document_index.dtype) == (np.int64, np.int32)
        tags = [(shard, bytes(payload).decode()) for shard, payload in zip(document_shard, document_data, strict=True)]
        return [(token, *tags[index]) for token, index in zip(stream_data.tolist(), document_index, strict=True)]


@pytest.fixture
def spans(tmp_path):
    storage = StreamWithMetaStorage(tmp_path, StreamSpanFormat(TOKENS))
    with storage.sync_writer() as writer:
        writer.append(0, {"tokens": [0, 1, 2, 3], "spans": [(3, "a"), (0, "no rows"), (1, {"b": [1]})]})
        writer.append(0, {"tokens": [], "spans": []})
        writer.append(0, {"tokens": [4], "spans": [(np.int64(1), None)]})
        writer.append(1, {"tokens": [5, 6, 7], "spans": [(3, 7)]})
    return open_storage(tmp_path)


def test_a_read_can_start_and_end_inside_spans_and_cross_records_and_shards(spans):
    with spans.sync_reader() as reader:
        sample, wrapped = reader.read(2, 4), reader.read(7, 3)
    assert sample["tokens"].tolist() == [2, 3, 4, 5]
    assert (sample["span_index"].tolist(), sample["spans"]) == ([0, 1, 2, 3], ["a", {"b": [1]}, None, 7])
    assert (wrapped["span_index"].tolist(), wrapped["spans"]) == ([0, 1, 1], [7, "a"])


def test_records_keep_their_spans(spans):
    assert [record["spans"] for record in DocumentDataset(spans)] == [["a", {"b": [1]}], [], [None], [7]]


def test_a_batch_stacks_the_rows_and_lists_the_spans(spans):
    first, second = BatchLoader.from_storage(spans, sequence_length=2, local_batch_size=2)
    assert (first["span_index"].tolist(), first["spans"]) == ([[0, 0], [0, 1]], [["a"], ["a", {"b": [1]}]])
    assert (second["tokens"].tolist(), second["spans"]) == ([[4, 5], [6, 7]], [[None, 7], [7]])


@pytest.mark.parametrize("options", [{}, {"prefetch": 4}, {"num_workers": 2, "parallel_method": "process"}])
def test_a_shuffled_epoch_gives_each_window_its_own_spans(tmp_path, options):
    rng, storage = np.random.default_rng(0), StreamWithMetaStorage(tmp_path, StreamSpanFormat(TOKENS))
    with storage.sync_writer() as writer:
        for number, lengths in enumerate(rng.integers(6, size=(900, 3)).tolist()):
            names = [(length, {"record": number, "name": "x" * place}) for place, length in enumerate(lengths)]
            writer.append(number % 7, {"tokens": rng.integers(999, size=sum(lengths)), "spans": names})
    view = StreamDataset(storage, 8)
    with BatchLoader(view, local_batch_size=9, shuffle=True, drop_last=False, **options) as loader:
        expected = [view.__getitems__(loader.sample_ids(step)) for step in range(len(loader))]
        for batch, samples in zip(loader, expected, strict=True):
            assert batch["spans"] == [sample["spans"] for sample in samples]
            for name in ("tokens", "span_index"):
                assert batch[name].tolist() == [sample[name].tolist() for sample in samples]


def test_damaged_metadata_in_a_batch_names_its_shard(spans, tmp_path):
    next(tmp_path.glob("0000001.*.payloads")).write_bytes(b"\x92")  # The start of a list of two.
    unchecked = StreamWithMetaStorage(tmp_path, spans.storage_format, check=False)
    with pytest.raises(RecordError, match="shard 1"):
        list(BatchLoader.from_storage(unchecked, sequence_length=2, local_batch_size=4))


def test_spans_cost_nothing_per_token(tmp_path):
    with StreamWithMetaStorage(tmp_path, StreamSpanFormat(TOKENS)).sync_writer() as writer:
        writer.extend(0, ({"tokens": np.arange(500), "spans": [(500, {"id": n})]} for n in range(200)))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) / 100_000 < 2.1


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ([(2, "a")], "add up"),
        ([(4, "a"), (-1, "b")], "add up"),
        ([(3.0, "a")], "integers"),
        ([3], "list of"),
        ([(3, {1.5})], "1.5"),
    ],
)
def test_bad_spans_are_refused_whole(tmp_path, given, words):
    storage = StreamWithMetaStorage(tmp_path, StreamSpanFormat(TOKENS))
    with storage.sync_writer() as writer:
        with pytest.raises(RecordError, match=words):
            writer.append(0, {"tokens": [1, 2, 3], "spans": given})
        writer.append(0, {"tokens": [9], "spans": [(1, "kept")]})
    assert [(record["tokens"].tolist(), record["spans"]) for record in DocumentDataset(storage)] == [([9], ["kept"])]


def test_a_field_may_not_take_the_name_of_an_output():
    with pytest.raises(SchemaError, match="span_index"):
        StreamSpanFormat([("span_index", "u2")])


def test_packing_row_by_row(tmp_path):
    storage = StreamWithMetaStorage(tmp_path, Tagged("u2"))
    with storage.sync_writer() as writer:
        writer.append(0, [(1, "x"), (2, "x"), (3, "y")])
        with pytest.raises(ValueError, match="'x' comes back"):
            writer.append(0, [(7, "x"), (8, "y"), (9, "x")])
        writer.append(1, [(4, "x"), (5, "z"), (6, "z")])
    assert StreamDataset(storage, 2)[:] == [
        [(1, 0, "x"), (2, 0, "x")],
        [(3, 0, "y"), (4, 1, "x")],
        [(5, 1, "z"), (6, 1, "z")],
    ]


def test_a_wrong_size_is_refused(tmp_path):
    class Miscounted(Tagged):
        def size(self, data):
            return len(data) + 1

    with StreamWithMetaStorage(tmp_path, Miscounted("u2")).sync_writer() as writer:  # noqa: SIM117
        with pytest.raises(RecordError, match="size gave 2, but pack yielded 1"):
            writer.append(0, [(1, "x")])
