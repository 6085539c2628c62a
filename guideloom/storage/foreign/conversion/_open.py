"""Choosing the source for whatever lies at a location."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from guideloom.errors import SchemaError, ShardCorruptError
from guideloom.storage.foreign import _guideloom1, _megatron
from guideloom.storage.foreign._assemble import DType
from guideloom.storage.foreign._find import Found
from guideloom.storage.foreign._open import checked_dtype, describe, search
from guideloom.storage.foreign._probe import Probe
from guideloom.storage.foreign.conversion._mds import mds_source
from guideloom.storage.foreign.conversion._streams import Delimiter, delimited_source, spans_source, stored_source
from guideloom.storage.shards import (
    ChunkSource,
    Location,
    Shards,
    ShardTable,
    describe_dtype,
    refuse_selection,
    verify_dataset,
)


@contextmanager
def open_source(
    location: Location,
    layout: str | None,
    dtype: DTypeLike | None,
    column: str | None,
    delimiter: Delimiter | None,
    *,
    export: bool,
) -> Iterator[ChunkSource]:
    """Open what `convert` was given, with its arguments. Our own format is a source only for an `export`."""
    probe, found = search(location, None if layout == "guideloom" else layout, thorough=True)
    path, given, options = location.path, checked_dtype(dtype), [column, delimiter]
    is_mds = found is not None and found.layout == "mds"
    has_spans = found is not None and found.layout == "guideloom1" and _guideloom1.has_metadata(found.paths)
    if column is not None and not (is_mds or export):
        raise ValueError("column is for MDS, and for exports to Megatron. Leave it out.")
    if delimiter and (is_mds or has_spans):
        raise ValueError(f"eos_id and bos_id are for bare token files, which {path} is not. Leave them out.")
    with ExitStack() as stack:

        def use(table: ShardTable) -> Shards:
            return stack.enter_context(closing(Shards(table, probe.backend)))

        if found and is_mds:
            data, column = mds_source(path, probe, found.paths[0], given, column), column and "tokens"
        elif found and has_spans:
            stems = _guideloom1.stems(found.paths)
            row = np.dtype([("index", "<i4"), ("user", _guideloom1.row_type(found.paths, given))])
            stream, payloads = _guideloom1.stream(probe, stems, row), _guideloom1.documents(probe, stems)
            data = spans_source(path, use(stream), use(payloads))
        else:
            if found and layout != "guideloom":
                shards = use(_foreign_table(probe, found, given))
            else:
                shards = stack.enter_context(closing(location.open(probe.backend, dtype)))
                refuse_selection(shards.table.schema, path)
                if not export:
                    raise SchemaError(f"{path} is in GuideLoom's format already. To copy it, use merge.")
                if problems := verify_dataset(location)[0]:  # The export will have no checksums.
                    raise ShardCorruptError(problems[0].message)
            data = delimited_source(path, shards, delimiter) if delimiter else stored_source(path, shards)
        yield data._replace(column=column, options=options)


def _foreign_table(probe: Probe, found: Found, dtype: DType | None) -> ShardTable:
    table = describe(probe, found, dtype)
    if found.layout == "megatron":  # Opening checks only the ends of an index, and the copy will be trusted.
        _megatron.audit(probe, found.paths)
    if found.layout == "guideloom1" and dtype is not None:  # Exactly these rows, so that the user's format reads them.
        return table._replace(schema=msgspec.structs.replace(table.schema, row=describe_dtype(dtype)))
    return table
