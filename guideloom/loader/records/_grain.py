"""Grain's operations and samplers, recognised by what they have. Grain is not a dependency."""

import importlib
import operator
import re
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from guideloom._core import stack_leaves
from guideloom.loader.records._batch_operations import Batch
from guideloom.loader.records._map_operations import Filter, FlatMap, IndexMap, Map, RandomMap
from guideloom.loader.records._operation import Operation, OperationContext
from guideloom.loader.records._stages import ItemKey, Items
from guideloom.views import fingerprint_of

_KINDS: dict[str, Any] = {  # Our operation for an object with this method.
    "map": Map,
    "map_function": Map,
    "filter": Filter,
    "condition_function": Filter,
    "map_with_index": IndexMap,
    "random_map": RandomMap,
    "np_random_map": RandomMap,
    "random_map_function": RandomMap,
}


def as_operation(given: Any) -> Operation:
    """Return one of our operations as it is, and wrap one of Grain's."""
    if isinstance(given, Operation):
        return given
    if isinstance(given, type):
        raise TypeError(f"operations holds the class {given.__name__}. Give an instance of it.")
    for name, kind in _KINDS.items():
        if callable(function := getattr(given, name, None)):
            operation: Operation = kind(function)
            return operation
    if hasattr(given, "flat_map"):
        return FlatMap(given.flat_map, max_fan_out=getattr(given, "max_fan_out", sys.maxsize - 1))
    if hasattr(given, "batch_fn"):
        collate = given.batch_fn or partial(stack_leaves, number_lists=False)  # To Grain, every list is structure.
        return Batch(given.batch_size, drop_remainder=given.drop_remainder, collate_fn=collate)
    if callable(given) and "grain" in sys.modules:
        return _IteratorOperation(given)
    raise TypeError(f"operations holds {given!r}, which is no operation. Wrap a function in Map, Filter or the like.")


class _IteratorOperation(Operation):
    """A function from an iterator of Grain's records to another. What it holds is unknown, so it resumes by replay."""

    _holds_records = True
    _is_regular = False
    _is_random = True

    def __init__(self, function: Any) -> None:
        self._function = function

    @property
    def _group_size(self) -> None:
        return None

    def _stage(self, items: Items, context: OperationContext) -> Items:
        grain = importlib.import_module("grain.python")
        beginning, skip = context.start[:-1], context.start[-1]
        position = 0

        def records() -> Iterator[Any]:
            nonlocal position
            for value, item_key, _ in items:
                position = item_key[0]
                metadata = grain.RecordMetadata(position // context.shard_count, rng=context.generator(item_key))
                yield grain.Record(metadata, value)

        try:
            results = iter(self._function(records()))
        except (TypeError, AttributeError) as error:
            error.add_note("A bare function in operations gets an iterator. For a function of one record, use Map.")
            raise
        for done, record in islice(enumerate(results, 1), skip, None):
            yield record.data, (position, done), (*beginning, done)

    def _saved_text(self) -> str:
        return "IteratorOperation"


class GrainSampler:
    """A sampler gives a record's index, and perhaps its random numbers, for each position of all shards."""

    def __init__(self, sampler: Any) -> None:
        if not (hasattr(sampler, "__getitem__") and hasattr(sampler, "__len__")):
            raise TypeError(f"sampler must be a Grain sampler or a sequence of indices, not {type(sampler).__name__}.")
        self._sampler = sampler
        self.length = len(sampler)
        options = getattr(sampler, "_shard_options", None)
        self.shard = None if options is None else (options.shard_index, options.shard_count)

    def indices(self, positions: range) -> Iterator[int]:
        for position in positions:
            entry = self._sampler[position]
            yield operator.index(getattr(entry, "record_key", entry))

    def generator(self, item_key: ItemKey) -> np.random.Generator | None:
        generator: np.random.Generator | None = getattr(self._sampler[item_key[0]], "rng", None)
        return generator

    def describe(self) -> str:
        """Return what a state stores for the sampler."""
        if isinstance(self._sampler, list | tuple | np.ndarray):
            return f"{self.length} indices {fingerprint_of(self._sampler)}"
        return re.sub(" at 0x[0-9a-fA-F]+", "", repr(self._sampler))
