"""`text` and `texts`: documents as they were given to `build`."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
from chat_support import END, answer, save_tokenizer, user
from corpus_support import prose
from foreign import files
from support import token_storage
from tokenizers import Tokenizer, processors

import guideloom as gl
from guideloom._ingest.tokenizers import HuggingFace

TEXTS = [*prose(5), f" spaces, and {END} as text \n"]


def built(path, records, **options):
    gl.corpus.build(iter(records), path, workers=1, **options)
    return gl.open_storage(path)


def with_begin_token(folder, template="<b> $A"):
    file = str(save_tokenizer(folder) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    specials = [(token, tokenizer.token_to_id(token)) for token in ("<b>", "<e>")]
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=specials)
    tokenizer.save(file)
    return folder


@pytest.mark.parametrize(
    ("tokenizer", "eos_token"),
    [(None, None), ("$A", None), ("$A", "<e>"), ("<b> $A", None), ("<b> $A <e>", None), ("<b> $A <e>", "<e>")],
)
def test_texts_come_back_as_they_were_given(tmp_path, tokenizer, eos_token):
    tokenizer = with_begin_token(tmp_path / "tokenizer", tokenizer) if tokenizer else "bytes"
    storage = built(tmp_path / "data", TEXTS, tokenizer=tokenizer, eos_token=eos_token)
    shutil.rmtree(tmp_path / "tokenizer", ignore_errors=True)
    assert list(storage.texts()) == [storage.text(index) for index in range(len(storage))] == TEXTS
    selection = storage.take([5, 0, 0])
    assert list(selection.texts()) == [TEXTS[5], TEXTS[0], TEXTS[0]] and selection.text(np.int8(-3)) == TEXTS[5]


def test_a_loop_loads_the_tokenizer_once_and_follows_a_rebuild(tmp_path):
    first, second = save_tokenizer(tmp_path / "first"), save_tokenizer(tmp_path / "second")
    storage = built(tmp_path / "data", TEXTS, tokenizer=first)
    unnamed = token_storage(tmp_path / "unnamed", [[record["tokens"] for record in storage]])
    with mock.patch.object(HuggingFace, "__init__", autospec=True, side_effect=HuggingFace.__init__) as loads:
        for index, text in enumerate(TEXTS):
            assert storage.text(index) == unnamed.text(index, tokenizer=second) == text
    assert loads.call_count <= 2
    built(tmp_path / "data", ["anew"], tokenizer="bytes", overwrite=True)
    assert (len(storage), storage.text(-1)) == (1, "anew")


@pytest.mark.parametrize(
    ("turn_end", "eos_token", "expected"),
    [
        ("<e>", END, "<b>Hi<e><b>Yes<e>"),
        ("<e>", "<e>", "<b>Hi<e><b>Yes<e>"),
        ("<e>{{ '\\n' }}", "<e>", "<b>Hi<e>\n<b>Yes<e>\n"),
        ("{{ eos_token }}", END, f"<b>Hi{END}<b>Yes{END}"),
    ],
)
def test_a_conversation_is_what_its_template_rendered(tmp_path, turn_end, eos_token, expected):
    template = "{% for m in messages %}<b>{{ m.content }}" + turn_end + "{% endfor %}"
    options = {"tokenizer": with_begin_token(tmp_path / "tokenizer"), "chat_template": template, "eos_token": eos_token}
    assert (
        built(tmp_path / "data", [{"messages": [user("Hi"), answer("Yes")]}], chat=True, **options).text(0) == expected
    )


def test_a_prompt_and_its_completion_are_joined(tmp_path):
    options = {"tokenizer": with_begin_token(tmp_path / "tokenizer"), "schema": "prompt-completion"}
    assert built(tmp_path / "data", [{"prompt": "1 + 1 =", "completion": " 2"}], **options).text(0) == "1 + 1 = 2"


def test_a_pair_gives_the_chosen_text_and_then_the_rejected_text(tmp_path):
    storage = built(tmp_path, [{"prompt": "1 + 1 =", "chosen": " 2", "rejected": " 3"}], schema="preference")
    assert storage.text(0) == f"1 + 1 = 2{END}1 + 1 = 3"


def test_data_that_names_no_tokenizer_needs_one(tmp_path):
    documents = [[*b"warp", 256], [256, *b"weft"], [], [*b"cut"]]
    foreign = gl.open_storage(files.megatron(tmp_path, "tokens", documents))
    ids = built(tmp_path / "ids", [{"text": documents[0]}], tokenizer="ids:257", eos_token=256)
    for storage in (foreign, ids):
        for read in (lambda: storage.text(0), lambda: list(storage.texts())):  # noqa: B023
            with pytest.raises(gl.SchemaError, match=r"names no tokenizer.*tokenizer="):
                read()
    assert list(foreign.texts(tokenizer="bytes")) == ["warp", "weft", "", "cut"]
    assert ids.text(0, tokenizer="bytes") == "warp"


def test_a_wrong_tokenizer_is_never_silent(tmp_path):
    with pytest.raises(gl.RecordError, match=r"Record 1 of .* has the id 300"):
        list(token_storage(tmp_path / "large", [[[1], [300]]]).texts(tokenizer="bytes"))
    storage = built(tmp_path / "data", ["warp"])
    with pytest.warns(UserWarning, match="not the tokenizer that made this data"):
        storage.text(0, tokenizer=save_tokenizer(tmp_path / "tokenizer"))


def test_a_tokenizer_file_that_changes_is_loaded_again(tmp_path):
    file = save_tokenizer(tmp_path / "tokenizer") / "tokenizer.json"
    storage = token_storage(tmp_path / "data", [[[257]]])
    assert storage.text(0, tokenizer=file) == "<b>"
    file.write_text(json.dumps(json.loads(file.read_text().replace("<b>", "<begin>"))))
    assert storage.text(0, tokenizer=file) == "<begin>"


def test_documents_that_are_or_have_a_text(tmp_path):
    storage = gl.DocumentStorage(tmp_path, gl.DocumentMsgpackFormat())
    with storage.sync_writer() as writer:
        writer.extend(0, ["é", {"text": "é", "id": 1}, {"txt": "é".encode()}, {"tokens": [*"é".encode(), 256]}])
        writer.extend(1, [{"image": b""}, {"text": None}, b"\xff"])
    assert list(storage.take(range(4)).texts(tokenizer="bytes")) == ["é"] * 4 and storage.text(1) == "é"
    for index, message in [(4, r"no field 'text', but \['image'\]"), (5, "holds NoneType"), (6, "not text in UTF-8")]:
        with pytest.raises(ValueError, match=f"Record {index} of .* {message}"):
            storage.text(index)
    with pytest.raises(TypeError, match="must be an integer"):
        storage.text(slice(2))
