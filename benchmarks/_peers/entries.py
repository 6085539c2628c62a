"""One contender on one workload: its files, and single trials."""

import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from _harness import evict

from _peers.children import ChildFailed, child, in_child
from _peers.contenders.base import Contender, Setting
from _peers.data import Shard, make_sources, source_folders, token_count
from _peers.measure import speed
from _peers.memory import limited
from _peers.workloads import Workload, check


@dataclass(frozen=True)
class Entry:
    contender: Contender
    work: Workload
    root: Path
    shards: int

    def folder(self, setting: Setting) -> Path:
        writer = self.contender.writer(setting)
        return self.root / f"{type(writer).__name__}-{writer.layout(self.work)}"

    def writers(self) -> dict[Path, Contender]:
        return {self.folder(setting): self.contender.writer(setting) for setting in self.contender.settings}

    def open(self, setting: Setting, resume: bool = False) -> Iterator[Any]:
        return self.contender.batches(source_folders(self.folder(setting), self.work), self.work, setting, resume)

    def _trial(
        self, setting: Setting, measure: Callable[[Iterator[Any]], Any], first: Callable[[], object] = lambda: None
    ) -> Any:
        """Measure in a new process, from its first batch on."""

        def steps() -> Iterator[Any]:
            first()
            next(batches := self.open(setting))
            yield measure(batches)

        with child(steps, timeout=30) as advance:
            return advance()

    def wait(self, *, resume: bool) -> float:
        """Return the milliseconds to the first batch without workers, which is every contender's quickest start."""

        def steps() -> Iterator[float]:
            start = time.perf_counter()
            next(batches := self.open(self.contender.settings[0], resume))  # noqa: F841
            yield 1000 * (time.perf_counter() - start)

        with child(steps) as advance:
            return advance()

    def audition(self, setting: Setting) -> tuple[float, float]:
        """Return a setting's speed just after opening, and a little later."""
        return self._trial(setting, lambda batches: (speed(batches, self.work, 0.3), speed(batches, self.work, 0.25)))

    def first_pass(self, setting: Setting) -> float:
        """Time the first quarter of an epoch. Faults thin out as it goes on, so all read the same share of it."""
        steps = token_count(self.work, self.shards) // (self.work.length or 500) // self.work.batch // 4
        return self._trial(setting, lambda batches: speed(batches, self.work, 0.75, steps))

    def cold(self, setting: Setting, memory: int | None, seconds: float) -> float:
        """Evict the files and read under a memory limit. The start, when that memory is still free, does not count."""

        def measure(batches: Iterator[Any]) -> float:
            speed(batches, self.work, seconds / 2)
            rate = speed(batches, self.work, seconds)
            check(self.work, batches, shares=False)
            return rate

        evict(self.folder(setting))
        with limited(memory) as join:
            try:
                return self._trial(setting, measure, join)
            except ChildFailed as error:
                print(f"  {self.contender.name} failed cold with {setting}, perhaps for lack of memory: {error}")
                return 0


def write_missing(entries: list[Entry]) -> None:
    """Write the files that no earlier workload left."""
    for work in {entry.work for entry in entries}:
        own = [entry for entry in entries if entry.work == work]
        if writers := {path: writer for each in own for path, writer in each.writers().items() if not path.exists()}:
            in_child(partial(_write_all, writers, work, own[0].shards))


def _write_all(writers: dict[Path, Contender], work: Workload, shards: int) -> None:
    sources = make_sources(work, shards)
    with ExitStack() as stack:
        jobs = [stack.enter_context(child(partial(_write, *pair, work, sources))) for pair in writers.items()]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda advance: advance(), jobs))


def _write(folder: Path, writer: Contender, work: Workload, sources: list[list[Shard]]) -> Iterator[None]:
    for path, shards in zip(source_folders(folder, work), sources, strict=True):
        path.mkdir(parents=True)
        writer.write(path, work, shards)
    evict(folder)
    yield


def remove_unused(root: Path, entries: list[Entry]) -> None:
    for folder in set(root.iterdir()).difference(*(entry.writers() for entry in entries)):
        shutil.rmtree(folder)
