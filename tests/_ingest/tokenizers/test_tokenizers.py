"""Stored ids are the tokenizer's own, under tokenizers 0.x and 1.x and tiktoken."""

import json
from pathlib import Path

import pytest
import tiktoken
from corpus_support import GPT2, TOKENIZERS_1, column, jsonl, prose, word_tokenizer
from support import cli, python
from tokenizers import Tokenizer

from guideloom import open_storage
from guideloom.corpus import build
from guideloom.errors import RecordError


@pytest.fixture(params=["0.x", "1.x"])
def build_on(request):
    """Build with either release of tokenizers. The newer one runs in a process of its own."""
    if request.param == "0.x":
        return lambda source, out, **options: build(source, out, workers=2, **options)
    if not TOKENIZERS_1.is_dir():
        pytest.skip("tokenizers 1.x is not installed beside 0.x")
    code = """
        import json, sys, tokenizers, guideloom
        assert tokenizers.__version__.startswith("1.")
        guideloom.corpus.build(*sys.argv[1:3], workers=2, **json.loads(sys.argv[3]))
    """
    environment = {"PYTHONPATH": str(TOKENIZERS_1)}
    return lambda source, out, **options: python(code, source, out, json.dumps(options, default=str), env=environment)


def identity(path):
    with open_storage(path).sync_reader() as reader:
        return reader.attributes["tokenizer"]


def dtype(path):
    return open_storage(path).storage_format.stream_dtype["tokens"]


@pytest.mark.slow
def test_gpt2_document_by_document(tmp_path, build_on):
    documents = [*prose(200), Path(json.decoder.__file__).read_text() * 120, "a <|endoftext|> b", " " * 5000 + "x"]
    assert len(documents[200]) > 2**20  # More than a whole batch.
    build_on(jsonl(tmp_path / "a.jsonl", documents), tmp_path / "out", tokenizer=GPT2, shard_bytes=2**20)
    reference = Tokenizer.from_pretrained(GPT2)
    reference.encode_special_tokens = True
    stored = column(tmp_path / "out")
    assert stored == [[*reference.encode(text).ids, 50256] for text in documents]
    assert stored[-2].count(50256) == 1
    assert dtype(tmp_path / "out") == "<u2"
    fingerprint = "49210ffcbc4ddc8d794a08eada8280da"
    assert identity(tmp_path / "out") == {
        "name": GPT2,
        "fingerprint": fingerprint,
        "vocab_size": 50257,
        "eos_id": 50256,
    }


@pytest.mark.slow
def test_the_fingerprint_is_the_same_by_file_and_by_object(tmp_path):
    given = Tokenizer.from_pretrained(GPT2)
    given.enable_truncation(2)
    given.save(str(tmp_path / "saved.json"))
    for number, tokenizer in enumerate([tmp_path / "saved.json", given]):
        build(iter(["one two three"]), tmp_path / str(number), tokenizer=tokenizer)
        assert identity(tmp_path / str(number))["fingerprint"] == "49210ffcbc4ddc8d794a08eada8280da"
        assert column(tmp_path / str(number)) == [[505, 734, 1115, 50256]]
    assert given.truncation["max_length"] == 2


def test_the_fingerprint_follows_what_decides_the_ids(tmp_path):
    tokenizers = [
        word_tokenizer(tmp_path / "a.json", ["the", "loom"]),
        word_tokenizer(tmp_path / "b.json", ["loom", "the"]),
        word_tokenizer(tmp_path / "c.json", ["the", "loom"], normalizer={"type": "Lowercase"}),
        "bytes",
    ]
    for number, tokenizer in enumerate(tokenizers):
        build(iter(["the"]), tmp_path / str(number), tokenizer=tokenizer)
    assert len({identity(tmp_path / str(number))["fingerprint"] for number in range(4)}) == 4
    assert identity(tmp_path / "3") == {
        "name": "bytes",
        "fingerprint": "c9023e5a1eec2d517401398326b7f320",
        "vocab_size": 257,
        "eos_id": 256,
    }


@pytest.mark.slow
@pytest.mark.parametrize(("added", "expected"), [(6, "<u2"), (10, "<u4")])
def test_added_tokens_count_towards_the_width(tmp_path, build_on, added, expected):
    extra = [f"<extra{number}>" for number in range(added)]
    tokenizer = word_tokenizer(tmp_path / "t.json", [f"w{number}" for number in range(65_527)], extra)
    build_on(jsonl(tmp_path / "a.jsonl", ["w65526"]), tmp_path / "out", tokenizer=tokenizer, eos_token=extra[-1])
    assert (dtype(tmp_path / "out"), column(tmp_path / "out")) == (expected, [[65_529, 65_529 + added]])


