"""The Hugging Face `Trainer`, reading through a `StatefulDataLoader`."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import transformers

from guideloom._util import stack
from guideloom.dataset import View, shared_view
from guideloom.pytorch._attention import with_document_boundaries
from guideloom.pytorch._collators import FILLER, Collator, as_tensors, chained, filled, or_filler, with_label_column
from guideloom.pytorch._fit import (
    SHIFTED_TWICE,
    check_classifier,
    has_shifted_labels,
    warn_of_other_tokenizer,
    warn_of_unused_keys,
    warning_of_labels,
)
from guideloom.pytorch._loader import StatefulDataLoader
from guideloom.pytorch._resuming import GuideLoomPosition, ResumingTrainer
from guideloom.shuffle import LengthGrouped, Order

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError(
        f"transformers {transformers.__version__} is too old for this Trainer. Upgrade to 5.27.1 or later."
    )

_ORDERS: dict[str, bool | Order] = {"random": True, "sequential": False, "group_by_length": LengthGrouped()}


class Trainer(ResumingTrainer):
    """A `transformers.Trainer` whose `train_dataset` is a view, or a `StatefulDataLoader` that is used as it is.

    A view is shuffled by `data_seed` (or `seed`), and read a batch at a time. Checkpoints hold the loader's position,
    so `resume_from_checkpoint` goes on at the exact batch without reading the earlier ones.
    """

    _default_collator: Collator = staticmethod(transformers.default_data_collator)
    _library_loss: Callable[..., Any] = transformers.Trainer.compute_loss  # It shifts labels, and reads no other key.
    _watches_labels = False  # Whether the next step is to find out what the user's loss does with shifted labels.

    def __init__(
        self, model: Any = None, args: Any = None, data_collator: Any = None, *more: Any, **options: Any
    ) -> None:
        # The collator that comes with a tokenizer adds an attention mask, which would turn document masking off.
        super().__init__(model, args, data_collator or transformers.default_data_collator, *more, **options)
        self.add_callback(GuideLoomPosition())

    def get_train_dataloader(self) -> StatefulDataLoader:
        """Make the loader. It is not passed through Accelerate, so it is sharded once."""
        data, args = self.train_dataset, self.args
        if args.train_sampling_strategy not in _ORDERS:
            raise ValueError(
                f"train_sampling_strategy must be one of {list(_ORDERS)}, not {args.train_sampling_strategy!r}."
            )
        if isinstance(data, StatefulDataLoader):
            self._check_labels(data.dataset)
            return data
        if not isinstance(data, View):
            raise TypeError(f"train_dataset must be a view or a StatefulDataLoader, not {type(data).__name__}.")
        if self.get_sp_size() > 1:
            raise ValueError("DeepSpeed's sequence parallelism wraps the loader, which is not supported.")
        self._check_labels(data)
        if not (self._has_own_loss() or self._own_collator() or shared_view(data).info.runs_user_code):
            warn_of_unused_keys(data, self.model)
        warn_of_other_tokenizer(data, self.processing_class)
        self._watches_labels = self._has_own_loss() and has_shifted_labels(data)
        peers = self.get_tp_size() * self.get_cp_size()  # They are neighbours, and need the same batch.
        # A user's function may return lists, or draw from the global generators, as it may under torch's loader.
        collator = self._collator_for(data) if shared_view(data).info.runs_user_code else self._own_collator()
        return _SeededLoader(
            data,
            None if collator is None else partial(or_filler, collator, data),
            local_batch_size=self._train_batch_size,
            shuffle=_ORDERS[args.train_sampling_strategy],
            shuffle_seed=args.seed if args.data_seed is None else args.data_seed,
            drop_last=args.dataloader_drop_last,
            rank=args.process_index // peers,
            world_size=args.world_size // peers,
            pin_memory=args.dataloader_pin_memory,
            device=args.device,
            **_worker_options(args, collator),
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Leave evaluation to torch's loader, whose short last batches the trainer knows how to gather."""
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        self._check_labels(data)
        with self._collating(data):
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Load as for evaluation. Shifted labels spoil only the loss, and not the predictions."""
        if self._shifts_twice(test_dataset):
            warnings.warn(f"The test loss will be wrong. {SHIFTED_TWICE}", stacklevel=2)
        with self._collating(test_dataset):
            return super().get_test_dataloader(test_dataset)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *more: Any, **options: Any) -> Any:
        """Take the batches of one update, in the form that the loss needs."""
        return super().get_batch_samples(map(self._finisher(), map(filled, epoch_iterator)), *more, **options)

    def training_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        """Have a filler teach nothing, whatever the loss makes of it."""
        with ExitStack() as changes:
            if self._watches_labels:
                self._watches_labels = False
                changes.enter_context(warning_of_labels(self.model))
            if isinstance(inputs, Mapping) and FILLER in inputs:
                inputs, loss = {key: value for key, value in inputs.items() if key != FILLER}, self.compute_loss
                changes.enter_context(
                    replaced(self, compute_loss=lambda *given, **named: loss(*given, **named).nan_to_num() * 0)
                )
            return super().training_step(model, inputs, *more, **options)

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Keep packed documents apart, in training and in evaluation."""
        return super()._prepare_inputs(with_document_boundaries(inputs, self.model, self.args.n_gpu))

    _model_inputs = staticmethod(with_label_column)

    def _finisher(self) -> Callable[[Any], Any]:
        """Return what turns a view's batch into the inputs of the library's loss. The user's own gets it as it is."""
        is_plain = self._model_inputs is with_label_column
        return _unchanged if is_plain and self._has_own_loss() else self._model_inputs

    def _has_own_loss(self) -> bool:
        return type(self).compute_loss is not type(self)._library_loss

    def _own_collator(self) -> Collator | None:
        collator: Collator = self.data_collator
        return None if collator in (self._default_collator, transformers.default_data_collator) else collator

    def _collator_for(self, view: View[Any]) -> Collator:
        """Return the user's collator, or else one that takes this view's samples."""
        info = shared_view(view).info
        if info.runs_user_code and not info.samples.pad:
            return self._own_collator() or transformers.default_data_collator
        return self._own_collator() or partial(as_tensors, info.samples.pad or stack)

    @contextmanager
    def _collating(self, data: Any) -> Iterator[None]:
        """Make loaders whose batches of a view are those of training. Code of the user's or TRL's gets all keys."""
        if not isinstance(data, View):
            yield
            return
        is_plain = self._own_collator() is None and type(self).compute_loss is transformers.Trainer.compute_loss
        with (
            replaced(self, data_collator=partial(chained, self._collator_for(data), self._finisher())),
            replaced(self.args, remove_unused_columns=self.args.remove_unused_columns and is_plain),
        ):
            yield

    def _shifts_twice(self, data: Any) -> bool:
        return not self.compute_loss_func and not self._has_own_loss() and has_shifted_labels(data)

    def _check_labels(self, data: Any) -> None:
        if isinstance(data, View) and self._own_collator() is None:
            check_classifier(data, self.model)
        if self._shifts_twice(data):
            raise ValueError(SHIFTED_TWICE)


