"""What the jobs on a whole dataset have in common, and what opening our own format leaves unloaded."""

import numpy as np
import pytest
from support import python, token_storage

from guideloom import convert, merge, verify
from guideloom.corpus import build
from guideloom.errors import ShardExistsError


@pytest.fixture(params=["merge", "convert", "build"])
def write_to(request, tmp_path):
    token_storage(tmp_path / "ours", [[[1, 2]]])
    np.save(tmp_path / "tokens.npy", np.arange(9, dtype="u2"))
    (tmp_path / "text.jsonl").write_text('{"text": "hello"}\n')
    return {
        "merge": lambda output: merge([tmp_path / "ours"], output),
        "convert": lambda output: convert(tmp_path / "tokens.npy", output),
        "build": lambda output: build([tmp_path / "text.jsonl"], output),
    }[request.param]


def test_every_job_refuses_a_file_in_the_way(tmp_path, write_to):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(NotADirectoryError, match="is a file, but the output needs a directory"):
        write_to(tmp_path / "file" / "out")
    assert (tmp_path / "file").read_text() == "mine"


def test_every_job_refuses_a_directory_of_version_1(tmp_path, write_to):
    old = tmp_path / "old" / "0000000.in_band.bin"
    old.parent.mkdir()
    old.write_bytes(bytes(8))
    with pytest.raises(ShardExistsError, match="GuideLoom 1.x"):
        write_to(old.parent)
    assert list(old.parent.iterdir()) == [old]


def test_progress_reaches_the_total_past_a_damaged_foreign_file(tmp_path):
    paths = [tmp_path / f"{number}.npy" for number in range(2)]
    for path in paths:
        np.save(path, np.arange(100, dtype="u2"))
    paths[0].write_bytes(paths[0].read_bytes()[:-2])
    calls = []
    problems = verify(tmp_path, progress=lambda *call: calls.append(call))
    total = sum(path.stat().st_size for path in paths)
    assert [problem.path for problem in problems] == [str(paths[0])]
    assert calls == sorted(calls) and calls[-1] == (total, total)


@pytest.mark.slow
def test_our_own_format_loads_neither_the_layouts_nor_the_conversion(tmp_path):
    token_storage(tmp_path, [[[1, 2, 3]]])
    code = """
        import sys, guideloom, guideloom.cli
        guideloom.StreamDataset(guideloom.open_storage(sys.argv[1]), 2)[0]
        guideloom.verify(sys.argv[1])
        ours = [name for name in sys.modules if name.startswith("guideloom")]
        print([name for name in ours if name.startswith("guideloom.storage.foreign")])
    """
    assert python(code, tmp_path).stdout == "[]\n"
