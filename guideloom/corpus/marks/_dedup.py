"""`dedup`: marking exact copies.

Workers hash every record. DuckDB pairs each record with the first that has its hash. Workers then compare each pair
byte for byte, so a hash alone never marks anything. Pairs number the records through all the datasets.
"""

import io
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import groupby, pairwise
from typing import Any, TypeAlias

import numpy as np
from xxhash import xxh3_128_digest

from guideloom._core import Ints, Progress, cut_evenly, require, running_total
from guideloom._ingest.files import listed
from guideloom._io import Buffers, run
from guideloom.corpus.marks._marking import MarkExample, Marking, MarkReport, Place, storage_to_mark
from guideloom.errors import SchemaError
from guideloom.storage import Part, read_part
from guideloom.storage import columns as _columns
from guideloom.storage.columns import DEDUP
from guideloom.storage.formats import content_fields, packed, unpacked
from guideloom.storage.shards import RecordSource

_COMPARED_BYTES = 2**22

Content: TypeAlias = Callable[[Any], bytes] | None  # Gives what is compared of a record's bytes, unless that is all.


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
    progress: Progress | None = None,
) -> list[MarkReport]:
    """Write a column that is true for every exact copy of a record but the first. Return a report for each dataset.

    The marks are stale once their dataset, or one that came before it, has changed.
    Run again after an interruption, it goes on where it stopped. This needs the extra `select`.

    Args:
        datasets: A path or a storage, or a list of them with one tokenizer. The earliest copy counts as the first.
        column: The column's name.
        fields: For records of `DocumentFieldsFormat`, those to compare. By default, all but a record's names.
        overwrite: Whether a column that other work made may be replaced.
        workers: As for `build`.
        executor: As for `build`.
        scheduler: As for `build`.
        storage_options: Passed to fsspec, for datasets that are given as URLs.
        progress: Is called with the bytes done and their total: as they are hashed, and again as copies are compared.
    """
    is_one = isinstance(datasets, str | os.PathLike) or not isinstance(datasets, Iterable)
    storages = [storage_to_mark(dataset, storage_options) for dataset in ([datasets] if is_one else datasets)]
    require("duckdb", "select")
    if isinstance(fields, str):
        fields = [name.strip() for name in fields.split(",")]
    names = None if fields is None else sorted(fields)
    marking = Marking(storages, column, DEDUP, names, overwrite)
    _check_comparable(marking)
    content = _content_for(marking, names)
    parts = marking.parts()
    if names:
        for dataset, own in groupby(parts, lambda part: part.dataset):
            _refuse_unknown_fields(marking, dataset, own, names)

    def example(document: Place, first: Ints) -> MarkExample:
        dataset = int(marking.first_record.searchsorted(first[0], "right")) - 1
        return MarkExample(document, marking.place(dataset, int(first[0] - marking.first_record[dataset])))

    with marking.running(workers, executor, scheduler) as runner:
        runner.run(partial(_hash, marking, content), marking.waiting("hashes", parts), progress)
        if marking.waiting("pairs", parts):
            _pair(marking, parts)
        runner.run(partial(_confirm, marking, content), marking.waiting("marks", parts), progress)
        return marking.finish(parts, 3, example)


def _check_comparable(marking: Marking) -> None:
    stores, homes, tokenizers = marking.stores(), set(), {}
    if not stores:
        raise ValueError("datasets is empty. Name at least one.")
    for store in stores:
        folder = store.home.location
        home = folder.path if folder.is_url else os.path.realpath(folder.path)
        if home in homes:
            raise ValueError(f"{store.path} is given twice, or shares its columns' folder. Name each dataset once.")
        homes.add(home)
        schema, first = store.table.schema, stores[0].table.schema
        if isinstance(tokenizer := schema.attributes.get("tokenizer"), dict):
            tokenizers[tokenizer.get("fingerprint"), tokenizer.get("eos_id")] = store.path
        if len(tokenizers) > 1 or _plain(schema.dtype) != _plain(first.dtype):
            raise SchemaError(
                f"{store.path} holds {schema}, but {stores[0].path} holds {first}. Copies can be found only among "
                "data of one dtype and one tokenizer."
            )


