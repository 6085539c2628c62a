"""Columns: one value for each record, in Parquet files beside the shards, and the queries over them.

Listing and verifying columns needs no extra. The names that need pyarrow or DuckDB load at their first use.
"""

from typing import TYPE_CHECKING

from guideloom._columns._compared import compared, seen_from
from guideloom._columns._names import BUILT_IN, checked_name, folder_of, named_paths
from guideloom._columns._origins import records_with_id
from guideloom._columns._record import DEDUP, DedupRun
from guideloom._columns._reports import JoinReport
from guideloom._columns._store import ColumnStore, has_columns
from guideloom._util import lazy_names

if TYPE_CHECKING:
    from guideloom._columns._carry import carry_columns
    from guideloom._columns._cells import checked_spelling
    from guideloom._columns._database import Database
    from guideloom._columns._documents import Documents
    from guideloom._columns._join import join
    from guideloom._columns._queries import group, summarize, where
    from guideloom._columns._values import boolean_schema, common_schema, from_parquet, table_of, to_numpy, to_parquet
    from guideloom._columns._writing import Write, write_columns
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "carry_columns": "_carry",
            "checked_spelling": "_cells",
            "Database": "_database",
            "Documents": "_documents",
            "join": "_join",
            **dict.fromkeys(["group", "summarize", "where"], "_queries"),
            **dict.fromkeys(["common_schema", "from_parquet", "table_of"], "_values"),
            **dict.fromkeys(["boolean_schema", "to_numpy", "to_parquet"], "_values"),
            **dict.fromkeys(["Write", "write_columns"], "_writing"),
        },
    )
