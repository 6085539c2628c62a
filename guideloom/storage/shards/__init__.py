"""Our own format on disk, and reading the rows of any layout. docs/format.md specifies the format.

A dataset is a directory of numbered shards. A shard is a few data files, and a *commit record* that lists them. The
*manifest* lists all shards of a sealed dataset. The modules here define these terms, and the folders use them:

    directory/    Files on a disk or in a bucket, which shards they amount to, and sealing
    read/         From the numbers of records and rows to their bytes
    write/        The commit, and the jobs that write a whole dataset
    check/        Finding damage
    selections/   Lists of chosen records, in memory or saved

Each folder imports only those above it. Start with `_catalog.py`, and then `Location.open`.
"""

from guideloom.storage.shards._catalog import MAX_SHARD, FileEntry, checked_chunks, files_listed_in
from guideloom.storage.shards._links import Link, link_to
from guideloom.storage.shards._location import Location, PathLike
from guideloom.storage.shards._names import (
    INCOMPLETE,
    MANIFEST,
    TEMPORARY,
    VALIDATION,
    commit_record_name,
    is_own_entry,
)
from guideloom.storage.shards._schema import (
    BOUNDARIES,
    SELECTION,
    RowField,
    Schema,
    StorageKind,
    describe_dtype,
    parse_dtype,
    refuse_selection,
)

# isort: split
from guideloom._core import Progress

# These are offered by the folders' own faces, which are where to import them from.
from guideloom.storage.shards._catalog import FileEntry as File
from guideloom.storage.shards._catalog import decode_catalog as decode
from guideloom.storage.shards._names import commit_record_name as record_name
from guideloom.storage.shards._schema import RowField as Field
from guideloom.storage.shards._schema import StorageKind as Kind
from guideloom.storage.shards.check import Problem, Verification, is_shard_intact
from guideloom.storage.shards.directory import (
    Directory,
    Listing,
    as_version_1,
    read_catalog,
    read_incomplete_marker,
    read_manifest,
    seal,
)
from guideloom.storage.shards.directory import explained_errors as writing
from guideloom.storage.shards.directory import read_commit_record as read_record
from guideloom.storage.shards.read import (
    AllRecords,
    Extents,
    FileSet,
    Offsets,
    RecordSource,
    RowReader,
    Segments,
    Shards,
    ShardTable,
)
from guideloom.storage.shards.selections import (
    ListFacts,
    ListInMemory,
    RecordList,
    SavedList,
    SelectedRecords,
    header_of,
    list_records,
    save_list,
    stride_for,
)
from guideloom.storage.shards.selections import SelectionHeader as Header
from guideloom.storage.shards.write import (
    Chunk,
    ChunkSource,
    Claim,
    ShardWriter,
    in_turn,
    refuse_file,
    refuse_guideloom1,
    write_dataset,
)


def write_guideloom(source: ChunkSource, target: Location, progress: Progress | None) -> None:
    write_dataset(source, target, progress or (lambda done, total: None))
