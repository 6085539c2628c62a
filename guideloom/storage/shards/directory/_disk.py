"""Calls to a mounted file system: locks, syncs, errors that name a remedy, and the habits of NFS.

An NFS client that misses an answer sends its request again. The second request then fails because the first
succeeded, so `hard_link` and `rename` look at the result before they believe an error.
"""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from guideloom._io.local import Descriptor
from guideloom.errors import ReadError

_FREE_SPACE = "Free some space there, or write to another disk."
_REMEDIES = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EFBIG: "Write smaller shards, or raise the limit on the size of a file.",
    errno.EROFS: "Choose a directory that can be written to.",
    errno.EACCES: "Check the permissions, or choose another directory.",
}
# File systems that only one machine can mount. Any other might have readers whose locks we cannot see.
_LOCAL_DISKS = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
_STALE_TRIES = 3
_WRITE_BEHIND = 2 * 2**20


@contextmanager
def explained_errors(path: str) -> Iterator[None]:
    """Add the path and the remedy to the errors of a full or forbidden disk. Their class and errno stay."""
    try:
        yield
    except OSError as error:
        if error.errno not in _REMEDIES:
            raise
        raise OSError(error.errno, f"Cannot write to {path}: {error.strerror}. {_REMEDIES[error.errno]}") from None


def read(path: str, limit: int) -> bytes:
    """Read up to `limit` bytes. A file that another machine replaces meanwhile is opened again."""
    for _ in range(_STALE_TRIES):
        try:
            with open(path, "rb") as stream:
                return stream.read(min(os.fstat(stream.fileno()).st_size, limit))
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    raise ReadError(f"{path} has a stale file handle. Open the dataset again when its writers are done, or remount it.")


def append_to_file(path: str, data: Any, size: int) -> None:
    """Add to a file that has `size` bytes so far. A file that has gone is an error: a new one would lack them."""
    with explained_errors(path), open(path, "r+b" if size else "wb", buffering=0) as file:
        file.seek(size)
        rest = memoryview(data)
        while rest:
            rest = rest[file.write(rest) :]
        start, end = (position - position % _WRITE_BEHIND for position in (size, size + len(data)))
        if start < end and sys.platform == "linux":
            # This starts writing these pages to disk, so that the commit's sync has little to wait for. It drops only
            # pages that are clean, so nearly all of them stay cached.
            os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)


def sync(path: str) -> None:
    """Wait until a file, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def hard_link(source: str, target: str) -> None:
    """Make a hard link. Raises `FileExistsError` only if the target has other content."""
    try:
        os.link(source, target)
    except FileExistsError:
        import filecmp

        if not (os.path.samefile(source, target) or filecmp.cmp(source, target, shallow=False)):
            raise
    except OSError:
        if not (os.path.exists(target) and os.path.samefile(source, target)):
            raise


def rename(source: str, target: str) -> None:
    """Move a file, replacing the target. Raises `FileNotFoundError` only if it did not arrive."""
    moved = os.stat(source)
    try:
        os.replace(source, target)
    except FileNotFoundError:
        if not os.path.samestat(moved, os.stat(target)):
            raise


def lock(path: str, *, shared: bool = False, wait: bool = True) -> Descriptor | None:
    """Lock a folder until the result is dropped. Returns None where there are no locks. Raises if it is gone."""
    try:
        import fcntl

        descriptor = Descriptor(path)
        fcntl.flock(descriptor.number, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except (BlockingIOError, FileNotFoundError):
        raise
    except (ImportError, OSError):
        return None
    return descriptor


@contextmanager
def exclusive(path: str, *, wait: bool = True) -> Iterator[bool]:
    """Hold a folder's exclusive lock. Gives False if somebody else has a lock on it, and `wait` is off."""
    try:
        locked, free = lock(path, wait=wait), True
    except BlockingIOError:
        locked, free = None, False
    try:
        # A lock on a folder that was removed during the wait keeps nobody out of a new one by that name.
        if locked is not None and not os.path.samestat(os.fstat(locked.number), os.stat(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        yield free
    finally:
        if locked is not None:
            import fcntl

            fcntl.flock(locked.number, fcntl.LOCK_UN)  # A child forked meanwhile would keep it locked.


_occupied: set[Descriptor] = set()


def _close_inherited() -> None:
    """Keep a forked worker from holding its parent's lock, which it would do even after the parent is killed."""
    while _occupied:
        descriptor = _occupied.pop()
        os.close(descriptor.number)
        descriptor.number = -1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


@contextmanager
def occupied(path: str, *, shared: bool) -> Iterator[bool]:
    """Hold a folder's lock for a long job, in this process alone. Gives False if somebody else is in the way."""
    try:
        locked, free = lock(path, shared=shared, wait=False), True
    except BlockingIOError:
        locked, free = None, False
    if locked is None:
        yield free
        return
    _occupied.add(locked)
    try:
        yield True
    finally:
        import fcntl

        fcntl.flock(locked.number, fcntl.LOCK_UN)  # An error's traceback may keep the descriptor open.
        _occupied.discard(locked)


def is_locked(path: str) -> bool:
    """Say whether a reader would now be kept out of a folder. On some mounts, an exclusive lock does not do that."""
    try:
        lock(path, shared=True, wait=False)
    except BlockingIOError:
        return True
    return False


def is_on_local_disk(folder: str) -> bool:
    """Say whether a folder is known to lie on a disk that no other machine can mount. Only Linux tells."""
    place = os.path.realpath(folder) + os.sep
    mount_point = kind = ""
    with suppress(OSError), open("/proc/self/mounts", "rb") as mounts:
        for line in mounts:
            _, point, file_system, *_ = os.fsdecode(line).split(" ")
            point = point.replace(r"\040", " ").rstrip(os.sep) + os.sep
            if place.startswith(point) and len(point) >= len(mount_point):  # A later mount hides an earlier one.
                mount_point, kind = point, file_system
    return kind in _LOCAL_DISKS
