"""Cutting the input into shards, each a list of input splits, and reading those.

The cuts depend on the input and on `shard_bytes` alone. That is why neither workers nor restarts change the output.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from guideloom._ingest.files import (
    MISSING,
    InputFile,
    ReadOptions,
    Records,
    field,
    no_field,
    not_unicode,
    open_content,
    open_parquet,
    read_records,
)
from guideloom._ingest.tokenizers import digest
from guideloom.errors import RecordError

ITEMS_SHARD_BYTES = 16 * 2**20  # For an iterable, whose size is not known, and whose shards pass through memory.


class FileSplit(NamedTuple):
    """A file, or the lines between two of its bytes, or some of its row groups."""

    source: InputFile
    size: int
    start: int = 0
    end: int | None = None
    by_lines: bool = False
    lines_before: int = 0

    @property
    def file(self) -> str:
        return self.source.name

    @property
    def key(self) -> str:
        return digest([self.source.name, self.source.size, self.source.version, self.start, self.end])

    def records(self, options: ReadOptions, advance: Callable[[int], None]) -> Records:
        return read_records(self.source, options, advance, self.start, self.end, self.lines_before)


class ItemSplit(NamedTuple):
    """Items of an iterable, each as MessagePack or as the reason why it is bad."""

    items: list[bytes | str]
    size: int
    first: int
    file: None = None

    @property
    def key(self) -> str:
        return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode([self.first, self.items]))

    def records(self, options: ReadOptions, advance: Callable[[int], None]) -> Records:
        for number, item in enumerate(self.items, self.first):
            try:
                record = RecordError(item) if isinstance(item, str) else msgspec.msgpack.decode(item)
            except RecursionError:
                record = options.too_deep()
            yield number, options.too_deep() if type(record) is dict and options.is_too_deep(record) else record


class ShardInput(NamedTuple):
    number: int
    splits: Sequence[Any]  # Each has a `size`, a `file` and a `key`. The encoder knows how to read them.

    @property
    def size(self) -> int:
        return sum(split.size for split in self.splits)

    @property
    def key(self) -> str:
        return digest([split.key for split in self.splits])


def _default_shard_bytes(sources: Sequence[InputFile], scale: int) -> int:
    """Let shards grow with the root of the input: a small corpus keeps all cores busy, and a huge one has few files."""
    total = sum(source.size or 0 for source in sources)
    return int(2 ** min(30, max(22, math.isqrt(total * scale).bit_length() - 1)))


def shards_of_files(sources: Sequence[InputFile], options: ReadOptions, shard_bytes: int | None) -> list[ShardInput]:
    """Cut large files, and put small ones together."""
    limit = shard_bytes or _default_shard_bytes(sources, 2**18)
    return _grouped((split for source in sources for split in _cut(source, options, limit)), limit, None)


def shards_of_whole_files(sources: Sequence[InputFile], shard_bytes: int | None, most: int | None) -> list[ShardInput]:
    """Put small files together, up to `most` in a shard."""
    limit = shard_bytes or _default_shard_bytes(sources, 2**22)  # Media take less work than text, byte for byte.
    return _grouped((_whole(source, limit) for source in sources if not source.is_marker), limit, most)


def _grouped(splits: Iterable[FileSplit], shard_bytes: int, most: int | None) -> list[ShardInput]:
    groups: list[list[FileSplit]] = []
    filled = 0
    for split in splits:
        if not groups or filled + split.size > shard_bytes or len(groups[-1]) == most:
            groups.append([])
            filled = 0
        groups[-1].append(split)
        filled += split.size
    return [ShardInput(number, splits) for number, splits in enumerate(groups)]


def _whole(source: InputFile, shard_bytes: int) -> FileSplit:
    return FileSplit(source, shard_bytes if source.size is None else source.size)


def _cut(source: InputFile, options: ReadOptions, shard_bytes: int) -> list[FileSplit]:
    whole = _whole(source, shard_bytes)
    if whole.size <= shard_bytes:
        return [whole]
    with open_content(source, options) as (_, format, verbatim, _):
        by_lines = verbatim and (format == "jsonl" or (format == "text" and options.split_text == "line"))
    if by_lines and source.can_seek():
        count = -(-whole.size // shard_bytes)
        edges = [whole.size * index // count for index in range(count + 1)]
        return [FileSplit(source, end - start, start, end, True) for start, end in pairwise(edges)]
    if format != "parquet":
        return [whole]
    with open_parquet(source) as table:
        groups = [table.metadata.row_group(group) for group in range(table.metadata.num_row_groups)]
    splits = [whole._replace(size=0, end=0)]
    for index, group in enumerate(groups):
        size = sum(group.column(column).total_compressed_size for column in range(group.num_columns))
        if splits[-1].size and splits[-1].size + size > shard_bytes:
            splits.append(FileSplit(source, 0, index))
        splits[-1] = splits[-1]._replace(size=splits[-1].size + size, end=index + 1)
    return splits


def shards_of_items(items: Iterable[Any], options: ReadOptions, shard_bytes: int) -> Iterator[ShardInput]:
    packed: list[bytes | str] = []
    number, first, size = 0, 1, 0
    for item in items:
        if size >= shard_bytes:
            yield ShardInput(number, [ItemSplit(packed, size, first)])
            number, first, size, packed = number + 1, first + len(packed), 0, []
        packed.append(_pack(item, options))
        size += len(packed[-1]) + 32  # Python's own share, which is most of what a tiny item takes.
    yield ShardInput(number, [ItemSplit(packed, size, first)])


def _pack(item: Any, options: ReadOptions) -> bytes | str:
    """Copy what is needed of an item: the rest may not travel, and the iterable may reuse the object."""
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
        data = msgspec.msgpack.encode(wanted, enc_hook=_plain)
    except UnicodeError as error:
        return str(not_unicode(error))
    except RecursionError:
        return str(options.too_deep())
    except (TypeError, OverflowError) as error:
        return str(error)
    return data if len(data) <= options.max_record_bytes else str(options.too_large())


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str | Mapping | range):
        return dict(value) if isinstance(value, Mapping) else str(value[:]) if isinstance(value, str) else list(value)
    raise TypeError(f"it holds an object of the type {type(value).__name__}, which is not text, ids or messages")
