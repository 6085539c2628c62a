"""The content of a `DocumentFieldsFormat` record, apart from its name. Stored splits depend on it: never change it."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from guideloom.storage.formats._fields import DocumentFieldsFormat

_FORMAT = DocumentFieldsFormat()
_NAMES = ("id", "__key__")


def unpacked_content(data: Any) -> dict[str, Any]:
    return _FORMAT.unpack(memoryview(data), 0)


def content_fields(record: Mapping[str, Any], id_field: str = "id") -> list[str]:
    """List a record's fields, without its names: its id, a tar's key, and the paths of an Arrow file's media."""
    return [name for name in record if name not in (id_field, *_NAMES) and not name.endswith(".path")] or list(record)


def packed_content(record: Mapping[str, Any], fields: Collection[str]) -> bytes:
    """Encode these fields of a record, in the order of their names."""
    return _FORMAT.pack({name: record[name] for name in sorted(record) if name in fields})


def split_by(data: Any, id_field: str) -> Any:
    """Return the bytes that decide whether a record is held out. Without media, its name may be all that differs."""
    record = unpacked_content(data)
    has_media = any(isinstance(value, memoryview | np.ndarray) for value in record.values())
    return packed_content(record, content_fields(record, id_field)) if has_media else data
