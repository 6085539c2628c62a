"""What runs every loader: one position, one loop that moves it, the workers, and the checkpoint."""

from guideloom.loader.engine._batches import BatchReader, Finish
from guideloom.loader.engine._checkpoint import (
    STATE_VERSION,
    check_offset,
    check_planned_amendments,
    check_same_run,
    check_state,
    differences,
    identity,
    split_advice,
)
from guideloom.loader.engine._cursor import Batches, Cursor, RunLoop, State
from guideloom.loader.engine._frameworks import (
    EpochSetter,
    ReadAheadWatch,
    accelerate_is_accumulating,
    catch_up_with_lightning,
    lightning_is_calling,
    tell_accelerate,
)
from guideloom.loader.engine._loader import Loader, StreamLoader
from guideloom.loader.engine._meshes import is_model_parallel
from guideloom.loader.engine._positions import indices_at, order_for, read_records
from guideloom.loader.engine._ranks import (
    check_ranks,
    jax_ranks,
    ranks_wait_for_each_other,
    resolve_ranks,
    undivided_flaws,
)
from guideloom.loader.engine._seeds import NotGiven, ignored_seed_flaws
from guideloom.loader.engine._streams import marking_last, replayed, shuffled, shuffled_indices
