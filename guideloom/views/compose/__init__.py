"""Views of other views: subsets, concatenations and splits, and what mixes share with them.

- _subset.py and _concat.py have the views. _joined.py and _interleave.py read from several views at once.
- _split.py divides a view by sample, and _document_split.py by document, with the hashes of _content.py.
- The checks: _repeats.py (does one view give a sample twice?), _portions.py (do several views share data?) and
  _join_flaws.py (may a run start on these views together?).
"""

from guideloom.views.compose._join_flaws import join_flaws, shared_by_mixes
from guideloom.views.compose._joined import OpenJoin, check_forms, check_tokens
from guideloom.views.compose._portions import Portion, overlapping_portions, portions_of
from guideloom.views.compose._repeats import leaf_indices
from guideloom.views.compose._split import SPLIT_SOURCES_FIRST, train_validation_split
from guideloom.views.compose._subset import OpenSubset, Subset
