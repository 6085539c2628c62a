"""The writer that users hold: it has records encoded and checked, and hands them to the shard files."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Self, TypeVar

from guideloom._shards import MAX_SHARD, Location, Schema, ShardWriter, refuse_file
from guideloom._util import whole_number
from guideloom.errors import ClosedError
from guideloom.storage._bulk import add_together

In = TypeVar("In")

_TOGETHER = 512
_ONE_EACH = "Call storage.sync_writer() in each process, with shards of its own, or send the records back to one."


class Writer(Generic[In]):
    """Appends records to numbered shards. Any number of writers can work at once, each on shards of its own.

    Leaving a `with` block normally commits; leaving it by an exception leaves the open shards unfinished. An open
    writer belongs to the process that opened it, whose threads can share it.
    """

    def __init__(
        self,
        location: Location,
        schema: Schema,
        add: Callable[[ShardWriter, int, In], None],
        overwrite: bool,
        storage_format: Any,
    ) -> None:
        self._location, self._schema, self._add, self._overwrite = location, schema, add, overwrite
        self._format = storage_format
        self._shards: ShardWriter | None = None
        self._owner = 0  # The process that opened it.
        self._written: dict[int, tuple[int, int]] | None = None  # Once closed, each committed shard's rows and records.

    @property
    def _opened(self) -> ShardWriter:
        if self._shards is None:
            raise ClosedError("This writer is not open. Use it in a `with` block, or call open() first.")
        if self._owner != os.getpid():
            raise self._in_another_process()
        return self._shards

    def _in_another_process(self) -> ClosedError:
        return ClosedError(
            f"The writer of {self._location.path} was opened by another process, which would never see these records. "
            f"{_ONE_EACH}"
        )

    def __getstate__(self) -> dict[str, Any]:
        if self._shards is not None:
            raise TypeError(f"The writer of {self._location.path} is open, so it cannot be pickled. {_ONE_EACH}")
        return self.__dict__

    def open(self) -> Self:
        """Check what the directory already holds, and return this writer."""
        if self._shards is None:
            refuse_file(self._location)
            self._shards = ShardWriter(self._location.directory(), self._schema, overwrite=self._overwrite)
            self._owner = os.getpid()
        elif self._owner != os.getpid():
            raise self._in_another_process()
        return self

    def append(self, shard: int, data: In) -> None:
        """Add one record. If it is refused, nothing of it is written and the writer goes on working."""
        self._add(self._opened, shard, data)

    def extend(self, shard: int, records: Iterable[In]) -> None:
        """Append each record in turn. If one is refused, those before it stay. A list of them is quickest."""
        if isinstance(records, str | bytes | Mapping):
            raise TypeError(f"extend takes several records, not one {type(records).__name__}. Use append for one.")
        if not isinstance(records, list | tuple):  # A generator may refill one buffer, so its records cannot wait.
            return self._add_each(shard, records)
        for start in range(0, len(records), _TOGETHER):
            some = records[start : start + _TOGETHER]
            if not add_together(self._opened, shard, self._format, some):
                self._add_each(shard, some)

    def _add_each(self, shard: int, records: Iterable[In]) -> None:
        for data in records:
            self._add(self._opened, shard, data)

    def length(self, shard: int) -> int:
        """Return how many rows of a stream, or how many documents, this writer has put into a shard.

        Once the writer is closed, only what it committed counts.
        """
        if self._shards is None and self._written is not None:
            rows, records = self._written.get(whole_number("shard", shard, 0, MAX_SHARD), (0, 0))
        else:
            rows, records = self._opened.counts(shard)
        return records if self._schema.kind == "documents" else rows

    def commit(self, shard: int) -> None:
        """Finish a shard now, so that it survives whatever happens next. A shard with no records is made empty."""
        self._opened.commit(shard)

    def close(self) -> None:
        """Commit every shard that is still open."""
        self._end(commit=True)

    def _end(self, *, commit: bool) -> None:
        if self._shards is None:
            return
        if self._owner != os.getpid():  # The staged files are the parent's: neither commit nor delete them.
            if commit:
                raise self._in_another_process()
            return
        shards, self._shards = self._shards, None
        try:
            if commit:
                shards.commit_all()
        finally:
            shards.abandon()
            self._written = shards.committed_counts()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._end(commit=kind is None)
