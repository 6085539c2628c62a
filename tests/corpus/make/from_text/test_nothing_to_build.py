"""Arguments of `build` that cannot give the dataset that was meant."""

import pytest
from corpus_support import jsonl, texts

from guideloom import GuideLoomError, open_storage
from guideloom.corpus import build
from guideloom.errors import RecordError


@pytest.mark.parametrize("records", [[], ["", ""], [{"body": "a"}]])
def test_a_build_without_any_document_is_refused_and_does_not_open(tmp_path, records):
    with pytest.raises(RecordError, match="no documents"):
        build(iter(records), tmp_path, on_error="skip")
    with pytest.raises(GuideLoomError):
        open_storage(tmp_path).sync_reader()


def test_file_names_from_an_iterator_are_refused(tmp_path):
    name = str(jsonl(tmp_path / "a.jsonl", ["a"]))
    with pytest.raises(ValueError, match="pass a list of them"):
        build(iter([name]), tmp_path / "out")
    build([{"text": name}], tmp_path / "out")
    assert texts(tmp_path / "out") == [name]


@pytest.mark.parametrize("argument", ["tokenizer", "chat_template"])
def test_a_url_is_refused_without_its_password(tmp_path, argument):
    with pytest.raises(ValueError, match=f"{argument} cannot be a URL") as raised:
        build(iter(["a"]), tmp_path, chat=True, **{argument: "http://me:secret@127.0.0.1:9/a.json"})
    assert "secret" not in str(raised.value)
