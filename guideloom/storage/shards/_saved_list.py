"""A selection on disk. It is a dataset of one shard, so it is committed, checked, mapped and cached like any other.

Its rows are int64, in two records: the list's entries, and then an index which names the entry that holds every
`stride`th row of the selection. Its attributes are a `Header`. docs/format.md specifies all three.
"""

from contextlib import suppress
from typing import Annotated

import msgspec
import numpy as np

from guideloom._core import Ints, running_total
from guideloom._io import Plan, run
from guideloom.errors import ManifestError, SchemaError, ShardExistsError, UnfinishedError
from guideloom.storage.shards._catalog import Field, Schema
from guideloom.storage.shards._claim import in_turn, refuse_file, refuse_guideloom1
from guideloom.storage.shards._directory import Directory
from guideloom.storage.shards._links import Link
from guideloom.storage.shards._location import Location
from guideloom.storage.shards._manifest import read_record, seal
from guideloom.storage.shards._rows import Extents
from guideloom.storage.shards._selected import Entries, ListFacts, RecordList
from guideloom.storage.shards._shards import Shards
from guideloom.storage.shards._writer import ShardWriter

SELECTION = "selection"  # The format that its schema names.
_WIDTH = len(Entries._fields)
_AT_ONCE = 2**18


class Header(msgspec.Struct, frozen=True):
    """How to open the dataset that a selection chooses from, and what it chose."""

    dataset: Link
    columns: Link | None
    layout: str | None
    dtype: str | tuple[Field, ...] | None
    made_by: str  # For people to read.
    facts: ListFacts
    stride: Annotated[int, msgspec.Meta(ge=1)]


def stride_for(facts: ListFacts) -> int:
    """Give the index an entry for about every two records."""
    return max(1, 2 * facts.rows // facts.records)


def header_of(schema: Schema, path: str) -> Header:
    if schema.format != SELECTION:
        raise SchemaError(f"{path} is no longer a selection. Open it again.")
    try:
        return msgspec.convert(schema.attributes, Header)
    except msgspec.ValidationError as error:
        raise ManifestError(f"{path} is not a selection that this release can read: {error}.") from None


def refuse_selection(schema: Schema, path: str) -> None:
    """Stop a job that would take a selection's list for its data."""
    if schema.format == SELECTION:
        raise SchemaError(
            f"{path} is a selection, which holds no records of its own. Open it with open_storage, or make a dataset "
            "of it with `guideloom select --copy`."
        )


class SavedList(RecordList):
    def __init__(self, shards: Shards, path: str) -> None:
        header = header_of(shards.table.schema, path)
        self._shards, self._stride, self.facts, self.is_remote = shards, header.stride, header.facts, shards.is_remote

    def _read(self, starts: Ints, counts: Ints) -> Plan[Ints]:
        extents = Extents(np.arange(len(starts)), np.zeros_like(starts), starts, counts)
        return (yield from self._shards.rows.read_runs(extents)).joined("<i8")

    def entries(self, first: Ints, count: Ints) -> Plan[Entries]:
        return Entries(*(yield from self._read(_WIDTH * first, _WIDTH * count)).reshape(-1, _WIDTH).T)

    def all_entries(self) -> Plan[Entries]:
        return self.entries(np.array([0]), np.array([self.facts.records + 1]))

    def bracket(self, starts: Ints, ends: Ints) -> Plan[tuple[Ints, Ints]]:
        slots = starts // self._stride
        widths = -(-ends // self._stride) - slots + 1
        found, edges = (yield from self._read(_WIDTH * (self.facts.records + 1) + slots, widths)), running_total(widths)
        first, last = found[edges[:-1]], found[edges[1:] - 1]
        return first, last - first + 2

    def close(self) -> None:
        self._shards.close()


def save_list(records: RecordList, header: Header, target: Location, overwrite: bool) -> None:
    """Write a selection, unless it is there and leads to the same place. Only another selection is ever replaced."""
    refuse_file(target)
    refuse_guideloom1(target)
    directory = target.directory()
    there = _saved_header(directory)
    if there is not None and not overwrite and there.facts != header.facts:
        raise ShardExistsError(
            f"{target.path} holds a selection of other records ({there.made_by[:200]}). Save to a new directory, or "
            "give --overwrite."
        )
    try:
        if there is None or overwrite:
            _write(run(records.all_entries()), header, directory, overwrite)
        elif not _is_same(there, header):
            with in_turn(target):  # Otherwise a late rank would rewrite what an early one is about to open.
                if _saved_header(directory) == there:
                    _write(run(records.all_entries()), header, directory, overwrite=True)
            _refuse_other(directory, header)
    except ShardExistsError:  # Many processes may save one selection at once.
        _refuse_other(directory, header)
    with suppress(UnfinishedError):  # One of those is still at work, and seals it after us.
        seal(directory)


def _refuse_other(directory: Directory, header: Header) -> None:
    if (there := _saved_header(directory)) is None or not _is_same(there, header):
        raise ShardExistsError(
            f"Another selection has just been saved to {directory.path}. Give each its own directory."
        )


def _is_same(saved: Header, new: Header) -> bool:
    """Say whether two selections choose the same records from the same place, whatever chose them."""
    places = [
        (_first_place(each.dataset), _first_place(each.columns), each.layout, each.dtype) for each in (saved, new)
    ]
    return saved.facts == new.facts and places[0] == places[1]


def _first_place(link: Link | None) -> str | None:
    return None if link is None else link.relative or link.absolute


def _saved_header(directory: Directory) -> Header | None:
    record = read_record(directory, 0)
    if directory.shard_entries(1) or (record and record.schema.format != SELECTION):
        raise ShardExistsError(f"{directory.path} holds a dataset. Save the selection to a new directory.")
    return None if record is None else header_of(record.schema, directory.path)


def _write(entries: Entries, header: Header, directory: Directory, overwrite: bool) -> None:
    facts, attributes = header.facts, msgspec.json.decode(msgspec.json.encode(header))
    writer = ShardWriter(directory, Schema("stream", "<i8", SELECTION, attributes), overwrite=overwrite)
    try:
        for first in range(0, facts.records + 1, _AT_ONCE):
            rows = np.stack([column[first : first + _AT_ONCE] for column in entries], axis=1, dtype="<i8")
            writer.add(0, rows.ravel(), [])
        indexed_rows = np.arange(0, facts.rows + header.stride, header.stride)
        index = np.minimum(entries.starts.searchsorted(indexed_rows, "right"), facts.records) - 1
        writer.add(0, index.astype("<i8"), [_WIDTH * (facts.records + 1), len(index)])
        writer.commit(0)
    finally:
        writer.abandon()
