"""What a dataset says of itself. A manifest and a commit record are both a `Catalog`: of all shards, or of one.

docs/format.md specifies the bytes. A catalog holds no file names, so it cannot point outside its directory: names
follow from shard numbers and checksums.
"""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import msgspec
import numpy as np
import xxhash

from guideloom._core import SMALL_FLOATS, as_dtype, dtype_name
from guideloom._core.kernels import BLOCK
from guideloom._io import repair_for
from guideloom.errors import FormatVersionError, ManifestError, ShardCorruptError
from guideloom.storage.shards._directory import MANIFEST, MAX_CATALOG_BYTES

FORMAT_VERSION = 2
INDEX_STRIDE = 2048  # Rows for each entry of the index that ends an offsets file.
MAX_SHARD = 9_999_999
MAX_BYTES = 2**62

Kind: TypeAlias = Literal["stream", "stream_with_meta", "documents"]
_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=MAX_BYTES)]
_Checksum: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
_SCALAR = re.compile(r"[<|][biufcSUMm][1-9][0-9]{0,8}(\[[0-9]*[a-zA-Z]{1,2}\])?")


class Part(NamedTuple):
    """One kind of file that a shard can have. A table of offsets also says what it counts and what it points into."""

    group: Literal["core", "metadata", "origins", "checksums"]  # A shard has all the parts of a group, or none.
    items: Literal["records", "spans", ""] = ""  # The count, in `Shard`, of the items that the offsets delimit.
    points_into: str = ""  # Offsets into "rows" count rows. All others count bytes.
    indexed: bool = False  # Whether a row index follows the offsets.


# Checking, staging, opening and verifying a shard all follow this table. Fingerprints depend on its order.
PARTS = {
    "rows": Part("core"),
    "offsets": Part("core", "records", "rows", indexed=True),
    "spans": Part("metadata", "spans", "rows", indexed=True),
    "payloads": Part("metadata"),
    "payload_offsets": Part("metadata", "spans", "payloads"),
    "origins": Part("origins"),
    "origin_offsets": Part("origins", "records", "origins"),
    "checksums": Part("checksums"),  # Of each block of the parts above, in this order. Version 1 has none.
}


def parts_in(*groups: str) -> tuple[str, ...]:
    return tuple(name for name, part in PARTS.items() if part.group in groups)


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    type: str | tuple[Field, ...]
    shape: tuple[Annotated[int, msgspec.Meta(ge=0, lt=2**31)], ...] = ()


def describe_dtype(dtype: np.dtype[Any]) -> str | tuple[Field, ...]:
    if not dtype.names:
        return dtype_name(dtype)
    return tuple(Field(name, describe_dtype(dtype[name].base), dtype[name].shape) for name in dtype.names)


def parse_dtype(row: str | tuple[Field, ...]) -> np.dtype[Any]:
    if not isinstance(row, str):
        return np.dtype([(field.name, parse_dtype(field.type), field.shape) for field in row])
    if row not in SMALL_FLOATS and not _SCALAR.fullmatch(row):
        raise ValueError(f"{row[:40]!r} is not a stored type")
    return as_dtype(row)


class Schema(msgspec.Struct, frozen=True):
    """What all shards of a dataset share. `attributes` holds facts about the content, such as its tokenizer."""

    kind: Kind
    row: str | tuple[Field, ...]
    format: str
    attributes: dict[str, Any] = {}

    @property
    def dtype(self) -> np.dtype[Any]:
        return parse_dtype(self.row)

    @property
    def parts(self) -> tuple[str, ...]:
        """The parts that every shard must have."""
        return parts_in("core", "metadata") if self.kind == "stream_with_meta" else parts_in("core")

    def accepts(self, other: Schema) -> bool:
        """Say whether the two read the same bytes alike. A user's own format is taken at its word."""
        formats = {self.format, other.format}
        return (self.kind, self.row) == (other.kind, other.row) and (len(formats) == 1 or "custom" in formats)

    def __str__(self) -> str:
        rows = "" if self.kind == "documents" else f" of {self.dtype}"
        attributes = f" with {msgspec.json.encode(self.attributes).decode()[:300]}" if self.attributes else ""
        return f"{self.kind.replace('_', ' ')}{rows} in the {self.format[:40]!r} format{attributes}"


class File(msgspec.Struct, frozen=True, gc=False):
    size: _Count
    xxh3: _Checksum


