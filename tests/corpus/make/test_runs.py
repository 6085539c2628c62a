"""The same bytes from any workers, executor, array of tasks or interruption; and what a rerun notices."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from corpus_support import WORDS, finished, jsonl, origins, prose, texts, tree, wait_for, word_tokenizer
from support import cli, python, token_storage

from guideloom import StreamDataset, merge, open_storage, verify
from guideloom.corpus import build
from guideloom.errors import RecordError, ShardExistsError, UnfinishedError

TEXTS = prose(400)


@pytest.fixture
def corpus(tmp_path):
    """Inputs, options for about 40 shards, and the result of an undisturbed build in "clean"."""
    jsonl(tmp_path / "in/a.jsonl", TEXTS[:300])
    for number in range(300, 400, 10):
        jsonl(tmp_path / f"in/b{number}.jsonl", TEXTS[number : number + 10])
    options = {"tokenizer": str(word_tokenizer(tmp_path / "t.json", WORDS)), "shard_bytes": 1600, "validation": 0.2}
    assert build(tmp_path / "in", tmp_path / "clean", workers=1, **options).shards > 30
    return options


def command(tmp_path, options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return ["build", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--json", *flags]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["2 workers", "5 workers", "threads", "spawned"])
def test_any_workers_give_the_same_bytes(tmp_path, corpus, how):
    if how.endswith("workers"):
        build(tmp_path / "in", tmp_path / "out", workers=int(how[0]), **corpus)
    else:
        spawn = multiprocessing.get_context("spawn")
        with ThreadPoolExecutor(3) if how == "threads" else ProcessPoolExecutor(2, spawn) as executor:
            build(tmp_path / "in", tmp_path / "out", executor=executor, **corpus)
    assert tree(tmp_path / "out") == tree(tmp_path / "clean")
    assert verify(tmp_path / "out") == verify(tmp_path / "out/validation") == []
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_workers_that_are_spawned_get_the_tokenizer_and_the_template(tmp_path):
    chats = [{"messages": [{"role": "assistant", "content": text}]} for text in TEXTS[:20]]
    options = {"tokenizer": str(word_tokenizer(tmp_path / "t.json", WORDS)), "chat": True, "shard_bytes": 1000}
    code = """
        import json, multiprocessing, sys, guideloom
        multiprocessing.set_start_method("spawn")
        guideloom.corpus.build(*sys.argv[1:3], workers=2, **json.loads(sys.argv[3]))
    """
    python(code, jsonl(tmp_path / "a.jsonl", chats), tmp_path / "out", json.dumps(options))
    assert build(tmp_path / "a.jsonl", tmp_path / "clean", workers=1, **options).shards > 2
    assert tree(tmp_path / "out") == tree(tmp_path / "clean")


@pytest.mark.slow
def test_array_tasks_one_after_another(tmp_path, corpus):
    for task in (2, 0):
        assert not build(tmp_path / "in", tmp_path / "out", task=task, tasks=3, **corpus).complete
        for name in ("out", "out/validation"):
            with pytest.raises(UnfinishedError, match="guideloom build"):
                open_storage(tmp_path / name)
    summary = build(tmp_path / "in", tmp_path / "out", task=1, tasks=3, **corpus)
    assert summary.complete and summary.documents + summary.validation_documents == 400
    assert build(tmp_path / "in", tmp_path / "out", task=99, tasks=100, **corpus).complete  # Late, and without work.
    assert tree(tmp_path / "out") == tree(tmp_path / "clean")


@pytest.mark.slow
def test_array_tasks_at_once(tmp_path, corpus):
    with ThreadPoolExecutor(4) as pool:
        run = partial(build, tmp_path / "in", tmp_path / "out", tasks=4, workers=1, **corpus)
        assert any([summary.complete for summary in pool.map(lambda task: run(task=task), range(4))])  # noqa: C419
    assert tree(tmp_path / "out") == tree(tmp_path / "clean")


@pytest.mark.slow
@pytest.mark.parametrize("after", [1, 12])
def test_killed_and_run_again(tmp_path, corpus, after):
    arguments = [sys.executable, "-m", "guideloom", *command(tmp_path, corpus | {"workers": 2})]
    with subprocess.Popen(arguments, start_new_session=True) as process:
        try:
            wait_for(lambda: len(finished(tmp_path / "out")) >= after)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    with pytest.raises(UnfinishedError):
        open_storage(tmp_path / "out")
    before = finished(tmp_path / "out")
    summary = build(tmp_path / "in", tmp_path / "out", **corpus)
    assert after <= summary.shards_kept < summary.shards
    assert before.items() <= finished(tmp_path / "out").items()
    assert tree(tmp_path / "out") == tree(tmp_path / "clean")


@pytest.mark.slow
def test_dask_with_a_worker_killed_midway(tmp_path, corpus):
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster, Client(cluster) as client:
        victim, done_at_kill = next(iter(client.run(os.getpid).values())), []

        def kill():
            wait_for(lambda: len(finished(tmp_path / "out")) >= 8)
            os.kill(victim, signal.SIGKILL)
            done_at_kill.append(len(finished(tmp_path / "out")))

        killer = threading.Thread(target=kill)
        killer.start()
        result = cli(*command(tmp_path, corpus | {"scheduler": cluster.scheduler_address}))
        killer.join()
        assert done_at_kill[0] < json.loads(result.stdout)["shards"]
        assert tree(tmp_path / "out") == tree(tmp_path / "clean")
        build(tmp_path / "in", tmp_path / "client", executor=client, **corpus)
        assert tree(tmp_path / "client") == tree(tmp_path / "clean")


@pytest.mark.slow
@pytest.mark.parametrize("cure", ["correct", "skip"])
@pytest.mark.parametrize("threads", [False, True])
def test_work_before_a_bad_record_is_kept(tmp_path, corpus, cure, threads):
    (tmp_path / "in/c.jsonl").write_text("{oops\n")
    with ThreadPoolExecutor(2) as pool, pytest.raises(RecordError, match="c.jsonl, line 1") as caught:
        build(tmp_path / "in", tmp_path / "out", workers=2, executor=pool if threads else None, **corpus)
    assert not hasattr(caught.value, "__notes__")
    if cure == "correct":
        jsonl(tmp_path / "in/c.jsonl", ["warp"])
    options = corpus | ({"on_error": "skip"} if cure == "skip" else {})
    summary = build(tmp_path / "in", tmp_path / "out", **options)
    build(tmp_path / "in", tmp_path / "fresh", **options)
    assert summary.shards_kept == summary.shards - 1
    assert tree(tmp_path / "out") == tree(tmp_path / "fresh")
    if cure == "skip":  # A shard with a hole does not pass for a strict build's.
        with pytest.raises(RecordError):
            build(tmp_path / "in", tmp_path / "out", overwrite=True, **corpus)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["edit", "remove", "tokenizer", "no validation", "shard size", "lost file"])
def test_changes_are_noticed(tmp_path, corpus, change):
    again = build(tmp_path / "in", tmp_path / "clean", **corpus)
    assert again.shards_kept == again.shards
    if change == "edit":
        (file := tmp_path / "in/b390.jsonl").write_bytes(file.read_bytes().replace(b"warp", b"weft"))
    elif change == "remove":
        for file in tmp_path.glob("in/b3[5-9]*"):
            file.unlink()
    elif change == "tokenizer":
        word_tokenizer(tmp_path / "t.json", WORDS[::-1])
    elif change == "lost file":
        next(tmp_path.glob("clean/0000003.*.rows")).unlink()
    else:
        corpus |= {"validation": 0} if change == "no validation" else {"shard_bytes": 9000}
    before = tree(tmp_path / "clean")
    named = {"tokenizer": "tokenizer's hash was", "no validation": "validation was 0.2"}.get(change, "have changed")
    with pytest.raises(ShardExistsError, match=f"{named}.*--overwrite"):
        build(tmp_path / "in", tmp_path / "clean", **corpus)
    assert tree(tmp_path / "clean") == before
    summary = build(tmp_path / "in", tmp_path / "clean", overwrite=True, **corpus)
    assert bool(summary.shards_kept) == (change in ("edit", "remove", "lost file"))
    build(tmp_path / "in", tmp_path / "fresh", **corpus)
    assert tree(tmp_path / "clean") | {"validation": False} == tree(tmp_path / "fresh") | {"validation": False}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["0000003.*.rows", "validation/0000005.*.offsets"])
@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: bytes([data[0] ^ 1]) + data[1:]])
def test_overwrite_mends_a_damaged_shard(tmp_path, corpus, name, damage):
    before, file = tree(tmp_path / "clean"), next((tmp_path / "clean").glob(name))
    file.write_bytes(damage(file.read_bytes()))
    summary = build(tmp_path / "in", tmp_path / "clean", overwrite=True, **corpus)
    assert summary.shards_kept == summary.shards - 1
    assert tree(tmp_path / "clean") == before


@pytest.mark.slow
def test_an_unfinished_build_notices_another_tokenizer(tmp_path, corpus):
    build(tmp_path / "in", tmp_path / "out", task=0, tasks=2, **corpus)
    with pytest.raises(ShardExistsError, match="tokenizer was 't.json' and is now 'bytes'"):
        build(tmp_path / "in", tmp_path / "out", task=1, tasks=2, **corpus | {"tokenizer": "bytes"})


def test_an_input_that_changes_during_the_build(tmp_path):
    file = jsonl(tmp_path / "a.jsonl", ["a"])
    with pytest.raises(UnfinishedError, match="a.jsonl changed during the build"):
        build(file, tmp_path / "out", progress=lambda done, total: done == total and jsonl(file, ["longer"]))
    build(file, tmp_path / "out")
    assert texts(tmp_path / "out") == ["longer"]


def test_another_dataset_is_not_replaced_unasked(tmp_path):
    token_storage(tmp_path, [[[1]], [[2]], [[3]]])
    (tmp_path / "notes.txt").write_text("Mine")
    with pytest.raises(ShardExistsError, match="no build made"):
        build(iter(["a"]), tmp_path)
    build(iter(["a"]), tmp_path, overwrite=True)
    assert (texts(tmp_path), verify(tmp_path), (tmp_path / "notes.txt").read_text()) == (["a"], [], "Mine")


@pytest.mark.parametrize("folder", ["", "validation"])
@pytest.mark.parametrize("name", ["0000000.in_band.bin", "0000000.out_of_band.index"])
def test_a_directory_of_version_1_is_never_written_to(tmp_path, folder, name):
    (tmp_path / folder).mkdir(exist_ok=True)
    (tmp_path / folder / name).write_bytes(bytes(8))
    before = tree(tmp_path)
    for overwrite in (False, True):
        with pytest.raises(ShardExistsError, match=r"GuideLoom 1\.x"):
            build(iter(["a"]), tmp_path, validation=0.5, overwrite=overwrite)
    assert tree(tmp_path) == before


@pytest.mark.slow
def test_an_iterable_that_failed_goes_on(tmp_path):
    def failing():
        yield from TEXTS[:200]
        raise ConnectionError

    with pytest.raises(ConnectionError):
        build(failing(), tmp_path / "out", shard_bytes=5000, workers=1)
    assert build(iter(TEXTS), tmp_path / "out", shard_bytes=5000, workers=2).shards_kept > 2
    build(iter(TEXTS), tmp_path / "clean", shard_bytes=5000, workers=1)
    assert tree(tmp_path / "out") == tree(tmp_path / "clean")
    with pytest.raises(ShardExistsError):
        build(iter(TEXTS[:-1]), tmp_path / "out", shard_bytes=5000)


def test_validation_goes_by_the_text(tmp_path):
    documents = [f"text {number % 500}" for number in range(1000)]
    summary = build(iter(documents), tmp_path, validation=0.1)
    held_out = texts(tmp_path / "validation")
    assert sorted(texts(tmp_path) + held_out) == sorted(documents)
    assert set(held_out).isdisjoint(texts(tmp_path))
    assert (summary.validation_documents, held_out[:3]) == (len(held_out), ["text 14", "text 15", "text 34"])
    assert 60 < len(held_out) < 140
    assert [documents[line - 1] for _, line, _ in origins(tmp_path / "validation")] == held_out


def test_a_window_is_traced_to_its_lines(tmp_path):
    file = jsonl(tmp_path / "a.jsonl", [{"text": "abc", "id": "x"}, {"text": "defg", "id": 7}])
    build(file, tmp_path / "out", shard_bytes=20)
    with StreamDataset(open_storage(tmp_path / "out"), 3).sync_reader() as reader:
        found = [(trace.file, trace.line, trace.id, trace.start, trace.length) for trace in reader.trace(1)]
    assert found == [(str(file), 1, "x", 3, 1), (str(file), 2, 7, 0, 2)]


def test_builds_can_be_merged_and_moved(tmp_path):
    for name in "ab":
        build(iter([name]), tmp_path / name)
    merge([tmp_path / "a", tmp_path / "b"], tmp_path / "both")
    assert texts(shutil.move(tmp_path / "both", tmp_path / "moved")) == ["a", "b"]


def test_default_shards_and_progress(tmp_path):
    Path(file := tmp_path / "a.txt").write_text(("a" * 1023 + "\n") * 9 * 1024)
    calls = []
    summary = build(file, tmp_path / "out", split_text="line", workers=2, progress=lambda *call: calls.append(call))
    assert summary.shards == 3
    assert calls == sorted(calls) and (calls[0], calls[-1]) == ((0, 9 * 2**20), (9 * 2**20, 9 * 2**20))