def _plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A lone field has the same bytes, whatever its name."""
    return dtype[0] if len(dtype.names or ()) == 1 else dtype


def _content_for(marking: Marking, fields: list[str] | None) -> Content:
    others = [store.path for store in marking.stores() if store.table.schema.format != "fields"]
    if others and fields is not None:
        raise ValueError(
            f"fields is for records of DocumentFieldsFormat, which {others[0]} does not hold. Leave it out."
        )
    return None if others else partial(_fields_of, fields)


def _refuse_unknown_fields(marking: Marking, dataset: int, parts: Iterable[Part], fields: list[str]) -> None:
    """Read a dataset until each field has been seen. With a misspelt one, too little would be compared."""
    seen: dict[str, None] = {}
    with marking.open(dataset) as source:
        for part in parts:
            for _, rows, edges in read_part(source, part, lambda _: None):
                for start, stop in pairwise(edges.tolist()):
                    seen |= dict.fromkeys(unpacked(rows[start:stop]))
                    if seen.keys() >= set(fields):
                        return
    path, unknown = marking.storages[dataset].storage_dir, [name for name in fields if name not in seen]
    raise SchemaError(f"No record of {path} has {listed(unknown)}. Its fields are {listed(seen)}. Correct --fields.")


def _fields_of(fields: list[str] | None, data: Any) -> bytes:
    record = unpacked(data)
    if fields is not None and record.keys().isdisjoint(fields):
        raise SchemaError(f"A record has the fields {list(record)[:20]}, and none of {fields}. Name one that all have.")
    if fields is not None and (lacking := [name for name in fields if record.get(name) is None]):
        _refuse_lost_content(record, fields, lacking)
    return packed(record, fields or content_fields(record))


def _refuse_lost_content(record: dict[str, Any], fields: list[str], lacking: list[str]) -> None:
    """Refuse a record whose content has another name, such as png for jpg. Its label alone would make it a copy."""
    if any(isinstance(record.get(name), memoryview | np.ndarray) for name in fields):
        return
    sizes = {name: len(packed(record, [name])) for name in content_fields(record) if record[name] is not None}
    if sizes and (largest := max(sizes, key=sizes.__getitem__)) not in fields:
        raise SchemaError(
            f"A record has no {listed(lacking)} but has {largest!r}, which is not compared, so different records would "
            f"be marked as copies. Add {largest} to --fields, or name only fields that all records have."
        )


def _hash(marking: Marking, content: Content, part: Part, advance: Callable[[int], None], threads: int | None) -> None:
    hashes = []
    with marking.open(part.dataset) as source:
        for _, rows, edges in read_part(source, part, advance):
            records = map(io.BytesIO(rows).read, (np.diff(edges) * rows.itemsize).tolist())  # Quicker than slices.
            hashes.append(b"".join(map(xxh3_128_digest, map(content, records) if content else records)))
    marking.save("hashes", part, np.frombuffer(b"".join(hashes), "<i8"))


def _pair(marking: Marking, parts: Sequence[Part]) -> None:
    """Note, for each part, the records whose hash came before, each with the first record that had it."""
    starts = np.array([marking.first_record[part.dataset] + part.first for part in parts])

    def table(part: Part) -> Any:
        high, low = marking.load("hashes", part, 2).T
        records, number = starts[part.number] + np.arange(len(high)), np.full_like(high, part.number)
        return _columns.table_of({"high": high, "low": low, "record": records, "part": number})

    with _columns.Database() as database:
        database.register("hashes", table(parts[0]).schema, lambda: map(table, parts))
        database.rows("""
            CREATE TEMP TABLE pairs AS
            SELECT part, record, first FROM hashes JOIN (
                SELECT high, low, min(record) AS first FROM hashes GROUP BY ALL HAVING count(*) > 1
            ) USING (high, low) WHERE record > first
        """)
        counts = dict(database.rows("SELECT part, count(*) FROM pairs GROUP BY part"))
        sizes = [counts.get(part.number, 0) for part in parts]
        found = database.tables("SELECT record, first FROM pairs ORDER BY record", sizes)
        for part, pairs in zip(parts, found, strict=True):
            marking.save("pairs", part, np.stack([column.to_numpy() for column in pairs.columns], axis=1))


def _confirm(
    marking: Marking, content: Content, part: Part, advance: Callable[[int], None], threads: int | None
) -> None:
    records, firsts = marking.load("pairs", part, 2).T
    records, datasets = (
        records - marking.first_record[part.dataset],
        marking.first_record.searchsorted(firsts, "right") - 1,
    )
    lengths, is_equal = np.zeros_like(records), np.zeros(len(records), bool)
    for dataset in np.unique(datasets).tolist():
        own = (datasets == dataset).nonzero()[0]
        with marking.open(part.dataset) as source, marking.open(dataset) as other:
            originals = firsts[own] - marking.first_record[dataset]
            lengths[own] = run(source.records(records[own])).lengths
            if not content:  # Equal contents may have names of other lengths.
                as_long = lengths[own] == run(other.records(originals)).lengths
                own, originals = own[as_long], originals[as_long]
            edges = running_total(lengths[own] * source.shards.dtype.itemsize)
            for start, stop in pairwise(cut_evenly(edges, _COMPARED_BYTES).tolist()):
                some = own[start:stop]
                ours, theirs = _rows(source, records[some]), _rows(other, originals[start:stop])
                if content:
                    pairs = zip(ours.views(), theirs.views(), strict=True)
                    is_equal[some] = [content(copy) == content(first) for copy, first in pairs]
                else:
                    differs = (ours.joined() != theirs.joined()).nonzero()[0]
                    is_equal[some] = True
                    is_equal[own[edges.searchsorted(edges[start] + differs, "right") - 1]] = False
    marking.save("marks", part, np.stack([records, lengths, firsts], axis=1)[is_equal])


def _rows(source: RecordSource, records: Ints) -> Buffers:
    return run(source.shards.rows.read_runs(run(source.records(records))))