class Shard(msgspec.Struct, frozen=True, gc=False):
    """What a catalog lists of one shard: its counts, and a file for each of its parts."""

    number: Annotated[int, msgspec.Meta(ge=0, le=MAX_SHARD)]
    rows: _Count
    records: _Count
    longest: _Count
    spans: _Count
    files: dict[str, File]

    def name(self, part: str) -> str:
        return f"{self.number:07d}.{self.files[part].xxh3}.{part}"

    def names(self) -> set[str]:
        return set(map(self.name, self.files))

    def without_checksums(self) -> Shard:
        """Return the shard as version 1 lists it. An upgrade does not change that."""
        files = {part: file for part, file in self.files.items() if part != "checksums"}
        return msgspec.structs.replace(self, files=files)

    def identity(self) -> str:
        """Hash its records and their origins. Columns store this, so never change it."""
        parts = filter(self.files.__contains__, parts_in("core", "metadata", "origins"))
        return xxhash.xxh3_64_hexdigest(" ".join(self.files[part].xxh3 for part in parts).encode())

    def expected_size(self, name: str, row_size: int) -> int:
        """Return the size that the counts imply for a part's file or, where they imply none, the listed one."""
        if name == "rows":
            return self.rows * row_size
        if name == "checksums":
            return 4 * sum(-(-file.size // BLOCK) for part, file in self.files.items() if part != name)
        part = PARTS[name]
        if not part.items:
            return self.files[name].size
        items = self.records if part.items == "records" else self.spans
        index = -(-self.rows // INDEX_STRIDE) + 1 if part.indexed else 0
        return 8 * (items + 1 + index)


class Catalog(msgspec.Struct, frozen=True):
    schema: Schema
    shards: list[Shard]

    def without_checksums(self) -> Catalog:
        return Catalog(self.schema, [shard.without_checksums() for shard in self.shards])

    def has_same_data(self, other: Catalog) -> bool:
        """Say whether the two are equal, apart from block checksums: an upgrade may have reached only one of them."""
        return self == other or self.without_checksums() == other.without_checksums()


class _Envelope(msgspec.Struct):
    guideloom: int
    xxh3: str = ""
    content: msgspec.Raw = msgspec.Raw(b"null")


def encode(catalog: Catalog) -> bytes:
    content = msgspec.json.encode(catalog, order="deterministic")
    version = 2 if any("checksums" in shard.files for shard in catalog.shards) else 1
    envelope = _Envelope(version, xxhash.xxh3_64_hexdigest(content), msgspec.Raw(content))
    return msgspec.json.encode(envelope) + b"\n"


def as_version_1(record: bytes | None, shard: int) -> bytes | None:
    """Return a commit record as version 1 encodes it. One that is missing or damaged is returned as it is."""
    with suppress(ManifestError):
        return encode(decode(record or b"", "", shard).without_checksums())
    return record


def invalid_catalog(path: str, reason: str) -> ManifestError:
    remedy = (
        "Copy it again, or delete it and call seal() to make it anew from the shards' commit records."
        if path.endswith(MANIFEST)
        else "Copy it again, or rewrite its shard with sync_writer(overwrite=True)."
    )
    return ManifestError(f"{path} is damaged, or is not GuideLoom's: {reason}. {remedy}")


def checksum_mismatch(path: str) -> ShardCorruptError:
    return ShardCorruptError(f"{path} does not match its checksum. {repair_for(path)}")


def decode(data: bytes, path: str, shard: int | None = None) -> Catalog:
    """Parse and check a manifest or, given its number, one shard's commit record."""
    try:
        if len(data) > MAX_CATALOG_BYTES:
            raise ValueError(f"it is larger than {MAX_CATALOG_BYTES:,} bytes")
        envelope = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=_Envelope)
        if envelope.guideloom > FORMAT_VERSION:
            raise FormatVersionError(
                f"{path} has format version {envelope.guideloom}, but this release reads up to version "
                f"{FORMAT_VERSION}. Upgrade GuideLoom."
            )
        content = msgspec.json.format(envelope.content, indent=-1)
        if envelope.guideloom < 1 or xxhash.xxh3_64_hexdigest(content) != envelope.xxh3:
            raise ValueError("its content does not match its checksum")
        catalog = msgspec.json.decode(content, type=Catalog)
        _check(catalog, range(max(1, len(catalog.shards))) if shard is None else range(shard, shard + 1))
    except FormatVersionError:
        raise
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise invalid_catalog(path, str(error)[:200]) from None
    return catalog


def _check(catalog: Catalog, numbers: range) -> None:
    """Refuse counts that the files' sizes do not bear out: later, they size reads and allocations."""
    schema, row_size = catalog.schema, catalog.schema.dtype.itemsize
    if not row_size or (schema.kind == "documents" and schema.row != "|u1"):
        raise ValueError(f"its row type {schema.dtype} does not suit {schema.kind}")
    if [shard.number for shard in catalog.shards] != list(numbers):
        raise ValueError(f"it does not list exactly the shards {numbers[0]} to {numbers[-1]}")
    allowed = ({*schema.parts}, {*schema.parts, *parts_in("origins")})
    total = 0
    for shard in catalog.shards:
        if shard.files.keys() - {"checksums"} not in allowed:
            raise ValueError(f"shard {shard.number} lists the parts {list(shard.files)}, not {list(schema.parts)}")
        for part, file in shard.files.items():
            total += file.size
            if file.size != shard.expected_size(part, row_size):
                raise ValueError(f"the counts of shard {shard.number} do not fit the size of its {part}")
        if not shard.longest <= shard.rows <= shard.longest * shard.records:
            raise ValueError(f"the counts of shard {shard.number} contradict each other")
    if total > MAX_BYTES:
        raise ValueError("its files add up to more than 2**62 bytes")
