"""`open_storage`, which chooses a storage by what the data says of itself."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from guideloom._core import as_dtype, flag
from guideloom._io import Backend
from guideloom.errors import SchemaError, UnsafeDataError
from guideloom.storage._kinds import CLASSES, storage_from
from guideloom.storage._open_shards import find_parent, open_at
from guideloom.storage._spec import CLASS_NAMES, Chosen
from guideloom.storage._storage import checked_backend, spec_of
from guideloom.storage.formats import (
    FORMAT_NAMES,
    DocumentStorageFormat,
    StreamNumpyFormat,
    StreamSpanFormat,
    UndecodedDocuments,
    UndecodedSpans,
)
from guideloom.storage.shards import SELECTION, Location, PathLike, Schema
from guideloom.storage.shards.read import ShardTable
from guideloom.storage.shards.selections import header_of


def open_storage(
    path: PathLike,
    *,
    dtype: DTypeLike | None = None,
    layout: str | None = None,
    allow_pickle: bool = False,
    read_interface: Backend | None = None,
    storage_options: Mapping[str, Any] | None = None,
    check: bool = True,
    columns_dir: PathLike | None = None,
    storage_format: Any = None,
    decode: bool = True,
) -> Any:
    """Return the storage that fits the data at `path`, with its built-in format or your own `storage_format`.

    `path` is a dataset of ours, a saved selection, or other tools' token files: a file, a prefix, a glob or a
    directory. Those are read in place and never written to. Their `layout` is recognised, or is one of "megatron",
    "llm.c", "litdata", "litgpt", "datatrove", "npy", "dolma", "raw" and "guideloom1". Files that do not declare a
    `dtype` need one; otherwise it must be the stored one, or "bfloat16" or a float8 type whose bits were stored as
    integers. Pickled documents run code when read, so they need `allow_pickle`.
    `columns_dir` is a folder for the columns of such files, or for yours of a read-only dataset.

    With `check`, every read is compared with its blocks' checksums, and damage is a `ShardCorruptError`. Other tools'
    files have none, and neither has data of format version 1 until `upgrade` adds them.

    `decode=False` opens pickles and formats of your own without their code, to count, describe and select their
    records. Reading such a record is then an error.
    """
    backend = checked_backend(read_interface)
    location = Location(path, storage_options)
    columns = None if columns_dir is None else Location(columns_dir, storage_options)
    dtype = None if dtype is None else as_dtype(dtype)
    chosen = None
    table = _table_at(location, layout, dtype, backend)
    if table.schema.format == SELECTION:
        header = header_of(table.schema, location.path)
        chosen = Chosen(header.facts, location, header.made_by)
        location, layout, dtype, saved_columns = find_parent(location, header, storage_options, backend)
        columns = columns or saved_columns
        table = _table_at(location, layout, dtype, backend)
    if storage_format is None:
        storage_format = _format_of(location.path, table.schema, allow_pickle, flag("decode", decode))
    spec = spec_of(CLASSES[table.schema.kind](location, storage_format, backend, check=check))
    if table.layout != "guideloom":
        spec = replace(spec, is_foreign=True, layout=layout, dtype=None if dtype is None else np.dtype(dtype))
    elif dtype is not None and location.table(backend).schema != table.schema:
        spec = replace(spec, layout="guideloom", dtype=np.dtype(dtype))
    options = None if storage_options is None else dict(storage_options)
    return storage_from(replace(spec, columns_dir=columns, storage_options=options, chosen=chosen))


def _table_at(location: Location, layout: str | None, dtype: DTypeLike | None, backend: Backend | None) -> ShardTable:
    with closing(open_at(location, layout, dtype, backend)) as shards:
        return shards.table


def _format_of(path: str, schema: Schema, allow_pickle: bool, decode: bool) -> Any:
    """Return the built-in format that reads data of this schema."""
    if schema.kind == "stream":  # Rows describe themselves, whichever format made them.
        return StreamNumpyFormat(schema.dtype)
    if schema.kind == "stream_with_meta" and schema.format == "spans":
        return StreamSpanFormat(schema.dtype)
    if not decode and (schema.format == "pickle" or not _document_format(schema)):
        return UndecodedDocuments() if schema.kind == "documents" else UndecodedSpans(schema.dtype)
    if schema.format == "pickle" and not flag("allow_pickle", allow_pickle):
        raise UnsafeDataError(
            f"{path} holds pickles, and reading them runs code. If you trust it, pass allow_pickle=True."
        )
    if document_format := _document_format(schema):
        return document_format()
    raise SchemaError(
        f"{path} holds {schema}, which is not built in. Open it as "
        f"{CLASS_NAMES[schema.kind]}(path, your_format), or give open_storage your storage_format."
    )


def _document_format(schema: Schema) -> type[DocumentStorageFormat[Any, Any]] | None:
    for built_in, name in FORMAT_NAMES.items():
        if schema.kind == "documents" and schema.format == name and issubclass(built_in, DocumentStorageFormat):
            return built_in
    return None
