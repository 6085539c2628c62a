"""`dedup` and `overlap`."""

import json
import shutil
import tempfile
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import token_storage

import guideloom as gl

QUESTION = "Natalia sold clips to 48 of her friends in April, and then she sold half as many clips in May."
SHARDS = st.lists(st.lists(st.lists(st.integers(0, 1), max_size=3), max_size=6), min_size=1, max_size=3)


def built(path, texts, **options):
    records = ({"text": text, "id": f"d{at}"} for at, text in enumerate(texts))
    gl.corpus.build(records, path, **{"shard_bytes": 300, "workers": 1, **options})
    return gl.open_storage(path)


def saved(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(SHARDS, min_size=1, max_size=3))
def test_every_copy_but_the_first_is_marked(datasets):
    with tempfile.TemporaryDirectory() as folder:
        storages = [token_storage(Path(folder, str(at)), shards) for at, shards in enumerate(datasets)]
        seen = []
        for storage, shards, report in zip(storages, datasets, gl.corpus.dedup(storages, workers=1), strict=True):
            records = [record for shard in shards for record in shard]
            expected = [record in seen + records[:at] for at, record in enumerate(records)]
            seen += records
            assert storage.column("duplicate").tolist() == expected
            assert report.marked_tokens == sum(len(each) for each, copy in zip(records, expected, strict=True) if copy)


def test_an_equal_hash_marks_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("guideloom.corpus.marks._dedup.xxh3_128_digest", lambda data: bytes(16))
    storage = built(tmp_path, ["one", "two", "one", "three"])
    gl.corpus.dedup(storage, workers=1)
    assert storage.column("duplicate").tolist() == [False, False, True, False]


@pytest.mark.slow
def test_dedup_reports_examples_and_refuses_what_it_cannot_compare(tmp_path):
    first, second = built(tmp_path / "a", ["x" * 400, "y", "z"]), built(tmp_path / "b", ["w" * 400, "z"])
    seen = []
    _, report = gl.corpus.dedup([tmp_path / "a", tmp_path / "b"], workers=2, progress=lambda *call: seen.append(call))
    ((example),) = report.examples
    assert (example.document.id, example.match.path, example.match.id) == ("d1", first.storage_dir, "d2")
    assert seen[-1][0] == seen[-1][1] > 0
    gl.corpus.dedup([first, second])
    with pytest.raises(gl.ColumnError, match="--overwrite"):
        gl.corpus.dedup([second, first])
    with pytest.raises(ValueError, match="twice"):
        gl.corpus.dedup([first, tmp_path / "a"], overwrite=True)
    with pytest.raises(gl.SchemaError, match="whole datasets"):
        gl.corpus.dedup(first.take([0]))
    gl.corpus.build(iter([[1, 2]]), tmp_path / "c", tokenizer="ids:300", eos_token=256)
    with pytest.raises(gl.SchemaError, match="one tokenizer"):
        gl.corpus.dedup([first, tmp_path / "c"], overwrite=True)


def unique_ids(path):
    return gl.open_storage(path).where("NOT duplicate").column("id").tolist()


@pytest.mark.slow
def test_marks_are_stale_once_an_earlier_dataset_has_changed(tmp_path):
    built(tmp_path / "old" / "exam", ["first paper"])
    built(tmp_path / "old" / "train", ["first paper", "second paper", "lesson"])
    gl.corpus.dedup([tmp_path / "old" / "exam", tmp_path / "old" / "train"], workers=1)
    both = shutil.copytree(tmp_path / "old", tmp_path / "new")
    gl.open_storage(both / "train").take([1, 2]).save(both / "copy", copy=True)
    gl.merge([both / "train"], both / "merged")
    assert unique_ids(both / "train") == unique_ids(both / "copy") == unique_ids(both / "merged") == ["d1", "d2"]
    built(both / "exam", ["second paper"], overwrite=True)
    for name in ("train", "copy", "merged"):
        with pytest.raises(gl.ColumnError, match=r"stale: dedup compared it with .*new/exam, which has changed"):
            unique_ids(both / name)
    assert "stale" in gl.verify(both / "train")[0].message
    gl.corpus.dedup([both / "exam", both / "train"], overwrite=True, workers=1)
    assert unique_ids(both / "train") == ["d0", "d2"]
    shutil.rmtree(both / "exam")
    assert unique_ids(both / "train") == ["d0", "d2"]