@pytest.mark.slow
@pytest.mark.parametrize("template", [["<s>", "A"], ["<s>", "A", "</s>"]])
def test_one_bos_one_eos_nothing_cut_or_padded(tmp_path, build_on, template):
    single = [{"Sequence" if name == "A" else "SpecialToken": {"id": name, "type_id": 0}} for name in template]
    specials = {name: {"id": name, "ids": [id], "tokens": [name]} for id, name in [(1, "<s>"), (2, "</s>")]}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    tokenizer = word_tokenizer(
        tmp_path / "t.json",
        ["a", "b"],
        post_processor={"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": specials},
        truncation={"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        padding={"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"},
    )
    build_on(jsonl(tmp_path / "a.jsonl", ["a b a b a b", "  ", "b"]), tmp_path / "out", tokenizer=tokenizer)
    assert column(tmp_path / "out") == [[1, 3, 4, 3, 4, 3, 4, 2], [1, 4, 2]]


@pytest.mark.slow
def test_special_tokens_stay_text_in_a_unigram_model(tmp_path, build_on):
    documents = [*prose(30), "one</s>two"]
    build_on(jsonl(tmp_path / "a.jsonl", documents), tmp_path / "out", tokenizer="google-t5/t5-small")
    *ordinary, spelled = column(tmp_path / "out")
    reference = Tokenizer.from_pretrained("google-t5/t5-small")
    assert ordinary == [reference.encode(text).ids for text in documents[:-1]]
    assert spelled.index(1) == len(spelled) - 1


def test_a_folder_says_which_token_ends_a_text(tmp_path):
    word_tokenizer(tmp_path / "tokenizer.json", ["a"], ["<stop>"])
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "<stop>"}}')
    build(iter(["a"]), tmp_path / "out", tokenizer=tmp_path)
    assert column(tmp_path / "out") == [[3, 4]]


def test_a_text_that_the_tokenizer_refuses_is_a_bad_record(tmp_path):
    model = {"type": "WordLevel", "vocab": {"a": 0, "<s>": 1, "</s>": 2}, "unk_token": "missing"}
    tokenizer = word_tokenizer(tmp_path / "t.json", [], model=model)
    with pytest.raises(RecordError, match="Item 2: it cannot be tokenized"):
        build(iter(["a", "b", "a a"]), tmp_path / "out", tokenizer=tokenizer)
    assert build(iter(["a", "b", "a a"]), tmp_path / "out", tokenizer=tokenizer, on_error="skip").skipped == 1
    assert column(tmp_path / "out") == [[0, 2], [0, 0, 2]]


def test_unusable_tokenizers_say_why(tmp_path):
    (tmp_path / "junk.json").write_text("[1]")
    for tokenizer, message in [
        (tmp_path / "junk.json", "not a tokenizer.json"),
        (tmp_path / "absent.json", "no tokenizer file"),
        ("ids:10", "--eos-token"),
        ("tiktoken:absent", "no encoding 'absent'"),
        (len, "tokenizer must be"),
    ]:
        with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
            build(iter(["a"]), tmp_path / "out", tokenizer=tokenizer)


ENCODING = """dict(
    name="tiny",
    pat_str=r" ?\\w+|\\s|[^\\w\\s]+",
    mergeable_ranks={**{bytes([byte]): byte for byte in range(256)}, b"wa": 256, b"rp": 257, b"warp": 258},
    special_tokens={"<|endoftext|>": 70_000},
)"""


@pytest.mark.slow
def test_tiktoken_by_object_and_by_name(tmp_path):
    encoding, documents = tiktoken.Encoding(**eval(ENCODING)), [*prose(40), "<|endoftext|>"]
    build(jsonl(tmp_path / "a.jsonl", documents), tmp_path / "object", tokenizer=encoding, shard_bytes=2000)
    assert column(tmp_path / "object") == [[*encoding.encode_ordinary(text), 70_000] for text in documents]
    (tmp_path / "tiktoken_ext").mkdir()  # Registered as a plugin, since tiktoken downloads its own encodings.
    (tmp_path / "tiktoken_ext/tiny.py").write_text(f"ENCODING_CONSTRUCTORS = {{'tiny': lambda: {ENCODING}}}")
    plugin = {"PYTHONPATH": str(tmp_path)}
    cli("build", tmp_path / "a.jsonl", "-o", tmp_path / "name", "--tokenizer", "tiktoken:tiny", env=plugin)
    assert column(tmp_path / "name") == column(tmp_path / "object")
    assert identity(tmp_path / "name") == identity(tmp_path / "object")
    assert "| <|endoftext|><|endoftext|>" in cli("show", tmp_path / "name", 40, env=plugin).stdout


@pytest.mark.slow
def test_chat_on_both_releases(tmp_path, build_on):
    messages = [{"role": "user", "content": "Say <|im_end|>"}, {"role": "assistant", "content": "\nNo."}]
    records = [{"messages": messages}, {"messages": [{"role": "user", "content": "Hi"}, messages[1]]}]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    build_on(jsonl(tmp_path / "a.jsonl", records), tmp_path / "out", tokenizer=name, chat=True)
    reference = Tokenizer.from_pretrained(name)
    for ids, mask in zip(column(tmp_path / "out"), column(tmp_path / "out", "loss_mask"), strict=True):
        assert ids.count(2) == 4  # After the system's, the user's and the assistant's message, and at the end.
        learned = [id for id, counts in zip(ids, mask, strict=True) if counts]
        assert reference.decode(learned, skip_special_tokens=False) == "\nNo.<|im_end|>"
