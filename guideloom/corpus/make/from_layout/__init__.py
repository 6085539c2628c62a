"""`convert`: other tools' datasets become ours. A new layout of records is one function in `_layouts.py`."""

from guideloom.corpus.make.from_layout._convert import convert