def test_marks_follow_another_tools_files_too(tmp_path):
    built(tmp_path / "ours", ["shared", "own"])
    gl.convert(built(tmp_path / "source", ["shared"]).storage_dir, tmp_path / "theirs" / "x", to="megatron")
    theirs = gl.open_storage(tmp_path / "theirs" / "x", columns_dir=tmp_path / "notes")
    gl.corpus.dedup([theirs, tmp_path / "ours"], workers=1)
    assert unique_ids(tmp_path / "ours") == ["d1"]
    shutil.rmtree(tmp_path / "theirs")
    gl.convert(tmp_path / "ours", tmp_path / "theirs" / "x", to="megatron")
    with pytest.raises(gl.ColumnError, match="has changed"):
        unique_ids(tmp_path / "ours")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runs", "inputs", "is_whole"),
    [
        (["ab"], "ab", True),
        (["ab"], "ba", True),
        (["a", "b"], "ab", False),
        (["a"], "ab", False),
        (["ab"], "aa", False),
    ],
)
def test_merged_marks_count_only_if_one_run_saw_every_input(tmp_path, runs, inputs, is_whole):
    for name in "ab":
        built(tmp_path / name, [name, "shared"])
    for run in runs:
        gl.corpus.dedup([tmp_path / name for name in run], workers=1)
    gl.merge([tmp_path / name for name in inputs], tmp_path / "both")
    built(tmp_path / "a", ["changed"], overwrite=True)
    if not is_whole:
        with pytest.raises(gl.ColumnError, match="misses copies between the inputs"):
            unique_ids(tmp_path / "both")
        gl.corpus.dedup(tmp_path / "both", overwrite=True, workers=1)
    assert unique_ids(tmp_path / "both").count("d1") == 1


def test_marks_of_the_first_version_open_and_merge(tmp_path):
    marked = Path(__file__).parent / "fixtures" / "marked-0.2.0"
    assert (unique_ids(marked / "b"), gl.verify(marked / "b")) == (["b0"], [])
    gl.merge([marked / "a", marked / "b"], tmp_path / "both")
    assert unique_ids(tmp_path / "both") == ["a0", "a1", "b0"]


def test_every_field_to_compare_must_be_in_some_record(tmp_path):
    storage = gl.DocumentStorage(tmp_path, gl.DocumentFieldsFormat())
    with storage.sync_writer() as writer:
        writer.extend(0, [{"jpg": b"a", "label": 0}, {"jpg": b"b", "label": 0}, {"png": b"c", "label": 0}])
    with pytest.raises(gl.SchemaError, match=r"No record of .* has \['jpeg'\]"):
        gl.corpus.dedup(storage, fields="jpeg,label", workers=1)
    assert gl.corpus.dedup(storage, fields="jpg,png,label", workers=1)[0].marked_documents == 0


@pytest.mark.parametrize(("usual", "other", "kind"), [("jpg", "png", str.encode), ("question", "prompt", str)])
@pytest.mark.parametrize("padded", [False, True])
def test_content_under_another_name_is_not_compared_by_its_label(tmp_path, usual, other, kind, padded):
    blank = {usual: None, other: None} if padded else {}
    contents = [(usual, "a" * 20), (other, "b" * 20), (other, "c" * 20), (other, "c" * 20)]
    storage = gl.DocumentStorage(tmp_path, gl.DocumentFieldsFormat())
    with storage.sync_writer() as writer:
        writer.extend(0, [blank | {name: kind(text), "label": 0, "url": "u"} for name, text in contents])
    with pytest.raises(gl.SchemaError, match=f"Add {other} to --fields"):
        gl.corpus.dedup(storage, fields=[usual, "label"], workers=1)
    gl.corpus.dedup(storage, fields=[usual, other, "label"], workers=1)
    assert storage.column("duplicate").tolist() == [False, False, False, True]


