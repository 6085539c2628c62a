"""A source and its operations, run from any state: in this process, or with the leading operations on workers.

All epochs form one sequence of positions. A state's first number is the offset of the next round of that sequence, in
which shard k takes position `offset + k`. So shards that move in step have equal states.
"""

import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from guideloom._core import Workers, seed_globals
from guideloom.loader.engine import CursorState, indices_at, read_records
from guideloom.loader.records._grain import GrainSampler
from guideloom.loader.records._operation import Operation, OperationContext
from guideloom.loader.records._stages import Item, ItemKey, Items
from guideloom.views import shared_view
from guideloom.views.order import Order, derive_key, generator_for

_TASK = 256  # Records that a worker takes at once: enough to hide the hand-over, few enough to share heavy work.


@dataclass(frozen=True)
class OperationChain:
    source: Any
    length: int
    operations: Sequence[Operation]
    order: Order | GrainSampler
    seed: int
    end: int  # The number of positions, over all epochs and shards.
    shard_index: int
    shard_count: int
    first: int = 0  # The positions of earlier passes, which a framework's `set_epoch` has moved beyond.

    @property
    def beginning(self) -> CursorState:
        return (0,) * (1 + sum(operation._holds_records for operation in self.operations))

    def run(self, start: CursorState, workers: Workers) -> Generator[Item, None, None]:
        positions = range(start[0] + self.shard_index, self.end, self.shard_count)
        if not workers.number:
            yield from self._task((positions, start[1:]))
            return
        count, unit = self._divisible()
        leading = replace(self, operations=self.operations[:count])
        tasks = leading._tasks(positions, start[1 : len(leading.beginning)], unit)
        job = partial(leading._seeded_task, unit) if workers.are_processes else leading._task
        with closing(workers.run(job, tasks)) as items:
            yield from self._apply(items, start, count)

    def shards_end_together(self) -> bool:
        """Say whether all shards are sure to give the same number of results."""
        if self.shard_count == 1 or self.end == sys.maxsize:
            return True
        counts = {self.end // self.shard_count, -(-self.end // self.shard_count)}
        for operation in self.operations:
            if not operation._is_regular:
                return False
            counts = {operation._result_count(count) for count in counts}
        return len(counts) == 1

    def _divisible(self) -> tuple[int, int]:
        """Count the leading operations that give the same results on separate runs of records, and say of how many."""
        unit, aligned = 1, True
        for count, operation in enumerate(self.operations):
            group = operation._group_size
            if group is None or (group > 1 and not aligned):
                return count, unit
            unit *= group
            aligned = aligned and operation._is_regular and not operation._holds_records
        return len(self.operations), unit

    def _tasks(self, positions: range, skips: CursorState, unit: int) -> Iterator[tuple[range, CursorState]]:
        """Divide the work. The first task gets the skips, so it must reach the record that they lie in."""
        reach = 0
        if any(skips):  # Filters may drop any number of records before that one, so look for the first result.
            first = next(self._task((positions, skips)), None)
            reach = len(positions) if first is None else (positions.index(first[1][0]) // unit + 1) * unit
        rest = ((run, (0,) * len(skips)) for run in _growing_runs(positions[reach:], unit))
        return chain([(positions[:reach], skips)], rest) if reach else rest

    def _task(self, task: tuple[range, CursorState]) -> Items:
        positions, skips = task
        return self._apply(self._read(positions), (positions.start - self.shard_index, *skips), 0)

    def _seeded_task(self, unit: int, task: tuple[range, CursorState]) -> Items:
        """Do a task in a worker process, seeded for each batch or, without batches, once."""
        positions, skips = task

        def records() -> Items:
            items, size = self._read(positions), unit if unit > 1 else len(positions)
            for position in positions[::size]:
                seed_globals(derive_key("worker", self.seed, self.first + position))
                yield from islice(items, size)

        return self._apply(records(), (positions.start - self.shard_index, *skips), 0)

    def _indices(self, positions: range) -> Iterator[int]:
        if isinstance(self.order, GrainSampler):
            return self.order.indices(positions)
        return indices_at(shared_view(self.source), self.order, self.seed, self._in_the_run(positions))

    def _in_the_run(self, positions: range) -> range:
        return range(self.first + positions.start, self.first + positions.stop, positions.step)

    def _read(self, positions: range) -> Iterator[Item]:
        to_next_round = self.shard_count - self.shard_index
        records = read_records(shared_view(self.source), self._indices(positions), self._in_the_run(positions))
        next_rounds = range(positions.start + to_next_round, positions.stop + to_next_round, positions.step)
        return zip(records, zip(positions), zip(next_rounds), strict=True)  # A zip of one gives 1-tuples.

    def _apply(self, items: Items, start: CursorState, first: int) -> Items:
        """Run the operations from number `first` on. An error in one of them names the record that it was given."""
        latest: Item | None = None

        def watched(items: Items) -> Items:
            nonlocal latest
            for latest in items:
                yield latest
                latest = None

        items, width, draws = watched(items), 1, 0
        for number, operation in enumerate(self.operations):
            width += operation._holds_records
            if number >= first:
                items = operation._stage(
                    items, OperationContext(start[:width], self.shard_count, partial(self._generator, draws))
                )
                items = watched(items) if operation._holds_records else items
            draws += operation._is_random
        try:
            yield from items
        except Exception as error:
            if latest is not None:
                position = latest[1][0]
                index = next(self._indices(range(position, position + 1)))
                error.add_note(f"While transforming record {index} of the source, or a group that ends with it.")
            raise

    def _generator(self, stage: int, item_key: ItemKey) -> np.random.Generator:
        own = self.order.generator(item_key) if isinstance(self.order, GrainSampler) else None
        if own is None:
            return generator_for("record", self.seed, stage, self.first + item_key[0], *item_key[1:])
        # A sampler has one generator for each position. Whatever comes after its first user gets one derived from it.
        if (stage, len(item_key)) == (0, 1):
            return own
        return generator_for("record", int(own.integers(2**63)), stage, *item_key)


def _growing_runs(positions: range, unit: int) -> Iterator[range]:
    """Cut positions into runs of whole units. The first has one, so that results come at once; then they double."""
    first, units = 0, 1
    while run := positions[first : first + units * unit]:
        yield run
        first, units = first + units * unit, min(2 * units, max(1, _TASK // unit))
