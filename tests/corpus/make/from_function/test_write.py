"""`write`: any records through the machine of `build`."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fsspec
import numpy as np
import pytest
from corpus_support import finished, origins, records, tree, wait_for
from support import python

import guideloom as gl
from guideloom.corpus import build, write
from guideloom.errors import RecordError, ShardExistsError, UnfinishedError

OPTIONS = {"shard_bytes": 6000, "validation": 0.2}
# Defined where Dask's workers and other programs can have it too.
LOADING = """
import numpy as np

def load(path):
    data = path.read_bytes()
    if data[0] in {1, 2, 3} or path.suffix in {".a", ".b", ".c"}:  # The order of a set differs between processes.
        return
    yield {"data": data, "head": np.frombuffer(data[:8], "<u2"), "kind": path.parent.name, "id": path.stem}
"""


def defined(code):
    names = {"__name__": "__main__"}
    exec(code, names)
    return names["load"]


load = defined(LOADING)


def squares(number):
    yield {"id": number, "square": number**2}


@pytest.fixture
def files(tmp_path):
    """Inputs for about 30 shards, and the result of an undisturbed run in "clean"."""
    rng, paths = random.Random(0), [tmp_path / f"in/{'xyz'[n // 60]}/{n:03}.bin" for n in range(180)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(rng.randbytes(rng.randint(8, 2000)))
    assert write(tmp_path / "in", tmp_path / "clean", load, workers=1, **OPTIONS).shards > 25
    return paths


def program(tmp_path, **options):
    call = f"write({str(tmp_path / 'in')!r}, {str(tmp_path / 'out')!r}, load, **{OPTIONS | options})"
    return f"{LOADING}\nfrom guideloom.corpus import write\nprint({call}.complete)"


@pytest.mark.slow
def test_files_come_back_with_their_origins(tmp_path, files):
    summary = write(tmp_path / "in", tmp_path / "out", load, workers=2)
    used = [path for path in files if path.read_bytes()[0] not in (1, 2, 3)]
    found = records(tmp_path / "out")
    assert [bytes(record["data"]) for record in found] == [path.read_bytes() for path in used]
    assert all(record["head"].tobytes() == record["data"][:8] for record in found)
    assert origins(tmp_path / "out") == [(str(path), 1, path.stem) for path in used]
    assert (summary.documents, summary.empty, summary.complete) == (len(used), 180 - len(used), True)
    held_out, rest = ({record["id"] for record in records(tmp_path / name)} for name in ("clean/validation", "clean"))
    assert 15 < len(held_out) < 60 and sorted([*held_out, *rest]) == [path.stem for path in used]
    assert gl.verify(tmp_path / "clean") == []


@pytest.mark.slow
def test_the_same_bytes_from_processes_and_from_array_jobs(tmp_path, files):
    write(tmp_path / "in", tmp_path / "local", load, workers=3, **OPTIONS)
    assert tree(tmp_path / "local") == tree(tmp_path / "clean")
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda task: python(program(tmp_path, task=task, tasks=3, workers=1)), range(3)))
    assert any("True" in str(run) for run in runs)
    assert tree(tmp_path / "out") == tree(tmp_path / "clean")


@pytest.mark.slow
def test_the_same_bytes_on_dask_with_a_worker_killed(tmp_path, files):
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        distributed.Client(cluster) as client,
    ):
        victim, done_at_kill = next(iter(client.run(os.getpid).values())), []

        def kill():
            wait_for(lambda: len(finished(tmp_path / "out")) >= 6)
            os.kill(victim, signal.SIGKILL)
            done_at_kill.append(len(finished(tmp_path / "out")))

        killer = threading.Thread(target=kill)
        killer.start()
        summary = write(tmp_path / "in", tmp_path / "out", load, scheduler=cluster.scheduler_address, **OPTIONS)
        killer.join()
    assert done_at_kill[0] < summary.shards
    assert tree(tmp_path / "out") == tree(tmp_path / "clean")


@pytest.mark.slow
def test_killed_and_run_again(tmp_path, files):
    with subprocess.Popen([sys.executable, "-c", program(tmp_path, workers=1)]) as process:
        try:
            wait_for(lambda: len(finished(tmp_path / "out")) >= 3)
        finally:
            process.kill()
    with pytest.raises(UnfinishedError, match="the same call again"):
        gl.open_storage(tmp_path / "out")
    summary = write(tmp_path / "in", tmp_path / "out", load, **OPTIONS)
    assert 3 <= summary.shards_kept < summary.shards
    assert tree(tmp_path / "out") == tree(tmp_path / "clean")


@pytest.mark.slow
def test_a_rerun_notices_other_files_formats_and_attributes(tmp_path, files):
    again = partial(write, tmp_path / "in", tmp_path / "clean", load, **OPTIONS)
    before = tree(tmp_path / "clean")
    assert again().shards_kept > 25
    for change, words in [
        ({"storage_format": gl.DocumentMsgpackFormat()}, "the format differs"),
        ({"attributes": {"a": 1}}, "attributes"),
        ({"name": "second"}, "name was None"),
    ]:
        with pytest.raises(ShardExistsError, match=words):
            again(**change)
    with pytest.raises(ShardExistsError, match="other settings"):
        build(iter(["a"]), tmp_path / "clean")
    assert again(overwrite=True).shards_kept == 0
    assert tree(tmp_path / "clean") == before
    files[-1].write_bytes(files[-1].read_bytes()[::-1])
    with pytest.raises(ShardExistsError, match="have changed"):
        again()
    summary = again(overwrite=True, keep_finished=True)
    assert summary.shards_kept == summary.shards - 1


SCRIPT = """
import dataclasses, functools, threading
from argparse import Namespace
import numpy as np

