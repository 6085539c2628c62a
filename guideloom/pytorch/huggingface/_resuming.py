"""Keeping the loader's position in a trainer's checkpoints, and going on from there under any batch."""

import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from guideloom.errors import CheckpointError
from guideloom.loader import LoaderControl
from guideloom.pytorch._stateful_loader import StatefulDataLoader
from guideloom.views import View, shared_view


class GuideLoomPosition(transformers.TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the loader's state in trainer_state.json. It is stored under this class's name, so that must stay."""

    # The position after the last finished update. A checkpoint on SIGTERM can come in the middle of the next one, when
    # the loader has already given its batches.
    _loader_state: dict[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"position": self._loader_state}}

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        state.stateful_callbacks.setdefault(type(self).__name__, {})
        self._loader_state = train_dataloader.state_dict()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        """Note the position here, since callbacks that come before this one may save in `on_step_end`."""
        self._loader_state = train_dataloader.state_dict()

    def on_train_end(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        train_dataloader.close()


class _EpochRest(NamedTuple):
    """What is left of the epoch in which a run goes on."""

    epoch: int
    batches: int
    updates_done: int  # The updates of a whole epoch, less the updates that `batches` make.


class ResumingTrainer(transformers.Trainer):  # type: ignore[misc]
    """Takes the epoch, and the steps left in it, from the loader's position.

    transformers works both out from `global_step`, which is wrong once the batch or the length of an epoch has changed.
    """

    _resumed_checkpoint: str | None = None
    _epoch_rest: _EpochRest | None = None

    @property
    def _refuse_flaw(self) -> Callable[[str], None]:
        """What to do with a flaw in the run's design. A run that was begun with it may go on."""
        return _raise if self._resumed_checkpoint is None else _warn

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        self._resumed_checkpoint = options["resume_from_checkpoint"]
        self._epoch_rest = None
        return super()._inner_training_loop(*arguments, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[int, ...]:
        """Restore the loader, and count the run's steps from the steps that it has really taken."""
        if not isinstance(dataloader, StatefulDataLoader):
            raise TypeError(
                f"{type(self).__name__} has made a {type(dataloader).__name__} in place of the StatefulDataLoader, so "
                "its position cannot be saved. Have get_train_dataloader return the one that super() gives."
            )
        # First of all, since a restored `drop_last` can change the loader's length.
        taken = 0 if args.ignore_data_skip else _restore(dataloader, self._resumed_checkpoint)
        epochs, updates, *others, max_steps = super().set_initial_training_values(args, dataloader)
        surplus = 0  # The updates taken, less the updates that this batch size would need to get as far.
        control = LoaderControl(dataloader)
        if taken:
            offset = max(0, dataloader.position - dataloader.epoch * control.info.length)
            batches = control.steps(offset).total
            updates_left = -(-batches // args.gradient_accumulation_steps)
            self._epoch_rest = _EpochRest(dataloader.epoch, batches, updates - updates_left)
            surplus = taken - (self._epoch_rest.epoch * updates + self._epoch_rest.updates_done)
            if args.max_steps > 0:
                epochs = -(-(max_steps - surplus) // updates)
            else:
                max_steps += surplus
        stop = self._position_after(max_steps - surplus, updates, dataloader)
        control.plan_to_stop_at(stop)
        if isinstance(dataloader.dataset, View):
            shared_view(dataloader.dataset).check_passes(stop)
        return epochs, updates, *others, max_steps

    def _position_after(self, updates: int, updates_an_epoch: int, loader: StatefulDataLoader) -> int:
        """Count the samples, over all ranks and epochs, that the run will have passed after its last update."""
        steps = LoaderControl(loader).steps()
        update_size: int = steps.global_batch * self.args.gradient_accumulation_steps
        epoch, further = divmod(updates, updates_an_epoch)
        if further and self._epoch_rest and epoch == self._epoch_rest.epoch:
            return loader.position + max(0, further - self._epoch_rest.updates_done) * update_size
        return epoch * steps.length + further * update_size

    def _init_training_state(self, *arguments: Any, **options: Any) -> Any:
        """Return the epochs that are done, and the batches that are done of the next epoch."""
        done = super()._init_training_state(*arguments, **options)
        rest = self._epoch_rest
        return done if rest is None else (rest.epoch, rest.updates_done * self.args.gradient_accumulation_steps)

    def _run_epoch(self, **options: Any) -> Any:
        if self._epoch_rest and options["epoch"] == self._epoch_rest.epoch:
            options["steps_in_epoch"] = options["steps_trained_in_current_epoch"] + self._epoch_rest.batches
        return super()._run_epoch(**options)

    def get_resumed_dataloader(self, dataloader: StatefulDataLoader, num_batches: int) -> StatefulDataLoader:
        """Skip nothing: the position is already restored."""
        return dataloader


def _raise(flaw: str) -> None:
    raise ValueError(flaw)


def _warn(flaw: str) -> None:
    warnings.warn(f"The run goes on from its checkpoint, but a new one would be refused. {flaw}", stacklevel=1)


def _restore(loader: StatefulDataLoader, checkpoint: str | None) -> int:
    """Move the loader to a checkpoint's position, and return the updates that led there."""
    file = None if checkpoint is None else os.path.join(checkpoint, TRAINER_STATE_NAME)
    if file is None or not os.path.isfile(file):
        return 0
    state = transformers.TrainerState.load_from_json(file)
    if state.global_step:
        saved = state.stateful_callbacks.get(GuideLoomPosition.__name__, {}).get("attributes", {}).get("position")
        if saved is None:
            raise CheckpointError(
                "The checkpoint holds no loader position. Use the trainer that saved it, or set ignore_data_skip=True "
                "to begin the epoch again."
            )
        try:
            loader.load_state_dict(saved)
        except CheckpointError as error:
            error.add_note(
                "A trainer has no strict=False. To change a mix from this checkpoint on, amend it. To keep only the "
                "model and its optimizer, and begin the epoch again, set ignore_data_skip=True."
            )
            raise
    return int(state.global_step)
