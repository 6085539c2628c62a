"""Backends, which fetch byte ranges of files.

A user's backend implements the small `Backend` protocol. A built-in backend implements it too, but also opens `Files`
of its own, which are faster. `open_files` gives `Files` for either kind, so nothing above this module tells them apart.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from guideloom._core import Ints
from guideloom._io._buffers import Buffer, Buffers
from guideloom._io._files import EMPTY, Files, Plan, Ranges, Wait, each_range
from guideloom._io._plan import ReadAhead
from guideloom.errors import ReadError

_SCAN_BYTES = 4 * 2**20  # What `scan_file` reads at a time.
_SCAN_DEPTH = 7  # How many of those reads it keeps under way.


class _ReadArguments(NamedTuple):
    """The arguments of `Backend.read`."""

    paths: list[str]
    starts: list[int]
    sizes: list[int]


@runtime_checkable
class Backend(Protocol):
    """Fetches byte ranges of files. It must be picklable, and safe to call from several threads.

    Two further methods are used where they exist, both with the arguments of `read`. `hint` is told of ranges that
    will be read soon, and returns at once. The coroutine `read_async` serves async readers, which otherwise run
    `read` in a thread.
    """

    def size(self, path: str) -> int:
        """Return a file's size in bytes, or raise `FileNotFoundError`."""

    def read(self, paths: Sequence[str], starts: Sequence[int], sizes: Sequence[int]) -> Sequence[Buffer]:
        """Return one buffer for each range, in order, and never change it afterwards. No range is empty."""


class BuiltInBackend(ABC):
    """The base of the built-in backends. A backend holds only settings: open files belong to a reader's `Files`."""

    @classmethod
    def is_supported(cls) -> bool:
        """Say whether this backend works on this system."""
        return True

    def size(self, path: str) -> int:
        """Return a file's size in bytes."""
        return self._describe(path)[0]

    @abstractmethod
    def _describe(self, path: str) -> tuple[int, Any]:
        """Return a file's size and its version. The version is None if the store gives none."""

    def read(self, paths: Sequence[str], starts: Sequence[int], sizes: Sequence[int]) -> Sequence[Buffer]:
        """Return the bytes of each range."""
        names, ids = np.unique(np.array(paths, object), return_inverse=True)
        files = self._open(names.__getitem__, np.array([self.size(name) for name in names], np.int64))
        try:
            request = Ranges(files, ids, np.array(starts, np.int64), np.array(sizes, np.int64))
            return files.read_now(request).views()
        finally:
            files.close()

    @abstractmethod
    def _open(self, path: Callable[[int], str], sizes: Ints) -> Files:
        """Open numbered files, as `open_files` does."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _UserFiles(Files):
    """Files that are read through a user's `Backend`. Every reply is checked, since the backend may have faults."""

    def __init__(self, backend: Backend, path: Callable[[int], str], sizes: Ints) -> None:
        super().__init__(path, sizes)
        self._backend = backend
        self._paths: dict[int, str] = {}

    def _start(self, request: Ranges) -> Wait:
        ranges = self._read_arguments(request)
        if ranges.paths and hasattr(self._backend, "hint"):
            self._backend.hint(*ranges)
        return lambda: self._reply(request, ranges, self._backend.read(*ranges) if ranges.paths else [])

    async def read_async(self, request: Ranges) -> Buffers:
        import asyncio

        if not hasattr(self._backend, "read_async"):
            return await super().read_async(request)
        self._check_request(request)
        ranges = await asyncio.to_thread(self._read_arguments, request)
        return self._reply(request, ranges, await self._backend.read_async(*ranges) if ranges.paths else [])

    def _read_arguments(self, request: Ranges) -> _ReadArguments:
        """Return the arguments for the backend, without empty ranges. Check each file's size at its first read."""
        wanted = [(file, start, size) for file, start, size in each_range(request) if size]
        for file in {file for file, _, _ in wanted}.difference(self._paths):
            self.check_present(file, self._backend.size)
            self._paths[file] = self.path(file)
        paths = [self._paths[file] for file, _, _ in wanted]
        return _ReadArguments(paths, [start for _, start, _ in wanted], [size for _, _, size in wanted])

    def _reply(self, request: Ranges, ranges: _ReadArguments, buffers: Sequence[Any]) -> Buffers:
        """Check what the backend returned, and put the empty ranges back in."""
        name = type(self._backend).__name__
        if len(buffers) != len(ranges.paths):
            raise ReadError(f"{name}.read returned {len(buffers):,} buffers for {len(ranges.paths):,} ranges.")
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
    """Open numbered files for reading. File i is at `path(i)`, and must have `sizes[i]` bytes.

    A user's subclass of a built-in backend that overrides `read` is treated as a user's backend, so its `read` is
    called.
    """
    if isinstance(backend, BuiltInBackend) and type(backend).read is BuiltInBackend.read:
        return backend._open(path, sizes)
    return _UserFiles(backend, path, sizes)


def describe_file(backend: Backend, path: str) -> tuple[int, Any]:
    """Return a file's size and, if the backend knows one, its version."""
    if isinstance(backend, BuiltInBackend) and type(backend).size is BuiltInBackend.size:
        return backend._describe(path)
    return backend.size(path), None


def scan_file(backend: Backend, path: str, size: int) -> Iterator[memoryview]:
    """Yield a whole file of known size, in parts."""
    files = open_files(backend, lambda _: path, np.array([size]))

    def read_part(start: int) -> Plan[Buffers]:
        return Ranges(files, np.array([0]), np.array([start]), np.array([min(_SCAN_BYTES, size - start)])).read()

    try:
        files.check_present(0, backend.size)
        for reply in ReadAhead(map(read_part, range(0, size, _SCAN_BYTES)), _SCAN_DEPTH):
            yield from reply.views()
    finally:
        files.close()
