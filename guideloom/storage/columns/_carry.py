"""Taking columns along when datasets are merged."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import xxhash

from guideloom.storage.columns._arrow import pa
from guideloom.storage.columns._commit import DedupRun
from guideloom.storage.columns._record_columns import RecordColumns
from guideloom.storage.columns._store import ColumnStore
from guideloom.storage.columns._values import common_schema
from guideloom.storage.columns._writing import Write, write_columns
from guideloom.storage.shards import Location
from guideloom.storage.shards.read import AllRecords, ShardTable


def carry_columns(sources: Sequence[Location], output: Location, merged: ShardTable) -> Callable[[], None]:
    """Check the sources' columns, and return the function that writes them for the `merged` shards."""
    spellings: dict[str, str] = {}  # Each column's name as the first source spells it, by its lower case.
    schemas = []
    fingerprints = []
    runs = []
    for source in sources:
        with closing(source.open()) as shards:
            store = ColumnStore.of(source, shards.table)
            columns = RecordColumns(AllRecords(shards), store)
            stored = {spellings.setdefault(column.name.lower(), column.name): column for column in store.columns()}
            with_values = {name for name, column in stored.items() if column.missing < shards.num_records}
            types = {name: columns.field(column.name).type for name, column in stored.items()}
            schemas.append(pa.schema((name, types[name] if name in with_values else pa.null()) for name in stored))
            fingerprints.append(shards.table.fingerprint)
            runs.append({name: store.dedup_run_for(column, output) for name, column in stored.items()})
    schema = common_schema(each.empty_table() for each in schemas)
    merged_runs = {name: _merged_run([own.get(name) for own in runs], fingerprints) for name in schema.names}
    for source, own in zip(sources, runs, strict=True):
        if lacking := [name for name in schema.names if name not in own and not merged_runs[name]]:
            warnings.warn(f"{source.path} lacks the columns {lacking}, so its records have no values.", stacklevel=1)

    def tables() -> Iterator[Any]:
        for source, own in zip(sources, schemas, strict=True):
            with closing(source.open()) as shards:
                columns = RecordColumns(AllRecords(shards), ColumnStore.of(source, shards.table))
                fields = list(map(columns.field, ["record", *own.names]))
                for shard in range(len(shards.table.rows)):
                    yield columns.shard_table(fields, shard).rename_columns(["record", *own.names])

    how = Write(overwrite=True, dedup_runs=merged_runs)
    return lambda: write_columns(ColumnStore.of(output, merged), schema, tables, how)


def _merged_run(runs: list[DedupRun | None], fingerprints: list[str]) -> DedupRun | None:
    """Return the run of `dedup` for a merged column, or None if the column marks duplicates in no input."""
    known = [run for run in runs if run]
    if not known:
        return None
    name = xxhash.xxh3_128_hexdigest(" ".join([known[0].name, *fingerprints]).encode())
    if len(known) == len(runs) and len({run.name for run in known}) == 1:
        places = {(fingerprint, len(run.earlier)) for fingerprint, run in zip(fingerprints, known, strict=True)}
        if len(places) == len(runs):  # No input comes twice.
            others = {other.link: other for run in known for other in run.earlier}
            return DedupRun(name, [other for other in others.values() if other.fingerprint not in fingerprints])
    return DedupRun(name, [], "no one run of dedup saw all that was merged, so it misses copies between the inputs")
