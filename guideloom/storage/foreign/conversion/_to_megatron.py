"""Writing a source as Megatron's `.bin` and `.idx`, each record a document of one sequence, in constant memory."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from guideloom._core import Ints, Progress, running_total
from guideloom.errors import DatasetNotFoundError, RecordError, SchemaError, ShardCorruptError, ShardExistsError
from guideloom.storage.foreign._open import open_foreign
from guideloom.storage.foreign._probe import Probe
from guideloom.storage.foreign.conversion._streams import stored_source
from guideloom.storage.foreign.layouts import MEGATRON_TOKENS, megatron_header
from guideloom.storage.formats import cast
from guideloom.storage.shards import Location, commit_record_name
from guideloom.storage.shards.directory import explained_errors
from guideloom.storage.shards.write import ChunkSource, refuse_file

_Chunks: TypeAlias = Iterator[tuple[NDArray[Any], Ints]]


def _exported_field(source: ChunkSource) -> tuple[str | None, np.dtype[Any]]:
    """Return the field to export, and the type that Megatron will hold it in."""
    schema = source.schema
    row = schema.dtype
    if schema.kind == "documents":
        raise SchemaError(f"{source.path} holds documents, not tokens. For MDS, name the tokens with column.")
    names = list(row.names or ())
    field = source.column
    if field is not None and field not in names:
        raise SchemaError(f"{source.path} has no field {field!r}. Its rows are {row}.")
    if field is None and (len(names) > 1 or (names and schema.kind != "stream")):
        extra = f"the fields {names}" if schema.kind == "stream" else f"the fields {names} and metadata"
        raise SchemaError(f"{source.path} has {extra}, but Megatron holds only tokens. Pick one with --column.")
    field = field or next(iter(names), None)
    token = row[field] if field else row
    if token.kind not in "iu":
        raise SchemaError(f"{source.path} holds {token}, but tokens are integers.")
    # Megatron has no uint32 or uint64.
    return field, token if token in MEGATRON_TOKENS else np.dtype(f"<i{token.itemsize}")


def write_megatron(source: ChunkSource, target: Location, progress: Progress) -> None:
    """Write `target.bin` and `target.idx`. The same call redoes an interrupted export, and accepts a finished one."""
    field, token = _exported_field(source)
    with suppress(DatasetNotFoundError):
        target.directory().names()
        raise ValueError(f"{target.path} is a directory. Give a prefix for the two files, such as {target.path}/data.")
    parent, prefix = target.split()
    refuse_file(parent)
    prefix = prefix[:-4] if prefix.endswith((".bin", ".idx")) else prefix
    directory = parent.directory()
    marker = f"{prefix}.unfinished"
    data, index = f"{prefix}.bin", f"{prefix}.idx"
    has_data, has_index = Probe(target.backend()).exist([directory.file(data), directory.file(index)])
    interrupted = directory.is_marked(marker)
    if has_index and _is_exported(source, field, token, parent.child(index), progress):
        if interrupted:
            directory.unmark(marker)
        return
    if has_index or (has_data and not interrupted):
        taken = directory.file(index if has_index else data)
        raise ShardExistsError(f"{taken} exists already. Choose another prefix, or delete it.")
    staged = os.path.join(directory.mark(marker), os.urandom(8).hex())
    try:
        with explained_errors(os.path.dirname(staged)):
            _write(source, field, token, staged, progress)
    except BaseException:
        if not has_data:
            directory.unmark(marker)
        raise
    with directory.committing(marker):  # Removing the marker takes a rival export's files with it.
        directory.put(f"{staged}.bin", data)
        directory.put(f"{staged}.idx", index)  # Last, since Megatron cannot open the data without it.
        directory.unmark(marker)


def _is_exported(
    source: ChunkSource, field: str | None, token: np.dtype[Any], index: Location, progress: Progress
) -> bool:
    """Say whether the files that are there are an earlier run's: they hold exactly the source's documents."""
    with suppress(OSError):  # Files that are older than the dataset cannot be its export, and need not be read.
        if os.stat(index.path).st_mtime_ns < os.stat(os.path.join(source.path, commit_record_name(0))).st_mtime_ns:
            return False
    with suppress(ShardCorruptError, SchemaError):
        shards = open_foreign(index, "megatron", token, None)
        assert shards is not None  # With a layout, finding nothing is an error.
        with closing(shards):
            exported = _checksums(_chunks(stored_source(index.path, shards), "tokens", token, lambda done, total: None))
        return exported == _checksums(_chunks(source, field, token, progress))
    return False


def _checksums(chunks: _Chunks) -> tuple[bytes, bytes]:
    all_tokens, all_lengths = xxhash.xxh3_128(), xxhash.xxh3_128()
    for rows, lengths in chunks:
        all_tokens.update(rows.data)
        all_lengths.update(lengths.data)
    return all_tokens.digest(), all_lengths.digest()


def _chunks(source: ChunkSource, field: str | None, token: np.dtype[Any], progress: Progress) -> _Chunks:
    """Yield the tokens and the records' lengths, some of each at a time."""
    for shard in range(len(source.sizes)):
        for chunk in source.read(shard, progress):
            rows = cast(chunk.rows[field] if field else chunk.rows, token, f"Shard {shard} of {source.path}")
            yield np.ascontiguousarray(rows), np.array(chunk.lengths, np.int64)


def _write(source: ChunkSource, field: str | None, token: np.dtype[Any], staged: str, progress: Progress) -> None:
    """Write `staged.bin` and `staged.idx`. The starts follow all lengths in the index, so they wait in `staged`."""
    count = size = 0
    with open(f"{staged}.bin", "wb") as tokens, open(f"{staged}.idx", "wb") as index, open(staged, "w+b") as starts:
        index.write(megatron_header(token, 0))  # The count is filled in at the end.
        for rows, lengths in _chunks(source, field, token, progress):
            tokens.write(rows.data)
            if (lengths >= 2**31).any():
                raise RecordError(
                    f"{source.path} has a record of {lengths.max():,} tokens, and Megatron needs fewer than 2**31. "
                    "If it is a file without boundaries, find them with eos_id or bos_id."
                )
            edges = size + running_total(lengths) * token.itemsize
            index.write(lengths.astype("<i4").data)
            starts.write(edges[:-1].astype("<i8").data)
            count += len(lengths)
            size = int(edges[-1])
        starts.seek(0)
        shutil.copyfileobj(starts, index)
        for first in range(0, count + 1, 2**20):
            index.write(np.arange(first, min(first + 2**20, count + 1), dtype="<i8").data)
        index.seek(0)
        index.write(megatron_header(token, count))
