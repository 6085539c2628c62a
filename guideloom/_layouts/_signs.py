"""Catching a signed `dtype` on files of unsigned tokens, which do not say what they hold.

No token is negative, so a negative value shows that the dtype is wrong. Opening looks at some pages of each file. A
narrow type can be wrong for a few rare tokens only, so there every read is checked too.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._layouts._assemble import DType, sampled_places
from guideloom._layouts._probe import Probe
from guideloom._shards import Extents, RowReader, ShardTable, plain_rows
from guideloom.errors import SchemaError
from guideloom.io import Buffers, Files, Plan

_NARROW = 2  # Bytes.
_IGNORED_LABEL = -100  # Wider types may hold markers down to this one.


def check_sign(path: str, tokens: NDArray[Any]) -> None:
    dtype = tokens.dtype
    if (lowest := int(tokens.min(initial=0))) < (0 if dtype.itemsize <= _NARROW else _IGNORED_LABEL):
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
        self._rows, self._path, self._dtype = plain_rows(table, files), files["rows"].path, table.schema.dtype["tokens"]

    def read(self, extents: Extents, width: int | None = None) -> Plan[Buffers]:
        rows = yield from self._rows.read(extents, width)
        tokens = rows.joined(self._dtype)
        if tokens.min(initial=0) < 0:
            run = extents.lengths.cumsum().searchsorted(tokens.argmin(), "right")
            check_sign(self._path(int(extents.shards[run])), tokens)
        return rows
