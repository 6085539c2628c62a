"""Operations on one record at a time. Their methods have Grain's names, and work without a loader too."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np

from guideloom._core import checked_function, rebuild
from guideloom.loader.records._operation import Operation, OperationContext, checked_count
from guideloom.loader.records._stages import Items, expanded


class RecordTransform(Operation):
    """An operation that is a plain function of a record."""

    function: Callable[[Any], Any]

    def map(self, record: Any) -> Any:
        """Transform one record."""
        return self.function(record)

    def __call__(self, record: Any) -> Any:
        return self.map(record)

    def _stage(self, items: Items, context: OperationContext) -> Items:
        # A generator and not `map`: a StopIteration from the function must be an error, not the end of the data.
        return ((self.map(value), item_key, state) for value, item_key, state in items)


class Map(RecordTransform):
    """Replaces each record with `function(record)`."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = checked_function("Map's function", function)


class MapFields(RecordTransform):
    """Applies a function to each named top-level field, in a shallow copy of the record."""

    def __init__(self, functions: Mapping[Any, Callable[[Any], Any]]) -> None:
        if not isinstance(functions, Mapping):
            raise TypeError(f"MapFields needs a dict from field names to functions, not {functions!r}.")
        self.functions = {key: checked_function(f"MapFields' entry {key!r}", each) for key, each in functions.items()}

    def map(self, record: Any) -> dict[Any, Any]:
        result = dict(checked_mapping("MapFields", record))
        for key, function in self.functions.items():
            if key not in result:
                raise missing_field("MapFields", key, record)
            result[key] = function(result[key])
        return result


class Compose(RecordTransform):
    """Applies functions and map transforms, ours or Grain's, from left to right."""

    def __init__(self, *functions: Any) -> None:
        for function in functions:
            if not (callable(function) or callable(getattr(function, "map", None))):
                raise TypeError(
                    f"Compose chains functions and map transforms, not {type(function).__name__}. "
                    "List other operations in the loader's operations."
                )
        self.functions = tuple(getattr(function, "map", function) for function in functions)

    def map(self, record: Any) -> Any:
        for function in self.functions:
            record = function(record)
        return record


class ApplyTemplate(RecordTransform):
    """Fills in a template from a record's fields, and adds the result to a copy of the record under `return_key`.

    The template is a string for `str.format_map`, or dicts, lists and tuples that hold such strings. Keys and other
    values stay as they are. `format_fn` is applied to the whole result.
    """

    def __init__(
        self, template: Any, *, format_fn: Callable[[Any], Any] | None = None, return_key: str = "template"
    ) -> None:
        if not isinstance(return_key, str):
            raise TypeError(f"return_key must be a string, not {return_key!r}.")
        self.template, self.return_key = template, return_key
        self.format_fn = None if format_fn is None else checked_function("format_fn", format_fn)

    def map(self, record: Any) -> dict[Any, Any]:
        result = _filled(self.template, checked_mapping("ApplyTemplate", record))
        return {**record, self.return_key: result if self.format_fn is None else self.format_fn(result)}


def _filled(template: Any, record: Mapping[Any, Any]) -> Any:
    if isinstance(template, Mapping):
        return {key: _filled(value, record) for key, value in template.items()}
    if isinstance(template, list | tuple):
        values = [_filled(value, record) for value in template]
        return rebuild(template, values) if isinstance(template, tuple) else values
    try:
        return template.format_map(record) if isinstance(template, str) else template
    except KeyError as error:
        raise missing_field("ApplyTemplate", error.args[0], record) from None


class Filter(Operation):
    """Keeps the records for which `function(record)` is true."""

    _is_regular = False

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = checked_function("Filter's function", function)

    def filter(self, record: Any) -> bool:
        """Say whether one record is kept."""
        return bool(self.function(record))

    def _stage(self, items: Items, context: OperationContext) -> Items:
        return (item for item in items if self.function(item[0]))

    def _saved_text(self) -> str:
        return "Filter"


class IndexMap(Operation):
    """Replaces each record with `function(index, record)`.

    The index counts this shard's source records as they are read, on through all epochs. It is not the record's place
    in the source. A batch or pack has the index of its last record.
    """

    def __init__(self, function: Callable[[int, Any], Any]) -> None:
        self.function = checked_function("IndexMap's function", function)

    def map_with_index(self, index: int, record: Any) -> Any:
        """Transform one record."""
        return self.function(index, record)

    def _stage(self, items: Items, context: OperationContext) -> Items:
        shards = context.shard_count
        return ((self.function(item_key[0] // shards, value), item_key, state) for value, item_key, state in items)


class RandomMap(Operation):
    """Replaces each record with `function(record, rng)`.

    The NumPy generator follows from the loader's seed and the record's position, so it is new in every epoch, and the
    same under any number of workers and after a restore.
    """

    _is_random = True

    def __init__(self, function: Callable[[Any, np.random.Generator], Any]) -> None:
        self.function = checked_function("RandomMap's function", function)

    def random_map(self, record: Any, rng: np.random.Generator) -> Any:
        """Transform one record."""
        return self.function(record, rng)

    def _stage(self, items: Items, context: OperationContext) -> Items:
        return (
            (self.function(value, context.generator(item_key)), item_key, state) for value, item_key, state in items
        )

    def _saved_text(self) -> str:
        return "RandomMap"


class FlatMap(Operation):
    """Replaces each record with the records that `function(record)` returns or yields: none, or up to `max_fan_out`."""

    _holds_records = True
    _is_regular = False

    def __init__(self, function: Callable[[Any], Iterable[Any]], *, max_fan_out: int) -> None:
        self.function = checked_function("FlatMap's function", function)
        self.max_fan_out = checked_count("max_fan_out", max_fan_out)

    def flat_map(self, record: Any) -> list[Any]:
        """Expand one record."""
        result = self.function(record)
        if isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable):
            raise TypeError(f"FlatMap's function must return a list of records, not one {type(result).__name__}.")
        records = list(islice(result, self.max_fan_out + 1))
        if len(records) > self.max_fan_out:
            raise ValueError(f"FlatMap's function gave more than {self.max_fan_out:,} records. Raise max_fan_out.")
        return records

    def _stage(self, items: Items, context: OperationContext) -> Items:
        return expanded(items, context.start, self.flat_map)

    def _saved_text(self) -> str:
        return "FlatMap"


def checked_mapping(operation: str, record: Any) -> Mapping[Any, Any]:
    if type(record) is not dict and not isinstance(record, Mapping):
        raise TypeError(f"{operation} needs records that are mappings, not {type(record).__name__}. Map them to dicts.")
    return record


def missing_field(operation: str, key: Any, record: Mapping[Any, Any]) -> KeyError:
    return KeyError(f"{operation} needs the field {key!r}, but a record has only {list(record)}.")
