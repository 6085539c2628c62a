"""Hits and traces in the place of indices. Their `record` counts in the dataset, and a selection's indices do not."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from guideloom._core import Ints, checked_indices
from guideloom._io import run
from guideloom.errors import SelectionError
from guideloom.storage.shards.read import RecordSource


@runtime_checkable
class NamedRecord(Protocol):
    """A `Hit` or a `Trace`."""

    @property
    def path(self) -> str: ...
    @property
    def record(self) -> int: ...
    @property
    def fingerprint(self) -> str | None: ...


def refuse_outdated(named: NamedRecord, source: RecordSource) -> None:
    """Refuse a hit or a trace from before its dataset changed, since its number may now be another document's."""
    if named.fingerprint not in (None, source.shards.table.fingerprint):
        raise SelectionError(
            f"{named.path} has changed since document {named.record} was found in it. Find or trace it again."
        )


def indices_named(named: Sequence[NamedRecord], path: str, source: RecordSource) -> Ints:
    """Return the first index of each distinct record among the open records of the dataset at `path`."""
    if other := next((each for each in named if each.path != path), None):
        raise ValueError(
            f"Document {other.record} is in {other.path}, but this storage reads {path}. Ask open_storage(hit.path)."
        )
    for each in named:
        refuse_outdated(each, source)
    records = checked_indices(list(dict.fromkeys(each.record for each in named)), source.shards.num_records)
    chosen = run(source.chosen())
    if chosen is None:
        return records
    if (absent := records[~np.isin(records, chosen)]).size:
        raise ValueError(f"Document {absent[0]} of {path} is not in this selection. Ask open_storage(hit.path).")
    indices = chosen.argsort(kind="stable")
    return indices[chosen.searchsorted(records, sorter=indices)]
