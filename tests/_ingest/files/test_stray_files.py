"""A folder or a glob brings only training data. What should not be trained on is left out or refused."""

import bz2
import gzip
import json
import os
import re
import tarfile
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest
from corpus_support import jsonl, records, texts

from guideloom import convert
from guideloom.corpus import build, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(names):
    """Save these files under "in", each with one document."""
    paths = [Path("in", name) for name in names.split()]
    for path in paths:
        jsonl(path, ["a"])
        path.write_bytes({".gz": gzip.compress, ".bz2": bz2.compress}.get(path.suffix, bytes)(path.read_bytes()))
    return paths


def count(inputs, **options):
    return build(inputs, "out", workers=1, overwrite=True, **options).documents


@pytest.mark.parametrize(
    ("names", "named", "advised"),
    [
        ("train/0.jsonl train/1.jsonl test/0.jsonl", "in/test beside in/train", 2),
        ("en/train/a/0.jsonl en/validation/a/0.jsonl de/train/0.jsonl", "en/validation", 2),
        ("split=train/0.jsonl split=dev/0.jsonl", "split=dev", 1),
        ("en/train.jsonl en/valid.jsonl de/0.jsonl", "That leaves out in/de/0.jsonl", 1),
        ("train.jsonl valid/0.jsonl", "valid", 1),
        ("Train/0.txt Test.txt", "Test.txt", 1),
        ("train/train_1.txt test/test_1.txt", "in/test ", 1),
        ("train-0-of-2.jsonl train-1-of-2.jsonl validation-0.txt", "validation-0.txt", 2),
        ("alpaca_train.jsonl sums_test.jsonl", "sums_test.jsonl", 1),
        ("wiki.train.tokens wiki.test.tokens", "wiki.test.tokens", 1),
        ("trainset/a.txt testset/a.txt", "testset", 1),
        ("train/a.py train/b.py test/c.py", "in/test ", 2),
        ("00.jsonl 01.jsonl val.jsonl", "val.jsonl", None),
        ("x.jsonl x_test.jsonl", "x_test.jsonl", None),
        ("0.jsonl eval_data.jsonl", "eval_data.jsonl", None),
        ("web/0.jsonl validation/0.jsonl", "validation/0.jsonl", None),
        ("myTrainPart.jsonl myTestPart.jsonl", "myTestPart.jsonl beside", 1),
        ("books.txt val.txt", "val.txt", None),
        ("train_data.txt test.txt", "test.txt", None),
        ("x.jsonl x_backup.jsonl", "x_backup.jsonl beside", None),
        ("x.txt wget-log", "wget-log", 1),
        ("x.jsonl x.jsonl.gz", "x.jsonl.gz beside in/x.jsonl", 1),
        ("x.txt.bz2 x.txt.gz", "x.txt.gz beside in/x.txt.bz2", 1),
        ("x.json x.jsonl", "x.jsonl beside in/x.json", 1),
        ("x.jsonl x(1).jsonl", r"x\(1\).jsonl beside", None),
        ("x.jsonl x.jsonl.1", "x.jsonl.1 beside", 1),
        ("x.jsonl y.jsonl.part", "y.jsonl.part", 1),
        ("a/x.txt a/x.txt.bak b/y.txt", "x.txt.bak", 2),
        ("x.jsonl _temporary/0/x.jsonl", "_temporary", None),
        ("x.jsonl download.sh", "script in/download.sh", 1),
        ("x.txt fetch_books.py", "script in/fetch_books.py", 1),
        ("x.jsonl a.py b.py notes.md", "a.py", 1),
    ],
)
def test_a_folder_with_more_than_training_data_is_refused(names, named, advised):
    paths = save(names)
    for given in ("in", "in/**"):
        with pytest.raises(ValueError, match=named) as refusal:
            count(given)
    assert not Path("out").exists()
    glob = re.search("Give the input as '(.*?)'", str(refusal.value))
    assert (glob and count(glob[1])) == advised
    with pytest.warns(UserWarning, match="named one by one"):
        assert count(paths) == len(paths)


