"""What the layouts share: settling the dtype, and making the table with its fingerprint."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np
import xxhash

from guideloom._core import Ints
from guideloom._io import Files
from guideloom.errors import SchemaError
from guideloom.storage.foreign._boundaries import EvenOffsets
from guideloom.storage.foreign._probe import PAGE, Probe
from guideloom.storage.shards import FileSet, Offsets, Schema, ShardTable, describe_dtype

DType: TypeAlias = np.dtype[Any]


def with_fields(dtype: DType) -> DType:
    """Return rows that have fields: a bare type is that of the field `tokens`."""
    return dtype if dtype.names else np.dtype([("tokens", dtype)])


def stream_schema(dtype: DType) -> Schema:
    return Schema("stream", describe_dtype(with_fields(dtype)), "numpy")


def required_dtype(dtype: DType | None, path: str, hint: str) -> DType:
    if dtype is None:
        raise SchemaError(f"{path} does not say what type it holds, and a guess could be wrong. Pass dtype: {hint}")
    return dtype


def common_dtype(paths: Sequence[str], found: Sequence[DType], given: DType | None) -> DType:
    """Return the one type that all files declare."""
    for path, dtype in zip(paths, found, strict=True):
        if dtype != found[0]:
            raise SchemaError(f"{path} holds {dtype}, but {paths[0]} holds {found[0]}. Open them separately.")
    if given is not None and with_fields(given) != with_fields(found[0]):
        raise SchemaError(f"{paths[0]} holds {found[0]}, but dtype is {given}. Leave dtype out.")
    return found[0]


def sampled_places(part: FileSet) -> list[tuple[str, int]]:
    """Return the path and the start of evenly spaced pages of each file. Fingerprints hash them: never change this."""
    places = []
    for file, size in enumerate(part.sizes.tolist()):
        count = min(-(-size // PAGE), max(2, 64 // len(part.sizes)))
        path, last_start, gaps = part.path(file), max(0, size - PAGE), max(1, count - 1)
        places += [(path, page * last_start // gaps) for page in range(count)]
    return places


def fingerprint(probe: Probe, parts: Mapping[str, FileSet], facts: Any) -> str:
    """Hash some facts, the files' sizes, and evenly spaced pages of each file. Checkpoints store this: never change it.

    Reading every byte would take hours, so a change that keeps all sizes and misses these pages goes unnoticed.
    """
    digest = xxhash.xxh3_128(msgspec.json.encode([facts, {name: part.sizes.tolist() for name, part in parts.items()}]))
    places = [place for part in parts.values() for place in sampled_places(part)]
    for page in probe.pages(places):
        digest.update(page)
    return digest.hexdigest()


def indexed_table(
    probe: Probe,
    schema: Schema,
    parts: Mapping[str, FileSet],
    rows: Ints,
    records: Ints,
    offsets: Callable[[Mapping[str, Files]], Offsets],
    also: str = "",
) -> ShardTable:
    """Describe files that say where their documents end. `also` stands for what is known of them beyond `parts`."""
    identity = fingerprint(probe, parts, [schema.kind, schema.row, rows.tolist(), records.tolist(), also])
    return ShardTable(schema, rows, records, parts, lambda _, files: offsets(files), identity)


def even_table(
    probe: Probe, schema: Schema, parts: Mapping[str, FileSet], rows: Ints, records: Ints | None = None
) -> ShardTable:
    """Describe files that each hold this many records of one length or, with None, that have no boundaries."""
    counts = np.minimum(rows, 1) if records is None else records
    table = indexed_table(probe, schema, parts, rows, counts, lambda files: EvenOffsets(files["rows"], counts, rows))
    lengths = set((rows[counts > 0] // counts[counts > 0]).tolist())
    return table._replace(has_boundaries=records is not None, uniform=records is not None and len(lengths) == 1)
