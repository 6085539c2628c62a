import json
from itertools import count, islice

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import token_storage

from guideloom import CausalLMDataset, DataPipeline, MixedDataset
from guideloom.errors import CheckpointError, ClosedError

TEXTS = ["Warp runs lengthwise.", "", "Weft goes over and under, again and again and again.", "Shuttle", "Selvedge é"]


def letters(text):
    return [ord(letter) for letter in text]


def only(pipeline):
    (batch,) = pipeline
    return {key: value.tolist() for key, value in batch.items()} if isinstance(batch, dict) else batch.tolist()


def firsts(batches):
    return [int(row[0]) for batch in batches for row in batch]


class Stream:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def numbered(length):
    return [[n] for n in range(length)]


def test_defaults():
    first, last = DataPipeline([np.arange(1, 600)] * 9)
    assert (first.shape, last.shape, first.dtype) == ((8, 512), (1, 512), np.int32)
    assert last[0].tolist() == list(range(1, 513))


@pytest.mark.parametrize(
    "make",
    [
        lambda text: text,
        lambda text: {"text": text},
        lambda text: {"input_ids": letters(text), "text": "the ids win"},
        letters,
        lambda text: tuple(letters(text)),
        lambda text: np.array([letters(text)], np.uint16),
    ],
)
def test_every_kind_of_row(make):
    rows = [make(text) for text in ("abcd", "e", "")]
    ids = [[97, 98, 99], [101, 9, 9], [9, 9, 9]]
    assert only(DataPipeline(rows, letters, 4, 3, pad_id=9)) == ids
    pipeline = DataPipeline(rows, letters, max_length=3, mode="embed", pad_id=9)
    assert only(pipeline) == {"input_ids": ids, "attention_mask": [[1, 1, 1], [1, 0, 0], [0, 0, 0]]}
    assert {value.dtype for value in next(iter(pipeline)).values()} == {np.dtype("int32")}


def test_other_columns_and_a_supplied_mask():
    rows = [{"ids": [0, 5], "keep": [0, 1]}, {"body": "a"}, {"ids": [1, 2, 3, 4], "keep": [1, 1, 0, 1]}, {"body": 7}]
    columns = {"text_column": "body", "ids_column": "ids", "mask_column": "keep"}
    assert only(DataPipeline(rows, letters, max_length=3, mode="embed", **columns)) == {
        "input_ids": [[0, 5, 0], [97, 0, 0], [1, 2, 3], [55, 0, 0]],
        "attention_mask": [[0, 1, 0], [1, 0, 0], [1, 1, 0], [1, 0, 0]],
    }


@pytest.mark.parametrize(
    ("labels", "expected", "dtype"),
    [
        ([2, True], [2, 1], "int64"),
        ([0.25, 3], [0.25, 3], "float32"),
        ([np.float64(0.1), np.float64(2)], [0.1, 2], "float64"),
        ([[4], (5, 6, 7, 8)], [[4, -1, -1], [5, 6, 7]], "int64"),
        ([np.ones(2, "u1"), []], [[1, 1, -1], [-1, -1, -1]], "int64"),
        ([[0.5], [1, 2]], [[0.5, -1, -1], [1, 2, -1]], "float32"),
    ],
)
def test_labels(labels, expected, dtype):
    rows = [{"input_ids": [1, 2], "y": label} for label in labels]
    (batch,) = DataPipeline(rows, max_length=3, label_column="y", label_pad_id=-1)
    assert list(batch) == ["input_ids", "attention_mask", "labels"]
    assert (batch["labels"].tolist(), batch["labels"].dtype) == (expected, dtype)


