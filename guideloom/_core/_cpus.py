"""How many CPUs this process can keep busy, which in a container is fewer than the machine has."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def default_workers() -> int:
    """Take a quarter more than there are CPUs, so that none is idle while a worker waits for its commit."""
    return math.ceil(1.25 * usable_cpus())


def usable_cpus() -> int:
    """Count the cores that this process may run on, up to its CPU quota. A part of a core counts as one."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min([cores, *map(_quota, _control_groups())]))


def _control_groups() -> Iterator[Path]:
    """Yield the folder of each Linux control group that limits this process's CPU time: its own, and those above."""
    own: dict[str, PurePosixPath] = {}  # By the type of the file system: "cgroup" is version 1.
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _text(Path("/proc/self/mountinfo")).splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind = filesystem.partition(" ")[0]
        if kind in own:
            root, folder = mount.split()[3:5]  # A container is shown only the groups from `root` down.
            for level in (own[kind], *own[kind].parents):
                if level.is_relative_to(root):
                    yield Path(folder, level.relative_to(root))


def _quota(group: Path) -> float:
    """Return the cores' worth of time that a group allows. Without a limit, its files say "max" or -1."""
    numbers = _text(group / "cpu.max") or f"{_text(group / 'cpu.cfs_quota_us')} {_text(group / 'cpu.cfs_period_us')}"
    with suppress(ValueError):
        time, period = map(int, numbers.split())
        if time > 0 and period > 0:
            return time / period
    return math.inf


def _text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
