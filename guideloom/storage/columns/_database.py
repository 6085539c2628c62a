"""DuckDB, shut off from files and the network. It sees only the Arrow tables that it is given."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from guideloom._core import require
from guideloom.errors import ColumnError
from guideloom.storage.columns._arrow import pa

duckdb = require("duckdb", "select")

_BATCH = 2**17


class Database:
    """Use it in a `with` block. What does not fit its memory goes to `scratch`, a temporary folder."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="guideloom-")
        self.scratch = self._folder.name
        self._failures: list[BaseException] = []
        settings = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "threads": 1,  # Its tables come from Python generators.
            "temp_directory": os.path.join(self.scratch, "duckdb"),
        }
        self._connection = duckdb.connect(config=settings)
        self.rows("SET memory_limit = ?", os.environ.get("GUIDELOOM_SQL_MEMORY", "1GB"))
        self.rows("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'")  # Not the machine's, so that all ranks agree.
        # In a notebook that has no ipywidgets the bar is off already, and DuckDB refuses to set it at all.
        if self.rows("SELECT current_setting('enable_progress_bar')") == [(True,)]:
            self.rows("SET enable_progress_bar = false")
        self.rows("SET enable_external_access = false; SET lock_configuration = true")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        self._folder.cleanup()

    def register(self, name: str, fields: Iterable[Any], tables: Callable[[], Iterable[Any]]) -> None:
        """Let queries read a table. `tables` is called for every scan, and gives it in pieces."""
        self._connection.register(name, _ArrowStream(pa.schema(fields), tables, self._failures))

    def rows(self, query: str, *values: Any) -> list[tuple[Any, ...]]:
        """Run a query with a small result."""
        with self._explained():
            result = self._connection.sql(query, params=values or None)
            columns = [] if result is None else result.to_arrow_table().columns
        return list(zip(*(column.to_pylist() for column in columns), strict=True))

    def batches(self, query: str) -> Iterator[Any]:
        """Run a query with a result of any size. No other query may run until the result is read to its end."""
        with self._explained():
            yield from self._connection.sql(query).to_arrow_reader(_BATCH)

    def tables(self, query: str, sizes: Sequence[int]) -> Iterator[Any]:
        """Run a query, and cut its result into tables of these sizes."""
        with self._explained():
            reader = self._connection.sql(query).to_arrow_reader(_BATCH)
            held = reader.schema.empty_table()
            for size in sizes:
                while len(held) < size:
                    held = pa.concat_tables([held, pa.table(reader.read_next_batch())])
                yield held.slice(0, size)
                held = held.slice(size)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            if self._failures:
                failure = self._failures[0]
                self._failures.clear()
                raise failure from None
            if "Out of Memory" in str(error):
                raise ColumnError(
                    "The query ran out of memory or of temporary disk space. Raise GUIDELOOM_SQL_MEMORY, as in 8GB, or "
                    f"point TMPDIR to a larger disk. {str(error).splitlines()[0]}"
                ) from None
            raise QueryError(str(error).partition("\n\nLINE")[0]) from None


class QueryError(ColumnError):
    """DuckDB refused a query. The message is DuckDB's own."""


class _ArrowStream:
    """Arrow's protocol for a table that comes in batches. DuckDB rewords errors, so they are also put in `failures`."""

    def __init__(self, schema: Any, tables: Callable[[], Iterable[Any]], failures: list[BaseException]) -> None:
        self._schema = schema
        self._tables = tables
        self._failures = failures

    def __arrow_c_schema__(self) -> Any:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches()).__arrow_c_stream__(requested_schema)

    def _batches(self) -> Iterator[Any]:
        try:
            for table in self._tables():
                yield from table.rename_columns(self._schema.names).to_batches(_BATCH)
        except (Exception, KeyboardInterrupt) as error:
            self._failures.append(error)
            raise
