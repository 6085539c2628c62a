"""The Hugging Face `Trainer`, reading through a `StatefulDataLoader`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import transformers
from torch.nn.parallel import DistributedDataParallel

from guideloom._core import stack
from guideloom.loader import LoaderControl
from guideloom.pytorch._stateful_loader import StatefulDataLoader
from guideloom.pytorch.huggingface._checking import CheckingTrainer
from guideloom.pytorch.huggingface._collators import (
    Collator,
    as_tensors,
    chained,
    collate_checked,
    or_filler,
    with_filler_row,
    with_label_column,
)
from guideloom.pytorch.huggingface._model_fit import (
    UncheckedSamples,
    has_pairs,
    has_shifted_labels,
    warn_of_unused_keys,
)
from guideloom.pytorch.huggingface._probing import replaced
from guideloom.pytorch.huggingface._resuming import GuideLoomPosition
from guideloom.pytorch.huggingface._tokenizer_fit import end_of_turn, save_template, stop_at, tokenizer_of
from guideloom.views import View, shared_view
from guideloom.views.order import LengthGrouped, Order

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError(
        f"transformers {transformers.__version__} is too old for this Trainer. Upgrade to 5.27.1 or later."
    )

_ORDERS: dict[str, bool | Order] = {"random": True, "sequential": False, "group_by_length": LengthGrouped()}


class Trainer(CheckingTrainer):
    """A `transformers.Trainer` whose `train_dataset` is a view, or a `StatefulDataLoader` with settings of your own.

    A view is shuffled by `data_seed` (or `seed`), and read a batch at a time. Checkpoints hold the loader's position,
    so `resume_from_checkpoint` goes on at the exact batch without reading the earlier ones.

    Attributes:
        check_tokenizer: Whether to refuse data that was built with another tokenizer or chat template than the
            model's. Set it to False if a map converts the ids, say.
    """

    model_wrapped: Any
    _model_inputs = staticmethod(with_label_column)

    def __init__(
        self, model: Any = None, args: Any = None, data_collator: Any = None, *more: Any, **options: Any
    ) -> None:
        # The collator that comes with a tokenizer adds an attention mask, which would turn document masking off.
        super().__init__(model, args, data_collator or transformers.default_data_collator, *more, **options)
        self.add_callback(GuideLoomPosition())

    def get_train_dataloader(self) -> StatefulDataLoader:
        """Make the loader. It is not passed through Accelerate, so it is sharded once."""
        data, args = self.train_dataset, self.args
        if not isinstance(data, View | StatefulDataLoader):
            raise TypeError(f"train_dataset must be a view or a StatefulDataLoader, not {type(data).__name__}.")
        if args.train_sampling_strategy not in _ORDERS:
            raise ValueError(
                f"train_sampling_strategy must be one of {list(_ORDERS)}, not {args.train_sampling_strategy!r}."
            )
        if self.get_sp_size() > 1:
            raise ValueError("DeepSpeed's sequence parallelism wraps the loader, which is not supported.")
        loader = self._loader_for(data) if isinstance(data, View) else self._adopted(data)
        loader._adds_model_arguments = False  # The trainer knows the model, and adds those that it needs.
        is_collated = self._has_own_collator() if isinstance(data, View) else _has_a_collate_fn(data)
        self._check_run(is_collated)
        self._give_chat_template()
        if (view := self._train_view()) is not None:
            stop_at(self.model, end_of_turn(view, tokenizer_of(self)))
        return loader

    def _loader_for(self, view: View[Any]) -> StatefulDataLoader:
        args = self.args
        is_mapped = shared_view(view).info.runs_user_code
        if not (self._has_own_loss() or self._has_own_collator() or is_mapped):
            warn_of_unused_keys(view, self.model)
        if args.world_size > 1 and args.accelerator_config.split_batches:
            self._refuse_flaw(
                "split_batches does not go with a view. Leave it out, and divide per_device_train_batch_size by the "
                "number of processes."
            )
        # A user's function may return lists, or draw from the global generators, as it may under torch's loader.
        collator = self._collator_for(view) if is_mapped or self._has_own_collator() else None
        rank, world_size = self._data_ranks()
        loader = StatefulDataLoader(
            view,
            None if collator is None else partial(or_filler, collator, UncheckedSamples(view)),
            local_batch_size=self._train_batch_size,
            shuffle=_ORDERS[args.train_sampling_strategy],
            shuffle_seed=args.seed if args.data_seed is None else args.data_seed,
            drop_last=args.dataloader_drop_last,
            rank=rank,
            world_size=world_size,
            pin_memory=args.dataloader_pin_memory,
            device=args.device,
            **_worker_options(args, None if collator is None else self.data_collator),
        )
        control = LoaderControl(loader)
        # On resuming, transformers restores the generators only after the first batch, too late for a random collator.
        workers = control.settings.workers._replace(seeds_caller=True)
        context = args.dataloader_multiprocessing_context
        if workers.are_processes and context:
            workers = workers._replace(method=context if isinstance(context, str) else context.get_start_method())
        # `seed` alone is no mistake on a mix that ignores it, but checkpoints hold it all the same.
        control.change(workers=workers, seed_is_given=args.data_seed is not None)
        return loader

    def _adopted(self, loader: StatefulDataLoader) -> StatefulDataLoader:
        """Give the user's loader the trainer's ranks and checks. Its other settings stay."""
        control = LoaderControl(loader)
        rank, world_size = self._data_ranks()
        has_peers = world_size < self.args.world_size
        if has_peers and control.settings.ranks == (None, None):
            control.change(ranks=(rank, world_size))
        elif has_peers and control.steps().world_size > world_size:
            self._refuse_flaw(
                f"The loader divides the data among {control.steps().world_size} ranks, but under tensor or context "
                f"parallelism only {world_size} may differ. Make it without rank and world_size."
            )
        if control.settings.collate_fn is not None:
            collator: Collator = partial(collate_checked, control.settings.collate_fn, self._refuse_flaw)
            if isinstance(loader.dataset, View):
                collator = partial(or_filler, collator, UncheckedSamples(loader.dataset))
            control.change(checked_collate_fn=collator)
        elif self._has_own_collator() and isinstance(self.eval_dataset, View | None):
            self._refuse_flaw("A loader that you pass does not use data_collator. Give it that as its collate_fn too.")
        control.rewind()
        return loader

    def _data_ranks(self) -> tuple[int, int]:
        """Return this process's rank among the processes that read different data, and their number."""
        peers = self.get_tp_size() * self.get_cp_size()  # They are neighbours, and need the same batch.
        return self.args.process_index // peers, self.args.world_size // peers

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *more: Any, **options: Any) -> Any:
        """Take the batches of one update, in the form that the loss needs."""
        batches = map(self._input_finisher(), map(with_filler_row, epoch_iterator))
        return super().get_batch_samples(batches, *more, **options)

    def _prepare_for_training(self, *arguments: Any, **options: Any) -> Any:
        """Undo what an earlier evaluation did. Accelerate would take the model as prepared, and share no gradient."""
        is_replicated = self.accelerator.distributed_type.value.startswith("MULTI_")
        is_wrapped = any(isinstance(each, DistributedDataParallel) for each in self.model_wrapped.modules())
        if is_replicated and not is_wrapped and not self.is_distributed_loading_by_transformers:
            self.model._is_accelerate_prepared = False
            self.model_wrapped = self.model
        return super()._prepare_for_training(*arguments, **options)

    def _get_dataloader(self, dataset: Any, *more: Any, **options: Any) -> Any:
        """Leave evaluation to torch's loader, whose short last batches the trainer knows how to gather."""
        if not isinstance(dataset, View):
            return super()._get_dataloader(dataset, *more, **options)
        self._check_evaluation(dataset)
        with self._collating(dataset):
            return super()._get_dataloader(UncheckedSamples(dataset), *more, **options)

    def evaluation_loop(self, dataloader: Any, *more: Any, **options: Any) -> Any:
        """Count and check a view's labels as in training, and give pairs to the user's loss."""
        samples = getattr(dataloader, "dataset", None)
        with ExitStack() as changes:
            if isinstance(samples, UncheckedSamples):
                changes.enter_context(self._counting(has_shifted_labels(samples.view)))
                changes.enter_context(self._watching_labels(samples.view))
                if has_pairs(samples.view) and self._has_own_loss() and self.args.label_names is None:
                    changes.enter_context(replaced(self, label_names=[], can_return_loss=True))
            return super().evaluation_loop(dataloader, *more, **options)

    def save_model(self, output_dir: str | None = None, *more: Any, **options: Any) -> None:
        """Save the model, with the data's chat template if the tokenizer has none."""
        self._give_chat_template()
        super().save_model(output_dir, *more, **options)
        template = self._chat_template()
        if template and self.args.should_save and tokenizer_of(self) is None:
            save_template(template, output_dir or self.args.output_dir)

    def _chat_template(self) -> Any:
        view = self._train_view()
        return None if view is None else shared_view(view).info.samples.chat_template

    def _give_chat_template(self) -> None:
        tokenizer = tokenizer_of(self)
        is_in_processor = getattr(self.processing_class, "chat_template", None)
        if tokenizer is not None and not tokenizer.chat_template and not is_in_processor:
            tokenizer.chat_template = self._chat_template()

    def _input_finisher(self) -> Callable[[Any], Any]:
        """Return what turns a view's batch into the inputs of the library's loss. A user's loss gets it as it is."""
        is_plain = self._model_inputs is with_label_column
        return _unchanged if is_plain and self._has_own_loss() else self._model_inputs

    def _collator_for(self, view: View[Any]) -> Collator:
        """Return the user's collator, or else a collator that takes this view's samples."""
        info = shared_view(view).info
        if self._has_own_collator():
            return partial(collate_checked, self.data_collator, self._refuse_flaw)
        if info.runs_user_code and not info.samples.pad:
            collator: Collator = transformers.default_data_collator
            return collator
        return partial(as_tensors, info.samples.pad or stack)

    @contextmanager
    def _collating(self, view: View[Any]) -> Iterator[None]:
        """Have evaluation loaders collate as training does, in order. A user's or TRL's code gets all keys."""
        is_plain = not self._has_own_collator() and type(self).compute_loss is Trainer.compute_loss
        removes = self.args.remove_unused_columns and is_plain
        if removes:
            self._set_signature_columns_if_needed()
        # Without position_ids, a model that does not name them would join packed documents unnoticed.
        kept = [*(self._signature_columns or ()), "position_ids"]
        collator = partial(chained, self._collator_for(view), self._input_finisher())
        with (
            replaced(self, data_collator=collator, _signature_columns=kept),
            replaced(self.args, remove_unused_columns=removes, train_sampling_strategy="sequential"),
        ):
            yield


def _has_a_collate_fn(loader: StatefulDataLoader) -> bool:
    return LoaderControl(loader).settings.collate_fn is not None


def _unchanged(batch: Any) -> Any:
    return batch


def _worker_options(args: Any, collator: Collator | None) -> dict[str, Any]:
    """Choose workers that give equal runs for equal seeds, even if the collator draws random numbers."""
    workers = args.dataloader_num_workers
    options = {"num_workers": workers, "prefetch": workers * (args.dataloader_prefetch_factor or 0)}
    if collator is None:
        return options
    if getattr(collator, "seed", None) is not None:  # It has one generator, which must serve the batches in order.
        return {**options, "num_workers": min(workers, 1)}
    return {**options, "parallel_method": "process"}  # Threads would share torch's generator with the model's dropout.