args, table, lock, model = Namespace(scale=2, task=0), np.arange(5), threading.Lock(), None

@dataclasses.dataclass
class Shift:
    by: int
    def __call__(self, number):
        return number + self.by

shift = Shift(3)

@functools.cache
def helper(number):
    return number * 7

def make(extra):
    def load(number, last=11, *, first=13):
        global model
        with lock:
            model = model or "loaded"
        yield {"all": [shift(helper(n)) * args.scale + int(table[1]) + extra + last + first for n in [number]]}
    return load

load = functools.partial(make(17), first=19)
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("scale=2", "scale=4"),
        ("arange(5)", "arange(1, 6)"),
        ("Shift(3)", "Shift(4)"),
        ("number + self", "number - self"),
        ("* 7", "* 8"),
        ("last=11", "last=12"),
        ("make(17)", "make(18)"),
        ("first=19", "first=20"),
        ('"all"', '"every"'),
    ],
)
def test_a_rerun_notices_another_function(tmp_path, old, new):
    write(range(4), tmp_path, defined(SCRIPT), task=0, tasks=2, workers=1)
    changed = defined(SCRIPT.replace(old, new))
    with pytest.raises(ShardExistsError, match="another function.*keep_finished=True"):
        write(range(4), tmp_path, changed, task=1, tasks=2)
    assert write(range(4), tmp_path, changed, keep_finished=True, workers=1).shards_kept == 2


def test_what_changes_no_record_is_no_other_function(tmp_path):
    write(range(4), tmp_path, defined(SCRIPT), task=0, tasks=2, workers=1)
    moved = defined("# A comment\n\n" + SCRIPT.replace("task=0", "task=1"))
    assert write(range(4), tmp_path, moved, task=1, tasks=2, workers=1).complete
    assert write(range(4), tmp_path, defined(SCRIPT)).shards_kept == 4


@pytest.mark.slow
def test_inputs_that_are_not_paths(tmp_path):
    summary = write(range(100), tmp_path / "a", squares, workers=2)
    assert [record["square"] for record in records(tmp_path / "a")] == [n**2 for n in range(100)]
    assert origins(tmp_path / "a") == [(None, n + 1, n) for n in range(100)]
    write(iter(range(100)), tmp_path / "b", squares, workers=1)
    assert tree(tmp_path / "a") == tree(tmp_path / "b") and 15 < summary.shards < 30
    with pytest.raises(ShardExistsError, match="have changed"):
        write([*range(50), 0, *range(51, 100)], tmp_path / "a", squares)
    grown = write(range(120), tmp_path / "a", squares, overwrite=True, keep_finished=True, workers=1)
    assert grown.shards_kept == summary.shards
    assert write(range(10), tmp_path / "c", squares, shard_inputs=4).shards == 3


