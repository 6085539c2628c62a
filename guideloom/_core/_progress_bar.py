"""A progress bar, which rich renders and a thread of its own shows on a terminal or in a notebook.

- The job only stores its latest numbers, so it never waits for the screen, and a broken screen cannot fail it.
- A job that ends within `_DELAY` writes nothing. A longer job's bar is erased at its end.
- Nothing is redirected, and no mode of the terminal is changed, so a killed process leaves nothing to restore.
- A fork waits for the frame that is being drawn, so a child inherits no lock that the drawing holds.

rich's own `Live` display is not used: it needs ipywidgets in a notebook, and either takes over stdout or garbles it.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from importlib import import_module
from typing import Any

from rich import progress
from rich.console import Console
from rich.segment import Segments
from rich.table import Table

_DELAY = 0.5  # Seconds before the first frame.
_INTERVAL = 0.2  # Seconds between frames.

_drawing = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_drawing.acquire, after_in_parent=_drawing.release, after_in_child=_drawing.release)


class TerminalLine:
    """The line of the terminal that the cursor is in.

    A frame fills the whole line. So whatever any process prints next wraps to the start of a new line, and stays whole.
    """

    def __init__(self) -> None:
        self._descriptor = sys.stderr.fileno()
        self._console = Console(file=sys.stderr, force_terminal=True, force_jupyter=False)
        self._has_frame = False

    def draw(self, frame: Table) -> None:
        console = self._console
        console.width = os.get_terminal_size(self._descriptor).columns or 80
        with console.capture() as rendered:
            console.print(Segments(console.render_lines(frame)[0]), end="")
        # A line of spaces wraps only if the cursor is in mid-line. So the user's unfinished line is not overwritten.
        padding = "" if self._has_frame else " " * console.width
        self._write(f"{padding}\r{rendered.get()}")
        self._has_frame = True

    def erase(self) -> None:
        if self._has_frame:
            self._write("\r\x1b[K")

    def _write(self, text: str) -> None:
        """Write past `sys.stderr`, which a logger may have replaced with a copy into a file."""
        os.write(self._descriptor, text.encode(self._console.encoding, "replace"))


class NotebookOutput:
    """One output of the running cell, which each frame replaces."""

    def __init__(self) -> None:
        self._handle: Any = None

    def draw(self, frame: Table) -> None:
        if self._handle is None:
            self._handle = import_module("IPython.display").display(frame, display_id=True)
        else:
            self._handle.update(frame)

    def erase(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/plain": "", "text/html": ""}, raw=True)


@contextmanager
def drawn_bar(
    screen: TerminalLine | NotebookOutput, label: str, *, in_bytes: bool
) -> Iterator[Callable[[int, int | None], None]]:
    """Show a bar while the block runs. Give a function that takes the amount done and the total."""
    bar = progress.Progress(*_columns(in_bytes))
    task = bar.add_task(label, total=None)
    latest: tuple[int, int | None] = (0, None)
    has_ended = threading.Event()

    def report(done: int, total: int | None) -> None:
        nonlocal latest
        latest = (done, total)

    def next_frame() -> Table:
        done, total = latest
        if done < bar.tasks[0].completed:  # The job has begun another pass, so the estimate of its time starts anew.
            bar.reset(task)
        bar.update(task, completed=done, total=total)
        return bar.make_tasks_table(bar.tasks)

    def draw_until_the_end() -> None:
        with suppress(OSError):  # The terminal has gone.
            pause = _DELAY
            while not has_ended.wait(pause):
                with _drawing:
                    screen.draw(next_frame())
                pause = _INTERVAL
            with _drawing:
                screen.erase()

    # The context tells a notebook's kernel which cell the bar belongs to.
    thread = threading.Thread(target=copy_context().run, args=[draw_until_the_end], name="guideloom-bar", daemon=True)
    thread.start()
    try:
        yield report
    finally:
        has_ended.set()
        thread.join()


def _columns(in_bytes: bool) -> list[progress.ProgressColumn]:
    label = progress.TextColumn("{task.description}", markup=False)
    amounts: list[progress.ProgressColumn] = [progress.MofNCompleteColumn()]
    if in_bytes:
        amounts = [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    return [label, progress.BarColumn(), *amounts, progress.TimeRemainingColumn()]
