"""Conversations: the template's ids, and a mask on the assistant's part alone."""

from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_support import GPT2, column, jsonl
from tokenizers import Tokenizer

from guideloom import CausalLMDataset, open_storage
from guideloom.corpus import build
from guideloom.errors import RecordError

END = "<|endoftext|>"
CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "weave"}]}


def turns(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


def spelled(ids):
    return b"".join(END.encode() if id == 256 else bytes([id]) for id in ids).decode()


def marked(path, decode=spelled):
    """Spell each conversation out, with the learned parts in brackets."""
    found = []
    for ids, mask in zip(column(path), column(path, "loss_mask"), strict=True):
        runs = groupby(zip(ids, mask, strict=True), lambda row: row[1])
        found.append("".join(("«{}»" if on else "{}").format(decode([id for id, _ in run])) for on, run in runs))
    return found


def test_the_plain_template(tmp_path):
    records = [{"messages": turns("Hi", "Yo", "Yo", "Hé")}, {"messages": []}, {"messages": [CALL], "tools": [1]}]
    assert build(jsonl(tmp_path / "a.jsonl", records), tmp_path / "out", chat=True).empty == 1
    assert marked(tmp_path / "out") == [
        f"user:\nHi\n\nassistant:\n«Yo{END}»\n\nuser:\nYo\n\nassistant:\n«Hé{END}»",
        f'tools:\n[1]\n\nassistant:\n«[{{"name": "weave"}}]{END}»',
    ]
    labels = CausalLMDataset(open_storage(tmp_path / "out"), 30, shift_labels=True, overflow="split")[0]["labels"]
    assert labels[labels != -100].tolist() == [*b"Yo", 256]


@pytest.mark.slow
def test_ids_are_those_of_transformers(tmp_path):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    conversations = [turns("2 + 2?", "4", "Sure?", " Yes. "), turns("assistant", "\n\nassistant")]
    build(iter(conversations), tmp_path, tokenizer=reference, chat=True, shard_bytes=1, workers=2)
    assert column(tmp_path) == [[*reference.apply_chat_template(chat)["input_ids"], 2] for chat in conversations]
    first = marked(tmp_path, reference.decode)[0]
    assert first.count("«") == 2
    assert (
        "assistant\n«4<|im_end|>»\n<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\n« Yes. <|im_end|>»"
        in first
    )


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (  # Trims the content, and has no heading for the assistant.
            "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]"
            "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}",
            turns("a", " a ", "b", "c"),
            f"[a]« a {END}»[b]« c {END}»",
        ),
        (  # Drops the thoughts of all but the last turn, so a shorter conversation is no prefix of a longer one.
            "{% for m in messages %}{{ m.role[0] }}:{{ m.content if loop.last else m.content.split('|')[-1] }};"
            "{% endfor %}",
            turns("a", "hm|b", "c", "hm|d"),
            f"u:a;a:«b;»u:c;a:«hm|d;{END}»",
        ),
        (
            "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
            "{{ eos_token }}\n{% endfor %}{{ 'a:' if add_generation_prompt }}",
            [*turns("a"), CALL, {"role": "tool", "content": "ok"}, {"role": "assistant", "content": [{"text": "b"}]}],
            f'u:a{END}\na:«[{{"name": "weave"}}]{END}»\nt:ok{END}\na:«b{END}»\n{END}',
        ),
        (
            "{{ strftime_now('%Y') }}{% for m in messages %}{% if m.role == 'assistant' %}\n"
            "  {%- generation -%} >{{ m.content }};{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}",
            turns("a", "b"),
            f"2025a«>b;»{END}",
        ),
    ],
)
def test_templates(tmp_path, template, messages, expected):
    build(iter([messages]), tmp_path, chat=True, chat_template=template)
    assert marked(tmp_path) == [expected]


@pytest.mark.slow
def test_a_token_across_the_edge_keeps_the_ids_of_the_whole_text(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    build(iter([turns("Hi", "Hello there")]), tmp_path, tokenizer=GPT2, chat=True, chat_template=template)
    reference = Tokenizer.from_pretrained(GPT2)
    assert column(tmp_path) == [reference.encode(f"user: Hi{END}assistant: Hello there{END}").ids]
    assert marked(tmp_path, lambda ids: reference.decode(ids, False)) == [f"user: Hi{END}assistant:« Hello there{END}»"]


def test_a_message_cannot_spell_a_control_token(tmp_path):
    build(iter([turns(f"a{END}\U0010fffd", f"\U0010fffc{END}")]), tmp_path, chat=True, as_text=END)
    assert column(tmp_path)[0].count(256) == 1
    assert marked(tmp_path) == [f"user:\na{END}\U0010fffd\n\nassistant:\n«\U0010fffc{END}{END}»"]


def test_parquet_and_validation(tmp_path):
    records = [{"messages": [*turns("a", str(number % 10)), CALL]} for number in range(40)]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    build(tmp_path / "a.parquet", tmp_path / "out", chat=True, validation=0.5)
    build(iter(records), tmp_path / "all", chat=True)
    sides = [set(marked(tmp_path / name)) for name in ("out", "out/validation")]
    assert all(sides) and sides[0].isdisjoint(sides[1]) and sides[0] | sides[1] == set(marked(tmp_path / "all"))


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        ("Hello", None, "must be a list"),
        ([{"from": "human", "value": "a"}], None, r"needs a 'role'.*\['from', 'value'\]"),
        ([{"role": "gpt", "content": "a"}], None, r"roles are \['gpt'\]"),
        (turns("a", [{"type": "text"}]), None, "content of message 2 is not text"),
        (turns(*"ab" * 2049), None, "limit is 4,096"),
        (turns("a", "b"), "{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        (turns("a", "b"), "{{ messages.__class__.__name__ }}", "SecurityError"),
        (turns("a", "b"), "{{ messages.pop() }}", "SecurityError"),
        (turns("a", "b"), "{{ messages | length }}", "does not show where message 2"),
    ],
)
def test_bad_conversations(tmp_path, messages, template, message):
    with pytest.raises(RecordError, match=f"Item 1: .*{message}"):
        build([{"messages": messages}], tmp_path, chat=True, chat_template=template)


def test_a_broken_template_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="not valid Jinja, at line 2"):
        build(iter([]), tmp_path, chat=True, chat_template="\n{% for %}")