class Counting(Executor):
    """Runs calls on a thread, and fails from number `limit` on."""

    def __init__(self, limit=10**6):
        self.calls, self._limit, self._pool = 0, limit, ThreadPoolExecutor(1)

    def submit(self, *call):
        self.calls += 1
        if self.calls > self._limit:
            self._pool.shutdown()
            raise ConnectionError
        return self._pool.submit(*call)


@pytest.mark.parametrize(("job", "stop"), [("dedup", 2), ("dedup", 8), ("overlap", 3)])
def test_a_rerun_does_only_what_is_left(tmp_path, job, stop):
    storage = built(tmp_path / "data", [f"{QUESTION * (n % 2)} {'x' * 300}" for n in range(6)])
    texts = saved(tmp_path / "test.jsonl", [{"text": QUESTION}])

    def mark(executor):
        if job == "dedup":
            return gl.corpus.dedup(storage, column="marked", executor=executor)
        return gl.corpus.overlap(storage, texts, column="marked", executor=executor)

    with pytest.raises(ConnectionError):
        mark(Counting(stop))
    assert "marked" not in storage.column_names
    mark(rerun := Counting())
    assert rerun.calls == (12 if job == "dedup" else 6) - stop
    assert storage.column("marked").nonzero()[0].tolist() == ([2, 3, 4, 5] if job == "dedup" else [1, 3, 5])
    assert not list(tmp_path.rglob("*.work"))


@pytest.mark.slow
def test_both_run_on_dask(tmp_path):
    from distributed import LocalCluster

    storage = built(tmp_path / "data", [QUESTION * 4, "other" * 80, QUESTION * 4])
    texts = saved(tmp_path / "test.jsonl", [{"text": QUESTION}])
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, **loopback) as cluster:
        gl.corpus.dedup(storage, scheduler=cluster.scheduler_address)
        gl.corpus.overlap(storage, texts, column="leak", scheduler=cluster.scheduler_address)
    assert storage.where("leak AND NOT duplicate").column("record").tolist() == [0]


WORDS = st.lists(st.sampled_from(["a", "b", "c", "ab"]), min_size=1, max_size=9)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(WORDS, min_size=1, max_size=8), st.lists(WORDS, max_size=3), st.integers(1, 4))
def test_overlap_agrees_with_sets_of_runs(documents, texts, length):
    def runs(words, length):
        return {tuple(words[at : at + length]) for at in range(len(words) - length + 1)}

    texts = [*texts, ["c"] * 4]
    with tempfile.TemporaryDirectory() as folder:
        storage = built(Path(folder, "data"), map(" ".join, documents), shard_bytes=150)
        file = saved(Path(folder, "test.jsonl"), [{"text": " ".join(text)} for text in texts])
        gl.corpus.overlap(storage, file, column="leak", words=length, short="match", workers=1)
        sizes = [(text, min(length, len(text))) for text in texts]
        expected = [any(runs(each, size) & runs(text, size) for text, size in sizes) for each in documents]
        assert storage.column("leak").tolist() == expected


