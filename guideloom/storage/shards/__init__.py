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
