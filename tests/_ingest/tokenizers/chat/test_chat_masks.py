"""What is learned of a conversation, and that nothing of it is lost, on templates and tokenizers of many kinds."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_support import CALLS, END, PROMPT, TEMPLATE, WITH_TOOLS, answer, built, call, marked, save_tokenizer, user
from corpus_support import GPT2, TOKENIZERS_1, WORDS, column, jsonl
from support import python
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from guideloom.corpus import build
from guideloom.errors import RecordError

RESULT = {"role": "tool", "content": "ok"}
TWO_TURNS = [user("Q1"), answer("A1"), user("Q2"), answer("A2")]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKS_LAST = TEMPLATE.replace(
    "{{ m.content }}",
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
)


def tool(name, parameter):
    # The keys are sorted, as older versions of pyarrow sort them when they make a table of dicts.
    return {"function": {"name": name, "parameters": {"properties": {parameter: {"type": "x"}}}}, "type": "function"}


# Where answers start and stop


def test_calls_and_reasoning_where_no_prefix_renders_as_a_prefix(tmp_path):
    messages = [user("Q"), call("dye", {"vat": 2}) | {"reasoning": "R1"}, RESULT, answer("A", thinking="R2")]
    assert built(tmp_path, messages, THINKS_LAST) == (
        '<b>user:Q<e><b>assistant:«dye{"vat": 2}<e>»<b>tool:ok<e><b>assistant:«<think>R2</think>A<e>»'
    )
    summary = build(iter([messages] * 3), tmp_path / "counted", chat=True, chat_template=THINKS_LAST, shard_bytes=1)
    assert summary.dropped_reasoning == 3


def test_reasoning_that_is_cut_from_the_content_is_counted(tmp_path):
    template = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
    messages = [user("Q"), answer("<think>R1</think>A1"), user("Q"), answer("<think>R2</think>A2")]
    assert build(iter([messages]), tmp_path, chat=True, chat_template=template).dropped_reasoning == 1


def test_a_template_that_cuts_the_last_answers_reasoning_is_refused(tmp_path):
    template = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    messages = [user("Q"), answer("<think>R</think>A")]
    with pytest.raises(RecordError, match="leaves out the reasoning of its last answer"):
        built(tmp_path, messages, template)
    assert built(tmp_path, messages, template, ignore="reasoning").endswith("«A<e>»")


def test_the_next_role_ends_a_turn(tmp_path):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}" + CALLS + "{% endfor %}"
    template += "{{ '<assistant>' if add_generation_prompt }}"
    messages = [user("Q"), call("dye", {"vat": 2}), RESULT, *TWO_TURNS[1:]]
    assert built(tmp_path, messages, template, ("<user>", "<assistant>", "<tool>")) == (
        f'<user>Q<assistant>«dye{{"vat": 2}}<tool>»ok<assistant>«A1<user>»Q2<assistant>«A2{END}»'
    )


def test_a_template_in_plain_words(tmp_path):
    template = "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n\n{% endfor %}"
    template += "{{ 'Assistant:' if add_generation_prompt }}"
    assert (
        built(tmp_path, TWO_TURNS, template) == f"User: Q1\n\nAssistant:« A1\n\nUser:» Q2\n\nAssistant:« A2\n\n{END}»"
    )


def test_an_ending_of_two_tokens(tmp_path):
    found = built(tmp_path, TWO_TURNS, TEMPLATE.replace("<e>", "<r><e>"), ("<b>", "<r>", "<e>"))
    assert found == "<b>user:Q1<r><e><b>assistant:«A1<r><e>»<b>user:Q2<r><e><b>assistant:«A2<r><e>»"


@pytest.mark.slow
def test_an_ending_that_is_no_special_token(tmp_path):
    messages = [user("Hi"), answer("Hello."), user("Well?"), answer("Yes.")]
    found = built(tmp_path, messages, CHATML, tokenizer=GPT2)
    assert "assistant\n«Hello.<|im_end|>»\n<|im_start|>user" in found
    assert found.endswith(f"assistant\n«Yes.<|im_end|>\n{END}»")


def test_all_after_the_generation_prompt_is_learned(tmp_path):
    template = TEMPLATE.replace(":{{ m.content", ":{{ '<c>final<m>' if m.role == 'assistant' }}{{ m.content")
    assert built(tmp_path, TWO_TURNS[:2], template) == "<b>user:Q1<e><b>assistant:«<c>final<m>A1<e>»"


def test_a_template_that_looks_at_how_a_text_ends(tmp_path):
    template = TEMPLATE.replace("<e>", "{{ '!' if not m.content.endswith('/quick') and m.role == 'user' }}<e>")
    found = built(tmp_path, [user("Go on /quick"), answer("Done now")], template)
    assert found == "<b>user:Go on /quick<e><b>assistant:«Done now<e>»"


def test_empty_messages_and_answers_in_a_row(tmp_path):
    messages = [answer("Hi"), user(""), answer("A"), answer("B"), user("Q"), answer(" "), user("Q"), answer("C")]
    assert built(tmp_path, messages).replace("<b>assistant:", "a:").replace("<b>user:", "u:") == (
        "a:«Hi<e>»u:<e>a:«A<e>»a:«B<e>»u:Q<e>a: <e>u:Q<e>a:«C<e>»"
    )


@pytest.mark.parametrize("inside", ["", " ", " Bye."])
def test_marks_that_leave_out_the_ending_are_refused(tmp_path, inside):
    template = TEMPLATE.replace("{{ m.content }}", "{% generation %}{{ m.content }}" + inside + "{% endgeneration %}")
    with pytest.raises(ValueError, match="not learn to stop"):
        built(tmp_path, TWO_TURNS, template)


@pytest.mark.parametrize("template", [TEMPLATE, None])
@pytest.mark.parametrize(
    ("flags", "options"),
    [({"weight": 0}, {}), ({"train": False}, {}), ({"loss": False}, {}), ({"weight": 1.0}, {"train_on": "last"})],
)
def test_answers_that_are_not_to_be_learned(tmp_path, template, flags, options):
    found = built(tmp_path, [user("Q1"), answer("A1", **flags), *TWO_TURNS[2:]], template, **options)
    assert found.count("«") == 1 and "«A2" in found


# What went in comes out


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        ([user("Q"), call("dye", {})], CHATML, "no place for the tool call of message 2"),
        ([user("Q"), answer("A", reasoning_content="R")], CHATML, "no place for the reasoning of message 2"),
        ({"messages": TWO_TURNS, "tools": [tool("dye", "vat")]}, TEMPLATE, "no place for its 'tools'"),
        ([user("Q"), call("dye", {}, "Wait")], TEMPLATE.replace("content", "content if not m.tool_calls"), "beside"),
        ([{"role": "human", "content": "Q"}, answer("A")], TEMPLATE.replace("%}", "if 's' in m.role %}", 1), "'human'"),
        ([user("Q"), answer("")], TEMPLATE, "nothing would be learned"),
        ([user("Q"), answer("A", weight=0)], TEMPLATE, "nothing would be learned"),
        ([user("Q"), answer("A", weight=0.5)], TEMPLATE, "'weight' of message 2 must be 0, 1"),
        ([user("Q"), answer("", tool_calls=[{"function": {}}])], TEMPLATE, "has no 'name'"),
        ({"messages": TWO_TURNS, "chat_template_kwargs": {"messages": []}}, TEMPLATE, "without messages"),
    ],
)
def test_what_cannot_be_shown_or_learned_is_a_bad_record(tmp_path, record, template, message):
    with pytest.raises(RecordError, match=f"Item 1: .*{message}"):
        built(tmp_path, record, template)


@pytest.mark.parametrize(
    ("record", "key"),
    [
        ([user("Q"), answer("A", reasoning_content="R")], "reasoning"),
        ({"messages": [user("Q"), answer("A")], "tools": [tool("dye", "vat")]}, "tools"),
    ],
)
def test_reasoning_and_tools_that_a_template_never_shows_can_be_ignored(tmp_path, record, key):
    with pytest.raises(RecordError, match=f"--ignore {key}"):
        built(tmp_path, record, CHATML)
    assert built(tmp_path, record, CHATML, ignore=key) == built(tmp_path, [user("Q"), answer("A")], CHATML)


def test_an_answer_under_another_key_is_not_taken_for_a_missing_one(tmp_path):
    with pytest.raises(RecordError, match="no 'output' .*another key, rename"):
        built(tmp_path, {"instruction": "Q", "context": "", "response": "A"}, schema="alpaca")


@pytest.mark.parametrize("content", [None, ""])
def test_a_template_that_wants_null_content_and_arguments_as_text(tmp_path, content):
    calls = "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    template = TEMPLATE.replace(CALLS, "").replace(
        "{{ m.content }}", "{% if m.content is none %}" + calls + "{% else %}{{ m.content }}{% endif %}"
    )
    assert built(tmp_path, [user("Q"), call("dye", {"é": 2}, content)], template).endswith('«dye{"é": 2}<e>»')


@pytest.mark.parametrize("content", ["Q", [{"type": "text", "text": "Q"}]])
def test_a_template_that_wants_parts(tmp_path, content):
    template = TEMPLATE.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert built(tmp_path, [user(content), answer("A")], template) == "<b>user:Q<e><b>assistant:«A<e>»"


@pytest.mark.parametrize("template", [THINKS_LAST, None])
def test_parts_of_reasoning_are_reasoning(tmp_path, template):
    parts = [{"type": "reasoning", "text": "R"}, {"type": "text", "text": "A"}]
    assert "«<think>R</think>A" in built(tmp_path, [user("Q"), answer(parts)], template)


def test_a_records_own_system_and_variables(tmp_path):
    record = {"messages": TWO_TURNS[:2], "system": "S", "chat_template_kwargs": {"mood": "own"}}
    found = built(tmp_path, record, "{{ mood }},{{ pace }}" + TEMPLATE, template_kwargs={"mood": "all", "pace": 3})
    assert found == "own,3<b>system:S<e><b>user:Q1<e><b>assistant:«A1<e>»"


def test_a_variable_can_move_the_generation_prompt(tmp_path):
    template = THINKS_LAST + "{{ '<think></think>' if add_generation_prompt and not thinking }}"
    assert built(tmp_path, TWO_TURNS[:2], template, template_kwargs={"thinking": False}).endswith("</think>«A1<e>»")
    assert "«<think>" in built(tmp_path, TWO_TURNS[:2], template, template_kwargs={"thinking": True})


@pytest.mark.parametrize("name", ["thinknig", "think", "role"])
def test_a_variable_that_the_template_never_reads_is_refused(tmp_path, name):
    template = TEMPLATE + "{{ '<think>' if thinking }}"
    with pytest.raises(ValueError, match=f"sets '{name}', but the chat template has no such variable"):
        built(tmp_path, TWO_TURNS, template, template_kwargs={name: True})
    record = {"messages": TWO_TURNS, "chat_template_kwargs": {name: True, "notes": ""}}
    with pytest.raises(RecordError, match=f"--ignore {name}"):
        built(tmp_path, record, template)
    assert built(tmp_path, record, template, ignore=name) == built(tmp_path, TWO_TURNS, template)


@pytest.mark.parametrize("stored", ["arguments as text", "structs", "messages as text", "all as text"])
def test_as_from_clean_json(tmp_path, stored):
    records = [
        {"messages": [user("Q"), call(name, {key: "x"}, ""), RESULT, answer("A")], "tools": [tool(name, key)]}
        for name, key in [("dye", "vat"), ("spin", "speed")]
    ]
    built(tmp_path, jsonl(tmp_path / "clean.jsonl", records), WITH_TOOLS)
    expected = marked(tmp_path / "out")
    assert '«dye{"vat": "x"}<e>»' in expected[0]
    for record in records:
        function = record["messages"][1]["tool_calls"][0]["function"]
        if stored == "arguments as text":
            function["arguments"] = json.dumps(function["arguments"])
        for key, value in record.items():
            if stored in ("messages as text", "all as text"):
                record[key] = json.dumps(value) if stored == "all as text" else list(map(json.dumps, value))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    built(tmp_path, tmp_path / "a.parquet", WITH_TOOLS)
    assert marked(tmp_path / "out") == expected


# Finding the template


@pytest.mark.parametrize("name", ["x.jinja", "x.json"])
def test_a_template_is_read_from_its_file(tmp_path, name):
    (tmp_path / name).write_text(TEMPLATE if name == "x.jinja" else json.dumps({"chat_template": TEMPLATE}))
    for given in (tmp_path / name, str(tmp_path / name)):
        assert built(tmp_path, TWO_TURNS[:2], given) == "<b>user:Q1<e><b>assistant:«A1<e>»"
    with pytest.raises(FileNotFoundError, match="no file has that name"):
        built(tmp_path, TWO_TURNS, "absent.jinja")


@pytest.mark.parametrize("place", ["list", "folder", "chat_template.json"])
def test_the_tokenizers_templates(tmp_path, place):
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": WITH_TOOLS}]
    folder = save_tokenizer(tmp_path / "own", **({"chat_template": named} if place == "list" else {}))
    if place == "folder":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(WITH_TOOLS)
    elif place != "list":
        (folder / place).write_text(json.dumps({"chat_template": WITH_TOOLS}))
    records = [{"messages": TWO_TURNS[:2]}, {"messages": TWO_TURNS[:2], "tools": [{"name": "dye"}]}]
    build(records, tmp_path / "out", tokenizer=folder, chat=True)
    plain = f"<b>user:Q1<e><b>assistant:«A1<e>»{END}"
    assert marked(tmp_path / "out") == [plain, '[{"name": "dye"}]' + plain]


def test_tokens_that_only_the_config_lists(tmp_path):
    listed = {"257": {"content": "<b>", "special": True}, "258": {"content": "<e>", "special": True}}
    folder = save_tokenizer(tmp_path / "own", (), added_tokens_decoder=listed, chat_template=TEMPLATE)
    build(iter([TWO_TURNS]), tmp_path / "out", tokenizer=folder, chat=True)
    assert [id for id in column(tmp_path / "out")[0] if id > 256] == [257, 258] * 4
    reference = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(folder)
    assert column(tmp_path / "out") == [[*reference.apply_chat_template(TWO_TURNS)["input_ids"], 256]]


# Tokenizers


def with_metaspace(*specials):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="never")
    rng = random.Random(0)
    texts = [" ".join(rng.choices([*WORDS, *CHATML.split(), "user"], k=9)) for _ in range(200)]
    alphabet = list(map(chr, range(33, 127)))
    options = {"special_tokens": ["<unk>", "</s>", *specials], "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=300, **options))
    return tokenizer


def test_a_spelled_special_token_changes_no_other_text(tmp_path):
    tokenizer = with_metaspace("<b>", "<e>", "<s>")
    found = built(tmp_path, [user("a<s>b"), *TWO_TURNS[1:]], tokenizer=tokenizer)
    assert found == "<b>user:a<s>b<e><b>assistant:«A1<e>»<b>user:Q2<e><b>assistant:«A2<e>»</s>"
    assert tokenizer.token_to_id("<s>") not in column(tmp_path / "out")[0]


@pytest.mark.parametrize("template", [None, "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"])
def test_an_end_of_text_that_is_marked_normalized_is_its_id(tmp_path, template):
    tokenizer = with_metaspace()
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="always")
    tokenizer = Tokenizer.from_str(tokenizer.to_str().replace('"normalized":false', '"normalized":true'))
    built(tmp_path, TWO_TURNS, template, tokenizer=tokenizer)
    rows = zip(column(tmp_path / "out")[0], column(tmp_path / "out", "loss_mask")[0], strict=True)
    assert list(rows).count((tokenizer.token_to_id("</s>"), 1)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.x", "1.x"])
@pytest.mark.parametrize("kind", ["bytes", "bytes with markers", "metaspace", "metaspace with markers", "stripping"])
def test_masks_are_those_that_offsets_give(tmp_path, kind, release):
    if release == "1.x" and not TOKENIZERS_1.is_dir():
        pytest.skip("tokenizers 1.x is not installed beside 0.x")
    tokenizer = with_metaspace() if "metaspace" in kind else Tokenizer.from_pretrained(GPT2)
    if kind not in ("bytes", "metaspace"):
        strips = {"lstrip": kind == "stripping", "normalized": False}
        tokenizer.add_special_tokens([AddedToken("<|im_start|>", **strips), AddedToken("<|im_end|>", **strips)])
    tokenizer.post_processor = None
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    rng, words = random.Random(kind), [*WORDS, "assistant", "user\n", ".", "a" * 70, "~90417~"]

    def text():
        return rng.choice(["", " ", "\n"]) + " ".join(rng.choices(words, k=rng.randint(0, 25))) + rng.choice("x.\n")

    chats = [[turn for _ in range(6) for turn in (user(text()), answer("-" * n + text()))] for n in [1, *[0] * 24]]
    source = jsonl(tmp_path / "a.jsonl", [{"messages": [*chat, user("end")]} for chat in chats])
    options = {"tokenizer": str(tmp_path), "chat": True, "chat_template": CHATML}
    if release == "0.x":
        build(source, tmp_path / "out", **options)
    else:
        code = "import json, sys, guideloom; guideloom.corpus.build(*sys.argv[1:3], **json.loads(sys.argv[3]))"
        python(code, source, tmp_path / "out", json.dumps(options), env={"PYTHONPATH": str(TOKENIZERS_1)})
    for chat, ids, mask in zip(chats, column(tmp_path / "out"), column(tmp_path / "out", "loss_mask"), strict=True):
        whole, spans = "", []
        for message in [*chat, user("end")]:
            whole += f"<|im_start|>{message['role']}\n"
            start, whole = len(whole), f"{whole}{message['content']}<|im_end|>\n"
            spans += [(start, len(whole) - 1)] * (message["role"] == "assistant" and not message["content"].isspace())
        encoding = tokenizer.encode(whole)
        assert ids[:-1] == encoding.ids
        assert mask[:-1] == [any(a < end and b > start for start, end in spans) for a, b in encoding.offsets]


@pytest.mark.slow
def test_a_unigram_tokenizer_has_its_special_tokens_among_its_pieces(tmp_path):
    build(iter([[user("a </s> b"), answer("Yes")]]), tmp_path, tokenizer="google-t5/t5-small", chat=True)
    assert column(tmp_path)[0].count(1) == 1
    assert marked(tmp_path)[0].endswith("«Yes</s>»")


def test_a_long_conversation(tmp_path):
    found = built(
        tmp_path, TWO_TURNS * 1024, "{% for m in messages %}<b>{{ m.role }}:{{ m.content }}<e>{% endfor %}" + PROMPT, ()
    )
    assert found.count("assistant:«A1<e>»") == 1024
