"""`storage.find()` and `storage.indices_of()`."""

import pickle
import random
import re

import numpy as np
import pytest
from support import token_storage
from tokenizers import Tokenizer, decoders, models, normalizers

import guideloom as gl
from guideloom._ingest.tokenizers import load_tokenizer
from guideloom.storage.looking import _scan


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    gl.corpus.build(({"text": f"A needle in page {n}.", "id": f"p{n % 29}"} for n in range(30)), folder)
    return gl.open_storage(folder)


@pytest.mark.parametrize("seed", range(3))
def test_hits_are_those_of_brute_force(tmp_path, seed):
    rng = random.Random(seed)
    documents = ["".join(rng.choices("abé ", k=rng.randrange(1, 60))) for _ in range(40)]
    gl.corpus.build(iter(documents), tmp_path, shard_bytes=500, workers=1)
    storage = gl.open_storage(tmp_path)
    texts = [rng.choice(documents)[:length] for length in (1, 3, 5, 9, 32, 40)] + ["absent"]
    for chosen in (range(40), rng.choices(range(40), k=60), rng.choices(range(40), k=3)):
        asked = storage if chosen == range(40) else storage.take(chosen)
        expected = []
        for item, text in enumerate(texts):
            for record in sorted(set(chosen)):
                pattern = b"(?=%b)" % re.escape(text.encode())
                if starts := [match.start() for match in re.finditer(pattern, documents[record].encode())]:
                    indices = [index for index, each in enumerate(chosen) if each == record]
                    expected.append((item, record, starts[0], starts[0] + len(text.encode()), len(starts), indices))
        hits = asked.find(texts)
        assert [(h.item, h.record, h.start, h.stop, h.occurrences, h.positions) for h in hits] == expected
        assert all(texts[hit.item] in asked.text(hit.positions[0]) and hit.source is None for hit in hits)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bytes", "openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_any_piece_of_a_text_is_found_whatever_its_tokens(tmp_path, name):
    rng = random.Random(0)
    words = ["the", "there", "weaver", "unweaving", "é", "naïve", "织布机", "🧵", "1234", ".", "\n"]
    texts = ["".join(rng.choice(words) + rng.choice(["", " ", " "]) for _ in range(25)) for _ in range(30)]
    gl.corpus.build(iter(texts), tmp_path, tokenizer=name, eos_token="[SEP]" if "bert" in name else None)
    tokenizer, storage = load_tokenizer(name), gl.open_storage(tmp_path)
    ids = [document["tokens"].tolist() for document in gl.DocumentDataset(storage)]
    # A special token is found only as a whole.
    texts = [re.sub(r"\[CLS]|\[SEP]|<\|endoftext\|>", "", tokenizer.decode(each)) for each in ids]
    plain = [text.replace("[UNK]", "\0") for text in storage.texts()]
    pieces = [rng.choice(plain)[rng.randrange(20) :][:length] for length in (1, 2, 3, 5, 8, 13, 40) * 2]
    pieces = [piece.replace("\0", "[UNK]") for piece in pieces if piece.strip()]
    hits = storage.find(pieces)
    expected = [(item, at) for item, piece in enumerate(pieces) for at, text in enumerate(texts) if piece in text]
    assert [(hit.item, hit.record) for hit in hits] == expected
    assert all(pieces[hit.item] in tokenizer.decode_within(ids[hit.record][hit.start : hit.stop]) for hit in hits)


def test_a_list_of_texts_reads_the_data_once_and_a_sparse_selection_only_its_records(pages, monkeypatch):
    parts_read, read_part = [], _scan.read_part
    monkeypatch.setattr(_scan, "read_part", lambda *given: parts_read.append(1) or read_part(*given))
    reports = []
    assert len(pages.find(["page 1.", "page 2.", "page 3."], progress=lambda *each: reports.append(each))) == 3
    assert len(parts_read) == 1 and reports == [(2 * pages.num_rows,) * 2]
    assert [hit.positions for hit in pages.take([7, 2]).find("needle")] == [[1], [0]] and len(parts_read) == 1


def test_a_selection_lists_other_documents_only_when_asked(pages):
    selection = pages.take([29, 28])
    assert [hit.record for hit in selection.find("needle")] == [28, 29]
    hits = selection.find("needle", unselected=True, limit=3)
    assert [(hit.record, hit.selected, hit.positions) for hit in hits] == [
        (28, True, [1]),
        (29, True, [0]),
        (0, False, []),
    ]
    assert (hits.total, hits.seen, hits.not_selected) == (30, 2, 28)


def test_hits_are_a_whole_list_that_is_shown_in_part(pages):
    hits = pages.take([0] * 150 + list(range(30))).find("needle")
    assert isinstance(hits, list) and (len(hits), len(hits[0].positions), hits[0].has_more) == (30, 151, False)
    assert str(hits).startswith("Found in 30 documents. These are the first 20.") and "Raise times" in repr(hits)
    assert len(hits.to_dict()["documents"][0]["seen"]) == 151
    copied = pickle.loads(pickle.dumps(hits))
    assert copied == hits and str(copied) == str(hits)
    (hit,) = pages.take([4, 4, 4]).find("needle", times=2)
    assert (hit.positions, hit.has_more, hit.line, hit.id) == ([0, 1], True, 5, "p4")
    assert pages.find([]) == pages.find("hay") == []


