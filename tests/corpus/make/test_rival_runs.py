"""What a rerun of `write` keeps, and runs that meet in one output."""

import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fsspec
import pytest
from corpus_support import records, texts
from support import token_storage

import guideloom as gl
from guideloom.corpus import build, write
from guideloom.errors import RecordError, ShardExistsError, UnfinishedError

write = partial(write, workers=1)
build = partial(build, workers=1)


def values(path):
    return [record["value"] for record in records(path)]


def interrupt(path, function, **options):
    """Leave two finished shards of four."""
    assert not write(range(4), path, function, **{"task": 0, "tasks": 2, "name": "same"} | options).complete


def giving(value):
    return lambda _: [{"value": value}]


@pytest.mark.parametrize("finished", [False, True])
def test_a_name_hides_no_change_of_the_function(tmp_path, finished):
    write(range(4), tmp_path, giving(1), name="same") if finished else interrupt(tmp_path, giving(1))
    with pytest.raises(ShardExistsError, match="another function"):
        write(range(4), tmp_path, giving(2), name="same")
    write(range(4), tmp_path, giving(2), name="same", overwrite=True)
    assert values(tmp_path) == [2] * 4


def test_a_mended_function_keeps_shards_only_when_told_to(tmp_path):
    interrupt(tmp_path, giving(1))
    assert write(range(4), tmp_path, giving(2), keep_finished=True).shards_kept == 2
    assert values(tmp_path) == [1, 2, 1, 2]
    for value in (1, 2):
        with pytest.raises(ShardExistsError, match="another function"):
            write(range(4), tmp_path, giving(value), name="same")


@pytest.mark.parametrize("how", ["in one run", "by array tasks", "with a rerun"])
def test_overwrite_keeps_nothing_that_a_changed_file_gave(tmp_path, how):
    (side := tmp_path / "side").write_text("old")
    again = partial(write, range(4), tmp_path / "out", lambda _: [{"value": side.read_text()}])
    again()
    side.write_text("new")
    if how == "in one run":
        again(overwrite=True)
    else:
        again(overwrite=True, task=0, tasks=2)
        with pytest.raises(UnfinishedError):
            gl.open_storage(tmp_path / "out")
        again(overwrite=True, task=1, tasks=2) if how == "by array tasks" else again()
    assert values(tmp_path / "out") == ["new"] * 4


@pytest.mark.parametrize("finished", [False, True])
def test_a_rerun_notices_that_a_file_which_the_function_read_has_changed(tmp_path, finished):
    def function(number):
        with open(tmp_path / "log", "a") as log:
            print(number, file=log)
        return [{"value": (tmp_path / "side").read_text()}]

    (tmp_path / "side").write_text("old")
    again = partial(write, range(4), tmp_path / "out", function)
    share = {} if finished else {"task": 0, "tasks": 2}
    shards = again(**share).shards
    (tmp_path / "side").write_text("old")
    assert again(**share).shards_kept == shards
    (tmp_path / "side").write_text("new")
    with pytest.raises(ShardExistsError, match=r"read .*side, and that has changed.*keep_finished"):
        again()
    assert again(keep_finished=True).shards_kept == shards


@pytest.mark.parametrize("through", ["a file", "a database"])
def test_array_tasks_that_overwrite_count_no_shard_of_an_unfinished_run(tmp_path, through):
    side = tmp_path / "side"

    def function(_):  # Nothing notices a look at a file's size, as nothing would a database.
        return [{"value": len(side.read_text()) if through == "a file" else side.stat().st_size}]

    again = partial(write, range(4), tmp_path / "out", function, tasks=2)
    side.write_text("1")
    again(task=0, overwrite=through == "a file")
    side.write_text("22")
    assert not again(task=1, overwrite=True).complete
    assert again(task=0, overwrite=True).complete
    assert values(tmp_path / "out") == [2] * 4


