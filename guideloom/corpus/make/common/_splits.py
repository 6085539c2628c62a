"""Cutting input files into shards. A shard's input is a list of splits, and a split is a file or a part of a file.

The cuts depend on the input and on `shard_bytes` alone. That is why neither workers nor restarts change the output.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from guideloom._ingest.files import InputFile, ReadOptions, Records, open_content, open_parquet, read_records
from guideloom._ingest.tokenizers import digest
from guideloom.corpus.jobs import Advance

ITEMS_SHARD_BYTES = 16 * 2**20  # For an iterable, whose size is not known, and whose shards pass through memory.


class FileSplit(NamedTuple):
    """A whole file, or the part from `start` to `end`. These count bytes if `by_lines`, and else Parquet row groups."""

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

    @property
    def paths(self) -> list[str]:
        return [self.source.address]

    def records(self, options: ReadOptions, advance: Advance) -> Records:
        return read_records(self.source, options, advance, self.start, self.end, self.lines_before)


class ShardInput(NamedTuple):
    """The input of one shard. The job's encoder reads the splits, which may be of any type with these attributes:

    - `size`, in bytes;
    - `file`, for the records' origins, or None;
    - `key`, a hash that changes when the input does;
    - `paths`, the files whose versions are in the key. Only an encoder that runs a user's code needs this.
    """

    number: int
    splits: Sequence[Any]

    @property
    def size(self) -> int:
        return sum(split.size for split in self.splits)

    @property
    def key(self) -> str:
        return digest([split.key for split in self.splits])

    def paths(self) -> list[str]:
        return [path for split in self.splits for path in split.paths]


def shards_of_text_files(files: Sequence[InputFile], options: ReadOptions, shard_bytes: int | None) -> list[ShardInput]:
    """Cut large files, and put small files together."""
    limit = shard_bytes or _default_shard_bytes(files, 2**18)
    return _grouped((split for file in files for split in _cut(file, options, limit)), limit, None)


def shards_of_whole_files(
    files: Sequence[InputFile], shard_bytes: int | None, max_files: int | None = None
) -> list[ShardInput]:
    """Put small files together, up to `max_files` in a shard."""
    limit = shard_bytes or _default_shard_bytes(files, 2**22)  # Media take less work than text, byte for byte.
    return _grouped((_whole(file, limit) for file in files if not file.is_marker), limit, max_files)


def _default_shard_bytes(files: Sequence[InputFile], scale: int) -> int:
    """Let shards grow with the root of the input: a small corpus keeps all cores busy, and a huge one has few files."""
    total = sum(file.size or 0 for file in files)
    return int(2 ** min(30, max(22, math.isqrt(total * scale).bit_length() - 1)))


def _grouped(splits: Iterable[FileSplit], shard_bytes: int, max_splits: int | None) -> list[ShardInput]:
    groups: list[list[FileSplit]] = []
    filled = 0
    for split in splits:
        if not groups or filled + split.size > shard_bytes or len(groups[-1]) == max_splits:
            groups.append([])
            filled = 0
        groups[-1].append(split)
        filled += split.size
    return [ShardInput(number, group) for number, group in enumerate(groups)]


def _whole(file: InputFile, shard_bytes: int) -> FileSplit:
    """A file of unknown size fills a shard."""
    return FileSplit(file, shard_bytes if file.size is None else file.size)


def _cut(file: InputFile, options: ReadOptions, shard_bytes: int) -> list[FileSplit]:
    whole = _whole(file, shard_bytes)
    if whole.size <= shard_bytes:
        return [whole]
    with open_content(file, options) as content:
        format = content.format
        has_record_per_line = format == "jsonl" or (format == "text" and options.split_text == "line")
        can_cut_at_lines = content.verbatim and has_record_per_line
    if can_cut_at_lines and file.can_seek():
        count = -(-whole.size // shard_bytes)
        edges = [whole.size * index // count for index in range(count + 1)]
        return [FileSplit(file, end - start, start, end, by_lines=True) for start, end in pairwise(edges)]
    return _cut_at_row_groups(file, shard_bytes) if format == "parquet" else [whole]


def _cut_at_row_groups(file: InputFile, shard_bytes: int) -> list[FileSplit]:
    with open_parquet(file) as table:
        groups = [table.metadata.row_group(group) for group in range(table.metadata.num_row_groups)]
    splits = [FileSplit(file, size=0, start=0, end=0)]
    for index, group in enumerate(groups):
        size = sum(group.column(column).total_compressed_size for column in range(group.num_columns))
        if splits[-1].size and splits[-1].size + size > shard_bytes:
            splits.append(FileSplit(file, size=0, start=index))
        splits[-1] = splits[-1]._replace(size=splits[-1].size + size, end=index + 1)
    return splits
