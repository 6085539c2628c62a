"""Writers among forks, crashes, full disks and network file systems."""

import builtins
import errno
import io
import itertools
import os
import pickle
import shutil

import fsspec
import numpy as np
import pytest
from shards.crashes import fail_at
from support import TOKENS, python, token_storage

from guideloom import DocumentDataset, StreamNumpyFormat, StreamStorage, merge, open_storage, verify
from guideloom.corpus import build
from guideloom.errors import ClosedError, ReadError, ShardExistsError, UnfinishedError

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*fork")


def stream(path):
    return StreamStorage(path, StreamNumpyFormat(TOKENS))


def write(path, shards, token, overwrite=False):
    with stream(path).sync_writer(overwrite) as writer:
        for shard in shards:
            writer.append(shard, {"tokens": [token]})


def firsts(path):
    return [int(record["tokens"][0]) for record in DocumentDataset(open_storage(path))]


def leftovers(path):
    kept = (".json", ".rows", ".offsets", ".checksums")
    return [entry.name for entry in path.iterdir() if entry.suffix not in kept]


def in_child(work):
    """Run `work` in a forked process. Returns 0 if it ends, 2 on a ClosedError, or the status that it exits with."""
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        except ClosedError:
            os._exit(2)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.slow
def test_pool_workers_cannot_use_their_parents_writer(tmp_path):
    code = """
        import multiprocessing, sys, guideloom
        def add(token):
            writer.append(0, [token])
        with guideloom.StreamStorage(sys.argv[1], guideloom.StreamNumpyFormat("u2")).sync_writer() as writer:
            add(7)
            with multiprocessing.get_context("fork").Pool(2) as pool:
                try:
                    pool.map(add, range(100))
                except guideloom.errors.ClosedError as error:
                    print(error)
    """
    assert "sync_writer() in each process" in python(code, tmp_path).stdout
    assert [record.tolist() for record in DocumentDataset(open_storage(tmp_path))] == [[7]]


@pytest.mark.parametrize(
    ("use", "status"),
    [
        (lambda writer: writer.append(0, {"tokens": np.ones(10**6, "u2")}), 2),
        (lambda writer: writer.extend(1, [{"tokens": np.ones(3, "u2")}]), 2),
        (lambda writer: writer.commit(0), 2),
        (lambda writer: writer.open(), 2),
        (lambda writer: writer.close(), 2),
        (lambda writer: writer.__exit__(SystemExit, SystemExit(), None), 0),
    ],
)
def test_nothing_that_a_child_does_harms_the_parents_shard(tmp_path, use, status):
    with stream(tmp_path).sync_writer() as writer:
        writer.append(0, {"tokens": np.full(10**6, 5)})  # Large enough to be in a file already.
        assert in_child(lambda: use(writer)) == status
        writer.append(0, {"tokens": [6]})
    assert (firsts(tmp_path), verify(tmp_path)) == ([5, 6], [])


def test_only_a_writer_that_is_not_open_can_go_to_another_process(tmp_path):
    writer = stream(tmp_path).sync_writer()
    with pickle.loads(pickle.dumps(writer)) as copy:
        copy.append(0, {"tokens": [1]})
        with pytest.raises(TypeError, match="in each process"):
            pickle.dumps(copy)
    assert in_child(lambda: (writer.open().append(1, {"tokens": [2]}), writer.close())) == 0
    assert firsts(tmp_path) == [1, 2]


def test_a_closed_writer_tells_what_it_committed(tmp_path):
    with pytest.raises(KeyError), stream(tmp_path).sync_writer() as writer:
        writer.extend(0, [{"tokens": [1, 2]}, {"tokens": [3]}])
        writer.commit(0)
        writer.append(1, {"tokens": [4]})
        raise KeyError
    assert [writer.length(shard) for shard in range(3)] == [3, 0, 0]
    with writer:
        writer.append(1, {"tokens": [4, 5]})
    assert writer.length(1) == 2
    with pytest.raises(ClosedError):
        stream(tmp_path).sync_writer().length(0)


