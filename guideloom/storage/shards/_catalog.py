"""The catalog: a dataset's schema, and the counts and files of its shards.

The manifest is a `Catalog` of all shards, and a commit record is a `Catalog` of one. docs/format.md specifies their
bytes. A catalog holds no file names, so it cannot point outside its directory: names follow from shard numbers and
checksums.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, TypeAlias

import msgspec
import xxhash

from guideloom._core.kernels import BLOCK
from guideloom._io import Backend, repair_for, scan_file
from guideloom.errors import FormatVersionError, ManifestError, ShardCorruptError
from guideloom.storage.shards._names import MANIFEST
from guideloom.storage.shards._schema import Schema
from guideloom.storage.shards._shard_files import INDEX_STRIDE, PARTS, parts_in

_FORMAT_VERSION = 2
MAX_SHARD = 9_999_999
MAX_CATALOG_BYTES = 2**30
_MAX_DATASET_BYTES = 2**62

_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=_MAX_DATASET_BYTES)]
_Checksum: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]


class FileEntry(msgspec.Struct, frozen=True, gc=False):
    """What a catalog lists of one file: its size, and the checksum of all its bytes."""

    size: _Count
    xxh3: _Checksum


class ShardEntry(msgspec.Struct, frozen=True, gc=False):
    """What a catalog lists of one shard: its counts, and a file for each of its parts."""

    number: Annotated[int, msgspec.Meta(ge=0, le=MAX_SHARD)]
    rows: _Count
    records: _Count
    longest: _Count
    spans: _Count
    files: dict[str, FileEntry]

    def name(self, part: str) -> str:
        """Return the name of a part's file."""
        return f"{self.number:07d}.{self.files[part].xxh3}.{part}"

    def names(self) -> set[str]:
        """Return the names of all the shard's data files."""
        return set(map(self.name, self.files))

    def without_checksums(self) -> ShardEntry:
        """Return the entry without its block checksums, which is the same before and after an upgrade."""
        files = {part: file for part, file in self.files.items() if part != "checksums"}
        return msgspec.structs.replace(self, files=files)

    def identity(self) -> str:
        """Hash the shard's records and their origins. Columns store the hash, so never change it."""
        parts = filter(self.files.__contains__, parts_in("core", "metadata", "origins"))
        return xxhash.xxh3_64_hexdigest(" ".join(self.files[part].xxh3 for part in parts).encode())

    def expected_size(self, name: str, row_size: int) -> int:
        """Return the size that the counts imply for a part's file. Where they imply none, return the listed size."""
        if name == "rows":
            return self.rows * row_size
        if name == "checksums":
            return 4 * sum(-(-file.size // BLOCK) for part, file in self.files.items() if part != name)
        part = PARTS[name]
        if not part.items:
            return self.files[name].size
        items = self.records if part.items == "records" else self.spans
        index_entries = -(-self.rows // INDEX_STRIDE) + 1 if part.indexed else 0
        return 8 * (items + 1 + index_entries)


class Catalog(msgspec.Struct, frozen=True):
    """The content of a manifest or of a commit record."""

    schema: Schema
    shards: list[ShardEntry]

    def without_checksums(self) -> Catalog:
        return Catalog(self.schema, [shard.without_checksums() for shard in self.shards])

    def has_same_data(self, other: Catalog) -> bool:
        """Say whether two catalogs are equal apart from block checksums, which an upgrade may have given only one."""
        return self == other or self.without_checksums() == other.without_checksums()


class _CatalogEnvelope(msgspec.Struct):
    guideloom: int
    xxh3: str = ""
    content: msgspec.Raw = msgspec.Raw(b"null")


def encode_catalog(catalog: Catalog) -> bytes:
    """Return the bytes of a manifest or a commit record, in the lowest format version that can hold them."""
    content = msgspec.json.encode(catalog, order="deterministic")
    version = 2 if any("checksums" in shard.files for shard in catalog.shards) else 1
    envelope = _CatalogEnvelope(version, xxhash.xxh3_64_hexdigest(content), msgspec.Raw(content))
    return msgspec.json.encode(envelope) + b"\n"


def decode_catalog(data: bytes, path: str, shard: int | None = None) -> Catalog:
    """Parse and check a manifest or, with `shard`, the commit record of that shard. Errors name `path`."""
    try:
        if len(data) > MAX_CATALOG_BYTES:
            raise ValueError(f"it is larger than {MAX_CATALOG_BYTES:,} bytes")
        envelope = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=_CatalogEnvelope)
        if envelope.guideloom > _FORMAT_VERSION:
            raise FormatVersionError(
                f"{path} has format version {envelope.guideloom}, but this release reads up to version "
                f"{_FORMAT_VERSION}. Upgrade GuideLoom."
            )
        content = msgspec.json.format(envelope.content, indent=-1)
        if envelope.guideloom < 1 or xxhash.xxh3_64_hexdigest(content) != envelope.xxh3:
            raise ValueError("its content does not match its checksum")
        catalog = msgspec.json.decode(content, type=Catalog)
        numbers = range(max(1, len(catalog.shards))) if shard is None else range(shard, shard + 1)
        _check_counts(catalog, numbers)
    except FormatVersionError:
        raise
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise invalid_catalog(path, str(error)[:200]) from None
    return catalog


def _check_counts(catalog: Catalog, numbers: range) -> None:
    """Refuse counts that do not fit the files' sizes, since reads and allocations are sized by the counts."""
    schema = catalog.schema
    row_size = schema.dtype.itemsize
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
    if total > _MAX_DATASET_BYTES:
        raise ValueError("its files add up to more than 2**62 bytes")


def files_listed_in(commit_record: bytes | None, shard: int) -> set[str]:
    """Return the names of the files that a shard's commit record lists: none if the record is missing or damaged."""
    with suppress(ManifestError):
        return decode_catalog(commit_record or b"", "", shard).shards[0].names()
    return set()


def checked_chunks(backend: Backend, path: str, file: FileEntry) -> Iterator[memoryview]:
    """Yield a whole file in chunks, and raise at the end if it is not the file that was committed."""
    checksum = xxhash.xxh3_64()
    for chunk in scan_file(backend, path, file.size):
        checksum.update(chunk)
        yield chunk
    if checksum.hexdigest() != file.xxh3:
        raise checksum_mismatch(path)


def invalid_catalog(path: str, reason: str) -> ManifestError:
    remedy = (
        "Copy it again, or delete it and call seal() to make it anew from the shards' commit records."
        if path.endswith(MANIFEST)
        else "Copy it again, or rewrite its shard with sync_writer(overwrite=True)."
    )
    return ManifestError(f"{path} is damaged, or is not GuideLoom's: {reason}. {remedy}")


def checksum_mismatch(path: str) -> ShardCorruptError:
    return ShardCorruptError(f"{path} does not match its checksum. {repair_for(path)}")
