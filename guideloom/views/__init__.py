"""Views: ways to see records as numbered samples. A view is a frozen value, and its open form holds the files.

Start with _view.py (`View`) and _open_view.py (`OpenView`). _plain.py has the two simplest views.

- What a view's fields give: _settings.py (declaring them), _value.py (checks, equality, repr), _descriptions.py
  (identity in checkpoints), and recipes/.
- The views: tokens/ (inputs and labels), compose/ (subsets, concatenations, splits), mix/, and _sequences.py.
- states/ compares checkpoints, and looking/ has `describe`, `explain` and `find`.
- order/ has the shuffles, which know nothing of views.
"""

from guideloom.views._open_view import Info, OpenView, read_pass, refuse_flaws, source_ids
from guideloom.views._plain import DocumentDataset, StreamDataset
from guideloom.views._probes import fingerprint_of
from guideloom.views._readers import ViewReader, checked_sample_indices
from guideloom.views._sequences import as_records, checked_source, is_indexable, kept_open, open_source, shared_view
from guideloom.views._stored import OpenStorageView
from guideloom.views._view import View, shared_reader
