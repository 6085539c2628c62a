"""Counting the bytes that a runner's workers have done, for the job's progress."""

import multiprocessing
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from guideloom._core import Progress

_SECONDS_BETWEEN_REPORTS = 0.2


class ByteCounter:
    """Each item has a slot in memory that local workers share, so counting needs no lock and no message.

    The items of an iterator are not known ahead. They have no slots and no total, and count once they are finished.
    """

    def __init__(self, items: Iterable[Any]) -> None:
        self._sizes: dict[int, int] = {}
        self._total: int | None = None
        if isinstance(items, Sequence):
            self._sizes = {item.number: item.size for item in items}
            self._total = sum(self._sizes.values())
        self._slots = {number: slot for slot, number in enumerate(self._sizes)}
        self._done = multiprocessing.RawArray("q", len(self._slots) + 1)  # The last slot is for an iterator's items.

    def advance(self, number: int, size: int) -> None:
        slot = self._slots.get(number)
        if slot is not None:
            self._done[slot] = min(self._sizes[number], self._done[slot] + size)

    def finish(self, number: int, size: int) -> None:
        if number in self._slots:
            self._done[self._slots[number]] = size
        else:
            self._done[-1] += size

    @contextmanager
    def reporting_to(self, progress: Progress) -> Iterator[None]:
        """Call `progress` at the start, at the end, and from another thread in between."""
        stop = threading.Event()

        def report() -> None:
            while not stop.wait(_SECONDS_BETWEEN_REPORTS):
                progress(sum(self._done), self._total)

        progress(0, self._total)
        thread = threading.Thread(target=report, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        progress(sum(self._done), self._total)
