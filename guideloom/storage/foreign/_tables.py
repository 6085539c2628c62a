"""What layouts share in making a `ShardTable`: settling the dtype, and computing the fingerprint."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import DTypeLike

from guideloom._core import Ints, as_dtype
from guideloom._io import Files
from guideloom.errors import SchemaError
from guideloom.storage.foreign._boundaries import EvenOffsets, InMemoryOffsets
from guideloom.storage.foreign._probe import PAGE, RECOPY, Probe, damaged
from guideloom.storage.formats import stored_dtype
from guideloom.storage.shards import Schema, describe_dtype
from guideloom.storage.shards.read import FileSet, Offsets, ShardTable


def checked_dtype(dtype: DTypeLike | None) -> np.dtype[Any] | None:
    """Return the user's dtype. Refuses one whose bytes would be read otherwise than it says."""
    if dtype is None:
        return None
    given = as_dtype(dtype)
    if given != stored_dtype(given):
        raise SchemaError(f"Rows of {given} are big-endian or padded, so they cannot be read in place.")
    return given


def with_fields(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return a structured dtype. A scalar type becomes the type of the one field `tokens`."""
    return dtype if dtype.names else np.dtype([("tokens", dtype)])


def stream_schema(dtype: np.dtype[Any]) -> Schema:
    return Schema("stream", describe_dtype(with_fields(dtype)), "numpy")


def required_dtype(dtype: np.dtype[Any] | None, path: str, hint: str) -> np.dtype[Any]:
    """Return the user's dtype, for files that declare none. `hint` tells the user what is usual."""
    if dtype is None:
        raise SchemaError(f"{path} does not say what type it holds, and a guess could be wrong. Pass dtype: {hint}")
    return dtype


def common_dtype(paths: Sequence[str], found: Sequence[np.dtype[Any]], given: np.dtype[Any] | None) -> np.dtype[Any]:
    """Return the type that the files declare. All must declare the same, and it must fit the `given` dtype."""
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
        path = part.path(file)
        last_start = max(0, size - PAGE)
        gaps = max(1, count - 1)
        places += [(path, page * last_start // gaps) for page in range(count)]
    return places


def sampled_fingerprint(probe: Probe, parts: Mapping[str, FileSet], facts: Any) -> str:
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
    """Describe files that say where their documents end. The caller has checked that the last ends are `rows`.

    The fingerprint covers only `parts`, so the index must be one of them, or else have its hash in `also`.
    """
    identity = sampled_fingerprint(probe, parts, [schema.kind, schema.row, rows.tolist(), records.tolist(), also])
    return ShardTable(schema, rows, records, parts, lambda _, files: offsets(files), identity)


def listed_table(
    probe: Probe, token: np.dtype[Any], data: FileSet, rows: Ints, sidecars: Sequence[str], lists: Sequence[Ints]
) -> ShardTable:
    """Describe files whose sidecars were read whole. Each of the `lists` is 0, followed by the end of each document.

    The lists are checked against `rows`, and are part of the fingerprint.
    """
    for file, entries in enumerate(lists):
        if entries[-1] != rows[file]:
            reason = f"holds {rows[file]:,} of {token}, but {sidecars[file]} lists {entries[-1]:,} tokens"
            raise damaged(data.path(file), reason, f"Check the dtype, or else: {RECOPY}")
    records = np.array([len(entries) - 1 for entries in lists], np.int64)
    joined = np.concatenate(lists, dtype="<i8")

    def offsets(files: Mapping[str, Files]) -> Offsets:
        return InMemoryOffsets(files["rows"], records, rows, joined)

    checksum = xxhash.xxh3_128_hexdigest(joined.data)
    return indexed_table(probe, stream_schema(token), {"rows": data}, rows, records, offsets, also=checksum)


def even_table(
    probe: Probe, schema: Schema, parts: Mapping[str, FileSet], rows: Ints, records: Ints | None = None
) -> ShardTable:
    """Describe files that each hold `records` records of equal length. With None, the files have no boundaries."""
    counts = np.minimum(rows, 1) if records is None else records
    table = indexed_table(probe, schema, parts, rows, counts, lambda files: EvenOffsets(files["rows"], counts, rows))
    lengths = set((rows[counts > 0] // counts[counts > 0]).tolist())
    return table._replace(has_boundaries=records is not None, uniform=records is not None and len(lengths) == 1)
