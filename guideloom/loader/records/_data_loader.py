"""`DataLoader`: its arguments, and what its checkpoints depend on. The engine does the running."""

import importlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from guideloom._core import flag, keep_freed_memory, whole_number
from guideloom._core.workers import Workers
from guideloom.loader._reprs import source_repr
from guideloom.loader.engine import (
    EpochSetter,
    NotGiven,
    ReadAheadWatch,
    catch_up_with_lightning,
    check_state,
    ignored_seed_flaws,
    jax_ranks,
    lightning_is_calling,
    ranks_wait_for_each_other,
    resolve_ranks,
    undivided_flaws,
)
from guideloom.loader.records._batch_operations import Batch
from guideloom.loader.records._chain import OperationChain
from guideloom.loader.records._grain import GrainSampler, as_operation
from guideloom.loader.records._iterator import DataLoaderIterator
from guideloom.loader.records._operation import checked_count
from guideloom.loader.records._pass_position import PassPosition
from guideloom.views import Info, checked_source, kept_open, refuse_flaws, shared_view
from guideloom.views.order import BoundOrder, order_from

_DEFAULT_SEED, _DEFAULT_SHARD_COUNT = NotGiven(0), NotGiven(1)
_HOW_TO_DIVIDE = (
    "Divide the sampler with Grain's shard_options, or a list of indices with shard_index and shard_count. If it is "
    "divided already, or each should load all of it, pass shard_count=1."
)
_UNEQUAL_STEPS = (
    "The processes of this job could take unequal numbers of steps, and one would then wait for ever for the others. "
    "Pass num_epochs=None and count the steps, or use StatefulDataLoader, whose ranks end together. If your loop "
    "allows for unequal steps, pass shard_index and shard_count."
)
_ADVICE = (
    "Load a path or a name first, turn a dict of columns into rows, and make a list of a stream or give it to "
    "DataPipeline."
)


