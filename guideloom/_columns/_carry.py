"""Taking columns along when datasets are merged."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

from guideloom._columns._arrow import pa
from guideloom._columns._documents import Documents, write_tables
from guideloom._columns._store import DEDUP, ColumnStore
from guideloom._columns._values import common_schema
from guideloom._shards import AllRecords, Location, ShardTable


def carry_columns(sources: Sequence[Location], output: Location, merged: ShardTable) -> Callable[[], None]:
    """Check the sources' columns, and return the function that writes them for the `merged` shards."""
    names: dict[str, str] = {}  # By their lower case.
    schemas, dedups = [], defaultdict(set)
    for source in sources:
        with closing(source.open()) as shards:
            documents = Documents(AllRecords(shards), ColumnStore.of(source, shards.table))
            columns = documents.store.columns()
            fields = {names.setdefault(column.name.lower(), column.name): column for column in columns}
            for name, column in fields.items():
                if column.job and column.job.startswith(DEDUP):
                    dedups[name].add(column.job)
            typed = {name: column for name, column in fields.items() if column.missing < shards.num_records}
            kinds = {name: documents.field(column.name).type for name, column in fields.items()}
            schemas.append(pa.schema((name, kinds[name] if name in typed else pa.null()) for name in fields))
    schema = common_schema(each.empty_table() for each in schemas)
    for source, own in zip(sources, schemas, strict=True):
        if lacking := [name for name in schema.names if name not in own.names]:
            warnings.warn(f"{source.path} lacks the columns {lacking}, so its records have no values.", stacklevel=1)

    for name in (name for name, jobs in dedups.items() if len(jobs) > 1):
        warnings.warn(
            f"The column {name!r} is from separate runs of dedup, so it misses copies between the inputs. Run dedup on "
            f"{output.path} with --overwrite.",
            stacklevel=1,
        )

    def tables() -> Iterator[Any]:
        for source, own in zip(sources, schemas, strict=True):
            with closing(source.open()) as shards:
                documents = Documents(AllRecords(shards), ColumnStore.of(source, shards.table))
                fields = list(map(documents.field, ["record", *own.names]))
                for shard in range(len(shards.table.rows)):
                    yield documents.shard_table(fields, shard).rename_columns(["record", *own.names])

    return lambda: write_tables(ColumnStore.of(output, merged), schema, tables())
