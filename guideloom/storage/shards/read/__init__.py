"""Reading rows and records, in our own format or in another tool's layout.

A `ShardTable` describes the files, and `Shards` opens them. A `RecordSource` turns the numbers of records and rows into
`Extents`, by way of `Offsets`. A `RowReader` turns extents into bytes. Start with `_records.py`.
"""

from guideloom.storage.shards.read._offsets import Offsets, Segments
from guideloom.storage.shards.read._records import AllRecords, RecordSource
from guideloom.storage.shards.read._rows import Extents, FileRows, RowReader
from guideloom.storage.shards.read._shards import Shards
from guideloom.storage.shards.read._table import FileSet, ShardTable, shard_table
