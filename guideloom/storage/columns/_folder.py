"""A folder of columns: their records, the list of their names, and the commit that changes one.

Readers look only at a column's record, `NAME.json`. Writers agree by these rules, which need no lock, so they hold in
a bucket and on a shared disk, and a writer that is killed blocks nobody:

1. A column's commits are numbered. A writer starts from the newest, and creates the next only if its name is free.
   If that fails, the writer was overtaken, and starts again.
2. The record is a copy of the newest commit. A writer that finds it behind brings it up to date.
3. A commit deletes only files that were there before it. No later writer makes a file of such a name again, since a
   file holds the number of the commit that it is meant for, and is named by its checksum.

Where there are locks, writers also take turns, so that none has to start again.
"""

import os
import re
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property

from guideloom._io import DeniedError
from guideloom.errors import ColumnError, ShardCorruptError
from guideloom.storage.columns._commit import Column, decode, encode
from guideloom.storage.shards import Location
from guideloom.storage.shards.directory import Directory, explained_errors

NAMES = "names.txt"  # The records' names, for web servers, which list no files.
_COMMITS = "_commits"
_DROPPED = b"dropped\n"  # The commit that removes a column.
_RECORD = re.compile(r"([a-z0-9_-]+)\.json")
_PIECE = re.compile(r"[0-9]{7}\.[0-9a-f]{16}\.parquet")


class OvertakenError(ColumnError):
    """Another process has committed a column since this one read its record."""

    def __init__(self, path: str) -> None:
        super().__init__(f"Other processes keep changing the column in {path}. Try again when they are done.")


