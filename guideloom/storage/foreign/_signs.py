"""Noticing a signed `dtype` that was given for unsigned tokens.

No token is negative, so a negative value shows that the dtype is wrong. Opening looks at some pages of each file. A
narrow type can be wrong for only a few rare tokens, so with such a type every read is checked too.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._core.kernels import IGNORED
from guideloom._io import Buffers, Files, Plan
from guideloom.errors import SchemaError
from guideloom.storage.foreign._probe import Probe
from guideloom.storage.foreign._tables import sampled_places
from guideloom.storage.shards.read import Extents, FileRows, RowReader, ShardTable

_NARROW = 2  # Bytes. Wider types may hold markers, down to the ignored label.


def check_sign(path: str, tokens: NDArray[Any]) -> None:
    """Raise if any of these tokens is negative."""
    dtype = tokens.dtype
    lowest = int(tokens.min(initial=0))
    if lowest < (0 if dtype.itemsize <= _NARROW else IGNORED):
        likely = f"'u{dtype.name}'" if dtype.itemsize <= _NARROW else "a narrower one, such as 'uint16'"
        raise SchemaError(
            f"With the dtype {dtype.name}, {path} holds the token {lowest:,}. Its dtype is most likely {likely}. "
            f"If negative values are meant, give the field with it: dtype=[('tokens', '{dtype.name}')]."
        )


def with_checked_signs(probe: Probe, table: ShardTable, dtype: np.dtype[Any]) -> ShardTable:
    """Check some pages of files for which the user gave a signed dtype. Return a table that goes on checking reads."""
    places = sampled_places(table.parts["rows"])
    for (path, start), page in zip(places, probe.pages(places), strict=True):
        aligned = page[-start % dtype.itemsize :]
        check_sign(path, np.frombuffer(aligned, dtype, len(aligned) // dtype.itemsize))
    is_narrow = dtype.itemsize <= _NARROW and "loss_mask" not in table.parts
    return table._replace(row_reader=_SignCheckedRows) if is_narrow else table


class _SignCheckedRows(RowReader):
    """Checks the tokens of every read."""

    def __init__(self, table: ShardTable, files: Mapping[str, Files]) -> None:
        self._path = files["rows"].path
        self._dtype = table.schema.dtype["tokens"]
        self._rows = FileRows(files["rows"], self._dtype.itemsize)

    def read_runs(self, extents: Extents) -> Plan[Buffers]:
        rows = yield from self._rows.read_runs(extents)
        tokens = rows.joined(self._dtype)
        if tokens.min(initial=0) < 0:
            run = extents.lengths.cumsum().searchsorted(tokens.argmin(), "right")
            check_sign(self._path(int(extents.shards[run])), tokens)
        return rows