class DataLoader:
    """Reads records from a source with random access, passes them through operations, and batches them.

    Each `iter()` starts at the beginning, and has `get_state()` and `set_state()`. The results never depend on the
    number of workers. For frameworks, the loader itself has `state_dict`, `load_state_dict` and `sampler.set_epoch`.

    Args:
        source: A view, a storage (for its records), or anything with `len` and integer indexing.
        operations: Applied in order. Grain's transforms can stand among ours.
        batch_size: Adds a `Batch` after the operations, with `drop_remainder` and `collate_fn`.
        sampler: A Grain sampler, which then decides order, epochs, random numbers and shards; or a list of indices.
        shuffle: Whether each epoch has a new random order.
        seed: For the order and for `RandomMap`, below 2**32. The same on all shards.
        num_epochs: Epochs in one iteration, or None for no end. Batches and packs run on across their edges.
        shard_index: This process takes positions `shard_index`, `shard_index + shard_count`, and so on.
        shard_count: The number of such processes. They may get unequal numbers of records. If it is not given, both
            are found as `BatchLoader` finds its rank. Pass 1 if this process has a source of its own.
        worker_count: Processes that read records and run the leading operations. With 0, the caller does.
        worker_buffer_size: Tasks that each worker has in hand. A task is up to 256 records, or one larger batch.
        read_options: Grain's. Without worker processes, its `num_threads` threads do their work.
        axis_names: Short for `partition_spec=PartitionSpec(*axis_names)`.
        partition_spec: Puts each result on the devices of the active JAX mesh, divided in this way.
    """

    batch_sampler = None  # Lightning reads this from any loader that has a `sampler`.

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
        seed: int = _DEFAULT_SEED,
        num_epochs: int | None = 1,
        shard_index: int = 0,
        shard_count: int = _DEFAULT_SHARD_COUNT,
        worker_count: int = 0,
        worker_buffer_size: int = 1,
        read_options: Any = None,
        axis_names: Sequence[str | None] | None = None,
        partition_spec: Any = None,
    ) -> None:
        keep_freed_memory()
        self.source = checked_source("source", source, advice=_ADVICE)
        if not isinstance(operations, Iterable):
            raise TypeError(f"operations must be a list, not {type(operations).__name__}.")
        self._operations = [as_operation(operation) for operation in operations]
        if batch_size is not None:
            self._operations.append(Batch(batch_size, drop_remainder=drop_remainder, collate_fn=collate_fn))
        elif flag("drop_remainder", drop_remainder) or collate_fn is not None:
            raise ValueError("drop_remainder and collate_fn need a batch_size. Or give them to a Batch in operations.")
        self._sampler = None if sampler is None else GrainSampler(sampler)
        self._shuffles_records = flag("shuffle", shuffle)
        self._order = order_from(self._shuffles_records)
        self._seed = whole_number("seed", seed, 0, 2**32 - 1)
        self._num_epochs = None if num_epochs is None else checked_count("num_epochs", num_epochs)
        self._seed_is_given = not isinstance(seed, NotGiven)
        self._shards_are_given = not isinstance(shard_count, NotGiven)
        shard_count = checked_count("shard_count", shard_count)
        shard = checked_count("shard_index", shard_index, 0, shard_count - 1), shard_count
        self._shard = (self._sampler and self._sampler.shard) or shard
        self._workers = _workers(worker_count, worker_buffer_size, read_options)
        self._to_devices = _device_putter(axis_names, partition_spec)
        self._is_restored = False
        self._pass_number = 0  # Only `set_epoch` and `load_state_dict` change it.
        self._saved_start: str | None = None  # Where `iter()` starts, if not at the beginning.
        self._latest_position: PassPosition | None = None  # The latest iterator's.
        self._lightnings_state: dict[str, Any] | None = None  # If Lightning has read a result beyond it.

    def __repr__(self) -> str:
        operations = ", ".join(type(operation).__name__ for operation in self._operations)
        order = "sampler=..." if self._sampler else f"shuffle={self._shuffles_records}, num_epochs={self._num_epochs}"
        return f"{type(self).__name__}({source_repr(self.source)}, operations=[{operations}], {order})"

    def __iter__(self) -> DataLoaderIterator:
        if not self._is_restored and not (self._latest_position and self._latest_position.cursor.delivered):
            catch_up_with_lightning(self, self._set_epoch)
        if self._latest_position and self._latest_position.has_ended:
            self._saved_start = None
        self._latest_position = position = self._new_position(self._pass_number, self._saved_start)
        position.is_restored = self._is_restored
        self._lightnings_state = None
        iterator = DataLoaderIterator(position, self._workers, self._to_devices, self._design_flaws(position.info))
        if lightning_is_calling():
            return cast(DataLoaderIterator, ReadAheadWatch(iterator, self._note_lightnings_state))
        return iterator

    @property
    def sampler(self) -> EpochSetter:
        """Has `set_epoch(n)`, after which each `iter()` gives pass `n`: the next `num_epochs` epochs of the run."""
        return EpochSetter(self._set_epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position of the latest iterator, as a flat, JSON-safe dict."""
        if self._lightnings_state and lightning_is_calling():
            # The read that found the end of the pass came after the last result, so `ended` is not ahead.
            return self._lightnings_state | {"ended": self._current_state()["ended"]}
        return self._current_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have `iter()` start from a position that `state_dict` gave, until that pass has run to its end."""
        saved = check_state(state, {"epoch": 0, "ended": False, "position": ""})
        position = self._new_position(saved["epoch"], saved["position"])
        if saved["ended"] and lightning_is_calling():  # It reads from the next pass before it calls `set_epoch`.
            position.start_pass(saved["epoch"] + 1)
        self._pass_number = position.cursor.epoch
        self._saved_start = position.saved()
        self._latest_position = position
        self._is_restored = True

    def _set_epoch(self, epoch: int) -> None:
        if whole_number("epoch", epoch) == self._pass_number:
            return
        self._pass_number = int(epoch)
        if self._num_epochs is None and not self._sampler:  # There is one pass without end, so go on with it.
            self._saved_start = (self._lightnings_state or self._current_state())["position"]
            return
        self._saved_start = None
        latest = self._latest_position
        if latest and not latest.cursor.delivered:  # Lightning makes a resumed run's iterator first.
            latest.start_pass(self._pass_number)

    def _current_state(self) -> dict[str, Any]:
        position = self._latest_position or self._new_position(self._pass_number, None)
        return {"epoch": position.cursor.epoch, "ended": position.has_ended, "position": position.saved()}

    def _note_lightnings_state(self) -> None:
        self._lightnings_state = self._current_state()

    def _new_position(self, pass_number: int, start: str | None) -> PassPosition:
        source = kept_open(self.source)
        info = shared_view(source).info
        length = info.length
        if self._sampler:
            end = self._sampler.length
            if self._is_undivided():
                refuse_flaws(undivided_flaws(_HOW_TO_DIVIDE))
        else:
            end = min(length * (self._num_epochs or sys.maxsize), sys.maxsize)
            BoundOrder.of(self._order, info).check_stages()
        finds_shards = self._is_undivided() and not self._sampler
        shard = resolve_ranks(None, None, ("shard_index", "shard_count")) if finds_shards else self._shard
        chain = OperationChain(source, length, self._operations, self._sampler or self._order, self._seed, end, *shard)
        if finds_shards and ranks_wait_for_each_other() and not chain.shards_end_together():
            raise ValueError(_UNEQUAL_STEPS)
        position = PassPosition(chain, self._saved_settings(), info, finds_shards)
        position.start_pass(pass_number)
        if start is not None:
            position.restore(start)
        return position

    def _is_undivided(self) -> bool:
        """Say whether all processes would get the same records, without anyone having asked for that."""
        # JAX divides a result between its devices itself, and needs the whole of it on every host.
        jax_divides = self._to_devices is not None and jax_ranks() is not None
        return not self._shards_are_given and self._shard[1] == 1 and not jax_divides

    def _design_flaws(self, info: Info) -> tuple[str, ...]:
        flaws = info.flaws
        seed_is_for_order = self._shuffles_records or not any(op._is_random for op in self._operations)
        if self._seed_is_given and seed_is_for_order and not self._sampler:
            flaws += ignored_seed_flaws(info, self._seed, "the loader's seed (or shuffle, if RandomMap needs it)")
        return flaws

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest_position": None}

    def _saved_settings(self) -> dict[str, Any]:
        operations = self._operations
        if operations and isinstance(operations[-1], Batch):  # It holds nothing between results, so it may change.
            operations = operations[:-1]
        return {
            "order": self._sampler.describe() if self._sampler else repr(self._order),
            "seed": self._seed,
            "num_epochs": "the sampler's" if self._sampler else str(self._num_epochs),
            "operations": ", ".join(operation._saved_text() for operation in operations),
        }


def _workers(worker_count: int, worker_buffer_size: int, read_options: Any) -> Workers:
    buffer_size = checked_count("worker_buffer_size", worker_buffer_size)
    count = checked_count("worker_count", worker_count, 0)
    if count or read_options is None:
        return Workers(count, "process", count * buffer_size)
    threads = whole_number("read_options.num_threads", getattr(read_options, "num_threads", None))
    return Workers(threads, "thread", threads * buffer_size)


def _device_putter(axis_names: Sequence[str | None] | None, partition_spec: Any) -> Callable[[Any], Any] | None:
    if axis_names is None and partition_spec is None:
        return None
    if axis_names is not None and (partition_spec is not None or isinstance(axis_names, str)):
        raise ValueError("Give either axis_names, as a tuple with a mesh axis or None for each dimension, or a spec.")
    jax = importlib.import_module("jax")
    spec = partition_spec if axis_names is None else jax.sharding.PartitionSpec(*axis_names)
    return partial(jax.device_put, device=spec)
