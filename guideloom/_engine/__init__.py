"""What runs every loader: one position, one loop that moves it, the workers, and the checkpoint."""

from guideloom._engine._batches import BatchReader, Finish
from guideloom._engine._checkpoint import (
    STATE_VERSION,
    check_offset,
    check_same_run,
    check_state,
    differences,
    identity,
)
from guideloom._engine._cursor import Batches, Cursor, RunLoop, State
from guideloom._engine._loader import Loader, StreamLoader
from guideloom._engine._positions import indices_at, order_for, read_records
from guideloom._engine._ranks import check_ranks, count_processes, resolve_ranks
from guideloom._engine._streams import marking_last, replayed, shuffled, shuffled_indices
