"""`BatchLoader`: its arguments, its order and its checkpoint. The engine does the running."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, Literal, Self

from guideloom._support import flag, require, whole_number
from guideloom.dataset import DocumentDataset, StreamDataset
from guideloom.dataset._records import as_records, order_for
from guideloom.engine._checkpoint import check_offset, check_settings, check_state, position_in
from guideloom.engine._cursor import Batches, Cursor
from guideloom.engine._ranks import check_ranks, resolve_ranks
from guideloom.engine._stages import State
from guideloom.loader._fetch import Fetch, Workers, check_dataset
from guideloom.loader._stats import LoaderStats, Meter
from guideloom.shuffle._keys import derive_key
from guideloom.shuffle._order import FullShuffle, InOrder, Order, Permutation, Steps

STATE_VERSION = 1


class BatchLoader:
    """Batches of NumPy arrays from a view or any sequence, in an order that can be resumed exactly.

    One loop over it is one epoch. The batches never depend on workers, prefetch, the backend or where the data lies.

    Args:
        dataset: A view, or anything with `len` and integer indexing.
        collate_fn: Makes a batch from a list of samples. Without it, samples of fixed shape are stacked into writable
            arrays, and ragged ones come as a list.
        local_batch_size: Samples in each step on this rank.
        shuffle: Whether each epoch has a new random order. A `MixedDataset` keeps its own order either way.
        shuffle_seed: The same on all ranks. None draws one, which the state records; that needs a single rank.
        drop_last: Whether to drop samples that do not fill the last step on every rank. If not, each sample comes
            exactly once, and a rank's last batch may be short or empty.
        rank: This process takes positions `rank`, `rank + world_size`, and so on. None means the rank in
            torch.distributed if that is initialised, else `RANK`, else 0. It is looked up when the loader is used.
        world_size: The number of processes, found in the same way.
        num_workers: Threads or processes that read and collate. With 0, the caller's thread does.
        parallel_method: "thread", or "process" for a `collate_fn` or sequence that is heavy on Python.
        prefetch: Batches to keep ready, at least. Without workers, one background thread prepares them.
    """

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        *,
        local_batch_size: int = 1,
        shuffle: bool | Order = False,
        shuffle_seed: int | None = 0,
        drop_last: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
        parallel_method: Literal["thread", "process"] = "thread",
        prefetch: int = 0,
    ) -> None:
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be a function or None, not {collate_fn!r}. Pass the others by keyword.")
        if parallel_method not in ("thread", "process"):
            raise ValueError(f"parallel_method must be 'thread' or 'process', not {parallel_method!r}.")
        self._dataset, self._collate_fn = check_dataset(dataset), collate_fn
        self._batch_size = whole_number("local_batch_size", local_batch_size, 1)
        self._order = (
            shuffle if isinstance(shuffle, Order) else FullShuffle() if flag("shuffle", shuffle) else InOrder()
        )
        self._shuffled = not isinstance(self._order, InOrder)
        self._seed_is_drawn = shuffle_seed is None
        drawn = int.from_bytes(os.urandom(6), "little")  # 48 bits pass unharmed through any JSON library.
        self._seed = drawn if shuffle_seed is None else whole_number("shuffle_seed", shuffle_seed)
        self._drop_last = flag("drop_last", drop_last)
        self._given_ranks = check_ranks(rank, world_size)
        self._check_seed(world_size or 1)
        workers = whole_number("num_workers", num_workers)
        self._workers = Workers(workers, parallel_method, whole_number("prefetch", prefetch))
        self._fetch = Fetch(as_records(dataset), collate_fn, self._batch_size)
        self._cursor, self._meter = Cursor(1), Meter()  # Its state counts the epoch's samples, over all ranks.

    @classmethod
    def from_storage(
        cls,
        storage: Any,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        *,
        sequence_length: int | None = None,
        **options: Any,
    ) -> Self:
        """Load a stream's windows of `sequence_length` rows or, without that, any storage's whole records.

        The options are those of the constructor.
        """
        view = DocumentDataset(storage) if sequence_length is None else StreamDataset(storage, sequence_length)
        return cls(view, collate_fn, **options)

    @property
    def dataset(self) -> Any:
        """The view or sequence that is loaded."""
        return self._dataset

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It turns as soon as an epoch's last batch is delivered."""
        (offset,) = self._cursor.state  # Restored under a larger batch, the rest of an epoch may not fill one step.
        return self._cursor.epoch + bool(offset and self._steps(offset).is_spent)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. For the current one, do nothing, so that a restored position stays."""
        if whole_number("epoch", epoch) != self.epoch:
            self._cursor.move_to(int(epoch))

    def __len__(self) -> int:
        """Count the steps of a whole epoch, which are the same on every rank."""
        return self._steps(0).total

    def __iter__(self) -> Iterator[Any]:
        """Start from where this epoch's pass began: its start, or the restored position. Older iterators retire."""
        return self._cursor.iterate(self._run)

    def sample_ids(self, step: int) -> list[int]:
        """Return this rank's sample indices at a step of the current epoch, counted from its start. Reads nothing.

        Those of a mix go on past its length in later epochs. A reader's `trace` and `read_batch` take them.
        """
        steps = self._steps(0)
        if whole_number("step", step) >= steps.total:
            raise IndexError(f"step is {step:,}, but an epoch has {steps.total:,}. Use set_epoch for later epochs.")
        indices: list[int] = self._permutation(self.epoch)(steps.positions(step, step + 1)).tolist()
        return indices

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last delivered batch, as a flat, JSON-safe dict, equal on all ranks."""
        epoch, (offset,) = self._cursor.epoch, self._cursor.state
        settings = self._settings() | self._fetch.identity.stored()
        return {"version": STATE_VERSION, "epoch": epoch, "observation_offset": offset, **settings}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Go to a saved position at once, under any batch size and world size.

        If the data, the view or the order's settings differ from the saved ones, the position means other samples.
        That is an error or, if `strict` is False, a warning.
        """
        saved, current = check_state(state, self.state_dict()), self._settings()
        if self._seed_is_drawn or not self._shuffled:
            del current["shuffle_seed"]
        check_settings(saved, current, self._fetch.identity, flag("strict", strict))
        epoch, offset = position_in(saved, self._fetch.identity.length, is_schedule=self._fetch.is_schedule)
        if self._seed_is_drawn:
            self._seed = saved["shuffle_seed"]
        self._cursor.move_to(epoch, (offset,))

    def stats(self, reset: bool = False) -> LoaderStats:
        """Return this rank's throughput, and the share of the loop's time that went into waiting for batches.

        The figures cover all loops over this loader since it was made, or since the last call with `reset`.
        """
        stats = self._meter.read()
        if flag("reset", reset):
            self._meter.reset()
        return stats

    def as_node(self) -> Any:
        """Return a source for `torchdata.nodes` that gives these batches, and saves and restores the position."""
        require("torchdata", "torch")
        from guideloom.loader._node import LoaderNode

        return LoaderNode(self)

    def open(self) -> Self:
        """Open the data now rather than at first use, and return this loader."""
        _ = self._fetch.samples
        return self

    def close(self) -> None:
        """Stop the workers and let go of the files. The position stays, and further use opens the loader again.

        Any thread may call this. A loop that is waiting for a batch then gets a `ClosedError`, once its read ends.
        """
        self._cursor.retire(then=self._fetch.close)

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _settings(self) -> dict[str, Any]:
        order = {"shuffle": self._shuffled, "order": repr(self._order), "shuffle_seed": self._seed}
        return {**order, "drop_last": self._drop_last}

    def _check_seed(self, world_size: int) -> None:
        if self._seed_is_drawn and self._shuffled and world_size > 1:
            raise ValueError("With shuffle_seed=None each rank would draw its own order. Pass one seed to all ranks.")

    def _steps(self, offset: int) -> Steps:
        # Ranks are looked up each time: an early len(loader) must not fix them before the process group exists.
        rank, world_size = resolve_ranks(*self._given_ranks)
        self._check_seed(world_size)
        return Steps(self._fetch.identity.length, offset, self._batch_size, rank, world_size, self._drop_last)

    def _permutation(self, epoch: int) -> Permutation:
        samples = self._fetch.samples
        return order_for(samples, self._order)._permutation(samples.length, self._seed, epoch)

    def _run(self, epoch: int, start: State) -> Batches:
        steps = self._steps(0)
        if not steps.length:
            raise ValueError("The dataset has no samples. If it is a stream, is sequence_length longer than the data?")
        if not steps.total:
            raise ValueError(
                f"The dataset has {steps.length:,} samples, fewer than one global batch of {steps.batch_size:,} x "
                f"{steps.world_size:,} ranks. Lower local_batch_size, or pass drop_last=False."
            )
        steps = self._steps(*start)
        check_offset(epoch, steps.offset, steps.length)
        if not (left := steps.total):
            return
        offset, stride = steps.offset, steps.batch_size * steps.world_size
        samples = len(range(offset + steps.rank, steps.length, steps.world_size))
        with closing(self._meter.watch(self._batches(steps, epoch), steps.batch_size, samples)) as batches:
            for batch in batches:
                left, offset = left - 1, offset + stride
                yield batch, (offset,) if left else None

    def _batches(self, steps: Steps, epoch: int) -> Generator[Any, None, None]:
        key = derive_key("worker", self._seed, epoch)
        return self._fetch.batches(steps, self._order, self._permutation(epoch), key, self._workers, self._finisher())

    def _finisher(self) -> Callable[[Any], Any] | None:
        """Return what is done to each batch after collation, in this process."""
        return None
