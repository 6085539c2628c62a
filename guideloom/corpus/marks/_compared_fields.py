"""Which fields `dedup` compares, in records of `DocumentFieldsFormat`. Other records are compared whole."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any, TypeAlias

import numpy as np

from guideloom._ingest.files import listed
from guideloom.corpus.jobs import JobDatasets
from guideloom.errors import SchemaError
from guideloom.storage.formats import content_fields, packed_content, unpacked_content
from guideloom.storage.reading import Part, read_part

ComparedBytes: TypeAlias = Callable[[Any], bytes]  # Takes a record's bytes, and returns the bytes that are compared.


def compared_bytes_for(datasets: JobDatasets, parts: Sequence[Part], fields: list[str] | None) -> ComparedBytes | None:
    """Check the argument `fields`. Return None if records are compared whole."""
    without_fields = [store.path for store in datasets.stores() if store.table.schema.format != "fields"]
    if without_fields and fields is not None:
        raise ValueError(
            f"fields is for records of DocumentFieldsFormat, which {without_fields[0]} does not hold. Leave it out."
        )
    if without_fields:
        return None
    if fields:
        for dataset, own_parts in groupby(parts, lambda part: part.dataset):
            _refuse_unknown_fields(datasets, dataset, own_parts, fields)
    return partial(_packed_fields, fields)


def _refuse_unknown_fields(datasets: JobDatasets, dataset: int, parts: Iterable[Part], fields: list[str]) -> None:
    """Read a dataset until each field has been seen. With a misspelt field, too little would be compared."""
    seen: dict[str, None] = {}
    with datasets.open(dataset) as source:
        for part in parts:
            for _, rows, edges in read_part(source, part, lambda _: None):
                for start, stop in pairwise(edges.tolist()):
                    seen |= dict.fromkeys(unpacked_content(rows[start:stop]))
                    if seen.keys() >= set(fields):
                        return
    path = datasets.specs[dataset].path
    unknown = [name for name in fields if name not in seen]
    raise SchemaError(f"No record of {path} has {listed(unknown)}. Its fields are {listed(seen)}. Correct --fields.")


def _packed_fields(fields: list[str] | None, data: Any) -> bytes:
    record = unpacked_content(data)
    if fields is not None and record.keys().isdisjoint(fields):
        raise SchemaError(f"A record has the fields {list(record)[:20]}, and none of {fields}. Name one that all have.")
    if fields is not None and (lacking := [name for name in fields if record.get(name) is None]):
        _refuse_lost_content(record, fields, lacking)
    return packed_content(record, fields or content_fields(record))


def _refuse_lost_content(record: dict[str, Any], fields: list[str], lacking: list[str]) -> None:
    """Refuse a record whose content has another name, such as png for jpg. Its label alone would make it a copy."""
    if any(isinstance(record.get(name), memoryview | np.ndarray) for name in fields):
        return
    sizes = {name: len(packed_content(record, [name])) for name in content_fields(record) if record[name] is not None}
    if sizes and (largest := max(sizes, key=sizes.__getitem__)) not in fields:
        raise SchemaError(
            f"A record has no {listed(lacking)} but has {largest!r}, which is not compared, so different records would "
            f"be marked as copies. Add {largest} to --fields, or name only fields that all records have."
        )
