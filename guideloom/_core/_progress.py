"""How a long job says how far it is: to the user's function, or in a bar if somebody is watching."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeAlias

from guideloom._core.workers import on_worker_thread

Progress: TypeAlias = Callable[[int, int | None], None]  # Is called with the amount done, and the total if it is known.
ProgressArgument: TypeAlias = Progress | bool | None  # What users pass to a long job as `progress=`.

_outermost_job = threading.Lock()  # Nobody waits for it. A job that finds it taken draws no bar.


@contextmanager
def shown(progress: ProgressArgument, label: str, *, in_bytes: bool = True) -> Iterator[Progress]:
    """Turn a job's `progress` argument into a function that the job calls, from any thread and as often as it likes.

    None or True draws a bar on a terminal or in a notebook, and False draws nothing. A function is given back as it is.
    A job draws no bar in a worker, or while another job is running in this process.
    """
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise TypeError(
            "progress must be None (a bar on a terminal or in a notebook), False (no bar) or a function of the amount "
            f"done and the total, not {type(progress).__name__}."
        )
    with ExitStack() as stack:
        is_outermost = _outermost_job.acquire(blocking=False)
        if is_outermost:
            stack.callback(_outermost_job.release)
        if callable(progress):
            yield progress
        elif progress is False or not is_outermost or _in_worker() or not (_in_notebook() or _on_terminal()):
            yield lambda done, total: None
        else:
            from guideloom._core._progress_bar import NotebookOutput, TerminalLine, drawn_bar

            screen = NotebookOutput() if _in_notebook() else TerminalLine()
            yield stack.enter_context(drawn_bar(screen, label, in_bytes=in_bytes))


def _in_worker() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return on_worker_thread() or (multiprocessing is not None and multiprocessing.parent_process() is not None)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _on_terminal() -> bool:
    """Ask the descriptor. rich would also believe FORCE_COLOR, which is set for logs that a bar would flood."""
    with suppress(AttributeError, OSError, ValueError):  # stderr may be missing, closed or no file at all.
        return os.isatty(sys.stderr.fileno()) and os.environ.get("TERM") != "dumb"
    return False
