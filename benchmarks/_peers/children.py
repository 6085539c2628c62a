"""Each measurement runs in a forked child: libraries are already imported, and nothing else carries over."""

import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from typing import Any

import psutil


class ChildFailed(Exception):
    """A child raised, was killed, or did not answer in time."""


@contextmanager
def child(steps: Callable[[], Iterator[Any]], timeout: float | None = None) -> Iterator[Callable[[], Any]]:
    """Run a generator in a child process. The function that is given back advances it by one result.

    In between, the child and its workers are stopped, so that they neither work ahead nor slow down the others.
    """
    ours, theirs = Pipe()
    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            theirs.recv()
            for result in steps():
                theirs.send(result)
                theirs.recv()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    theirs.close()
    family = {psutil.Process(pid)}

    def for_all(action: Callable[[psutil.Process], None]) -> None:
        family.update(psutil.Process(pid).children(recursive=True))
        for process in family:
            with suppress(psutil.NoSuchProcess):
                action(process)

    def advance() -> Any:
        for_all(psutil.Process.resume)
        ours.send(True)
        if not ours.poll(timeout):
            raise ChildFailed(f"no result in {timeout} s")
        try:
            result = ours.recv()
        except (EOFError, ConnectionError):
            raise ChildFailed("it ended without a result") from None
        for_all(psutil.Process.suspend)
        return result

    try:
        yield advance
    finally:
        for_all(psutil.Process.kill)
        os.waitpid(pid, 0)
        while any(map(_is_alive, family)):  # Their mappings would keep pages in the cache.
            time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def in_child(work: Callable[[], Any], timeout: float | None = None) -> Any:
    with child(lambda: iter([work()]), timeout) as advance:
        return advance()
