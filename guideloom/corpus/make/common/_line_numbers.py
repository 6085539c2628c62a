"""Line numbers in files that are split between shards. They take an extra pass over such a file, to count newlines."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from guideloom._ingest.files import CHUNK
from guideloom.corpus.jobs import ArrayTask, Runner
from guideloom.corpus.make.common._reports import read_json, write_json
from guideloom.corpus.make.common._splits import FileSplit, ShardInput
from guideloom.storage.shards import Location


def with_line_numbers(
    wanted: list[ShardInput], all_shards: Sequence[ShardInput], runner: Runner, output: Location, task: ArrayTask
) -> list[ShardInput]:
    """Return the wanted shards, with `lines_before` set in each split."""
    last_start = {split.source.path: split.start for _, split in _splits_by_lines(wanted)}
    if not last_start:
        return wanted
    to_count = [
        (number, split)
        for number, split in _splits_by_lines(all_shards)
        if split.start < last_start.get(split.source.path, 0)
    ]
    # Array tasks each begin with their own splits and share the counts. So, together, they read a file about once.
    own_first = [split for _, split in sorted(to_count, key=lambda entry: (entry[0] - task.number) % task.total)]
    counts = dict(runner.map(partial(_count_lines, None if task.is_alone else output), own_first))
    lines_before: dict[tuple[str, int | None], int] = {}  # By a file's path and a byte's place.
    for _, split in to_count:
        path = split.source.path
        lines_before[path, split.end] = lines_before.get((path, split.start), 0) + counts[split.key]

    def numbered(split: FileSplit) -> FileSplit:
        return split._replace(lines_before=lines_before.get((split.source.path, split.start), 0))

    return [shard._replace(splits=list(map(numbered, shard.splits))) for shard in wanted]


def _splits_by_lines(shards: Iterable[ShardInput]) -> list[tuple[int, FileSplit]]:
    """Return the splits that are some of a file's lines, each with the number of its shard."""
    return [
        (shard.number, split)
        for shard in shards
        for split in shard.splits
        if isinstance(split, FileSplit) and split.by_lines
    ]


def _count_lines(shared_output: Location | None, split: FileSplit) -> tuple[str, int]:
    """Return a split's key and its count of newlines, which another array task may have left in the output."""
    name = f"lines-{split.key}.json"
    known = read_json(shared_output, name, int) if shared_output else None
    if known is not None:
        return split.key, known
    count = 0
    bytes_left = split.size
    with split.source.open() as file:
        file.seek(split.start)
        while bytes_left and (data := split.source.read(file, min(CHUNK, bytes_left))):
            count += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
            bytes_left -= len(data)
    if shared_output:
        write_json(shared_output, name, count)
    return split.key, count
