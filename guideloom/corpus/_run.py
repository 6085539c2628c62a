"""The course of one run: find the shards that are missing, have them made, and seal the dataset once all are in."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from guideloom._shards import MAX_SHARD
from guideloom.corpus._lines import NO_SEPARATOR
from guideloom.corpus._output import Output
from guideloom.corpus._pieces import FilePiece, ShardInput, count_newlines
from guideloom.corpus._runners import Local, Meter, OnExecutor, Progress
from guideloom.corpus._shard import Job
from guideloom.corpus._summary import BuildSummary, merged, total
from guideloom.errors import UnfinishedError


class Run:
    """One process's share of a build: all of it, or that of one array task."""

    def __init__(self, job: Job, runner: Local | OnExecutor, task: int, tasks: int, overwrite: bool) -> None:
        self._job, self._output, self._runner, self._task, self._tasks = job, job.output, runner, task, tasks
        self._objection = None if overwrite else self._output.objection()
        self._claimed = False
        self._keys: list[str] = []
        self._kept = self._files = 0

    def make(self, shards: Iterable[ShardInput], progress: Progress | None) -> None:
        waiting = self._unfinished(shards)
        todo: Iterable[ShardInput]
        if isinstance(shards, Sequence):
            todo = self._with_line_numbers(list(waiting), shards)
        else:  # A small iterable is not worth starting processes for.
            first = list(islice(waiting, 2))
            todo = first if len(first) < 2 else chain(first, waiting)
        meter = Meter(todo if isinstance(todo, Sequence) else None)
        with meter.shown(progress):
            self._runner.make(self._job, todo, meter)

    def finish(self) -> BuildSummary:
        """Seal the dataset if every shard is in, and add up the reports."""
        output, count = self._output, len(self._keys)
        reports = output.reports() if output.has_reports(count) else output.reports(self._is_own)
        finished = [number for number, key in enumerate(self._keys) if output.matches(reports.get(number), key)]
        complete = len(finished) == count
        if complete:
            if output.has_surplus(count):
                self._claim()
            output.seal(count)
        elif set(filter(self._is_own, range(count))) - set(finished):
            raise UnfinishedError(
                f"Shards that were just made are not in {output.location.path}. Check that all workers see the same "
                "directory, and that no other build writes to it."
            )
        counted = [reports[number] for number in finished if complete or self._is_own(number)]
        for concern in merged(concern for report in counted for concern in report.concerns):
            if concern.reason != NO_SEPARATOR.reason or concern.count == self._files:  # Some files may well lack it.
                warnings.warn(str(concern), stacklevel=3)
        summary = total(report.summary for report in counted)
        summary.complete, summary.shards_kept = complete, self._kept
        return summary

    def _is_own(self, number: int) -> bool:
        return number % self._tasks == self._task

    def _claim(self) -> None:
        if self._objection:
            raise self._objection
        if not self._claimed:
            self._output.claim(self._job.tokenizer.definition)
            self._claimed = True

    def _unfinished(self, shards: Iterable[ShardInput]) -> Iterator[ShardInput]:
        reports = self._output.reports(self._is_own)
        for shard in shards:
            if shard.number > MAX_SHARD:
                raise ValueError(f"A dataset can have {MAX_SHARD + 1:,} shards. Raise --shard-bytes.")
            self._keys.append(shard.key)
            self._files += sum(isinstance(piece, FilePiece) and not piece.start for piece in shard.pieces)
            if self._output.matches(reports.get(shard.number), self._keys[-1]):
                self._kept += 1
            elif self._is_own(shard.number):
                self._claim()
                yield shard

    def _with_line_numbers(self, todo: list[ShardInput], shards: Sequence[ShardInput]) -> list[ShardInput]:
        """Count the lines before each piece of a file that was cut."""
        last = {piece.source.path: piece.start for _, piece in _cut_by_lines(todo)}
        needed = [(n, piece) for n, piece in _cut_by_lines(shards) if piece.start < last.get(piece.source.path, 0)]
        # Array tasks each begin with their own pieces and share the counts. So, together, they read a file about once.
        order = [piece for _, piece in sorted(needed, key=lambda entry: (entry[0] - self._task) % self._tasks)]
        counts = dict(self._runner.map(_LineCounter(self._output if self._tasks > 1 else None), order))
        before: dict[tuple[str, int | None], int] = {}
        for _, piece in needed:
            path = piece.source.path
            before[path, piece.end] = before.get((path, piece.start), 0) + counts[piece.key]

        def numbered(piece: Any) -> Any:
            return piece._replace(lines_before=before.get((piece.source.path, piece.start), 0))

        return [shard._replace(pieces=list(map(numbered, shard.pieces))) for shard in todo]


def _cut_by_lines(shards: Iterable[ShardInput]) -> list[tuple[int, FilePiece]]:
    return [(s.number, piece) for s in shards for piece in s.pieces if isinstance(piece, FilePiece) and piece.by_lines]


class _LineCounter:
    def __init__(self, shared: Output | None) -> None:
        self._shared = shared

    def __call__(self, piece: FilePiece) -> tuple[str, int]:
        count = self._shared.line_count(piece.key) if self._shared else None
        if count is None:
            count = count_newlines(piece)
            if self._shared:
                self._shared.share_line_count(piece.key, count)
        return piece.key, count
