"""Our own format: its files, the commit and selections. Also reading the rows of any layout."""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names
from guideloom.storage.shards._catalog import (
    MAX_SHARD,
    PARTS,
    Catalog,
    Field,
    File,
    Kind,
    Schema,
    Shard,
    as_version_1,
    checksum_mismatch,
    decode,
    describe_dtype,
    encode,
    parse_dtype,
)
from guideloom.storage.shards._claim import Claim, in_turn, refuse_file, refuse_guideloom1
from guideloom.storage.shards._directory import (
    INCOMPLETE,
    MANIFEST,
    SHARD_FILE,
    TEMPORARY,
    VALIDATION,
    Directory,
    marker_name,
    published_as,
    record_name,
)
from guideloom.storage.shards._disk import link, writing
from guideloom.storage.shards._links import Link, link_to
from guideloom.storage.shards._listing import Listing, is_unfinished_rewrite
from guideloom.storage.shards._location import Location, PathLike
from guideloom.storage.shards._manifest import (
    mixed_schemas,
    not_found,
    raise_first,
    read_catalog,
    read_incomplete_marker,
    read_manifest,
    read_record,
    read_records,
    refuse_incomplete,
    seal,
)
from guideloom.storage.shards._offsets import Offsets, Segments
from guideloom.storage.shards._records import AllRecords, RecordSource
from guideloom.storage.shards._rows import Extents, FileRows, RowReader
from guideloom.storage.shards._saved_list import (
    SELECTION,
    Header,
    SavedList,
    header_of,
    refuse_selection,
    save_list,
    stride_for,
)
from guideloom.storage.shards._selected import ListFacts, ListInMemory, RecordList, SelectedRecords, list_records
from guideloom.storage.shards._shards import BOUNDARIES, FileSet, Shards, ShardTable, table_of
from guideloom.storage.shards._staging import BlockChecksums, RowIndex, StagedFile
from guideloom.storage.shards._verify import Problem, Verification, checked_chunks, verify_dataset
from guideloom.storage.shards._writer import ShardWriter

if TYPE_CHECKING:
    from guideloom.storage.shards._conversion import Chunk, ChunkSource, write_guideloom
else:
    __getattr__ = lazy_names(
        __name__, {"Chunk": "_conversion", "ChunkSource": "_conversion", "write_guideloom": "_conversion"}
    )