def die_in_third_rewrite(path):
    writer = stream(path).sync_writer(overwrite=True).open()
    for shard in range(3):
        writer.append(shard, {"tokens": [2]})
        if shard < 2:
            writer.commit(shard)
    os._exit(9)


@pytest.mark.parametrize("way_out", ["write it again", "delete the marker"])
def test_half_an_overwrite_is_neither_opened_sealed_nor_merged(tmp_path, way_out):
    token_storage(tmp_path / "first", [[[1]]] * 4)
    assert in_child(lambda: die_in_third_rewrite(tmp_path / "first")) == 9
    path = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    os.utime(path / "0000002.unfinished", (0, 0))  # Copies need not keep times.
    with pytest.raises(ShardExistsError):
        write(path, [2], 3)
    for refused in (lambda: firsts(path), stream(path).seal, lambda: merge([path], tmp_path / "merged")):
        with pytest.raises(UnfinishedError, match="shard 2"):
            refused()
    assert [problem.path for problem in verify(path)] == [str(path / "0000002.unfinished")]
    if way_out == "write it again":
        write(path, [2, 3], 2, overwrite=True)
    else:
        (path / "0000002.unfinished").rmdir()
    stream(path).seal()
    assert firsts(path) == ([2, 2, 2, 2] if way_out == "write it again" else [2, 2, 1, 1])
    assert (verify(path), leftovers(path)) == ([], [])


def stop_after(path, shards, token, overwrite, killed=False):
    """Commit these shards one by one, and stop before the next is begun."""

    def work():
        with stream(path).sync_writer(overwrite) as writer:
            for shard in shards:
                writer.append(shard, {"tokens": [token]})
                writer.commit(shard)
            if killed:
                os._exit(9)
            raise KeyError

    assert in_child(work) == (9 if killed else 1)


@pytest.mark.parametrize("killed", [False, True])
def test_an_overwrite_that_stops_between_shards_is_refused_until_it_is_redone(tmp_path, killed):
    token_storage(tmp_path, [[[1]]] * 4)
    stop_after(tmp_path, [0], 2, overwrite=True, killed=killed)
    write(tmp_path, [2, 3], 2, overwrite=True)  # Another writer of the same job, which ends well.
    for refused in (lambda: firsts(tmp_path), stream(tmp_path).seal, lambda: merge([tmp_path], tmp_path / "merged")):
        with pytest.raises(UnfinishedError, match="0000000.overwriting shows an overwrite that is unfinished"):
            refused()
    assert [problem.path for problem in verify(tmp_path)] == [str(tmp_path / "0000000.overwriting")]
    write(tmp_path, [0, 1], 2, overwrite=True)
    assert (firsts(tmp_path), leftovers(tmp_path)) == ([2, 2, 2, 2], [])


@pytest.mark.parametrize("killed", [False, True])
def test_a_writer_that_stops_between_new_shards_gives_no_shorter_dataset(tmp_path, killed):
    stop_after(tmp_path, [0, 1], 1, overwrite=False, killed=killed)
    with pytest.raises(UnfinishedError, match=r"writer of shard 1 has not closed.*seal\(\)"):
        firsts(tmp_path)
    write(tmp_path, [2], 1)
    stream(tmp_path).seal()
    assert (firsts(tmp_path), leftovers(tmp_path)) == ([1, 1, 1], [])


def test_a_dataset_opens_only_once_its_writer_has_closed(tmp_path):
    with stream(tmp_path).sync_writer() as writer:
        writer.append(0, {"tokens": [1]})
        writer.commit(0)
        with pytest.raises(UnfinishedError, match="has not closed"):
            firsts(tmp_path)
    assert (firsts(tmp_path), leftovers(tmp_path)) == ([1], [])