class _SeededLoader(StatefulDataLoader):
    """On resuming, transformers restores the generators only after the first batch, too late for a random collator."""

    _seeds_caller = True


def _unchanged(batch: Any) -> Any:
    return batch


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give an object other attributes for a while."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)


def _worker_options(args: Any, collator: Collator | None) -> dict[str, Any]:
    """Choose workers that give equal runs for equal seeds, even if the collator draws random numbers."""
    workers = args.dataloader_num_workers
    options = {"num_workers": workers, "prefetch": workers * (args.dataloader_prefetch_factor or 0)}
    if collator is None:
        return options
    if getattr(collator, "seed", None) is not None:  # It has one generator, which must serve the batches in order.
        return {**options, "num_workers": min(workers, 1)}
    return {**options, "parallel_method": "process"}  # Threads would share torch's generator with the model's dropout.


@cache
def resumable(trainer_class: type[Any]) -> type[Any]:
    """Return a subclass of a trainer that is to it what `Trainer` is to that of transformers.

    The class may be any subclass of `transformers.Trainer` that leaves loading to it, or TRL's `SFTTrainer` or
    `DPOTrainer`, or a subclass of those: `resumable(trl.SFTTrainer)(model, args, train_dataset=view)`.
    """
    if not isinstance(trainer_class, type) or not issubclass(trainer_class, transformers.Trainer):
        raise TypeError(f"trainer_class must be a subclass of transformers.Trainer, not {trainer_class!r}.")
    if issubclass(trainer_class, Trainer):
        return trainer_class
    ours: type[Any] = Trainer
    if any(base.__module__.startswith("trl.") for base in trainer_class.__mro__):
        from guideloom.pytorch._trl import ADAPTERS

        if not (found := [adapter for base, adapter in ADAPTERS.items() if issubclass(trainer_class, base)]):
            raise TypeError(f"Of TRL's trainers, SFTTrainer and DPOTrainer take views. {trainer_class!r} is neither.")
        ours = found[0]
    # Ours comes behind the user's class, so it is called with the library's arguments, whatever that one takes.
    return ours if issubclass(ours, trainer_class) else type(trainer_class.__name__, (trainer_class, ours), {})
