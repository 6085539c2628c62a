"""Further stored fields in next-token batches, such as a teacher's logits or a weight for each token."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guideloom._core import running_total
from guideloom._io import Buffers
from guideloom.errors import SchemaError

Side: TypeAlias = Literal["input", "label"]
Sides: TypeAlias = tuple[tuple[str, Side], ...]

RESERVED = ("input_ids", "labels", "position_ids", "attention_mask")


def _checked_fields(_: str, fields: Mapping[str, Side] | None) -> dict[str, Side]:
    """Return the argument `fields` sorted, since the order of a dict must not change a checkpoint."""
    fields = {} if fields is None else fields
    if not isinstance(fields, Mapping) or not all(isinstance(name, str) for name in fields):
        raise TypeError(f"fields must be a dict such as {{'weight': 'label'}}, not {repr(fields)[:80]}.")
    for name, side in fields.items():
        if side not in ("input", "label"):
            raise ValueError(f"fields[{name!r}] must be 'input' or 'label', which it is aligned with, not {side!r}.")
        if name in RESERVED:
            raise ValueError(f"fields has {name!r}, which the view makes itself. Store that field under another name.")
    return dict(sorted(fields.items()))


FieldSides: TypeAlias = Annotated[Mapping[str, Side] | Any, _checked_fields]  # None becomes an empty dict.


class FurtherFields(NamedTuple):
    """Some fields of the rows' dtype, and whether each is aligned with the input or with the label."""

    dtype: np.dtype[Any]
    sides: Sides

    @staticmethod
    def of(path: str, dtype: np.dtype[Any], fields: Mapping[str, Side]) -> "FurtherFields | None":
        if unknown := [name for name in fields if name not in (dtype.names or ())]:
            raise SchemaError(
                f"{path} has no field {unknown[0]!r}. Its rows have {list(dtype.names or ()) or 'only tokens'}. A "
                "value for each record is a column, which PaddedDataset gives with `columns`."
            )
        return FurtherFields(dtype, tuple(fields.items())) if fields else None

    @property
    def size(self) -> int:
        """The bytes that the fields take for one token."""
        return sum(self.dtype[name].itemsize for name, _ in self.sides)

    def __str__(self) -> str:
        return ", ".join(f"{name!r} of {self.dtype[name]} by {side}" for name, side in self.sides)

    def batch(self, rows: Buffers, start: int, stop: int, length: int, shift: int) -> dict[str, NDArray[Any]]:
        """Return `length` values of each field for the samples from `start` to `stop`, padded with zeros."""
        joined = rows.joined(self.dtype, start, stop)
        edges = rows.edges[start : stop + 1]
        ends = running_total(rows.pieces_of(start, stop).sizes)[edges - edges[0]] // self.dtype.itemsize
        batch = {}
        for name, side in self.sides:
            values = joined[name]
            skipped = shift if side == "label" else 0
            batch[name] = np.zeros((stop - start, length, *values.shape[1:]), values.dtype)
            for sample, first, last in zip(batch[name], ends[:-1].tolist(), ends[1:].tolist(), strict=True):
                own = values[first + skipped : min(last, first + skipped + length)]
                sample[: len(own)] = own
        return batch