class ColumnFolder:
    """One folder of columns. Its methods know a column by its `key`, which is the name of the column's own folder."""

    def __init__(self, location: Location) -> None:
        self.location = location

    def pieces(self, key: str) -> Location:
        return self.location.child(key)

    def record_path(self, key: str) -> str:
        return self.location.directory().file(f"{key}.json")

    def all_keys(self) -> set[str]:
        """Return the key of every column, even of a column whose record is lost."""
        if self.location.is_web:
            return self._served
        present = self._present()
        return present | {key for key in self._listed() - present if self._files(key)}

    def _present(self) -> set[str]:
        """Return the keys that have a record."""
        return _keys_in(self.location.directory().names_if_any())

    def _listed(self) -> set[str]:
        """Return the keys in the list of names."""
        with suppress(DeniedError):  # A server that hides its listing refuses a missing file.
            return _keys_in(set((self.location.directory().read(NAMES) or b"").decode(errors="replace").split()))
        return set()

    @cached_property
    def _served(self) -> set[str]:
        return self._listed()

    def _files(self, key: str) -> set[str]:
        return set(filter(_PIECE.fullmatch, self.pieces(key).directory().names_if_any()))

    def read(self, key: str) -> Column | None:
        """Read a column's record. Raises if it is damaged or lost."""
        if self.location.is_web and key not in self._served:
            return None
        column = self._read_if_there(key)
        if column is None and (self.location.is_web or (key in self._listed() and self._files(key))):
            column = self._read_if_there(key)  # It may have been committed just now.
            if column is None:
                raise ShardCorruptError(
                    f"{self.record_path(key)} is missing, though {NAMES} beside it lists it. Restore it, write the "
                    "column again with --overwrite, or remove it with `annotate --drop`."
                )
        return column

    def _read_if_there(self, key: str) -> Column | None:
        data = self.location.directory().read(f"{key}.json")
        return None if data is None else decode(data, self.record_path(key))

    def check_names(self) -> None:
        """Raise if the list of names is wrong. Readers on a web server would then see other columns than there are."""
        if not self.location.is_web and (keys := self.all_keys()) != self._listed():
            records = " ".join(f"{key}.json" for key in sorted(keys)) or "nothing"
            raise ShardCorruptError(
                f"{self.location.directory().file(NAMES)} is missing or damaged, so a web server would not give these "
                f"columns. Write any column again, or make the file list {records[:1000]}."
            )

    def turn(self, key: str | None = None, *, to_write: bool = True) -> AbstractContextManager[object]:
        """Lock the folder, where there are locks. With a `key`, take that column's separate lock for long jobs."""
        lock = self.location.child(_COMMITS)
        lock = lock if key is None else lock.child(key)
        if lock.is_url or not (to_write or os.path.isdir(lock.path)):
            return nullcontext()
        with explained_errors(lock.path):
            os.makedirs(lock.path, exist_ok=True)
        parent, name = lock.split()
        return parent.directory().committing(name)

    def _commits(self, key: str) -> Directory:
        return self.location.child(_COMMITS).child(key).directory()

    def _generations(self, key: str) -> list[int]:
        return [int(name) for name in self._commits(key).names_if_any() if name.isdecimal()]

    def _newest(self, key: str) -> int:
        """Return the number of the newest commit, or 0."""
        return max(self._generations(key), default=0)

    def catch_up(self, key: str) -> tuple[int, Column | None]:
        """Make the record a copy of the newest commit. Return that commit's number, and the column if it is sound."""
        while True:
            generation = self._newest(key)
            column = None
            with suppress(ShardCorruptError):
                column = self._read_if_there(key)
            if column and column.generation >= generation:
                return column.generation, column
            # A record without a number can be followed only by commit 1. Otherwise an older release has replaced it.
            if generation and not (column and column.generation == 0 and generation > 1):
                column = self._copy_commit(key, generation, column)
            if self._newest(key) == generation:
                return generation, column

    def _copy_commit(self, key: str, generation: int, shown: Column | None) -> Column | None:
        """Copy a commit to the record, and return the column. Ignore a commit that is damaged or has lost its files."""
        data = self._commits(key).read(str(generation)) or b""
        if data == _DROPPED:
            self._remove_record(key)
            return None
        with suppress(ShardCorruptError):
            if (column := decode(data, key)).files() <= self._files(key):
                self.location.directory().publish(f"{key}.json", data, replace=True)
                return column
        return shown

    def _remove_record(self, key: str) -> None:
        self.list_names(without=key)  # First, or the record would seem lost.
        self.location.directory().delete(f"{key}.json")

    def commit(self, key: str, generation: int, column: Column | None) -> None:
        """Commit a column or, for None, remove it. Raises `OvertakenError`. Call `list_names` afterwards."""
        commits = self._commits(key)
        unused = self._files(key) - (column.files() if column else set())
        is_first = self._newest(key) < generation
        try:
            if is_first:
                commits.publish(str(generation), encode(column) if column else _DROPPED, replace=False)
        except FileExistsError:
            is_first = False
        if not is_first or self._newest(key) != generation:  # The name is also free once a later commit has cleared it.
            raise OvertakenError(self.pieces(key).path)
        if column:
            self.location.directory().publish(f"{key}.json", encode(column), replace=True)
        else:
            self._remove_record(key)
        generations = self._generations(key)
        if max(generations) != generation:
            self.catch_up(key)
        for earlier in generations:
            if earlier < generation:
                commits.delete(str(earlier))
        self.delete_files(key, unused)

    def delete_files(self, key: str, names: set[str]) -> None:
        pieces = self.pieces(key).directory()
        for name in names:
            pieces.delete(name)

    def list_names(self, without: str = "") -> None:
        """Bring the list of names up to date. Another writer may publish an older list, so repeat until it is right."""
        while (keys := self.all_keys() - {without}) != self._listed():
            lines = "".join(f"{key}.json\n" for key in sorted(keys))
            self.location.directory().publish(NAMES, lines.encode(), replace=True)
            if without:
                return


def _keys_in(names: set[str]) -> set[str]:
    return {match[1] for match in map(_RECORD.fullmatch, names) if match}