@pytest.mark.slow
@pytest.mark.parametrize("tidy", ["seal", "rerun"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_at_any_step_after_the_commit_needs_no_help_by_hand(tmp_path, overwrite, tidy):
    untidy = 0
    for step in itertools.count(1):
        path = tmp_path / str(step)
        write(path, range(1 + overwrite), 1)
        old = overwrite and (path / "0000001.json").read_bytes()

        def work(step=step, path=path):
            fail_at(step, lambda: os._exit(9))
            write(path, [1], 2, overwrite)

        if in_child(work) == 0:
            break
        if not (path / "0000001.json").exists() or (path / "0000001.json").read_bytes() == old:
            continue
        untidy += bool(leftovers(path))
        assert (firsts(path), verify(path)) == ([1, 2], [])
        if tidy == "seal":
            stream(path).seal()
        elif overwrite:
            write(path, [1], 2, overwrite)
        else:
            with pytest.raises(ShardExistsError):
                write(path, [1], 2)
        assert (firsts(path), leftovers(path)) == ([1, 2], [])
    assert untidy >= 3


def test_a_rewrite_with_the_same_content_counts_as_done(tmp_path):
    def work():
        shutil.rmtree = lambda *_, **__: os._exit(9)
        write(tmp_path, [0], 1, overwrite=True)

    write(tmp_path, [0], 1)
    assert in_child(work) == 9
    stream(tmp_path).seal()
    assert leftovers(tmp_path) == []


@pytest.mark.parametrize("left", ["after a commit", "early in a rewrite", "late in a rewrite"])
def test_markers_of_the_first_release_are_judged_by_their_age(tmp_path, left):
    write(tmp_path, [0, 1], 1)
    marker = tmp_path / "0000001.unfinished"
    marker.mkdir()
    if left == "late in a rewrite":
        (marker / "0123456789abcdef.rows").write_bytes(bytes(8))
    time = (tmp_path / "0000001.json").stat().st_mtime + (-1 if left == "after a commit" else 1)
    os.utime(marker, (time, time))
    if left != "after a commit":
        with pytest.raises(UnfinishedError, match="shard 1"):
            stream(tmp_path).seal()
        write(tmp_path, [1], 1, overwrite=True)
    stream(tmp_path).seal()
    assert (firsts(tmp_path), verify(tmp_path), leftovers(tmp_path)) == ([1, 1], [], [])


@pytest.mark.parametrize("marker", [b"", b"\n"])
def test_in_a_bucket_only_the_empty_markers_of_the_first_release_mean_a_rewrite(tmp_path, marker):
    url = f"memory://{tmp_path.name}"
    write(url, [0, 1], 1)
    with fsspec.open(f"{url}/0000001.unfinished", "wb") as file:
        file.write(marker)
    if not marker:
        with pytest.raises(UnfinishedError, match="shard 1"):
            firsts(url)
        write(url, [1], 1, overwrite=True)
    assert firsts(url) == [1, 1]


@pytest.mark.parametrize("job", ["writer", "build", "merge"])
def test_a_full_disk_at_any_write_names_the_path_and_the_way_out(tmp_path, job):
    source, errors = token_storage(tmp_path / "source", [[[1]]]).storage_dir, []
    jobs = {
        "writer": lambda path: write(path, [0], 1),
        "build": lambda path: build(iter(["text"]), path, workers=1),
        "merge": lambda path: merge([source], path),
    }

    def filling(function, room, writes=lambda *_: True):
        def call(*arguments, **options):
            if writes(*arguments) and next(room) <= 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments, **options)

        return call

    for step in itertools.count():
        room = itertools.count(step, -1)
        with pytest.MonkeyPatch.context() as patch:
            for name in ("mkdir", "fsync", "replace"):
                patch.setattr(os, name, filling(getattr(os, name), room))
            patch.setattr(builtins, "open", filling(open, room, lambda _, mode="r", *__: mode not in ("r", "rb")))
            try:
                jobs[job](tmp_path / f"out{step}")
                break
            except OSError as error:
                errors.append(error)
                assert error.errno == errno.ENOSPC
                assert str(tmp_path / f"out{step}") in str(error) and str(error).count("Free some space") == 1
    assert len(errors) > 8


@pytest.mark.parametrize("name", ["file", "file/below", "link"])
def test_a_writer_says_what_stands_in_its_way(tmp_path, name):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    with pytest.raises(NotADirectoryError, match="file is a file.*Choose another|link to .*unmounted"):
        write(tmp_path / name, [0], 1)
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize("mount", ["nfs4", "grants every lock", "has no locks"])
def test_replaced_files_wait_for_the_seal_where_readers_cannot_be_seen(tmp_path, monkeypatch, mount):
    def mounts(path, *arguments, real=open, **options):
        if path != "/proc/self/mounts":
            return real(path, *arguments, **options)
        return io.BytesIO(f"/dev/sda / ext4 rw 0 0\nserver:/ {tmp_path}/shared\\040data nfs4 rw 0 0\n".encode())

    def flock(*_):
        if mount == "has no locks":
            raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(*(("builtins.open", mounts) if mount == "nfs4" else ("fcntl.flock", flock)))
    path = tmp_path / "shared data"
    write(path, [0], 1)
    (old,) = path.glob("*.rows")
    write(path, [0], 2, overwrite=True)
    assert old.exists() and firsts(path) == [2]
    stream(path).seal()
    assert not old.exists()


@pytest.mark.parametrize("call", ["link", "replace"])
def test_a_request_that_nfs_sends_twice_has_succeeded(tmp_path, monkeypatch, call):
    once = getattr(os, call)
    monkeypatch.setattr(os, call, lambda *paths: (once(*paths), once(*paths)))
    write(tmp_path / "a", [0, 1], 7)
    stream(tmp_path / "a").seal()
    merge([tmp_path / "a"], tmp_path / "b")
    assert firsts(tmp_path / "a") == firsts(tmp_path / "b") == [7, 7]


def test_a_rivals_record_still_wins_the_link(tmp_path, monkeypatch):
    write(tmp_path / "rival", [0], 1)

    def link(source, target, real=os.link):
        shutil.copytree(tmp_path / "rival", tmp_path / "ours", dirs_exist_ok=True)
        real(source, target)

    monkeypatch.setattr(os, "link", link)
    with pytest.raises(ShardExistsError, match="Another writer"):
        write(tmp_path / "ours", [0], 2)
    assert firsts(tmp_path / "ours") == [1]


@pytest.mark.slow
@pytest.mark.parametrize("failure", [errno.EEXIST, errno.EIO])
def test_merge_never_copies_into_a_link_to_its_input(tmp_path, monkeypatch, failure):
    def link(source, target, real=os.link):
        real(source, target)
        raise OSError(failure, os.strerror(failure))

    token_storage(tmp_path / "a", [[np.arange(40 * 2**20, dtype="u4").astype("u2")]])  # More than is read ahead.
    monkeypatch.setattr(os, "link", link)
    merge([tmp_path / "a"], tmp_path / "b")
    assert verify(tmp_path / "a") == verify(tmp_path / "b") == []


def test_a_stale_manifest_is_read_again_and_then_named(tmp_path, monkeypatch):
    def stale(path, *arguments, real=open, **options):
        if str(path).endswith("manifest.json") and next(faults, False):
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(path, *arguments, **options)

    token_storage(tmp_path, [[[1]]])
    monkeypatch.setattr(builtins, "open", stale)
    faults = iter([True])
    assert firsts(tmp_path) == [1]
    faults = itertools.repeat(True)
    with pytest.raises(ReadError, match="manifest.json.*Open the dataset again"):
        open_storage(tmp_path)
