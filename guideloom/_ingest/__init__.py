"""Users' files as records (`files`), and text as tokens (`tokenizers`)."""

from guideloom._ingest._split_names import HELD_OUT, TRAINING
