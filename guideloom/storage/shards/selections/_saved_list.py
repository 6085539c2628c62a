"""A selection on disk. It is a dataset of one shard, so it is committed, checked, mapped and cached like any other.

Its rows are int64, in two records: the list's entries, and then an index which names the entry that holds every
`stride`th row of the selection. Its attributes are a `SelectionHeader`. docs/format.md specifies all of this.
"""

from contextlib import suppress
from typing import Annotated

import msgspec
import numpy as np

from guideloom._core import Ints, running_total
from guideloom._io import Plan, run
from guideloom.errors import ManifestError, SchemaError, ShardExistsError, UnfinishedError
from guideloom.storage.shards._links import Link
from guideloom.storage.shards._location import Location
from guideloom.storage.shards._schema import SELECTION, RowField, Schema
from guideloom.storage.shards.directory import Directory, read_commit_record, seal
from guideloom.storage.shards.read import Extents, Shards
from guideloom.storage.shards.selections._record_list import ListEntries, ListFacts, RecordList
from guideloom.storage.shards.write import ShardWriter, in_turn, refuse_file, refuse_guideloom1

_WIDTH = len(ListEntries._fields)
_ENTRIES_AT_ONCE = 2**18


class SelectionHeader(msgspec.Struct, frozen=True):
    """How to open the dataset that a selection chooses from, and what the selection chose."""

    dataset: Link
    columns: Link | None
    layout: str | None
    dtype: str | tuple[RowField, ...] | None
    made_by: str  # For people to read.
    facts: ListFacts
    stride: Annotated[int, msgspec.Meta(ge=1)]  # Rows of the selection for each entry of the index.


def stride_for(facts: ListFacts) -> int:
    """Return the stride that gives the index an entry for about every two records."""
    return max(1, 2 * facts.rows // facts.records)


def header_of(schema: Schema, path: str) -> SelectionHeader:
    """Return the header of the saved selection that has this schema. Errors name `path`."""
    if schema.format != SELECTION:
        raise SchemaError(f"{path} is no longer a selection. Open it again.")
    try:
        return msgspec.convert(schema.attributes, SelectionHeader)
    except msgspec.ValidationError as error:
        raise ManifestError(f"{path} is not a selection that this release can read: {error}.") from None


class SavedList(RecordList):
    """The list of a saved selection, read from the selection's own shard. Closing the list closes that shard."""

    def __init__(self, shards: Shards, path: str) -> None:
        header = header_of(shards.table.schema, path)
        self.facts = header.facts
        self.is_remote = shards.is_remote
        self._shards = shards
        self._stride = header.stride

    def _read(self, starts: Ints, counts: Ints) -> Plan[Ints]:
        extents = Extents(np.arange(len(starts)), np.zeros_like(starts), starts, counts)
        return (yield from self._shards.rows.read_runs(extents)).joined("<i8")

    def entries(self, first: Ints, count: Ints) -> Plan[ListEntries]:
        values = yield from self._read(_WIDTH * first, _WIDTH * count)
        return ListEntries(*values.reshape(-1, _WIDTH).T)

    def all_entries(self) -> Plan[ListEntries]:
        return self.entries(np.array([0]), np.array([self.facts.records + 1]))

    def bracket(self, starts: Ints, ends: Ints) -> Plan[tuple[Ints, Ints]]:
        slots = starts // self._stride
        widths = -(-ends // self._stride) - slots + 1
        index_start = _WIDTH * (self.facts.records + 1)
        found = yield from self._read(index_start + slots, widths)
        edges = running_total(widths)
        first, last = found[edges[:-1]], found[edges[1:] - 1]
        return first, last - first + 2

    def close(self) -> None:
        self._shards.close()


def save_list(records: RecordList, header: SelectionHeader, target: Location, overwrite: bool) -> None:
    """Save a selection, unless the same one is there already. A dataset is never replaced, even with `overwrite`."""
    refuse_file(target)
    refuse_guideloom1(target)
    directory = target.directory()
    saved = _saved_header(directory)
    if saved is not None and not overwrite and saved.facts != header.facts:
        raise ShardExistsError(
            f"{target.path} holds a selection of other records ({saved.made_by[:200]}). Save to a new directory, or "
            "give --overwrite."
        )
    try:
        if saved is None or overwrite:
            _write(run(records.all_entries()), header, directory, overwrite)
        elif not _is_same(saved, header):
            with in_turn(target):  # Otherwise a late rank would rewrite what an early one is about to open.
                if _saved_header(directory) == saved:
                    _write(run(records.all_entries()), header, directory, overwrite=True)
            _refuse_other(directory, header)
    except ShardExistsError:  # Many processes may save one selection at once.
        _refuse_other(directory, header)
    with suppress(UnfinishedError):  # Another such process is still writing, and will seal it.
        seal(directory)


def _refuse_other(directory: Directory, header: SelectionHeader) -> None:
    """Raise unless the selection in the directory is this one."""
    saved = _saved_header(directory)
    if saved is None or not _is_same(saved, header):
        raise ShardExistsError(
            f"Another selection has just been saved to {directory.path}. Give each its own directory."
        )


def _is_same(saved: SelectionHeader, new: SelectionHeader) -> bool:
    """Say whether two selections choose the same records from the same place, whatever chose them."""
    places = [
        (_first_place(each.dataset), _first_place(each.columns), each.layout, each.dtype) for each in (saved, new)
    ]
    return saved.facts == new.facts and places[0] == places[1]


def _first_place(link: Link | None) -> str | None:
    return None if link is None else link.relative or link.absolute


def _saved_header(directory: Directory) -> SelectionHeader | None:
    """Return the header of the selection in a directory, if there is one. Raises if a dataset is there."""
    record = read_commit_record(directory, 0)
    if directory.shard_entries(1) or (record and record.schema.format != SELECTION):
        raise ShardExistsError(f"{directory.path} holds a dataset. Save the selection to a new directory.")
    return None if record is None else header_of(record.schema, directory.path)


def _write(entries: ListEntries, header: SelectionHeader, directory: Directory, overwrite: bool) -> None:
    facts = header.facts
    attributes = msgspec.json.decode(msgspec.json.encode(header))
    writer = ShardWriter(directory, Schema("stream", "<i8", SELECTION, attributes), overwrite=overwrite)
    try:
        for first in range(0, facts.records + 1, _ENTRIES_AT_ONCE):
            rows = np.stack([column[first : first + _ENTRIES_AT_ONCE] for column in entries], axis=1, dtype="<i8")
            writer.add(0, rows.ravel(), [])
        indexed_rows = np.arange(0, facts.rows + header.stride, header.stride)
        index = np.minimum(entries.starts.searchsorted(indexed_rows, "right"), facts.records) - 1
        writer.add(0, index.astype("<i8"), [_WIDTH * (facts.records + 1), len(index)])
        writer.commit(0)
    finally:
        writer.abandon()
