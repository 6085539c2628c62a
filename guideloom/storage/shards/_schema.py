"""What a dataset holds: its kind, the type of its rows, the format of its records, and its attributes."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np

from guideloom._core import SMALL_FLOATS, as_dtype, dtype_name
from guideloom.errors import SchemaError
from guideloom.storage.shards._shard_files import parts_in

StorageKind: TypeAlias = Literal["stream", "stream_with_meta", "documents"]

BOUNDARIES = "document_boundaries"  # An attribute. It is False for data converted from files without boundaries.
SELECTION = "selection"  # The format that the schema of a saved selection names.
_SCALAR = re.compile(r"[<|][biufcSUMm][1-9][0-9]{0,8}(\[[0-9]*[a-zA-Z]{1,2}\])?")


class RowField(msgspec.Struct, frozen=True, omit_defaults=True):
    """One field of a structured row, as JSON stores it."""

    name: str
    type: str | tuple[RowField, ...]
    shape: tuple[Annotated[int, msgspec.Meta(ge=0, lt=2**31)], ...] = ()


def describe_dtype(dtype: np.dtype[Any]) -> str | tuple[RowField, ...]:
    """Return a dtype as JSON stores it: the name of a scalar type, or a tuple of fields."""
    if not dtype.names:
        return dtype_name(dtype)
    return tuple(RowField(name, describe_dtype(dtype[name].base), dtype[name].shape) for name in dtype.names)


def parse_dtype(row: str | tuple[RowField, ...]) -> np.dtype[Any]:
    """Return the dtype that `describe_dtype` described. Only the types that shards can hold are accepted."""
    if not isinstance(row, str):
        return np.dtype([(field.name, parse_dtype(field.type), field.shape) for field in row])
    if row not in SMALL_FLOATS and not _SCALAR.fullmatch(row):
        raise ValueError(f"{row[:40]!r} is not a stored type")
    return as_dtype(row)


class Schema(msgspec.Struct, frozen=True):
    """What all shards of a dataset share. `attributes` holds facts about the content, such as its tokenizer."""

    kind: StorageKind
    row: str | tuple[RowField, ...]
    format: str
    attributes: dict[str, Any] = msgspec.field(default_factory=dict)

    @property
    def dtype(self) -> np.dtype[Any]:
        return parse_dtype(self.row)

    @property
    def parts(self) -> tuple[str, ...]:
        """The parts that every shard must have."""
        return parts_in("core", "metadata") if self.kind == "stream_with_meta" else parts_in("core")

    def accepts(self, other: Schema) -> bool:
        """Say whether both schemas read the same bytes alike. A user's own format fits any format."""
        formats = {self.format, other.format}
        return (self.kind, self.row) == (other.kind, other.row) and (len(formats) == 1 or "custom" in formats)

    def __str__(self) -> str:
        rows = "" if self.kind == "documents" else f" of {self.dtype}"
        attributes = f" with {msgspec.json.encode(self.attributes).decode()[:300]}" if self.attributes else ""
        return f"{self.kind.replace('_', ' ')}{rows} in the {self.format[:40]!r} format{attributes}"


def refuse_selection(schema: Schema, path: str) -> None:
    """Raise for a saved selection, whose rows are a list of records and not the records themselves."""
    if schema.format == SELECTION:
        raise SchemaError(
            f"{path} is a selection, which holds no records of its own. Open it with open_storage, or make a dataset "
            "of it with `guideloom select --copy`."
        )
