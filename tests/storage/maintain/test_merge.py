import errno
import json
import os
import shutil

import pytest
from shards import by_hand
from support import cli, token_storage

from guideloom import DocumentDataset, StreamNumpyFormat, StreamStorage, merge, open_storage, verify
from guideloom.errors import SchemaError, ShardCorruptError, ShardExistsError, UnfinishedError

ALL = [[1, 2], [3], [], [4], [5, 6]]


@pytest.fixture
def inputs(tmp_path):
    token_storage(tmp_path / "a", [[[1, 2]], [], [[3], []]])
    token_storage(tmp_path / "b", [[[4], [5, 6]]], seal=False)
    return [tmp_path / "a", tmp_path / "b"]


@pytest.fixture
def no_links_across(monkeypatch):
    link = os.link

    def refusing(source, target):
        if os.path.dirname(source) != os.path.dirname(target):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        link(source, target)

    monkeypatch.setattr(os, "link", refusing)


def records(path):
    return [record["tokens"].tolist() for record in DocumentDataset(open_storage(path))]


def test_files_are_linked_and_the_result_stands_alone(inputs, tmp_path):
    report = json.loads(cli("merge", *inputs, "-o", tmp_path / "out", "--json").stdout)
    assert (report["shards"], report["records"]) == (4, 5)
    assert next((tmp_path / "out").glob("0000003.*.rows")).samefile(next(inputs[1].glob("*.rows")))
    with open_storage(inputs[1]).sync_writer(overwrite=True) as writer:
        writer.append(0, {"tokens": [9]})
    shutil.rmtree(inputs[0])
    assert (records(tmp_path / "out"), verify(tmp_path / "out")) == (ALL, [])
    assert (tmp_path / "out" / "manifest.json").exists()


def test_files_are_copied_where_they_cannot_be_linked(inputs, tmp_path, no_links_across):
    merge(inputs, tmp_path / "out")
    assert {path.stat().st_nlink for path in (tmp_path / "out").iterdir()} == {1}
    assert (records(tmp_path / "out"), verify(tmp_path / "out")) == (ALL, [])


def test_a_damaged_input_stops_it_and_a_second_run_finishes(inputs, tmp_path):
    (path,) = inputs[1].glob("*.rows")
    content = path.read_bytes()
    path.write_bytes(content[:-2])
    with pytest.raises(ShardCorruptError, match=path.name):
        merge(inputs, tmp_path / "out")
    with pytest.raises(UnfinishedError, match="merge again"):
        open_storage(tmp_path / "out")
    with pytest.raises(ShardExistsError):
        merge(inputs[:1], tmp_path / "out")
    path.write_bytes(content)
    merge(inputs, tmp_path / "out")
    assert (records(tmp_path / "out"), verify(tmp_path / "out")) == (ALL, [])


def test_other_schemas_and_used_outputs_are_refused(inputs, tmp_path):
    token_storage(tmp_path / "wide", [[[1]]], dtype=[("tokens", "u4")])
    with pytest.raises(SchemaError, match="wide.*<u4.*<u2"):
        merge([*inputs, tmp_path / "wide"], tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(ShardExistsError, match="new directory"):
        merge(inputs, inputs[0])
    assert records(inputs[0]) == ALL[:3]


def test_one_tokenizer_under_two_names_merges_and_another_does_not(tmp_path):
    for name, fingerprint in [("by name", "same"), ("by file", "same"), ("other", "other")]:
        token_storage(tmp_path / name, [[[1]]], seal=False)
        content = by_hand.load(tmp_path / name / "0000000.json")
        content["schema"]["attributes"] = {"tokenizer": {"name": name, "fingerprint": fingerprint}}
        by_hand.save(tmp_path / name / "0000000.json", content)
    with pytest.raises(SchemaError, match="other"):
        merge([tmp_path / "by name", tmp_path / "other"], tmp_path / "out")
    merge([tmp_path / "by name", tmp_path / "by file"], tmp_path / "out")
    assert records(tmp_path / "out") == [[1], [1]]


def test_an_output_that_is_a_file_is_named(inputs, tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(NotADirectoryError, match="out is a file"):
        merge(inputs, tmp_path / "out")


def test_chat_templates_must_agree_where_they_are_known(tmp_path):
    for name, template in {"a": "{{ one }}", "b": "{{ other }}", "unknown": None}.items():
        storage = StreamStorage(tmp_path / name, StreamNumpyFormat("u2"))
        with storage.sync_writer(attributes={"chat_template": template} if template else None) as writer:
            writer.append(0, [1])
    with pytest.raises(SchemaError, match="different chat templates"):
        merge([tmp_path / "a", tmp_path / "unknown", tmp_path / "b"], tmp_path / "refused")
    for other, attributes in {"a": {"chat_template": "{{ one }}"}, "unknown": {}}.items():
        merge([tmp_path / "a", tmp_path / other], tmp_path / f"with {other}")
        with open_storage(tmp_path / f"with {other}").sync_reader() as reader:
            assert reader.attributes == attributes


def test_a_storage_is_not_taken_for_a_list_of_paths(inputs, tmp_path):
    with pytest.raises(TypeError, match="list of paths.*not a storage"):
        merge(open_storage(inputs[0]), tmp_path / "out")