@pytest.mark.parametrize(
    ("rows", "options", "error", "message"),
    [
        (["text"], {}, ValueError, "needs a tokenizer"),
        ([{"body": "a"}], {}, ValueError, r"columns are \['body'\]"),
        ([{"text": None}], {"tokenizer": letters}, ValueError, "no value"),
        ([{"text": float("nan")}], {"tokenizer": letters}, ValueError, "must hold text"),
        ([3], {}, TypeError, "not int"),
        ([np.ones((2, 2), int)], {}, ValueError, "one sequence"),
        ([[1.5]], {}, ValueError, "whole numbers"),
        ([[2**31]], {}, ValueError, "32 bits"),
        ([{"input_ids": [1], "attention_mask": [1, 1]}], {"mode": "embed"}, ValueError, "attention_mask"),
        ([{"input_ids": [1]}], {"label_column": "y"}, ValueError, "label_column 'y'"),
        ([{"input_ids": [1], "y": "spam"}], {"label_column": "y"}, ValueError, "class names"),
        ([{"input_ids": [1], "y": y} for y in (1, [1])], {"label_column": "y"}, ValueError, "some rows"),
        (["a", "b"], {"tokenizer": str.split}, ValueError, "tokenizer returns"),
        ("corpus.txt", {}, TypeError, "source"),
        ({"train": []}, {}, TypeError, "source"),
        ([], {"mode": "mlm"}, ValueError, "mode"),
        ([], {"batch_size": 0}, ValueError, "batch_size"),
        ([], {"pad_id": None}, TypeError, "no pad token"),
        ([], {"tokenizer": 3}, TypeError, "tokenizer"),
    ],
)
def test_errors(rows, options, error, message):
    with pytest.raises(error, match=message):
        list(DataPipeline(rows, **options))


def test_length():
    for size, drop_last, batches in [(7, False, 3), (7, True, 2), (6, False, 2), (2, True, 0), (0, False, 0)]:
        pipeline = DataPipeline(numbered(size), batch_size=3, drop_last=drop_last)
        assert len(pipeline) == len(list(pipeline)) == batches
    with pytest.raises(TypeError, match="stream"):
        len(DataPipeline(Stream([])))


def test_a_tokenizer_that_takes_lists_is_called_once_a_batch():
    calls = []

    def padding_tokenizer(texts):
        calls.append(texts)
        width = max(map(len, texts))
        mask = [[0] * (width - len(text)) + [1] * len(text) for text in texts]
        return {"input_ids": [letters(text.rjust(width)) for text in texts], "attention_mask": mask}

    batches = [batch.tolist() for batch in DataPipeline(TEXTS, padding_tokenizer, 2, 9)]
    assert calls == [TEXTS[:2], TEXTS[2:4], TEXTS[4:]]
    assert batches == [batch.tolist() for batch in DataPipeline(TEXTS, letters, 2, 9)]


