"""The two loaders that `build_dataloader` gives: for samples with random access, and for streams."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import torch

from guideloom._core import cut, groups
from guideloom._core.workers import LastingProcesses, in_background
from guideloom.config._data_config import ConfigError, DataConfig
from guideloom.config._datasets import SyntheticTokenDataset, TextFileTokenDataset
from guideloom.config._tensor_collation import collate_batch
from guideloom.errors import RecordError
from guideloom.loader import LoaderControl, source_repr
from guideloom.loader.engine import (
    BatchFinisher,
    CursorState,
    ResumableBatches,
    StreamLoader,
    check_state,
    ignored_seed_flaws,
    marking_last,
    replayed,
    resolve_ranks,
    undivided_flaws,
)
from guideloom.pytorch import StatefulDataLoader, choose_device, pinned, to_tensors
from guideloom.views import View, ViewReader, refuse_flaws, shared_view

_IF_DIVIDED = (
    "If the stream gives each process its own share, or each should load all of it, pass world_size=1 to "
    "build_dataloader."
)
# How a state says that the last samples are kept: in a stream's checksum, and in a text file's fingerprint.
_KEEPING_BIT = 2**48  # A checksum has the 48 bits below.
_KEEPING_NOTE = " [drop_last=False]"


class BatchDelivery(NamedTuple):
    """How batches reach the caller, once the config's blanks are filled."""

    vocab_size: int | None
    pin_memory: bool
    prefetch: int
    rank: int | None
    world_size: int | None

    def finisher(self) -> BatchFinisher:
        if not (self.pin_memory and torch.cuda.is_available()):
            return self._within_vocabulary
        device = choose_device(None)
        return lambda batch: pinned(self._within_vocabulary(batch), device)

    def _within_vocabulary(self, batch: Any) -> Any:
        ids = batch.get("input_ids", batch.get("tokens")) if isinstance(batch, Mapping) else None
        if self.vocab_size is None or not isinstance(ids, torch.Tensor) or ids.is_floating_point() or not ids.numel():
            return batch
        labels = batch.get("labels")
        tokens = [ids, labels] if isinstance(labels, torch.Tensor) and labels.shape == ids.shape else [ids]
        if (highest := max(int(each.max()) for each in tokens)) >= self.vocab_size:
            raise RecordError(
                f"The data has the token id {highest:,}, but vocab_size is {self.vocab_size:,}. Set vocab_size to that "
                "of the tokenizer."
            )
        return batch


def _collated(samples: list[Any], examples: Any) -> Any:
    """A rank's share of the last step may be empty, and then takes its fields from the first of `examples`."""
    return collate_batch(samples) if samples else cut(collate_batch([examples[0]]), 0, 0)


def _from_view(batch: Any) -> Any:
    """Finish what a view has stacked itself. A mask of all ones would hide the documents that position_ids mark."""
    if isinstance(batch, list):
        return collate_batch(batch) if batch else batch
    batch = to_tensors(batch)
    if isinstance(batch, dict) and "input_ids" in batch and not batch.keys() & {"attention_mask", "position_ids"}:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"], dtype=torch.bool)
    return batch


class IndexedLoader(StatefulDataLoader):
    """Stored views are read by threads. Users' code is run by processes, which last from one epoch to the next.

    `legend` says which paths the numbered sources of a mix stand for.
    """

    def __init__(self, dataset: Any, config: DataConfig, delivery: BatchDelivery, legend: str | None) -> None:
        drop_last = config.drop_last
        if drop_last is None and isinstance(dataset, SyntheticTokenDataset):  # Random tokens are no loss.
            drop_last = True
        stored = isinstance(dataset, View | ViewReader) and not shared_view(dataset).info.runs_user_code
        super().__init__(
            dataset,
            None if stored else partial(_collated, examples=dataset),
            local_batch_size=config.micro_batch_size,
            shuffle=config.shuffle,
            shuffle_seed=config.seed or 0,
            drop_last=drop_last,
            rank=delivery.rank,
            world_size=delivery.world_size,
            num_workers=config.num_workers,
            prefetch=delivery.prefetch,
            device="cpu",
        )
        self.batch_size, self.num_workers = config.micro_batch_size, config.num_workers
        self.pin_memory = delivery.pin_memory
        self._delivery = delivery
        self._config_seed = config.seed
        self._legend = legend
        self._lasting_processes = LastingProcesses()
        control = LoaderControl(self)
        control.change(seed_is_given=False)  # `_design_flaws` checks the seed, under the name that a config has for it.
        if not stored:
            control.change(workers=control.settings.workers._replace(method=self._lasting_processes))

    def __iter__(self) -> Iterator[Any]:
        """Data smaller than one step gives no batches, which `infinite_batches` reports."""
        return super().__iter__() if len(self) else iter(())

    def _design_flaws(self) -> tuple[str, ...]:
        flaws = super()._design_flaws()
        if self._config_seed is not None:
            flaws += ignored_seed_flaws(LoaderControl(self).info, self._config_seed, "the config's seed (or run.seed)")
        return (f"{' '.join(dict.fromkeys(flaws))} {self._legend}",) if flaws and self._legend else flaws

    def _release_resources(self) -> None:
        self._lasting_processes.close()
        super()._release_resources()

    def _batch_finisher(self) -> BatchFinisher:
        finish = self._delivery.finisher()
        if LoaderControl(self).settings.collate_fn is not None:
            return finish
        return lambda batch: finish(_from_view(batch))


