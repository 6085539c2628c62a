"""Users' files as records (`files`), and text as tokens (`tokenizers`).

The names of splits are offered here, so that opening a dataset need not import either folder.
"""

from guideloom._ingest._split_names import HELD_OUT, ONLY_HELD_OUT, TRAINING
