"""From what a user gives as `exclude` to the numbers of records in one dataset."""

import warnings
from collections.abc import Set
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from guideloom._core import checked_indices, distinct
from guideloom._io import run
from guideloom.errors import SelectionError
from guideloom.storage import Selection, Storage, spec_of
from guideloom.views._view import View
from guideloom.views.mix._amendment import Exclusion
from guideloom.views.mix._sources import MixSource, innermost, is_mapped
from guideloom.views.tokens import CausalLMDataset, PackedDataset


class SavedNumbers(NamedTuple):
    """Record numbers as a saved recipe holds them: with the fingerprint of the dataset that they count in."""

    fingerprint: str
    records: Any
    is_mask: bool = False


def excludable_storage(name: str, view: View[Any]) -> Storage[Any, Any]:
    """Return the storage under a view, and refuse a view whose records cannot be excluded."""
    inner = innermost(view)
    if not isinstance(inner, CausalLMDataset | PackedDataset):
        raise ValueError(
            f"Records can be excluded from a CausalLMDataset or a PackedDataset, but source {name!r} has a "
            f"{type(inner).__name__}. Give it the weight 0, and add a source over a selection, with "
            "allow_repeats=True."
        )
    return inner.storage


def exclusion_of(name: str, source: MixSource, given: Any) -> Exclusion:
    """Find the records that `exclude[name]` stands for."""
    storages = [excludable_storage(name, part) for part in source.parts]
    if any(map(is_mapped, source.parts)):
        warnings.warn(
            f"The map on source {name!r} will see the excluded records as padding. It must keep their labels at -100.",
            stacklevel=4,
        )
    if isinstance(given, Selection):
        return _selected(name, storages, given)
    return _numbered(name, storages[0], given)


def _selected(name: str, storages: list[Storage[Any, Any]], selection: Selection[Any]) -> Exclusion:
    with closing(spec_of(selection).open_records()) as chosen:
        dataset = chosen.shards.table.fingerprint
        records = run(chosen.chosen())
    assert records is not None
    likeliest_first = sorted(storages, key=lambda storage: storage.storage_dir != selection.storage_dir)
    for storage in likeliest_first:
        with closing(spec_of(storage).open_shards()) as shards:
            if shards.table.fingerprint == dataset:
                return Exclusion(distinct(records), dataset, selection=selection)
    raise ValueError(f"exclude[{name!r}] is a selection of {selection.storage_dir}, which that source does not read.")


def _numbered(name: str, storage: Storage[Any, Any], given: Any) -> Exclusion:
    with closing(spec_of(storage).open_shards()) as shards:
        dataset = shards.table.fingerprint
        count = shards.num_records
    if isinstance(given, SavedNumbers):
        if given.fingerprint != dataset:
            raise SelectionError(
                f"{storage.storage_dir} has changed since the records of exclude[{name!r}] were numbered, so the "
                "numbers may mean other records. Find the records again, and give their numbers as a plain list."
            )
        return Exclusion(distinct(checked_indices(given.records, count)), dataset, given.is_mask)
    if isinstance(given, str | Storage):
        raise TypeError(
            f"exclude[{name!r}] must be record numbers, or a selection of the source's own data that is no copy, "
            "such as storage.where(...)."
        )
    if isinstance(given, np.ndarray) and given.dtype == bool:
        if given.shape != (count,):
            raise ValueError(
                f"exclude[{name!r}] has {given.size:,} booleans, but {storage.storage_dir} has {count:,} records. For "
                "a mask over a selection, give selection.take(mask)."
            )
        return Exclusion(given.nonzero()[0], dataset, is_mask=True)
    numbers = sorted(given) if isinstance(given, Set) else given
    return Exclusion(distinct(checked_indices(numbers, count)), dataset)
