"""`dedup`: marking exact copies, in three steps.

1. "hashes": workers hash every record.
2. "pairs": DuckDB pairs each record with the first record that has its hash. Pairs number the records through all the
   datasets.
3. "marks": workers compare each pair byte for byte, so a hash alone never marks anything.
"""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from guideloom._core import Ints, ProgressArgument, cut_evenly, require, running_total, shown
from guideloom._io import Buffers, run
from guideloom.corpus.jobs import Advance, RunnerOptions, whole_dataset
from guideloom.corpus.marks._compared_fields import ComparedBytes, compared_bytes_for
from guideloom.corpus.marks._mark_report import MarkExample, MarkReport, Place
from guideloom.corpus.marks._marking import MARKS, Marking
from guideloom.errors import SchemaError
from guideloom.storage import Storage
from guideloom.storage.columns import DEDUP, ColumnStore, DedupRun, compared, seen_from
from guideloom.storage.reading import Part, read_part
from guideloom.storage.shards import describe_dtype
from guideloom.storage.shards.read import RecordSource

_HASHES = "hashes"
_PAIRS = "pairs"
_BYTES_COMPARED_AT_ONCE = 2**22


def dedup(
    datasets: Any,
    *,
    column: str = "duplicate",
    fields: str | Iterable[str] | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: ProgressArgument = None,
) -> list[MarkReport]:
    """Write a column that is true for every exact copy of a record but the first. Return a report for each dataset.

    The marks are stale once their dataset, or a dataset that came before it, has changed.
    Run again after an interruption, it goes on where it stopped. This needs the extra `select`.

    Args:
        datasets: A path or a storage, or a list of them with one tokenizer. The earliest copy counts as the first.
        column: The column's name.
        fields: For records of `DocumentFieldsFormat`, the fields to compare. By default, all but a record's names.
        overwrite: Whether a column that other work made may be replaced.
        workers: As for `build`.
        executor: As for `build`.
        scheduler: As for `build`.
        storage_options: Passed to fsspec, for datasets that are given as URLs.
        progress: As for `build`. The bytes are counted as they are hashed, and again as copies are compared.
    """
    is_one = isinstance(datasets, str | os.PathLike | Storage) or not isinstance(datasets, Iterable)
    specs = [whole_dataset(dataset, storage_options) for dataset in ([datasets] if is_one else datasets)]
    runner_options = RunnerOptions(workers, executor, scheduler)
    require("duckdb", "select")
    if isinstance(fields, str):
        fields = [name.strip() for name in fields.split(",")]
    field_names = None if fields is None else sorted(fields)
    with shown(progress, "Finding copies") as progress:
        marking = Marking(specs, column, DEDUP, field_names, overwrite)
        _check_comparable(marking.datasets.stores())
        parts = marking.datasets.parts()
        compared_bytes = compared_bytes_for(marking.datasets, parts, field_names)
        unfinished = partial(marking.results.unfinished, parts=parts)
        with marking.running(runner_options) as runner:
            runner.run(partial(_hash_records, marking, compared_bytes), unfinished(_HASHES), progress)
            if unfinished(_PAIRS):
                _pair_equal_hashes(marking, parts)
            runner.run(partial(_compare_pairs, marking, compared_bytes), unfinished(MARKS), progress)
            return marking.finish(parts, partial(_example, marking), _dedup_runs(marking))


def _check_comparable(stores: Sequence[ColumnStore]) -> None:
    if not stores:
        raise ValueError("datasets is empty. Name at least one.")
    first = stores[0].table.schema
    homes = set()
    tokenizers = set()
    for store in stores:
        folder = store.home.location
        home = folder.path if folder.is_url else os.path.realpath(folder.path)
        if home in homes:
            raise ValueError(f"{store.path} is given twice, or shares its columns' folder. Name each dataset once.")
        homes.add(home)
        schema = store.table.schema
        tokenizer = schema.attributes.get("tokenizer")
        if isinstance(tokenizer, dict):
            tokenizers.add((tokenizer.get("fingerprint"), tokenizer.get("eos_id")))
        if len(tokenizers) > 1 or _without_field_name(schema.dtype) != _without_field_name(first.dtype):
            raise SchemaError(
                f"{store.path} holds {schema}, but {stores[0].path} holds {first}. Copies can be found only among "
                "data of one dtype and one tokenizer."
            )


