"""`storage.describe()`: measuring a dataset without decoding it. Large data is sampled, so the time is bounded."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from guideloom._core import Ints
from guideloom._io import run
from guideloom.errors import ColumnError, GuideLoomError, MissingExtraError, ShardCorruptError
from guideloom.storage._open_shards import open_at
from guideloom.storage._spec import StorageSpec
from guideloom.storage.columns import ColumnStore
from guideloom.storage.looking._summary import (
    ColumnSummary,
    LearnedSummary,
    LengthBucket,
    LengthSummary,
    SelectionSummary,
    StorageSummary,
    ValidationSummary,
)
from guideloom.storage.shards import MANIFEST, VALIDATION, Location
from guideloom.storage.shards.read import AllRecords, RecordSource

_MOST_RECORDS = 2**24  # With more records than this, the histogram is of evenly spaced runs of records.
_RECORDS_IN_A_RUN = 2**16
_MOST_MASK_RUNS = 256  # With more runs of rows than this, learned tokens are counted in evenly spaced runs.
_ROWS_IN_A_RUN = 2**16
_POWERS_OF_TWO = 2 ** np.arange(63)


def describe_storage(spec: StorageSpec) -> StorageSummary:
    """Measure a storage. Lost checksums files are reported and not raised, since the data is whole without them."""
    try:
        return _measure(spec, [])
    except ShardCorruptError:
        missing = _missing_checksums(spec)
        if not missing:
            raise
    return _measure(replace(spec, check=False), missing)


def _missing_checksums(spec: StorageSpec) -> list[str]:
    with closing(spec.open_shards()) as shards:
        names = [shard.name("checksums") for shard in shards.table.listed if "checksums" in shard.files]
    backend = spec.location.backend(None)
    missing = []
    for path in map(spec.location.directory().file, names):
        try:
            backend.size(path)
        except FileNotFoundError:
            missing.append(path)
    return missing


def _measure(spec: StorageSpec, missing_checksums: list[str]) -> StorageSummary:
    with closing(spec.open_records()) as source:
        shards = source.shards
        table = shards.table
        attributes = dict(table.schema.attributes)
        tokenizer = attributes.pop("tokenizer") if isinstance(attributes.get("tokenizer"), dict) else None
        fields = {name: _field_type(shards.dtype[name]) for name in shards.dtype.names or ()}
        checksums = table.parts.get("checksums")
        listed_checksums = int(np.count_nonzero(checksums.sizes)) if checksums else 0
        path, selection = spec.path, None
        if chosen := spec.chosen:
            selection = SelectionSummary(spec.path, shards.num_records, shards.num_rows, chosen.made_by)
            if isinstance(chosen.records, Location):
                path = chosen.records.path
        return StorageSummary(
            path=path,
            layout=table.layout,
            kind=table.schema.kind,
            format=table.schema.format,
            dtype=None if table.schema.kind == "documents" else fields or str(shards.dtype),
            tokenizer=tokenizer,
            attributes=attributes,
            shards=len(table.rows),
            shards_with_checksums=listed_checksums - len(missing_checksums),
            documents=source.num_records if table.has_boundaries else None,
            rows=source.num_rows,
            learned=_learned(source) if "loss_mask" in fields and source.num_rows else None,
            bytes=sum(int(part.sizes.sum()) for part in table.parts.values()),
            provenance="origins" in table.parts,
            fingerprint=source.fingerprint,
            lengths=_lengths(source) if table.has_boundaries and source.num_records else None,
            selection=selection,
            columns=_columns(source, spec.column_store(table)),
            missing_checksums=missing_checksums,
            validation=_validation(spec.location) if table.layout == "guideloom" and not selection else None,
        )


def _field_type(field: np.dtype[Any]) -> str:
    return f"{field.base} {field.shape}" if field.shape else str(field)


def _validation(dataset: Location) -> ValidationSummary | None:
    location = dataset.child(VALIDATION)
    with suppress(GuideLoomError, OSError):
        if location.directory().read(MANIFEST) is not None:
            with closing(open_at(location, None, None)) as shards:
                return ValidationSummary(location.path, shards.num_records, shards.num_rows)
    return None


def _learned(source: RecordSource) -> LearnedSummary:
    starts = range(0, source.num_rows, _ROWS_IN_A_RUN)
    measured = learned = 0
    for start in starts[:: -(-len(starts) // _MOST_MASK_RUNS)]:
        length = min(_ROWS_IN_A_RUN, source.num_rows - start)
        extents = run(source.extents(np.array([start]), length))
        mask = run(source.shards.rows.read(extents)).joined(source.shards.dtype)["loss_mask"]
        measured += length
        learned += int(np.count_nonzero(mask.reshape(length, -1).any(axis=1)))
    return LearnedSummary(learned * source.num_rows // measured, learned / measured, measured)


def _sampled_lengths(source: RecordSource) -> Iterator[Ints]:
    stride = -(-source.num_records // _MOST_RECORDS)
    if not isinstance(source, AllRecords):
        for first in range(0, source.num_records, _RECORDS_IN_A_RUN * stride):
            yield run(source.records(np.arange(first, min(first + _RECORDS_IN_A_RUN, source.num_records)))).lengths
        return
    counts = source.shards.table.records.tolist()
    runs = [(shard, first) for shard, count in enumerate(counts) for first in range(0, count, _RECORDS_IN_A_RUN)]
    for shard, first in runs[::stride]:
        yield np.diff(run(source.shards.record_offsets(shard, first, min(_RECORDS_IN_A_RUN, counts[shard] - first))))


def _lengths(source: RecordSource) -> LengthSummary:
    counts = np.zeros(64, np.int64)  # By the number of bits in a length.
    extremes = []
    for lengths in _sampled_lengths(source):
        counts += np.bincount(_POWERS_OF_TWO.searchsorted(lengths, "right"), minlength=64)
        extremes += [int(lengths.min()), int(lengths.max())]
    used = range(min(extremes).bit_length(), max(extremes).bit_length() + 1)
    histogram = [LengthBucket(2**bits // 2, 2**bits - 1, int(counts[bits])) for bits in used]
    mean = source.num_rows / source.num_records
    return LengthSummary(int(counts.sum()), min(extremes), mean, max(extremes), histogram)


def _columns(source: RecordSource, store: ColumnStore) -> list[ColumnSummary]:
    listed = [ColumnSummary(column.name, column.type) for column in store.columns()]
    try:
        return list(_with_values(listed, source, store)) if listed else []
    except MissingExtraError as error:
        return [replace(column, problem=str(error)) for column in listed]


def _with_values(listed: list[ColumnSummary], source: RecordSource, store: ColumnStore) -> Iterator[ColumnSummary]:
    from guideloom.storage.columns import Database, RecordColumns, summarize

    columns = RecordColumns(source, store)
    with Database() as database:
        for column in listed:
            try:
                yield replace(column, **columns.reading(partial(summarize, database, columns, column.name)))
            except (ColumnError, ShardCorruptError) as error:
                yield replace(column, problem=str(error))