@pytest.mark.parametrize("wrap", [np.array, lambda ids: {"input_ids": ids}, lambda ids: [ids]])
def test_a_tokenizer_of_single_texts_is_not_misread(wrap):
    def lengths(text):
        return wrap([len(part) for part in text])  # Given a list, it does not fail.

    assert only(DataPipeline(["ab", "cd"], lengths, max_length=3)) == [[1, 1, 0], [1, 1, 0]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_real_tokenizers_and_datasets(name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = [(tokenizer(text, truncation=True, max_length=8).input_ids + [0] * 8)[:8] for text in TEXTS]
    table = datasets.Dataset.from_dict({"text": TEXTS, "score": [0.5, 1, 2, 3, 4], "tags": [[7]] * 5})
    for given_as in (tokenizer, tokenizer.backend_tokenizer, name):
        assert only(DataPipeline(table, given_as, max_length=8)) == ids
    for source in (table, table.with_format("numpy"), table.to_iterable_dataset(2)):
        batch = only(DataPipeline(source, tokenizer, max_length=8, label_column="score"))
        assert (batch["input_ids"], batch["labels"]) == (ids, [0.5, 1, 2, 3, 4])
    assert only(DataPipeline(table, tokenizer, max_length=2, label_column="tags"))["labels"] == [[7, -100]] * 5
    assert len(DataPipeline(table, tokenizer, 2)) == 3
    with pytest.raises(TypeError):
        len(DataPipeline(table.to_iterable_dataset(), tokenizer))


def test_a_tiktoken_encoding():
    import tiktoken

    ranks = {bytes([byte]): byte for byte in range(256)} | {b"ab": 256}
    encoding = tiktoken.Encoding("tiny", pat_str=r"\S+|\s", mergeable_ranks=ranks, special_tokens={"<e>": 257})
    assert only(DataPipeline(["ab c", "<e>"], encoding, max_length=3)) == [[256, 32, 99], list(b"<e>")]


def test_a_shuffled_hugging_face_stream_resumes_exactly():
    def pipeline():
        stream = datasets.Dataset.from_dict({"input_ids": numbered(60)}).to_iterable_dataset(3)
        return DataPipeline(stream.shuffle(seed=1, buffer_size=7), batch_size=4, max_length=1, shuffle_buffer=9)

    saver, restorer = pipeline(), pipeline()
    before = firsts(islice(saver, 6))
    restorer.load_state_dict(saver.state_dict())
    assert before + firsts(restorer) == firsts(pipeline())


def test_views_and_storages_are_sources(tmp_path):
    storage = token_storage(tmp_path, [[[1, 2, 3], [4]], [[5]]])
    assert only(DataPipeline(storage, max_length=2)) == [[1, 2], [4, 0], [5, 0]]
    windows = DataPipeline(CausalLMDataset(storage, 2, shift_labels=True), max_length=2, label_column="labels")
    assert only(windows)["labels"] == [[2, 3], [4, 5]]


def test_a_mix_goes_on_in_the_next_epoch(tmp_path):
    mix = MixedDataset(
        {"a": CausalLMDataset(token_storage(tmp_path, [[range(9)]]), 1, shift_labels=True)}, {"a": 1}, num_samples=4
    )
    pipeline = DataPipeline(mix, max_length=1, shuffle_buffer=2)
    assert sorted(firsts(pipeline) + firsts(pipeline)) == list(range(8))


def test_the_shuffle_buffer_works_on_an_endless_stream():
    source = count()
    pipeline = DataPipeline(([n] for n in source), batch_size=10, max_length=1, shuffle_buffer=50)
    seen = firsts(islice(pipeline, 20))
    assert len(set(seen)) == 200 and seen != sorted(seen)
    assert all(n < 50 + step for step, n in enumerate(seen))
    assert next(source) == 50 + 200 + 10  # The buffer, what was delivered, and one batch ahead.


def test_the_seed_and_the_epoch_decide_the_shuffle():
    def pipeline(seed):
        return DataPipeline(numbered(10), max_length=1, shuffle_buffer=4, seed=seed)

    same, other = pipeline(1), pipeline(1)
    other.set_epoch(1)
    assert [firsts(same), firsts(same)] == [[1, 3, 4, 2, 6, 0, 5, 9, 7, 8], [1, 4, 3, 6, 0, 2, 8, 5, 7, 9]]
    assert firsts(other) == [1, 4, 3, 6, 0, 2, 8, 5, 7, 9] != firsts(pipeline(2))


@given(st.integers(1, 40), st.sampled_from([0, 1, 3, 8, 100]), st.integers(1, 5), st.booleans(), st.booleans())
def test_resuming_at_every_step(length, buffer, batch_size, drop_last, streaming):
    def pipeline(wrap=Stream if streaming else list):
        return DataPipeline(wrap(numbered(length)), None, batch_size, 1, shuffle_buffer=buffer, drop_last=drop_last)

    saver, states, batches = pipeline(), [], []
    for _ in range(2):
        for batch in saver:
            batches.append(batch)
            states.append(json.dumps(saver.state_dict()))
    steps = len(batches) // 2
    assert firsts(batches[:steps]) == firsts(pipeline(list)) == firsts(pipeline(Stream))
    assert len(set(firsts(batches[:steps]))) == length - (length % batch_size if drop_last else 0)
    for step, state in enumerate(states[:-1], 1):
        restorer = pipeline()
        restorer.load_state_dict(json.loads(state))
        assert firsts(restorer) == firsts(batches[step : steps if step < steps else None])


def test_a_stored_state_stays_valid():
    pipeline = DataPipeline(Stream(numbered(10)), batch_size=3, max_length=1, shuffle_buffer=4, seed=1)
    pipeline.load_state_dict(
        {
            "version": 1,
            "epoch": 0,
            "observation_offset": 3,
            "checksum": 66275023904747,
            "shuffle_buffer": 4,
            "shuffle_seed": 1,
            "view": "stream",
            "data_fingerprint": "",
            "num_samples": 0,
        }
    )
    assert firsts(pipeline) == [2, 6, 0, 5, 9, 7, 8]


def test_a_huge_source_resumes_without_replay():
    class Huge:
        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            return [index % 10**6]

    pipeline = DataPipeline(Huge(), max_length=1, shuffle_buffer=100)
    pipeline.load_state_dict({**pipeline.state_dict(), "observation_offset": 10**11 + 5000})
    assert all(3000 < n < 5108 for n in firsts(islice(pipeline, 1)))


def test_a_peek_is_harmless_and_retires_the_older_iterator():
    pipeline = DataPipeline(numbered(6), batch_size=2, max_length=1)
    peek = iter(pipeline)
    next(peek)
    assert firsts(pipeline) == list(range(6))
    with pytest.raises(ClosedError):
        next(peek)


def test_a_generator_loses_nothing_but_cannot_resume():
    def pipeline():
        return DataPipeline(iter(numbered(9)), batch_size=2, max_length=1)

    first, second = pipeline(), pipeline()
    assert firsts([next(iter(first))]) == [0, 1]
    with pytest.raises(CheckpointError, match="one-shot"):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict(), strict=False)
    assert firsts(first) == firsts(second) == list(range(2, 9))
    with pytest.raises(RuntimeError, match="used up.*give a list"):
        list(first)


def test_a_generator_that_was_used_up_elsewhere_or_behind_an_iterable_is_refused():
    class Once:
        rows = iter(numbered(4))

        def __iter__(self):
            return self.rows

    rows, hidden = (row for row in numbered(4)), DataPipeline(Once(), max_length=1)
    assert firsts(DataPipeline(rows, max_length=1)) == firsts(hidden) == [0, 1, 2, 3]
    for pipeline in DataPipeline(rows), hidden:
        with pytest.raises(RuntimeError, match="used up"):
            list(pipeline)


@pytest.mark.parametrize(
    ("wrap", "rows", "options", "message"),
    [
        (list, numbered(9), {}, "num_samples"),
        (list, numbered(8), {"shuffle_buffer": 2}, "shuffle_buffer"),
        (Stream, numbered(8)[::-1], {}, "not those that it gave before"),
        (Stream, numbered(3), {}, "now ends after 3"),
    ],
)
def test_other_data_or_settings_are_noticed(wrap, rows, options, message):
    saver, restorer = DataPipeline(wrap(numbered(8)), batch_size=4), DataPipeline(wrap(rows), **options)
    next(iter(saver))
    with pytest.raises(CheckpointError, match=message):
        restorer.load_state_dict(saver.state_dict())
        list(restorer)


def test_a_failing_stream_delivers_what_came_before():
    class Breaking:
        def __iter__(self):
            yield from numbered(5)
            raise OSError("gone")

    pipeline, seen = DataPipeline(Breaking(), batch_size=2, max_length=1), []
    with pytest.raises(OSError, match="gone"):
        seen.extend(pipeline)
    assert (firsts(seen), pipeline.state_dict()["observation_offset"]) == ([0, 1, 2, 3], 4)


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("takes_lists", [False, True])
def test_a_tokenizers_own_padding_is_never_attended_to(batch_size, takes_lists):
    def padding(text):
        if takes_lists and isinstance(text, list):
            return [padding(each) for each in text]
        return {"input_ids": letters(text.ljust(3)), "attention_mask": [n < len(text) for n in range(3)]}

    pipeline = DataPipeline(["a", "bc"], padding, batch_size, max_length=3, mode="embed")
    assert [row for batch in pipeline for row in batch["attention_mask"].tolist()] == [[1, 0, 0], [1, 1, 0]]


def test_an_empty_cell_is_no_label():
    with pytest.raises(ValueError, match="'stars' is NaN"):
        list(DataPipeline([{"input_ids": [1], "stars": float("nan")}], label_column="stars"))


@pytest.mark.parametrize("interrupt", [DataPipeline.close, lambda pipeline: pipeline.set_epoch(1)])
def test_an_interrupted_generator_is_refused_since_it_lost_rows(interrupt):
    pipeline = DataPipeline(rows := iter(numbered(9)), batch_size=2, max_length=1)
    next(iter(pipeline))
    interrupt(pipeline)
    with pytest.raises(RuntimeError, match="read ahead were lost.*make a new loader"):
        list(pipeline)
    assert firsts(DataPipeline(rows, max_length=1)) == list(range(4, 9))


def test_a_generator_is_not_skipped_again_after_an_error():
    batches = iter(DataPipeline(("text" if n == 1 else [n] for n in range(6)), batch_size=1, max_length=1))
    next(batches)
    with pytest.raises(ValueError, match="needs a tokenizer"):
        next(batches)
    with pytest.raises(RuntimeError, match="read ahead were lost"):
        next(batches)
