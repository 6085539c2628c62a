"""A column's commit record. docs/format.md specifies the bytes."""

from contextlib import suppress

import msgspec
import xxhash

from guideloom.errors import FormatVersionError, ShardCorruptError
from guideloom.storage.shards import Link, RowField

DEDUP = "dedup"  # The start of `Column.job` for the columns that `dedup` writes.
_VERSION = 1


class Piece(msgspec.Struct, frozen=True):
    """One shard's file of a column."""

    shard: str  # The identity of the shard that it describes.
    size: int
    xxh3: str

    def name(self, number: int) -> str:
        return f"{number:07d}.{self.xxh3}.parquet"


NO_PIECE = Piece("", 0, "")  # For a shard whose values are still to be written. It describes no shard, and has no file.


class Compared(msgspec.Struct, frozen=True):
    """Another dataset that `dedup` looked for copies in, and how to open it again."""

    link: Link
    layout: str
    dtype: str | tuple[RowField, ...] | None
    fingerprint: str


class DedupRun(msgspec.Struct, frozen=True):
    """What marks of copies depend on, besides their own dataset."""

    name: str  # Equal in all datasets of one run.
    earlier: list[Compared]  # The datasets that came before this dataset. Later datasets decide none of its marks.
    flaw: str | None = None  # Why the marks are known to miss copies.


class Column(msgspec.Struct, frozen=True, omit_defaults=True):
    """One commit of a column."""

    name: str
    type: str  # For people to read.
    arrow_schema: bytes
    missing: int  # How many records have no value.
    job: str | None  # The job that wrote it. A rerun of that job may replace it without `overwrite`.
    pieces: list[Piece]
    generation: int = 0  # The number of its commit. Release 0.2.0 stored none.
    dedup: DedupRun | None = None

    def files(self) -> set[str]:
        return {piece.name(shard) for shard, piece in enumerate(self.pieces) if piece != NO_PIECE}

    def dedup_run(self) -> DedupRun | None:
        """Return the run of `dedup` that made these marks, if one did. Release 0.2.0 stored only its name."""
        if self.dedup is None and self.job and self.job.startswith(DEDUP):
            return DedupRun(self.job, [])
        return self.dedup


class _ColumnEnvelope(msgspec.Struct):
    version: int
    xxh3: str
    column: msgspec.Raw


def encode(column: Column) -> bytes:
    body = msgspec.json.encode(column)
    return msgspec.json.encode(_ColumnEnvelope(_VERSION, xxhash.xxh3_64_hexdigest(body), msgspec.Raw(body)))


def decode(data: bytes, path: str) -> Column:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        envelope = msgspec.json.decode(data, type=_ColumnEnvelope)
        if envelope.version > _VERSION:
            raise FormatVersionError(f"{path} has a column of version {envelope.version}. Upgrade GuideLoom.")
        if envelope.version == _VERSION and xxhash.xxh3_64_hexdigest(envelope.column) == envelope.xxh3:
            return msgspec.json.decode(envelope.column, type=Column)
    raise ShardCorruptError(
        f"{path} is damaged, or is no column's record. Restore it, write the column again with --overwrite, or remove "
        "it with `annotate --drop`."
    )
