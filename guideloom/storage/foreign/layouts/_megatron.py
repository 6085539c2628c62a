"""Megatron's indexed datasets: tokens in `X.bin`, and in `X.idx` a header and three arrays.

The arrays are each sequence's length (int32), each sequence's first byte (int64), and each document's first sequence
(int64, with one more entry for the end). Our records are its documents, which may hold several sequences or none.

fairseq's index, from which Megatron's grew, has no list of documents, and Pythia's list holds only its first entry. Our
records are then the sequences.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from guideloom._core import Ints, running_total
from guideloom._io import Files, Plan, together
from guideloom.errors import SchemaError
from guideloom.storage.foreign._boundaries import IndexOffsets, consecutive
from guideloom.storage.foreign._layout import ForeignLayout
from guideloom.storage.foreign._probe import Probe, damaged, whole_rows
from guideloom.storage.foreign._tables import common_dtype, indexed_table, stream_schema
from guideloom.storage.shards.read import Offsets, ShardTable

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, dtype code, sequences, documents + 1.
_DTYPES = dict(enumerate(map(np.dtype, ["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"]), 1))
_FAIRSEQ_HEADER = struct.Struct("<9sQBQ")  # The same, up to the sequences.
_FAIRSEQ_DTYPES: dict[int, np.dtype[Any]] = {**_DTYPES, 7: np.dtype("<f8"), 9: np.dtype("<u4"), 10: np.dtype("<u8")}
_SAMPLED = 1024  # Sequences at each end of an index that are checked on opening.

MEGATRON_TOKENS = {dtype: code for code, dtype in _DTYPES.items()}  # The types that it can hold, and their codes.


def megatron_header(token: np.dtype[Any], documents: int) -> bytes:
    """Return the header of an index in which each document is one sequence."""
    return _HEADER.pack(_MAGIC, 1, MEGATRON_TOKENS[token], documents, documents + 1)


def _index_path(path: str) -> str:
    return f"{path.removesuffix('.bin')}.idx"


class _MegatronIndex(NamedTuple):
    """What the header of an `X.idx` says, and the size of its `X.bin`."""

    path: str
    dtype: np.dtype[Any]
    sequences: int
    documents: int | None  # None if the index does not list them.
    data_size: int
    header_size: int = _HEADER.size

    def ranges(self, first: int, count: int) -> list[tuple[str, int, int]]:
        """Return the byte ranges of some sequences' lengths and starts. The starts include the next sequence's."""
        lengths, starts = self.header_size, self.header_size + 4 * self.sequences
        entries = min(count + 1, self.sequences - first)
        return [(self.path, lengths + 4 * first, 4 * count), (self.path, starts + 8 * first, 8 * entries)]

    def check(self, first: int, lengths: bytes, starts: bytes) -> None:
        """Refuse sequences that do not lie back to back, since windows are read without the index."""
        sizes = np.frombuffer(lengths, "<i4").astype(np.int64) * self.dtype.itemsize
        edges = np.frombuffer(starts, "<i8")
        if first + len(sizes) == self.sequences:
            end = int(edges[-1]) + int(sizes[-1]) if len(sizes) else 0
            if end != self.data_size:
                reason = f"has {self.data_size:,} bytes, but {self.path} calls for {end:,}"
                raise damaged(f"{self.path.removesuffix('.idx')}.bin", reason)
            edges = np.append(edges, end)
        if (first == 0 and edges[0]) or (sizes < 0).any() or (np.diff(edges) != sizes).any():
            raise damaged(self.path, "lists sequences that do not follow one another")


def _parse(path: str, head: bytes, size: int, data_size: int) -> _MegatronIndex:
    if head.startswith(b"TNTIDX"):
        raise SchemaError(f"{path} is in the retired 'lazy' format of Megatron and fairseq. Preprocess it as 'mmap'.")
    if head.startswith(b"HUFFIDX"):
        raise SchemaError(f"{path} is in fairseq's 'huffman' format, which is compressed. Preprocess it as 'mmap'.")
    if head.startswith(_MAGIC) and len(head) >= _FAIRSEQ_HEADER.size:
        _, version, code, sequences = _FAIRSEQ_HEADER.unpack_from(head)
        if version == 1 and code in _FAIRSEQ_DTYPES and size == _FAIRSEQ_HEADER.size + 12 * sequences:
            return _MegatronIndex(path, _FAIRSEQ_DTYPES[code], sequences, None, data_size, _FAIRSEQ_HEADER.size)
    if not head.startswith(_MAGIC) or len(head) < _HEADER.size:
        raise damaged(path, "does not begin as a Megatron index does")
    _, version, code, sequences, edges = _HEADER.unpack_from(head)
    if version != 1 or code not in _DTYPES or not edges:
        raise damaged(path, f"has a header that is not known: version {version}, dtype code {code}, {edges} boundaries")
    expected = _HEADER.size + 12 * sequences + 8 * edges
    if sequences and size == expected + sequences:
        raise SchemaError(f"{path} is multimodal, so its data is not only tokens. Preprocess the text alone.")
    if size != expected:
        raise damaged(path, f"has {size:,} bytes, but its header calls for {expected:,}")
    return _MegatronIndex(path, _DTYPES[code], sequences, None if sequences and edges == 1 else edges - 1, data_size)


def _indexes(probe: Probe, paths: Sequence[str]) -> list[_MegatronIndex]:
    names = [_index_path(path) for path in paths]
    sizes, data_sizes = probe.stat(names).sizes.tolist(), probe.stat(paths).sizes.tolist()
    return list(map(_parse, names, probe.heads(names), sizes, data_sizes))


def _table(probe: Probe, paths: Sequence[str], dtype: np.dtype[Any] | None) -> ShardTable:
    indexes = _indexes(probe, paths)
    token = common_dtype(paths, [index.dtype for index in indexes], dtype)
    _check_ends(probe, indexes)
    parts = {"rows": probe.stat(paths), "offsets": probe.stat([index.path for index in indexes])}
    rows = whole_rows(parts["rows"], token)
    sequences = np.array([index.sequences for index in indexes], np.int64)
    unlisted = [index for index in indexes if index.documents is None]
    if unlisted and (listed := [index for index in indexes if index.documents]):
        raise SchemaError(f"{listed[0].path} lists documents, but {unlisted[0].path} does not. Open them separately.")
    records = sequences if unlisted else np.array([index.documents for index in indexes], np.int64)

    def offsets(files: Mapping[str, Files]) -> Offsets:
        if not unlisted:
            return _DocumentStarts(files["offsets"], records, rows, sequences, token.itemsize).in_memory_if_small()
        starts_at = np.array([index.header_size for index in indexes], np.int64) + 4 * sequences
        return _SequenceStarts(files["offsets"], records, rows, starts_at, token.itemsize).in_memory_if_small()

    return indexed_table(probe, stream_schema(token), parts, rows, records, offsets)


def _check_ends(probe: Probe, indexes: Sequence[_MegatronIndex]) -> None:
    """Check the first and the last of the documents and sequences of all indexes, in one round of reads."""
    ranges = []
    for index in indexes:
        count = min(_SAMPLED, index.sequences)
        documents_at = _HEADER.size + 12 * index.sequences
        if index.documents is not None:
            ranges += [(index.path, documents_at, 8), (index.path, documents_at + 8 * index.documents, 8)]
        ranges += index.ranges(index.sequences - count, count) + index.ranges(0, count)
    replies = iter(probe.read(ranges))
    for index in indexes:
        if index.documents is not None and struct.unpack("<2q", next(replies) + next(replies)) != (0, index.sequences):
            raise damaged(index.path, "lists documents that do not cover its sequences")
        for first in (max(0, index.sequences - _SAMPLED), 0):
            index.check(first, next(replies), next(replies))


def _check_all_sequences(probe: Probe, paths: Sequence[str]) -> None:
    """Check every sequence. Opening checks only the sequences at the ends of each index."""
    for index in _indexes(probe, paths):
        for first in range(0, index.sequences, 2**20):
            index.check(first, *probe.read(index.ranges(first, min(2**20, index.sequences - first))))


class _SequenceStarts(IndexOffsets):
    """The starts of the sequences. The file leaves out the last entry, which is the total."""

    def __init__(self, files: Files, counts: Ints, totals: Ints, starts_at: Ints, itemsize: int) -> None:
        super().__init__(files, counts, totals)
        self._starts_at, self._itemsize = starts_at, itemsize

    def entries(self, shards: Ints, first: Ints, count: Ints | int) -> Plan[Ints]:
        at_end = first + count > self.counts[shards]
        stored = count - at_end.astype(np.int64)
        starts = yield from self.integers(shards, self._starts_at[shards] + 8 * first, stored)
        return np.insert(starts // self._itemsize, running_total(stored)[1:][at_end], self.totals[shards[at_end]])


class _DocumentStarts(IndexOffsets):
    """The starts of the documents. Each takes two reads: the document's first sequence, and that sequence's start."""

    def __init__(self, files: Files, counts: Ints, totals: Ints, sequences: Ints, itemsize: int) -> None:
        super().__init__(files, counts, totals)
        self._sequences, self._itemsize = sequences, itemsize

    def entries(self, shards: Ints, first: Ints, count: Ints | int) -> Plan[Ints]:
        sequences = self._sequences[shards]
        edges = running_total(np.full_like(shards, count))
        starts_at = _HEADER.size + 4 * sequences
        plans = [self.integers(shards, starts_at + 8 * (sequences + first), count)]
        if (sequences == self.counts[shards]).all():  # Then document n is most likely sequence n: save a round.
            plans.append(self.integers(shards, starts_at + 8 * first, count))
        numbers, *guessed = yield from together(plans)
        low, high = numbers[edges[:-1]], numbers[edges[1:] - 1]
        if guessed and np.array_equal(numbers, consecutive(first, count)):
            starts = guessed[0]
        else:
            self.refuse(shards, (low < 0) | (high > sequences))
            outside = (numbers < np.repeat(low, count)) | (numbers > np.repeat(high, count))
            self.refuse(np.repeat(shards, count), outside)
            between = yield from self.integers(shards, starts_at + 8 * low, high - low + 1)
            starts = between[numbers + np.repeat(running_total(high - low + 1)[:-1] - low, count)]
        entries: Ints = starts >> (self._itemsize.bit_length() - 1)
        if (high == sequences).any():  # The starts have no entry for the end: what was read is the next array's first.
            owner = np.repeat(shards, count)
            return np.where(numbers == self._sequences[owner], self.totals[owner], entries)
        return entries


MEGATRON = ForeignLayout(
    "megatron",
    _table,
    ".bin",
    sidecars=(".idx",),
    ignored=r"(_indexmap_\w+|-(document|sample|shuffle)_index)\.npy",  # Megatron's caches of samples.
    recognises=lambda probe, path, head: path.endswith(".bin") and probe.exist([_index_path(path)])[0],
    audit=_check_all_sequences,
)
