"""Columns on disk. docs/format.md specifies the files.

A column is a folder with one Parquet file for each shard, and a commit record beside that folder. A file is named by
its checksum, and counts only once the record lists it, so a column appears or changes all at once. The record also
names the content of each shard that it describes, which is how a stale column shows.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec
import xxhash

from guideloom._columns._names import checked_name, folder_of
from guideloom._shards import File, Location, ShardTable, Verification, checked_chunks, refuse_file
from guideloom.errors import ColumnError, FormatVersionError, ShardCorruptError
from guideloom.io import DeniedError

COLUMNS = "columns"  # The folder within a dataset.
DEDUP = "dedup"  # How the job of a column begins, if that marks copies across some datasets.
_VERSION = 1
_RECORD = re.compile(r"([a-z0-9_-]+)\.json")
_PIECE = re.compile(r"[0-9]{7}\.[0-9a-f]{16}\.parquet")
_NAMES = "names.txt"  # The records' names, for web servers, which list no files.


class Piece(msgspec.Struct, frozen=True):
    """One shard's file of a column."""

    shard: str  # The identity of the shard that it describes.
    size: int
    xxh3: str

    def name(self, number: int) -> str:
        return f"{number:07d}.{self.xxh3}.parquet"


class Column(msgspec.Struct, frozen=True):
    """A column's commit record."""

    name: str
    type: str  # For people to read.
    arrow_schema: bytes
    missing: int
    job: str | None  # Names the work that made it, if doing that again may replace it unasked.
    pieces: list[Piece]


class _Envelope(msgspec.Struct):
    version: int
    xxh3: str
    column: msgspec.Raw


