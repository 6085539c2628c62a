"""Writing shards, and the commit.

A shard is staged under its marker, then committed in this order:

1. Its files are synced and moved to names that hold their checksums. So they never replace other content.
2. Its commit record is published, atomically and (unless overwriting) exclusively. Only this makes the shard exist.
3. The marker goes, along with what other writers staged under it. Their commits will fail.

Stopped at any point, that leaves the old state or the new one. A marker without a commit record makes readers refuse
the dataset; `Listing` says what a marker beside a commit record means. A writer that may go on after a commit keeps
readers out with a pause entry, until it begins its next shard or closes.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from guideloom._core import keep_freed_memory, whole_number
from guideloom.errors import ClosedError, ManifestError, SchemaError, ShardExistsError, UnfinishedError
from guideloom.storage.shards._catalog import MAX_SHARD, Catalog, ShardEntry, encode_catalog, files_listed_in
from guideloom.storage.shards._names import (
    MANIFEST,
    commit_record_name,
    marker_name,
    note_name,
    pause_name,
    published_as,
)
from guideloom.storage.shards._schema import Schema
from guideloom.storage.shards.directory import (
    Directory,
    Listing,
    is_being_replaced,
    is_unfinished_rewrite,
    note_for,
    read_commit_record,
    read_manifest,
)
from guideloom.storage.shards.write._staging import StagedShard

_BUFFERED = 4 * 2**20  # Bytes held in memory, over all of a writer's shards.


class ShardWriter:
    """Writes records that are already checked and encoded, to any number of shards. Threads may share one writer."""

    def __init__(self, directory: Directory, schema: Schema, *, overwrite: bool = False) -> None:
        keep_freed_memory()
        self._directory = directory
        self._overwrite = overwrite
        self._schema = self._schema_to_write(schema)
        self._staged: dict[int, StagedShard] = {}
        self._found_marked: set[int] = set()  # Shards that an earlier writer may have died in.
        self._committed: dict[int, ShardEntry] = {}
        self._unflushed: set[int] = set()
        self._buffered = 0
        self._pause: str | None = None  # The entry that this writer has left between two shards.
        self._lock = threading.RLock()

    def _schema_to_write(self, schema: Schema) -> Schema:
        """Check `schema` against the existing shards. If it fits, return theirs, so new shards keep the attributes."""
        directory = self._directory
        try:
            sealed = read_manifest(directory)
            existing = sealed or read_commit_record(directory, 0)
        except ManifestError as error:
            if type(error) is not ManifestError or not self._overwrite:
                raise
            return schema
        # Writing deletes the manifest, and after that nothing would show that the last shard is lost.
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
                with self._discarding_on_error(shard):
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
        """Mark a shard as begun now, without waiting for its first record."""
        with self._lock:
            self._staged_shard(shard)

    def commit(self, shard: int, *, may_go_on: bool = False) -> None:
        """Make a shard exist. If the writer `may_go_on`, readers stay out until `commit_all`."""
        with self._lock:
            if shard in self._committed:
                return
            staged, directory = self._staged_shard(shard), self._directory
            with self._discarding_on_error(shard), directory.committing(marker_name(shard)):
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

    def _publish(self, entry: ShardEntry) -> None:
        """Publish a shard's commit record, and clear away what it replaces."""
        directory, shard = self._directory, entry.number
        record = encode_catalog(Catalog(self._schema, [entry]))
        old = self._record_to_replace(shard)
        if old == record:  # The note would go on to match the record, as if nothing had been committed.
            directory.delete(note_name(shard))
        directory.publish(commit_record_name(shard), record, replace=self._overwrite)
        directory.delete(MANIFEST)  # In case the dataset was sealed since this shard was begun.
        if old is None:
            return
        directory.delete(note_name(shard))
        with directory.if_unread() as unread:
            if unread:
                in_use = entry.names() | files_listed_in(self._record_to_replace(shard), shard)
                for name in files_listed_in(old, shard) - in_use:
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
        """Say whether a shard is committed, and this writer may not replace it."""
        return not self._overwrite and self._directory.read(commit_record_name(shard)) is not None

    def _record_to_replace(self, shard: int) -> bytes | None:
        return self._directory.read(commit_record_name(shard)) if self._overwrite else None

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
                f"{self._directory.file(commit_record_name(shard))} shows that shard {shard} is already written. "
                "Use another shard or directory, or replace it with sync_writer(overwrite=True)."
            )
        self._directory.delete(MANIFEST)
        self._staged[shard] = StagedShard(folder, self._schema.parts)
        self._end_pause()
        if self._overwrite:  # This writer takes over from any writer that paused at this shard.
            self._directory.delete(pause_name(shard, overwrite=False))
            self._directory.delete(pause_name(shard, overwrite=True))

    def _mark(self, shard: int) -> str | None:
        """Mark a shard, and return the folder to stage it in. Return None if the shard is taken."""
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
        """Remove our marker from a shard that a rival has committed. The rival may have tidied up before we made it."""
        directory, marker = self._directory, marker_name(shard)
        with suppress(FileNotFoundError), directory.committing(marker):
            if not is_being_replaced(directory, shard):
                directory.unmark(marker)

    def _tidy(self, shard: int) -> None:
        """Remove what a writer left behind that was stopped after its commit."""
        directory, marker = self._directory, marker_name(shard)
        with suppress(FileNotFoundError), directory.committing(marker):
            if not is_unfinished_rewrite(directory, shard):
                self._delete_temporary_records(shard)
                directory.delete(note_name(shard))
                directory.unmark(marker)

    def _delete_temporary_records(self, shard: int) -> None:
        """Remove what killed writers left of a shard's commit record. The caller holds the shard's commit lock."""
        for name in self._directory.names():
            if published_as(name) == commit_record_name(shard):
                self._directory.delete(name)

    def _flush(self) -> None:
        while self._unflushed:
            shard = self._unflushed.pop()
            with self._discarding_on_error(shard):
                self._staged[shard].flush()
        self._buffered = 0

    @contextmanager
    def _discarding_on_error(self, shard: int) -> Iterator[None]:
        """Give up a shard if the block raises: its files may hold part of a record, so it must never be committed."""
        try:
            yield
        except BaseException as error:
            self._staged[shard].discard()
            self._unflushed.discard(shard)
            record = commit_record_name(shard)
            if isinstance(error, FileExistsError | FileNotFoundError) and self._directory.read(record) is not None:
                if not self._overwrite:
                    self._withdraw(shard)
                raise ShardExistsError(
                    f"Another writer committed {self._directory.file(record)} first, and its shard stands. "
                    "Give each writer shard numbers of its own."
                ) from None
            error.add_note(f"Shard {shard} of {self._directory.path} is unfinished. Write it again with a new writer.")
            raise
