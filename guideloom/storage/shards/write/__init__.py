"""Writing our own format. Start with `_writer.py`, which explains the commit.

`ShardWriter` writes single shards. `write_dataset` and `join_datasets` make a whole dataset, and keep readers out with
a `Claim` meanwhile. `add_block_checksums` changes a dataset in place.
"""

from guideloom.storage.shards.write._add_checksums import add_block_checksums
from guideloom.storage.shards.write._claim import Claim, in_turn, refuse_file, refuse_guideloom1
from guideloom.storage.shards.write._from_chunks import Chunk, ChunkSource, write_dataset
from guideloom.storage.shards.write._join_datasets import join_datasets
from guideloom.storage.shards.write._writer import ShardWriter