@pytest.mark.parametrize("tokenizer", ["bytes", "openai-community/gpt2"])
def test_case_spacing_and_punctuation_make_no_difference(tmp_path, tokenizer):
    chinese, words = "小明有五个苹果，他给了小红两个，还剩几个？", QUESTION.split()
    documents = {
        f"Quiz: {QUESTION.upper()} Enjoy!": True,
        " \n\t".join(words[3:16]).replace(",", " -"): True,
        QUESTION.replace("friends", "fri\u00ade\u0301nds").replace(" ", "\u00a0"): True,
        f"题目{chinese.replace('，', ', ')}": True,
        " ".join(words[3:15]): False,
        " ".join(words[15:]): False,
        QUESTION.replace("friends", "cousins"): False,
    }
    storage = built(tmp_path / "data", documents, tokenizer=tokenizer)
    records = [{"q": "Too short.", "a": 1}, {"q": " ".join(words[:8]), "a": words[8:]}, {"q": chinese, "a": None}]
    file = saved(tmp_path / "t.jsonl", records)
    with pytest.raises(ValueError, match=r"fewer than 5 words, such as 'too short 1' .*line 1.*--short skip"):
        gl.corpus.overlap(storage, file, column="leak", text_field=["q", "a"])
    report = gl.corpus.overlap(storage, file, column="leak", text_field=["q", "a"], short="skip", workers=1)
    assert storage.column("leak").tolist() == list(documents.values())
    assert (report.examples[0].match.line, report.examples[0].words.split()[:3]) == (2, ["natalia", "sold", "clips"])


SHORT = ["How many threads make up one skein?", "Why does a loom need two or more shafts to weave?"]


@pytest.mark.parametrize("form", ["records", "records with answers", "lines"])
def test_a_short_question_is_matched_whole(tmp_path, form):
    storage = built(tmp_path / "data", [f"Quiz: {SHORT[0]} Go!", f"Quiz: {SHORT[1]} Go!", SHORT[1][4:], SHORT[0][:-7]])
    records = [{"text": SHORT[0], "answer": "Six"}, {"text": SHORT[1], "answer": "To lift the warp threads in turn"}]
    file = saved(tmp_path / "quiz.jsonl", records)
    if form == "lines":
        (file := tmp_path / "quiz.txt").write_text("\r".join(SHORT))
    fields = ["text", "answer"] if form == "records with answers" else "text"
    report = gl.corpus.overlap(storage, file, column="leak", text_field=fields, workers=1)
    assert storage.column("leak").tolist() == [True, True, False, False]
    assert [example.match.line for example in report.examples] == [1, 2]
    assert report.examples[0].words == "how many threads make up one skein"


@pytest.mark.parametrize("form", ["fields", "list", "messages"])
def test_a_short_question_is_found_without_its_long_answer(tmp_path, form):
    texts = {"system": "You are a helpful weaver.", "user": SHORT[0], "assistant": QUESTION}
    storage = built(tmp_path / "data", [f"Quiz: {SHORT[0]} Go!", texts["system"]])
    messages = [{"role": role, "content": text} for role, text in texts.items()]
    file = saved(tmp_path / "quiz.jsonl", [texts | {"list": [SHORT[0], QUESTION], "messages": messages}])
    fields = ["user", "assistant"] if form == "fields" else form
    gl.corpus.overlap(storage, file, column="leak", text_field=fields, workers=1)
    assert storage.column("leak").tolist() == [True, False]


def test_overlap_refuses_what_could_not_match(tmp_path):
    storage, texts = built(tmp_path / "data", [QUESTION]), saved(tmp_path / "t.jsonl", [{"q": QUESTION}])
    with pytest.raises(gl.RecordError, match=r"t.jsonl, line 1: it has no 'text'.*--text-field"):
        gl.corpus.overlap(storage, texts, column="leak")
    with pytest.raises(ValueError, match="no words"):
        gl.corpus.overlap(storage, saved(tmp_path / "none.jsonl", [{"text": "?"}]), column="leak")
    bare = token_storage(tmp_path / "bare", [[list(QUESTION.encode())]])
    with pytest.raises(gl.SchemaError, match="--tokenizer"):
        gl.corpus.overlap(bare, texts, column="leak", text_field="q")
    with pytest.warns(UserWarning, match="how it begins: 'Natalia sold"):
        assert gl.corpus.overlap(bare, texts, column="leak", text_field="q", tokenizer="bytes").marked_documents == 1
