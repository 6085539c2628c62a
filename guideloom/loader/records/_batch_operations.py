"""Operations on several records at a time."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from guideloom._core import checked_function, flag, stack_leaves
from guideloom.loader.records._operation import Operation, OperationContext, checked_count
from guideloom.loader.records._stages import Items, batched, mapped_in_groups
from guideloom.views import as_records


class _Grouping(Operation):
    def __init__(self, batch_size: int, drop_remainder: bool) -> None:
        self.batch_size = checked_count("batch_size", batch_size)
        self.drop_remainder = flag("drop_remainder", drop_remainder)

    @property
    def _group_size(self) -> int:
        return self.batch_size


class Batch(_Grouping):
    """Turns every `batch_size` records into one batch. The last may be smaller, unless `drop_remainder` is set.

    `collate_fn` gets a list of records. Without it, matching leaves are stacked into NumPy arrays, and unequal shapes
    are an error.
    """

    def __init__(
        self, batch_size: int, *, drop_remainder: bool = False, collate_fn: Callable[[list[Any]], Any] | None = None
    ) -> None:
        super().__init__(batch_size, drop_remainder)
        self.collate_fn = None if collate_fn is None else checked_function("collate_fn", collate_fn)

    def _stage(self, items: Items, context: OperationContext) -> Items:
        collate = stack_leaves if self.collate_fn is None else self.collate_fn
        return batched(items, self.batch_size, self.drop_remainder, collate)

    def _result_count(self, count: int) -> int:
        return count // self.batch_size if self.drop_remainder else -(-count // self.batch_size)

    def _saved_text(self) -> str:
        return f"Batch({self.batch_size})"


class BatchMap(_Grouping):
    """Calls `function` on a list of `batch_size` records, and passes on its results one by one.

    The function returns as many records in the same order, or a mapping of columns of that length.
    """

    _holds_records = True

    def __init__(self, function: Callable[[list[Any]], Any], batch_size: int, *, drop_remainder: bool = False) -> None:
        super().__init__(batch_size, drop_remainder)
        self.function = checked_function("BatchMap's function", function)

    def _stage(self, items: Items, context: OperationContext) -> Items:
        return mapped_in_groups(items, context.start, self.batch_size, self.drop_remainder, self._apply)

    def _result_count(self, count: int) -> int:
        return count - count % self.batch_size if self.drop_remainder else count

    def _apply(self, records: list[Any]) -> list[Any]:
        count = len(records)
        result = as_records(self.function(records))
        if not (isinstance(result, Mapping) and result):
            return _rows(result, count, "result")
        columns = [_rows(column, count, f"column {key!r}") for key, column in result.items()]
        return [dict(zip(result, row, strict=True)) for row in zip(*columns, strict=True)]

    def _saved_text(self) -> str:
        return f"BatchMap({self.batch_size})"


def _rows(values: Any, count: int, name: str) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"BatchMap's {name} must hold one value for each record, not be one {type(values).__name__}.")
    rows = list(islice(values, count + 1))
    if len(rows) != count:
        raise ValueError(
            f"BatchMap's {name} has {'more' if len(rows) > count else len(rows)} rows for {count} records. "
            "To change their number, use FlatMap or Filter."
        )
    return rows
