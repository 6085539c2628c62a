"""Running a build again whose shards an earlier release made, by other rules for conversations and ids."""

import json

import pytest
from chat_support import answer, user
from corpus_support import column, jsonl, tree

from guideloom.corpus import build
from guideloom.errors import RecordError, ShardExistsError

CHATS = [{"messages": [user(f"Q{n}"), answer("A")]} for n in range(4)]
OPTIONS = {"shard_bytes": 80, "workers": 1}


def as_made_by(path, rules):
    """Rewrite the reports. Release 0.1.0 made conversations by the rules 0, and 0.2.0 by the rules 1."""
    for file in path.glob("build/shard-*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"masks": rules}))


@pytest.fixture(params=["file", "items"])
def inputs(request, tmp_path):
    return (lambda records: records) if request.param == "items" else lambda rows: jsonl(tmp_path / "a.jsonl", rows)


def test_a_finished_build_that_is_right_is_kept_as_it_is(tmp_path, inputs):
    source, out = inputs(CHATS), tmp_path / "out"
    shards = build(source, out, chat=True, validation=0.5, **OPTIONS).shards
    as_made_by(out, 1)
    before = tree(out)
    assert build(source, out, chat=True, validation=0.5, **OPTIONS).shards_kept == shards > 1
    assert tree(out) == before


def test_a_finished_chat_build_of_the_first_release_is_refused(tmp_path, inputs):
    source, out = inputs(CHATS), tmp_path / "out"
    build(source, out, chat=True, **OPTIONS)
    as_made_by(out, 0)
    before = tree(out)
    with pytest.raises(ShardExistsError, match=r"0\.1\.0.*--overwrite"):
        build(source, out, chat=True, **OPTIONS)
    assert tree(out) == before
    summary = build(source, out, chat=True, overwrite=True, **OPTIONS)
    assert (summary.shards_kept, summary.documents) == (0, 4)


def test_a_finished_build_that_learned_a_bad_answer_is_refused(tmp_path):
    rows = [{"prompt": "Q", "completion": text, "label": label} for text, label in [("good", 1), ("bad", 0)]]
    source, out = jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out"
    options = {"schema": "prompt-completion", "on_error": "skip"}
    build(source, out, ignore="label", **options)
    as_made_by(out, 1)
    with pytest.raises(ShardExistsError, match="earlier GuideLoom.*--overwrite"):
        build(source, out, **options)
    assert build(source, out, overwrite=True, **options).documents == 1


def test_a_finished_build_that_learned_padding_is_refused(tmp_path, monkeypatch):
    source, out = jsonl(tmp_path / "a.jsonl", [{"text": [7, 0], "attention_mask": [1, 0]}]), tmp_path / "out"
    with monkeypatch.context() as earlier:
        earlier.setattr("guideloom.corpus.make.from_text._token_ids._KEYS", ())
        build(source, out)
    assert column(out) == [[7, 0, 256]]
    with pytest.raises(ShardExistsError, match="earlier GuideLoom.*--overwrite"):
        build(source, out)
    build(source, out, overwrite=True)
    assert column(out) == [[7, 256]]


@pytest.mark.parametrize("rules", [0, 1])
def test_an_interrupted_build_is_finished_by_one_set_of_rules(tmp_path, rules):
    with pytest.raises(RecordError):
        build([*CHATS[:3], {}], tmp_path, chat=True, shard_bytes=1, workers=1)
    as_made_by(tmp_path, rules)
    summary = build(CHATS, tmp_path, chat=True, shard_bytes=1, workers=1)
    assert (summary.shards_kept, summary.documents) == (0, 4)
