"""A numbered set of files of known sizes, open for reading through one backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from guideloom._util import Ints
from guideloom.errors import ClosedError, ReadError, ShardCorruptError
from guideloom.io._buffers import Buffers
from guideloom.io._plan import Ranges, ReadAhead, Wait
from guideloom.io._versions import VersionedPaths
from guideloom.types import Backend, Buffer

if TYPE_CHECKING:
    from guideloom.io._checksums import Checksums

REPAIR = (
    "Copy the shard again, or write it anew: in GuideLoom's own format, with sync_writer(overwrite=True), or by "
    "deleting the file and running its build again with --overwrite."
)
EMPTY = memoryview(b"")

_Arguments = tuple[list[str], list[int], list[int]]  # Of `Backend.read`: paths, starts and sizes.


class DeniedError(ReadError):
    """The store answered 403. Without the right to list, many stores say that of a missing file too."""


class HiddenError(DeniedError):
    """The store answered 403, as it does for a file that is known not to exist."""


def repair_for(path: str) -> str:
    """Say what to do about a damaged file."""
    return "Run `guideloom upgrade` on the dataset to make it anew." if path.endswith(".checksums") else REPAIR


def each_range(request: Ranges) -> Iterator[tuple[int, int, int]]:
    """Iterate over (file, start, size) as Python ints."""
    return zip(request.ids.tolist(), request.starts.tolist(), request.each_size().tolist(), strict=True)


class Files(ABC):
    """Opens each file at its first read, and checks then that it has the size and the version it should.

    No request reaches a subclass unless it lies within those sizes. Safe to use from several threads.
    """

    is_remote = False  # Tells loaders to read far ahead.
    is_mapped = False  # Whether a reply is expected to take no memory, however large it is.

    def __init__(self, path: Callable[[int], str], sizes: Ints) -> None:
        self.path = path
        self.sizes = sizes
        self._versions: dict[int, Any] = dict(path.versions) if isinstance(path, VersionedPaths) else {}
        self._closed = False

    def start(self, request: Ranges) -> Wait:
        """Set a read going, as far as the backend can, and return the function that waits for its reply."""
        self._check(request)
        return self._start(request)

    async def read_async(self, request: Ranges) -> Buffers:
        import asyncio

        return await asyncio.to_thread(self._read_now, request)

    def checked(self, stored: Checksums) -> Files:
        """Return these files in a form that checks all that it reads. Only that may be used afterwards."""
        from guideloom.io._checksums import CheckedFiles

        return CheckedFiles(self, stored)

    def close(self) -> None:
        self._closed = True

    @abstractmethod
    def _start(self, request: Ranges) -> Wait: ...

    def _read_now(self, request: Ranges) -> Buffers:
        return self.start(request)()

    def _check(self, request: Ranges) -> None:
        if self._closed:
            raise ClosedError("The reader was closed during a read.")
        _, ids, starts, sizes = request
        outside = ((starts | sizes) < 0) | (starts > self.sizes[ids] - sizes)
        if outside.any():
            path = self.path(int(ids[outside.argmax()]))
            raise ShardCorruptError(f"The offsets of {path} point outside it. {REPAIR}")

    def _check_size(self, file: int, size: int) -> None:
        if size != self.sizes[file]:
            path, committed = self.path(file), self.sizes[file]
            raise ShardCorruptError(f"{path} has {size:,} bytes, but {committed:,} were committed. {repair_for(path)}")

    def _check_present(self, file: int, backend: Backend) -> None:
        try:
            self._check_size(file, backend.size(self.path(file)))
        except FileNotFoundError:
            raise self._missing(file) from None

    def _cut_short(self, file: int) -> ShardCorruptError:
        return ShardCorruptError(f"{self.path(file)} was cut short while it was open. {repair_for(self.path(file))}")

    def _replaced(self, file: int) -> ShardCorruptError:
        return ShardCorruptError(
            f"{self.path(file)} was replaced or changed while it was open. If that was meant, open the dataset again."
        )

    def _missing(self, file: int) -> ShardCorruptError:
        return ShardCorruptError(
            f"{self.path(file)} is missing. If its shard was replaced meanwhile, open the dataset again. "
            f"Otherwise: {repair_for(self.path(file))}"
        )


class BuiltInBackend(ABC):
    """A backend of ours. It holds settings only: what is opened belongs to a `Files`, and so to a reader."""

    @classmethod
    def is_supported(cls) -> bool:
        """Say whether this backend works on this system."""
        return True

    def size(self, path: str) -> int:
        """Return a file's size in bytes."""
        return self._describe(path)[0]

    @abstractmethod
    def _describe(self, path: str) -> tuple[int, Any]:
        """Return a file's size and its version, or None for that if the store gives none."""

    def read(self, paths: Sequence[str], starts: Sequence[int], sizes: Sequence[int]) -> Sequence[Buffer]:
        """Return the bytes of each range."""
        names, ids = np.unique(np.array(paths, object), return_inverse=True)
        files = self._open(names.__getitem__, np.array([self.size(name) for name in names], np.int64))
        try:
            return files._read_now(Ranges(files, ids, np.array(starts, np.int64), np.array(sizes, np.int64))).views()
        finally:
            files.close()

    @abstractmethod
    def _open(self, path: Callable[[int], str], sizes: Ints) -> Files: ...

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _UserFiles(Files):
    """Reads through the public `Backend` protocol, and takes nothing that comes back on trust."""

    def __init__(self, backend: Backend, path: Callable[[int], str], sizes: Ints) -> None:
        super().__init__(path, sizes)
        self._backend = backend
        self._paths: dict[int, str] = {}

    def _start(self, request: Ranges) -> Wait:
        ranges = self._ranges(request)
        if ranges[0] and hasattr(self._backend, "hint"):
            self._backend.hint(*ranges)
        return lambda: self._reply(request, ranges, self._backend.read(*ranges) if ranges[0] else [])

    async def read_async(self, request: Ranges) -> Buffers:
        import asyncio

        if not hasattr(self._backend, "read_async"):
            return await super().read_async(request)
        self._check(request)
        ranges = await asyncio.to_thread(self._ranges, request)
        return self._reply(request, ranges, await self._backend.read_async(*ranges) if ranges[0] else [])

    def _ranges(self, request: Ranges) -> _Arguments:
        wanted = [item for item in each_range(request) if item[2]]
        for file in {file for file, _, _ in wanted}.difference(self._paths):
            self._check_present(file, self._backend)
            self._paths[file] = self.path(file)
        return [self._paths[item[0]] for item in wanted], [item[1] for item in wanted], [item[2] for item in wanted]

    def _reply(self, request: Ranges, ranges: _Arguments, buffers: Sequence[Any]) -> Buffers:
        name = type(self._backend).__name__
        if len(buffers) != len(ranges[0]):
            raise ReadError(f"{name}.read returned {len(buffers):,} buffers for {len(ranges[0]):,} ranges.")
        views = map(partial(_checked_view, name), buffers, *ranges)
        return Buffers.of([next(views) if size else EMPTY for _, _, size in each_range(request)])


