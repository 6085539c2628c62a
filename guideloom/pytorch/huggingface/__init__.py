"""The trainers of transformers and TRL, reading through a `StatefulDataLoader`.

Start with `_trainer.py`. Its `Trainer` stands on three layers: `_resuming.py` takes a run's epoch from the loader,
`_losses.py` weighs the loss, and `_checking.py` refuses what would train wrongly. `_resumable.py` joins `Trainer` to
other subclasses of the library's trainer, and `_trl.py` adapts those of TRL.
"""

from guideloom.pytorch.huggingface._resumable import resumable
from guideloom.pytorch.huggingface._trainer import Trainer
