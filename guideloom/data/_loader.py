"""`DataLoader`: its arguments, and what its checkpoints depend on. The engine does the running."""

import importlib
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from guideloom._engine import count_processes, order_for
from guideloom._util import flag, whole_number
from guideloom._workers import Workers
from guideloom.data._base import checked_count
from guideloom.data._batch import Batch
from guideloom.data._grain import GrainSampler, as_operation
from guideloom.data._iterator import DataLoaderIterator
from guideloom.data._pipeline import Pipeline
from guideloom.dataset import checked_source, kept_open, shared_view
from guideloom.shuffle import FullShuffle, InOrder


class _NotGiven(int):
    """A default that can be told from the same number, given on purpose."""


_NOT_GIVEN = _NotGiven(1)
_ADVICE = (
    "Load a path or a name first, turn a dict of columns into rows, and make a list of a stream or give it to "
    "DataPipeline."
)


class DataLoader:
    """Reads records from a source with random access, passes them through operations, and batches them.

    Each `iter()` starts at the beginning, and has `get_state()` and `set_state()`. The results never depend on the
    number of workers.

    Args:
        source: A view, a storage (for its records), or anything with `len` and integer indexing.
        operations: Applied in order. Grain's transforms can stand among ours.
        batch_size: Adds a `Batch` after the operations, with `drop_remainder` and `collate_fn`.
        sampler: A Grain sampler, which then decides order, epochs, random numbers and shards; or a list of indices.
        shuffle: Whether each epoch has a new random order.
        seed: For the order and for `RandomMap`, below 2**32. The same on all shards.
        num_epochs: Passes in one iteration, or None for no end. Batches and packs run on across their edges.
        shard_index: This process takes positions `shard_index`, `shard_index + shard_count`, and so on.
        shard_count: The number of such processes. They may get unequal numbers of records.
        worker_count: Processes that read records and run the leading operations. With 0, the caller does.
        worker_buffer_size: Tasks that each worker has in hand. A task is up to 256 records, or one larger batch.
        read_options: Grain's. Without worker processes, its `num_threads` threads do their work.
        axis_names: Short for `partition_spec=PartitionSpec(*axis_names)`.
        partition_spec: Puts each result on the devices of the active JAX mesh, divided in this way.
    """

    def __init__(
        self,
        source: Any,
        *,
        operations: Iterable[Any] = (),
        batch_size: int | None = None,
        drop_remainder: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        sampler: Any = None,
        shuffle: bool = False,
        seed: int = 0,
        num_epochs: int | None = 1,
        shard_index: int = 0,
        shard_count: int = _NOT_GIVEN,
        worker_count: int = 0,
        worker_buffer_size: int = 1,
        read_options: Any = None,
        axis_names: Sequence[str | None] | None = None,
        partition_spec: Any = None,
    ) -> None:
        self.source = checked_source("source", source, advice=_ADVICE)
        if not isinstance(operations, Iterable):
            raise TypeError(f"operations must be a list, not {type(operations).__name__}.")
        self._operations = [as_operation(operation) for operation in operations]
        if batch_size is not None:
            self._operations.append(Batch(batch_size, drop_remainder=drop_remainder, collate_fn=collate_fn))
        elif flag("drop_remainder", drop_remainder) or collate_fn is not None:
            raise ValueError("drop_remainder and collate_fn need a batch_size. Or give them to a Batch in operations.")
        self._sampler = None if sampler is None else GrainSampler(sampler)
        self._order = FullShuffle() if flag("shuffle", shuffle) else InOrder()
        self._seed = whole_number("seed", seed, 0, 2**32 - 1)
        self._num_epochs = None if num_epochs is None else checked_count("num_epochs", num_epochs)
        self._may_be_unsharded = shard_count is _NOT_GIVEN and sampler is None
        shard_count = checked_count("shard_count", shard_count)
        shard = checked_count("shard_index", shard_index, 0, shard_count - 1), shard_count
        self._shard = (self._sampler and self._sampler.shard) or shard
        self._workers = _workers(worker_count, worker_buffer_size, read_options)
        self._place = _placer(axis_names, partition_spec)

    def __iter__(self) -> DataLoaderIterator:
        if self._may_be_unsharded and (processes := count_processes()) > 1:
            warnings.warn(
                f"This job has {processes} processes, but the DataLoader has no shard_index and shard_count, so all of "
                "them get the same data. Pass both, or use StatefulDataLoader, which finds its rank. If each should "
                "load everything, or has a source of its own, pass shard_count=1.",
                stacklevel=2,
            )
        source = kept_open(self.source)
        data = shared_view(source).info
        length = data.length
        end = self._sampler.length if self._sampler else min(length * (self._num_epochs or sys.maxsize), sys.maxsize)
        order = self._sampler or order_for(data, self._order)
        pipeline = Pipeline(source, length, self._operations, order, self._seed, end, *self._shard)
        return DataLoaderIterator(pipeline, self._workers, self._settings(), data, self._place)

    def _settings(self) -> dict[str, Any]:
        operations = self._operations
        if operations and isinstance(operations[-1], Batch):  # It holds nothing between results, so it may change.
            operations = operations[:-1]
        return {
            "order": self._sampler.describe() if self._sampler else repr(self._order),
            "seed": self._seed,
            "num_epochs": "the sampler's" if self._sampler else str(self._num_epochs),
            "operations": ", ".join(operation._describe() for operation in operations),
        }


def _workers(worker_count: int, worker_buffer_size: int, read_options: Any) -> Workers:
    buffer_size = checked_count("worker_buffer_size", worker_buffer_size)
    if (count := checked_count("worker_count", worker_count, 0)) or read_options is None:
        return Workers(count, "process", count * buffer_size)
    threads = whole_number("read_options.num_threads", getattr(read_options, "num_threads", None))
    return Workers(threads, "thread", threads * buffer_size)


def _placer(axis_names: Sequence[str | None] | None, partition_spec: Any) -> Callable[[Any], Any] | None:
    if axis_names is None and partition_spec is None:
        return None
    if axis_names is not None and (partition_spec is not None or isinstance(axis_names, str)):
        raise ValueError("Give either axis_names, as a tuple with a mesh axis or None for each dimension, or a spec.")
    jax = importlib.import_module("jax")
    spec = partition_spec if axis_names is None else jax.sharding.PartitionSpec(*axis_names)
    return partial(jax.device_put, device=spec)
