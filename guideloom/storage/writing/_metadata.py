"""What a writer stores beside the records: the dataset's attributes, and each record's origin."""

import os
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any

import msgspec
import numpy as np

from guideloom.errors import DatasetNotFoundError, RecordError, SchemaError
from guideloom.storage.formats import DocumentJsonFormat
from guideloom.storage.shards.directory import Directory, Listing, read_commit_record

_MAX_ATTRIBUTES_BYTES = 2**20  # Every shard's commit record repeats them.
_MAX_ORIGIN_BYTES = 2**16
_JSON = DocumentJsonFormat()


def checked_attributes(given: Mapping[str, Any] | None) -> tuple[dict[str, Any], bytes | None]:
    """Return the attributes as they will be read back, and their tokenizer's tokenizer.json, if it has one."""
    if not isinstance(given, Mapping | None) or not all(type(name) is str for name in given or ()):
        raise TypeError(f"attributes must be a dict with string keys, not {reprlib.repr(given)}.")
    attributes = dict(given or {})
    definition = None
    if not isinstance(attributes.get("tokenizer", {}), Mapping):
        from guideloom._ingest.tokenizers import load_tokenizer

        tokenizer = load_tokenizer(attributes["tokenizer"])
        attributes["tokenizer"] = tokenizer.identity()
        definition = tokenizer.definition
    attributes = dict(map(_through_json, attributes.items()))
    size = len(_JSON.pack(attributes))
    if size > _MAX_ATTRIBUTES_BYTES:
        raise ValueError(
            f"attributes take {size:,} bytes as JSON, and the limit is {_MAX_ATTRIBUTES_BYTES:,}. "
            "Keep large values in a file of their own."
        )
    return attributes, definition


def _through_json(attribute: tuple[str, Any]) -> tuple[str, Any]:
    with suppress(RecordError, ValueError):  # Comparing a list with an array is a ValueError.
        stored = tuple(msgspec.json.decode(_JSON.pack(attribute)))
        if stored == attribute:
            return stored
    raise ValueError(
        f"attributes[{attribute[0]!r}] is {reprlib.repr(attribute[1])}, which JSON would not give back as it is. Use "
        "valid Unicode, finite numbers, booleans, None, lists and dicts with string keys, less than 200 levels deep."
    )


def refuse_other_attributes(directory: Directory, attributes: dict[str, Any]) -> None:
    """Raise unless the first committed shard, if there is one, has these attributes."""
    with suppress(DatasetNotFoundError):
        first = read_commit_record(directory, 0) or read_commit_record(
            directory, min(Listing(directory).committed, default=0)
        )
        if first and (stored := first.schema.attributes) != attributes:
            name = min(name for name in stored | attributes if stored.get(name, ...) != attributes.get(name, ...))
            old, new = (repr(each[name])[:300] if name in each else "absent" for each in (stored, attributes))
            raise SchemaError(
                f"attributes[{name!r}] is {old} in {directory.path}, but {new} for this writer. Give the stored "
                "attributes, write to another directory, or replace every shard with sync_writer(overwrite=True)."
            )


class Origin(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Where a record came from. The fields are stored in this order."""

    line: Annotated[int, msgspec.Meta(ge=0)] | None = None
    file: str | None = None
    id: str | int | None = None


def encode_origin(origin: Any, name: str = "origin") -> bytes:
    """Check an origin that a user gave, and return it as JSON. None becomes no bytes."""
    if origin is None:
        return b""
    try:
        fields = {key: _plain(value) for key, value in origin.items()} if isinstance(origin, Mapping) else origin
        data = msgspec.json.encode(msgspec.convert(fields, Origin))
    except (msgspec.ValidationError, ValueError, OverflowError) as error:
        raise RecordError(
            f"{name} must be a dict with any of 'file' (text), 'line' (an integer from 0) and 'id' (text or an "
            f"integer), not {reprlib.repr(origin)}: {error}."
        ) from None
    if len(data) > _MAX_ORIGIN_BYTES:
        raise RecordError(f"{name} takes {len(data):,} bytes, and the limit is {_MAX_ORIGIN_BYTES:,}. Shorten it.")
    return data


def encode_origins(origins: Iterable[Any], count: int) -> list[bytes]:
    """Encode the origins of `count` records. A list of `Origin`s comes from a build, which has checked them."""
    if isinstance(origins, list) and {*map(type, origins)} == {Origin}:
        encoded = list(map(msgspec.json.encode, origins))
    else:
        encoded = [encode_origin(origin, f"origins[{at}]") for at, origin in enumerate(islice(origins, count + 1))]
    if len(encoded) != count:
        found = "more" if len(encoded) > count else f"{len(encoded):,}"
        raise ValueError(f"There are {count:,} records but {found} origins. Give one, or None, for each record.")
    return encoded


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.integer | np.str_) else value
