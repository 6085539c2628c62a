"""Streams whose loss mask lies in files of its own."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._support import Ints, running_total
from guideloom.filesystem._offsets import Pieces
from guideloom.filesystem._shards import FileSystemStream
from guideloom.io._plan import Plan, Ranges


class MaskedStream(FileSystemStream):
    """Reads the parts "rows" and "loss_mask" in one round, and interleaves them into the rows of the schema."""

    def fetch(self, pieces: Pieces) -> Plan[list[memoryview]]:
        view = (yield from self._interleaved(pieces)).view(np.uint8).data.toreadonly()
        edges = (running_total(pieces.lengths) * self.dtype.itemsize).tolist()
        return [view[start:end] for start, end in pairwise(edges)]

    def fetch_arrays(self, pieces: Pieces, dtype: np.dtype[Any]) -> Plan[list[NDArray[Any]]]:
        return [np.frombuffer(view, dtype) for view in (yield from self.fetch(pieces))]

    def windows(self, pieces: Pieces, length: int) -> Plan[NDArray[Any]]:
        count = int(pieces.reads[-1]) + 1 if len(pieces.reads) else 0
        return (yield from self._interleaved(pieces)).reshape(count, length)

    def _byte_offsets(self, shards: Ints, rows: Ints) -> Ints:
        raise NotImplementedError("No one file holds these rows, so every way to read them must be overridden here.")

    def _interleaved(self, pieces: Pieces) -> Plan[NDArray[Any]]:
        _, shards, starts, lengths = pieces
        token = self.dtype["tokens"]
        tokens, masks = yield [
            Ranges(self._files["rows"], shards, starts * token.itemsize, lengths * token.itemsize),
            Ranges(self._files["loss_mask"], shards, starts, lengths),
        ]
        rows = np.empty(lengths.sum(), self.dtype)
        rows["tokens"] = np.frombuffer(b"".join(tokens), token)
        rows["loss_mask"] = np.frombuffer(b"".join(masks), np.uint8)
        return rows
