"""Looking at files that no manifest describes: whether they exist, their sizes, and a few of their bytes."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from guideloom._shards import Part
from guideloom.errors import ShardCorruptError
from guideloom.io import DeniedError, HiddenError, Ranges, VersionedPaths, describe_file, is_url, open_files, run
from guideloom.types import Backend

PAGE = 4096
RECOPY = "Copy it again, or have the tool that made it write it again."


def damaged(path: str, reason: str, way_out: str = RECOPY) -> ShardCorruptError:
    return ShardCorruptError(f"{path} {reason}. {way_out}")


class Probe:
    """Asks about many files at once, and remembers the answers: in a bucket, each one is a request."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.denial: DeniedError | None = None  # A 403 that was taken to mean that nothing is there.
        self._sizes: dict[str, int | None] = {}
        self._versions: dict[str, object] = {}
        self._pages: dict[tuple[str, int], bytes] = {}
        self._listings: dict[str, set[str]] = {}

    def saw(self, paths: Iterable[str]) -> None:
        """Take note of a folder's complete listing."""
        for folder, name in map(os.path.split, paths):
            self._listings.setdefault(folder, set()).add(name)

    def exist(self, paths: Sequence[str]) -> list[bool]:
        places = list(map(os.path.split, paths))
        if all(folder in self._listings for folder, _ in places):
            return [name in self._listings[folder] for folder, name in places]
        return [size is not None for size in self._measure(paths)]

    def part(self, paths: Sequence[str]) -> Part:
        """Describe files that must exist."""
        sizes = self._measure(paths)
        if None in sizes:
            raise damaged(paths[sizes.index(None)], "is missing")
        return Part(VersionedPaths(paths, [self._versions[path] for path in paths]), np.array(sizes, np.int64))

    def read(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Read each (path, start, size), as far as its file goes, in one round."""
        if not ranges:
            return []
        numbers = {path: number for number, path in enumerate({path for path, _, _ in ranges})}
        files = open_files(self.backend, *self.part(list(numbers)))
        ids, starts, sizes = np.array([(numbers[path], start, size) for path, start, size in ranges], np.int64).T
        starts = np.minimum(starts, files.sizes[ids])
        request = Ranges(files, ids, starts, np.minimum(sizes, files.sizes[ids] - starts))
        try:
            return list(map(bytes, run(request.read()).views()))
        finally:
            files.close()

    def pages(self, places: Sequence[tuple[str, int]]) -> list[bytes]:
        """Read `PAGE` bytes at each (path, start)."""
        new = [place for place in places if place not in self._pages]
        self._pages.update(zip(new, self.read([(*place, PAGE) for place in new]), strict=True))
        return [self._pages[place] for place in places]

    def heads(self, paths: Sequence[str]) -> list[bytes]:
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
