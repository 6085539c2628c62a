"""Jobs over a whole corpus: making a dataset of text or any other data, and marking duplicates and overlaps."""

from guideloom.corpus._build import build
from guideloom.corpus._convert import convert
from guideloom.corpus._dedup import dedup
from guideloom.corpus._marking import MarkExample, MarkReport, Place
from guideloom.corpus._overlap import overlap
from guideloom.corpus._search import Match, search
from guideloom.corpus._summary import BadRecord, BuildSummary
from guideloom.corpus._write import write

__all__ = ["BadRecord", "BuildSummary", "MarkExample", "MarkReport", "Place", "build", "dedup", "overlap", "write"]
