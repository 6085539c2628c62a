"""Columns: one value for each record, in Parquet files beside the shards, and the queries over them.

Start with `_record_columns`, the table that a storage reads and writes. Under it, `_store` finds a dataset's columns
and judges whether they are stale, `_folder` commits them, and `_writing` decides which values a write may replace.
`_values`, `_types` and `_cells` turn users' values into Arrow columns. `_queries` and `_join` run in DuckDB.

Listing and verifying columns needs no extra. The names that need pyarrow or DuckDB load at their first use.
"""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names
from guideloom.storage.columns._commit import DEDUP, DedupRun
from guideloom.storage.columns._compared import compared, seen_from
from guideloom.storage.columns._names import BUILT_IN, checked_name, folder_of, named_paths
from guideloom.storage.columns._origins import records_with_id
from guideloom.storage.columns._reports import JoinReport
from guideloom.storage.columns._store import ColumnStore, has_columns

if TYPE_CHECKING:
    from guideloom.storage.columns._carry import carry_columns
    from guideloom.storage.columns._cells import checked_spelling
    from guideloom.storage.columns._database import Database
    from guideloom.storage.columns._join import JoinOptions, join
    from guideloom.storage.columns._queries import group, summarize, where
    from guideloom.storage.columns._record_columns import RecordColumns
    from guideloom.storage.columns._values import (
        boolean_schema,
        common_schema,
        from_parquet,
        table_of,
        to_numpy,
        to_parquet,
    )
    from guideloom.storage.columns._writing import Write, write_columns
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "carry_columns": "_carry",
            "checked_spelling": "_cells",
            "Database": "_database",
            "RecordColumns": "_record_columns",
            **dict.fromkeys(["JoinOptions", "join"], "_join"),
            **dict.fromkeys(["group", "summarize", "where"], "_queries"),
            **dict.fromkeys(["common_schema", "from_parquet", "table_of"], "_values"),
            **dict.fromkeys(["boolean_schema", "to_numpy", "to_parquet"], "_values"),
            **dict.fromkeys(["Write", "write_columns"], "_writing"),
        },
    )
