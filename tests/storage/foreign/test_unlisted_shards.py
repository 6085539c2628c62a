"""On a web server that lists no files, the shards of GuideLoom 1.x are found by trying their numbers."""

import pytest
from remote.servers import Front

from guideloom import open_storage
from guideloom.errors import ShardCorruptError


@pytest.mark.slow
@pytest.mark.parametrize("later", [2, 32, 63])
def test_missing_shards_before_a_later_one_are_reported(tmp_path, later):
    (tmp_path / "old").mkdir()
    for shard in (0, later):
        (tmp_path / "old" / f"{shard:07d}.in_band.bin").write_bytes(bytes(range(64)))
    with Front(folder=tmp_path) as front:
        front.lists = False
        with pytest.raises(ShardCorruptError, match="0000001.in_band.bin is missing"):
            open_storage(f"http://127.0.0.1:{front.port}/old", dtype="u2")
