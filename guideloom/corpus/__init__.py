"""Jobs over a whole corpus. Each goes shard by shard on any number of workers, and a rerun goes on where it stopped.

make/   `build`, `write` and `convert` make a dataset
marks/  `dedup` and `overlap` mark its documents in a column
jobs/   What all jobs share: runners, parts, notes and progress
"""

from guideloom.corpus.make import BadRecord, BuildSummary, build, convert, write
from guideloom.corpus.marks import MarkExample, MarkReport, Place, dedup, overlap

__all__ = ["BadRecord", "BuildSummary", "MarkExample", "MarkReport", "Place", "build", "dedup", "overlap", "write"]
