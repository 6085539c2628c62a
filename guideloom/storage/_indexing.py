"""Reading a storage's records by number or in turn: what `len`, indexing, iteration, `text` and `texts` do.

1. Each call reads one version of the dataset, which is the version that opening it during the call would give.
2. Indexing keeps the dataset open between calls, and opens it again only when its stamp changes (see `_changes`).
3. What is kept open is never closed, since another thread may be reading it. Its files go with the last reference.
4. What is kept open does not keep replaced files on the disk, as readers do. An iteration does, until it ends.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from guideloom._core import Ints, PerProcess, cut_evenly, running_total
from guideloom._io import Plan, ReadAhead, run
from guideloom.errors import GuideLoomError, ShardCorruptError
from guideloom.storage._changes import Watch, watch
from guideloom.storage._named_records import NamedRecord, indices_named
from guideloom.storage._spec import StorageSpec, no_boundaries
from guideloom.storage.reading import Decoder, Reads
from guideloom.storage.shards import Location
from guideloom.storage.shards.read import Extents, ShardTable

# Plans the values of some records, such as their samples or their texts. Each value is made when it is due.
ReadValues: TypeAlias = Callable[[Decoder, Reads], Plan[Iterator[Any]]]

_RECORDS_AT_ONCE = 4096
_BYTES_AT_ONCE = 2**22


def read_samples(decoder: Decoder, reads: Reads) -> Plan[Iterator[Any]]:
    """Read records as their format decodes them."""
    samples = yield from decoder.read(reads)
    return iter(samples.items(0, samples.count))


def iterate(spec: StorageSpec, read: ReadValues) -> Iterator[Any]:
    """Yield a value for each record, in bounded memory."""
    with closing(spec.open_decoder()) as decoder:
        _require_boundaries(decoder)
        yield from _values(decoder, range(decoder.source.num_records), read)


class StorageSize(NamedTuple):
    records: int
    rows: int


class _Opened(NamedTuple):
    decoder: Decoder
    watches: list[Watch]
    stamps: list[object]  # Taken before the decoder was opened.


class KeptOpen:
    """Keeps one storage's dataset open for indexing. A forked child and a pickle start with nothing open."""

    def __init__(self) -> None:
        self._opened: PerProcess[list[_Opened | None]] = PerProcess()

    def count(self, spec: StorageSpec) -> StorageSize:
        """Count the records and their rows. Counting alone keeps nothing open."""
        opened = self._slot()[0]
        if opened and _is_current(opened):
            return StorageSize(opened.decoder.source.num_records, opened.decoder.source.num_rows)
        with closing(spec.open_records()) as source:
            return StorageSize(source.num_records, source.num_rows)

    def get(self, spec: StorageSpec, key: Any, read: ReadValues) -> Any:
        """Return the value of the record that a number, a hit or a trace names. A slice gives a list of values."""
        key = key if isinstance(key, slice) else _checked_key(key)
        slot = self._slot()
        opened = slot[0]
        if opened is None or not _is_current(opened):
            slot[0] = None  # If opening fails, the old files are let go all the same.
            opened = slot[0] = _open(spec)
        try:
            return _get(opened.decoder, key, read)
        except (ShardCorruptError, OSError):
            if _is_current(opened):
                raise
        with closing(spec.open_decoder()) as decoder:  # The shard was replaced during the read.
            return _get(decoder, key, read)

    def _slot(self) -> list[_Opened | None]:
        return self._opened.get(lambda: [None])


def _open(spec: StorageSpec) -> _Opened:
    table = spec.read_table() if spec.is_foreign else None
    while True:
        watches = _watches(spec, table)
        stamps = _stamps([each.stamp_before_opening for each in watches])
        decoder = spec.open_decoder()
        if table is not None or decoder.shards.table.layout == "guideloom":
            break
        table = decoder.shards.table  # The directory is another tool's after all, so its files need watching.
    decoder.shards.unpin()
    return _Opened(decoder, _watches(spec, decoder.shards.table), stamps)


def _watches(spec: StorageSpec, table: ShardTable | None) -> list[Watch]:
    watches = [watch(spec.location, spec.backend, table)]
    if spec.chosen is not None and isinstance(spec.chosen.records, Location):
        watches.append(watch(spec.chosen.records, None))
    return watches


def _stamps(takers: list[Callable[[], object]]) -> list[object]:
    with suppress(GuideLoomError, OSError):  # Opening the dataset then gives the error that explains it.
        return [take() for take in takers]
    return [None]


def _is_current(opened: _Opened) -> bool:
    return None not in opened.stamps and _stamps([each.stamp for each in opened.watches]) == opened.stamps


def _checked_key(key: Any) -> int | NamedRecord:
    if not isinstance(key, bool | np.bool_) and not getattr(key, "ndim", 0):
        with suppress(TypeError):
            return operator.index(key)
    if isinstance(key, NamedRecord):
        return key
    way_out = "For a column, use column(name)." if isinstance(key, str) else "For several records, use take(records)."
    raise TypeError(f"A record's number must be an integer or a slice, not {type(key).__name__}. {way_out}")


def _get(decoder: Decoder, key: int | slice | NamedRecord, read: ReadValues) -> Any:
    _require_boundaries(decoder)
    count = decoder.source.num_records
    if isinstance(key, slice):
        return list(_values(decoder, range(count)[key], read))
    if not isinstance(key, int):
        key = int(indices_named([key], decoder.path, decoder.source)[0])
    if not -count <= key < count:
        raise IndexError(f"Index {key:,} is out of range for a length of {count:,}.")
    numbers = np.array([key % count])
    extents = run(decoder.source.records(numbers))
    return next(run(read(decoder, Reads(extents, records=numbers))))


def _values(decoder: Decoder, numbers: range, read: ReadValues) -> Iterator[Any]:
    for values in ReadAhead(read(decoder, reads) for reads in _batches(decoder, numbers)):
        yield from values


def _batches(decoder: Decoder, numbers: range) -> Iterator[Reads]:
    """Find records, and group them by their true sizes, so that no batch is much larger than its largest record."""
    for first in range(0, len(numbers), _RECORDS_AT_ONCE):
        some = numbers[first : first + _RECORDS_AT_ONCE]
        records: Ints = np.fromiter(some, np.int64, len(some))
        found = run(decoder.source.records(records))
        edges = cut_evenly(running_total(found.lengths) * decoder.dtype.itemsize, _BYTES_AT_ONCE)
        for start, stop in pairwise(edges.tolist()):
            own = slice(start, stop)
            extents = Extents(np.arange(stop - start), found.shards[own], found.starts[own], found.lengths[own])
            yield Reads(extents, records=records[own])


def _require_boundaries(decoder: Decoder) -> None:
    if not decoder.shards.table.has_boundaries:
        raise no_boundaries(decoder.path, "so it has no records to read")
