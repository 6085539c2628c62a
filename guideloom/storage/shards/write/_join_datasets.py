"""Joining datasets by renumbering their shards, which is the work of `merge`."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

import msgspec
import numpy as np
import xxhash

from guideloom._core import Progress
from guideloom._io import scan_file
from guideloom.errors import ManifestError, SchemaError, ShardExistsError
from guideloom.storage.shards._catalog import (
    MAX_SHARD,
    Catalog,
    FileEntry,
    ShardEntry,
    checksum_mismatch,
    encode_catalog,
)
from guideloom.storage.shards._location import Location
from guideloom.storage.shards._names import VALIDATION, commit_record_name, marker_name
from guideloom.storage.shards._schema import Schema, refuse_selection
from guideloom.storage.shards.directory import Listing, hard_link, read_catalog, read_incomplete_marker, read_manifest
from guideloom.storage.shards.read import ShardTable, shard_table
from guideloom.storage.shards.write._claim import Claim, in_turn
from guideloom.storage.shards.write._staging import StagedFile

_TEMPLATE = "chat_template"

# Takes the sources, the output and the table that the output will have. Checks that what lies beside the sources'
# shards, such as columns, can be carried to the output. Returns the function that carries it.
Carry: TypeAlias = Callable[[Sequence[Location], Location, ShardTable], Callable[[], None]]


def join_datasets(sources: Sequence[Location], output: Location, carry: Carry, progress: Progress) -> None:
    """Join the sources, and also their held-out data. Nothing is written until both joins are known to be possible."""
    jobs = [_Join(sources, output)]
    children = [source.child(VALIDATION) for source in sources]
    if held_out := [child for child in children if child.holds_dataset()]:
        jobs.insert(0, _Join(held_out, output.child(VALIDATION)))  # First, so that a readable output is complete.
    with in_turn(output):
        _run(jobs, carry, progress)


def _run(jobs: list["_Join"], carry: Carry, progress: Progress) -> None:
    unfinished = [job for job in reversed(jobs) if not job.is_finished()]
    carriers = {job: carry(job.sources, job.output, job.table) for job in unfinished}
    for job in unfinished:
        take = job.claim.take if job.was_begun else job.claim.take_empty
        take("Run the same merge again to finish it.", job.name)
    done, total = 0, sum(len(job.shards) for job in jobs)
    for job in jobs:
        for number in range(len(job.shards)):
            if job in unfinished:
                job.place(number)
            done += 1
            progress(done, total)
        if job in unfinished:
            carriers[job]()
        job.claim.release()


class _Join:
    """The join into one directory: the output, or the output's held-out data. The constructor writes nothing."""

    def __init__(self, sources: Sequence[Location], output: Location) -> None:
        self.sources, self.output = sources, output
        catalogs = [read_catalog(source.directory()) for source in sources]
        schema = _with_common_template(sources, [catalog.schema for catalog in catalogs])
        self.was_begun = False  # By an earlier run.
        self.shards: list[tuple[Location, ShardEntry]] = []
        for source, catalog in zip(sources, catalogs, strict=True):
            refuse_selection(catalog.schema, source.path)
            if _comparable(catalog.schema) != _comparable(schema):
                raise SchemaError(
                    f"{source.path} holds {catalog.schema}, but {sources[0].path} holds {schema}. "
                    "Only datasets of one schema can be merged."
                )
            self.shards += [(source, shard) for shard in catalog.shards]
        if len(self.shards) > MAX_SHARD + 1:
            raise ValueError(f"The inputs have {len(self.shards):,} shards, and a dataset can have {MAX_SHARD + 1:,}.")
        self.claim = Claim(output)
        self.name = xxhash.xxh3_128_hexdigest(
            b"".join(encode_catalog(catalog.without_checksums()) for catalog in catalogs)
        )
        renumbered = [msgspec.structs.replace(shard, number=number) for number, (_, shard) in enumerate(self.shards)]
        self._result = Catalog(schema, renumbered)
        self.table = shard_table(self.claim.directory, self._result)

    def is_finished(self) -> bool:
        """Say whether an earlier run has made the result. Raises if the directory holds anything else."""
        target = self.claim.directory
        if not target.is_used():
            return False
        listing = Listing(target)
        marker = read_incomplete_marker(target)
        if marker and marker.job == self.name:
            self.was_begun = True
            return False
        with suppress(ManifestError):
            sealed = None if marker or listing.marked else read_manifest(target)
            if sealed and sealed.has_same_data(self._result):
                needed = {
                    name for shard in sealed.shards for name in (commit_record_name(shard.number), *shard.names())
                }
                if needed <= listing.names:
                    return True
        reason = "already holds another dataset, or part of one"
        raise ShardExistsError(f"{target.path} {reason}. Merge into a new directory.")

    def place(self, number: int) -> None:
        """Commit one shard of the result."""
        target = self.claim.directory
        source, shard = self.shards[number]
        renumbered = self._result.shards[number]
        folder = target.mark(marker_name(number))
        for part, file in shard.files.items():
            staged = os.path.join(folder, f"{os.urandom(8).hex()}.{part}")
            _link_or_copy(source, source.directory().file(shard.name(part)), file, staged)
            target.put(staged, renumbered.name(part))
        target.publish(
            commit_record_name(number), encode_catalog(Catalog(self._result.schema, [renumbered])), replace=True
        )
        target.unmark(marker_name(number))


def _with_common_template(sources: Sequence[Location], schemas: Sequence[Schema]) -> Schema:
    """Return the first schema, with its chat template only if every schema has it. Release 0.2.0 stored none."""
    templates = [(source, schema.attributes.get(_TEMPLATE)) for source, schema in zip(sources, schemas, strict=True)]
    known = [(source, template) for source, template in templates if template is not None]
    for source, template in known:
        if template != known[0][1]:
            raise SchemaError(
                f"{known[0][0].path} and {source.path} were built with different chat templates. Build them with one "
                "--chat-template."
            )
    return schemas[0] if len(known) == len(schemas) else _without_template(schemas[0])


def _without_template(schema: Schema) -> Schema:
    attributes = {name: value for name, value in schema.attributes.items() if name != _TEMPLATE}
    return msgspec.structs.replace(schema, attributes=attributes)


def _comparable(schema: Schema) -> Schema:
    """Return the part of a schema that all sources must share.

    The chat template is compared separately. The tokenizer's name is left out, since one build may have given the same
    tokenizer by name and another by file.
    """
    schema = _without_template(schema)
    tokenizer = schema.attributes.get("tokenizer")
    if not isinstance(tokenizer, dict) or "fingerprint" not in tokenizer:
        return schema
    return msgspec.structs.replace(schema, attributes={**schema.attributes, "tokenizer": {**tokenizer, "name": None}})


def _link_or_copy(source: Location, path: str, file: FileEntry, staged: str) -> None:
    """Stage a file as a hard link, or else as a checked copy. Committed files never change, so datasets can share."""
    with suppress(OSError):
        if os.stat(path).st_size == file.size:
            hard_link(os.path.realpath(path), staged)
            return
    with suppress(FileNotFoundError):
        os.unlink(staged)  # A link that was made despite its error: writing to it would destroy the input.
    copy = StagedFile(staged)
    for chunk in scan_file(source.backend(scan=True), path, file.size):
        copy.add(np.frombuffer(chunk, np.uint8))
    if copy.finish() != file:
        raise checksum_mismatch(path)
