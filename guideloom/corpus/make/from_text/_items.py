"""Cutting an iterable of records into shards. Each item is copied as MessagePack, so that it can go to a worker."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from guideloom._ingest.files import MISSING, ReadOptions, Records, field, no_field, not_unicode
from guideloom.corpus.jobs import Advance
from guideloom.corpus.make.common import ShardInput
from guideloom.errors import RecordError

_BYTES_PER_ITEM = 32  # Python's own share, which is most of what a tiny item takes.


class ItemSplit(NamedTuple):
    """Consecutive items of an iterable. Each is MessagePack or, for a bad item, the reason as text."""

    items: list[bytes | str]
    size: int
    first_number: int  # Items count from 1.
    file: None = None

    @property
    def key(self) -> str:
        return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode([self.first_number, self.items]))

    def records(self, options: ReadOptions, advance: Advance) -> Records:
        for number, item in enumerate(self.items, self.first_number):
            try:
                record = RecordError(item) if isinstance(item, str) else msgspec.msgpack.decode(item)
            except RecursionError:
                record = options.too_deep()
            if type(record) is dict and options.is_too_deep(record):
                record = options.too_deep()
            yield number, record


def shards_of_items(items: Iterable[Any], options: ReadOptions, shard_bytes: int) -> Iterator[ShardInput]:
    copies: list[bytes | str] = []
    shard_number = size = 0
    first_number = 1
    for item in items:
        if size >= shard_bytes:
            yield ShardInput(shard_number, [ItemSplit(copies, size, first_number)])
            shard_number += 1
            first_number += len(copies)
            copies = []
            size = 0
        copies.append(_copy(item, options))
        size += len(copies[-1]) + _BYTES_PER_ITEM
    yield ShardInput(shard_number, [ItemSplit(copies, size, first_number)])


def _copy(item: Any, options: ReadOptions) -> bytes | str:
    """Copy only the fields that are read: others may not be able to travel, and the iterable may reuse the object."""
    record = item if isinstance(item, dict | Mapping) else {options.text_field: item}
    wanted = {name: value for name in options.fields if (value := field(record, name)) is not MISSING}
    if options.text_field not in wanted:
        return str(no_field(record, options.text_field))
    for name in options.keep or ():
        if type(wanted.get(name)) is np.float32:  # As Python's float, a score of 0.7 would be just below 0.7.
            wanted[name] = float(str(wanted[name]))
    if type(wanted.get(options.id_field)) is int and abs(wanted[options.id_field]) >= 2**63:
        wanted[options.id_field] = str(wanted[options.id_field])
    try:
        data = msgspec.msgpack.encode(wanted, enc_hook=_as_built_in_type)
    except UnicodeError as error:
        return str(not_unicode(error))
    except RecursionError:
        return str(options.too_deep())
    except (TypeError, OverflowError) as error:
        return str(error)
    return data if len(data) <= options.max_record_bytes else str(options.too_large())


def _as_built_in_type(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str(value[:])  # Slicing gives a subclass's text, whatever its `__str__` says.
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"it holds an object of the type {type(value).__name__}, which is not text, ids or messages")
