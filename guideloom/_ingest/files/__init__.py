"""Users' files as records. Start reading at `find_files` in `_finding`, and `read_records` in `_reading`.

| Step | Modules |
|---|---|
| Finding the files | `_finding`, `_saved_datasets`; `_strays` refuses what is no training data |
| Opening a file | `_input_file` as bytes; `_decoding` as UTF-8; `_reading` in its format |
| One reader for each format | `_plain_text`, `_json`, `_csv`, `_parquet`, `_arrow`, `_arrow_fields`, `_tar` |
| What the readers share | `_options` go in, `_records` come out; `_guess` has every guess |
| Configs and recipes | `_yaml` |
"""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names
from guideloom._ingest.files._arrow import holds_json, open_arrow, with_json_decoded
from guideloom._ingest.files._decoding import CHUNK, open_text
from guideloom._ingest.files._finding import find_files
from guideloom._ingest.files._guess import RECORDS, first_few, is_clutter, is_named_like
from guideloom._ingest.files._input_file import InputFile, open_bytes, printable_name
from guideloom._ingest.files._options import (
    MASK_KEYS,
    MAX_DEPTH,
    MAX_MEDIA_BYTES,
    MAX_RECORD_BYTES,
    InputFormat,
    ReadOptions,
    SplitText,
    checked_encoding,
)
from guideloom._ingest.files._parquet import open_parquet
from guideloom._ingest.files._plain_text import NO_SEPARATOR
from guideloom._ingest.files._reading import open_content, read_records, sound_records, why_not_text
from guideloom._ingest.files._records import (
    MISSING,
    NOTHING,
    Cell,
    InputWarning,
    Records,
    field,
    kept_value,
    listed,
    no_field,
    not_unicode,
)
from guideloom._ingest.files._strays import check_inputs

if TYPE_CHECKING:
    from guideloom._ingest.files._arrow_fields import arrow_records, class_names, needs_decoding
    from guideloom._ingest.files._tar import KEY, tar_samples
    from guideloom._ingest.files._yaml import read_yaml
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "arrow_records": "_arrow_fields",
            "class_names": "_arrow_fields",
            "needs_decoding": "_arrow_fields",
            "KEY": "_tar",
            "tar_samples": "_tar",
            "read_yaml": "_yaml",
        },
    )