@pytest.mark.slow
def test_equal_inputs_count_as_equal_in_another_process(tmp_path):
    code = """
        import sys, fractions, numpy as np, guideloom
        word = "".join(["a", "b"])
        twice = [word, word if sys.argv[2] == "shared" else "".join(["a", "b"])]
        inputs = [{"set": {"a", "b", "c", "d"}, 1: twice}, np.eye(3), fractions.Fraction(1, 3), 2**80, "\\udc80"]
        print(guideloom.corpus.write(inputs, sys.argv[1], lambda _: [{}], workers=1).shards_kept, "kept")
    """
    python(code, tmp_path, "shared")
    assert "5 kept" in str(python(code, tmp_path, "apart"))


def test_tensors_as_inputs_and_as_ids(tmp_path):
    torch = pytest.importorskip("torch")

    def each(tensor):
        yield {"id": tensor[0].long(), "values": tensor}

    write([torch.ones(3), torch.zeros(2)], tmp_path, each, workers=1)
    assert write([torch.ones(3), torch.zeros(2)], tmp_path, each).shards_kept == 2
    assert origins(tmp_path) == [(None, 1, 1), (None, 2, 0)]
    with pytest.raises(ShardExistsError):
        write([torch.ones(3), torch.ones(2)], tmp_path, each)


def test_a_path_within_an_input_counts_with_its_file(tmp_path):
    (file := tmp_path / "a").write_text("one")
    again = partial(write, [(file, 3)], tmp_path / "out", lambda pair: [{"text": pair[0].read_text()}])
    again()
    file.write_text("three")
    with pytest.raises(ShardExistsError, match="have changed"):
        again()


def test_the_function_gets_links_as_they_are_and_urls(tmp_path, monkeypatch):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/a").write_text("")
    (tmp_path / "cat").symlink_to("store")
    monkeypatch.chdir(tmp_path)
    with fsspec.open(url := f"memory://{tmp_path}/b", "wb") as stream:
        stream.write(b"b")
    write(["cat", url], "out", lambda given: [{"given": repr(given)}])
    assert [record["given"] for record in records("out")] == [repr(tmp_path / "cat/a"), repr(url)]


def test_reused_buffers_and_objects(tmp_path):
    def inputs():
        settings = Namespace()
        for settings.start in range(0, 50, 5):
            yield settings

    def rows(settings):
        buffer = np.zeros(3, "u2")
        for number in range(settings.start, settings.start + 5):
            buffer[:] = number
            yield buffer

    write(inputs(), tmp_path, rows, gl.StreamNumpyFormat("u2"), workers=1)
    assert [record.tolist() for record in records(tmp_path)] == [[number] * 3 for number in range(50)]


class Upper(gl.DocumentStorageFormat):
    def pack(self, data):
        return str.upper(data).encode()

    def unpack(self, encoded_data, shard):
        return bytes(encoded_data).decode()


def test_other_formats(tmp_path):
    summary = write(iter(["a b", "c"]), tmp_path / "own", lambda text: [*text.split(), 1], Upper(), on_error="skip")
    assert records(tmp_path / "own", storage_format=Upper()) == ["A", "B", "C"]
    assert summary.skipped == 2 and "format cannot store it (TypeError" in summary.bad_records[0].reason

    def spans(number):
        yield {"id": number, "tokens": [number] * 3, "spans": [(1, "a"), (2, {"n": number})]}

    format = gl.StreamSpanFormat([("tokens", "u2")])
    assert write(range(3), tmp_path / "spans", spans, format, attributes={"tokenizer": "bytes"}).tokens == 9
    assert records(tmp_path / "spans")[2]["spans"] == ["a", {"n": 2}]
    with gl.open_storage(tmp_path / "spans").sync_reader() as reader:
        assert reader.attributes["tokenizer"]["eos_id"] == 256


