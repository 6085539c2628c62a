"""Other tools' files. For each layout, a function `table(probe, paths, dtype)` describes them as a `ShardTable`.

Nothing here is imported until a path turns out not to hold our own format, or is to be converted.
"""

from guideloom._layouts._conversion._open import open_source
from guideloom._layouts._conversion._streams import Delimiter
from guideloom._layouts._conversion._to_megatron import write_megatron
from guideloom._layouts._find import TAR_SUFFIX
from guideloom._layouts._open import layout_of_records, open_foreign, open_guideloom1, search
from guideloom._layouts._verify import verify_foreign
