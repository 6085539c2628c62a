"""What a build learns of its input before it makes a shard.

All shards have the same fields and attributes, so the first records decide both. A kept field that no record has is
refused here too, since after the last shard that would cost the whole build.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from difflib import get_close_matches
from functools import partial
from itertools import islice
from typing import Any

from guideloom._ingest.files import MISSING, ReadOptions, field
from guideloom.corpus.jobs import Advance, Runner
from guideloom.corpus.make.common import ShardInput
from guideloom.errors import ColumnError, GuideLoomError

FIRST_RECORDS = 1000
_MAX_HELD_BYTES = 2**26  # Of an iterable, which cannot be read twice.


class InputSurvey:
    """Looks at the start of the input, as often as needed, without using an iterator of shards up."""

    def __init__(self, shards: Iterable[ShardInput]) -> None:
        self._shards = shards
        self._held: list[ShardInput] = []
        self._held_bytes = 0

    def shards(self) -> Iterable[ShardInput]:
        """Return all shards, for the build itself."""
        return self._shards if isinstance(self._shards, Sequence) else self._held_and_rest()

    def first_records(self, options: ReadOptions) -> Iterator[Any]:
        return islice(_records(self._shards_to_look_at(), options), FIRST_RECORDS)

    def require_kept_fields(
        self, options: ReadOptions, paths: Iterable[str], open_runner: Callable[[], AbstractContextManager[Runner]]
    ) -> None:
        """Refuse a field that no record has. If the first records lack it, a runner searches all the files."""
        for path in paths:
            if any(_has_field(record, path) for record in self.first_records(options)):
                continue
            first = next(self.first_records(options), MISSING)
            if first is MISSING:
                return  # The build says that there are no documents.
            if isinstance(self._shards, Sequence):
                with open_runner() as runner:
                    is_found = _is_in_files(path, self._shards, options, runner)
            else:
                is_found = self._is_in_items(path, options)
            if not is_found:
                similar = get_close_matches(path, list(_field_paths(first)), 1)
                advice = f"Did you mean {similar[0]!r}?" if similar else "Check the name."
                raise ColumnError(f"No record has the field {path!r}, which --keep names. {advice}")

    def _is_in_items(self, path: str, options: ReadOptions) -> bool:
        if any(_has_field(record, path) for record in _records(self._shards_to_look_at(), options)):
            return True
        if self._held_bytes > _MAX_HELD_BYTES:
            raise ColumnError(
                f"No item in the first {_MAX_HELD_BYTES // 2**20} MiB has the field {path!r}, which keep names. "
                "Check the name. If later items have it, give it to the first item too, with the value None."
            )
        return False

    def _shards_to_look_at(self) -> Iterator[ShardInput]:
        """Yield all shards of files, and as many of an iterable as may be held."""
        if isinstance(self._shards, Sequence):
            yield from self._shards
            return
        yield from self._held
        while self._held_bytes <= _MAX_HELD_BYTES and (shard := next(iter(self._shards), None)):
            self._held.append(shard)
            self._held_bytes += shard.size
            yield shard

    def _held_and_rest(self) -> Iterator[ShardInput]:
        while self._held:
            yield self._held.pop(0)
        yield from self._shards


class _FieldFound(GuideLoomError):
    """Ends a search on all workers."""


def _is_in_files(path: str, shards: Sequence[ShardInput], options: ReadOptions, runner: Runner) -> bool:
    try:
        runner.run(partial(_search, path, options), shards)
    except _FieldFound:
        return True
    return False


def _search(path: str, options: ReadOptions, shard: ShardInput, advance: Advance, _: int | None) -> None:
    for split in shard.splits:
        has_fixed_columns = split.file.lower().endswith(".parquet")
        for _line, record in split.records(options, advance):
            if _has_field(record, path):
                raise _FieldFound
            if has_fixed_columns and type(record) is dict and path.partition(".")[0] not in record:
                break


def _records(shards: Iterable[ShardInput], options: ReadOptions) -> Iterator[Any]:
    """Yield the dicts and texts. Bad records are reported when their shard is made."""
    for shard in shards:
        for split in shard.splits:
            for _, record in split.records(options, lambda _: None):
                if type(record) is dict or (type(record) is str and record):
                    yield record


def _has_field(record: Any, path: str) -> bool:
    return type(record) is dict and field(record, path) is not MISSING


def _field_paths(record: Any, prefix: str = "") -> Iterator[str]:
    for key, value in record.items() if type(record) is dict else ():
        yield f"{prefix}{key}"
        yield from _field_paths(value, f"{prefix}{key}.")
