"""Backends, which fetch byte ranges: the protocol that users implement, and the base of our own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np

from guideloom._core import Ints
from guideloom._io._buffers import Buffer, Buffers
from guideloom._io._files import EMPTY, Files, Ranges, Wait, each_range
from guideloom._io._plan import ReadAhead
from guideloom.errors import ReadError

_Arguments = tuple[list[str], list[int], list[int]]  # Of `Backend.read`: paths, starts and sizes.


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

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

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
            self._check_present(file, self._backend.size)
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
        files._check_present(0, backend.size)
        chunks = (np.array([[0], [start], [min(chunk, size - start)]]) for start in range(0, size, chunk))
        for reply in ReadAhead((Ranges(files, *columns).read() for columns in chunks), depth=7):
            yield from reply.views()
    finally:
        files.close()
