"""Opening what `convert` was given as a `ChunkSource`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from guideloom.errors import SchemaError, ShardCorruptError
from guideloom.storage.foreign._find import FoundFiles, find_token_files
from guideloom.storage.foreign._open import foreign_table
from guideloom.storage.foreign._probe import Probe
from guideloom.storage.foreign._tables import checked_dtype
from guideloom.storage.foreign.conversion._streams import Delimiter, delimited_source, stored_source
from guideloom.storage.shards import Location, describe_dtype, refuse_selection
from guideloom.storage.shards.check import Verification, check_dataset
from guideloom.storage.shards.read import Shards, ShardTable
from guideloom.storage.shards.write import ChunkSource


@contextmanager
def open_chunk_source(
    location: Location,
    layout: str | None,
    dtype: DTypeLike | None,
    column: str | None,
    delimiter: Delimiter | None,
    *,
    export: bool,
) -> Iterator[ChunkSource]:
    """Open token files with the user's arguments. Our own format is a source only for an `export`."""
    path = location.path
    probe = Probe(location.backend(scan=True))
    found = find_token_files(location, probe, None if layout == "guideloom" else layout, thorough=True)
    given = checked_dtype(dtype)
    converter = found.layout.converter if found else None
    if column is not None and not (export or (converter and converter.takes_column)):
        raise ValueError("column is for MDS, and for exports to Megatron. Leave it out.")
    options = [column, delimiter]

    if found and converter and converter.is_needed(found.paths):
        if delimiter:
            raise ValueError(f"eos_id and bos_id are for bare token files, which {path} is not. Leave them out.")
        with converter.open(path, probe, found.paths, given, column) as source:
            yield replace(source, options=options)
        return

    if found is None or layout == "guideloom":
        shards = location.open(probe.backend, dtype)
    else:
        shards = Shards(_audited_table(probe, found, given), probe.backend)
    with closing(shards):
        if shards.table.layout == "guideloom":
            _refuse_unless_exportable(location, shards.table, export)
        source = delimited_source(path, shards, delimiter) if delimiter else stored_source(path, shards)
        yield replace(source, column=column, options=options)


def _audited_table(probe: Probe, found: FoundFiles, dtype: np.dtype[Any] | None) -> ShardTable:
    table = foreign_table(probe, found, dtype)
    found.layout.audit(probe, found.paths)  # The copy will have checksums, and be trusted.
    if table.schema.format == "custom" and dtype is not None:  # The user's format must find exactly its own rows.
        return table._replace(schema=msgspec.structs.replace(table.schema, row=describe_dtype(dtype)))
    return table


def _refuse_unless_exportable(location: Location, table: ShardTable, export: bool) -> None:
    """Check a dataset in our own format. It is verified in full, since an export will have no checksums."""
    refuse_selection(table.schema, location.path)
    if not export:
        raise SchemaError(f"{location.path} is in GuideLoom's format already. To copy it, use merge.")
    verification = Verification()
    check_dataset(location, verification)
    if verification.problems:
        raise ShardCorruptError(verification.problems[0].message)
