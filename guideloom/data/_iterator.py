"""A run of a `DataLoader`, and its checkpoint."""

import json
import math
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from guideloom._engine import STATE_VERSION, Batches, Cursor, RunLoop, State, check_state, differences, identity
from guideloom._workers import Workers
from guideloom.data._grain import GrainSampler
from guideloom.data._pipeline import Pipeline
from guideloom.dataset import Info
from guideloom.errors import CheckpointError

_LONGEST_STATE = 2**20


class DataLoaderIterator(RunLoop):
    """What `iter(loader)` gives. Nothing is read or started before the first `next()`.

    Its position moves only when a result is delivered. After an error or `close()`, `next()` goes on from there.
    """

    def __init__(
        self,
        source: Pipeline,
        workers: Workers,
        settings: dict[str, Any],
        data: Info,
        place: Callable[[Any], Any] | None,
    ) -> None:
        super().__init__(Cursor(len(source.beginning)), partial(_results, source, workers, place))
        self._source, self._settings, self._data = source, settings, data.description
        self._is_mix = data.endless
        self._first_offset = 0

    def close(self) -> None:
        """Stop the workers."""
        self._stop()

    def get_state(self) -> bytes:
        """Return the position after the last delivered result, as JSON. It holds no records."""
        return json.dumps(self._saved()).encode()

    def set_state(self, state: bytes | str) -> None:
        """Go to a position from `get_state`, under any number of workers.

        The source, the order's settings and the operations must be the same. The shards may differ only if they all
        move in step, which they do without Filter, FlatMap, BatchMap and Pack.
        """
        current = self._saved()
        saved = check_state(_parsed(state), current)
        shards = {key: current[key] for key in ("shard_index", "shard_count")}
        # Operations that hold records back have used some beyond the offset, and a sampler may have used any.
        is_position = self._is_mix and not any(saved["skips"]) and not isinstance(self._source.order, GrainSampler)
        if changes := differences(saved, self._settings, self._data, saved["offset"] if is_position else None):
            raise CheckpointError(
                f"The state belongs to other data or settings: {changes}. Change them back to resume."
            )
        if (changes := differences(saved, shards)) and (culprit := self._out_of_step()):
            raise CheckpointError(
                f"The state belongs to another shard: {changes}. After {culprit}, each shard has a position "
                "of its own, so keep the number of shards and give each the state that it saved."
            )
        skips = saved["skips"]
        if len(skips) != len(current["skips"]) or not all(type(skip) is int and skip >= 0 for skip in skips):
            raise CheckpointError(f"The state's skips must be {len(current['skips'])} whole numbers.")
        self.close()
        self._cursor.state, self._first_offset = (saved["offset"], *skips), saved["offset"]

    def _saved(self) -> dict[str, Any]:
        pipeline, (offset, *skips) = self._source, self._cursor.state
        if not self._out_of_step():
            # Count a short last batch as whole, or a shard that ran out first would leave others' records as unread.
            step = pipeline.shard_count * math.prod(operation._group or 1 for operation in pipeline.operations)
            offset += (self._first_offset - offset) % step
        shards = {"shard_index": pipeline.shard_index, "shard_count": pipeline.shard_count}
        settings = identity(self._data) | self._settings
        return {"version": STATE_VERSION, "offset": offset, "skips": skips, **shards, **settings}

    def _out_of_step(self) -> str | None:
        """Name the first operation after which shards no longer take equal numbers of records for each result."""
        return next((op._describe() for op in self._source.operations if op._buffers or not op._regular), None)


def _results(
    pipeline: Pipeline, workers: Workers, place: Callable[[Any], Any] | None, epoch: int, start: State
) -> Batches:
    """Run all the epochs as one."""
    with closing(pipeline.run(start, workers)) as items:
        for value, _, state in items:
            yield value if place is None else place(value), state


def _parsed(state: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(state) if len(state) <= _LONGEST_STATE else None
    except (TypeError, ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict) or "offset" not in parsed:
        raise CheckpointError(f"The state must be the JSON that get_state() gave, not {repr(state)[:80]}.")
    return parsed
