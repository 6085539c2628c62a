"""Our own format: its files, the commit, merging, verifying, upgrading, selections, and the rows of any layout."""

from typing import TYPE_CHECKING

from guideloom._shards._catalog import (
    MAX_SHARD,
    Field,
    File,
    Kind,
    Schema,
    as_version_1,
    decode,
    describe_dtype,
    parse_dtype,
)
from guideloom._shards._claim import Claim, refuse_file, refuse_guideloom1
from guideloom._shards._directory import INCOMPLETE, MANIFEST, SHARD_FILE, TEMPORARY, VALIDATION, Directory, record_name
from guideloom._shards._disk import writing
from guideloom._shards._links import Link, link_to
from guideloom._shards._listing import Listing
from guideloom._shards._location import Location, PathLike
from guideloom._shards._manifest import read_catalog, read_incomplete_marker, read_record, seal
from guideloom._shards._merge import merge_datasets
from guideloom._shards._offsets import Offsets, Segments
from guideloom._shards._records import AllRecords, RecordSource
from guideloom._shards._rows import Extents, FileRows, RowReader
from guideloom._shards._saved_list import (
    SELECTION,
    Header,
    SavedList,
    header_of,
    refuse_selection,
    save_list,
    stride_for,
)
from guideloom._shards._selected import ListFacts, ListInMemory, RecordList, SelectedRecords, list_records
from guideloom._shards._shards import BOUNDARIES, FileSet, Shards, ShardTable
from guideloom._shards._upgrade import upgrade_dataset
from guideloom._shards._verify import Problem, Progress, Verification, checked_chunks, verify_dataset
from guideloom._shards._writer import ShardWriter
from guideloom._util import lazy_names

if TYPE_CHECKING:
    from guideloom._shards._conversion import Chunk, ChunkSource, write_guideloom
else:
    __getattr__ = lazy_names(__name__, dict.fromkeys(["Chunk", "ChunkSource", "write_guideloom"], "_conversion"))
