"""Streams whose loss mask lies in files of its own."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from guideloom._shards import Extents, FileRows, RowReader, ShardTable
from guideloom._util import running_total
from guideloom.io import Blocks, Buffers, Files, Plan, both


class MaskedRows(RowReader):
    """Reads the parts "rows" and "loss_mask" in one round, and interleaves them into the rows of the schema."""

    def __init__(self, table: ShardTable, files: Mapping[str, Files]) -> None:
        self._dtype = table.schema.dtype
        self._tokens = FileRows(files["rows"], self._dtype["tokens"].itemsize)
        self._masks = FileRows(files["loss_mask"], 1)

    def read(self, extents: Extents, width: int | None = None) -> Plan[Buffers]:
        tokens, masks = yield from both(self._tokens.read(extents, width), self._masks.read(extents, width))
        rows = np.empty(extents.lengths.sum(), self._dtype)
        rows["tokens"], rows["loss_mask"] = tokens.joined(self._dtype["tokens"]), masks.joined()
        if width:
            return Blocks.of(rows.reshape(-1, width))
        view = rows.view(np.uint8).data.toreadonly()
        edges = running_total(extents.lengths)[extents.edges()] * self._dtype.itemsize
        return Buffers([view[start:end] for start, end in pairwise(edges.tolist())])