class StreamingLoader(StreamLoader):
    """A stream is read once, in order: by the caller, or with any number of workers by one thread.

    A text file's samples are dealt to the ranks. Any other stream must divide itself between them.
    """

    def __init__(self, dataset: Iterable[Any], config: DataConfig, delivery: BatchDelivery) -> None:
        self._text_dataset = dataset if isinstance(dataset, TextFileTokenDataset) else None
        if self._text_dataset is None and (delivery.rank or (delivery.world_size or 1) > 1):
            raise ConfigError(
                "rank and world_size cannot divide a stream, so every rank would get all of it. Give each rank a "
                "stream of its own share, and pass world_size=1."
            )
        keys = ("text_offset", "token_offset") if self._text_dataset is not None else ("observation_offset", "checksum")
        super().__init__(keys, dataset, config.micro_batch_size)
        self.dataset = dataset
        self.num_workers = config.num_workers
        self.pin_memory = delivery.pin_memory
        self._delivery = delivery
        self._drop_last = bool(config.drop_last)
        self._drop_last_is_given = config.drop_last is not None
        self._asks_for_shuffle = config.shuffle

    def __repr__(self) -> str:
        return f"{type(self).__name__}({source_repr(self.dataset)}, batch_size={self.batch_size})"

    def state_dict(self) -> dict[str, Any]:
        """Return the position. A state can gain no key, so one of its hashes says if the last samples are kept."""
        state = super().state_dict()
        if not self._drop_last and self._text_dataset is None:
            state["checksum"] |= _KEEPING_BIT
        elif not self._drop_last:
            state["text_fingerprint"] += _KEEPING_NOTE
        return state

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Go to a saved position. Unless the config has a `drop_last`, the state brings its own."""
        saved = check_state(state, self.state_dict())
        if self._text_dataset is None:
            plain = saved | {"checksum": saved["checksum"] & ~_KEEPING_BIT}
        else:
            plain = saved | {"text_fingerprint": saved["text_fingerprint"].removesuffix(_KEEPING_NOTE)}
        super().load_state_dict(plain, strict)
        if not self._drop_last_is_given:
            self._drop_last = plain == saved

    def _drops_last(self) -> bool:
        return self._drop_last

    def _is_shuffled(self) -> bool:
        """A stream keeps its order. But a config that asks for a shuffle is for training, so its loops go on."""
        return self._asks_for_shuffle

    def _design_flaws(self) -> tuple[str, ...]:
        return () if self._text_dataset is None else self._text_dataset._text_source.flaws

    def _epoch_batches(self, epoch: int, start: CursorState) -> ResumableBatches:
        # This holds for a restored run too, which may have gained processes.
        if self._text_dataset is None and self._delivery.world_size is None:
            refuse_flaws(undivided_flaws(_IF_DIVIDED))
        batches = self._read_batches(start, self._delivery.finisher())
        with closing(batches):
            yield from in_background(batches, self._delivery.prefetch) if self.num_workers else batches

    def _read_batches(self, start: CursorState, finish: BatchFinisher) -> ResumableBatches:
        if self._text_dataset is None:
            items = replayed(self.dataset, *start)
            rank, ranks = 0, 1
        else:
            items = self._text_dataset._samples_from(start)
            rank, ranks = resolve_ranks(self._delivery.rank, self._delivery.world_size)
        for group, last in marking_last(groups(items, self.batch_size * ranks, self._drop_last)):
            samples = [sample for sample, _ in group]
            yield finish(_collated(samples[rank::ranks], samples)), None if last else group[-1][1]

    def _saved_settings(self) -> dict[str, Any]:
        if self._text_dataset is None:
            return {}
        return self._text_dataset._text_source.state_entries | {"block_size": self._text_dataset.block_size}
