"""The columns of one dataset. docs/format.md specifies the files.

A column is a folder with one Parquet file for each shard, and a commit record beside that folder. A file is named by
its checksum, and counts only once the record lists it, so a column appears or changes all at once. The record also
names the content of each shard that it describes, which is how a stale column shows.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import xxhash
from msgspec.structs import replace

from guideloom.errors import ColumnError, ShardCorruptError
from guideloom.storage.columns._commit import NO_PIECE, Column, DedupRun, Piece
from guideloom.storage.columns._compared import look_up, seen_from
from guideloom.storage.columns._folder import NAMES, ColumnFolder, OvertakenError
from guideloom.storage.columns._names import checked_name, folder_of
from guideloom.storage.shards import FileEntry, Location, checked_chunks
from guideloom.storage.shards.check import Problem, Verification
from guideloom.storage.shards.read import ShardTable
from guideloom.storage.shards.write import refuse_file

T = TypeVar("T")

COLUMNS = "columns"  # The folder within a dataset.
_TRIES = 1000  # Each try that fails means that another process has succeeded.


class ColumnStore:
    """The stored columns of a dataset. They lie in the user's `columns_dir`, if any, and in the dataset's own folder.

    `storage_options` open the other datasets that marks of duplicates depend on. `reopen` reads the dataset's table
    again, to see whether the dataset has changed.
    """

    def __init__(
        self,
        location: Location,
        table: ShardTable,
        columns_dir: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
        reopen: Callable[[], ShardTable] | None = None,
    ) -> None:
        self.location = location
        self.path = location.path
        self.table = table
        self._identities = table.identities()
        self._storage_options = storage_options
        self._reopen = reopen
        own = location.child(COLUMNS) if table.layout == "guideloom" else None
        self._folders = [ColumnFolder(place) for place in (columns_dir, own) if place]
        self._has_columns_dir = columns_dir is not None
        self._found_in: dict[str, ColumnFolder] = {}

    @staticmethod
    def of(location: Location, table: ShardTable) -> "ColumnStore":
        """Return the columns in a dataset's own folder."""
        return ColumnStore(location, table)

    def columns(self) -> list[Column]:
        """List the columns by name, stale ones too."""
        found = map(self._read_record, self._keys())
        return sorted(filter(None, found), key=lambda column: column.name)

    def how_to_add(self) -> str:
        if self.table.layout != "guideloom" or self._has_columns_dir:
            return "Check --columns-dir, the folder that its columns are in."
        return "add_column, join_columns (`annotate`) and build's keep add columns."

    def find(self, name: str) -> Column | None:
        return self._read_record(folder_of(name))

    def latest(self, name: str) -> tuple[int, Column | None]:
        """Return the number of a column's newest commit, and the column, or None if it is absent or damaged."""
        key = folder_of(name)
        generation, column = self.home.catch_up(key)
        if column:
            self._found_in[key] = self.home
        return generation, column

    def _keys(self) -> list[str]:
        return sorted(set().union(*(folder.all_keys() for folder in self._folders)))

    def _read_record(self, key: str) -> Column | None:
        for folder in self._folders:
            if column := folder.read(key):
                self._found_in[key] = folder
                return column
        return None

    def is_at_home(self, column: Column) -> bool:
        """Say whether a column was found in the folder that new columns go to."""
        return self._found_in[folder_of(column.name)] is self.home

    def describes(self, column: Column, shard: int) -> bool:
        """Say whether a column has values for a shard as it is now."""
        return shard < len(column.pieces) and column.pieces[shard].shard == self._identities[shard]

    def has_outlived_shards(self, column: Column) -> bool:
        """Say whether a column has values for a shard that has been replaced or removed."""
        written = (shard for shard, piece in enumerate(column.pieces) if piece != NO_PIECE)
        return any(shard >= len(self._identities) or not self.describes(column, shard) for shard in written)

    def refuse_stale(self, column: Column) -> None:
        """Raise unless a column describes every shard, and any datasets that its marks depend on are unchanged."""
        run = column.dedup_run()
        reason = self._lacking_shards(column)
        advice = "Write it again with --overwrite"
        if run:
            reason = reason or self._flaw_of(run)
            advice = "Run dedup again with --overwrite, naming any held-out data first"
        elif reason and not self.has_outlived_shards(column):
            advice = "Add their values, with `annotate` or through a selection of them"
        if reason:
            shared = " But check first that --columns-dir is not another dataset's." if self._has_columns_dir else ""
            raise ColumnError(
                f"The column {column.name!r} of {self.path} is stale: {reason}. {advice}, or remove it with "
                f"`annotate --drop`.{shared}"
            )

    def _lacking_shards(self, column: Column) -> str | None:
        lacking = [shard for shard in range(len(self._identities)) if not self.describes(column, shard)]
        if not lacking:
            if len(column.pieces) > len(self._identities):
                return f"it describes {len(column.pieces):,} shards, and the dataset has {len(self._identities):,}"
            return None
        first = int(self.table.records[: lacking[0]].sum())
        count = int(self.table.records[lacking].sum())
        more = f" and {len(lacking) - 1:,} more" if len(lacking) > 1 else ""
        return f"it was not written for shard {lacking[0]}{more}, with {count:,} records from number {first:,} on"

    def _flaw_of(self, run: DedupRun) -> str | None:
        changes = (look_up(other, self.location, self._storage_options)[1] for other in run.earlier)
        return run.flaw or next(filter(None, changes), None)

    def dedup_run_for(self, column: Column, target: Location) -> DedupRun | None:
        """Return a column's run of `dedup`, with links that hold for a dataset at `target`."""
        if (run := column.dedup_run()) is None:
            return None
        places = [look_up(other, self.location, self._storage_options)[0] for other in run.earlier]
        earlier = [seen_from(other, place, target) for other, place in zip(run.earlier, places, strict=True)]
        return replace(run, earlier=earlier)

    def read(self, column: Column, shard: int) -> bytes:
        """Read one shard's Parquet file, and check it. Raises `OvertakenError` if the column has been replaced."""
        return b"".join(self._chunks(column, shard))

    def _chunks(self, column: Column, shard: int) -> Iterator[memoryview]:
        piece = column.pieces[shard]
        key = folder_of(column.name)
        folder = self._found_in[key]
        path = self._piece_path(column, shard)
        try:
            yield from checked_chunks(folder.pieces(key).backend(scan=True), path, FileEntry(piece.size, piece.xxh3))
        except (ShardCorruptError, FileNotFoundError):
            if folder.read(key) != column:
                raise OvertakenError(folder.pieces(key).path) from None
            raise ShardCorruptError(
                f"{path} is missing or damaged. Restore it from a copy, or write the column {column.name!r} again."
            ) from None

    def _piece_path(self, column: Column, shard: int) -> str:
        key = folder_of(column.name)
        return self._found_in[key].pieces(key).directory().file(column.pieces[shard].name(shard))

    def reading(self, read: Callable[[], T]) -> T:
        """Call a function that reads columns. If a column is replaced meanwhile, wait for the writers and retry."""
        with suppress(OvertakenError):
            return read()
        with self.home.turn(to_write=False):
            return _until_not_overtaken(read)

    def writing(self, write: Callable[[], T]) -> T:
        """Call a function that reads and commits columns. Call it again whenever another writer commits first."""
        with self.home.turn():
            try:
                return _until_not_overtaken(write)
            finally:
                self.home.list_names()

    def verify(self, verification: Verification) -> None:
        for folder in self._folders:
            with verification.checking(folder.location.directory().file(NAMES)), folder.turn(to_write=False):
                folder.check_names()
        paths = {key: folder.record_path(key) for folder in self._folders[::-1] for key in folder.all_keys()}
        for key, path in sorted(paths.items()):
            with verification.checking(path):
                verification.problems += self.reading(partial(self._damaged_files, key))

    def _damaged_files(self, key: str) -> list[Problem]:
        if (column := self._read_record(key)) is None:
            return []
        self.refuse_stale(column)
        problems = []
        for shard in range(len(column.pieces)):
            try:
                sum(map(len, self._chunks(column, shard)))
            except (ShardCorruptError, OSError) as error:
                problems.append(Problem(self._piece_path(column, shard), str(error)))
        return problems

    @property
    def home(self) -> ColumnFolder:
        """The folder that new columns go to."""
        if not self._folders:
            raise ColumnError(
                f"{self.path} holds another tool's files, which are never written to. Name a folder for their columns "
                "with --columns-dir, or with open_storage(..., columns_dir=...)."
            )
        return self._folders[0]

    def work_folder(self, name: str) -> Location:
        """Return the folder in which a job that makes this column may keep its partial results."""
        return self.home.location.child(f"{folder_of(name)}.work")

    def check_writable(self, name: str) -> None:
        """Raise now, before any work is done, if no column of this name can be stored."""
        checked_name(name)
        home = self.home.location
        nearest = home
        refuse_file(home)
        while not (nearest.is_url or os.path.exists(nearest.path)):
            nearest = nearest.split()[0]
        if nearest.directory().is_read_only():
            raise ColumnError(
                f"{home.path} can only be read. Name another folder for new columns with --columns-dir, or with "
                "open_storage(..., columns_dir=...)."
            )

    def name_is_taken(self, column: Column) -> ColumnError:
        return ColumnError(
            f"{self.path} has a column {column.name!r}. Choose another name, or give overwrite=True (--overwrite)."
        )

    def refuse_changed_dataset(self) -> None:
        """Raise if the shards have changed since they were opened. The new values would describe the old shards."""
        if self._reopen and self._reopen().identities() != self._identities:
            raise ColumnError(f"{self.path} has changed while values for it were made. Write them again.")

    def put(self, name: str, shard: int, data: bytes) -> Piece:
        """Store one shard's Parquet file. Readers ignore it until a commit lists it."""
        piece = Piece(self._identities[shard], len(data), xxhash.xxh3_64_hexdigest(data))
        self.home.pieces(folder_of(name)).directory().publish(piece.name(shard), data, replace=True)
        return piece

    def drop(self, name: str) -> bool:
        """Remove a column, even if it is damaged. Return whether it existed."""
        key = folder_of(name)
        folder = next((folder for folder in self._folders if key in folder.all_keys()), None)
        if folder is None:
            return False
        with folder.turn():
            _until_not_overtaken(lambda: folder.commit(key, folder.catch_up(key)[0] + 1, None))
            folder.pieces(key).directory().remove_if_empty()
            folder.list_names()
        return True


def has_columns(dataset: Location) -> bool:
    return bool(ColumnFolder(dataset.child(COLUMNS)).all_keys())


def _until_not_overtaken(attempt: Callable[[], T]) -> T:
    for _ in range(_TRIES - 1):
        with suppress(OvertakenError):
            return attempt()
    return attempt()
