"""The spans of many windows, kept as they were read until a step's share is asked for.

Decoding them all at once would leave thousands of objects for the garbage collector to walk, again and again.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._support import Ints, running_total
from guideloom.engine._collate import Deferred
from guideloom.filesystem._offsets import Overlaps
from guideloom.storage_format import StreamSpanFormat


def span_columns(spans: Overlaps, payloads: bytes, sizes: Ints, count: int, length: int) -> dict[str, Deferred]:
    """Give `span_index` and `spans` for `count` windows. `payloads` holds each span's, of these `sizes`, end to end."""
    firsts, edges = spans.reads.searchsorted(np.arange(count + 1)), running_total(sizes)
    numbers = (np.arange(len(spans.reads)) - firsts[spans.reads]).astype(np.int32)

    def index(start: int, stop: int) -> NDArray[np.int32]:
        own = slice(firsts[start], firsts[stop])
        return numbers[own].repeat(spans.lengths[own]).reshape(stop - start, length)

    def metadata(start: int, stop: int) -> list[list[Any]]:
        first, last = firsts[start], firsts[stop]
        values = StreamSpanFormat._joined_metadata(payloads, edges[first : last + 1], spans.shards[first:last])
        return [values[begin:end] for begin, end in pairwise((firsts[start : stop + 1] - first).tolist())]

    return {"span_index": Deferred(count, index), "spans": Deferred(count, metadata)}
