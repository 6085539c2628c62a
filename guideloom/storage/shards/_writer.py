"""Writing shards, and the commit.

A shard is staged under its marker, then committed in this order:

1. Its files are synced and moved to names that hold their checksums. So they never replace other content.
2. Its commit record is published, atomically and (unless overwriting) exclusively. This alone makes it exist.
3. The marker goes, along with what other writers staged under it: they have lost, and find that out.

Stopped at any point, that leaves the old state or the new one. A marker without a record makes readers refuse;
`_listing` says what one beside a record means. A writer that may go on after a commit keeps readers out with a pause
entry, until it begins its next shard or closes.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from guideloom._core import whole_number
from guideloom.errors import ClosedError, ManifestError, SchemaError, ShardExistsError, UnfinishedError
from guideloom.storage.shards._catalog import MAX_SHARD, Catalog, Schema, Shard, decode, encode
from guideloom.storage.shards._directory import (
    MANIFEST,
    Directory,
    marker_name,
    note_name,
    pause_name,
    published_as,
    record_name,
)
from guideloom.storage.shards._listing import Listing, is_being_replaced, is_unfinished_rewrite, note_for
from guideloom.storage.shards._manifest import read_manifest, read_record
from guideloom.storage.shards._staging import StagedShard

_BUFFERED = 4 * 2**20  # Bytes held in memory, over all of a writer's shards.


def _names_in(record: bytes | None, shard: int) -> set[str]:
    """Return the files that a commit record lists: none if it is missing or damaged."""
    with suppress(ManifestError):
        return decode(record or b"", "", shard).shards[0].names()
    return set()


class ShardWriter:
    """Takes checked, encoded records for any number of shards. Safe to use from several threads."""

    def __init__(self, directory: Directory, schema: Schema, *, overwrite: bool = False) -> None:
        self._directory, self._overwrite = directory, overwrite
        self._schema = self._schema_to_write(schema)
        self._staged: dict[int, StagedShard] = {}
        self._found_marked: set[int] = set()  # Shards that an earlier writer may have died in.
        self._committed: dict[int, Shard] = {}
        self._unflushed: set[int] = set()
        self._buffered = 0
        self._pause: str | None = None  # The entry that this writer has left between two shards.
        self._lock = threading.RLock()

    def _schema_to_write(self, schema: Schema) -> Schema:
        """Return the schema of the shards that are there, so that new ones keep their attributes."""
        directory = self._directory
        try:
            sealed = read_manifest(directory)
            existing = sealed or read_record(directory, 0)
        except ManifestError as error:
            if type(error) is not ManifestError or not self._overwrite:
                raise
            return schema
        # Once it is unsealed, nothing would show that the last shard is lost.
        if sealed and not self._overwrite and (gaps := Listing(directory).gaps(len(sealed.shards))):
            raise next(iter(gaps.values()))
        if existing is None:
            return schema
        same_attributes = schema.attributes in ({}, existing.schema.attributes)
        # A user's own format may read any data, but what it writes cannot pass for a built-in format's.
        if not existing.schema.accepts(schema) or existing.schema.format != schema.format or not same_attributes:
            if self._overwrite:
                return schema
            raise SchemaError(
                f"{directory.path} holds {existing.schema}, but this writer makes {schema}. Write to another "
                "directory, or replace every shard with sync_writer(overwrite=True)."
            )
        return existing.schema

    def add(
        self,
        shard: int,
        rows: Any,
        lengths: Sequence[int],
        *,
        spans: Sequence[int] = (),
        payloads: Sequence[memoryview] = (),
        origins: Sequence[bytes] | None = None,
    ) -> None:
        """Append records of these lengths, whose rows lie in one contiguous array (or view of bytes).

        `spans` are lengths too, with one payload each. `origins` are JSON objects, one for each record.
        """
        with self._lock:
            staged = self._staged_shard(shard)
            try:
                self._buffered += staged.add(rows, lengths, spans, payloads, origins)
            except BaseException:
                with self._failing(shard):
                    raise
            self._unflushed.add(shard)
            if self._buffered > _BUFFERED:
                self._flush()

    def counts(self, shard: int) -> tuple[int, int]:
        """Return the rows and records that this writer has put into a shard."""
        known = self._staged.get(shard) or self._committed.get(whole_number("shard", shard, 0, MAX_SHARD))
        return (known.rows, known.records) if known else (0, 0)

    def committed_counts(self) -> dict[int, tuple[int, int]]:
        """Return the rows and records of each shard that this writer has committed."""
        return {number: (shard.rows, shard.records) for number, shard in self._committed.items()}

    def begin(self, shard: int) -> None:
        """Mark a shard now, and not with its first record."""
        with self._lock:
            self._staged_shard(shard)

    def commit(self, shard: int, *, may_go_on: bool = False) -> None:
        """Make a shard exist. If the writer `may_go_on`, readers stay out until `commit_all`."""
        with self._lock:
            if shard in self._committed:
                return
            staged, directory = self._staged_shard(shard), self._directory
            with self._failing(shard), directory.committing(marker_name(shard)):
                if self._is_taken(shard):
                    raise FileExistsError
                entry = staged.finish(shard)
                for part, file in staged.files.items():
                    directory.put(file.path, entry.name(part))
                if may_go_on and len(self._staged) == 1:
                    self._pause = pause_name(shard, self._overwrite)
                    directory.publish(self._pause, b"\n", replace=True)
                self._publish(entry)
                if shard in self._found_marked:
                    self._delete_temporary_records(shard)
                directory.unmark(marker_name(shard))
            self._committed[shard] = entry
            self._unflushed.discard(shard)
            del self._staged[shard]

    def _publish(self, entry: Shard) -> None:
        """Publish a shard's commit record, and clear away what it replaces."""
        directory, shard = self._directory, entry.number
        record, old = encode(Catalog(self._schema, [entry])), self._record_to_replace(shard)
        if old == record:  # The note would go on to match the record, as if nothing had been committed.
            directory.delete(note_name(shard))
        directory.publish(record_name(shard), record, replace=self._overwrite)
        directory.delete(MANIFEST)  # In case it was sealed since this shard was begun.
        if old is None:
            return
        directory.delete(note_name(shard))
        with directory.if_unread() as unread:
            if unread:
                in_use = entry.names() | _names_in(self._record_to_replace(shard), shard)
                for name in _names_in(old, shard) - in_use:
                    directory.delete(name)

    def commit_all(self) -> None:
        """Commit every shard that can be committed, then raise the first failure."""
        failures = []
        for shard in sorted(self._staged):
            try:
                self.commit(shard)
            except Exception as error:
                failures.append(error)
        if failures:
            raise failures[0]
        self._end_pause()

    def _end_pause(self) -> None:
        if self._pause:
            self._directory.delete(self._pause)
            self._pause = None

    def abandon(self) -> None:
        """Free the space of what is not committed. The markers stay, so that nobody reads a dataset with a hole."""
        with self._lock:
            for staged in self._staged.values():
                staged.discard()

    def _is_taken(self, shard: int) -> bool:
        return not self._overwrite and self._directory.read(record_name(shard)) is not None

    def _record_to_replace(self, shard: int) -> bytes | None:
        return self._directory.read(record_name(shard)) if self._overwrite else None

    def _staged_shard(self, shard: int) -> StagedShard:
        if type(shard) is not int or shard not in self._staged:
            self._begin(whole_number("shard", shard, 0, MAX_SHARD))
        staged = self._staged[shard]
        if staged.failed:
            raise UnfinishedError(
                f"An earlier write to shard {shard} of {self._directory.path} failed, so it cannot be committed. "
                "Write the whole shard again with a new writer."
            )
        return staged

    def _begin(self, shard: int) -> None:
        if shard in self._staged:
            return
        if shard in self._committed:
            raise ClosedError(f"This writer has committed shard {shard} of {self._directory.path}. Use a new number.")
        folder = self._mark(shard)
        if folder is None:
            raise ShardExistsError(
                f"{self._directory.file(record_name(shard))} shows that shard {shard} is already written. "
                "Use another shard or directory, or replace it with sync_writer(overwrite=True)."
            )
        self._directory.delete(MANIFEST)
        self._staged[shard] = StagedShard(folder, self._schema.parts)
        self._end_pause()
        for overwrite in (False, True) if self._overwrite else ():  # This writer takes over from one that stopped here.
            self._directory.delete(pause_name(shard, overwrite))

    def _mark(self, shard: int) -> str | None:
        """Mark a shard and return the folder to stage it in, unless it is taken."""
        directory, marker = self._directory, marker_name(shard)
        if directory.is_marked(marker):
            self._found_marked.add(shard)
        if self._is_taken(shard):
            if shard in self._found_marked:
                self._tidy(shard)
            return None
        if (old := self._record_to_replace(shard)) is not None:
            directory.publish(note_name(shard), note_for(old), replace=True)  # Before the marker, which it explains.
        folder = directory.mark(marker)
        if not self._is_taken(shard):
            return folder
        self._withdraw(shard)
        return None

    def _withdraw(self, shard: int) -> None:
        """Remove the marker of a shard that a rival has won: it may have cleared up before we marked or staged."""
        directory, marker = self._directory, marker_name(shard)
        with suppress(FileNotFoundError), directory.committing(marker):
            if not is_being_replaced(directory, shard):
                directory.unmark(marker)

    def _tidy(self, shard: int) -> None:
        """Finish the work of a writer that was stopped after its commit."""
        directory, marker = self._directory, marker_name(shard)
        with suppress(FileNotFoundError), directory.committing(marker):
            if not is_unfinished_rewrite(directory, shard):
                self._delete_temporary_records(shard)
                directory.delete(note_name(shard))
                directory.unmark(marker)

    def _delete_temporary_records(self, shard: int) -> None:
        """Remove what killed writers left of a shard's commit record. The caller holds the shard's commit lock."""
        for name in self._directory.names():
            if published_as(name) == record_name(shard):
                self._directory.delete(name)

    def _flush(self) -> None:
        while self._unflushed:
            shard = self._unflushed.pop()
            with self._failing(shard):
                self._staged[shard].flush()
        self._buffered = 0

    @contextmanager
    def _failing(self, shard: int) -> Iterator[None]:
        """After any failure, the shard's files may hold part of a record: it must never be committed."""
        try:
            yield
        except BaseException as error:
            self._staged[shard].discard()
            self._unflushed.discard(shard)
            record = record_name(shard)
            if isinstance(error, FileExistsError | FileNotFoundError) and self._directory.read(record) is not None:
                if not self._overwrite:
                    self._withdraw(shard)
                raise ShardExistsError(
                    f"Another writer committed {self._directory.file(record)} first, and its shard stands. "
                    "Give each writer shard numbers of its own."
                ) from None
            error.add_note(f"Shard {shard} of {self._directory.path} is unfinished. Write it again with a new writer.")
            raise
