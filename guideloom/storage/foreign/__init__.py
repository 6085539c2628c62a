"""Other tools' files. For each layout, a function `table(probe, paths, dtype)` describes them as a `ShardTable`.

Nothing here is imported until a path turns out not to hold our own format, or is to be converted.
"""

from guideloom.storage.foreign._find import TAR_SUFFIX
from guideloom.storage.foreign._open import layout_of_records, open_foreign, open_guideloom1, search
from guideloom.storage.foreign._verify import verify_foreign
