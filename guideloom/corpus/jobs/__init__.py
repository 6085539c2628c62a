"""What every job over a corpus shares.

- `RunnerOptions` and `ArrayTask` are a job's arguments that say where it runs. The options open a `Runner`, which calls
  a function on each shard or part, and reports progress.
- `JobDatasets` are the stored datasets that a job reads, part by part.
- `Notes` are files that outlast a crash. `StepResults` keeps each part's result in one, so that a rerun skips the part.

`corpus/marks/_overlap.py` is a small job that uses these.
"""

from guideloom.corpus.jobs._datasets import JobDatasets, whole_dataset
from guideloom.corpus.jobs._notes import Notes, StepResults
from guideloom.corpus.jobs._options import ArrayTask, RunnerOptions
from guideloom.corpus.jobs._runner import Advance, Runner
