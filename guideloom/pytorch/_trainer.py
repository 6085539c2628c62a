"""The Hugging Face `Trainer`, reading through a `StatefulDataLoader`."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import transformers
from transformers.trainer_callback import ExportableState

from guideloom._kernels import IGNORED
from guideloom.dataset import View, shared_view
from guideloom.errors import CheckpointError
from guideloom.pytorch._attention import with_document_boundaries
from guideloom.pytorch._loader import StatefulDataLoader

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError(
        f"transformers {transformers.__version__} is too old for this Trainer. Upgrade to 5.27.1 or later."
    )

Collator: TypeAlias = Callable[[list[Any]], Any]

_SHIFTED_TWICE = "The view's labels are shifted, and the model would shift them again. Make it with shift_labels=False."


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose `train_dataset` is a view, or a `StatefulDataLoader` that is used as it is.

    A view is shuffled by `data_seed` (or `seed`), and read a batch at a time. Checkpoints hold the loader's position,
    so `resume_from_checkpoint` goes on at the exact batch without reading the earlier ones.
    """

    def __init__(
        self, model: Any = None, args: Any = None, data_collator: Any = None, *more: Any, **options: Any
    ) -> None:
        # The collator that comes with a tokenizer adds an attention mask, which would turn document masking off.
        super().__init__(model, args, data_collator or transformers.default_data_collator, *more, **options)
        self.add_callback(GuideLoomPosition())

    def get_train_dataloader(self) -> StatefulDataLoader:
        """Make the loader. It is not passed through Accelerate, so it is sharded once."""
        data, args = self.train_dataset, self.args
        if args.train_sampling_strategy not in ("random", "sequential"):
            raise ValueError(
                f"train_sampling_strategy must be 'random' or 'sequential', not {args.train_sampling_strategy!r}. To "
                "spend less on padding, train on a PackedDataset."
            )
        if isinstance(data, StatefulDataLoader):
            self._check_labels(data.dataset)
            return data
        if not isinstance(data, View):
            raise TypeError(f"train_dataset must be a view or a StatefulDataLoader, not {type(data).__name__}.")
        if self.get_sp_size() > 1:
            raise ValueError("DeepSpeed's sequence parallelism wraps the loader, which is not supported.")
        self._check_labels(data)
        peers = self.get_tp_size() * self.get_cp_size()  # They are neighbours, and need the same batch.
        # A user's function may return lists, or draw from the global generators, as it may under torch's loader.
        collator = self.data_collator if shared_view(data).info.runs_user_code else self._own_collator()
        return _SeededLoader(
            data,
            None if collator is None else partial(_collate, collator, data),
            local_batch_size=self._train_batch_size,
            shuffle=args.train_sampling_strategy != "sequential",
            shuffle_seed=args.seed if args.data_seed is None else args.data_seed,
            drop_last=args.dataloader_drop_last,
            rank=args.process_index // peers,
            world_size=args.world_size // peers,
            pin_memory=args.dataloader_pin_memory,
            device=args.device,
            **_worker_options(args, collator),
        )

    def get_resumed_dataloader(self, dataloader: StatefulDataLoader, num_batches: int) -> StatefulDataLoader:
        """Skip nothing: the position is already restored."""
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Leave evaluation to torch's loader, whose short last batches the trainer knows how to gather."""
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        self._check_labels(data)
        with self._keeping_fields(data):
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Load as for evaluation. Shifted labels spoil only the loss, and not the predictions."""
        if self._shifts_twice(test_dataset):
            warnings.warn(f"The test loss will be wrong. {_SHIFTED_TWICE}", stacklevel=2)
        with self._keeping_fields(test_dataset):
            return super().get_test_dataloader(test_dataset)

    def training_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        """Give a rank that has no sample left in the last step one that carries no loss: all ranks must take part."""
        if isinstance(inputs, Mapping) and "labels" in inputs and not len(inputs["labels"]):
            fill = {"labels": IGNORED}
            inputs = {key: value.new_full((1, *value.shape[1:]), fill.get(key, 0)) for key, value in inputs.items()}
        inputs = with_document_boundaries(inputs, self.model, self.args.n_gpu)
        return super().training_step(model, inputs, *more, **options)

    def prediction_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        """Keep packed documents apart, as in training."""
        inputs = with_document_boundaries(inputs, self.model, self.args.n_gpu)
        return super().prediction_step(model, inputs, *more, **options)

    def _own_collator(self) -> Collator | None:
        return None if self.data_collator is transformers.default_data_collator else self.data_collator

    @contextmanager
    def _keeping_fields(self, data: Any) -> Iterator[None]:
        """Make loaders that give the user's collator a view's whole samples, not just the fields the model takes."""
        removes = self.args.remove_unused_columns
        if isinstance(data, View) and self._own_collator() is not None:
            self.args.remove_unused_columns = False
        try:
            yield
        finally:
            self.args.remove_unused_columns = removes

    def _shifts_twice(self, data: Any) -> bool:
        own_loss = self.compute_loss_func or type(self).compute_loss is not transformers.Trainer.compute_loss
        return isinstance(data, View) and not own_loss and bool(shared_view(data).info.samples.shifted)

    def _check_labels(self, data: Any) -> None:
        if self._shifts_twice(data):
            raise ValueError(_SHIFTED_TWICE)


class _SeededLoader(StatefulDataLoader):
    """On resuming, transformers restores the generators only after the first batch, too late for a random collator."""

    _seeds_caller = True


def _collate(collator: Collator, view: View[Any], samples: list[Any]) -> Any:
    """Apply the user's collator, which need not know what to do with no samples."""
    batch = collator(samples or [view[0]])
    if not samples:
        batch["labels"] = batch["labels"].new_full(batch["labels"].shape, IGNORED)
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


