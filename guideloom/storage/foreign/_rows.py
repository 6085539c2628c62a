"""Rows that need more than a plain read: a loss mask in files of its own, or a check for a wrongly signed `dtype`.

No token is negative, so a negative value shows that the dtype is wrong. Opening looks at some pages of each file. A
narrow type can be wrong for a few rare tokens only, so there every read is checked too.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._core.kernels import IGNORED
from guideloom._io import Buffers, Files, JoinedBuffers, Plan, both
from guideloom.errors import SchemaError
from guideloom.storage.foreign._assemble import DType, sampled_places
from guideloom.storage.foreign._probe import Probe
from guideloom.storage.shards import Extents, FileRows, RowReader, ShardTable

_NARROW = 2  # Bytes. Wider types may hold markers, down to the ignored label.


class MaskedRows(RowReader):
    """Reads the parts "rows" and "loss_mask" in one round, and interleaves them into the rows of the schema."""

    def __init__(self, table: ShardTable, files: Mapping[str, Files]) -> None:
        self._dtype = table.schema.dtype
        self._tokens = FileRows(files["rows"], self._dtype["tokens"].itemsize)
        self._masks = FileRows(files["loss_mask"], 1)

    def read_runs(self, extents: Extents) -> Plan[Buffers]:
        tokens, masks = yield from both(self._tokens.read_runs(extents), self._masks.read_runs(extents))
        rows = np.empty(extents.lengths.sum(), self._dtype)
        rows["tokens"], rows["loss_mask"] = tokens.joined(self._dtype["tokens"]), masks.joined()
        return JoinedBuffers(rows.view(np.uint8), extents.lengths * self._dtype.itemsize)


def check_sign(path: str, tokens: NDArray[Any]) -> None:
    dtype = tokens.dtype
    if (lowest := int(tokens.min(initial=0))) < (0 if dtype.itemsize <= _NARROW else IGNORED):
        likely = f"'u{dtype.name}'" if dtype.itemsize <= _NARROW else "a narrower one, such as 'uint16'"
        raise SchemaError(
            f"With the dtype {dtype.name}, {path} holds the token {lowest:,}. Its dtype is most likely {likely}. "
            f"If negative values are meant, give the field with it: dtype=[('tokens', '{dtype.name}')]."
        )


def with_checked_signs(probe: Probe, table: ShardTable, dtype: DType) -> ShardTable:
    """Check a table whose tokens have a signed type on the user's word alone."""
    places = sampled_places(table.parts["rows"])
    for (path, start), page in zip(places, probe.pages(places), strict=True):
        aligned = page[-start % dtype.itemsize :]
        check_sign(path, np.frombuffer(aligned, dtype, len(aligned) // dtype.itemsize))
    is_narrow = dtype.itemsize <= _NARROW and "loss_mask" not in table.parts
    return table._replace(row_reader=_SignCheckedRows) if is_narrow else table


class _SignCheckedRows(RowReader):
    """Checks the tokens of every read."""

    def __init__(self, table: ShardTable, files: Mapping[str, Files]) -> None:
        self._path, self._dtype = files["rows"].path, table.schema.dtype["tokens"]
        self._rows = FileRows(files["rows"], self._dtype.itemsize)

    def read_runs(self, extents: Extents) -> Plan[Buffers]:
        rows = yield from self._rows.read_runs(extents)
        tokens = rows.joined(self._dtype)
        if tokens.min(initial=0) < 0:
            run = extents.lengths.cumsum().searchsorted(tokens.argmin(), "right")
            check_sign(self._path(int(extents.shards[run])), tokens)
        return rows
