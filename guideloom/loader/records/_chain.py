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
from typing import Any, TypeAlias

import numpy as np

from guideloom._core.workers import Workers, seed_globals
from guideloom.loader.engine import CursorState, indices_at, records_at
from guideloom.loader.records._grain import GrainSampler
from guideloom.loader.records._operation import Operation, OperationContext
from guideloom.loader.records._stages import Item, ItemKey, Items, position_of_item
from guideloom.views import shared_view
from guideloom.views.order import Order, derive_key, generator_for

_TASK = 256  # Records that a worker takes at once: enough to hide the hand-over, few enough to share heavy work.

_RecordTask: TypeAlias = tuple[range, CursorState]  # Some positions, and what each operation skips of its first input.


@dataclass(frozen=True)
class OperationChain:
    """One shard's records, and the operations that they pass through. Worker processes get a copy."""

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
        """Yield the results from a state on."""
        positions = range(start[0] + self.shard_index, self.end, self.shard_count)
        if not workers.number:
            yield from self._run_task((positions, start[1:]))
            return
        count, unit = self._parallel_prefix()
        leading = replace(self, operations=self.operations[:count])
        tasks = leading._worker_tasks(positions, start[1 : len(leading.beginning)], unit)
        job = partial(leading._run_seeded_task, unit) if workers.are_processes else leading._run_task
        with closing(workers.run(job, tasks)) as items:
            yield from self._apply_operations(items, start, count)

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

    def _parallel_prefix(self) -> tuple[int, int]:
        """Count the leading operations that workers can run, and return the unit in which they must get records.

        Those operations give the same results on separate runs of records, if each run is a whole number of units.
        """
        unit = 1
        aligned = True
        for count, operation in enumerate(self.operations):
            group = operation._group_size
            if group is None or (group > 1 and not aligned):
                return count, unit
            unit *= group
            aligned = aligned and operation._is_regular and not operation._holds_records
        return len(self.operations), unit

    def _worker_tasks(self, positions: range, skips: CursorState, unit: int) -> Iterator[_RecordTask]:
        """Divide the work. The first task gets the skips, so it must reach the record that they lie in."""
        reach = 0
        if any(skips):  # Filters may drop any number of records before that record, so look for the first result.
            first = next(self._run_task((positions, skips)), None)
            reach = len(positions) if first is None else (positions.index(position_of_item(first)) // unit + 1) * unit
        rest = ((run, (0,) * len(skips)) for run in _growing_runs(positions[reach:], unit))
        return chain([(positions[:reach], skips)], rest) if reach else rest

    def _run_task(self, task: _RecordTask) -> Items:
        positions, skips = task
        return self._apply_operations(self._read_items(positions), (positions.start - self.shard_index, *skips), 0)

    def _run_seeded_task(self, unit: int, task: _RecordTask) -> Items:
        """Do a task in a worker process, seeded for each batch or, without batches, once."""
        positions, skips = task

        def records() -> Items:
            items = self._read_items(positions)
            size = unit if unit > 1 else len(positions)
            for position in positions[::size]:
                seed_globals(derive_key("worker", self.seed, self.first + position))
                yield from islice(items, size)

        return self._apply_operations(records(), (positions.start - self.shard_index, *skips), 0)

    def _record_indices(self, positions: range) -> Iterator[int]:
        if isinstance(self.order, GrainSampler):
            return self.order.indices(positions)
        return indices_at(shared_view(self.source), self.order, self.seed, self._in_the_run(positions))

    def _in_the_run(self, positions: range) -> range:
        return range(self.first + positions.start, self.first + positions.stop, positions.step)

    def _read_items(self, positions: range) -> Iterator[Item]:
        to_next_round = self.shard_count - self.shard_index
        records = records_at(shared_view(self.source), self._record_indices(positions), self._in_the_run(positions))
        next_rounds = range(positions.start + to_next_round, positions.stop + to_next_round, positions.step)
        return zip(records, zip(positions), zip(next_rounds), strict=True)  # A zip of one gives 1-tuples.

    def _apply_operations(self, items: Items, start: CursorState, first: int) -> Items:
        """Run the operations from number `first` on. An error in an operation names the record that it was given."""
        latest: Item | None = None

        def watched(items: Items) -> Items:
            nonlocal latest
            for latest in items:
                yield latest
                latest = None

        items = watched(items)
        width = 1  # The numbers of the state that belong to the source and to the operations so far.
        random_stages = 0
        for number, operation in enumerate(self.operations):
            width += operation._holds_records
            if number >= first:
                context = OperationContext(start[:width], self.shard_count, partial(self._generator, random_stages))
                items = operation._stage(items, context)
                items = watched(items) if operation._holds_records else items
            random_stages += operation._is_random
        try:
            yield from items
        except Exception as error:
            if latest is not None:
                position = position_of_item(latest)
                index = next(self._record_indices(range(position, position + 1)))
                error.add_note(f"While transforming record {index} of the source, or a group that ends with it.")
            raise

    def _generator(self, stage: int, item_key: ItemKey) -> np.random.Generator:
        own = self.order.generator(item_key) if isinstance(self.order, GrainSampler) else None
        if own is None:
            return generator_for("record", self.seed, stage, self.first + item_key[0], *item_key[1:])
        # A sampler has one generator for each position. The first random stage gets it, and later stages derive theirs.
        if (stage, len(item_key)) == (0, 1):
            return own
        return generator_for("record", int(own.integers(2**63)), stage, *item_key)


def _growing_runs(positions: range, unit: int) -> Iterator[range]:
    """Cut positions into runs of whole units. The first run has one unit, so that results come at once."""
    first, units = 0, 1
    while run := positions[first : first + units * unit]:
        yield run
        first += units * unit
        units = min(2 * units, max(1, _TASK // unit))
