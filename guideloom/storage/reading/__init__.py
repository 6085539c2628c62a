"""Reading an open storage: decoders turn rows into lazy batches, and readers are what users hold.

Start with `_decoders`, which views read through too.
"""

from guideloom.storage.reading._batches import WIDENED, Collate, LazyBatch, SampleBatch, unstacked
from guideloom.storage.reading._decoders import DECODERS, Decoder, Reads
from guideloom.storage.reading._parts import Part, parts_of, read_part
from guideloom.storage.reading._readers import AsyncDocumentReader, AsyncStreamReader, DocumentReader, StreamReader
from guideloom.storage.reading._resource import AsyncResource, Resource, SyncResource, held_by, opener_of
