"""Joining datasets by renumbering their shards."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import xxhash

from guideloom.errors import DatasetNotFoundError, SchemaError, ShardCorruptError, ShardExistsError
from guideloom.filesystem._catalog import (
    HOLD,
    MANIFEST,
    MAX_SHARD,
    Catalog,
    File,
    Schema,
    encode,
    marker_name,
    record_name,
)
from guideloom.filesystem._directory import Directory
from guideloom.filesystem._location import Location, PathLike
from guideloom.filesystem._manifest import Hold, Listing, hold, read_catalog, read_hold, seal
from guideloom.filesystem._open import refuse_guideloom1
from guideloom.filesystem._staging import StagedFile
from guideloom.filesystem._target import refuse_file
from guideloom.io._files import REPAIR, scan_file


def merge(
    inputs: Iterable[PathLike],
    output: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Make one sealed dataset of the inputs' shards, in order. They must share a schema, and stay as they are.

    Nothing is decoded. Files are hard-linked where the system allows, and copied otherwise. If it is interrupted,
    readers refuse the output until the same call is run again. `progress` is called with the shards done and the total.
    """
    if isinstance(inputs, str | os.PathLike):
        raise TypeError(f"inputs must be a list of datasets, such as [{os.fspath(inputs)!r}].")
    sources = [Location(path, storage_options) for path in inputs]
    if not sources:
        raise ValueError("inputs is empty. Name at least one dataset.")
    catalogs = [read_catalog(source.directory()) for source in sources]
    schema = catalogs[0].schema
    for source, catalog in zip(sources, catalogs, strict=True):
        if _identity(catalog.schema) != _identity(schema):
            raise SchemaError(
                f"{source.path} holds {catalog.schema}, but {sources[0].path} holds {schema}. "
                "Only datasets of one schema can be merged."
            )
    shards = [(source, shard) for source, catalog in zip(sources, catalogs, strict=True) for shard in catalog.shards]
    if len(shards) > MAX_SHARD + 1:
        raise ValueError(f"The inputs have {len(shards):,} shards, and a dataset can have {MAX_SHARD + 1:,}.")
    location = Location(output, storage_options)
    refuse_file(location)
    refuse_guideloom1(location)
    target = location.directory()
    _claim(target, xxhash.xxh3_128_hexdigest(b"".join(map(encode, catalogs))))
    for number, (source, shard) in enumerate(shards):
        renumbered = msgspec.structs.replace(shard, number=number)
        folder = target.mark(marker_name(number))
        for part, file in shard.files.items():
            staged = os.path.join(folder, f"{os.urandom(8).hex()}.{part}")
            _link_or_copy(source, source.directory().file(shard.name(part)), file, staged)
            target.put(staged, renumbered.name(part))
        target.publish(record_name(number), encode(Catalog(schema, [renumbered])), replace=True)
        target.unmark(marker_name(number))
        if progress:
            progress(number + 1, len(shards))
    seal(target, release=True)


def _identity(schema: Schema) -> Schema:
    """Leave out the tokenizer's name: one tokenizer may have been given by name here, and by file there."""
    tokenizer = schema.attributes.get("tokenizer")
    if not isinstance(tokenizer, dict) or "fingerprint" not in tokenizer:
        return schema
    return msgspec.structs.replace(schema, attributes={**schema.attributes, "tokenizer": {**tokenizer, "name": None}})


def _claim(target: Directory, job: str) -> None:
    held = read_hold(target)
    with suppress(DatasetNotFoundError):
        listing = Listing(target)
        used = listing.committed or listing.marked or listing.data or listing.names & {MANIFEST, HOLD}
        if used and not (held and held.job == job):
            raise ShardExistsError(
                f"{target.path} already holds a dataset, or part of one. Merge into a new directory."
            )
    hold(target, Hold("Run the same merge again to finish it.", job))


def _link_or_copy(source: Location, path: str, file: File, staged: str) -> None:
    """Committed files never change, so two datasets can share one."""
    with suppress(OSError):
        if os.stat(path).st_size == file.size:
            os.link(os.path.realpath(path), staged)
            return
    copy = StagedFile(staged)
    for chunk in scan_file(source.backend(scan=True), path, file.size):
        copy.add(np.frombuffer(chunk, np.uint8))
    if copy.finish() != file:
        raise ShardCorruptError(f"{path} does not match its checksum. {REPAIR}")
