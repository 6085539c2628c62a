"""Reading a long run of rows in bounded memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._io import Plan, ReadAhead
from guideloom.storage.shards.read import AllRecords, Shards

_CHUNK_BYTES = 8 * 2**20


def rows_between(shards: Shards, start: int, end: int) -> Iterator[NDArray[Any]]:
    """Yield the rows from `start` to `end` in chunks. Later chunks are read ahead."""
    step = max(1, _CHUNK_BYTES // shards.dtype.itemsize)

    def read(first: int) -> Plan[NDArray[Any]]:
        extents = yield from AllRecords(shards).extents(np.array([first]), min(step, end - first))
        return (yield from shards.rows.read(extents)).arrays(shards.dtype, 0, 1)[0]

    return ReadAhead(map(read, range(start, end, step)))