@pytest.mark.parametrize(
    "names",
    [
        "train/0.jsonl train/1.jsonl.gz more/0.jsonl",
        "test/a/train/0.jsonl test/b/0.jsonl",
        "test-0.jsonl test-1.jsonl validation.jsonl",
        "training.jsonl contest.jsonl latest.jsonl devices.jsonl",
        "web_dev.jsonl unit_test_code.jsonl books.jsonl",
        "x.1.txt x.2.txt x.md",
        "Night_train.txt Turing_test.txt",
        "bullet_train/a.txt test_tube/a.txt",
        "README.md LICENSE train.py test.py",
        "README.md setup.py run.sh train/loop.py train/loop.py.orig test/loop.py tests/test_loop.py conf/eval.yaml",
    ],
)
def test_ordinary_corpora_are_taken_whole(names):
    paths = save(names)
    assert count("in") == len(paths)


def test_source_code_with_json_files_needs_only_its_format():
    save("package.json a.js b.js c.js test/a.js test/train.json test/test.json")
    with pytest.raises(ValueError, match="--format text"):
        count("in")
    assert count("in", format="text") == 7


@pytest.mark.parametrize(("link", "name"), [(os.symlink, "latest.jsonl"), (os.link, "a (1).jsonl")])
def test_a_link_to_another_input_is_refused(link, name):
    (path,) = save("a.jsonl")
    link(path.absolute(), f"in/{name}")
    with pytest.raises(ValueError, match=re.escape(f"{name} beside in/a.jsonl, so records would come twice")):
        count("in")


def test_a_readme_is_no_document_of_a_corpus_of_text_files():
    save("a.txt notice.txt README.md LICENSE SHA256SUMS")
    assert count("in") == 2


def test_a_bucket_is_checked_like_a_disk(tmp_path):
    root = f"memory://{tmp_path.name}"
    for split in ("train", "test"):
        with fsspec.open(f"{root}/{split}/0.jsonl", "w") as file:
            json.dump({"text": split}, file)
    with pytest.raises(ValueError, match="held-out") as refusal:
        count(root)
    count(re.search("Give the input as '(.*?)'", str(refusal.value))[1])
    assert texts("out") == ["train"]


def name_of(path):
    yield {"name": path.name}


def test_write_and_convert_make_the_same_check():
    save("train/a.txt test/b.txt")
    with pytest.raises(ValueError, match="in/test beside in/train"):
        write("in", "written", name_of, workers=1)
    Path("tars").mkdir()
    for split in ("train", "test"):
        with tarfile.open(f"tars/pages-{split}-0.tar", "w") as tar:
            tar.add(f"in/{split}", split)
    with pytest.raises(ValueError, match=r"pages-test-0.tar beside .*'tars/pages-train-0.tar'"):
        convert("tars", "converted", workers=1)


def test_write_takes_media_with_their_labels():
    save("1.jpg 2.jpg labels.csv")
    write("in", "out", name_of, workers=1)
    assert [record["name"] for record in records("out")] == ["1.jpg", "2.jpg", "labels.csv"]


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_a_glob_over_a_saved_dataset_gives_only_its_rows(tmp_path, protocol):
    root = f"{protocol}://{tmp_path}/saved"
    current, stale, cache = "data-00000-of-00001.arrow", "data-00001-of-00002.arrow", "cache-0f3a.arrow"
    for name in (current, stale, cache):
        rows = pa.table({"text": [name]})
        with fsspec.open(f"{root}/{name}", "wb") as file, pa.ipc.new_stream(file, rows.schema) as writer:
            writer.write(rows)
    count(f"{root}/*.arrow")
    assert texts("out") == [current, stale]
    with fsspec.open(f"{root}/state.json", "w") as file:
        json.dump({"_data_files": [{"filename": current}]}, file)
    for pattern, expected in {"*.arrow": current, "*": current, "cache-*": cache}.items():
        count(f"{root}/{pattern}")
        assert texts("out") == [expected]
