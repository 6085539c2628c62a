"""What `build`, `write` and `convert` share. Here, a run of any of the three is a "build".

The way of one record:

1. `_options.py`: the job's arguments become `BuildOptions`. `_inputs.py` lists the input files.
2. `_splits.py`: the record falls into a split (a file or a part of one), and the split into a `ShardInput`.
3. `_build_steps.py`: `Build` asks `_reports.py` which shards are finished, and gives the others to a runner.
4. `_shard_maker.py`: in a worker, `ShardMaker` has the job's `RecordEncoder` (`_encoder.py`) read and encode the
   record. It appends the rows to the training or the validation set, commits the shard, and publishes its report.
5. `_output.py`: once every shard has a report, `Build` has `OutputDirectory` seal the dataset. The reports add up to a
   `BuildSummary` (`_summary.py`).

A rerun may meet the shards of an earlier release. `_rules.py` and `_older_releases.py` decide which of them stay.
"""

from guideloom.corpus.make.common._build_steps import Build
from guideloom.corpus.make.common._encoder import RecordEncoder
from guideloom.corpus.make.common._format_encoder import FormatEncoder
from guideloom.corpus.make.common._inputs import InputListing, list_inputs, paths_or_items
from guideloom.corpus.make.common._options import BuildOptions, OnError, checked_choice, checked_key, kept_fields
from guideloom.corpus.make.common._reports import changed_side_files, stored_reports, stored_settings
from guideloom.corpus.make.common._rules import Rules
from guideloom.corpus.make.common._splits import (
    ITEMS_SHARD_BYTES,
    FileSplit,
    ShardInput,
    shards_of_text_files,
    shards_of_whole_files,
)
from guideloom.corpus.make.common._summary import BadRecord, BuildSummary, Tally
