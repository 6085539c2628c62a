"""Fine-tuning data with the quirks that it has once it is published or exported."""

import csv
import json
import warnings

import pytest
from chat_support import END, answer, built, marked, user

from guideloom.corpus import build
from guideloom.errors import RecordError

SYSTEM = {"role": "system", "content": "S"}
WHOLE = {"chosen": [user("Q"), answer("A")], "rejected": [user("Q"), answer("B")]}


def pair_after(prompt):
    return f"{prompt}<b>assistant:«A<e>»{END}{prompt}<b>assistant:B<e>"


@pytest.mark.parametrize("answers", [WHOLE, {"chosen": "A", "rejected": "B"}, {"chosen": answer("A"), "rejected": "B"}])
def test_messages_that_end_in_the_chosen_answer_are_not_all_prompt(tmp_path, answers):
    record = {"messages": WHOLE["chosen"], **answers}
    assert built(tmp_path, record, schema="preference") == pair_after("<b>user:Q<e>")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [SYSTEM, user("Q")], **WHOLE},
        {"prompt": [user("Q")], **{side: [SYSTEM, *messages] for side, messages in WHOLE.items()}},
    ],
)
def test_a_question_in_both_the_prompt_and_the_answers_comes_once(tmp_path, record):
    assert built(tmp_path, record, schema="preference") == pair_after("<b>system:S<e><b>user:Q<e>")


def test_two_whole_texts_are_not_cut_into_a_question_and_answers(tmp_path):
    record = {"chosen": "Human: Hi\n\nAssistant: I am well", "rejected": "Human: Hi\n\nAssistant: I am ill"}
    with pytest.raises(RecordError, match="where the user's message ends"):
        built(tmp_path, record, schema="preference")


def test_the_history_of_a_pair_is_not_dropped(tmp_path):
    record = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    assert built(tmp_path, record | {"history": "[]"}, schema="preference") == pair_after("<b>user:Q<e>")
    with pytest.raises(RecordError, match="'history' is read only beside an 'instruction'"):
        built(tmp_path, record | {"history": [["Q0", "A0"]]}, schema="preference")


def test_a_false_label_in_a_table_is_not_learned(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion,label\nQ,good,True\nQ,bad,False\nQ,worse,FALSE\n")
    assert build(tmp_path / "a.csv", tmp_path / "out", schema="prompt-completion", on_error="skip").skipped == 2
    assert marked(tmp_path / "out") == [f"Q«good{END}»"]


@pytest.mark.parametrize("cell", ["[5, 6, 7]", "[  5  16 107]"])
def test_ids_that_are_spelled_as_text_are_refused(tmp_path, cell):
    (tmp_path / "a.csv").write_text(f'input_ids,tokens\n"{cell}",[1] A note\n')
    with pytest.raises(RecordError, match="spells a list of ids"):
        build(tmp_path / "a.csv", tmp_path / "ids", text_field="input_ids")
    with warnings.catch_warnings(action="error"):
        build(tmp_path / "a.csv", tmp_path / "text", text_field="tokens")


@pytest.mark.parametrize("schema", [None, "messages", "prompt-completion"])
def test_a_table_names_its_schema(tmp_path, schema):
    (tmp_path / "a.csv").write_text("instruction,input,output\nDo,this,Done\n")
    with pytest.raises(RecordError, match="Give --schema alpaca"):
        build(tmp_path / "a.csv", tmp_path / "out", schema=schema)


def test_a_table_names_its_schema_though_a_row_is_wider(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\nSort these,a;b;c;d\n")
    with pytest.raises(RecordError, match="Give --schema prompt-completion"):
        build(tmp_path / "a.csv", tmp_path / "out")


@pytest.mark.parametrize(
    "cells",
    [
        [[{"from": "human", "value": "Q"}], {"from": "gpt", "value": "A"}, {"from": "gpt", "value": "B"}],
        [[user("Q")], answer("A"), answer("B")],
    ],
)
def test_a_pair_of_messages_in_a_table(tmp_path, cells):
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([["conversations", "chosen", "rejected"], map(json.dumps, cells)])
    assert built(tmp_path, tmp_path / "a.csv", schema="preference") == pair_after("<b>user:Q<e>")
