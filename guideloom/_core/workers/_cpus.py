"""How many CPUs this process can keep busy, which in a container is fewer than the machine has."""

import math


def usable_cpus() -> int:
    """Count the cores in this process's affinity, up to its container's CPU quota. A part of a core counts as one."""
    from loky import cpu_count

    return int(cpu_count())


def default_workers() -> int:
    """Return a quarter more than the usable CPUs, so that no CPU is idle while a worker waits for its commit."""
    return math.ceil(1.25 * usable_cpus())
