"""Jobs over a whole corpus: making a dataset of text or any other data, and marking duplicates and overlaps."""

from guideloom.corpus.make._build import build
from guideloom.corpus.make._convert import convert
from guideloom.corpus.make._summary import BadRecord, BuildSummary
from guideloom.corpus.make._write import write
from guideloom.corpus.marks._dedup import dedup
from guideloom.corpus.marks._marking import MarkExample, MarkReport, Place
from guideloom.corpus.marks._overlap import overlap
from guideloom.storage import Match, search

__all__ = ["BadRecord", "BuildSummary", "MarkExample", "MarkReport", "Place", "build", "dedup", "overlap", "write"]
