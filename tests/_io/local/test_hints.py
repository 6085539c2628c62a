"""Hints to the kernel, on systems that lack something. Each program runs afresh, since a process decides only once."""

import ctypes
import os
import platform
import re
import sys

import pytest
from support import counting_storage, python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="tests what Linux offers")]

HINTS_IN_A_LATER_EPOCH = """
    import os, resource, sys
    from guideloom import BatchLoader, PosixPreadIO, open_storage
    hints = []
    os.posix_fadvise = lambda *arguments: hints.append(arguments)
    usage = resource.struct_rusage([0.0, 0.0, 0, 0, 0, 0, int(sys.argv[2])] + [0] * 9)
    resource.getrusage = lambda who: usage
    storage = open_storage(sys.argv[1], read_interface=PosixPreadIO(), check=False)
    with BatchLoader.from_storage(storage, sequence_length=1, local_batch_size=1000, shuffle=True) as loader:
        list(loader)
        hints.clear()
        list(loader)
    print(len(hints))
"""


@pytest.mark.parametrize(("page_faults", "hints"), [(0, 40_000), (1000, 0)], ids=["never counted", "warm"])
def test_hints_go_on_where_the_system_counts_nothing(tmp_path, page_faults, hints):
    counting_storage(tmp_path, [4000] * 10)
    assert int(python(HINTS_IN_A_LATER_EPOCH, tmp_path, page_faults, env={"GUIDELOOM_NO_KERNELS": "1"}).stdout) == hints


def can_advise_together():
    version = tuple(map(int, re.findall("[0-9]+", platform.release())[:2]))
    return os.name == "posix" and version >= (6, 13) and hasattr(ctypes.CDLL(None), "process_madvise")


@pytest.mark.skipif(not can_advise_together(), reason="needs Linux 6.13 and glibc 2.36")
def test_hints_go_to_a_thread_in_a_python_without_pidfd_open(tmp_path):
    counting_storage(tmp_path, [4000] * 10)
    program = """
        import os, sys, threading
        vars(os).pop("pidfd_open", None)
        from guideloom import BatchLoader, open_storage
        started, start = [], threading.Thread.start
        threading.Thread.start = lambda thread: (started.append(thread.name), start(thread))
        options = {"sequence_length": 1, "local_batch_size": 1000, "shuffle": True}
        with BatchLoader.from_storage(open_storage(sys.argv[1]), **options) as loader:
            next(iter(loader))
        print(*started)
    """
    assert "guideloom-hints" in python(program, str(tmp_path)).stdout
