"""NumPy's .npy files. A one-dimensional array has no boundaries; each row of a two-dimensional one is a record."""

import io
import math
import tokenize
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from guideloom._layouts._assemble import DType, common_dtype, even_table, stream_schema
from guideloom._layouts._probe import Probe, damaged, expect_sizes
from guideloom._shards import ShardTable
from guideloom.errors import SchemaError
from guideloom.storage_format import stored_dtype

MAGIC = b"\x93NUMPY"


class _Header(NamedTuple):
    size: int
    shape: tuple[int, ...]
    dtype: DType


def _parse(path: str, head: bytes) -> _Header:
    """Read a header, which must fit into `head`. NumPy parses it as a literal, and runs nothing."""
    if not head.startswith(MAGIC):
        raise SchemaError(f"{path} has no .npy header. If it holds bare tokens, leave layout out and pass dtype.")
    stream = io.BytesIO(head)
    try:
        read = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}[npy.read_magic(stream)]
        shape, by_column, dtype = read(stream)
    except (KeyError, ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError):
        reason = f"has a .npy header that is damaged, longer than {len(head):,} bytes, or not of version 1 or 2"
        raise damaged(path, reason) from None
    if dtype.hasobject:
        raise SchemaError(f"{path} holds pickled objects, which are never loaded. Save an array of numbers instead.")
    if len(shape) not in (1, 2) or min(shape) < 0:
        raise SchemaError(f"{path} has the shape {shape}. Save it as (tokens,) or as (records, tokens).")
    if (by_column and len(shape) == 2 and min(shape) > 1) or dtype != stored_dtype(dtype, path):
        raise SchemaError(
            f"{path} is in Fortran order, big-endian or padded, so it cannot be read in place. "
            f"Save np.ascontiguousarray(array) with the dtype {stored_dtype(dtype)}."
        )
    return _Header(stream.tell(), shape, dtype)


def table(probe: Probe, paths: Sequence[str], dtype: DType | None) -> ShardTable:
    headers = list(map(_parse, paths, probe.heads(paths)))
    row, data = common_dtype(paths, [header.dtype for header in headers], dtype), probe.stat(paths)
    for path, header in zip(paths, headers, strict=True):
        if len(header.shape) != len(headers[0].shape):
            raise SchemaError(
                f"{path} has the shape {header.shape}, but {paths[0]} has {headers[0].shape}. Open them separately."
            )
    expect_sizes(data, [size + math.prod(shape) * row.itemsize for size, shape, _ in headers], lambda _: "its header")
    sizes, rows = np.array([(size, math.prod(shape)) for size, shape, _ in headers], np.int64).T.copy()
    records = None
    if len(headers[0].shape) == 2:
        records = np.array([shape[0] if shape[1] else 0 for _, shape, _ in headers], np.int64)
    return even_table(probe, stream_schema(row), {"rows": data}, rows, records)._replace(header_sizes=sizes)
