"""`BatchLoader`: its arguments, its order and its checkpoint. The engine does the running."""

import os
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any, Literal, Self

import numpy as np

from guideloom._core import Workers, flag, require, whole_number
from guideloom.loader._stats import LoaderStats, Meter
from guideloom.loader.engine import (
    Batches,
    BatchReader,
    Finish,
    Loader,
    NotGiven,
    State,
    check_offset,
    check_ranks,
    ignored_seed_flaws,
    resolve_ranks,
)
from guideloom.storage import Storage
from guideloom.views import DocumentDataset, Info, OpenView, StreamDataset, checked_source
from guideloom.views.order import FullShuffle, InOrder, LengthGrouped, Order, Steps

DEFAULT_SEED = NotGiven(0)


class BatchLoader(Loader):
    """Batches of NumPy arrays from a view or any sequence, in an order that can be resumed exactly.

    One loop over it is one epoch. The batches never depend on workers, prefetch, the backend or where the data lies.

    Args:
        dataset: A view, or anything with `len` and integer indexing.
        collate_fn: Makes a batch from a list of samples. Without it, samples of fixed shape are stacked into writable
            arrays, and ragged ones come as a list.
        local_batch_size: Samples in each step on this rank.
        shuffle: Whether each epoch has a new random order, or a `BlockShuffle` or `LengthGrouped`. A `MixedDataset`
            keeps its own order, which only the last of these regroups.
        shuffle_seed: The same on all ranks. None draws one, which the state records; that needs a single rank.
            A mix takes its seed itself, so another one here is refused.
        drop_last: Whether to drop samples that do not fill the last step on every rank. If not, each sample comes
            exactly once, and a rank's last batch may be short or empty. None drops only in a shuffled order or a mix,
            or does as the run whose state is restored.
        rank: This process takes positions `rank`, `rank + world_size`, and so on. None means the rank in
            torch.distributed if that is initialised, else `RANK`, else JAX's process index. It is looked up when the
            loader is used.
        world_size: The number of processes, found in the same way.
        num_workers: Threads or processes that read and collate. With 0, the caller's thread does.
        parallel_method: "thread", or "process" for a `collate_fn`, map or sequence that is heavy on Python.
        prefetch: Batches to keep ready, at least. Without workers, one background thread prepares them.
        with_ids: Whether batches, which must be dicts, gain `sample_id` and, from a mix, `source_id`: an index into
            its `source_names`.
    """

    _ids_as: Callable[[Any], Any] = staticmethod(np.asarray)
    _seeds_caller = False
    _makes_tensors = False

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        *,
        local_batch_size: int = 1,
        shuffle: bool | Order = False,
        shuffle_seed: int | None = DEFAULT_SEED,
        drop_last: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
        parallel_method: Literal["thread", "process"] = "thread",
        prefetch: int = 0,
        with_ids: bool = False,
    ) -> None:
        super().__init__(("observation_offset",))  # That counts the epoch's samples, over all ranks.
        if isinstance(dataset, Storage):
            raise TypeError("dataset is a storage. Use from_storage(storage, ...), or wrap it in a view.")
        advice = "For data on disk, use from_storage(open_storage(path), ...)."
        source = checked_source("dataset", dataset, advice=advice)
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be a function or None, not {collate_fn!r}. Pass the others by keyword.")
        if parallel_method not in ("thread", "process"):
            raise ValueError(f"parallel_method must be 'thread' or 'process', not {parallel_method!r}.")
        self._dataset, self._collate_fn = dataset, collate_fn
        self._batch_size = whole_number("local_batch_size", local_batch_size, 1)
        if not isinstance(shuffle, Order):
            shuffle = FullShuffle() if flag("shuffle", shuffle) else InOrder()
        self._given_order = self._restored_order = shuffle
        self._shuffled = not isinstance(shuffle, InOrder)
        self._seed_is_given = not isinstance(shuffle_seed, NotGiven)
        self._seed_is_drawn = shuffle_seed is None
        drawn = int.from_bytes(os.urandom(6), "little")  # 48 bits pass unharmed through any JSON library.
        self._seed = drawn if shuffle_seed is None else whole_number("shuffle_seed", shuffle_seed)
        self._given_drop_last = None if drop_last is None else flag("drop_last", drop_last)
        self._chosen_drop_last = self._given_drop_last  # Given, or restored.
        self._given_ranks = check_ranks(rank, world_size)
        self._check_seed(world_size or 1)
        workers = whole_number("num_workers", num_workers)
        self._workers = Workers(workers, parallel_method, whole_number("prefetch", prefetch), self._seeds_caller)
        ids_as = self._ids_as if flag("with_ids", with_ids) else None
        widens = self._makes_tensors and not self._workers.are_processes  # Narrow arrays cross a pipe sooner.
        self._reader, self._meter = BatchReader(source, self._batch_size, collate_fn, ids_as, widens), Meter()
        self._last: tuple[int, Steps, int] | None = None  # The epoch, the steps and the step that was delivered last.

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

    @property
    def position(self) -> int:
        """How far the run is, in samples over all ranks and epochs. Those that `drop_last` passed over count too."""
        return self._cursor.epoch * self._reader.info.length + self._cursor.state[0]

    @property
    def last_sample_ids(self) -> list[int]:
        """The sample indices of the batch that this loader delivered last, as `sample_ids` gives them."""
        return [] if self._last is None else self._ids_at(*self._last)

    def __len__(self) -> int:
        """Count the steps of a whole epoch, which are the same on every rank."""
        return self._steps(0).total

    def sample_ids(self, step: int) -> list[int]:
        """Return this rank's sample indices at a step of the current epoch, counted from its start. Reads nothing.

        Those of a mix go on past its length in later epochs. A reader's `trace` and `read_batch` take them.
        """
        steps = self._steps(0)
        if whole_number("step", step) >= steps.total:
            raise IndexError(f"step is {step:,}, but an epoch has {steps.total:,}. Use set_epoch for later epochs.")
        return self._ids_at(self.epoch, steps, step)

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
        _ = self._reader.view
        return self

    def __enter__(self) -> Self:
        return self.open()

    def _release(self) -> None:
        self._reader.close()

    def _view(self) -> OpenView:
        return self._reader.view

    def _data(self) -> Info:
        return self._reader.info

    def _is_shuffled(self) -> bool:
        return self._shuffled

    def _global_batch(self) -> int:
        return self._batch_size * resolve_ranks(*self._given_ranks)[1]

    def _flaws(self) -> tuple[str, ...]:
        data = self._data()
        if not self._seed_is_given or isinstance(self._given_order, LengthGrouped):  # That regroups even a mix.
            return data.flaws
        seed = None if self._seed_is_drawn else self._seed
        return data.flaws + ignored_seed_flaws(data, seed, "shuffle_seed (or a trainer's data_seed)")

    @property
    def _drop_last(self) -> bool:
        """By default, drop only where the next epoch brings other samples to the end."""
        if self._chosen_drop_last is None:
            return self._shuffled or self._data().endless
        return self._chosen_drop_last

    @property
    def _order(self) -> Order:
        return self._sized(self._restored_order)

    def _sized(self, order: Order) -> Order:
        if not isinstance(order, LengthGrouped):
            return order
        return order._for_steps_of(self._global_batch())

    def _order_after(self, saved: Mapping[str, Any]) -> Order:
        """Return the order to go on with. Groups keep the size that they had, whatever a step's is now."""
        order = self._given_order
        return order._as_saved(saved["order"]) if isinstance(order, LengthGrouped) else order

    def _settings(self) -> dict[str, Any]:
        order = {"shuffle": self._shuffled, "order": repr(self._order), "shuffle_seed": self._seed}
        return {**order, "drop_last": self._drop_last}

    def _checked_settings(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        settings = self._settings() | {"order": repr(self._sized(self._order_after(saved)))}
        if self._takes_saved_seed() or not self._shuffled:
            del settings["shuffle_seed"]
        if self._given_drop_last is None:
            del settings["drop_last"]
        if self._data().endless and {saved["order"], settings["order"]} <= {repr(InOrder()), repr(FullShuffle())}:
            del settings["shuffle"], settings["order"]  # A mix is its own order under both.
        return settings

    def _takes_saved_seed(self) -> bool:
        """A run on a mix may have been given a seed that it did not need, and must go on without it."""
        return self._seed_is_drawn or (not self._seed_is_given and self._data().endless)

    def _restore(self, saved: dict[str, Any], strict: bool) -> None:
        if self._takes_saved_seed():
            self._seed = saved["shuffle_seed"]
        if self._given_drop_last is None:
            self._chosen_drop_last = saved["drop_last"]
        self._restored_order = self._order_after(saved)
        super()._restore(saved, strict)

    def _check_seed(self, world_size: int) -> None:
        if self._seed_is_drawn and self._shuffled and world_size > 1:
            raise ValueError("With shuffle_seed=None each rank would draw its own order. Pass one seed to all ranks.")

    def _steps(self, offset: int) -> Steps:
        # Ranks are looked up each time: an early len(loader) must not fix them before the process group exists.
        rank, world_size = resolve_ranks(*self._given_ranks)
        self._check_seed(world_size)
        return Steps(self._reader.info.length, offset, self._batch_size, rank, world_size, self._drop_last)

    def _ids_at(self, epoch: int, steps: Steps, step: int) -> list[int]:
        permutation = self._reader.permutation(self._order, self._seed, epoch)
        indices: list[int] = permutation(steps.positions(step, step + 1)).tolist()
        return indices

    def _batches(self, epoch: int, start: State) -> Batches:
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
        if not (total := steps.total):
            return
        offset, stride = steps.offset, steps.batch_size * steps.world_size
        for at in self._reader.info.resized_at if self._reader.info.endless else ():
            if offset < (within := at - epoch * steps.length) < steps.length and (within - offset) % stride:
                raise ValueError(
                    f"The mix's sequence_length changes at position {at:,}, which lies within a step of {stride:,} "
                    "samples. Amend it at a position where a step begins."
                )
        samples = len(range(offset + steps.rank, steps.length, steps.world_size))
        with closing(self._meter.watch(self._delivered(steps, epoch), steps.batch_size, samples)) as batches:
            for step, batch in enumerate(batches):
                self._last, offset = (epoch, steps, step), offset + stride
                yield batch, (offset,) if step + 1 < total else None

    def _delivered(self, steps: Steps, epoch: int) -> Generator[Any, None, None]:
        return self._reader.batches(steps, self._order, self._seed, epoch, self._workers, self._finisher())

    def _finisher(self) -> Finish:
        """Return what is done to each batch after collation, in this process."""
        return None