class GuideLoomPosition(transformers.TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the loader's state in trainer_state.json. It is stored under this class's name, so that must stay."""

    # The position after the last finished update. A checkpoint on SIGTERM can come in the middle of the next one, when
    # the loader has already given its batches.
    _position: dict[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"position": self._position}}

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {}).get("attributes", {}).get("position")
        if state.global_step and not args.ignore_data_skip:
            self._restore(train_dataloader, saved, args, state)
        self._position = train_dataloader.state_dict()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        """Note the position here, since callbacks that come before this one may save in `on_step_end`."""
        self._position = train_dataloader.state_dict()

    def on_train_end(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        train_dataloader.close()

    @staticmethod
    def _restore(loader: StatefulDataLoader, saved: dict[str, Any] | None, args: Any, state: Any) -> None:
        remedy = "or set ignore_data_skip=True to begin the epoch again"
        if saved is None:
            raise CheckpointError(f"The checkpoint holds no loader position. Use the trainer that saved it, {remedy}.")
        loader.load_state_dict(saved)

        # The trainer works out its epoch and the steps left in it from global_step alone, so the two must agree.
        steps, accumulated = loader._steps(0), args.gradient_accumulation_steps
        epoch, updates = divmod(state.global_step, -(-steps.total // accumulated))
        if loader.position != epoch * steps.length + steps.offset_after(updates * accumulated):
            if saved["num_samples"] != steps.length:
                raise CheckpointError(
                    f"The checkpoint is at position {loader.position:,}, and under the mix's new length, its "
                    f"{state.global_step:,} steps do not lead there: a step was short, or the batch has changed. Begin "
                    "a new training from its weights, on a StatefulDataLoader that has loaded its position."
                )
            raise CheckpointError(
                f"The checkpoint is at sample {saved['observation_offset']:,} of epoch {saved['epoch']}, which is not "
                f"where {state.global_step:,} steps lead now. Keep processes x per_device_train_batch_size x "
                f"gradient_accumulation_steps as it was, {remedy}."
            )
