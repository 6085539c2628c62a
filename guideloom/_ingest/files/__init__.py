"""Users' files as records: finding the files, and reading JSON, Parquet, Arrow, tables, plain text and tars."""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names
from guideloom._ingest.files._arrow import holds_json, open_arrow, with_json_decoded
from guideloom._ingest.files._content import open_bytes, open_content, why_not_text
from guideloom._ingest.files._files import InputFile, find_files, printable
from guideloom._ingest.files._guess import RECORDS, first_few, is_clutter, is_named_like
from guideloom._ingest.files._lines import NO_SEPARATOR
from guideloom._ingest.files._parquet import open_parquet
from guideloom._ingest.files._read import read_records, sound_records
from guideloom._ingest.files._records import (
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
from guideloom._ingest.files._strays import HELD_OUT, TRAINING, check_inputs
from guideloom._ingest.files._text import CHUNK, COMPRESSED, chunks_of, open_text, stream_of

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
