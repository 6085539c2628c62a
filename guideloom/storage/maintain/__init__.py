"""What users do to a whole dataset: `verify`, `upgrade`, `merge`, and converting token files.

Each module checks the arguments, and brings together our own format, other tools' files and columns. The work on the
files is in `shards/check`, `shards/write` and `foreign`.
"""

from guideloom.storage.maintain._convert_tokens import convert_tokens
