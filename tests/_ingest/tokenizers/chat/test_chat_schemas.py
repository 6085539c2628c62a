"""The shapes of fine-tuning data, masks that come with ids, and what a build reports of them."""

import json
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from chat_support import END, TEMPLATE, answer, built, marked, user
from corpus_support import GPT2, column, jsonl
from support import cli
from tokenizers import Tokenizer

from guideloom import CausalLMDataset, PackedDataset, open_storage
from guideloom.corpus import build
from guideloom.errors import RecordError, ShardExistsError

EXAMPLES = {
    "messages": {"messages": [user("Q"), answer("A")]},
    "sharegpt": {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    "alpaca": {"instruction": "Q", "input": "", "output": "A"},
    "prompt-completion": {"prompt": [user("Q")], "completion": [answer("A")]},
    "preference": {"prompt": [user("Q")], "chosen": [answer("A")], "rejected": [answer("B")]},
}
EXCHANGE = "<b>user:Q<e><b>assistant:«A<e>»"


def command(*arguments):
    return cli(*arguments).stdout


def saved(folder, records, kind):
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), folder / "a.parquet")
        return folder / "a.parquet"
    return jsonl(folder / "a.jsonl", records) if kind == "jsonl" else iter(records)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "items"])
@pytest.mark.parametrize("schema", EXAMPLES)
def test_each_schema_and_the_error_for_each_other(tmp_path, schema, kind):
    assert built(tmp_path, saved(tmp_path, [EXAMPLES[schema]], kind), schema=schema).startswith(EXCHANGE)
    for wrong in {None, *EXAMPLES} - {schema}:
        with pytest.raises(RecordError, match=f"--schema {schema}"):
            build(saved(tmp_path, [EXAMPLES[schema]], kind), tmp_path / f"as {wrong}", schema=wrong)


def test_sharegpt_with_tools(tmp_path):
    turns = [("human", "Q"), ("function_call", '{"name": "dye", "arguments": {"vat": 2}}'), ("observation", "ok")]
    conversations = [{"from": name, "value": value} for name, value in [*turns, ("gpt", "A")]]
    record = {"conversations": conversations, "system": "S", "tools": '[{"name": "dye"}]'}
    assert built(tmp_path, record, "{{ tools | tojson }}" + TEMPLATE, schema="sharegpt") == (
        '[{"name": "dye"}]<b>system:S<e><b>user:Q<e><b>assistant:«dye{"vat": 2}<e>»<b>tool:ok<e><b>assistant:«A<e>»'
    )


def test_alpaca_with_input_and_history_and_as_a_table(tmp_path):
    record = {"instruction": "Do", "input": "this", "output": "Done", "history": [["Q", "A"]]}
    expected = "<b>user:Do\n\nthis<e><b>assistant:«Done<e>»"
    assert built(tmp_path, record, schema="alpaca") == EXCHANGE + expected
    (tmp_path / "a.csv").write_text("instruction,input,output\nDo,this,Done\n")
    assert built(tmp_path, tmp_path / "a.csv", schema="alpaca") == expected


def test_answers_in_a_prompt_are_not_learned(tmp_path):
    record = {"prompt": [user("Q0"), answer("A0"), user("Q")], "completion": [answer("A")]}
    assert built(tmp_path, record, schema="prompt-completion") == "<b>user:Q0<e><b>assistant:A0<e>" + EXCHANGE


@pytest.mark.slow
def test_two_texts_are_joined_unless_a_template_is_asked_for(tmp_path):
    record = {"prompt": f"The {END} warp is ", "completion": "taut."}
    found = built(tmp_path, record, None, schema="prompt-completion", tokenizer=GPT2, as_text="all")
    assert found == f"The {END} warp is« taut.{END}»"
    reference = Tokenizer.from_pretrained(GPT2)
    reference.encode_special_tokens = True
    assert column(tmp_path / "out") == [[*reference.encode(record["prompt"] + "taut.").ids, 50256]]
    assert built(tmp_path, {"prompt": "Q", "completion": "A"}, schema="prompt-completion") == EXCHANGE


def test_a_completion_that_is_json_stays_text(tmp_path):
    build([{"prompt": "", "completion": '[{"role": "dyer"}]'}], tmp_path, schema="prompt-completion")
    assert marked(tmp_path) == [f'«[{{"role": "dyer"}}]{END}»']


