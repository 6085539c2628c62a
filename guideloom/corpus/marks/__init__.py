"""The jobs that mark documents in a column: `dedup` and `overlap`. `_marking.py` says how such a job goes."""

from guideloom.corpus.marks._dedup import dedup
from guideloom.corpus.marks._mark_report import MarkExample, MarkReport, Place
from guideloom.corpus.marks._overlap import overlap
