"""Reading many records once, in bounded memory, to decide something about each before a run starts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints, running_total
from guideloom._io import run
from guideloom.storage.shards.read import Extents, RecordSource

_RECORDS_AT_ONCE = 2**16
_BYTES_AT_ONCE = 2**24


def rows_of_records(source: RecordSource, records: Ints, most_rows: int | None = None) -> Iterator[NDArray[Any]]:
    """Yield the rows of each of these records, or only its first `most_rows`."""
    dtype = source.shards.dtype
    for first in range(0, len(records), _RECORDS_AT_ONCE):
        found = run(source.records(records[first : first + _RECORDS_AT_ONCE]))
        lengths = found.lengths if most_rows is None else np.minimum(found.lengths, most_rows)
        group_numbers = running_total(lengths)[:-1] * dtype.itemsize // _BYTES_AT_ONCE
        for group in np.split(np.arange(len(lengths)), np.diff(group_numbers).nonzero()[0] + 1):
            extents = Extents(np.arange(len(group)), found.shards[group], found.starts[group], lengths[group])
            rows = run(source.shards.rows.read(extents)).joined(dtype)
            yield from np.split(rows, lengths[group].cumsum()[:-1])
