"""A dataset's directory, on a disk or in a bucket.

`_base.py` is the interface, which `_local.py` and `_bucket.py` implement. On top of it, `_listing.py` says what state
each shard is in, and `_manifest.py` reads the catalog and seals the dataset.
"""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names
from guideloom.storage.shards.directory._base import Directory
from guideloom.storage.shards.directory._disk import append_to_file, explained_errors, hard_link
from guideloom.storage.shards.directory._listing import Listing, is_being_replaced, is_unfinished_rewrite, note_for
from guideloom.storage.shards.directory._local import LocalDirectory
from guideloom.storage.shards.directory._manifest import (
    IncompleteMarker,
    join_commit_records,
    mixed_schemas,
    no_dataset,
    raise_first,
    read_catalog,
    read_commit_record,
    read_incomplete_marker,
    read_manifest,
    refuse_incomplete,
    seal,
)
from guideloom.storage.shards.directory._older_releases import as_version_1, job_names

if TYPE_CHECKING:
    from guideloom.storage.shards.directory._bucket import BucketDirectory
else:
    __getattr__ = lazy_names(__name__, {"BucketDirectory": "_bucket"})
