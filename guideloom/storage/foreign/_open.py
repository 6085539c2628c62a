"""Opening other tools' files: the table of layouts, and the entry points."""

import os
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from guideloom._core import as_dtype
from guideloom._io import Backend
from guideloom.errors import DatasetNotFoundError, SchemaError
from guideloom.storage.foreign import _datatrove, _guideloom1, _headers, _litdata, _megatron, _npy, _raw
from guideloom.storage.foreign._assemble import DType
from guideloom.storage.foreign._find import Found, find, guideloom1_files, records_at
from guideloom.storage.foreign._probe import Probe
from guideloom.storage.foreign._rows import MaskedRows, with_checked_signs
from guideloom.storage.formats import stored_dtype
from guideloom.storage.shards import Location, Schema, Shards, ShardTable, describe_dtype


def _mds(probe: Probe, paths: Sequence[str], dtype: DType | None) -> ShardTable:
    raise SchemaError(f"{os.path.dirname(paths[0])} is in MDS, which is not read in place. Run `guideloom convert`.")


_LAYOUTS: dict[str, Callable[[Probe, Sequence[str], DType | None], ShardTable]] = {
    "megatron": _megatron.table,
    "llm.c": _headers.LLMC.table,
    "litdata": _litdata.table,
    "litgpt": _headers.LITGPT.table,
    "datatrove": _datatrove.table,
    "npy": _npy.table,
    "dolma": _raw.dolma_table,
    "raw": _raw.table,
    "guideloom1": _guideloom1.table,
    "mds": _mds,
}


_OF_RECORDS = ("webdataset", "folders", "arrow")
_CONVERT = "Run `guideloom convert`, or call guideloom.convert."


def layout_of_records(location: Location) -> str | None:
    """Say whether a location is named as tars or Arrow files are, or holds such files and no tokens."""
    return records_at(location, Probe(location.backend(scan=True)))


def checked_dtype(dtype: DTypeLike | None) -> DType | None:
    """Refuse a dtype whose bytes we would read otherwise than it says."""
    if dtype is None:
        return None
    given = as_dtype(dtype)
    if given != stored_dtype(given):
        raise SchemaError(f"Rows of {given} are big-endian or padded, so they cannot be read in place.")
    return given


def search(
    location: Location, layout: str | None, backend: Backend | None = None, *, thorough: bool = False
) -> tuple[Probe, Found | None]:
    """Look for another tool's files. The probe remembers what was seen on the way."""
    if layout is not None and layout not in [*_LAYOUTS, *_OF_RECORDS]:
        raise ValueError(f"layout must be one of {['guideloom', *_LAYOUTS, *_OF_RECORDS]} or None, not {layout!r}.")
    probe = Probe(location.backend(backend, scan=True))
    if layout in _OF_RECORDS:
        raise SchemaError(f"The layout {layout} is not read in place. {_CONVERT}")
    found = find(location, probe, layout, thorough=thorough)
    if found is None and probe.denial is not None:
        raise probe.denial
    if found is None and layout is not None:
        raise DatasetNotFoundError(f"{location.path} names no files of the {layout} layout. Check the path.")
    return probe, found


def describe(probe: Probe, found: Found, dtype: DType | None) -> ShardTable:
    table = _LAYOUTS[found.layout](probe, found.paths, dtype)._replace(layout=found.layout)
    if found.layout in ("raw", "dolma", "datatrove") and not (table.has_boundaries or found.is_taken_as_raw):
        _raw.refuse_text(probe, found.paths, table.schema.dtype)
    if "loss_mask" in table.parts:
        table = table._replace(row_reader=MaskedRows)
    if dtype is not None and dtype.kind == "i" and found.layout in ("raw", "dolma", "datatrove"):
        return with_checked_signs(probe, table, dtype)
    return table


def open_foreign(
    location: Location, layout: str | None, dtype: DTypeLike | None, backend: Backend | None
) -> Shards | None:
    """Open whatever another tool left at a location, if anything."""
    probe, found = search(location, layout, backend)
    if found is None:
        if not location.is_web and (other := records_at(location, probe)) and location.directory().names_if_any():
            raise DatasetNotFoundError(
                f"{location.path} has the layout {other}, which is not read in place. {_CONVERT}"
            )
        return None
    return Shards(describe(probe, found, checked_dtype(dtype)), location.backend(backend))


def open_guideloom1(location: Location, dtype: DTypeLike, backend: Backend | None) -> Shards | None:
    """Open a 1.x directory, if it is one, with the rows of the user's format."""
    probe = Probe(location.backend(backend, scan=True))
    if not (paths := guideloom1_files(location, probe)):
        return None
    is_stream = paths[0].endswith(_guideloom1.ROWS)
    table = describe(probe, Found("guideloom1", paths), checked_dtype(dtype) if is_stream else None)
    if is_stream:
        table = table._replace(schema=Schema("stream", describe_dtype(np.dtype(dtype)), "custom"))
    return Shards(table, location.backend(backend))
