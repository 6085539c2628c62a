"""Line numbers in files that are split between shards. They take an extra pass over such a file, to count newlines."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from guideloom._ingest.files import CHUNK
from guideloom.corpus.jobs import Runner
from guideloom.corpus.make._output import Output
from guideloom.corpus.make._splits import FileSplit, ShardInput


def with_line_numbers(
    todo: list[ShardInput], shards: Sequence[ShardInput], runner: Runner, output: Output, task: int, tasks: int
) -> list[ShardInput]:
    """Return `todo`, which are some of all `shards`, with `lines_before` set in each split."""
    last = {split.source.path: split.start for _, split in _cut_by_lines(todo)}
    if not last:
        return todo
    needed = [(n, split) for n, split in _cut_by_lines(shards) if split.start < last.get(split.source.path, 0)]
    # Array tasks each begin with their own splits and share the counts. So, together, they read a file about once.
    order = [split for _, split in sorted(needed, key=lambda entry: (entry[0] - task) % tasks)]
    counts = dict(runner.map(partial(_count_lines, output if tasks > 1 else None), order))
    before: dict[tuple[str, int | None], int] = {}
    for _, split in needed:
        path = split.source.path
        before[path, split.end] = before.get((path, split.start), 0) + counts[split.key]

    def numbered(split: Any) -> Any:
        return split._replace(lines_before=before.get((split.source.path, split.start), 0))

    return [shard._replace(splits=list(map(numbered, shard.splits))) for shard in todo]


def _cut_by_lines(shards: Iterable[ShardInput]) -> list[tuple[int, FileSplit]]:
    return [(s.number, split) for s in shards for split in s.splits if isinstance(split, FileSplit) and split.by_lines]


def _count_lines(shared: Output | None, split: FileSplit) -> tuple[str, int]:
    """Return a split's key and its count of newlines, which another array task may have left in `shared`."""
    name = f"lines-{split.key}.json"
    if shared and (known := shared.read_note(name, int)) is not None:
        return split.key, known
    count, left = 0, split.size
    with split.source.open() as file:
        file.seek(split.start)
        while left and (data := split.source.read(file, min(CHUNK, left))):
            count += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
            left -= len(data)
    if shared:
        shared.write_note(name, count)
    return split.key, count
