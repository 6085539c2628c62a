"""Any source with random access, as the front ends read it: a view, a storage, or a user's own sequence."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from guideloom._support import Ints, checked_indices, whole_number
from guideloom.dataset._plain import DocumentDataset
from guideloom.dataset._samples import Samples, Trace
from guideloom.dataset._view import View, ViewReader
from guideloom.engine._checkpoint import fingerprint_of
from guideloom.engine._collate import stack
from guideloom.engine._identity import Identity
from guideloom.engine._stages import groups
from guideloom.io._plan import Plan, ready, run
from guideloom.shuffle._feistel import MAX_LENGTH
from guideloom.shuffle._order import InOrder, Order, Permutation
from guideloom.storage._storages import Storage

_GROUP = 256


def _read_one(source: Any, index: int) -> Any:
    try:
        return source[index]
    except Exception as error:
        error.add_note(f"While reading record {index} of the {type(source).__name__}.")
        raise


def _read_together(source: Any, indices: list[int]) -> list[Any]:
    try:
        found = source.__getitems__(indices)
    except Exception as error:
        error.add_note(f"While reading the records {indices} of the {type(source).__name__}.")
        raise
    if isinstance(found, Mapping) or len(samples := list(found)) != len(indices):
        raise ValueError(f"{type(source).__name__}.__getitems__ must give a list of one sample for each index.")
    return samples


class SequenceSamples(Samples):
    """A user's own sequence. Its samples may be costly or random, so it is read one step at a time."""

    description = "sequence"
    sample_bytes = 0
    divisible = False

    def __init__(self, sequence: Any) -> None:
        self._sequence, self.length, self.fingerprint = sequence, len(sequence), fingerprint_of(sequence)

    def _read(self, indices: Ints) -> list[Any]:
        if len(indices) and callable(getattr(self._sequence, "__getitems__", None)):
            return _read_together(self._sequence, indices.tolist())
        return [_read_one(self._sequence, index) for index in indices.tolist()]

    def items(self, indices: Ints) -> Plan[list[Any]]:
        return ready(self._read(indices))

    def batch(self, indices: Ints) -> Plan[Any]:
        return ready(stack(self._read(indices), like=None if len(indices) else self._read(np.zeros(1, np.int64))[0]))

    def trace(self, index: int) -> Plan[list[Trace]]:
        return ready([])

    def close(self) -> None:
        """Leave the sequence to its owner."""


def as_records(source: Any) -> Any:
    """Wrap what holds records, but does not give the n-th as `source[n]`. Leave all else as it is."""
    if isinstance(source, Storage):
        return DocumentDataset(source)
    if hasattr(source, "iloc"):  # pandas indexes by label.
        return source.to_dict("records") if source.ndim == 2 else source.tolist()
    return source


def samples_of(source: Any) -> Samples | None:
    reader = source._reader() if isinstance(source, View) else source
    return reader._opened if isinstance(reader, ViewReader) else None


def identity_of(source: Any) -> Identity:
    """Return what a checkpoint knows a source by."""
    return (samples_of(source) or SequenceSamples(source)).identity


def first_index(source: Any, epoch: int) -> int:
    """Say where an epoch's records begin: each epoch of a mix goes on where the last one stopped."""
    samples = samples_of(source)
    return epoch * samples.length if samples and samples.endless else 0


class _OwnOrder(InOrder):
    def _permutation(self, length: int, seed: int, epoch: int) -> Permutation:
        first = whole_number("epoch", epoch, 0, MAX_LENGTH // length - 1) * length
        return lambda positions: first + positions


def order_for(samples: Samples | None, wanted: Order) -> Order:
    """Return the order to read in. A mix keeps its own."""
    if samples and samples.endless:
        return _OwnOrder()
    if samples and samples.staged and not isinstance(wanted, InOrder):
        raise ValueError("Shuffling would undo the stages of the mix in this view. Pass shuffle=False.")
    return wanted


def read_records(source: Any, indices: Iterable[int]) -> Iterator[Any]:
    """Read records as they are asked for: in groups, where the source has a way to."""
    if samples := samples_of(source):
        limit = MAX_LENGTH if samples.endless else samples.length
        for group in groups(indices, min(_GROUP, samples.group_size)):
            yield from run(samples.items(checked_indices(np.array(group), limit)))
    elif callable(getattr(source, "__getitems__", None)):
        for group in groups(indices, _GROUP):
            yield from _read_together(source, group)
    else:
        for index in indices:
            yield _read_one(source, index)
