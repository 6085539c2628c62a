"""What `convert` reads, each source as a `ChunkSource`, and the export to Megatron."""

from guideloom.storage.foreign.conversion._open import open_source
from guideloom.storage.foreign.conversion._streams import Delimiter
from guideloom.storage.foreign.conversion._to_megatron import write_megatron
