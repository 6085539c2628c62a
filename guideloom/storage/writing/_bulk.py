"""Writing many records at once, which saves Python's overhead for each small record.

`encode_together` is only a shortcut. It leaves any unusual or wrong record to `_encoding`, which has all the rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, compress
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints, running_total
from guideloom.storage.formats import StreamNumpyFormat, StreamSpanFormat, encode_metadata, join_fields
from guideloom.storage.writing._encoding import Encoded

_MEAN_ROWS = 8192  # Records longer than this gain nothing from being joined.


@dataclass(frozen=True)
class JoinedRecords:
    """Records for a `StreamNumpyFormat` whose rows lie in one array already. `Writer.extend` takes them as they are."""

    rows: NDArray[Any]
    lengths: Ints

    def __len__(self) -> int:
        return len(self.lengths)

    def where(self, chosen: NDArray[np.bool_]) -> "JoinedRecords":
        return self if chosen.all() else JoinedRecords(self.rows[chosen.repeat(self.lengths)], self.lengths[chosen])


@dataclass(frozen=True)
class EncodedRecords:
    """Records that `StorageSpec.encode` has encoded one by one. `Writer.extend` takes them as they are."""

    records: list[Encoded]
    lengths: Ints

    def __len__(self) -> int:
        return len(self.lengths)

    def where(self, chosen: NDArray[np.bool_]) -> "EncodedRecords":
        return EncodedRecords(list(compress(self.records, chosen.tolist())), self.lengths[chosen])


def encode_together(storage_format: Any, records: Sequence[Any]) -> Encoded | None:
    """Encode all the records, or return None if they must go one by one."""
    with_spans = type(storage_format) is StreamSpanFormat
    if not with_spans and type(storage_format) is not StreamNumpyFormat:
        return None
    try:
        rows, lengths = _rows(records, storage_format.stream_dtype, extra_keys=1 if with_spans else 0)
        spans, payloads = _spans(records, lengths) if with_spans else ([], [])
    except (ValueError, TypeError, KeyError):
        return None
    return rows, lengths, spans, payloads


def _expect(usual: bool) -> None:
    """Give up the shortcut unless the records are as usual."""
    if not usual:
        raise ValueError


def _rows(records: Sequence[Any], dtype: np.dtype[Any], extra_keys: int) -> tuple[Any, list[int]]:
    names = dtype.names or ()
    _expect(bool(names) and {*map(type, records)} == {dict} and {*map(len, records)} == {len(names) + extra_keys})
    fields = {}
    lengths = list(map(len, map(itemgetter(names[0]), records)))
    _expect(sum(lengths) < _MEAN_ROWS * len(records))
    for name in names:
        columns = list(map(itemgetter(name), records))
        _expect({*map(type, columns)} == {np.ndarray} and list(map(len, columns)) == lengths)
        fields[name] = np.concatenate(columns, casting="no")
    return join_fields(fields, dtype), lengths


def _spans(records: Sequence[Any], lengths: list[int]) -> tuple[list[int], list[Any]]:
    lists = [record["spans"] for record in records]
    _expect({*map(type, lists)} == {list})
    spans, metadata = zip(*chain.from_iterable(lists), strict=True)
    _expect({*map(type, spans)} == {int} and 0 <= min(spans) <= max(spans) <= max(lengths))
    _expect(np.array_equal(running_total(spans)[running_total(list(map(len, lists)))], running_total(lengths)))
    return list(spans), encode_metadata(metadata)
