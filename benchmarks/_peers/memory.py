"""A limit on the memory of a child process, its page cache included."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def _own_group() -> tuple[Path, str]:
    """Return this process's memory cgroup, and the name of the file that holds a limit."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    groups = {controllers: path for _, controllers, path in lines}
    if "memory" in groups:
        return Path(f"/sys/fs/cgroup/memory{groups['memory']}"), "memory.limit_in_bytes"
    return Path(f"/sys/fs/cgroup{groups.get('', '')}"), "memory.max"


@contextmanager
def limited(size: int | None) -> Iterator[Callable[[], object]]:
    """Make a cgroup below our own, and remove it afterwards. A child joins it by calling the function given back."""
    if size is None:
        yield lambda: None
        return
    parent, limit = _own_group()
    group = parent / f"guideloom-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        (group / limit).write_text(str(size))
        yield lambda: (group / "cgroup.procs").write_text(str(os.getpid()))
    finally:
        _remove(group)


def _remove(group: Path) -> None:
    deadline = time.monotonic() + 10
    while True:
        try:
            return group.rmdir()
        except OSError as error:  # The threads of an ended child take a moment to leave.
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
