"""Looking at files that no manifest describes: whether they exist, their sizes, and a few of their bytes."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import numpy as np

from guideloom._core import Ints
from guideloom._io import Backend, DeniedError, HiddenError, Ranges, VersionedPaths, describe_file, is_url, open_files
from guideloom.errors import DatasetNotFoundError, ShardCorruptError
from guideloom.storage.shards import Location
from guideloom.storage.shards.read import FileSet

T = TypeVar("T")

PAGE = 4096
_MAX_JSON_BYTES = 2**30
RECOPY = "Copy it again, or have the tool that made it write it again."


def damaged(path: str, reason: str, remedy: str = RECOPY) -> ShardCorruptError:
    """Return the error for a damaged file. `reason` goes on from the file's path, as in "is missing"."""
    return ShardCorruptError(f"{path} {reason}. {remedy}")


class Probe:
    """Asks about many files at once, and remembers the answers: in a bucket, each question is a request."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.denial: DeniedError | None = None  # A 403 that was taken to mean that nothing is there.
        self._sizes: dict[str, int | None] = {}
        self._versions: dict[str, object] = {}
        self._pages: dict[tuple[str, int], bytes] = {}
        self._listings: dict[str, set[str]] = {}

    def entries(self, location: Location, *, must_list: bool = False) -> list[str] | None:
        """List a directory. Return None if there is none, or if listing is forbidden and `must_list` is off."""
        directory = location.directory(self.backend)
        try:
            names = directory.names()
        except DatasetNotFoundError:
            return None
        except DeniedError as error:  # A file that is named in full needs no listing.
            if must_list:
                raise
            self.denial = error
            return None
        for folder, name in (os.path.split(directory.file(name)) for name in names):
            self._listings.setdefault(folder, set()).add(name)
        return names

    def exist(self, paths: Sequence[str]) -> list[bool]:
        """Say which of these files exist."""
        places = list(map(os.path.split, paths))
        if all(folder in self._listings for folder, _ in places):
            return [name in self._listings[folder] for folder, name in places]
        return [size is not None for size in self._measure(paths)]

    def all_or_none(self, sidecars: Sequence[str]) -> bool:
        """Say whether these sidecars exist. Raises if only some do, since the others were then lost."""
        found = self.exist(sidecars)
        if any(found) and not all(found):
            reason = f"is missing, though {sidecars[found.index(True)]} is there"
            raise damaged(sidecars[found.index(False)], reason, "Copy it again, or open these files separately.")
        return all(found)

    def stat(self, paths: Sequence[str]) -> FileSet:
        """Return the paths and sizes of files that must exist."""
        sizes = self._measure(paths)
        if None in sizes:
            raise damaged(paths[sizes.index(None)], "is missing")
        return FileSet(VersionedPaths(paths, [self._versions[path] for path in paths]), np.array(sizes, np.int64))

    def read(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Read each (path, start, size), as far as its file goes, in one round."""
        if not ranges:
            return []
        numbers = {path: number for number, path in enumerate({path for path, _, _ in ranges})}
        found = self.stat(list(numbers))
        files = open_files(self.backend, found.path, found.sizes)
        ids, starts, sizes = np.array([(numbers[path], start, size) for path, start, size in ranges], np.int64).T
        starts = np.minimum(starts, files.sizes[ids])
        request = Ranges(files, ids, starts, np.minimum(sizes, files.sizes[ids] - starts))
        try:
            return list(map(bytes, files.start(request)().views()))
        finally:
            files.close()

    def read_index(self, path: str, shape: type[T], of: str) -> T:
        """Read a JSON index. `of` says, for the error, what it should list."""
        data = self.read([(path, 0, _MAX_JSON_BYTES)])[0].removeprefix(b"\xef\xbb\xbf")
        try:
            return msgspec.json.decode(data, type=shape)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise damaged(path, f"is not an index of {of} ({str(error)[:200]})") from None

    def pages(self, places: Sequence[tuple[str, int]]) -> list[bytes]:
        """Read `PAGE` bytes at each (path, start)."""
        new = [place for place in places if place not in self._pages]
        self._pages.update(zip(new, self.read([(*place, PAGE) for place in new]), strict=True))
        return [self._pages[place] for place in places]

    def heads(self, paths: Sequence[str]) -> list[bytes]:
        """Read the first `PAGE` bytes of each file."""
        return self.pages([(path, 0) for path in paths])

    def _measure(self, paths: Sequence[str]) -> list[int | None]:
        new = [path for path in paths if path not in self._sizes]
        if len(new) > 1 and is_url(new[0]):
            with ThreadPoolExecutor(32) as pool:
                self._sizes.update(zip(new, pool.map(self._size, new), strict=True))
        else:
            self._sizes.update(zip(new, map(self._size, new), strict=True))
        return [self._sizes[path] for path in paths]

    def _size(self, path: str) -> int | None:
        try:
            size, self._versions[path] = describe_file(self.backend, path)
        except HiddenError as error:
            self.denial = self.denial or error
            return None
        except (FileNotFoundError, NotADirectoryError):
            return None
        return size


def whole_rows(part: FileSet, dtype: np.dtype[Any]) -> Ints:
    """Count the rows of files that hold only rows. Raises if a file ends in the middle of a row."""
    rows, rest = np.divmod(part.sizes, dtype.itemsize)
    if rest.any():
        file = int(rest.nonzero()[0][0])
        reason = f"has {part.sizes[file]:,} bytes, which is not a whole number of {dtype}"
        raise damaged(part.path(file), reason, f"Check the dtype, or else: {RECOPY}")
    return np.asarray(rows)


def expect_sizes(part: FileSet, sizes: Sequence[int], says: Callable[[int], str]) -> None:
    """Refuse the first file that lacks its expected size. `says(file)` names the header or index that gave the size."""
    for file, (size, expected) in enumerate(zip(part.sizes.tolist(), sizes, strict=True)):
        if size != expected:
            raise damaged(part.path(file), f"has {size:,} bytes, but {says(file)} calls for {expected:,}")
