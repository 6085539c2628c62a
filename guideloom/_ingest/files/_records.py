"""What the readers of all formats share: their options, the records that they yield, and how a field is found."""

import codecs
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from guideloom._ingest.tokenizers.chat import KEYS, SchemaName, schema_hint
from guideloom.errors import RecordError

Format: TypeAlias = Literal["jsonl", "json", "parquet", "arrow", "csv", "tsv", "tsv-unquoted", "text"]
SplitText: TypeAlias = Literal["file", "paragraph", "line"]

# Line numbers and records. A record is a dict, a bare text, or the error that says why it could not be read.
# An `InputWarning` may stand in the place of one.
Records: TypeAlias = Iterator[tuple[int, Any]]

MAX_RECORD_BYTES = 64 * 2**20
MAX_MEDIA_BYTES = 2**31  # Of a file that is stored as it is.
MAX_DEPTH = 100
HAS_NULS = "it has NUL bytes, as UTF-16 and binary files do (give --encoding: utf-16-le, say, or utf-8 to keep them)"
MISSING: Any = object()
NOTHING: Any = object()  # Stands in the place of a record, for an input that has none.
MASK_KEYS = ("labels", "loss_mask", "completion_mask", "assistant_masks")


@dataclass(frozen=True)
class InputWarning:
    """A reason to warn the user about a line. It is no record, and changes no tokens.

    The build warns once for each reason, with its first place and a count. So a reason must not vary with the place.
    """

    reason: str


class Cell(str):
    """A kept value of a table, which has no types: it may be text, or may spell a number."""


@dataclass(frozen=True)
class ReadOptions:
    """How files turn into records. Builds store these names, so never rename one, and give each new one a default."""

    text_field: str
    id_field: str
    chat: bool
    format: Format | None
    encoding: str | None
    split_text: SplitText
    max_record_bytes: int
    max_depth: int
    split_on: str | None = None
    schema: SchemaName = "messages"  # Only for `chat`.
    keep: tuple[str, ...] | None = ()  # Further fields to read, or None for all of a table's.
    text_option: str = "--text-field"  # How messages tell the user to name `text_field`.
    makes_documents: bool = True  # Whether the texts are trained on, and not just looked up.

    @staticmethod
    def of_fields(first: str, others: tuple[str, ...] | None, option: str, encoding: str | None) -> "ReadOptions":
        """Make options for reading some fields as they are. `first` is the one by which a table's header is found."""
        options = ReadOptions(
            first, first, False, None, checked_encoding(encoding), "file", MAX_RECORD_BYTES, MAX_DEPTH
        )
        return dataclasses.replace(options, keep=others, text_option=option, makes_documents=False)

    def settings(self) -> dict[str, Any]:
        """Return what a rerun must agree on.

        A setting at its default is left out, so that builds which began before it existed can be continued.
        """
        return {
            setting.name: getattr(self, setting.name)
            for setting in dataclasses.fields(self)
            if not setting.name.startswith("max_") and getattr(self, setting.name) != setting.default
        }

    @property
    def reads_masks(self) -> bool:
        """Whether the text field is named as one of token ids, which may have a loss mask beside them."""
        return not self.chat and self.text_field.endswith(("ids", "tokens"))

    @cached_property
    def fields(self) -> tuple[str, ...]:
        return (*self.main_fields, *(self.keep or ()))

    @cached_property
    def main_fields(self) -> tuple[str, ...]:
        others = KEYS[self.schema][1:] if self.chat else MASK_KEYS if self.reads_masks else ()
        if self.chat and self.schema == "preference":  # Its text field may name the prompt.
            others = KEYS[self.schema]
        return (self.text_field, self.id_field, *others)

    def too_large(self, remedy: str = "") -> RecordError:
        return RecordError(f"it is larger than {self.max_record_bytes:,} bytes (raise --max-record-bytes{remedy})")

    def too_deep(self) -> RecordError:
        return RecordError(f"it is nested more than {self.max_depth} levels deep (raise --max-depth)")

    def is_too_deep(self, record: Any) -> bool:
        level = [record]
        for _ in range(self.max_depth):
            contents = [value.values() if type(value) is dict else value for value in level]
            level = [item for items in contents for item in items if type(item) is dict or type(item) is list]
            if not level:
                return False
        return True


def checked_encoding(name: str | None) -> str | None:
    if name is None:
        return None
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"encoding must name a text encoding, such as 'cp1252', not {name!r}.") from None
    return codecs.lookup(name).name


def field(record: Any, name: str) -> Any:
    """Look up a key or, failing that, a path of keys and list positions with dots between them."""
    if name in record:
        return record[name]
    for key in name.split("."):
        if isinstance(record, dict | Mapping) and key in record:
            record = record[key]
        elif isinstance(record, list) and key.isdecimal() and int(key) < len(record):
            record = record[int(key)]
        else:
            return MISSING
    return record


def kept_value(value: Any) -> Any:
    """Return what `field` found as a column's value. Raises `UnicodeError` for text that no column can hold."""
    if isinstance(value, str):
        if not value.isascii():
            value.encode()
    elif isinstance(value, memoryview | bytearray):
        return bytes(value)
    elif hasattr(value, "tolist") and not isinstance(
        value, np.datetime64 | np.timedelta64
    ):  # A number or an array of NumPy, torch or JAX.
        is_float32 = str(getattr(value, "dtype", "")).endswith("float32") and not value.ndim
        return float(str(np.float32(value.tolist()))) if is_float32 else value.tolist()  # So that 0.7 stays 0.7.
    elif isinstance(value, list | dict):  # Whatever yielded it may change it for the next record.
        return value.copy()
    return None if value is MISSING else value


def no_field(record: Any, name: str) -> RecordError:
    """Name the keys that do exist, at the last level that does."""
    parent = name
    while parent := parent.rpartition(".")[0]:
        if isinstance(inner := field(record, parent), Mapping):
            return RecordError(f"it has no {name!r} (the keys of {parent!r} are {listed(inner)}; see --text-field)")
    return RecordError(
        f"it has no {name!r} (its keys are {listed(record)}; see {other_schema(record, name) or '--text-field'})"
    )


def other_schema(keys: Any, name: str) -> str:
    """Name the option for records that have these keys but lack `name`, unless the user chose that name."""
    return schema_hint(keys) if name == "text" or any(name == own[0] for own in KEYS.values()) else ""


def listed(names: Any) -> str:
    shown = [str(name)[:60] for name in names]
    return str(shown[:30]) + (f" and {len(shown) - 30:,} more" if len(shown) > 30 else "")


def not_unicode(error: UnicodeError) -> RecordError:
    """Readers keep undecodable bytes as the surrogates U+DC80 to U+DCFF, so either kind of error can mean a byte."""
    if isinstance(error, UnicodeEncodeError):
        code = ord(error.object[error.start])
        if not 0xDC80 <= code <= 0xDCFF:
            return RecordError(f"it is not valid Unicode (it holds the lone surrogate U+{code:04X})")
    else:
        code = error.object[error.start] if isinstance(error, UnicodeDecodeError) else 0xFF
    return RecordError(f"it is not valid Unicode (byte 0x{code & 0xFF:02X}; for a file not in UTF-8, give --encoding)")


def decoded(data: bytes) -> str | RecordError:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        return not_unicode(error)
