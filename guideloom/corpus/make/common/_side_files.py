"""The files that a user's function reads besides its input, so that a rerun notices when one has changed.

Python reports each file that it opens to audit hooks. What compiled libraries or other threads open is not seen.
"""

import os
import re
import stat
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

_MAX_FILES = 32  # For each shard. Tables and settings are among the first that a function opens.
_HASHED_BYTES = 2**20  # Up to this size a file is known by its content, since scripts often save such files again.
# Code, libraries, the system's files, and what is hidden, such as credentials and caches.
_NO_DATA = re.compile(r".*(\.pyc?$|[/\\](site|dist)-packages[/\\]|[/\\]\.)|/(proc|sys|dev|etc|run|var/run|usr/share)/")

# Within `watch_files_read`: the inputs, and the other files that were opened so far.
_watched: ContextVar[tuple[set[str], set[str]] | None] = ContextVar("watched", default=None)


@contextmanager
def watch_files_read(inputs: Iterable[str]) -> Iterator[dict[str, str]]:
    """Give a dict that, after the block, has the version of each file that was read in it, other than `inputs`."""
    _add_audit_hook()
    opened: set[str] = set()
    versions: dict[str, str] = {}
    start = time.time()
    token = _watched.set((set(map(os.path.abspath, inputs)), opened))
    try:
        yield versions
    finally:
        _watched.reset(token)
    for path in sorted(opened):
        with suppress(OSError):
            if os.path.getmtime(path) < start and (version := _version(path)):  # The function wrote any newer file.
                versions[path] = version


def has_changed(path: str, version: str) -> bool:
    """A file that is gone has not changed: it may have been temporary, and a function that needs it fails anyway."""
    return _version(path) not in (version, None)


def _version(path: str) -> str | None:
    with suppress(OSError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            is_small = status.st_size <= _HASHED_BYTES
            return xxh3_64_hexdigest(Path(path).read_bytes()) if is_small else f"{status.st_size} {status.st_mtime_ns}"
    return None


@cache
def _add_audit_hook() -> None:
    standard_library = sysconfig.get_path("stdlib") + os.sep

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not (watched := _watched.get()):
            return
        inputs, opened = watched
        file, _, flags = arguments
        if len(opened) < _MAX_FILES and not isinstance(file, int) and not flags & (os.O_WRONLY | os.O_RDWR):
            path = os.path.abspath(os.fsdecode(file))
            is_data = not path.startswith(standard_library) and not _NO_DATA.match(path)
            if is_data and path not in inputs and path.isprintable():
                opened.add(path)

    sys.addaudithook(note)
