"""What the readers of all formats yield: records, the values of their fields, and the errors about both."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from guideloom._ingest.tokenizers.chat import KEYS, schema_hint
from guideloom.errors import RecordError

# Line numbers and records. A record is a dict, a bare text, or the error that says why it could not be read.
# An `InputWarning` may stand in the place of a record.
Records: TypeAlias = Iterator[tuple[int, Any]]

HAS_NULS = "it has NUL bytes, as UTF-16 and binary files do (give --encoding: utf-16-le, say, or utf-8 to keep them)"
MISSING: Any = object()  # What `field` returns for a field that a record lacks.
NOTHING: Any = object()  # Stands in the place of a record, for an input that has none.


@dataclass(frozen=True)
class InputWarning:
    """A reason to warn the user about a line. It is no record, and changes no tokens.

    The build warns once for each reason, with its first place and a count. So a reason must not vary with the place.
    """

    reason: str


class Cell(str):
    """A kept value from a CSV or TSV file. Those have no types, so the value may be text, or may spell a number."""


def field(record: Any, name: str) -> Any:
    """Look up a key or else a dotted path of keys and list positions. Return `MISSING` if the record has neither."""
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
    elif hasattr(value, "tolist") and not isinstance(value, np.datetime64 | np.timedelta64):
        # A number or an array of NumPy, torch or JAX.
        is_float32 = str(getattr(value, "dtype", "")).endswith("float32") and not value.ndim
        return float(str(np.float32(value.tolist()))) if is_float32 else value.tolist()  # So that 0.7 stays 0.7.
    elif isinstance(value, list | dict):  # Whatever yielded it may change it for the next record.
        return value.copy()
    return None if value is MISSING else value


def no_field(record: Any, name: str) -> RecordError:
    """Make the error for a record that lacks a field. It lists the keys at the deepest level that does exist."""
    parent = name
    while parent := parent.rpartition(".")[0]:
        if isinstance(inner := field(record, parent), Mapping):
            return RecordError(f"it has no {name!r} (the keys of {parent!r} are {listed(inner)}; see --text-field)")
    return RecordError(
        f"it has no {name!r} (its keys are {listed(record)}; see {other_schema(record, name) or '--text-field'})"
    )


def other_schema(keys: Any, name: str) -> str:
    """Return the option that suits records with these keys, if they lack `name` and the user did not choose `name`."""
    return schema_hint(keys) if name == "text" or any(name == own[0] for own in KEYS.values()) else ""


def listed(names: Any) -> str:
    """Return names for a message, shortened if they are long or many."""
    shown = [str(name)[:60] for name in names]
    return str(shown[:30]) + (f" and {len(shown) - 30:,} more" if len(shown) > 30 else "")


def not_unicode(error: UnicodeError) -> RecordError:
    """Make the error for invalid text. Readers keep an undecodable byte as a surrogate, from U+DC80 to U+DCFF."""
    if isinstance(error, UnicodeEncodeError):
        code = ord(error.object[error.start])
        if not 0xDC80 <= code <= 0xDCFF:
            return RecordError(f"it is not valid Unicode (it holds the lone surrogate U+{code:04X})")
    else:
        code = error.object[error.start] if isinstance(error, UnicodeDecodeError) else 0xFF
    return RecordError(f"it is not valid Unicode (byte 0x{code & 0xFF:02X}; for a file not in UTF-8, give --encoding)")


def decoded(data: bytes) -> str | RecordError:
    """Decode UTF-8. An error is returned and not raised, since it stands in the place of a record."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        return not_unicode(error)
