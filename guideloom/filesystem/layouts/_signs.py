"""Catching a signed `dtype` on files of unsigned tokens, which do not say what they hold.

No token is negative, so a negative value shows that the dtype is wrong. Opening looks at some pages of each file. A
narrow type can be wrong for a few rare tokens only, so there every read is checked too.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom.errors import SchemaError
from guideloom.filesystem._offsets import Pieces
from guideloom.filesystem._shards import FileSystemStream
from guideloom.filesystem._table import ShardTable
from guideloom.filesystem.layouts._assemble import DType, sampled_places
from guideloom.filesystem.layouts._probe import Probe
from guideloom.io._plan import Plan
from guideloom.storage_format._rows import copy_fields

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
    return table._replace(checks_signs=dtype.itemsize <= _NARROW)


class SignCheckedStream(FileSystemStream):
    """Checks the tokens of every read."""

    def fetch(self, pieces: Pieces) -> Plan[list[memoryview]]:
        views = yield from super().fetch(pieces)
        for shard, view in zip(pieces.shards.tolist(), views, strict=True):
            check_sign(self.table.parts["rows"].path(shard), np.frombuffer(view, self.dtype["tokens"]))
        return views

    def fetch_arrays(self, pieces: Pieces, dtype: np.dtype[Any]) -> Plan[list[NDArray[Any]]]:
        return [np.frombuffer(view, dtype) for view in (yield from self.fetch(pieces))]

    def windows(self, pieces: Pieces, length: int) -> Plan[NDArray[Any]]:
        rows = yield from super().windows(pieces, length)
        if rows["tokens"].min(initial=0) < 0:
            yield from self.fetch(pieces)  # Raises, and names the file.
        return rows

    def pending_windows(self, pieces: Pieces, length: int) -> Plan[Any]:
        return copy_fields((yield from self.windows(pieces, length)))
