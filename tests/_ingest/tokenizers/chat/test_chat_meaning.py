"""What a record means is what is learned, or else the record is refused with a way out."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_support import END, TEMPLATE, answer, built, marked, save_tokenizer, user
from corpus_support import column, jsonl
from support import cli

from guideloom import open_storage
from guideloom.corpus import build
from guideloom.errors import RecordError

RECORDS = {
    "messages": {"messages": [user("Q"), answer("A")]},
    "sharegpt": {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    "alpaca": {"instruction": "Q", "output": "A"},
    "prompt-completion": {"prompt": "Q", "completion": "A"},
    "preference": {"prompt": "Q", "chosen": "A", "rejected": "B"},
}
KINDS = ["jsonl", "csv", "parquet", "items"]


def saved(folder, records, kind):
    if kind == "items":
        return iter(records)
    path = folder / f"records.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif kind == "csv":
        rows = [[json.dumps(cell) if type(cell) is list else cell for cell in row.values()] for row in records]
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows([list(records[0]), *rows])
    else:
        jsonl(path, records)
    return path


# Negatives


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("schema", "key", "good", "bad"),
    [
        ("prompt-completion", "label", 1, 0),
        ("prompt-completion", "label", "1", "0"),
        ("prompt-completion", "kto_tag", 1.0, 0.0),
        ("alpaca", "label", True, False),
        ("sharegpt", "kto_tag", True, False),
        ("messages", "label", 1, -1),
        ("alpaca", "label", "good", "bad"),
        ("messages", "weight", 1, 0),
    ],
)
def test_an_answer_that_is_marked_as_bad_is_not_learned(tmp_path, schema, key, good, bad, kind):
    records = [RECORDS[schema] | {key: label} for label in (good, bad)]
    summary = build(saved(tmp_path, records, kind), tmp_path / "out", schema=schema, on_error="skip")
    assert summary.documents == 1
    assert [f"its {key!r} marks an answer not to learn" in record.reason for record in summary.bad_records] == [True]


def test_a_label_that_is_a_class_can_be_ignored_and_kept(tmp_path):
    source = saved(tmp_path, [RECORDS["alpaca"] | {"label": label} for label in (0, 2)], "csv")
    cli("build", source, "-o", tmp_path / "out", "--schema", "alpaca", "--ignore", "label", "--keep", "label")
    assert open_storage(tmp_path / "out").column("label").tolist() == [0, 2]


# Media, and other parts of a prompt


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("schema", "key", "value", "none"),
    [
        ("messages", "images", ["loom.jpg"], []),
        ("sharegpt", "image", "loom.jpg", None),
        ("preference", "video", "loom.mp4", ""),
        ("alpaca", "context", "The mill opened in May.", ""),
        ("alpaca", "system_prompt", "Be brief.", None),
        ("prompt-completion", "input", "2, 3", "Q"),
        ("prompt-completion", "instruction", "Translate.", "Q"),
        ("messages", "system_message", "Be brief.", None),
    ],
)
def test_what_would_be_left_out_is_refused_by_its_key(tmp_path, schema, key, value, none, kind):
    records = [RECORDS[schema] | {key: each} for each in (none, value)]
    with pytest.raises(RecordError, match=rf"[23]: .*'{key}'.*--ignore {key}\)"):
        build(saved(tmp_path, records, kind), tmp_path / "out", schema=schema)
    assert build(saved(tmp_path, records, kind), tmp_path / "out", schema=schema, ignore=key).documents == 2


def test_a_context_that_the_prompt_holds_is_no_loss(tmp_path):
    record = {"instruction": "When?", "input": "It opened in May.", "context": "It opened in May.\n", "output": "May"}
    assert build([record], tmp_path, schema="alpaca").documents == 1


def test_ignoring_a_key_brings_back_the_records_that_were_skipped_for_it(tmp_path):
    source = jsonl(tmp_path / "a.jsonl", [RECORDS["alpaca"], RECORDS["alpaca"] | {"context": "C"}])
    options = {"schema": "alpaca", "on_error": "skip", "overwrite": True}
    assert build(source, tmp_path / "out", **options).documents == 1
    assert build(source, tmp_path / "out", ignore="context", **options).documents == 2


@pytest.mark.parametrize(
    ("schema", "record", "kind"),
    [
        ("messages", RECORDS["messages"] | {"image": np.zeros((2, 2))}, "images, video and sound"),
        ("messages", {"messages": [user("<image>\nQ"), answer("A")]}, "images, video and sound"),
        ("messages", {"messages": [user("Q", images=["AAAA"]), answer("A")]}, "images, video and sound"),
        ("messages", {"messages": [user([{"type": "image", "text": ""}]), answer("A")]}, "'image', and images"),
        ("messages", {"messages": [user([{"image_url": {"url": "a"}}]), answer("A")]}, "'image_url', and images"),
        ("messages", {"messages": [user("Q")]}, "a prompt without an answer"),
        ("messages", {"prompt": [user("Q")], "solution": "4"}, "a prompt without an answer"),
        ("prompt-completion", {"prompt": "Q"}, "a prompt without an answer"),
        ("preference", {"prompt": "Q"}, "a prompt without an answer"),
        ("prompt-completion", RECORDS["prompt-completion"] | {"label": False}, "KTO"),
    ],
)
def test_a_record_of_an_unsupported_kind_is_not_called_a_mistake(tmp_path, schema, record, kind):
    inputs = [record] if "image" in record else jsonl(tmp_path / "a.jsonl", [record])
    with pytest.raises(RecordError, match=f"{kind}.* not supported") as raised:
        build(inputs, tmp_path / "out", schema=schema)
    assert "Correct it" not in str(raised.value)


# Empty answers


@pytest.mark.parametrize("template", [TEMPLATE, None])
@pytest.mark.parametrize("empty", ["", " \n", []])
@pytest.mark.parametrize("at", [1, 3])
def test_an_empty_answer_is_not_learned(tmp_path, template, empty, at):
    messages = [user("Q1"), answer("A"), user("Q2"), answer("A")]
    messages[at] = answer(empty)
    found = built(tmp_path, messages, template)
    assert found.count("«") == 1 and "«A" in found


@pytest.mark.parametrize(
    ("schema", "record"),
    [
        ("prompt-completion", {"prompt": "Q", "completion": " \n"}),
        ("messages", {"messages": [user("Q"), answer("", reasoning_content="R")]}),
    ],
)
def test_a_record_whose_only_answer_says_nothing_is_a_bad_one(tmp_path, schema, record):
    with pytest.raises(RecordError, match="nothing"):
        build([record], tmp_path, schema=schema)


# Pairs without a prompt of their own


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("经线是什么？", "纵向的线。", "横向的线。"),
        ("Q: 経糸とは何ですか。", "縦の糸。", "横の糸。"),
        ("织布机很", "大", "大吗"),
        ("ผ้า", "ดี", "ดำ"),
        ("2+2=", "41", "45"),
        ("It is", " warm,yes", " warm,no"),
    ],
)
def test_the_text_that_a_pair_shares_is_its_prompt(tmp_path, prompt, chosen, rejected):
    build([{"chosen": prompt + chosen, "rejected": prompt + rejected}], tmp_path, schema="preference")
    assert marked(tmp_path) == [f"{prompt}«{chosen}{END}»{prompt}{rejected}{END}"]


# Special tokens in answers

THINKING = ("<b>", "<e>", "<think>", "</think>")
THINK, END_THINK = 259, 260


@pytest.mark.parametrize(
    ("schema", "record"),
    [
        ("messages", {"messages": [user("Q<e>"), answer("<think>R</think>A")]}),
        ("prompt-completion", {"prompt": "Q<think>", "completion": "R</think>A"}),
        ("preference", {"prompt": [user("Q")], "chosen": "A", "rejected": "<think>R</think>B"}),
    ],
)
def test_the_user_says_whether_a_special_token_in_an_answer_is_a_token(tmp_path, schema, record):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", THINKING, chat_template=TEMPLATE)
    source = jsonl(tmp_path / "a.jsonl", [record])
    options = {"tokenizer": tokenizer, "schema": schema}
    with pytest.raises(RecordError, match=r"--as-token '</think>' --as-token '<think>'; .*--as-text all"):
        build(source, tmp_path / "undecided", **options)
    with pytest.raises(RecordError, match="it spells </think>, which"):
        build(source, tmp_path / "half", as_token="<think>", **options)
    build(source, tmp_path / "text", as_text="all", **options)
    flags = ["--tokenizer", tokenizer, "--schema", schema, "--as-token", "<think>", "--as-token", "</think>"]
    cli("build", source, "-o", tmp_path / "tokens", *flags)
    (text,), (tokens,) = column(tmp_path / "text"), column(tmp_path / "tokens")
    assert [id for id in tokens if id >= THINK] == [THINK, END_THINK]
    assert [id for id in tokens if 256 <= id < THINK] == [id for id in text if id >= 256]
    assert marked(tmp_path / "tokens") == marked(tmp_path / "text")


@pytest.mark.parametrize(
    "options",
    [{"chat": True, "as_token": "<absent>"}, {"chat": True, "as_token": END, "as_text": END}, {"as_token": END}],
)
def test_choices_of_tokens_that_cannot_hold_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match="--as-token"):
        build([RECORDS["messages"]], tmp_path, **options)


# The stored template


def stored_template(path):
    with open_storage(path).sync_reader() as reader:
        return reader.attributes.get("chat_template")


def test_the_template_that_was_used_is_stored(tmp_path):
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "{{ tools }}" + TEMPLATE}]
    tokenizer = save_tokenizer(tmp_path / "tokenizer", chat_template=named)
    records = [{"prompt": [user(f"Q{n}")], "completion": "A"} for n in range(9)]
    options = {"tokenizer": tokenizer, "schema": "prompt-completion"}
    build(records, tmp_path / "own", **options)
    build(records, tmp_path / "given", chat_template="!" + TEMPLATE, validation=0.5, **options)
    build([RECORDS["prompt-completion"]], tmp_path / "texts", **options)
    assert stored_template(tmp_path / "own") == {entry["name"]: entry["template"] for entry in named}
    assert stored_template(tmp_path / "given") == stored_template(tmp_path / "given" / "validation") == "!" + TEMPLATE
    assert stored_template(tmp_path / "texts") is None


def test_transformers_renders_our_plain_template_to_the_same_ids(tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = save_tokenizer(tmp_path / "tokenizer")
    messages = [user("Q1"), answer("A1"), user("Q2"), answer("A2", reasoning_content="R")]
    build(iter([messages]), tmp_path / "out", tokenizer=folder, chat=True, eos_token="<e>")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.chat_template = stored_template(tmp_path / "out")
    (ids,), (mask,) = column(tmp_path / "out"), column(tmp_path / "out", "loss_mask")
    assert tokenizer.apply_chat_template(messages)["input_ids"] == ids
    assert tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"] == ids[: mask.index(1)]


def test_masks_are_read_under_their_other_names(tmp_path):
    record = {"text": [5, 6, 7, 0], "attention_masks": [1, 1, 1, 0], "label_ids": [-100, 6, 7, 0]}
    build([record], tmp_path / "ids")
    assert column(tmp_path / "ids", "loss_mask") == [[0, 1, 1, 1]]
    messages = [user("Q"), answer("A") | {"training": False}]
    with pytest.raises(RecordError, match="learn"):
        build([{"messages": messages}], tmp_path / "chat", chat=True)
