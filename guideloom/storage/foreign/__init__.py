"""Other tools' token files, which are read in place.

`layouts/` knows each tool's files, and gives a `ForeignLayout` (`_layout.py`) for each. The other modules work for any
layout. Start with `_open.py`: `_find.py` turns what the user typed into a layout and its files, and the layout turns
the files into a `ShardTable`. `conversion/` copies such files, and `_check.py` verifies them.

Nothing here is imported until a path turns out not to hold our own format, or is to be converted.
"""

from guideloom.storage.foreign._check import check_foreign_files
from guideloom.storage.foreign._open import foreign_layout_at, look_again, open_foreign, open_guideloom1
from guideloom.storage.foreign._record_layouts import TAR_SUFFIX, layout_of_records
