"""`write`: the records that a user's function yields become a dataset. Start with `_write.py`."""

from guideloom.corpus.make.from_function._write import write
