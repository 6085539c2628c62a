"""`StatefulDataLoader`: a `BatchLoader` that delivers tensors."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any, Literal

import torch

from guideloom._core import flag
from guideloom.loader import DEFAULT_SEED, BatchLoader, LoaderControl
from guideloom.loader.engine import BatchFinisher, EpochSetter
from guideloom.pytorch._model_arguments import with_model_arguments
from guideloom.pytorch._process_groups import ranks_in
from guideloom.pytorch._tensors import choose_device, on_device, pinned, to_tensors
from guideloom.views.order import Order


class StatefulDataLoader(BatchLoader):
    """A `BatchLoader` whose batches are tensors, on the device.

    What a `collate_fn` returns keeps its types; the tensors in it are pinned and moved. This is not a
    `torch.utils.data.DataLoader`, on purpose: trainers rebuild such loaders, and would shard the data a second time.

    Batches with unshifted labels and `position_ids` also carry `use_cache`, which is false: with a cache, a model of
    transformers lets packed documents attend to each other.

    Args:
        pin_memory: Whether to stage batches in page-locked memory, from which the copy to a GPU need not wait.
            Without CUDA it does nothing.
        device: Where batches are delivered. None is the current CUDA device (`cuda:LOCAL_RANK` until one is set), or
            the CPU if there is none.
        group: In place of `rank` and `world_size`, the process group or device mesh of the data-parallel ranks, such
            as `mesh["dp"]`. Processes with the same place in their groups get the same batches.
        widen_integers: Whether 16- and 32-bit integers become int64, as embeddings and losses need. Turn it off for
            audio and the like: all tensors then have the types of the arrays.
    """

    batch_sampler = None  # Lightning reads this from any loader that has a `sampler`.
    _adds_model_arguments = True  # Our trainers turn this off, and add the arguments that their model needs.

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
        pin_memory: bool = False,
        device: torch.device | str | int | None = None,
        group: Any = None,
        with_ids: bool = False,
        widen_integers: bool = True,
    ) -> None:
        if group is not None:
            if (rank, world_size) != (None, None):
                raise ValueError("Pass either group, or rank and world_size, but not both.")
            rank, world_size = ranks_in(group)
        super().__init__(
            dataset,
            collate_fn,
            local_batch_size=local_batch_size,
            shuffle=shuffle,
            shuffle_seed=shuffle_seed,
            drop_last=drop_last,
            rank=rank,
            world_size=world_size,
            num_workers=num_workers,
            parallel_method=parallel_method,
            prefetch=prefetch,
            with_ids=with_ids,
        )
        LoaderControl(self).change(convert_ids=to_tensors, widens=flag("widen_integers", widen_integers))
        self._pin_memory = flag("pin_memory", pin_memory)
        self._device = None if device is None else torch.device(device)

    @property
    def sampler(self) -> EpochSetter:
        """Has `set_epoch`, which is where Lightning and loops written for `DistributedSampler` look for it."""
        return EpochSetter(self.set_epoch)

    def _batch_finisher(self) -> BatchFinisher | None:
        settings = LoaderControl(self).settings
        convert = partial(to_tensors, widen=settings.widens) if settings.collate_fn is None else None
        if not (self._pin_memory and torch.cuda.is_available()):
            return convert
        is_a_gpu = self._device is not None and self._device.type == "cuda"
        device = choose_device(self._device if is_a_gpu else None)
        return lambda batch: pinned(convert(batch) if convert else batch, device)

    def _wrap_batches(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        device = choose_device(self._device)
        if self._adds_model_arguments and LoaderControl(self).info.samples.shifted is False:
            batches = with_model_arguments(batches)
        return batches if device.type == "cpu" else _moved_to(batches, device)


def _moved_to(batches: Generator[Any, None, None], device: torch.device) -> Generator[Any, None, None]:
    with closing(batches):
        yield from on_device(batches, device)
