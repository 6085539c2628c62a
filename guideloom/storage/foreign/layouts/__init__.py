"""A module for each tool's layout, and the table of all layouts.

To add a layout, write a module that defines its `ForeignLayout`, and add that to `LAYOUTS`. `_fixed_headers.py` is an
example with a header, and `_dolma.py` one with a sidecar. `_tables.py`, in the folder above, makes the tables.
"""

from guideloom.storage.foreign.layouts._datatrove import DATATROVE
from guideloom.storage.foreign.layouts._dolma import DOLMA, has_dolma_sidecar, raw_or_dolma
from guideloom.storage.foreign.layouts._fixed_headers import LITGPT, LLMC
from guideloom.storage.foreign.layouts._guideloom1 import GUIDELOOM1, guideloom1_table, is_guideloom1_file
from guideloom.storage.foreign.layouts._litdata import LITDATA
from guideloom.storage.foreign.layouts._mds import MDS
from guideloom.storage.foreign.layouts._megatron import MEGATRON, MEGATRON_TOKENS, megatron_header
from guideloom.storage.foreign.layouts._npy import NPY
from guideloom.storage.foreign.layouts._raw import RAW

# A file is offered first to the layouts that have its suffix, and then to the others, each time in this order.
# If none recognises it, it is taken for RAW or DOLMA.
LAYOUTS = [
    MEGATRON,
    LLMC,
    LITDATA,
    LITGPT,
    DATATROVE,
    NPY,
    DOLMA,
    RAW,
    GUIDELOOM1,
    MDS,
]
