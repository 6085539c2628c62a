"""Random functions, early exits, other threads and failing records."""

import gc
import random
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import psutil
import pytest

import guideloom as gl
from guideloom import data
from guideloom.errors import ClosedError


def noisy(samples):
    return [int(samples[0]), random.random(), np.random.random()]


class Augmented(list):
    def __getitem__(self, index):
        return index + np.random.random()


def on_processes(source, collate_fn=None, workers=2, **options):
    return gl.BatchLoader(source, collate_fn, num_workers=workers, parallel_method="process", **options)


@pytest.mark.slow
def test_worker_processes_draw_by_the_seed_and_the_position():
    loader = on_processes(range(12), noisy, local_batch_size=2)
    first, second = list(loader), list(loader)
    other_seed = list(on_processes(range(12), noisy, local_batch_size=2, shuffle_seed=1))
    other_rank = list(on_processes(range(12), noisy, local_batch_size=2, rank=1, world_size=2))
    draws = [number for run in (first, second, other_seed, other_rank) for batch in run for number in batch[1:]]
    assert len(set(draws)) == len(draws)
    assert list(on_processes(range(12), noisy, workers=3, local_batch_size=2, prefetch=20)) == first

    list(islice(loader := on_processes(range(12), noisy, local_batch_size=2), 2))
    resumed = on_processes(range(12), noisy, workers=1, local_batch_size=2)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == first[2:]


def test_a_random_sequence_is_reproducible_too():
    runs = [np.ravel(list(on_processes(Augmented(range(6)), workers=workers))).tolist() for workers in (1, 3)]
    assert runs[0] == runs[1] and len({round(value % 1, 9) for value in runs[0]}) == 6


def torch_noise(samples):
    import torch

    return torch.rand(1).item()


def test_torchs_generator_is_seeded():
    pytest.importorskip("torch")
    draws = list(on_processes(range(5), torch_noise))
    assert draws == list(on_processes(range(5), torch_noise, workers=1)) and len(set(draws)) == 5


def test_the_record_loaders_workers_are_seeded_for_each_batch():
    def loader(workers):
        return data.DataLoader(range(40), batch_size=2, collate_fn=noisy, worker_count=workers)

    whole, begun, resumed = list(loader(2)), iter(loader(1)), iter(loader(3))
    assert list(islice(begun, 5)) == whole[:5] and len({batch[2] for batch in whole}) == 20
    resumed.set_state(begun.get_state())
    begun.close()
    assert list(resumed) == whole[5:]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [lambda: on_processes(range(999), workers=3), lambda: data.DataLoader(range(999), worker_count=3)]
)
def test_leaving_a_loop_early_leaves_no_descriptor(make):
    loader = make()
    next(iter(loader))  # Some start methods keep a helper process.
    gc.collect()
    gc.disable()
    try:
        before = psutil.Process().num_fds()
        for _ in range(3):
            for _ in loader:
                break
        assert psutil.Process().num_fds() == before
    finally:
        gc.enable()


class Gate(list):
    """Makes the read of item 2 wait."""

    def __init__(self):
        super().__init__([n] for n in range(5))
        self.reached, self.opened = threading.Event(), threading.Event()

    def __getitem__(self, index):
        if index == 2:
            self.reached.set()
            assert self.opened.wait(60)
        return np.array([index])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["inline", "threads", "records"])
def test_another_thread_can_close_a_loader_that_is_reading(kind):
    gate = Gate()
    if kind == "records":
        closable = batches = iter(data.DataLoader(gate))
    else:
        batches = iter(closable := gl.BatchLoader(gate, num_workers=2 * (kind == "threads")))
    next(batches), next(batches)
    with ThreadPoolExecutor(1) as loop:
        waiting = loop.submit(next, batches)
        assert gate.reached.wait(60)
        threading.Timer(0.5, gate.opened.set).start()
        closable.close()
        with pytest.raises(ClosedError):
            waiting.result()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("guideloom_")]
    if kind == "records":
        assert next(batches).item() == 2
    else:
        assert closable.state_dict()["observation_offset"] == 2


