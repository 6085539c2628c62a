"""Samples as resumable batches: four front ends on one engine.

| Front end | Is in | Gives |
|---|---|---|
| `BatchLoader` | `_batch_loader.py` | Shuffled batches of a view. `guideloom.pytorch` turns them into tensors |
| `guideloom.data.DataLoader` | `records/` | Single records, passed through a list of operations |
| `guideloom.text.DataPipeline` | `pipeline/` | Padded batches from rows of text, also from a stream |
| `build_dataloader` | The package `config` | The loader that a config file asks for |

`engine/` has what they share: the position, the loop that moves it, checkpoints and ranks. Start with `BatchLoader`.
The packages above this one read and adjust a `BatchLoader` through `LoaderControl`.
"""

from guideloom.loader._batch_loader import DEFAULT_SEED, BatchLoader
from guideloom.loader._control import LoaderControl
from guideloom.loader._reprs import source_repr
