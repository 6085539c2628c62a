"""Worker processes.

- Each child has a pipe of its own, which one thread uses at a time. So a child's death is an end-of-file for exactly
  one waiting thread, even in mid-message, where a pool with one shared pipe would hang.
- Tasks and results cross as plain pickles. torch's shared-memory tensors would cost a descriptor for every batch that
  the user keeps.
- A child ignores Ctrl-C, and ends when its parent does. Only the process that started a child may stop it.
"""

import os
import pickle
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any

from guideloom._core._allocator import keep_freed_memory
from guideloom._core._per_process import PerProcess
from guideloom._core.workers._pickling import pickled
from guideloom._core.workers._seeding import seed_globals
from guideloom._core.workers._tasks import TaskFunction, outcome_of
from guideloom.errors import WorkerError


def start_processes(function: TaskFunction, count: int, resources: ExitStack, method: str = "process") -> TaskFunction:
    """Start `count` children, and return a function that runs a task in one. Closing `resources` ends the children.

    Call this before starting any thread, since forking with threads is unsafe.
    """
    children = _Children()
    resources.callback(children.close)
    for _ in range(count):
        children.start(function, method)
    return children.run


def closer_for(owner: object, resources: ExitStack) -> Callable[[], Any]:
    """Return a function that closes `resources`. It is also called when `owner` is collected, and at exit.

    In a forked child it does nothing, since the workers belong to the parent.
    """
    process = os.getpid()
    return weakref.finalize(owner, lambda: resources.close() if os.getpid() == process else None)


class LastingProcesses:
    """A `method` for `in_parallel` that keeps its processes after a complete run, for the same function's next run."""

    def __init__(self) -> None:
        self._started: PerProcess[tuple[TaskFunction, Callable[[], Any]]] = PerProcess()

    def start(self, function: TaskFunction, count: int) -> TaskFunction:
        """Start the processes unless they are running, and return a function that runs a task in one."""

        def start_all() -> tuple[TaskFunction, Callable[[], Any]]:
            with ExitStack() as resources:
                run = start_processes(function, count, resources)
                return run, closer_for(self, resources.pop_all())

        run, _ = self._started.get(start_all)
        return run

    def close(self) -> None:
        if started := self._started.take():
            _, stop = started
            stop()


class _Children:
    """The parent's side of some worker processes. A thread takes an idle child, with its pipe, for one task."""

    def __init__(self) -> None:
        self._processes: list[Any] = []
        self._idle: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        self._ended = False

    def start(self, function: TaskFunction, method: str) -> None:
        """Start one more child. The method "process" stands for multiprocessing's default start method."""
        import multiprocessing

        if method == "process":
            method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        context: Any = multiprocessing.get_context(method)
        pipe, childs_pipe = context.Pipe()
        child = context.Process(target=_serve, args=(function, childs_pipe), name="guideloom-worker", daemon=True)
        try:
            child.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            pipe.close()
            raise WorkerError(
                f"Worker processes started by {method!r} need a dataset and functions that can be pickled ({error}). "
                "Define them at the top of a module, or use threads."
            ) from error
        finally:
            childs_pipe.close()
        self._processes.append(child)
        self._idle.put((child, pipe))

    def run(self, task: Any) -> Iterator[Any]:
        """Send a task to an idle child. Yield the task's items, and then raise its error if it had one."""
        child, pipe = self._idle.get()
        try:
            pipe.send_bytes(pickled(task))
            reply = pipe.recv_bytes()
        except (EOFError, OSError):
            child.join(1)
            raise WorkerError(
                f"Worker process {child.pid} died (exit code {child.exitcode}). A code of -9 usually means that memory "
                "ran out, and 1 that a script lacks an `if __name__ == '__main__':` guard. Run without workers to see "
                "an error in place."
            ) from None
        finally:
            self._idle.put((child, pipe))
            if self._ended:
                self._release_idle()
        items, error = pickle.loads(reply)
        yield from items
        if error is not None:
            raise error

    def close(self) -> None:
        for child in self._processes:
            child.kill()
            child.join()
        self._ended = True
        self._release_idle()

    def _release_idle(self) -> None:
        """Close the descriptors that no thread is using. The children stay queued, so a late task fails at once."""
        taken = []
        with suppress(Empty):
            while True:
                taken.append(self._idle.get_nowait())
        for child, pipe in taken:
            pipe.close()
            child.close()
            self._idle.put((child, pipe))


def _serve(function: TaskFunction, pipe: Any) -> None:
    """Be a child: run each task that comes through the pipe, and send its outcome back."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent acts on it.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its thread pool does not survive a fork.
    seed_globals(int.from_bytes(os.urandom(8)))  # Or all forked workers would draw the same "random" numbers.
    keep_freed_memory()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            items, error = outcome_of(function, pickle.loads(pipe.recv_bytes()))
            try:
                reply = pickled((items, error and _picklable(error)))
            except Exception as failure:
                failure.add_note("A worker process can only return what can be pickled. Threads have no such limit.")
                reply = pickled(([], _picklable(failure)))
            pipe.send_bytes(reply)


def _exit_with_parent() -> None:
    import multiprocessing
    from multiprocessing.connection import wait

    parent: Any = multiprocessing.parent_process()
    wait([parent.sentinel])
    os._exit(1)


def _picklable(error: BaseException) -> BaseException:
    """Return the error in a form that survives pickling, with its traceback as a note."""
    import traceback

    note = f"In worker process {os.getpid()}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    try:
        error = pickle.loads(pickled(error))
    except Exception:
        error = WorkerError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error
