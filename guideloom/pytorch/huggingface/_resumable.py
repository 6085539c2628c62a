"""`resumable`: joining our `Trainer` to another subclass of `transformers.Trainer`."""

from functools import cache
from typing import Any

import transformers

from guideloom.pytorch.huggingface._trainer import Trainer


@cache
def resumable(trainer_class: type[Any]) -> type[Any]:
    """Return a subclass of a trainer class that takes views and resumes exactly, as `Trainer` does.

    The class may be any subclass of `transformers.Trainer` that leaves loading to it, or TRL's `SFTTrainer` or
    `DPOTrainer`, or a subclass of those: `resumable(trl.SFTTrainer)(model, args, train_dataset=view)`.
    """
    if not isinstance(trainer_class, type) or not issubclass(trainer_class, transformers.Trainer):
        raise TypeError(f"trainer_class must be a subclass of transformers.Trainer, not {trainer_class!r}.")
    if issubclass(trainer_class, Trainer):
        return trainer_class
    ours: type[Any] = Trainer
    if any(base.__module__.startswith("trl.") for base in trainer_class.__mro__):
        from guideloom.pytorch.huggingface._trl import ADAPTERS

        found = [adapter for base, adapter in ADAPTERS.items() if issubclass(trainer_class, base)]
        if not found:
            raise TypeError(
                f"Of TRL's trainers, SFTTrainer and DPOTrainer take views. {trainer_class.__name__} is neither. For a "
                "reward model, give a subclass of transformers.Trainer whose compute_loss scores both sides of a pair."
            )
        ours = found[0]
    # Our class comes behind the user's, so it gets the library's arguments, whatever the user's class takes.
    return ours if issubclass(ours, trainer_class) else type(trainer_class.__name__, (trainer_class, ours), {})
