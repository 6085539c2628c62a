"""`BatchLoader`: its arguments, its order and its checkpoint. The engine does the running."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from typing import Any, Literal, Self, SupportsIndex, overload

import numpy as np

from guideloom._core import flag, require, whole_number
from guideloom._core.workers import Workers
from guideloom.loader._place import BatchPlace, places_of
from guideloom.loader._reprs import source_repr
from guideloom.loader._settings import BatchSettings
from guideloom.loader._stats import LoaderStats, WaitMeter
from guideloom.loader._step_checks import check_steps
from guideloom.loader.engine import (
    BatchFinisher,
    CursorState,
    EpochLoader,
    NotGiven,
    OpenedDataset,
    ResumableBatches,
    check_ranks,
    ignored_seed_flaws,
    resolve_ranks,
    run_epoch,
)
from guideloom.storage import Storage
from guideloom.views import DocumentDataset, Info, OpenView, StreamDataset, checked_sample_indices, checked_source
from guideloom.views.order import BoundOrder, EpochSteps, Order, order_from
from guideloom.views.states import StateNotes, notes_of

DEFAULT_SEED = NotGiven(0)


class BatchLoader(EpochLoader):
    """Batches of NumPy arrays from a view or any sequence, in an order that can be resumed exactly.

    One loop over it is one epoch. The batches never depend on workers, prefetch, the backend or where the data lies.

    Args:
        dataset: A view, or anything with `len` and integer indexing.
        collate_fn: Makes a batch from a list of samples. Without it, samples of fixed shape are stacked into writable
            arrays, and ragged ones come as a list.
        local_batch_size: Samples in each step on this rank.
        shuffle: Whether each epoch has a new random order, or a `BlockShuffle` or `LengthGrouped`. A `MixedDataset`
            keeps its own order, which only `LengthGrouped` changes.
        shuffle_seed: The same on all ranks. None draws a seed, which the state records; that needs a single rank.
            A mix has a seed of its own, so another seed here is refused.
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
        super().__init__(("observation_offset",))  # The samples of the epoch that are done, over all ranks.
        if isinstance(dataset, Storage):
            raise TypeError("dataset is a storage. Use from_storage(storage, ...), or wrap it in a view.")
        advice = "For data on disk, use from_storage(open_storage(path), ...)."
        source = checked_source("dataset", dataset, advice=advice)
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be a function or None, not {collate_fn!r}. Pass the others by keyword.")
        if parallel_method not in ("thread", "process"):
            raise ValueError(f"parallel_method must be 'thread' or 'process', not {parallel_method!r}.")
        self._batch_settings = settings = BatchSettings(
            collate_fn=collate_fn,
            batch_size=whole_number("local_batch_size", local_batch_size, 1),
            order=order_from(shuffle),
            seed=None if shuffle_seed is None else whole_number("shuffle_seed", shuffle_seed),
            seed_is_given=not isinstance(shuffle_seed, NotGiven),
            drop_last=None if drop_last is None else flag("drop_last", drop_last),
            ranks=check_ranks(rank, world_size),
            workers=Workers(
                whole_number("num_workers", num_workers), parallel_method, whole_number("prefetch", prefetch)
            ),
            with_ids=flag("with_ids", with_ids),
        )
        settings.check_seed(world_size or 1)
        self._given_dataset = dataset
        self._opened_dataset = OpenedDataset(source)
        self._meter = WaitMeter()
        self._last_step: tuple[int, EpochSteps, int] | None = None  # Of the last batch: as `_ids_at` takes it.
        # A restored state can change these three.
        drawn_seed = int.from_bytes(os.urandom(6), "little")  # 48 bits pass unharmed through any JSON library.
        self._seed = drawn_seed if settings.seed is None else settings.seed
        self._drop_last = settings.drop_last
        self._restored_notes = StateNotes()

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
        return self._given_dataset

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It turns as soon as an epoch's last batch is delivered."""
        (offset,) = self._cursor.state
        # After a restore under a larger batch, the rest of the epoch may not fill one step.
        is_over = offset > 0 and self._epoch_steps(offset).is_spent
        return self._cursor.epoch + is_over

    @property
    def position(self) -> int:
        """How far the run is, in samples over all ranks and epochs. Samples that `drop_last` passed over count."""
        return self._cursor.epoch * self._source_info().length + self._cursor.state[0]

    @property
    def last_sample_ids(self) -> list[int]:
        """The sample indices of the batch that this loader delivered last, as `sample_ids` gives them."""
        return [] if self._last_step is None else self._ids_at(*self._last_step)

    def __len__(self) -> int:
        """Count the steps of a whole epoch, which are the same on every rank."""
        return self._epoch_steps().total

    def sample_ids(self, step: int) -> list[int]:
        """Return this rank's sample indices at a step of the current epoch, counted from its start. Reads nothing.

        A mix's indices keep rising across epochs. A reader's `trace` and `read_batch` take them unchanged.
        """
        steps = self._epoch_steps()
        if whole_number("step", step) >= steps.total:
            raise IndexError(f"step is {step:,}, but an epoch has {steps.total:,}. Use set_epoch for later epochs.")
        return self._ids_at(self.epoch, steps, step)

    @overload
    def locate(self, sample_id: SupportsIndex, *, epoch: int | None = ...) -> BatchPlace: ...
    @overload
    def locate(self, sample_id: Iterable[int], *, epoch: int | None = ...) -> list[BatchPlace]: ...
    def locate(self, sample_id: Any, *, epoch: int | None = None) -> Any:
        """Undo `sample_ids`: return the epoch, step, rank and row at which a sample is delivered. Several give a list.

        The answer is the same on every rank. It is for a run that always had this loader's batch size, world size,
        `drop_last` and length of an epoch.

        Args:
            sample_id: A sample's index or, for a mix, its position in the run.
            epoch: The epoch to look in: by default the current one. Leave it out for a mix, whose positions tell it.
        """
        is_single = not np.iterable(sample_id)
        samples = checked_sample_indices(self._source_info(), [sample_id] if is_single else sample_id, any_epoch=True)
        if epoch is None and not self._source_info().endless:
            epoch = self.epoch
        places = places_of(
            samples, epoch, self._bound_order(), self._seed, self._epoch_steps(), self._opened_dataset.lengths
        )
        return places[0] if is_single else places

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
        self._source_view()
        return self

    def __enter__(self) -> Self:
        return self.open()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({source_repr(self.dataset)}, {self._batch_settings.arguments()})"

    # Two more hooks, for the subclasses that deliver tensors.

    def _batch_finisher(self) -> BatchFinisher | None:
        """Return what is done to each batch after collation. It runs in this process, perhaps on a worker thread."""
        return None

    def _wrap_batches(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        """Add what must happen on the caller's thread, just before a batch is delivered."""
        return batches

    # The hooks of `EpochLoader`.

    def _epoch_batches(self, epoch: int, start: CursorState) -> ResumableBatches:
        steps = self._epoch_steps(*start)
        check_steps(self._source_info(), epoch, steps)
        total = steps.total
        if not total:
            return
        settings = self._batch_settings
        maker = settings.batch_maker(self._opened_dataset)
        made = run_epoch(maker, steps, self._bound_order(), self._seed, epoch, settings.workers, self._batch_finisher())
        offset, stride = steps.offset, steps.global_batch
        samples = len(range(offset + steps.rank, steps.length, steps.world_size))
        with closing(self._meter.watch(self._wrap_batches(made), steps.batch_size, samples)) as batches:
            for step, batch in enumerate(batches):
                self._last_step = epoch, steps, step
                offset += stride
                yield batch, (offset,) if step + 1 < total else None

    def _global_batch(self) -> int:
        _, world_size = resolve_ranks(*self._batch_settings.ranks)
        return self._batch_settings.batch_size * world_size

    def _saved_settings(self) -> dict[str, Any]:
        return {
            "shuffle": self._is_shuffled(),
            "order": self._bound_order().text,
            "shuffle_seed": self._seed,
            "drop_last": self._drops_last(),
        }

    def _saved_notes(self) -> StateNotes:
        return StateNotes(group_size=self._bound_order().group_size)

    def _settings_to_compare(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        order = self._bound_order(notes_of(saved))
        compared = self._saved_settings() | {"order": order.text}
        if order.is_same_as(saved["order"]):
            del compared["shuffle"], compared["order"]
        if self._takes_saved_seed() or not self._is_shuffled():
            del compared["shuffle_seed"]
        if self._batch_settings.drop_last is None:
            del compared["drop_last"]
        return compared

    def _restore_state(self, saved: dict[str, Any], strict: bool) -> None:
        if self._takes_saved_seed():
            self._seed = saved["shuffle_seed"]
        if self._batch_settings.drop_last is None:
            self._drop_last = saved["drop_last"]
        self._restored_notes = notes_of(saved)
        super()._restore_state(saved, strict)

    def _source_view(self) -> OpenView:
        return self._opened_dataset.view

    def _source_info(self) -> Info:
        return self._opened_dataset.info

    def _is_shuffled(self) -> bool:
        return self._batch_settings.shuffles

    def _design_flaws(self) -> tuple[str, ...]:
        info = self._source_info()
        settings = self._batch_settings
        if not settings.seed_is_given or BoundOrder.of(settings.order, info).changes_a_mix:
            return info.flaws
        return info.flaws + ignored_seed_flaws(info, settings.seed, "shuffle_seed (or a trainer's data_seed)")

    def _release_resources(self) -> None:
        self._opened_dataset.close()

    # The order and the steps.

    def _takes_saved_seed(self) -> bool:
        """Say whether a state brings the seed. A run on a mix may have saved a seed that had no effect on it."""
        settings = self._batch_settings
        return settings.seed is None or (not settings.seed_is_given and self._source_info().endless)

    def _drops_last(self) -> bool:
        """By default, drop only where the next epoch brings other samples to the end."""
        if self._drop_last is None:
            return self._is_shuffled() or self._source_info().endless
        return self._drop_last

    def _bound_order(self, notes: StateNotes | None = None) -> BoundOrder:
        """Return the order of this run or, given the notes of a state, the order that restoring it would give."""
        order = BoundOrder.of(self._batch_settings.order, self._source_info())
        return order.for_state((notes or self._restored_notes).group_size).for_batch(self._global_batch)

    def _epoch_steps(self, offset: int = 0) -> EpochSteps:
        # Ranks are looked up each time: an early len(loader) must not fix them before the process group exists.
        settings = self._batch_settings
        rank, world_size = resolve_ranks(*settings.ranks)
        settings.check_seed(world_size)
        return EpochSteps(self._source_info().length, offset, settings.batch_size, rank, world_size, self._drops_last())

    def _ids_at(self, epoch: int, steps: EpochSteps, step: int) -> list[int]:
        permutation = self._bound_order().permutation(self._seed, epoch, self._opened_dataset.lengths)
        indices: list[int] = permutation(steps.positions(step, step + 1)).tolist()
        return indices
