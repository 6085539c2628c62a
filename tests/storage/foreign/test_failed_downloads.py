"""What a failed download leaves under a token file's name, and globs that take too much."""

import numpy as np
import pytest

import guideloom as gl
from guideloom.errors import SchemaError, ShardCorruptError

TOKENS = np.arange(8, dtype="u2").tobytes()
REPLIES = [
    b"",
    "\n<!DOCTYPE html><html><body>Veuillez r\xe9essayer.</body></html>".encode(),
    b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>',
    b'{"error":"Invalid username"}',
    b"Entry not found\n",
]


@pytest.mark.parametrize("reply", REPLIES)
@pytest.mark.parametrize("suffix", ["bin", "npy", "ds"])
def test_a_servers_reply_is_no_token_file(tmp_path, suffix, reply):
    (tmp_path / f"part-0.{suffix}").write_bytes(TOKENS)
    (tmp_path / f"part-1.{suffix}").write_bytes(reply)
    for job in (gl.open_storage, lambda *path, **dtype: gl.convert(*path, tmp_path / ".out", **dtype)):
        with pytest.raises(ShardCorruptError, match=f"part-1.{suffix} .*download may have failed"):
            job(tmp_path, dtype="uint16")


def test_files_that_are_meant_to_be_empty_or_text(tmp_path):
    (tmp_path / "0.bin").write_bytes(b"<html> as tokens")
    (tmp_path / "1.bin").touch()
    assert len(gl.StreamDataset(gl.open_storage(tmp_path, dtype="uint8", layout="raw"), 4)) == 4


@pytest.mark.parametrize(("names", "glob"), [(["train", "val"], "*.bin"), (["train/0", "test/0"], "**/*.bin")])
def test_a_glob_of_a_suffix_takes_no_held_out_tokens(tmp_path, names, glob):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.bin").write_bytes(TOKENS)
    with pytest.raises(SchemaError, match=f"matches both .*{names[1]}.bin"):
        gl.open_storage(tmp_path / glob, dtype="uint16")
    assert len(gl.StreamDataset(gl.open_storage(tmp_path / f"{glob}*", dtype="uint16"), 8)) == 2
