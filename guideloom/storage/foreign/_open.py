"""Opening other tools' files as `Shards`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from guideloom._io import Backend
from guideloom.errors import DatasetNotFoundError, SchemaError
from guideloom.storage.foreign._find import FoundFiles, find_token_files
from guideloom.storage.foreign._lookalikes import refuse_text
from guideloom.storage.foreign._probe import Probe
from guideloom.storage.foreign._record_layouts import RUN_CONVERT, layout_of_records
from guideloom.storage.foreign._signs import with_checked_signs
from guideloom.storage.foreign._tables import checked_dtype
from guideloom.storage.foreign.layouts import DOLMA, LAYOUTS, RAW, guideloom1_table
from guideloom.storage.shards import Location
from guideloom.storage.shards.read import FileSet, Shards, ShardTable


def open_foreign(
    location: Location, layout: str | None, dtype: DTypeLike | None, backend: Backend | None
) -> Shards | None:
    """Open the token files that another tool left at a location. Without a `layout`, return None if there are none."""
    probe = Probe(location.backend(backend, scan=True))
    if found := find_token_files(location, probe, layout, thorough=False):
        return Shards(foreign_table(probe, found, checked_dtype(dtype)), location.backend(backend))
    record_layout = None if location.is_web else layout_of_records(location, probe)
    if record_layout and location.directory().names_if_any():
        raise DatasetNotFoundError(
            f"{location.path} has the layout {record_layout}, which is not read in place. {RUN_CONVERT}"
        )
    return None


def open_guideloom1(location: Location, dtype: DTypeLike, backend: Backend | None) -> Shards | None:
    """Open a directory of GuideLoom 1.x with the `dtype` of the user's format. Return None for any other place."""
    probe = Probe(location.backend(backend, scan=True))
    table = guideloom1_table(probe, location, dtype)
    return Shards(table, location.backend(backend)) if table else None


def foreign_layout_at(location: Location) -> str | None:
    """Return the name of the layout of the token files at a location, or None if there are no such files."""
    found = find_token_files(location, Probe(location.backend(scan=True)), None, thorough=True)
    return found.layout.name if found else None


def look_again(
    location: Location, layout: str, backend: Backend | None, files: Sequence[str]
) -> tuple[list[str], FileSet]:
    """Return the data files that a location names now, and the present sizes and versions of `files`."""
    probe = Probe(location.backend(backend, scan=True))
    found = find_token_files(location, probe, layout, thorough=False)
    assert found is not None  # With a layout, finding nothing is an error.
    return found.paths, probe.stat(files)


def foreign_table(probe: Probe, found: FoundFiles, dtype: np.dtype[Any] | None) -> ShardTable:
    """Have the layout describe its files. Bare tokens say nothing of themselves, so they get some more checks."""
    layout, paths = found.layout, found.paths
    if layout in (RAW, DOLMA):
        _refuse_headers(probe, paths)
    table = layout.table(probe, paths, dtype)._replace(layout=layout.name)
    if not layout.is_bare:
        return table
    if not (table.has_boundaries or found.is_taken_as_raw):
        refuse_text(probe, paths, table.schema.dtype)
    if dtype is not None and dtype.kind == "i":
        return with_checked_signs(probe, table, dtype)
    return table


def _refuse_headers(probe: Probe, paths: Sequence[str]) -> None:
    for path, head in zip(paths, probe.heads(paths), strict=True):
        for layout in LAYOUTS:
            if layout.has_header(probe, path, head):
                raise SchemaError(f"{path} has {layout.header_name}, which would be read as tokens. Leave layout out.")
