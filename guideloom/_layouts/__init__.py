"""Other tools' files. Each layout is a module whose `table(probe, paths, dtype)` describes them as a `ShardTable`.

Nothing here is imported until a path turns out not to hold our own format.
"""

from guideloom._layouts._assemble import DType, agreed, expect_sizes, fingerprint, needed, stream_of, tokens_of
from guideloom._layouts._find import Found
from guideloom._layouts._megatron import DTYPES, HEADER, MAGIC
from guideloom._layouts._open import checked_dtype, describe, open_foreign, open_guideloom1, search
from guideloom._layouts._probe import RECOPY, Probe, damaged
from guideloom._layouts._signs import check_sign
from guideloom._layouts._verify import foreign_problems
