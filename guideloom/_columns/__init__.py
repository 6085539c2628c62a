"""Columns: one value for each record, in Parquet files beside the shards, and the queries over them.

Listing and verifying columns needs no extra. The names that need pyarrow or DuckDB load at their first use.
"""

from typing import TYPE_CHECKING

from guideloom._columns._names import BUILT_IN, checked_name, named_paths
from guideloom._columns._origins import records_with_id
from guideloom._columns._reports import JoinReport
from guideloom._columns._store import DEDUP, ColumnStore, has_columns
from guideloom._util import lazy_names

if TYPE_CHECKING:
    from guideloom._columns._carry import carry_columns
    from guideloom._columns._database import Database
    from guideloom._columns._documents import ColumnWriter, Documents, write_tables
    from guideloom._columns._join import join
    from guideloom._columns._queries import group, summarize, where
    from guideloom._columns._values import boolean_field, common_schema, from_parquet, table_of, to_numpy, to_parquet
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "carry_columns": "_carry",
            "Database": "_database",
            **dict.fromkeys(["ColumnWriter", "Documents", "write_tables"], "_documents"),
            "join": "_join",
            **dict.fromkeys(["group", "summarize", "where"], "_queries"),
            **dict.fromkeys(["common_schema", "from_parquet", "table_of"], "_values"),
            **dict.fromkeys(["boolean_field", "to_numpy", "to_parquet"], "_values"),
        },
    )
