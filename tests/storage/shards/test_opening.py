"""What opening shards does to the process."""

import pytest
from support import token_storage

from guideloom import StreamDataset
from guideloom._core import keep_freed_memory


@pytest.mark.parametrize("first", ["reader", "writer"])
def test_the_first_reader_or_writer_has_freed_memory_kept(tmp_path, first):
    storage = token_storage(tmp_path, [[[1, 2]]])
    keep_freed_memory.cache_clear()
    with StreamDataset(storage, 2).sync_reader() if first == "reader" else storage.sync_writer():
        assert keep_freed_memory.cache_info().misses == 1