WAYS_TO_A_VALUE = {
    "an assigned global": "size = VALUE\ndef get():\n global size\n size = int(size)\n return size",
    "a closure": "def make(n):\n def get():\n  nonlocal n\n  n += 0\n  return n\n return get\nget = make(VALUE)",
    "a read-only dict": "table = types.MappingProxyType({0: VALUE})\nget = lambda: table[0]",
    "a struct": "header = struct.Struct('VALUEB')\nget = lambda: header.size",
    "a dict's values": "found = {0: VALUE}.values()\nget = lambda: sum(found)",
    "a case": "one = functools.singledispatch(lambda _: 0)\none.register(int, lambda _: VALUE)\nget = lambda: one(0)",
    "a class body": "size = VALUE\ndef get():\n class Local:\n  own = size\n return Local.own",
    "a module": "own = types.ModuleType('own')\nown.size = VALUE\nget = lambda: getattr(own, 'size')",
    "the environment": "get = lambda: os.environ['LOOM_SIZE']",
    "the environment by a variable": "from os import getenv\nkey = 'LOOM_SIZE'\nget = lambda: getenv(key)",
    "the command line": "get = lambda: sys.argv[1]",
}


@pytest.mark.parametrize("way", WAYS_TO_A_VALUE)
def test_a_rerun_notices_a_changed_value(tmp_path, monkeypatch, way):
    def function(value):
        monkeypatch.setenv("LOOM_SIZE", value)
        monkeypatch.setattr(sys, "argv", ["script", value])
        code = f"import functools, os, struct, sys, types\n{WAYS_TO_A_VALUE[way].replace('VALUE', value)}"
        exec(f"{code}\nload = lambda _: [{{'value': get()}}]", names := {"__name__": "script"})
        return names["load"]

    interrupt(tmp_path, function("1"), name=None)
    with pytest.raises(ShardExistsError, match="another function"):
        write(range(4), tmp_path, function("2"))
    assert write(range(4), tmp_path, function("1")).shards_kept == 2


def importing(_):
    import corpus_support

    return [{"value": len(corpus_support.WORDS)}]


def holding(stream):
    return lambda _: [{"value": stream.readable()}]


@pytest.mark.parametrize(
    ("function", "words"),
    [(importing, "imports your module corpus_support"), (holding(io.BufferedReader(io.BytesIO())), "BufferedReader")],
)
def test_a_function_that_cannot_be_hashed_keeps_shards_only_by_the_users_word(tmp_path, function, words):
    write(range(2), tmp_path / "a", function)
    with pytest.raises(ShardExistsError, match=f"{words}.*keep_finished=True"):
        write(range(2), tmp_path / "a", function)
    assert write(range(2), tmp_path / "a", function, keep_finished=True).shards_kept == 2
    with pytest.raises(ValueError, match=f"{words}.*`name`"):
        write(range(4), tmp_path / "b", function, task=0, tasks=2)
    interrupt(tmp_path / "b", function)
    assert write(range(4), tmp_path / "b", function, name="same").shards_kept == 2


@pytest.mark.slow
def test_many_tiny_inputs_make_few_shards(tmp_path):
    summary = write((number for number in range(20_000)), tmp_path, lambda number: [{"value": number}])
    assert (summary.documents, summary.shards) == (20_000, 9)


def test_work_of_the_last_release_keeps_its_cuts(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "guideloom.corpus.make.from_function._write._settings", lambda *_: {"name": "load-0123456789abcdef"}
    )
    monkeypatch.setattr(
        "guideloom.corpus.make.from_function._write.function_fingerprint",
        lambda *_: gl.corpus.make.from_function._write.Fingerprint("", None),
    )
    write(range(12), tmp_path, giving(1), task=0, tasks=2)
    monkeypatch.undo()
    with pytest.raises(ShardExistsError, match=r"0\.2\.0.*keep_finished=True"):
        write(range(12), tmp_path, giving(1))
    summary = write(range(12), tmp_path, giving(1), keep_finished=True)
    assert (summary.shards, summary.shards_kept, values(tmp_path)) == (7, 4, [1] * 12)


def test_an_error_of_the_function_stores_no_secret(tmp_path):
    def failing(url):
        yield {"value": 1}
        raise ValueError("cannot read https://me:hunter2@host/a?token=hunter2")

    summary = write([1], tmp_path, failing, on_error="skip")
    assert "https://host/a" in summary.bad_records[0].reason
    assert b"hunter2" not in (tmp_path / "build/shard-0000000.json").read_bytes()