def _checked_view(backend: str, buffer: Any, path: str, start: int, size: int) -> memoryview:
    if isinstance(buffer, BaseException):
        raise ReadError(f"{backend} could not read {path}: {buffer!r}") from buffer
    view = memoryview(buffer)
    if view.nbytes != size:
        raise ReadError(f"{backend} returned {view.nbytes:,} bytes for {size:,} at byte {start:,} of {path}.")
    return view.cast("B").toreadonly()


def open_files(backend: Backend, path: Callable[[int], str], sizes: Ints) -> Files:
    """Open a set of files. A subclass of a built-in backend that overrides `read` gets its `read` called."""
    if isinstance(backend, BuiltInBackend) and type(backend).read is BuiltInBackend.read:
        return backend._open(path, sizes)
    return _UserFiles(backend, path, sizes)


def describe_file(backend: Backend, path: str) -> tuple[int, Any]:
    """Return a file's size and, if the backend knows one, its version."""
    if isinstance(backend, BuiltInBackend) and type(backend).size is BuiltInBackend.size:
        return backend._describe(path)
    return backend.size(path), None


def scan_file(backend: Backend, path: str, size: int) -> Iterator[memoryview]:
    """Read a whole file of known size, 4 MiB at a time."""
    files, chunk = open_files(backend, lambda _: path, np.array([size])), 4 * 2**20
    try:
        files._check_present(0, backend)
        chunks = (np.array([[0], [start], [min(chunk, size - start)]]) for start in range(0, size, chunk))
        for reply in ReadAhead((Ranges(files, *columns).read() for columns in chunks), depth=7):
            yield from reply.views()
    finally:
        files.close()
