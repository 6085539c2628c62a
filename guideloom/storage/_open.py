"""Opening data from what it says of itself."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import DTypeLike

from guideloom._shards import Location, PathLike, Schema
from guideloom._util import flag
from guideloom.errors import SchemaError, UnsafeDataError
from guideloom.filesystem import open_at
from guideloom.storage._storages import (
    FORMAT_NAMES,
    DocumentStorage,
    StreamStorage,
    StreamWithMetaStorage,
    checked_backend,
)
from guideloom.storage_format import StreamNumpyFormat, StreamSpanFormat
from guideloom.types import Backend, DocumentStorageFormat


def open_storage(
    path: PathLike,
    *,
    dtype: DTypeLike | None = None,
    layout: str | None = None,
    allow_pickle: bool = False,
    read_interface: Backend | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Return the storage that fits the data at `path`, with its built-in format.

    `path` is a dataset of ours, or other tools' token files: a file, a prefix, a glob or a directory. Those are read
    in place and never written to. Their `layout` is recognised, or is one of "megatron", "llm.c", "litdata",
    "litgpt", "datatrove", "npy", "dolma", "raw" and "guideloom1". Files that do not declare a `dtype` need one;
    otherwise it must be the stored one. Pickled documents run code when read, so they need `allow_pickle`.
    """
    location = Location(path, storage_options)
    shards = open_at(location, layout, dtype, checked_backend(read_interface))
    shards.close()
    schema = shards.table.schema
    if schema.format == "pickle" and not flag("allow_pickle", allow_pickle):
        raise UnsafeDataError(
            f"{location.path} holds pickles, and reading them runs code. If you trust it, pass allow_pickle=True."
        )
    storage_class, storage_format = _built_in(location, schema)
    storage = storage_class(path, storage_format, read_interface, storage_options=storage_options)
    if shards.table.layout != "guideloom":
        storage._foreign = layout, dtype
    return storage


def _built_in(location: Location, schema: Schema) -> tuple[Any, Any]:
    if schema.kind == "stream":  # Rows describe themselves, whichever format made them.
        return StreamStorage, StreamNumpyFormat(schema.dtype)
    if schema.kind == "stream_with_meta" and schema.format == "spans":
        return StreamWithMetaStorage, StreamSpanFormat(schema.dtype)
    for kind, name in FORMAT_NAMES.items():
        if (schema.kind, schema.format) == ("documents", name) and issubclass(kind, DocumentStorageFormat):
            return DocumentStorage, kind()
    storage = DocumentStorage if schema.kind == "documents" else StreamWithMetaStorage
    raise SchemaError(
        f"{location.path} holds {schema}, which is not built in. Open it as {storage.__name__}(path, your_format)."
    )