class ColumnStore:
    """The columns of the dataset at `path`. They lie in its own folder, if it has one, and in one of the user's."""

    def __init__(self, path: str, table: ShardTable, own: Location | None, users: Location | None) -> None:
        self.path, self.table, self._identities = path, table, table.identities()
        self._places = [place for place in (users, own) if place]
        self._has_users_folder = users is not None
        self._homes: dict[str, Location] = {}

    @staticmethod
    def of(location: Location, table: ShardTable, users: Location | None = None) -> "ColumnStore":
        return ColumnStore(
            location.path, table, location.child(COLUMNS) if table.layout == "guideloom" else None, users
        )

    def columns(self) -> list[Column]:
        """List the columns by name, stale ones too."""
        found = (self._read_record(folder) for folder in self._folders())
        return sorted(filter(None, found), key=lambda column: column.name)

    def how_to_add(self) -> str:
        if self.table.layout != "guideloom" or self._has_users_folder:
            return "Check --columns-dir, the folder that its columns are in."
        return "`build --keep` and `annotate` add columns."

    def find(self, name: str) -> Column | None:
        return self._read_record(folder_of(name))

    def _folders(self) -> list[str]:
        names = {name for place in self._places for name in _names_in(place)}
        return sorted(match[1] for match in map(_RECORD.fullmatch, names) if match)

    def _read_record(self, folder: str) -> Column | None:
        for place in self._places:
            directory, name = place.directory(), f"{folder}.json"
            if (not place.is_web or name in _names_in(place)) and (data := directory.read(name)) is not None:
                self._homes[folder] = place
                return _decoded(data, directory.file(name))
        return None

    def staleness(self, column: Column) -> str | None:
        """Say why a column does not describe the data as it is now, if it does not."""
        described = [piece.shard for piece in column.pieces]
        if len(described) != len(self._identities):
            return f"it describes {len(described):,} shards, and the dataset has {len(self._identities):,}"
        changed = (shard for shard, identity in enumerate(self._identities) if identity != described[shard])
        return next((f"shard {shard} is not the one that it was written for" for shard in changed), None)

    def refuse_stale(self, column: Column) -> None:
        if reason := self.staleness(column):
            shared = " But check first that --columns-dir is not another dataset's." if self._has_users_folder else ""
            raise ColumnError(
                f"The column {column.name!r} of {self.path} is stale: {reason}. Write it again with --overwrite, or "
                f"remove it with `annotate --drop`.{shared}"
            )

    def read(self, column: Column, shard: int) -> bytes:
        """Read one shard's Parquet file, and check it."""
        return b"".join(self._chunks(column, shard))

    def _chunks(self, column: Column, shard: int) -> Iterator[memoryview]:
        piece, folder = column.pieces[shard], self._folder(column)
        path = folder.directory().file(piece.name(shard))
        try:
            yield from checked_chunks(folder.backend(scan=True), path, File(piece.size, piece.xxh3))
        except (ShardCorruptError, FileNotFoundError):
            raise ShardCorruptError(
                f"{path} is missing or damaged. Restore it from a copy, or write the column {column.name!r} again."
            ) from None

    def _folder(self, column: Column) -> Location:
        return self._homes[folder_of(column.name)].child(folder_of(column.name))

    def verify(self, verification: Verification) -> None:
        for folder in self._folders():
            home = next(place for place in self._places if f"{folder}.json" in _names_in(place))
            with verification.checking(home.directory().file(f"{folder}.json")):
                if (column := self._read_record(folder)) is None:
                    continue
                self.refuse_stale(column)
                for shard, piece in enumerate(column.pieces):
                    with verification.checking(self._folder(column).directory().file(piece.name(shard))):
                        sum(map(len, self._chunks(column, shard)))

    @property
    def home(self) -> Location:
        """Where new columns go."""
        if not self._places:
            raise ColumnError(
                f"{self.path} holds another tool's files, which are never written to. Name a folder for their columns "
                "with --columns-dir, or with open_storage(..., columns_dir=...)."
            )
        return self._places[0]

    def work_folder(self, name: str) -> Location:
        """Where a job that makes this column may keep its notes."""
        return self.home.child(f"{folder_of(name)}.work")

    def check_writable(self, name: str, overwrite: bool, job: str | None = None) -> None:
        """Raise now, before any work is done, if this column cannot be committed."""
        checked_name(name)
        refuse_file(self.home)
        nearest = self.home
        while not (nearest.is_url or os.path.exists(nearest.path)):
            nearest = nearest.split()[0]
        if nearest.directory().is_read_only():
            raise ColumnError(
                f"{self.home.path} can only be read. Name another folder for new columns with --columns-dir, or with "
                "open_storage(..., columns_dir=...)."
            )
        if not overwrite and (there := self.find(name)) and (job is None or there.job != job):
            raise ColumnError(f"{self.path} has a column {there.name!r}. Choose another name, or give --overwrite.")

    def put(self, name: str, shard: int, data: bytes) -> Piece:
        """Store one shard's Parquet file, which counts once it is committed."""
        piece = Piece(self._identities[shard], len(data), xxhash.xxh3_64_hexdigest(data))
        self.home.child(folder_of(name)).directory().publish(piece.name(shard), data, replace=True)
        return piece

    def commit(self, column: Column) -> None:
        body = msgspec.json.encode(column)
        record = msgspec.json.encode(_Envelope(_VERSION, xxhash.xxh3_64_hexdigest(body), msgspec.Raw(body)))
        self.home.directory().publish(f"{folder_of(column.name)}.json", record, replace=True)
        self._tidy(self.home, folder_of(column.name), {piece.name(shard) for shard, piece in enumerate(column.pieces)})

    def drop(self, name: str) -> bool:
        """Remove a column, even a damaged one, and say whether there was one."""
        folder = folder_of(name)
        for place in self._places:
            if f"{folder}.json" in _names_in(place):
                place.directory().delete(f"{folder}.json")
                self._tidy(place, folder, set())
                return True
        return False

    def _tidy(self, place: Location, folder: str, kept: set[str]) -> None:
        pieces = place.child(folder).directory()
        for name in filter(_PIECE.fullmatch, pieces.names_if_any() - kept):
            pieces.delete(name)
        pieces.remove_if_empty()
        records = sorted(filter(_RECORD.fullmatch, _names_in(place)))
        place.directory().publish(_NAMES, "".join(f"{name}\n" for name in records).encode(), replace=True)


def has_columns(dataset: Location) -> bool:
    return any(map(_RECORD.fullmatch, _names_in(dataset.child(COLUMNS))))


def _names_in(place: Location) -> set[str]:
    if not place.is_web:
        return place.directory().names_if_any()
    with suppress(DeniedError):  # A server that hides its listing refuses a missing file.
        return set((place.directory().read(_NAMES) or b"").decode(errors="replace").split())
    return set()


def _decoded(data: bytes, path: str) -> Column:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.version > _VERSION:
            raise FormatVersionError(f"{path} has a column of version {envelope.version}. Upgrade GuideLoom.")
        if envelope.version == _VERSION and xxhash.xxh3_64_hexdigest(envelope.column) == envelope.xxh3:
            return msgspec.json.decode(envelope.column, type=Column)
    raise ShardCorruptError(
        f"{path} is damaged, or is no column's record. Restore it, write the column again with --overwrite, or move "
        "the file away."
    )