@pytest.mark.parametrize(("options", "words"), [({}, "no documents for"), ({"validation": 1e-9}, "validation set has")])
def test_a_set_without_documents_is_not_sealed(tmp_path, options, words):
    with pytest.raises(RecordError, match=words):
        write([1], tmp_path, giving(1) if options else lambda _: [], **options)
    with pytest.raises(UnfinishedError):
        gl.open_storage(tmp_path)
    write([1], tmp_path, giving(2))
    assert values(tmp_path) == [2]


# Runs that meet


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"overwrite": True, "task": 0, "tasks": 2}])
def test_a_second_run_is_refused_while_the_first_writes(tmp_path, options):
    def first():
        yield from ("a", "b", "c", "d")
        with pytest.raises(ShardExistsError, match="Another run is writing"):
            build(iter(["other"]), tmp_path, **options)
        yield "e"

    build(first(), tmp_path, shard_bytes=1)
    assert texts(tmp_path) == list("abcde")


def test_without_locks_the_later_run_stands(tmp_path):
    url = f"memory://{tmp_path}"

    def overtaken(_):
        write(range(2), url, giving("new"), overwrite=True)
        yield {"value": "old"}

    with pytest.raises(ShardExistsError, match="Another run has taken over"):
        write(range(2), url, overtaken)
    assert (values(url), gl.verify(url)) == (["new", "new"], [])
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_a_shard_that_outlives_its_run_changes_nothing(tmp_path):
    class Forgetful(ThreadPoolExecutor):
        def submit(self, *call):
            late.append(partial(*call))
            raise KeyboardInterrupt

    late = []
    with Forgetful() as executor, pytest.raises(KeyboardInterrupt):
        write(range(2), tmp_path, giving("old"), executor=executor)
    write(range(2), tmp_path, giving("new"))
    with pytest.raises(ShardExistsError, match="Another run has taken over"):
        late[0]()
    assert values(tmp_path) == ["new", "new"] and (tmp_path / "manifest.json").exists()


@pytest.mark.slow
def test_a_failed_run_on_dask_waits_for_what_has_begun(tmp_path):
    distributed = pytest.importorskip("distributed")

    def function(number):
        if not number:
            assert distributed.Event("begun").wait(60)
            raise ValueError("a bad input")
        distributed.Event("begun").set()
        distributed.Event("returned").wait(0.5)
        yield {"value": number}

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, processes=False, protocol="tcp", **loopback) as it,
        distributed.Client(it) as client,
    ):
        with pytest.raises(RecordError, match="a bad input"):
            gl.corpus.write(range(2), tmp_path, function, executor=client)
        assert (tmp_path / "build/shard-0000001.json").exists()


def test_an_interrupted_overwrite_is_not_sealed_under_the_other_settings(tmp_path):
    build(iter(["a", "b"]), tmp_path)
    with pytest.raises(RecordError):
        build(iter([{"words": "c"}]), tmp_path, id_field="key", overwrite=True)
    with pytest.raises(ShardExistsError, match="other settings"):
        build(iter(["a", "b"]), tmp_path)
    with pytest.raises(UnfinishedError):
        gl.open_storage(tmp_path)
    build(iter(["a", "b"]), tmp_path, overwrite=True)
    assert texts(tmp_path) == ["a", "b"]


@pytest.mark.parametrize("job", ["merge", "convert"])
def test_without_locks_one_of_two_jobs_that_find_a_directory_empty_is_refused(tmp_path, monkeypatch, job):
    def run(token):
        if job == "merge":
            gl.merge([token_storage(tmp_path / str(token), [[[token]]]).storage_dir], tmp_path / "out")
        else:
            (source := tmp_path / f"{token}.bin").write_bytes(bytes([token, 0]))
            gl.convert(source, tmp_path / "out", dtype="uint16", eos_id=token)

    def publish(directory, name, *arguments, real=gl.storage.shards.directory.LocalDirectory.publish, **options):
        if name == "dataset.unfinished" and rival.acquire(blocking=False):
            run(2)
        real(directory, name, *arguments, **options)

    rival = threading.Lock()
    monkeypatch.setattr("guideloom.storage.shards.directory._disk.lock", lambda *_, **__: None)
    monkeypatch.setattr("guideloom.storage.shards.directory.LocalDirectory.publish", publish)
    with pytest.raises(ShardExistsError, match="Another job"):
        run(1)
    assert [record["tokens"].tolist() for record in records(tmp_path / "out")] == [[2]]
