"""Opening data from what it says of itself."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from guideloom._support import flag
from guideloom.errors import SchemaError, UnsafeDataError
from guideloom.filesystem._catalog import Schema
from guideloom.filesystem._location import Location, PathLike
from guideloom.storage._storages import FORMAT_NAMES, DocumentStorage, StreamStorage, StreamWithMetaStorage
from guideloom.storage_format import StreamNumpyFormat, StreamSpanFormat
from guideloom.storage_format._rows import stored_dtype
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

    A `dtype`, if given, must be the stored one. Pickled documents run code when read, so they need `allow_pickle`.
    """
    if layout not in (None, "guideloom"):
        raise ValueError(f"layout must be 'guideloom' or None, not {layout!r}.")
    location = Location(path, storage_options)
    schema = location.table().schema
    if dtype is not None:
        _check_dtype(location, schema.dtype, stored_dtype(np.dtype(dtype)))
    if schema.format == "pickle" and not flag("allow_pickle", allow_pickle):
        raise UnsafeDataError(
            f"{location.path} holds pickles, and reading them runs code. If you trust it, pass allow_pickle=True."
        )
    storage_class, storage_format = _built_in(location, schema)
    return storage_class(path, storage_format, read_interface, storage_options=storage_options)


def _check_dtype(location: Location, stored: np.dtype[Any], given: np.dtype[Any]) -> None:
    if given != stored and not (len(stored.names or ()) == 1 and given == stored[0]):
        raise SchemaError(f"{location.path} has rows of {stored}, but dtype is {given}. Leave dtype out.")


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
