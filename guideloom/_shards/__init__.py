"""Our own format: its files, the commit, and reading rows and records from shards of any layout."""

from guideloom._shards._catalog import (
    HOLD,
    MANIFEST,
    MAX_SHARD,
    SHARD_FILE,
    Catalog,
    File,
    Kind,
    Schema,
    Shard,
    decode,
    describe_dtype,
    encode,
    marker_name,
    record_name,
)
from guideloom._shards._directory import TEMPORARY, Directory
from guideloom._shards._disk import link, writing
from guideloom._shards._location import Location, PathLike
from guideloom._shards._manifest import (
    Hold,
    Listing,
    check_not_held,
    hold,
    holds,
    mixed_schemas,
    not_found,
    read_catalog,
    read_hold,
    read_manifest,
    read_record,
    seal,
)
from guideloom._shards._offsets import Offsets, Segments
from guideloom._shards._records import AllRecords, RecordSource
from guideloom._shards._rows import Extents, FileRows, RowReader
from guideloom._shards._shards import Shards
from guideloom._shards._staging import RowIndex, StagedFile, StagedShard
from guideloom._shards._table import BOUNDARIES, Part, ShardTable, plain_rows
from guideloom._shards._target import refuse_file
from guideloom._shards._writer import ShardWriter
