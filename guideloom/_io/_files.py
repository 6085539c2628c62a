"""A numbered set of files of known sizes, open for reading through one backend, and requests for their bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from guideloom._core import Ints
from guideloom._io._buffers import Buffers
from guideloom._io._versions import VersionedPaths
from guideloom.errors import ClosedError, ReadError, ShardCorruptError

T = TypeVar("T")

REPAIR = (
    "Copy the shard again, or write it anew: in GuideLoom's own format, with sync_writer(overwrite=True), or by "
    "deleting the file and running its build again with --overwrite."
)
EMPTY = memoryview(b"")


class DeniedError(ReadError):
    """The store answered 403. To a client without the right to list, many stores answer so for a missing file too."""


class HiddenError(DeniedError):
    """The store answered 403, and does so for a made-up name too. So the file may simply be missing."""


def repair_for(path: str) -> str:
    """Say what to do about a damaged file."""
    return "Run `guideloom upgrade` on the dataset to make it anew." if path.endswith(".checksums") else REPAIR


class Ranges(NamedTuple):
    """A request for byte ranges: range i is `sizes[i]` bytes of file `ids[i]`, from `starts[i]` on.

    If `sizes` is one number, all ranges have that size.
    """

    files: Files
    ids: Ints
    starts: Ints
    sizes: Ints | int

    def each_size(self) -> Ints:
        return np.full(len(self.ids), self.sizes, np.int64) if isinstance(self.sizes, int) else self.sizes

    def read(self) -> Plan[Buffers]:
        """Return the plan that makes just this request."""
        (reply,) = yield [self]
        return reply


# A plan yields a round of requests, is sent their replies, and in the end returns a T. See `_plan`.
Plan: TypeAlias = Generator[Sequence[Ranges], list[Buffers], T]
Wait: TypeAlias = Callable[[], Buffers]  # Waits for the reply to a request that has been started.


def each_range(request: Ranges) -> Iterator[tuple[int, int, int]]:
    """Iterate over (file, start, size) as Python ints."""
    return zip(request.ids.tolist(), request.starts.tolist(), request.each_size().tolist(), strict=True)


class Files(ABC):
    """The numbered files of one reader. File i is at `path(i)`, and has `sizes[i]` bytes.

    A file is opened at its first read, and its size and version are checked then. No request reaches a subclass unless
    it lies within the files. Several threads may read at once. A subclass implements `_start`.
    """

    is_remote = False  # Tells loaders to read far ahead.
    is_mapped = False  # Whether a reply is expected to take no memory, however large it is.

    def __init__(self, path: Callable[[int], str], sizes: Ints) -> None:
        self.path = path
        self.sizes = sizes
        self._versions: dict[int, Any] = dict(path.versions) if isinstance(path, VersionedPaths) else {}
        self._closed = False

    def start(self, request: Ranges) -> Wait:
        """Start a read, as far as the backend can without waiting, and return the function that waits for the reply."""
        self._check_request(request)
        return self._start(request)

    async def read_async(self, request: Ranges) -> Buffers:
        """Read without blocking the event loop."""
        import asyncio

        return await asyncio.to_thread(self.read_now, request)

    def close(self) -> None:
        self._closed = True

    @abstractmethod
    def _start(self, request: Ranges) -> Wait:
        """Do the work of `start`, for a request that has been checked."""

    def read_now(self, request: Ranges) -> Buffers:
        """Read on this thread, and wait for the reply."""
        return self.start(request)()

    def _check_request(self, request: Ranges) -> None:
        """Raise if the files are closed, or if a range lies outside its file."""
        if self._closed:
            raise ClosedError("The reader was closed during a read.")
        _, ids, starts, sizes = request
        outside = ((starts | sizes) < 0) | (starts > self.sizes[ids] - sizes)
        if outside.any():
            path = self.path(int(ids[outside.argmax()]))
            raise ShardCorruptError(f"The offsets of {path} point outside it. {REPAIR}")

    def _check_size(self, file: int, size: int) -> None:
        if size != self.sizes[file]:
            path = self.path(file)
            committed = self.sizes[file]
            raise ShardCorruptError(f"{path} has {size:,} bytes, but {committed:,} were committed. {repair_for(path)}")

    def check_present(self, file: int, size_of: Callable[[str], int]) -> None:
        """Raise unless a file exists and has its expected size."""
        try:
            self._check_size(file, size_of(self.path(file)))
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
