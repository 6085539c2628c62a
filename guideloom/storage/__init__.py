"""A storage joins a format to shard files. It is a small description; its readers and writers hold the resources."""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names
from guideloom.storage._kinds import DocumentStorage, StreamStorage, StreamWithMetaStorage, storage_for, storage_from
from guideloom.storage._open import open_storage, open_undecoded
from guideloom.storage._open_shards import open_at
from guideloom.storage._spec import StorageSpec
from guideloom.storage._storage import Selection, Storage, spec_of
from guideloom.storage._tokenizer import BUILD_FOLDER, TOKENIZER_FILE, stored_tokenizer
from guideloom.storage.reading import (
    WIDENED,
    AsyncResource,
    Collate,
    Decoder,
    LazyBatch,
    Part,
    Reads,
    Resource,
    SampleBatch,
    SyncResource,
    held_by,
    opener_of,
    parts_of,
    read_part,
    unstacked,
)
from guideloom.storage.selecting import relink
from guideloom.storage.writing import EncodedRecords, JoinedRecords, Origin, Writer, begin_shard, checked_attributes

if TYPE_CHECKING:
    from guideloom.storage._search import Match, search
else:
    __getattr__ = lazy_names(__name__, {"Match": "_search", "search": "_search"})
