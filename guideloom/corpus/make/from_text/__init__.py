"""`build`: texts, token ids and conversations become a stream of tokens. Start with `_build.py`."""

from guideloom.corpus.make.from_text._build import build
