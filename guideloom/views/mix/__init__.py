"""`MixedDataset`: several views in exact proportions, in a run that can be amended.

Start with `_mixed.py`, the frozen value. Its amendments (`_amendment.py`) cut the run into eras (`_eras.py`), which are
plain arithmetic and read no data. `_open_mix.py` opens the sources, and `_mix_order.py` says which sample of which
source stands at each position.
"""

from guideloom.views.mix._mixed import MixedDataset, SourceReport
