"""One pass of a `DataLoader`."""

import math
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from guideloom._core.workers import Workers
from guideloom.loader.engine import (
    CursorState,
    ResumableBatches,
    RunLoop,
    accelerate_is_accumulating,
    marking_last,
    tell_accelerate,
)
from guideloom.loader.records._chain import OperationChain
from guideloom.loader.records._grain import GrainSampler
from guideloom.loader.records._pass_position import PassPosition
from guideloom.loader.records._stages import Items, position_of_item
from guideloom.views import refuse_flaws, shared_view


class DataLoaderIterator(RunLoop):
    """What `iter(loader)` gives. Nothing is read or started before the first `next()`.

    Its position moves only when a result is delivered. After an error or `close()`, `next()` goes on from there.
    """

    def __init__(
        self, position: PassPosition, workers: Workers, to_devices: Callable[[Any], Any] | None, flaws: tuple[str, ...]
    ) -> None:
        super().__init__(position.cursor, partial(_results, position, workers, to_devices, flaws))
        self._pass_position = position

    def close(self) -> None:
        """Stop the workers."""
        self._stop_workers()

    def get_state(self) -> bytes:
        """Return the position after the last delivered result, as JSON. It holds no records."""
        return self._pass_position.saved().encode()

    def set_state(self, state: bytes | str) -> None:
        """Go to a position from `get_state`, under any number of workers.

        The source, the order's settings and the operations must be the same. The shards may differ only if they all
        move in step, which they do without Filter, FlatMap, BatchMap and Pack.
        """
        self._pass_position.restore(state)
        self.close()

    def _at_end(self) -> Any:
        self._pass_position.has_ended = True
        raise StopIteration


def _results(
    position: PassPosition,
    workers: Workers,
    to_devices: Callable[[Any], Any] | None,
    flaws: tuple[str, ...],
    epoch: int,
    start: CursorState,
) -> ResumableBatches:
    """Run all the epochs of a pass as one."""
    if not position.is_restored:
        refuse_flaws(flaws)
    chain = replace(position.chain, first=position.first)
    with closing(chain.run(start, workers)) as made:
        items = _within_max_passes(made, chain)
        if accelerate_is_accumulating():
            items = _telling_accelerate(items)
        for value, _, state in items:
            yield value if to_devices is None else to_devices(value), state


def _within_max_passes(items: Items, chain: OperationChain) -> Items:
    """Check a mix's cap for the whole pass at once or, if the pass has no end, as each epoch begins."""
    view = shared_view(chain.source)
    if isinstance(chain.order, GrainSampler):  # It may read any samples, any number of times.
        return items
    if chain.end < sys.maxsize:
        view.check_passes(chain.first + chain.end)
        return items

    def checked() -> Items:
        checked_until = 0
        for item in items:
            position = position_of_item(item)
            if position >= checked_until:
                checked_until = (position // chain.length + 1) * chain.length
                view.check_passes(checked_until)
            yield item

    return checked() if any(each.max_passes < math.inf for each in view.walk()) else items


def _telling_accelerate(items: Items) -> Items:
    """Tell Accelerate of the last result, which takes reading one ahead."""
    try:
        for item, is_last in marking_last(items):
            tell_accelerate(is_last)
            yield item
    finally:
        tell_accelerate(is_last_batch=False)
