"""How a long job says how far it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

Progress: TypeAlias = Callable[[int, int | None], None]  # Is called with the amount done, and the total if it is known.
ProgressArgument: TypeAlias = Progress | bool | None  # What users pass to a long job as `progress=`.


@contextmanager
def shown(progress: ProgressArgument, label: str, *, in_bytes: bool = True) -> Iterator[Progress]:
    """Turn a job's `progress` argument into the function that the job reports to."""
    if callable(progress):
        yield progress
    elif progress is False:
        yield lambda done, total: None
    else:
        with progress_bar(label, in_bytes=in_bytes) as report:
            yield report


@contextmanager
def progress_bar(label: str, *, in_bytes: bool = True) -> Iterator[Progress]:
    """Give a function that takes the amount done and the total. The bar shows only on a terminal."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_terminal:  # In older versions of rich, even a disabled bar prints an empty line.
        yield lambda done, total: None
        return
    amounts = (
        [progress.DownloadColumn(), progress.TransferSpeedColumn()] if in_bytes else [progress.MofNCompleteColumn()]
    )
    columns = [progress.TextColumn(label), progress.BarColumn(), *amounts, progress.TimeRemainingColumn()]
    with progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
