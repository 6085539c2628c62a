"""`open_storage`, which chooses a storage by what the data says of itself."""

from collections.abc import Callable, Mapping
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
    DocumentJsonFormat,
    DocumentStorageFormat,
    StreamNumpyFormat,
    StreamSpanFormat,
)
from guideloom.storage.shards import SELECTION, Location, PathLike, Schema, header_of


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
    """

    if not flag("decode", decode):
        return open_undecoded(
            path, dtype=dtype, layout=layout, storage_options=storage_options, columns_dir=columns_dir
        )

    def choose_format(location: Location, schema: Schema) -> Any:
        if storage_format is None and schema.format == "pickle" and not flag("allow_pickle", allow_pickle):
            raise UnsafeDataError(
                f"{location.path} holds pickles, and reading them runs code. If you trust it, pass allow_pickle=True."
            )
        return _built_in(location, schema) if storage_format is None else storage_format

    return _open(
        path, choose_format, dtype, layout, checked_backend(read_interface), storage_options, check, columns_dir
    )


def open_undecoded(
    path: PathLike,
    *,
    dtype: DTypeLike | None = None,
    layout: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    columns_dir: PathLike | None = None,
) -> Any:
    """Open data of any format, pickles too, for its records and columns. Its format is a stand-in, and runs no code."""

    def stand_in(location: Location, schema: Schema) -> Any:
        if schema.kind == "documents":
            return DocumentJsonFormat()
        return (StreamNumpyFormat if schema.kind == "stream" else StreamSpanFormat)(schema.dtype)

    return _open(path, stand_in, dtype, layout, None, storage_options, True, columns_dir)


def _open(
    path: PathLike,
    choose_format: Callable[[Location, Schema], Any],
    dtype: DTypeLike | None,
    layout: str | None,
    backend: Backend | None,
    storage_options: Mapping[str, Any] | None,
    check: bool,
    columns_dir: PathLike | None,
) -> Any:
    location = Location(path, storage_options)
    columns = None if columns_dir is None else Location(columns_dir, storage_options)
    dtype = None if dtype is None else as_dtype(dtype)
    chosen = None
    shards = open_at(location, layout, dtype, backend)
    shards.close()
    if shards.table.schema.format == SELECTION:
        header = header_of(shards.table.schema, location.path)
        chosen = Chosen(header.facts, location, header.made_by)
        location, layout, dtype, saved_columns = find_parent(location, header, storage_options, backend)
        columns = columns or saved_columns
        shards = open_at(location, layout, dtype, backend)
        shards.close()
    schema = shards.table.schema
    spec = spec_of(CLASSES[schema.kind](location, choose_format(location, schema), backend, check=check))
    if shards.table.layout != "guideloom":
        spec = replace(spec, is_foreign=True, layout=layout, dtype=None if dtype is None else np.dtype(dtype))
    elif dtype is not None and location.table(backend).schema != schema:
        spec = replace(spec, layout="guideloom", dtype=np.dtype(dtype))
    return storage_from(replace(spec, columns_dir=columns, storage_options=storage_options, chosen=chosen))


def _built_in(location: Location, schema: Schema) -> Any:
    if schema.kind == "stream":  # Rows describe themselves, whichever format made them.
        return StreamNumpyFormat(schema.dtype)
    if schema.kind == "stream_with_meta" and schema.format == "spans":
        return StreamSpanFormat(schema.dtype)
    for kind, name in FORMAT_NAMES.items():
        if (schema.kind, schema.format) == ("documents", name) and issubclass(kind, DocumentStorageFormat):
            return kind()
    raise SchemaError(
        f"{location.path} holds {schema}, which is not built in. Open it as "
        f"{CLASS_NAMES[schema.kind]}(path, your_format), or give open_storage your storage_format."
    )
