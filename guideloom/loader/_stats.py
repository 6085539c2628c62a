"""Measuring whether a training loop waits for its data."""

from collections.abc import Generator
from contextlib import closing
from time import perf_counter
from typing import Any, TypedDict


class LoaderStats(TypedDict):
    """What one rank's loader has delivered, and how long the loop over it waited."""

    batches: int
    samples: int
    seconds: float
    wait_seconds: float
    samples_per_second: float
    wait_share: float


class WaitMeter:
    """Times a loader's loops, from each request for a batch to the next. The time between two loops is left out."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._batches = self._samples = 0
        self._waiting = self._working = 0.0

    def watch(self, batches: Generator[Any, None, None], batch_size: int, samples: int) -> Generator[Any, None, None]:
        """Pass on batches that hold `samples` in all."""
        with closing(batches):
            asked = perf_counter()
            for batch in batches:
                delivered = perf_counter()
                size = min(batch_size, samples)
                samples -= size
                self._batches += 1
                self._samples += size
                self._waiting += delivered - asked
                yield batch
                asked = perf_counter()
                self._working += asked - delivered

    def read(self) -> LoaderStats:
        seconds = self._waiting + self._working
        return LoaderStats(
            batches=self._batches,
            samples=self._samples,
            seconds=seconds,
            wait_seconds=self._waiting,
            samples_per_second=self._samples / seconds if seconds else 0.0,
            wait_share=self._waiting / seconds if seconds else 0.0,
        )
