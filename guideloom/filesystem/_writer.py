"""Writing shards, and the commit.

A shard is staged under its marker, then committed in this order:

1. Its files are synced and moved to names that hold their checksums. So they never replace other content.
2. Its commit record is published, atomically and (unless overwriting) exclusively. This alone makes it exist.
3. The marker goes, along with what other writers staged under it: they have lost, and find that out.

Stopped at any point, that leaves the old state or the new one. A marker without a record makes readers refuse.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from guideloom._support import whole_number
from guideloom.errors import ClosedError, ManifestError, SchemaError, ShardExistsError, UnfinishedError
from guideloom.filesystem._catalog import (
    MANIFEST,
    MAX_SHARD,
    ORIGIN_PARTS,
    Catalog,
    Schema,
    Shard,
    encode,
    marker_name,
    record_name,
)
from guideloom.filesystem._directory import Directory
from guideloom.filesystem._manifest import Listing, read_manifest, read_record
from guideloom.filesystem._staging import StagedFile, StagedOffsets

_BUFFERED = 4 * 2**20  # Bytes held in memory, over all of a writer's shards.
_PER_ITEM = 100  # About what Python spends on keeping one buffer and its length.


class _Draft:
    """One shard in progress."""

    def __init__(self, folder: str, parts: Sequence[str]) -> None:
        self.rows = self.records = 0
        self.failed = False
        self.data: dict[str, StagedFile] = {}
        self.offsets: dict[str, StagedOffsets] = {}
        self._prefix = os.path.join(folder, os.urandom(8).hex())
        self.begin(parts)

    def begin(self, parts: Sequence[str]) -> None:
        for part in parts:
            if part in ("rows", "payloads", "origins"):
                self.data[part] = StagedFile(f"{self._prefix}.{part}")
            else:
                self.offsets[part] = StagedOffsets(f"{self._prefix}.{part}", indexed=part in ("offsets", "spans"))

    @property
    def files(self) -> dict[str, StagedFile]:
        return {**self.data, **self.offsets}

    def finish(self, number: int) -> Shard:
        files = {part: file.finish() for part, file in self.files.items()}
        spans = self.offsets["spans"].index.count if "spans" in files else 0
        return Shard(number, self.rows, self.records, self.offsets["offsets"].index.longest, spans, files)

    def discard(self) -> None:
        self.failed = True
        for file in self.files.values():
            with suppress(OSError):
                os.unlink(file.path)


class ShardWriter:
    """Takes checked, encoded records for any number of shards. Safe to use from several threads."""

    def __init__(self, directory: Directory, schema: Schema, *, overwrite: bool = False) -> None:
        self._directory, self._overwrite = directory, overwrite
        self._schema = self._agree_on(schema)
        self._drafts: dict[int, _Draft] = {}
        self._committed: dict[int, Shard] = {}
        self._unflushed: set[int] = set()
        self._buffered = 0
        self._lock = threading.RLock()

    def _agree_on(self, schema: Schema) -> Schema:
        """Return the schema of the shards that are there, so that new ones keep their attributes."""
        directory = self._directory
        try:
            sealed = read_manifest(directory)
            existing = sealed or read_record(directory, 0)
        except ManifestError as error:
            if type(error) is not ManifestError or not self._overwrite:
                raise
            return schema
        if sealed and not self._overwrite:  # Once it is unsealed, nothing would show that the last shard is lost.
            for gap in Listing(directory).gaps(len(sealed.shards)).values():
                raise gap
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
            draft = self._draft(shard)
            try:
                draft.data["rows"].add(rows)
                draft.offsets["offsets"].lengths += lengths
                self._buffered += rows.nbytes + _PER_ITEM * (1 + len(lengths) + len(spans))
                if spans:
                    draft.offsets["spans"].lengths += spans
                    draft.offsets["payload_offsets"].lengths += map(len, payloads)
                    draft.data["payloads"].add(joined := memoryview(b"".join(payloads)))
                    self._buffered += len(joined)
                if origins is not None or "origins" in draft.data:
                    self._add_origins(draft, origins or [b""] * len(lengths))
                draft.rows += len(rows)
                draft.records += len(lengths)
            except BaseException:
                with self._failing(shard):
                    raise
            self._unflushed.add(shard)
            if self._buffered > _BUFFERED:
                self._flush()

    def _add_origins(self, draft: _Draft, origins: Sequence[bytes]) -> None:
        if "origins" not in draft.data:
            draft.begin(ORIGIN_PARTS)
            draft.offsets["origin_offsets"].lengths += [0] * draft.records
        joined = memoryview(b"".join(origins))
        draft.data["origins"].add(joined)
        draft.offsets["origin_offsets"].lengths += map(len, origins)
        self._buffered += len(joined)

    def counts(self, shard: int) -> tuple[int, int]:
        """Return the rows and records that this writer has put into a shard."""
        known = self._drafts.get(shard) or self._committed.get(whole_number("shard", shard, 0, MAX_SHARD))
        return (known.rows, known.records) if known else (0, 0)

    def commit(self, shard: int) -> None:
        with self._lock:
            if shard in self._committed:
                return
            draft, directory = self._draft(shard), self._directory
            with self._failing(shard), directory.committing(marker_name(shard)):
                if self._is_taken(shard):
                    raise FileExistsError
                entry, replaced = draft.finish(shard), self._names_in_use(shard)
                for part, file in draft.files.items():
                    directory.put(file.path, entry.name(part))
                directory.publish(record_name(shard), encode(Catalog(self._schema, [entry])), replace=self._overwrite)
                directory.delete(MANIFEST)  # In case it was sealed since this shard was begun.
                if replaced:
                    with directory.if_unpinned() as free:
                        for name in replaced - entry.names() - self._names_in_use(shard) if free else ():
                            directory.delete(name)
                directory.unmark(marker_name(shard))
            self._committed[shard] = entry
            self._unflushed.discard(shard)
            del self._drafts[shard]

    def commit_all(self) -> None:
        """Commit every shard that can be committed, then raise the first failure."""
        failures = []
        for shard in sorted(self._drafts):
            try:
                self.commit(shard)
            except Exception as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def abandon(self) -> None:
        """Free the space of what is not committed. The markers stay, so that nobody reads a dataset with a hole."""
        with self._lock:
            for draft in self._drafts.values():
                draft.discard()

    def _is_taken(self, shard: int) -> bool:
        return not self._overwrite and self._directory.read(record_name(shard)) is not None

    def _names_in_use(self, shard: int) -> set[str]:
        with suppress(ManifestError):
            if self._overwrite and (record := read_record(self._directory, shard)):
                return record.shards[0].names()
        return set()

    def _draft(self, shard: int) -> _Draft:
        if type(shard) is not int or shard not in self._drafts:
            self._begin(whole_number("shard", shard, 0, MAX_SHARD))
        draft = self._drafts[shard]
        if draft.failed:
            raise UnfinishedError(
                f"An earlier write to shard {shard} of {self._directory.path} failed, so it cannot be committed. "
                "Write the whole shard again with a new writer."
            )
        return draft

    def _begin(self, shard: int) -> None:
        if shard in self._drafts:
            return
        if shard in self._committed:
            raise ClosedError(f"This writer has committed shard {shard} of {self._directory.path}. Use a new number.")
        folder = self._claim(shard)
        if folder is None:
            raise ShardExistsError(
                f"{self._directory.file(record_name(shard))} shows that shard {shard} is already written. "
                "Use another shard or directory, or replace it with sync_writer(overwrite=True)."
            )
        self._directory.delete(MANIFEST)
        self._drafts[shard] = _Draft(folder, self._schema.parts)

    def _claim(self, shard: int) -> str | None:
        """Mark a shard and return the folder to stage it in, unless it is taken."""
        directory, marker = self._directory, marker_name(shard)
        if self._is_taken(shard):
            return None
        folder = directory.mark(marker)
        if not self._is_taken(shard):
            return folder
        with suppress(FileNotFoundError), directory.committing(marker):  # A rival may have cleared up before we marked.
            directory.unmark(marker)
        return None

    def _flush(self) -> None:
        while self._unflushed:
            shard = self._unflushed.pop()
            with self._failing(shard):
                for file in self._drafts[shard].files.values():
                    file.flush()
        self._buffered = 0

    @contextmanager
    def _failing(self, shard: int) -> Iterator[None]:
        """After any failure, the shard's files may hold part of a record: it must never be committed."""
        try:
            yield
        except BaseException as error:
            self._drafts[shard].discard()
            self._unflushed.discard(shard)
            record = record_name(shard)
            if isinstance(error, FileExistsError | FileNotFoundError) and self._directory.read(record) is not None:
                raise ShardExistsError(
                    f"Another writer committed {self._directory.file(record)} first, and its shard stands. "
                    "Give each writer shard numbers of its own."
                ) from None
            error.add_note(f"Shard {shard} of {self._directory.path} is unfinished. Write it again with a new writer.")
            raise