def _without_field_name(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A lone field has the same bytes, whatever its name."""
    return dtype[0] if len(dtype.names or ()) == 1 else dtype


def _hash_records(
    marking: Marking, compared_bytes: ComparedBytes | None, part: Part, advance: Advance, threads: int | None
) -> None:
    hashes = []
    with marking.datasets.open(part.dataset) as source:
        for _, rows, edges in read_part(source, part, advance):
            records = map(io.BytesIO(rows).read, (np.diff(edges) * rows.itemsize).tolist())  # Quicker than slices.
            contents = map(compared_bytes, records) if compared_bytes else records
            hashes.append(b"".join(map(xxh3_128_digest, contents)))
    marking.results.save(_HASHES, part, np.frombuffer(b"".join(hashes), "<i8"))


def _pair_equal_hashes(marking: Marking, parts: Sequence[Part]) -> None:
    """Save, for each part, the records whose hash came before, each with the first record that had that hash."""
    from guideloom.storage.columns import Database, table_of

    def hashes_of(part: Part) -> Any:
        high, low = marking.results.load(_HASHES, part, row_width=2).T
        records = marking.datasets.first_record[part.dataset] + part.first + np.arange(len(high))
        return table_of({"high": high, "low": low, "record": records, "part": np.full_like(high, part.number)})

    with Database() as database:
        database.register("hashes", hashes_of(parts[0]).schema, lambda: map(hashes_of, parts))
        database.rows("""
            CREATE TEMP TABLE pairs AS
            SELECT part, record, first FROM hashes JOIN (
                SELECT high, low, min(record) AS first FROM hashes GROUP BY ALL HAVING count(*) > 1
            ) USING (high, low) WHERE record > first
        """)
        counts = dict(database.rows("SELECT part, count(*) FROM pairs GROUP BY part"))
        sizes = [counts.get(part.number, 0) for part in parts]
        tables = database.tables("SELECT record, first FROM pairs ORDER BY record", sizes)
        for part, pairs in zip(parts, tables, strict=True):
            marking.results.save(_PAIRS, part, np.stack([column.to_numpy() for column in pairs.columns], axis=1))


def _compare_pairs(
    marking: Marking, compared_bytes: ComparedBytes | None, part: Part, advance: Advance, threads: int | None
) -> None:
    first_record = marking.datasets.first_record
    copies, originals = marking.results.load(_PAIRS, part, row_width=2).T
    copies = copies - first_record[part.dataset]
    dataset_of_original = first_record.searchsorted(originals, "right") - 1
    lengths = np.zeros_like(copies)
    is_equal = np.zeros(len(copies), bool)
    for dataset in np.unique(dataset_of_original).tolist():
        pairs = dataset_of_original == dataset
        with marking.datasets.open(part.dataset) as source, marking.datasets.open(dataset) as other:
            lengths[pairs] = run(source.records(copies[pairs])).lengths
            in_other = originals[pairs] - first_record[dataset]
            is_equal[pairs] = _are_equal(source, copies[pairs], lengths[pairs], other, in_other, compared_bytes)
    marking.save_marks(part, np.stack([copies, lengths, originals], axis=1)[is_equal])


def _are_equal(
    source: RecordSource,
    copies: Ints,
    lengths: Ints,
    other: RecordSource,
    originals: Ints,
    compared_bytes: ComparedBytes | None,
) -> NDArray[np.bool_]:
    """Compare records of `source`, which have these lengths, with records of `other`."""
    if compared_bytes:  # Equal contents may have names of other lengths.
        candidates = np.arange(len(copies))
    else:
        candidates = np.flatnonzero(lengths == run(other.records(originals)).lengths)
    is_equal = np.zeros(len(copies), bool)
    edges = running_total(lengths[candidates] * source.shards.dtype.itemsize)
    for start, stop in pairwise(cut_evenly(edges, _BYTES_COMPARED_AT_ONCE).tolist()):
        batch = candidates[start:stop]
        copy_rows = _read_rows(source, copies[batch])
        original_rows = _read_rows(other, originals[batch])
        if compared_bytes:
            pairs = zip(copy_rows.views(), original_rows.views(), strict=True)
            is_equal[batch] = [compared_bytes(copy) == compared_bytes(original) for copy, original in pairs]
        else:
            differing_bytes = edges[start] + np.flatnonzero(copy_rows.joined() != original_rows.joined())
            is_equal[batch] = True
            is_equal[candidates[edges.searchsorted(differing_bytes, "right") - 1]] = False
    return is_equal


def _read_rows(source: RecordSource, records: Ints) -> Buffers:
    return run(source.shards.rows.read_runs(run(source.records(records))))


def _example(marking: Marking, document: Place, original: int) -> MarkExample:
    first_record = marking.datasets.first_record
    dataset = int(first_record.searchsorted(original, "right")) - 1
    return MarkExample(document, marking.place(dataset, original - int(first_record[dataset])))


def _dedup_runs(marking: Marking) -> list[DedupRun]:
    """Say, for each dataset, which earlier datasets its marks depend on."""
    stores = marking.datasets.stores()
    earlier = []
    for spec, store in zip(marking.datasets.specs[:-1], stores, strict=False):
        # Another tool's files must be opened again with just the dtype that the user gave, if any.
        dtype = spec.dtype if spec.is_foreign or spec.dtype is not None else store.table.schema.dtype
        described = None if dtype is None else describe_dtype(dtype)
        earlier.append((compared(store.location, store.table.layout, described), store.location))
    return [
        DedupRun(marking.job_id, [seen_from(other, place, store.location) for other, place in earlier[:dataset]])
        for dataset, store in enumerate(stores)
    ]