@pytest.mark.parametrize(
    ("record", "options"),
    [
        (EXAMPLES["preference"], {}),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {}),
        ({"ask": "Q", "chosen": "A", "rejected": "B"}, {"text_field": "ask"}),
        ({"chosen": [user("Q"), answer("A")], "rejected": [user("Q"), answer("B")]}, {}),
        ({"prompt": "Q", "chosen": [user("Q"), answer("A")], "rejected": [user("Q"), answer("B")]}, {}),
        ({"prompt": [user("Q")], "chosen": [user("Q"), answer("A")], "rejected": [user("Q"), answer("B")]}, {}),
        ({"messages": [user("Q")], "chosen": answer("A"), "rejected": answer("B")}, {}),
        ({"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"}, {}),
        (
            {"conversations": [{"from": "human", "value": "Q"}]}
            | {"chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}},
            {},
        ),
    ],
)
def test_a_pair_is_one_record(tmp_path, record, options):
    prompt, out = "<b>user:Q<e><b>assistant:", tmp_path / "out"
    assert built(tmp_path, record, schema="preference", **options) == f"{EXCHANGE}{END}{prompt}B<e>"
    assert marked(out, "rejected") == [f"{prompt}A<e>{END}«{prompt}B<e>{END}»"]
    assert marked(out, "rejected_mask") == [f"{prompt}A<e>{END}{prompt}«B<e>»{END}"]
    with open_storage(out).sync_reader() as reader:
        assert reader.attributes["schema"] == "preference"


def test_training_views_learn_only_the_chosen_answer(tmp_path):
    build([{"chosen": "It is warm", "rejected": "It is wet"}] * 2, tmp_path, schema="preference")
    assert marked(tmp_path)[0] == f"It is« warm{END}»It is wet{END}"
    for view in (CausalLMDataset, PackedDataset):
        labels = view(open_storage(tmp_path), 21, shift_labels=False, overflow="split")[0]["labels"]
        assert labels[labels != -100].tolist() == [*b" warm", 256]


def test_pairs_are_skipped_and_held_out_whole(tmp_path):
    records = [{"prompt": f"Q{n % 20}:", "chosen": f"A{n}", "rejected": "B" * (n != 7)} for n in range(60)]
    summary = build(records, tmp_path, schema="preference", validation=0.5, on_error="skip", shard_bytes=700, workers=1)
    assert (summary.skipped, summary.documents + summary.validation_documents) == (1, 59) and summary.shards > 1
    sides = [marked(tmp_path), marked(tmp_path / "validation")]
    assert all(pair.count(END) == 2 for side in sides for pair in side)
    prompts = [{pair.partition(":")[0] for pair in side} for side in sides]
    assert all(prompts) and prompts[0].isdisjoint(prompts[1])


@pytest.mark.parametrize(
    ("schema", "record", "message"),
    [
        ("sharegpt", {"conversations": [user("Q"), answer("A")]}, "--schema messages --text-field conversations"),
        ("sharegpt", {"conversations": [{"from": "narrator", "value": "Q"}]}, "from 'narrator'"),
        ("messages", {"messages": EXAMPLES["sharegpt"]["conversations"]}, "--schema sharegpt"),
        ("messages", {"messages": [user("Q"), answer("A", role="Assistant"), answer("B")]}, "Name it 'assistant'"),
        ("prompt-completion", {"prompt": None, "completion": "A"}, "'prompt' is null"),
        (
            "preference",
            {"prompt": "P", "chosen": [user("Q"), answer("A")], "rejected": [user("Q"), answer("B")]},
            "among",
        ),
        ("alpaca", {"instruction": "Q", "output": 4}, "'output' must be text"),
        ("alpaca", {"instruction": "Q", "output": ""}, "nothing would be learned"),
        ("prompt-completion", {"prompt": "Q", "completion": "A", "label": False}, "not to learn"),
        ("prompt-completion", {"prompt": "Q", "completion": "A", "system": "S"}, "give --chat"),
        ("preference", {"prompt": "Q", "chosen": "A", "rejected": "A"}, "prefers a text to itself"),
        ("preference", {"query": "Q", "chosen": "A", "rejected": "B"}, "name the prompt with --text-field"),
    ],
)
def test_bad_records(tmp_path, schema, record, message):
    with pytest.raises(RecordError, match=message):
        build([record], tmp_path, schema=schema)


