"""NumPy's .npy files. The shape (rows,) has no boundaries, and (records, rows, ...) has records of one length."""

import io
import math
import tokenize
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from guideloom._core import as_dtype
from guideloom.errors import SchemaError
from guideloom.storage.foreign._layout import ForeignLayout
from guideloom.storage.foreign._probe import Probe, damaged, expect_sizes
from guideloom.storage.foreign._tables import common_dtype, even_table, stream_schema, with_fields
from guideloom.storage.formats import read_as, stored_dtype
from guideloom.storage.shards.read import ShardTable

_MAGIC = b"\x93NUMPY"


class _NpyHeader(NamedTuple):
    size: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:2])

    @property
    def row(self) -> np.dtype[Any]:
        return np.dtype([("tokens", self.dtype, self.shape[2:])]) if len(self.shape) > 2 else self.dtype


def _parse(path: str, head: bytes) -> _NpyHeader:
    """Read a header, which must fit into `head`. NumPy parses it as a literal, and runs nothing."""
    if not head.startswith(_MAGIC):
        raise SchemaError(f"{path} has no .npy header. If it holds bare tokens, leave layout out and pass dtype.")
    stream = io.BytesIO(head.replace(b"'<f1'", b"'|V1'"))  # NumPy saves float8_e5m2 under a name that it cannot load.
    try:
        read = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}[npy.read_magic(stream)]
        shape, by_column, dtype = read(stream)
    except (KeyError, ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError):
        reason = f"has a .npy header that is damaged, longer than {len(head):,} bytes, or not of version 1 or 2"
        raise damaged(path, reason) from None
    if b"'descr': '<f1'" in head[: stream.tell()]:
        dtype = as_dtype("float8_e5m2")
    if dtype.hasobject:
        raise SchemaError(f"{path} holds pickled objects, which are never loaded. Save an array of numbers instead.")
    if min(shape, default=-1) < 0 or not 0 < math.prod(shape[2:]) * dtype.itemsize < 2**31:
        raise SchemaError(
            f"{path} has the shape {shape}. Save it as (rows,) or as (records, rows, ...), with rows that are neither "
            "empty nor as large as 2 GiB."
        )
    if by_column and sum(size > 1 for size in shape) > 1:
        raise SchemaError(
            f"{path} is in Fortran order, so it cannot be read in place. Save np.ascontiguousarray(array)."
        )
    return _NpyHeader(stream.tell(), shape, dtype)


def _row_type(path: str, header: _NpyHeader, given: np.dtype[Any] | None) -> np.dtype[Any]:
    """Return the type that rows are read as. NumPy does not record which small float a file holds."""
    saved = with_fields(header.row)
    row = saved if given is None else read_as(saved, given)
    if row is None or (header.dtype == "V2" and given == np.float16):  # NumPy would have recorded float16.
        raise SchemaError(
            f"{path} holds {header.dtype}, but dtype is {given}. Leave dtype out. For raw values, name the small "
            "float of that size."
        )
    if given is None and header.dtype in ("V1", "V2"):
        raise SchemaError(
            f"{path} holds raw values of {8 * header.dtype.itemsize} bits, which is how NumPy saves bfloat16 and the "
            "float8 types. Pass the one that it holds as dtype, such as 'bfloat16' or 'float8_e4m3fn'."
        )
    if row != stored_dtype(row, path) or row.itemsize != saved.itemsize:
        raise SchemaError(
            f"{path} is big-endian or padded, so it cannot be read in place. "
            f"Save it with the dtype {stored_dtype(header.dtype)}."
        )
    return row


def _table(probe: Probe, paths: Sequence[str], dtype: np.dtype[Any] | None) -> ShardTable:
    headers = list(map(_parse, paths, probe.heads(paths)))
    for path, header in zip(paths, headers, strict=True):
        if len(header.shape) != len(headers[0].shape) or header.shape[2:] != headers[0].shape[2:]:
            raise SchemaError(
                f"{path} has the shape {header.shape}, but {paths[0]} has {headers[0].shape}. Open them separately."
            )
    common_dtype(paths, [header.dtype for header in headers], None)
    row = _row_type(paths[0], headers[0], dtype)
    data = probe.stat(paths)
    expect_sizes(data, [header.size + header.rows * row.itemsize for header in headers], lambda _: "its header")
    sizes, rows = np.array([(header.size, header.rows) for header in headers], np.int64).T.copy()
    records = None
    if len(headers[0].shape) > 1:
        records = np.array([shape[0] if shape[1] else 0 for _, shape, _ in headers], np.int64)
    return even_table(probe, stream_schema(row), {"rows": data}, rows, records)._replace(header_sizes=sizes)


def _table_of_any_type(probe: Probe, paths: Sequence[str]) -> ShardTable:
    """A file of raw values needs a dtype. To verify the file, any dtype of the right size will do."""
    for dtype in ("u1", "<u2"):
        with suppress(SchemaError):
            return _table(probe, paths, np.dtype(dtype))
    return _table(probe, paths, None)


NPY = ForeignLayout(
    "npy",
    _table,
    ".npy",
    has_header=lambda probe, path, head: head.startswith(_MAGIC),
    table_to_verify=_table_of_any_type,
)
