"""The Hugging Face `Trainer`, reading through a `StatefulDataLoader`."""

from collections.abc import Mapping
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from guideloom.dataset import View
from guideloom.dataset._drafts import IGNORED
from guideloom.errors import CheckpointError
from guideloom.pytorch._loader import StatefulDataLoader

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError(
        f"transformers {transformers.__version__} is too old for this Trainer. Upgrade to 5.27.1 or later."
    )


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
        if isinstance(data, StatefulDataLoader):
            self._check_labels(data.dataset)
            return data
        if not isinstance(data, View):
            raise TypeError(f"train_dataset must be a view or a StatefulDataLoader, not {type(data).__name__}.")
        if self.get_sp_size() > 1:
            raise ValueError("DeepSpeed's sequence parallelism wraps the loader, which is not supported.")
        self._check_labels(data)
        peers = self.get_tp_size() * self.get_cp_size()  # They are neighbours, and need the same batch.
        return StatefulDataLoader(
            data,
            None if self.data_collator is transformers.default_data_collator else self._collate,
            local_batch_size=self._train_batch_size,
            shuffle=args.train_sampling_strategy != "sequential",
            shuffle_seed=args.seed if args.data_seed is None else args.data_seed,
            drop_last=args.dataloader_drop_last,
            rank=args.process_index // peers,
            world_size=args.world_size // peers,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            device=args.device,
        )

    def get_resumed_dataloader(self, dataloader: StatefulDataLoader, num_batches: int) -> StatefulDataLoader:
        """Skip nothing: the position is already restored."""
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Leave evaluation to torch's loader, whose short last batches the trainer knows how to gather."""
        loader = super().get_eval_dataloader(eval_dataset)
        self._check_labels(loader.dataset)
        return loader

    def training_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        """Give a rank that has no sample left in the last step one that carries no loss: all ranks must take part."""
        if isinstance(inputs, Mapping) and "labels" in inputs and not len(inputs["labels"]):
            fill = {"labels": IGNORED}
            inputs = {key: value.new_full((1, *value.shape[1:]), fill.get(key, 0)) for key, value in inputs.items()}
        return super().training_step(model, inputs, *more, **options)

    def _collate(self, samples: list[Any]) -> Any:
        """Apply the user's collator, which need not know what to do with no samples."""
        batch = self.data_collator(samples or [self.train_dataset[0]])
        if not samples:
            batch["labels"] = batch["labels"].new_full(batch["labels"].shape, IGNORED)
        return batch

    def _check_labels(self, data: Any) -> None:
        own_loss = self.compute_loss_func or type(self).compute_loss is not transformers.Trainer.compute_loss
        if isinstance(data, View) and not own_loss and data._reader()._opened.shifted:
            raise ValueError(
                "The view's labels are shifted, and the model would shift them again. Make it with shift_labels=False."
            )


class GuideLoomPosition(transformers.TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the loader's state in trainer_state.json. It is stored under this class's name, so that must stay."""

    _loader: StatefulDataLoader | None = None

    def state(self) -> dict[str, Any]:
        position = None if self._loader is None else self._loader.state_dict()
        return {"args": {}, "attributes": {"position": position}}

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        self._loader = loader = train_dataloader
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {}).get("attributes", {}).get("position")
        if not state.global_step or args.ignore_data_skip:
            return
        way_out = "or set ignore_data_skip=True to begin the epoch again"
        if saved is None:
            raise CheckpointError(f"The checkpoint holds no loader position. Use the trainer that saved it, {way_out}.")
        loader.load_state_dict(saved)

        # The trainer works out its epoch and the steps left in it from global_step alone, so the two must agree.
        steps, accumulated = loader._steps(0), args.gradient_accumulation_steps
        epoch, updates = divmod(state.global_step, -(-steps.total // accumulated))
        if (saved["epoch"], saved["observation_offset"]) != (epoch, steps.offset_after(updates * accumulated)):
            raise CheckpointError(
                f"The checkpoint is at sample {saved['observation_offset']:,} of epoch {saved['epoch']}, which is not "
                f"where {state.global_step:,} steps lead now. Keep processes x per_device_train_batch_size x "
                f"gradient_accumulation_steps as it was, {way_out}."
            )

    def on_train_end(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        train_dataloader.close()
