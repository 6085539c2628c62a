"""The parts of `convert` that concern token files: opening any of them as a `ChunkSource`, and writing Megatron's."""

from guideloom.storage.foreign.conversion._source import open_chunk_source
from guideloom.storage.foreign.conversion._streams import Delimiter
from guideloom.storage.foreign.conversion._to_megatron import write_megatron
