"""Chunks of remote files on a local disk, shared by any number of processes.

A chunk's name is a hash of all that determines its bytes, so a chunk is never out of date. It appears by a rename, and
ends in a checksum for each block, which every read compares. So readers need no lock, and neither a power cut nor a bad
disk leaves anything that would be served. Writers take turns by locking the ledger, a file that holds the total size.

A reader evicts only chunks that nobody has used since the reader was opened. Epochs come round in cycles, so evicting a
used chunk would give up one certain hit for another, and download a whole chunk for every sample.
"""

import os
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import xxhash

from guideloom._core.kernels import BLOCK, block_checksums

_CHUNK_NAME = re.compile(r"[0-9a-f]{32}\.chunk")


def _checksums(key: str, data: bytes) -> bytes:
    """Mix the chunk's name into its checksums, so that no other chunk can pass for it."""
    return bytes(np.frombuffer(block_checksums(data), np.uint32) ^ np.uint32(int(key[:8], 16)))


class ChunkCache:
    """One reader's use of a cache folder, which holds at most `limit` bytes."""

    def __init__(self, folder: str, limit: int) -> None:
        self._folder = os.path.join(folder, "guideloom-cache")
        self._limit = limit
        self._opened = time.time_ns()
        self._used: set[str] = set()
        self.has_room = True

    @staticmethod
    def key(identity: str, chunk: int) -> str:
        return xxhash.xxh3_128_hexdigest(f"blocks {chunk} {identity}".encode(errors="surrogatepass"))

    def _path(self, key: str) -> str:
        return f"{self._folder}/{key}.chunk"

    def get(self, key: str, start: int, size: int) -> bytes | None:
        """Return part of a chunk, or None if the chunk is missing or damaged."""
        first, last = start // BLOCK, -(-(start + size) // BLOCK)
        try:
            with open(self._path(key), "rb", buffering=0) as file:
                total = os.fstat(file.fileno()).st_size
                end = max(0, total - 4 * -(-total // (BLOCK + 4)))  # Of the data, and so the start of its checksums.
                if start + size > end:
                    return None
                data = os.pread(file.fileno(), min(end, last * BLOCK) - first * BLOCK, first * BLOCK)
                stored = os.pread(file.fileno(), 4 * (last - first), end + 4 * first)
        except OSError:
            return None
        if len(stored) < 4 * (last - first) or _checksums(key, data) != stored:
            return None
        if key not in self._used:
            self._use(key)
        return data[start % BLOCK : start % BLOCK + size]

    def _use(self, key: str) -> None:
        """Mark a chunk as used just now, by its modification time."""
        self._used.add(key)
        with suppress(OSError):
            os.utime(self._path(key), ns=(time.time_ns(),) * 2)

    def put(self, key: str, data: bytes) -> None:
        """Keep a chunk, if there is room for it. A cache that cannot be written costs speed, but never a run."""
        try:
            with self._lock() as ledger:
                self._put(ledger, key, data)
        except OSError as error:
            if self.has_room:
                self.has_room = False
                warnings.warn(f"Nothing more will be cached in {self._folder}: {error}", stacklevel=1)

    def _put(self, ledger: int, key: str, data: bytes) -> None:
        if not self.has_room or self.get(key, 0, len(data)) == data:
            return
        checksums = _checksums(key, data)
        size = len(data) + len(checksums)
        noted = os.pread(ledger, 20, 0)
        used = int(noted) if noted.isdigit() else None
        if used is None or used + size > self._limit:
            used = self._evict(size)
        self.has_room = used + size <= self._limit
        total = used + size if self.has_room else used
        os.pwrite(ledger, b"%020d" % total, 0)  # First, so that a crash can only overcount.
        if self.has_room:
            partial = f"{self._folder}/partial"
            try:
                with open(partial, "wb") as file:
                    file.writelines([data, checksums])
                os.replace(partial, self._path(key))
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(partial)
            self._use(key)

    def _evict(self, wanted: int) -> int:
        """Make room for `wanted` bytes, and return the bytes in use. Free a tenth at a time, since counting is slow."""
        with os.scandir(self._folder) as entries:
            chunks = [(entry.stat(), entry.path) for entry in entries if _CHUNK_NAME.fullmatch(entry.name)]
        used = sum(status.st_size for status, _ in chunks)
        if used + wanted > self._limit:
            for status, path in sorted(chunks, key=lambda chunk: chunk[0].st_mtime_ns):
                if used + wanted <= (self._limit if status.st_mtime_ns >= self._opened else 0.9 * self._limit):
                    break
                if status.st_mtime_ns < self._opened or used > self._limit:
                    os.unlink(path)
                    used -= status.st_size
        return used

    @contextmanager
    def _lock(self) -> Iterator[int]:
        """Lock the ledger, and give its descriptor."""
        import fcntl  # Not on Windows, which has no cache.

        os.makedirs(self._folder, exist_ok=True)
        ledger = os.open(f"{self._folder}/used", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            with suppress(OSError):
                fcntl.flock(ledger, fcntl.LOCK_UN)  # A child forked meanwhile would keep it locked.
            os.close(ledger)
