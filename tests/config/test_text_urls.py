"""A `text_path` on a web server is read with the retries and the checks that all other downloads have."""

import gzip
import pickle
import traceback

import pytest

from guideloom._ingest.files import find_files
from guideloom.errors import ReadError

pytest.importorskip("torch")
from guideloom.config import DataConfig, TextFileTokenDataset, build_dataloader

TEXT = "".join(f"Pick {number} of the cloth.\n" for number in range(20_000)).encode()


FILES = {"story.txt": TEXT, "story.txt.gz": gzip.compress(TEXT)}


def loader_of(web, name):
    web.put(name, FILES[name])
    return build_dataloader(DataConfig(text_path=f"{web.url}/{name}?signature=hidden-value", block_size=10**6))


def text_of(loader):
    (batch,) = loader
    return bytes([*batch["input_ids"][0].tolist(), batch["labels"][0, -1]])


@pytest.mark.parametrize("fault", ["503", "429", "reset", "short", "cut"])
@pytest.mark.parametrize("name", FILES)
def test_a_transient_error_changes_nothing(web, name, fault):
    loader = loader_of(web, name)
    web.front.play(fault, "GET", times=1)
    assert text_of(loader) == TEXT
    assert web.front.played == 1


def test_another_range_than_the_one_asked_for_is_not_read(web):
    web.put("story.txt", TEXT)
    (file,) = find_files([f"{web.url}/story.txt"], None, {})
    web.front.play("other range", "GET", times=2)
    with file.open(seekable=True) as stream:
        stream.seek(1000)
        assert stream.read() == TEXT[1000:]
    assert web.front.played == 2


def test_an_error_names_the_file_and_not_its_signature(web):
    loader = loader_of(web, "story.txt")
    web.front.play("403")
    with pytest.raises(ReadError, match="story.txt cannot be read") as failure:
        text_of(loader)
    assert "hidden-value" not in "".join(traceback.format_exception(failure.value))


def test_a_missing_file_is_refused_at_once(web):
    with pytest.raises(FileNotFoundError, match="absent.txt"):
        TextFileTokenDataset(f"{web.url}/absent.txt", 8)


def test_a_state_from_a_local_copy_restores(web, tmp_path):
    web.put("story.txt", TEXT)
    (tmp_path / "story.txt").write_bytes(TEXT)
    local = build_dataloader(DataConfig(text_path=tmp_path / "story.txt", block_size=1000))
    batches = iter(local)
    next(batches)
    dataset = pickle.loads(pickle.dumps(TextFileTokenDataset(f"{web.url}/story.txt", 1000, vocab_size=512)))
    remote = build_dataloader(DataConfig(), dataset=dataset)
    remote.load_state_dict(local.state_dict())
    assert [batch["labels"].tolist() for batch in remote] == [batch["labels"].tolist() for batch in batches]
