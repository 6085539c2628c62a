"""A layout is one value in one table. With no other change, its files are found, read, verified and converted."""

import numpy as np
import pytest
from foreign import files
from foreign.files import documents_in, tokens_in

from guideloom import BatchLoader, DocumentDataset, convert, open_storage, upgrade, verify
from guideloom._core import running_total
from guideloom.errors import CheckpointError, SchemaError, ShardCorruptError
from guideloom.storage.foreign._layout import ForeignLayout
from guideloom.storage.foreign._probe import expect_sizes
from guideloom.storage.foreign._tables import common_dtype, listed_table
from guideloom.storage.foreign.layouts import LAYOUTS

MAGIC = b"TOY1"


def toy_table(probe, paths, dtype):
    """A file is the magic, its number of tokens, and the tokens. `X.docs` has the length of each document."""
    token = common_dtype(paths, [np.dtype("<u2")] * len(paths), dtype)
    data = probe.stat(paths)
    rows = np.array([int.from_bytes(head[4:8], "little") for head in probe.heads(paths)])
    expect_sizes(data, (8 + 2 * rows).tolist(), lambda _: "its header")
    sidecars = [path.removesuffix(".toy") + ".docs" for path in paths]
    lists = [running_total(list(lengths)) for lengths in probe.heads(sidecars)]
    table = listed_table(probe, token, data, rows, sidecars, lists)
    return table._replace(header_sizes=np.full(len(paths), 8))


TOY = ForeignLayout("toy", toy_table, ".toy", sidecars=(".docs",), has_header=lambda _, __, head: head[:4] == MAGIC)
DOCUMENTS = [[1, 2], [3, 4], [5, 6, 7]]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "toys"
    folder.mkdir()
    for name, documents in [("part-2", DOCUMENTS[:2]), ("part-10", DOCUMENTS[2:])]:
        tokens = np.array(documents, "<u2")
        (folder / f"{name}.toy").write_bytes(MAGIC + tokens.size.to_bytes(4, "little") + tokens.tobytes())
        (folder / f"{name}.docs").write_bytes(bytes(map(len, documents)))
    LAYOUTS.append(TOY)
    yield folder
    LAYOUTS.remove(TOY)


@pytest.mark.parametrize("layout", [None, "toy"])
def test_its_files_are_named_like_any_others(folder, layout):
    for everything in ("", "*", "*.toy", "part-*"):
        assert documents_in(open_storage(folder / everything, layout=layout)) == DOCUMENTS
    for first in ("part-2", "part-2.toy", "part-2.docs", "part-?"):
        assert documents_in(open_storage(folder / first, layout=layout)) == DOCUMENTS[:2]


def test_it_is_verified_and_converted(folder, tmp_path):
    assert verify(folder) == []
    convert(folder, tmp_path / "ours")
    convert(folder, tmp_path / "theirs", to="megatron")
    assert documents_in(open_storage(tmp_path / "ours")) == documents_in(open_storage(tmp_path / "theirs")) == DOCUMENTS
    damaged = folder / "part-10.toy"
    damaged.write_bytes(damaged.read_bytes()[:-2])
    assert [problem.path for problem in verify(folder)] == [str(damaged)]


def test_its_sidecars_are_checked_and_known_to_checkpoints(folder):
    state = BatchLoader(DocumentDataset(open_storage(folder))).state_dict()
    (folder / "part-2.docs").write_bytes(bytes([1, 3]))
    with pytest.raises(CheckpointError), BatchLoader(DocumentDataset(open_storage(folder))) as loader:
        loader.load_state_dict(state)
    (folder / "part-2.docs").write_bytes(bytes([2, 1]))
    with pytest.raises(ShardCorruptError, match=r"holds 4 of uint16, but .*part-2\.docs lists 3 tokens"):
        DocumentDataset(open_storage(folder))[0]
    assert len(verify(folder)) == 1


def test_errors_know_it(folder):
    with pytest.raises(ValueError, match="'toy'"):
        open_storage(folder, layout="tyo")
    with pytest.raises(SchemaError, match="in the toy layout"):
        upgrade(folder)
    with pytest.raises(SchemaError, match="has a header, which would be read as tokens"):
        open_storage(folder, layout="raw", dtype="uint16")
    files.npy(folder, "other", [[9]])
    with pytest.raises(SchemaError, match="has the npy layout, but .* has the toy layout"):
        open_storage(folder)
    assert tokens_in(open_storage(folder, layout="npy")) == [9]
    (folder / "part-2.toy").unlink()
    with pytest.raises(ShardCorruptError, match=r"part-2\.toy is missing"):
        open_storage(folder, layout="toy")
