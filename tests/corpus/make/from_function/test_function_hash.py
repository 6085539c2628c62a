"""The hash of a function that names GuideLoom's own classes, functions and objects."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import token_storage

import guideloom as gl
from guideloom.corpus import write


def reading(storage, open_storage=gl.open_storage):
    return lambda number: [{"rows": open_storage(storage.storage_dir).num_rows + number}]


def test_moving_our_own_code_changes_no_function(tmp_path, monkeypatch):
    storage = token_storage(tmp_path / "source", [[[1, 2]]])
    write(range(2), tmp_path / "out", reading(storage), workers=1)
    for definition in (gl.open_storage, gl.DocumentFieldsFormat, gl.StreamNumpyFormat, type(storage)):
        monkeypatch.setattr(definition, "__module__", "guideloom.somewhere._else")
    assert write(range(2), tmp_path / "out", reading(storage)).shards_kept == 2


def test_a_storage_counts_by_what_it_reads_and_not_by_how_it_was_used(tmp_path):
    written_through = token_storage(tmp_path / "source", [[[1, 2], [3]]])
    write(range(2), tmp_path / "out", reading(written_through), workers=1)
    unused = gl.StreamStorage(tmp_path / "source", written_through.storage_format)
    assert write(range(2), tmp_path / "out", reading(unused)).shards_kept == 2
    for other in (token_storage(tmp_path / "other", [[[1]]]), unused.take([1])):
        with pytest.raises(gl.ShardExistsError, match="another function"):
            write(range(2), tmp_path / "out", reading(other))


@pytest.mark.slow
def test_it_makes_no_difference_how_guideloom_is_installed(tmp_path):
    code = """
import guideloom as gl
from guideloom import DocumentJsonFormat, open_storage
function = lambda number: [{"names": [gl.__name__, open_storage.__name__, DocumentJsonFormat.__name__]}]
print(gl.__file__, gl.corpus.write(range(2), "out", function, workers=1).shards_kept)
"""
    for folder, kept in (("by-path", 0), ("site-packages", 2)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "guideloom").symlink_to(Path(gl.__file__).parent)
        environment = os.environ | {"PYTHONPATH": str(tmp_path / folder)}
        printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
        assert printed == f"{tmp_path / folder}/guideloom/__init__.py {kept}\n"
