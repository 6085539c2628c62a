"""From raw text to a sealed dataset of tokens."""

from guideloom.corpus._build import build
from guideloom.corpus._guess import encoding as guess_encoding
from guideloom.corpus._guess import is_clutter
from guideloom.corpus._summary import BadRecord, BuildSummary

__all__ = ["BadRecord", "BuildSummary", "build"]
