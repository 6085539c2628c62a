"""The writer that users hold. It checks and encodes records, and hands them to a `ShardWriter`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import zip_longest
from typing import Any, Generic, Self, TypeVar

from guideloom._core import whole_number
from guideloom.errors import ClosedError
from guideloom.storage._tokenizer import BUILD_FOLDER, TOKENIZER_FILE
from guideloom.storage.formats import as_rows
from guideloom.storage.shards import MAX_SHARD, Location, Schema
from guideloom.storage.shards.write import ShardWriter, refuse_file
from guideloom.storage.writing._bulk import EncodedRecords, JoinedRecords, encode_together
from guideloom.storage.writing._encoding import Encoded
from guideloom.storage.writing._metadata import encode_origin, encode_origins, refuse_other_attributes

In = TypeVar("In")

_TOGETHER = 512  # Records of a list that are encoded at once.
_USE_A_WRITER_EACH = (
    "Call storage.sync_writer() in each process, with shards of its own, or send the records back to one."
)


class Writer(Generic[In]):
    """Appends records to numbered shards. Any number of writers can work at once, each on shards of its own.

    Leaving a `with` block normally commits; leaving it by an exception leaves the open shards unfinished. An open
    writer belongs to the process that opened it, whose threads can share it.
    """

    def __init__(
        self,
        location: Location,
        schema: Schema,
        encode: Callable[[In], Encoded],
        overwrite: bool,
        storage_format: Any,
        tokenizer_json: bytes | None,
    ) -> None:
        self._location = location
        self._schema = schema
        self._encode = encode
        self._overwrite = overwrite
        self._format = storage_format
        self._tokenizer_json = tokenizer_json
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
            f"{_USE_A_WRITER_EACH}"
        )

    def __getstate__(self) -> dict[str, Any]:
        if self._shards is not None:
            raise TypeError(
                f"The writer of {self._location.path} is open, so it cannot be pickled. {_USE_A_WRITER_EACH}"
            )
        return self.__dict__

    def open(self) -> Self:
        """Check what the directory already holds, and return this writer."""
        if self._shards is None:
            refuse_file(self._location)
            directory = self._location.directory()
            if self._schema.attributes and not self._overwrite:
                refuse_other_attributes(directory, self._schema.attributes)
            shards = ShardWriter(directory, self._schema, overwrite=self._overwrite)
            if self._tokenizer_json:
                folder = self._location.child(BUILD_FOLDER).directory()
                folder.publish(TOKENIZER_FILE, self._tokenizer_json, replace=True)
            self._shards = shards
            self._owner = os.getpid()
        elif self._owner != os.getpid():
            raise self._in_another_process()
        return self

    def append(self, shard: int, data: In, *, origin: Mapping[str, Any] | None = None) -> None:
        """Add one record. If it is refused, nothing of it is written and the writer goes on working.

        `origin` has any of "file", "line" and "id". `trace` and `guideloom show` give it back.
        """
        shards = self._opened
        origins = None if origin is None else [encode_origin(origin)]
        rows, lengths, spans, payloads = self._encode(data)
        shards.add(shard, rows, lengths, spans=spans, payloads=payloads, origins=origins)

    def extend(
        self, shard: int, records: Iterable[In], *, origins: Iterable[Mapping[str, Any] | None] | None = None
    ) -> None:
        """Append each record in turn. If a record is refused, the earlier records stay. A list is quickest.

        `origins` has an origin, or None, for each record. If `records` has a length, all origins are checked first.
        """
        for name, given in (("records", records), ("origins", origins)):
            if isinstance(given, str | bytes | Mapping):
                raise TypeError(f"extend takes several {name}, not one {type(given).__name__}. Use append for one.")
        if origins is not None and not isinstance(records, Sized):
            return self._extend_in_step(shard, records, origins)
        encoded = None if origins is None else encode_origins(origins, len(records))  # type: ignore[arg-type]
        start = 0
        for rows, lengths, spans, payloads in self._encode_all(records):
            own = None if encoded is None else encoded[start : start + len(lengths)]
            self._opened.add(shard, rows, lengths, spans=spans, payloads=payloads, origins=own)
            start += len(lengths)

    def _extend_in_step(self, shard: int, records: Iterable[In], origins: Iterable[Any]) -> None:
        ended: Any = object()
        for count, (data, origin) in enumerate(zip_longest(records, origins, fillvalue=ended)):
            if data is ended or origin is ended:
                short = "records" if data is ended else "origins"
                raise ValueError(f"The {short} ended after {count:,}. Give one origin, or None, for each record.")
            self.append(shard, data, origin=origin)

    def _encode_all(self, records: Iterable[In]) -> Iterator[Encoded]:
        """Encode the records in order, several at a time where that is possible."""
        if isinstance(records, JoinedRecords):
            yield as_rows(records.rows, self._format.stream_dtype), records.lengths.tolist(), (), ()
        elif isinstance(records, EncodedRecords):
            yield from records.records
        elif isinstance(records, list | tuple):
            for start in range(0, len(records), _TOGETHER):
                some = records[start : start + _TOGETHER]
                together = encode_together(self._format, some)
                yield from [together] if together else map(self._encode, some)
        else:  # A generator may refill one buffer, so its records cannot wait.
            yield from map(self._encode, records)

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
        """Finish a shard now, so that it survives whatever happens next. A shard with no records is made empty.

        More shards may follow, so the dataset cannot be opened until this writer is closed.
        """
        self._opened.commit(shard, may_go_on=True)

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
        shards = self._shards
        self._shards = None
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


def begin_shard(writer: Writer[Any], shard: int) -> None:
    """Open a shard, so that closing the writer commits it even without records."""
    writer._opened.begin(shard)
