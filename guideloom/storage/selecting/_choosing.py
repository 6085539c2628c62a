"""`where`, `take` and `group_by`. Each takes a storage's spec, and returns that spec with `chosen` replaced."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from guideloom._core import Ints, checked_indices
from guideloom._io import run
from guideloom.errors import SelectionError
from guideloom.storage._named_records import NamedRecord, indices_named
from guideloom.storage._spec import Chosen, StorageSpec
from guideloom.storage.shards.read import RecordSource
from guideloom.storage.shards.selections import list_records

_FEW = 4  # With more records than this, a 0 or a 1 for each record is surely meant as a mask.


def choose_where(spec: StorageSpec, condition: str) -> StorageSpec:
    """Choose the records that meet an SQL condition."""
    with spec.columns() as columns:
        from guideloom.storage.columns import where

        positions, missing = columns.reading(lambda: where(columns, condition))
        total = columns.source.num_records
        quoted = repr(condition[:300])
        lacking = f"{missing:,} of {total:,} records lack a value that {quoted} needs"
        if not len(positions):
            reason = f" ({lacking})" if missing else ""
            raise SelectionError(
                f"None of the {total:,} records of {spec.path} meets {quoted}{reason}. "
                "`guideloom inspect` shows what the columns hold."
            )
        if missing:
            warnings.warn(f"{lacking}, and are left out. IS NULL or coalesce in it decides for them.", stacklevel=3)
        return _choose(spec, columns.source, positions, f"where {condition}", missing)


def choose_numbered(spec: StorageSpec, records: Any) -> StorageSpec:
    """Choose records by their numbers, by a boolean for each record, or by hits or traces."""
    with spec.records_and_store() as (source, _):
        return _choose(spec, source, _positions(records, spec.path, source), "take")


def choose_groups(spec: StorageSpec, name: str) -> dict[Any, StorageSpec]:
    """Choose the records of each value of a column."""
    with spec.columns() as columns:
        from guideloom.storage.columns import group

        groups = columns.reading(lambda: group(columns, name))
        return {value: _choose(spec, columns.source, positions, f"{name} is {value!r}") for value, positions in groups}


def _choose(spec: StorageSpec, source: RecordSource, positions: Ints, step: str, missing: int = 0) -> StorageSpec:
    """Choose the records at some positions of the spec's open `source`. `step` says how, for people to read."""
    numbers = run(source.numbers(positions))
    records = run(list_records(source.shards, numbers))
    made_by = step if spec.chosen is None else f"{spec.chosen.made_by}, then {step}"
    return replace(spec, chosen=Chosen(records.facts, records, made_by, missing))


def _positions(records: Any, path: str, source: RecordSource) -> Ints:
    count = source.num_records
    if isinstance(records, slice):
        records = range(count)[records]
    if np.ma.is_masked(records):
        raise ValueError("records has missing values. Decide for them, as with records.filled(False).")
    array = np.asarray(records if hasattr(records, "__len__") and not isinstance(records, set) else _listed(records))
    if array.ndim != 1:
        raise TypeError(f"records must be a flat list of numbers or booleans, not an array of shape {array.shape}.")
    if array.dtype == object and len(array) and all(isinstance(each, NamedRecord) for each in array):
        return indices_named(array.tolist(), path, source)
    if array.dtype == bool and len(array) != count:
        raise ValueError(f"A mask needs a boolean for each of the {count:,} records, but this has {len(array):,}.")
    if array.dtype.kind in "iu" and len(array) == count > _FEW and 0 <= array.min() <= array.max() <= 1:
        raise ValueError(
            f"records has a 0 or a 1 for each of the {count:,} records, so it would choose only the first two. For a "
            "mask, give booleans, as with records == 1. To repeat those two, call take([0, 1]).take(records)."
        )
    positions = array.nonzero()[0] if array.dtype == bool else checked_indices(array, count, negative=True)
    if not len(positions):
        raise SelectionError("records chooses none, and a selection cannot be empty.")
    return positions


def _listed(records: Any) -> list[Any]:
    if not isinstance(records, Iterable):
        raise TypeError(f"records must be a list of numbers, not {records!r}. For the first n, give range(n).")
    return sorted(records) if isinstance(records, set) else list(records)