@pytest.mark.slow
@pytest.mark.parametrize("format", [None, gl.StreamNumpyFormat([("sound", "i2")])])
def test_columns_and_selections(tmp_path, format):
    pytest.importorskip("duckdb")

    def clips(n):
        meta = {"score": np.float32(n / 10), "speaker": "ab"[n % 2]}
        yield {"sound": np.full(4, n, "i2"), "id": np.int64(100 + n), "meta": meta}

    write(range(10), tmp_path / "out", clips, format, keep=["meta.score", "meta.speaker"], workers=2)
    storage = gl.open_storage(tmp_path / "out")
    storage.add_column("loud", np.arange(10) > 2)
    (tmp_path / "notes.jsonl").write_text(json.dumps({"id": 109, "bad": True}))
    with pytest.warns(UserWarning, match="No row matches 9"):
        storage.join_columns(tmp_path / "notes.jsonl")
    chosen = storage.where("score >= 0.7 AND speaker = 'b' AND loud AND bad IS NULL")
    chosen.save(tmp_path / "chosen")
    assert [record["sound"].tolist() for record in records(tmp_path / "chosen")] == [[7] * 4]
    assert sorted(storage.group_by("speaker")) == ["a", "b"]


def fragile(number):
    yield {"number": number}
    yield {"number": object() if number == 3 else 10 // (number - 5)}


@pytest.mark.parametrize("workers", [1, 2])
def test_bad_inputs_and_records(tmp_path, workers):
    with pytest.raises(RecordError, match="Item 3: the function raised ZeroDivisionError") as caught:
        write([1, 2, 5], tmp_path / "a", fragile, workers=workers)
    assert "in fragile" in caught.value.__notes__[0]
    summary = write(range(7), tmp_path / "b", fragile, on_error="skip", workers=workers)
    assert (summary.documents, [bad.line for bad in summary.bad_records]) == (12, [4, 6])
    assert "record['number']" in summary.bad_records[0].reason and "ends this input" in summary.bad_records[1].reason
    with pytest.raises(RecordError, match="Item 4"):  # A shard with a hole does not pass for a strict run's.
        write(range(7), tmp_path / "b", fragile, overwrite=True, keep_finished=True, workers=workers)


@pytest.mark.parametrize(
    "error", [MemoryError(), ConnectionError(), OSError(errno.EIO, "I/O"), ImportError()], ids=repr
)
def test_errors_of_the_machine_are_never_skipped(tmp_path, error):
    def failing(_):
        raise error

    with pytest.raises(type(error)):
        write([1], tmp_path, failing, on_error="skip")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"function": lambda n: {"a": n}}, "returned dict"),
        ({"function": lambda n: None}, "returned NoneType"),
        ({"function": lambda n: np.zeros((2, 2))}, "returned ndarray"),
        ({"function": "load"}, "function must"),
        ({"storage_format": gl.DocumentJsonFormat}, "storage_format must"),
        ({"inputs": {1, 2}}, "no order"),
        ({"inputs": [1, threading.Lock()]}, "Input 2 cannot be sent"),
        ({"name": 1}, "name must"),
    ],
)
def test_mistakes(tmp_path, change, words):
    with pytest.raises(TypeError, match=words):
        write(**{"inputs": [1], "output": tmp_path, "function": squares, "on_error": "skip"} | change)


@pytest.mark.slow
def test_a_function_may_compute_with_jax_after_the_caller_has(tmp_path):
    pytest.importorskip("jax")
    code = """
        import sys, guideloom, jax.numpy as jnp
        ones = jnp.ones((8, 8)) @ jnp.ones((8, 8))
        function = lambda n: [{"x": ones @ ones * n}]
        print(guideloom.corpus.write(range(4), sys.argv[1], function, shard_inputs=2).documents)
    """
    assert python(code, tmp_path / "data").stdout == "4\n"


def test_overwriting_under_the_same_name_makes_the_columns_anew(tmp_path):
    pytest.importorskip("pyarrow")
    write(range(2), tmp_path, lambda n: [{"a": n, "b": 1}], name="same", keep="a, b", workers=1)
    assert gl.open_storage(tmp_path).column("b").tolist() == [1, 1]
    write(range(2), tmp_path, lambda n: [{"a": n, "b": 2}], name="same", keep="a, b", workers=1, overwrite=True)
    assert gl.open_storage(tmp_path).column("b").tolist() == [2, 2]
