"""The record loader: any records with random access, through a list of operations, into batches.

Start with `_data_loader.py`. Each `iter()` makes an `OperationChain` (`_chain.py`), which does the work, and a
`PassPosition`, which says how far the work is. The `_*_operation*.py` files have the public operations, and
`_stages.py` has the loops that keep them resumable.
"""

from guideloom.loader.records._batch_operations import Batch, BatchMap
from guideloom.loader.records._data_loader import DataLoader
from guideloom.loader.records._iterator import DataLoaderIterator
from guideloom.loader.records._map_operations import (
    ApplyTemplate,
    Compose,
    Filter,
    FlatMap,
    IndexMap,
    Map,
    MapFields,
    RandomMap,
)
from guideloom.loader.records._pack_operation import Pack
