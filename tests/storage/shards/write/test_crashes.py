"""Writers that stop: at every call that touches the disk, by an error or by SIGKILL."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from shards.crashes import fail_at
from support import TOKENS, python

from guideloom import DocumentDataset, StreamSpanFormat, StreamWithMetaStorage, open_storage, verify
from guideloom.errors import UnfinishedError

FIRST, OLD, NEW = [[1, 2]], [[3], [4, 5]], [[6, 7, 8], [9]]


def write(path, shard, records, overwrite=False):
    with StreamWithMetaStorage(path, StreamSpanFormat(TOKENS)).sync_writer(overwrite) as writer:
        writer.extend(shard, ({"tokens": record, "spans": [(len(record), record)]} for record in records))


def read(path):
    samples = DocumentDataset(open_storage(path))[:]
    assert all(sample["spans"] == [sample["tokens"].tolist()] for sample in samples)
    return [sample["spans"][0] for sample in samples]


def contents(path):
    return {entry.name: entry.is_file() and entry.read_bytes() for entry in path.iterdir()}


def rewrite_and_seal(path, overwrite):
    write(path, 1, NEW, overwrite)
    StreamWithMetaStorage(path, StreamSpanFormat(TOKENS)).seal()


def with_a_full_disk(path, overwrite, step):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        count = fail_at(step, fail, patch.setattr)
        try:
            rewrite_and_seal(path, overwrite)
        except OSError as error:
            assert error.errno == errno.ENOSPC
        else:
            patch.undo()
            assert read(path) == FIRST + NEW  # A failure may be passed over only if it did no harm.
    return count() >= step


def killed(path, overwrite, step):
    if not (child := os.fork()):
        try:
            fail_at(step, lambda: os.kill(os.getpid(), signal.SIGKILL))
            rewrite_and_seal(path, overwrite)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("interrupt", [with_a_full_disk, killed])
def test_a_failure_at_any_step_leaves_the_old_state_or_the_new(tmp_path, interrupt, overwrite):
    start, before = tmp_path / "start", FIRST + OLD if overwrite else FIRST
    write(start, 0, FIRST)
    if overwrite:
        write(start, 1, OLD)
    open_storage(start).seal()
    rewrite_and_seal(shutil.copytree(start, tmp_path / "clean"), overwrite)
    outcomes = set()
    for step in itertools.count(1):
        path = shutil.copytree(start, tmp_path / str(step))
        if not interrupt(path, overwrite, step):
            break
        try:
            found = read(path)
            assert found in (before, FIRST + NEW)
            outcomes.add("old" if found == before else "new")
        except UnfinishedError as error:
            assert "0000001.unfinished" in str(error) and "write the shard again" in str(error)
            outcomes.add("unfinished")
        rewrite_and_seal(path, overwrite or (path / "0000001.json").exists())
        assert contents(path) == contents(tmp_path / "clean")
    assert step > 30
    assert outcomes == {"old", "unfinished", "new"}


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_exception_in_the_block_commits_nothing_more(tmp_path, overwrite):
    write(tmp_path, 0, FIRST)
    if overwrite:
        write(tmp_path, 1, OLD)
    with pytest.raises(KeyError), open_storage(tmp_path).sync_writer(overwrite) as writer:
        writer.append(1, {"tokens": np.zeros(10**6, "u2"), "spans": [(10**6, None)]})
        raise KeyError
    assert list((tmp_path / "0000001.unfinished").iterdir()) == []
    assert [problem.path for problem in verify(tmp_path)] == [str(tmp_path / "0000001.unfinished")]
    with pytest.raises(UnfinishedError, match="[Ss]hard 1"):
        read(tmp_path)
    if overwrite:
        (shutil.copytree(tmp_path, tmp_path / "copy") / "0000001.unfinished").rmdir()
        assert read(tmp_path / "copy") == FIRST + OLD
    write(tmp_path, 1, NEW, overwrite)
    assert (read(tmp_path), verify(tmp_path)) == (FIRST + NEW, [])


def test_a_writer_killed_from_outside_keeps_what_it_committed(tmp_path):
    code = """if True:
        import sys, numpy, guideloom
        with guideloom.StreamStorage(sys.argv[1], guideloom.StreamNumpyFormat("u1")).sync_writer() as writer:
            writer.append(0, [1, 2])
            writer.commit(0)
            writer.append(1, numpy.ones(10**6, "u1"))
            print(flush=True)
            sys.stdin.read()
    """
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        child.kill()
    with pytest.raises(UnfinishedError, match="Shard 1"):
        open_storage(tmp_path)
    shutil.rmtree(tmp_path / "0000001.unfinished")
    assert [record.tolist() for record in DocumentDataset(open_storage(tmp_path))] == [[1, 2]]


@pytest.mark.slow
def test_a_shard_cannot_be_committed_after_a_write_to_it_failed(tmp_path):
    code = """
        import resource, signal, sys, numpy, guideloom
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        with guideloom.StreamStorage(sys.argv[1], guideloom.StreamNumpyFormat("u1")).sync_writer() as writer:
            try:
                writer.append(0, numpy.ones(10**6, "u1"))
            except OSError as error:
                print(error.__notes__)
            writer.append(1, [1])
    """
    result = python(code, tmp_path, check=False)
    assert "Shard 0" in result.stdout
    assert "UnfinishedError: An earlier write to shard 0" in result.stderr
    assert [problem.path for problem in verify(tmp_path)] == [str(tmp_path / "0000000.unfinished")]
    assert (tmp_path / "0000001.json").exists()
