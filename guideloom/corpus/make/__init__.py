"""The jobs that make a dataset. They differ only in where records come from, and in how a record becomes rows.

    from_text/      `build`: files of text or conversations, through a tokenizer
    from_function/  `write`: what a user's function yields, through a storage format
    from_layout/    `convert`: tars, class folders and Arrow files, through `DocumentFieldsFormat`
    common/         All the rest: planning shards, writing them, keeping finished ones, and sealing

Each job checks its arguments, cuts its input into `ShardInput`s, chooses a `RecordEncoder`, and runs a `Build`.
The docstring of `common` follows one record from there.
"""

from guideloom.corpus.make.common import BadRecord, BuildSummary
from guideloom.corpus.make.from_function import write
from guideloom.corpus.make.from_layout import convert
from guideloom.corpus.make.from_text import build
