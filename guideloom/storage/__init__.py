"""A storage joins a format to shard files. It is a small description; its readers and writers hold the resources."""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names
from guideloom.storage._batches import WIDENED, Collate, LazyBatch, SampleBatch, unstacked
from guideloom.storage._bulk import JoinedRecords
from guideloom.storage._decoders import Decoder, Reads
from guideloom.storage._metadata import BUILD_FOLDER, TOKENIZER_FILE, Origin, stored_tokenizer
from guideloom.storage._open import open_storage, open_undecoded
from guideloom.storage._open_shards import open_at
from guideloom.storage._parts import Part, parts_of, read_part
from guideloom.storage._relink import relink
from guideloom.storage._resource import AsyncResource, Resource, SyncResource
from guideloom.storage._selection import Selection
from guideloom.storage._storages import DocumentStorage, Storage, StreamStorage, StreamWithMetaStorage
from guideloom.storage._writer import Writer

if TYPE_CHECKING:
    from guideloom.storage._search import Match, search
else:
    __getattr__ = lazy_names(__name__, {"Match": "_search", "search": "_search"})