@pytest.mark.parametrize(
    "options",
    [{"schema": "dpo"}, {"train_on": "last"}, {"chat": True, "train_on": "first"}, {"template_kwargs": {}}]
    + [{"chat": True, "template_kwargs": value} for value in ("{}", {"messages": []})],
)
def test_bad_options(tmp_path, options):
    with pytest.raises((ValueError, TypeError), match=r"schema|train.on|template.kwargs"):
        build([EXAMPLES["messages"]], tmp_path, **options)
    assert not any(tmp_path.iterdir())


# Ids that come with a mask

IDS = {"text_field": "input_ids", "tokenizer": "ids:50", "eos_token": 2}


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "items"])
@pytest.mark.parametrize("key", ["labels", "loss_mask", "completion_mask", "assistant_masks"])
def test_masks_beside_ids_are_stored(tmp_path, key, kind):
    whole, part = ([7, 8, 2], [-100, 8, 9]) if key == "labels" else ([1, 1, 1], [0, 1, 1])
    records = [{"input_ids": [7, 8, 2], key: whole}, {"input_ids": [7, 8, 9], key: part}, {"input_ids": [5]}]
    summary = build(saved(tmp_path, records, kind), tmp_path / "out", shard_bytes=50, workers=1, **IDS)
    assert column(tmp_path / "out") == [[7, 8, 2], [7, 8, 9, 2], [5, 2]]
    assert column(tmp_path / "out", "loss_mask") == [[1, 1, 1], [0, 1, 1, 1], [1, 1]]
    assert summary.learned_tokens == 8


def test_several_masks_must_all_agree_and_classes_are_none(tmp_path):
    record = {"input_ids": [7, 8, 9], "completion_mask": [0, 1, 1], "assistant_masks": [1, 1, 0]}
    build([record], tmp_path / "both", **IDS)
    assert column(tmp_path / "both", "loss_mask") == [[0, 1, 0, 0]]
    assert build([{"input_ids": [7, 8], "labels": [3]}], tmp_path / "classes", **IDS).learned_tokens is None


@pytest.mark.parametrize(
    ("before", "mask", "message"),
    [
        (1, {"labels": [-100, 9, 2]}, "without a shift"),
        (1, {"loss_mask": [0, 1]}, "2 values, but there are 3 ids"),
        (1, {"loss_mask": [0, 0.5, 1]}, "only 0 and 1"),
        (1, {"loss_mask": [0, 0, 0]}, "nothing would be learned"),
        (1000, {"loss_mask": [0, 1, 1]}, "the first 1,000 records had none"),
    ],
)
def test_bad_masks(tmp_path, before, mask, message):
    with pytest.raises(RecordError, match=message):
        build([{"input_ids": [5]}] * before + [{"input_ids": [7, 8, 9], **mask}], tmp_path, **IDS)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "items"])
@pytest.mark.parametrize("name", ["text", "encoded", "inner.ids"])
def test_masks_are_read_beside_ids_of_any_name(tmp_path, name, kind):
    record = {name.removeprefix("inner."): [7, 8, 9], "labels": [-100, 8, 9]}
    records = [{"inner": record} if "." in name else record]
    build(saved(tmp_path, records, kind), tmp_path / "out", **IDS | {"text_field": name})
    assert column(tmp_path / "out", "loss_mask") == [[0, 1, 1, 1]]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "items"])
@pytest.mark.parametrize("name", ["input_ids", "text"])
def test_padding_is_removed(tmp_path, name, kind):
    padded = [([7, 8, 2, 2], [1, 1, 0, 0]), ([99, 99, 5, 2], [0, 0, 1, 1]), ([3, 4], [1, 1]), ([0, 0], [0, 0])]
    records = [{name: ids, "attention_mask": mask} for ids, mask in padded]
    summary = build(saved(tmp_path, records, kind), tmp_path / "out", **IDS | {"text_field": name})
    assert column(tmp_path / "out") == [[7, 8, 2], [5, 2], [3, 4, 2]]
    assert (summary.empty, summary.learned_tokens) == (1, None)


