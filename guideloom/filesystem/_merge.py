"""Joining datasets by renumbering their shards."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import xxhash

from guideloom._shards import (
    HOLD,
    MANIFEST,
    MAX_SHARD,
    Catalog,
    File,
    Hold,
    Listing,
    Location,
    PathLike,
    Schema,
    Shard,
    StagedFile,
    encode,
    hold,
    holds,
    link,
    marker_name,
    read_catalog,
    read_hold,
    record_name,
    refuse_file,
    seal,
)
from guideloom.errors import DatasetNotFoundError, ManifestError, SchemaError, ShardCorruptError, ShardExistsError
from guideloom.filesystem._open import refuse_guideloom1
from guideloom.filesystem._verify import VALIDATION, holds_a_dataset
from guideloom.io import REPAIR, scan_file


def merge(
    inputs: Iterable[PathLike],
    output: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Make one sealed dataset of the inputs' shards, in order. They must share a schema, and stay as they are.

    Nothing is decoded. Files are hard-linked where the system allows, and copied otherwise. The inputs' held-out data,
    in `validation`, is merged into the output's. If it is interrupted, readers refuse the output until the same call is
    run again; once it has finished, that call changes nothing. `progress` is called with the shards done and the total.
    """
    if isinstance(inputs, str | os.PathLike):
        raise TypeError(f"inputs must be a list of datasets, such as [{os.fspath(inputs)!r}].")
    sources = [Location(path, storage_options) for path in inputs]
    if not sources:
        raise ValueError("inputs is empty. Name at least one dataset.")
    location = Location(output, storage_options)
    jobs = [_Merge(sources, location)]
    children = [source.child(VALIDATION) for source in sources]
    if held_out := [child for child in children if holds_a_dataset(child.directory())]:
        jobs.insert(0, _Merge(held_out, location.child(VALIDATION)))  # First, so that a readable output is complete.
    unfinished = [job for job in reversed(jobs) if not job.is_finished()]
    for job in unfinished:
        hold(job.target, Hold("Run the same merge again to finish it.", job.name))
    done, total = 0, sum(len(job.shards) for job in jobs)
    for job in jobs:
        for number in range(len(job.shards)):
            if job in unfinished:
                job.place(number)
            done += 1
            if progress:
                progress(done, total)
        seal(job.target, release=True)


class _Merge:
    """The making of one directory: the output, or its held-out data."""

    def __init__(self, sources: Sequence[Location], output: Location) -> None:
        catalogs = [read_catalog(source.directory(), to_copy=True) for source in sources]
        schema = catalogs[0].schema
        self.shards: list[tuple[Location, Shard]] = []
        for source, catalog in zip(sources, catalogs, strict=True):
            if _identity(catalog.schema) != _identity(schema):
                raise SchemaError(
                    f"{source.path} holds {catalog.schema}, but {sources[0].path} holds {schema}. "
                    "Only datasets of one schema can be merged."
                )
            self.shards += [(source, shard) for shard in catalog.shards]
        if len(self.shards) > MAX_SHARD + 1:
            raise ValueError(f"The inputs have {len(self.shards):,} shards, and a dataset can have {MAX_SHARD + 1:,}.")
        refuse_file(output)
        refuse_guideloom1(output)
        self.target = output.directory()
        self.name = xxhash.xxh3_128_hexdigest(b"".join(map(encode, catalogs)))
        renumbered = [msgspec.structs.replace(shard, number=number) for number, (_, shard) in enumerate(self.shards)]
        self._result = Catalog(schema, renumbered)

    def is_finished(self) -> bool:
        """Say whether an earlier run has made the result. Raises if the directory holds anything else."""
        try:
            listing, held = Listing(self.target), read_hold(self.target)
        except DatasetNotFoundError:
            return False
        used = listing.committed or listing.marked or listing.data or listing.names & {MANIFEST, HOLD}
        if not used or (held and held.job == self.name):
            return False
        with suppress(ManifestError):
            if not held and not listing.marked and holds(self.target, self._result):
                return True
        raise ShardExistsError(
            f"{self.target.path} already holds another dataset, or part of one. Merge into a new directory."
        )

    def place(self, number: int) -> None:
        """Commit one shard of the result."""
        target, (source, shard), renumbered = self.target, self.shards[number], self._result.shards[number]
        folder = target.mark(marker_name(number))
        for part, file in shard.files.items():
            staged = os.path.join(folder, f"{os.urandom(8).hex()}.{part}")
            _link_or_copy(source, source.directory().file(shard.name(part)), file, staged)
            target.put(staged, renumbered.name(part))
        target.publish(record_name(number), encode(Catalog(self._result.schema, [renumbered])), replace=True)
        target.unmark(marker_name(number))


def _identity(schema: Schema) -> Schema:
    """Leave out the tokenizer's name: one tokenizer may have been given by name here, and by file there."""
    tokenizer = schema.attributes.get("tokenizer")
    if not isinstance(tokenizer, dict) or "fingerprint" not in tokenizer:
        return schema
    return msgspec.structs.replace(schema, attributes={**schema.attributes, "tokenizer": {**tokenizer, "name": None}})


def _link_or_copy(source: Location, path: str, file: File, staged: str) -> None:
    """Committed files never change, so two datasets can share one."""
    with suppress(OSError):
        if os.stat(path).st_size == file.size:
            link(os.path.realpath(path), staged)
            return
    with suppress(FileNotFoundError):
        os.unlink(staged)  # A link that was made despite its error: writing to it would destroy the input.
    copy = StagedFile(staged)
    for chunk in scan_file(source.backend(scan=True), path, file.size):
        copy.add(np.frombuffer(chunk, np.uint8))
    if copy.finish() != file:
        raise ShardCorruptError(f"{path} does not match its checksum. {REPAIR}")
