"""What runs every loader: one position, one loop that moves it, the workers, and the checkpoint.

Start with `_cursor.py`, which has the position and the loop. `_epoch_loader.py` builds epochs and states on it, and
lists the hooks that a front end fills in. Batches of a view are read as `_schedule.py` decides, and made in
`_batch_maker.py`.
"""

from guideloom.loader.engine._batch_maker import BatchFinisher, BatchMaker, OpenedDataset
from guideloom.loader.engine._checkpoint import changed_settings, check_offset, check_restore, check_state
from guideloom.loader.engine._cursor import Cursor, CursorState, ResumableBatches, RunLoop
from guideloom.loader.engine._epoch_loader import EpochLoader
from guideloom.loader.engine._frameworks import (
    EpochSetter,
    ReadAheadWatch,
    accelerate_is_accumulating,
    catch_up_with_lightning,
    lightning_is_calling,
    tell_accelerate,
)
from guideloom.loader.engine._meshes import is_model_parallel
from guideloom.loader.engine._ranks import (
    check_ranks,
    jax_ranks,
    ranks_wait_for_each_other,
    resolve_ranks,
    undivided_flaws,
)
from guideloom.loader.engine._record_reading import indices_at, records_at
from guideloom.loader.engine._schedule import run_epoch
from guideloom.loader.engine._seeds import NotGiven, ignored_seed_flaws
from guideloom.loader.engine._stream_loader import StreamLoader
from guideloom.loader.engine._streams import marking_last, replayed, shuffled, shuffled_indices
