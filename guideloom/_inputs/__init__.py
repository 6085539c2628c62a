"""Users' files as records: finding the files, and reading JSON, Parquet, Arrow, tables, plain text and tars."""

from typing import TYPE_CHECKING

from guideloom._inputs._arrow import holds_json, open_arrow, with_json_decoded
from guideloom._inputs._content import open_bytes, open_content, why_not_text
from guideloom._inputs._files import InputFile, find_files, printable
from guideloom._inputs._guess import RECORDS, first_few, is_clutter, is_named_like
from guideloom._inputs._lines import NO_SEPARATOR
from guideloom._inputs._parquet import open_parquet
from guideloom._inputs._read import read_records, sound_records
from guideloom._inputs._records import (
    MASK_KEYS,
    MAX_DEPTH,
    MAX_MEDIA_BYTES,
    MAX_RECORD_BYTES,
    MISSING,
    NOTHING,
    Cell,
    Format,
    InputWarning,
    ReadOptions,
    Records,
    SplitText,
    checked_encoding,
    field,
    kept_value,
    listed,
    no_field,
    not_unicode,
)
from guideloom._inputs._strays import HELD_OUT, TRAINING, check_inputs
from guideloom._util import lazy_names

if TYPE_CHECKING:
    from guideloom._inputs._arrow_fields import arrow_records, class_names, needs_decoding
    from guideloom._inputs._tar import KEY, tar_samples
    from guideloom._inputs._yaml import read_yaml
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "read_yaml": "_yaml",
            **dict.fromkeys(["arrow_records", "class_names", "needs_decoding"], "_arrow_fields"),
            **dict.fromkeys(["KEY", "tar_samples"], "_tar"),
        },
    )