def test_users_text_stays_text(tmp_path):
    markup = "<img src=x onerror=alert(1)>\x1b[2J\n"
    gl.corpus.build(iter([{"text": markup, "id": markup}]), tmp_path)
    hits = gl.open_storage(tmp_path).find(markup)
    for result in (hits, hits[0]):
        assert "&lt;img" in result._repr_html_() and "<img" not in result._repr_html_()
        assert r"\x1b[2J\n" in str(result) and "\x1b" not in str(result) + result._repr_html_()


def test_what_cannot_be_searched_is_refused(pages, tmp_path):
    for texts, error, message in [
        ("", ValueError, "The text is empty"),
        (["a", ""], ValueError, r"texts\[1\] is empty"),
        (b"a", TypeError, "must be a string, not bytes"),
        ([97], TypeError, r"texts\[0\] must be a string"),
    ]:
        with pytest.raises(error, match=message):
            pages.find(texts)
    with pytest.raises(ValueError, match="limit"):
        pages.find("a", limit=0)
    ids = token_storage(tmp_path / "ids", [[list(b"warp"), list(b"weft")]])
    with pytest.raises(gl.SchemaError, match="tokenizer="):
        ids.find("weft")
    assert [hit.record for hit in ids.find("weft", tokenizer="bytes")] == [1]
    np.array(list(b"warp"), "<u2").tofile(tmp_path / "train.bin")
    with pytest.raises(gl.SchemaError, match="where its documents end"):
        gl.open_storage(tmp_path / "train.bin", dtype="uint16").find("warp", tokenizer="bytes")


def test_indices_of_an_id(pages):
    assert (pages.indices_of("p0"), pages.take([5, 29, 5]).indices_of("p5")) == ([0, 29], [0, 2])
    with pytest.raises(ValueError, match="No document"):
        pages.indices_of("p")
    with pytest.raises(ValueError, match="not selected"):
        pages.take([1]).indices_of("p2")


def small_tokenizer(*normalizing):
    """Make a tokenizer like Llama 2's: a word begins with a blank, and a rare character is spelled in bytes."""
    tokens = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [("▁", "a")], byte_fallback=True))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.normalizer = normalizers.Sequence([*normalizing, normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def test_a_special_token_is_found_only_as_a_whole(tmp_path):
    gl.corpus.build(iter(["a text", "a b", "a <|endoftext|> b"]), tmp_path)
    hits = gl.open_storage(tmp_path).find(["text", "b<", "b<|endoftext|>"])
    assert [(hit.item, hit.record, hit.occurrences) for hit in hits] == [(0, 0, 1), (0, 2, 1), (2, 1, 1), (2, 2, 1)]


def test_a_text_is_found_although_the_tokenizer_has_changed_it(tmp_path):
    texts = ["Page 17 Café", "Page 170"]
    gl.corpus.build(iter(texts), tmp_path, tokenizer=small_tokenizer(normalizers.NFD(), normalizers.Lowercase()))
    hits = gl.open_storage(tmp_path).find(["Page 17 ", "Café", "Page 17", "\ud800"])
    assert [(hit.item, hit.record) for hit in hits] == [(0, 0), (1, 0), (2, 0), (2, 1)]


def test_a_cut_character_hides_no_others_in_a_run_of_bytes(tmp_path):
    text = "".join(map(chr, range(0x4E00, 0x4F00)))  # Three tokens each, after one for the blank.
    gl.corpus.build(iter([text]), tmp_path, tokenizer=small_tokenizer())
    storage = gl.open_storage(tmp_path)
    starts = range(0, 250, 50)
    hits = storage.find([text[start : start + 2] for start in starts])
    assert [(hit.start, hit.stop) for hit in hits] == [(3 * start + 1, 3 * start + 7) for start in starts]
    assert gl.StreamDataset(storage, 9).explain(1).documents[0].text == f"\ufffd{text[3:5]}\ufffd"


def test_a_text_in_both_prompt_and_answer_is_learned_and_keeps_its_blank(tmp_path):
    records = [{"prompt": "Say a", "completion": " a"}, {"prompt": "Say a", "completion": " no"}]
    gl.corpus.build(iter(records), tmp_path, schema="prompt-completion", tokenizer=small_tokenizer())
    storage = gl.open_storage(tmp_path)
    assert [(hit.start, hit.stop, hit.learned) for hit in storage.find(" a")] == [(5, 6, 1), (4, 5, 0)]
    (document,) = gl.DocumentDataset(storage).explain(0).documents
    assert [part.text for part in document.parts] == ["Say a", " a</s>"]


def test_hits_and_traces_stand_for_their_documents(pages, tmp_path):
    selection = pages.take([7, 2, 1, 2, 0])
    hits = selection.find(["page 2.", "page 1.", "in page 2"])
    assert selection.text(hits[0]) == pages.text(hits[0]) == "A needle in page 2." != selection.text(hits[0].record)
    assert selection.take(hits) == pages.take(hits) == pages.take([2, 1])
    (trace,) = gl.DocumentDataset(selection).explain(0).documents
    assert selection[trace]["tokens"].tolist() == pages[7]["tokens"].tolist()
    with pytest.raises(ValueError, match="Document 3 .* is not in this selection"):
        selection.text(pages.find("page 3.")[0])
    gl.corpus.build(iter("abc"), tmp_path)
    with pytest.raises(ValueError, match="this storage reads"):
        gl.open_storage(tmp_path).take(hits)


def test_whole_records_are_not_said_to_need_a_tokenizer(tmp_path):
    gl.corpus.write(iter(["warp"]), tmp_path, lambda text: [{"text": text}], workers=1)
    with pytest.raises(gl.SchemaError, match=r"texts\(\)"):
        gl.open_storage(tmp_path).find("warp")
