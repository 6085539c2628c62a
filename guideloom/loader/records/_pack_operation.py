"""`Pack`: aligned arrays from several records, joined into records of a fixed length."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from guideloom._core import as_array, flag
from guideloom.loader.engine import CursorState
from guideloom.loader.records._map_operations import checked_mapping, missing_field
from guideloom.loader.records._operation import Operation, OperationContext, checked_count
from guideloom.loader.records._stages import Items, PackPart, packed


class Pack(Operation):
    """Joins the named array fields of consecutive records into records of `length` steps. Other fields are dropped.

    Args:
        length: Steps in each pack.
        keys: The fields to pack. In one record they have the same number of steps. In all records, each has one dtype
            and one shape apart from its packing axis.
        axis: The packing axis of a single record, or a dict with that of every field.
        padding_values: What fills the last pack, by field. The default is zero.
        position_key: A field to add, with each step's number in its record (int32, 0 in padding).
        mask_key: A field to add, with 1 for real steps and 0 for padding (int32). If a record has this field already,
            only the steps at which it is not zero are packed.
        overflow: What becomes of the steps that do not fit: "split" carries them into the next pack, "truncate" drops
            them.
        drop_remainder: Whether to drop the last pack if it is not full.
    """

    _holds_records = True
    _is_regular = False

    def __init__(
        self,
        length: int,
        *,
        keys: str | Iterable[str],
        axis: int | Mapping[str, int] = 0,
        padding_values: Mapping[str, Any] | None = None,
        position_key: str | None = None,
        mask_key: str | None = None,
        overflow: Literal["split", "truncate"] = "split",
        drop_remainder: bool = False,
    ) -> None:
        self.length = checked_count("length", length)
        self.keys = (keys,) if isinstance(keys, str) else tuple(keys)
        names = [*self.keys, *(key for key in (position_key, mask_key) if key is not None)]
        if not self.keys or len(set(names)) < len(names):
            raise ValueError(f"keys must name a field, and differ from position_key and mask_key; they are {names}.")
        axes = axis if isinstance(axis, Mapping) else dict.fromkeys(self.keys, axis)
        if set(axes) != set(self.keys):
            raise ValueError(f"axis must name exactly the fields {list(self.keys)}, not {list(axes)}.")
        self._axes = {key: checked_count(f"The axis of {key!r}", axes[key], -64) for key in self.keys}
        if not isinstance(padding_values, Mapping | None):
            raise TypeError(f"padding_values must be a dict by field, not {padding_values!r}.")
        self.padding_values = dict(padding_values or {})
        for key, value in self.padding_values.items():
            if key not in self.keys or np.ndim(value):
                raise ValueError(f"padding_values takes a scalar for any of {list(self.keys)}, not {key!r}: {value}.")
        if overflow not in ("split", "truncate"):
            raise ValueError(f"overflow must be 'split' or 'truncate', not {overflow!r}.")
        self.position_key, self.mask_key, self.overflow = position_key, mask_key, overflow
        self.drop_remainder = flag("drop_remainder", drop_remainder)

    def pack(self, records: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, NDArray[Any]]]:
        """Pack any iterable, lazily and without a loader."""
        return (pack for pack, _, _ in self._packs(((record, (), ()) for record in records), (0,)))

    @property
    def _group_size(self) -> None:
        return None

    def _stage(self, items: Items, context: OperationContext) -> Items:
        return self._packs(items, context.start)

    def _packs(self, items: Items, start: CursorState) -> Items:
        fields = _PackedFields(self)
        truncate = self.overflow == "truncate"
        return packed(
            items, start, self.length, fields.measure, fields.join, truncate=truncate, drop_last=self.drop_remainder
        )

    def _saved_text(self) -> str:
        return f"Pack({self.length}, {self._axes}, {self.mask_key!r}, {self.overflow})"


class _PackedFields:
    """Checks and joins the arrays of one run. Between `measure` and `join`, each array has its packing axis first."""

    def __init__(self, pack: Pack) -> None:
        self._pack = pack
        self._padding: list[NDArray[Any]] = []  # One step for each field, which also stands for its dtype and shape.
        self._counting = np.arange(pack.length, dtype=np.int32)

    def measure(self, record: Any) -> tuple[list[NDArray[Any]], int]:
        """Return the arrays to pack of a record, and their number of steps."""
        pack = self._pack
        checked_mapping("Pack", record)
        arrays = []
        for key, axis in pack._axes.items():
            if key not in record:
                raise missing_field("Pack", key, record)
            array = as_array(record[key])
            if not -array.ndim <= axis < array.ndim:
                raise ValueError(f"Pack cannot use axis {axis} of {key!r}, which has shape {array.shape}.")
            arrays.append(array.swapaxes(0, axis) if axis else array)
            if len(arrays[-1]) != len(arrays[0]):
                raise ValueError(
                    f"Pack needs fields of equal length, but a record has {len(arrays[0]):,} steps of "
                    f"{pack.keys[0]!r} and {len(arrays[-1]):,} of {key!r}."
                )
        if pack.mask_key is not None and pack.mask_key in record:
            arrays = self._selected(arrays, np.asarray(record[pack.mask_key]))
        if size := len(arrays[0]):
            self._check_alike(arrays)
        return arrays, size

    def _selected(self, arrays: list[NDArray[Any]], mask: NDArray[Any]) -> list[NDArray[Any]]:
        if mask.shape != arrays[0].shape[:1]:
            raise ValueError(
                f"Pack's mask {self._pack.mask_key!r} must be one-dimensional with a value for each of the record's "
                f"{len(arrays[0]):,} steps, but has shape {mask.shape}."
            )
        return [array[mask != 0] for array in arrays]

    def _check_alike(self, arrays: list[NDArray[Any]]) -> None:
        keys = self._pack.keys
        self._padding = self._padding or [self._padding_for(*field) for field in zip(keys, arrays, strict=True)]
        for number, array in enumerate(arrays):
            step = self._padding[number]
            if array.dtype != step.dtype or array.shape[1:] != step.shape:
                raise ValueError(
                    f"Pack needs one dtype and shape for {keys[number]!r}, but its steps were {step.dtype} of shape "
                    f"{step.shape} and are now {array.dtype} of shape {array.shape[1:]}. Convert them in a Map first."
                )

    def _padding_for(self, key: str, array: NDArray[Any]) -> NDArray[Any]:
        step = np.zeros(array.shape[1:], array.dtype)
        if key in self._pack.padding_values:
            value = self._pack.padding_values[key]
            with np.errstate(invalid="ignore"):
                step[...] = stored = np.asarray(value).astype(array.dtype)
            if array.dtype.kind in "biuSU" and stored != value:
                raise ValueError(f"The padding value {value!r} does not fit {key!r}, which is {array.dtype}.")
        return step

    def join(self, parts: list[PackPart], room: int) -> dict[str, NDArray[Any]]:
        """Make one pack of parts of records, with `room` steps of padding."""
        pack = self._pack
        result = {}
        for number, (key, axis) in enumerate(pack._axes.items()):
            steps = [arrays[number][start:stop] for arrays, start, stop in parts]
            if room:
                steps.append(np.broadcast_to(self._padding[number], (room, *self._padding[number].shape)))
            joined = np.concatenate(steps)
            result[key] = np.ascontiguousarray(joined.swapaxes(0, axis)) if axis else joined
        if pack.position_key is not None:
            counting = self._counting
            positions = [counting[: stop - start] + start if start else counting[:stop] for _, start, stop in parts]
            result[pack.position_key] = np.concatenate([*positions, np.zeros(room, np.int32)])
        if pack.mask_key is not None:
            result[pack.mask_key] = (self._counting < pack.length - room).astype(np.int32)
        return result