def test_infinite_batches_goes_on_after_an_error():
    failures = [OSError("A hiccup")]

    def collate(samples):
        if samples == [1] and failures:
            raise failures.pop()
        return samples[0]

    batches = gl.infinite_batches(gl.BatchLoader(range(3), collate))
    assert next(batches) == 0
    with pytest.raises(OSError, match="hiccup"):
        next(batches)
    assert list(islice(batches, 5)) == [1, 2, 0, 1, 2]


def report(loader):
    with pytest.raises((ZeroDivisionError, gl.GuideLoomError)) as caught:
        list(loader)
    return "".join(traceback.format_exception_only(caught.value))


def not_seven(number, *_):
    return number + 0 // (number - 7)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "operations",
    [
        [data.Map(not_seven)],
        [data.Filter(not_seven)],
        [data.RandomMap(not_seven)],
        [data.BatchMap(list, 5), data.Map(not_seven)],
        [data.Filter(bool), data.BatchMap(list, 5), data.Map(not_seven)],
    ],
)
def test_a_failing_transform_names_its_record(operations, workers):
    loader = data.DataLoader(range(20), operations=operations, shuffle=True, batch_size=3, worker_count=workers)
    assert "record 7 of the source" in report(loader)


class Brittle(list):
    def __getitem__(self, index):
        return [not_seven(index)]


def test_a_failing_read_or_collation_names_its_records():
    source = Brittle(range(20))
    for loader in gl.BatchLoader(source, shuffle=True), data.DataLoader(source, shuffle=True), gl.DataPipeline(source):
        assert "record 7 of the Brittle" in report(loader)
    collating = gl.BatchLoader(range(20), lambda samples: [*map(not_seven, samples)], local_batch_size=3)
    assert "samples [6, 7, 8]" in report(collating)
    rows = [{"text": None if number == 7 else "Weft"} for number in range(20)]
    assert "row 7 of the source" in report(gl.DataPipeline(rows, "bytes", shuffle_buffer=9))


class BrittleDocuments(gl.DocumentJsonFormat):
    def unpack(self, encoded_data, shard):
        return not_seven(super().unpack(encoded_data, shard))


class BrittleRows(gl.StreamNumpyFormat):
    def unpack(self, stream, shard_lengths, shards):
        return not_seven(int(stream[0]))


def test_a_record_that_cannot_be_decoded_is_named(tmp_path):
    documents = gl.DocumentStorage(tmp_path / "documents", BrittleDocuments())
    rows = gl.StreamStorage(tmp_path / "rows", BrittleRows("u2"))
    for storage, record in (documents, int), (rows, lambda number: np.array([number])):
        with storage.sync_writer() as writer:
            for number in range(20):
                writer.append(number // 5, record(number))
        loader = gl.BatchLoader.from_storage(storage, list, local_batch_size=4, shuffle=True)
        assert f"record 7 of {storage.storage_dir}" in report(loader)
    assert "from row 7 of" in report(gl.BatchLoader.from_storage(rows, list, sequence_length=1, shuffle=True))


@pytest.mark.slow
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_text_is_cut_as_its_tokenizer_cuts_it(side):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased", truncation_side=side)
    texts = ["one two three four five six seven", "one", "one two three four"]
    rows = [{"text": text, "tags": tokenizer(text).input_ids} for text in texts]
    expected = tokenizer(texts, truncation=True, padding="max_length", max_length=6)
    (batch,) = gl.DataPipeline(rows, tokenizer, max_length=6, label_column="tags", label_pad_id=0)
    assert batch["input_ids"].tolist() == batch["labels"].tolist() == expected["input_ids"]
    assert batch["attention_mask"].tolist() == expected["attention_mask"]