def test_a_mask_loses_its_padding_too(tmp_path):
    record = {"input_ids": [0, 7, 8, 0], "attention_mask": [0, 1, 1, 0], "labels": [-100, -100, 8, -100]}
    build([record], tmp_path, **IDS)
    assert (column(tmp_path), column(tmp_path, "loss_mask")) == ([[7, 8, 2]], [[0, 1, 1]])


def test_padding_that_nothing_marks_is_refused(tmp_path):
    for ids in [7, 2, 2, 2], [7, 0, 0, 0], [0, 0, 0, 7]:
        with pytest.raises(RecordError, match="looks like padding"):
            build([{"input_ids": ids}], tmp_path, **IDS)
    build([{"input_ids": [7, 2, 2, 2]}], tmp_path, ignore="padding", **IDS)
    assert column(tmp_path) == [[7, 2, 2, 2]]


def test_labels_that_are_no_mask_can_be_ignored(tmp_path):
    records = [{"input_ids": [7, 8], "labels": [-100, 3]}]
    with pytest.raises(RecordError, match="--ignore labels"):
        build(records, tmp_path, **IDS)
    assert build(records, tmp_path, ignore="labels", **IDS).learned_tokens is None


# Reports and reruns


def test_the_commands_give_the_learned_share_and_the_validation_split(tmp_path):
    records = [{"prompt": f"Q{n:02d}", "chosen": "Yes", "rejected": "No"} for n in range(40)]
    source, out = jsonl(tmp_path / "a.jsonl", records), tmp_path / "out"
    (tmp_path / "t.jinja").write_text("{{ mood }}" + TEMPLATE)
    options = ["--schema", "preference", "--validation", "0.3", "--train-on", "last"]
    options += ["--chat-template", tmp_path / "t.jinja", "--template-kwargs", '{"mood": "calm"}']
    summary = command("build", source, "-o", out, *options)
    masks, held_out = sum(column(out, "loss_mask"), []), len(column(out / "validation"))
    for text in (summary, command("inspect", out)):
        assert f"learned     {sum(masks):,} tokens ({sum(masks) / len(masks):.1%})" in text
        assert f"validation  {held_out} more documents" in text
    facts = json.loads(command("inspect", out, "--json"))
    assert (facts["learned"]["tokens"], facts["validation"]["documents"]) == (sum(masks), held_out)
    shown = command("show", out, "0")
    assert "| calm<b>user" in shown and "+ Yes<e>" in shown and "- No<e>" in shown


def test_many_records_skipped_for_one_cause_get_a_warning(tmp_path):
    good, bad = [[user("Q"), answer("A")]] * 60, [[*[user("Q")] * n, answer(None)] for n in range(20)]
    with pytest.warns(UserWarning, match=r"20 of 80 records \(25%\) were skipped for one cause: the content of"):
        summary = build(iter(good + bad), tmp_path / "many", chat=True, on_error="skip", shard_bytes=2000, workers=1)
    assert summary.skipped_by_cause == {"the content of message N is not text": 20}
    with warnings.catch_warnings(action="error"):
        build(iter(good + bad[:2]), tmp_path / "few", chat=True, on_error="skip")


def test_the_validation_split_goes_by_the_rendered_text(tmp_path):
    build(iter([[user(f"Q{n}{END}"), answer("A")] for n in range(40)]), tmp_path, chat=True, validation=0.5)
    hashed = "user:\nQ{}\U0010fffd256\U0010fffd\n\nassistant:\nA" + END
    expected = [n for n in range(40) if xxhash.xxh3_64_intdigest(hashed.format(n).encode()) < 2**63]
    assert marked(tmp_path / "validation") == [f"user:\nQ{n}{END}\n\nassistant:\n«A{END}»" for n in expected]


@pytest.mark.parametrize("change", [{"train_on": "last"}, {"template_kwargs": {"tools": [1]}}, {"as_token": END}])
def test_other_options_are_other_settings(tmp_path, change):
    build([EXAMPLES["messages"]], tmp_path, chat=True)
    with pytest.raises(ShardExistsError, match=next(iter(change))):
        build([EXAMPLES["messages"]], tmp_path, chat=True, **change)
