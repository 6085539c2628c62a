"""`upgrade`: stopped at every step, beside readers and writers, and on data that it must refuse."""

import errno
import itertools
import json
import os
import re
import shutil
import signal
from contextlib import suppress

import numpy as np
import pytest
import xxhash
from shards import by_hand
from shards.crashes import fail_at
from support import cli, counting_storage, token_storage

from guideloom import BatchLoader, CausalLMDataset, DocumentDataset, convert, merge, open_storage, upgrade, verify
from guideloom.corpus import build
from guideloom.errors import (
    DatasetNotFoundError,
    FormatVersionError,
    ManifestError,
    SchemaError,
    ShardCorruptError,
    UnfinishedError,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*fork")

SHARDS = [[[1, 2], list(range(600))], [[3]]]
RECORDS = sum(SHARDS, [])


def version_1(path, seal=True):
    token_storage(path, SHARDS, seal=seal)
    return by_hand.to_version_1(path)


def records(path):
    return [record["tokens"].tolist() for record in DocumentDataset(open_storage(path))]


def write(path, shard, tokens, overwrite=False):
    with open_storage(path).sync_writer(overwrite) as writer:
        writer.append(shard, {"tokens": tokens})


def snapshot(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def flip(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def stop_at_the_end(done, total):
    if done == total:
        raise KeyboardInterrupt


def half_upgrade(path):
    with pytest.raises(KeyboardInterrupt):
        upgrade(path, progress=stop_at_the_end)


@pytest.mark.parametrize("seal", [False, True])
def test_an_upgrade_gives_what_a_writer_does_and_then_changes_nothing(tmp_path, seal):
    for name in ("old", "new"):
        token_storage(tmp_path / name, [*SHARDS, [], [np.arange(2_200_000) % 60_000]], seal=seal)
        token_storage(tmp_path / name / "validation", [[[7]]], seal=seal)
    old, progress = by_hand.to_version_1(tmp_path / "old"), []
    size = sum(path.stat().st_size for path in old.rglob("*.*.*"))
    assert upgrade(old, progress=lambda *amounts: progress.append(amounts)) == 5
    assert progress == sorted(progress) and progress[-1] == (size, size)
    assert snapshot(old) == snapshot(tmp_path / "new")
    before = times(old)
    assert (upgrade(old), times(old)) == (0, before)


def with_a_full_disk(path, step):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, suppress(OSError):
        count = fail_at(step, fail, patch.setattr)
        upgrade(path)
    return count() >= step


def killed(path, step):
    if not (child := os.fork()):
        try:
            fail_at(step, lambda: os.kill(os.getpid(), signal.SIGKILL))
            upgrade(path)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.slow
@pytest.mark.parametrize("seal", [False, True])
@pytest.mark.parametrize("interrupt", [with_a_full_disk, killed])
def test_after_a_failure_at_any_step_everything_works(tmp_path, interrupt, seal):
    start, states = version_1(tmp_path / "start", seal), set()
    token_storage(tmp_path / "clean", SHARDS, seal=seal)
    token_storage(tmp_path / "rewritten", [[[8]], SHARDS[1], [[9]]])
    for step in itertools.count(1):
        path = shutil.copytree(start, tmp_path / str(step) / "data")
        if not interrupt(path, step):
            break
        assert (records(path), verify(path), (path / "manifest.json").exists()) == (RECORDS, [], seal)
        state = frozenset((re.sub(r"\w+\.tmp$", "", name), data) for name, data in snapshot(path).items())
        if state in states:
            continue
        states.add(state)
        sealed, written = (shutil.copytree(path, path.with_name(name)) for name in ("sealed", "written"))

        merge([path], path.with_name("merged"))
        assert (records(path.with_name("merged")), verify(path.with_name("merged"))) == (RECORDS, [])

        open_storage(sealed).seal()
        assert (records(sealed), verify(sealed)) == (RECORDS, [])

        write(written, 0, [8], overwrite=True)
        write(written, 2, [9])
        upgrade(written)
        open_storage(written).seal()
        assert snapshot(written) == snapshot(tmp_path / "rewritten")

        upgrade(path)
        assert snapshot(path) == snapshot(tmp_path / "clean")
    assert step > 30 and len(states) > 4


def at_each_step(tmp_path, intrude, seal=True):
    """Let something else run before each of an upgrade's calls to the disk in turn. Yields the folder and any error."""
    start = version_1(tmp_path / "start", seal)
    for step in itertools.count(1):
        path, error = shutil.copytree(start, tmp_path / str(step)), None
        with pytest.MonkeyPatch.context() as patch:
            count = fail_at(step, lambda path=path: intrude(path), patch.setattr)
            try:
                upgrade(path)
            except UnfinishedError as raised:
                error = raised
        if count() < step:
            return
        yield path, error


@pytest.mark.slow
@pytest.mark.parametrize("seal", [False, True])
@pytest.mark.parametrize("other", ["seal", "upgrade"])
def test_a_seal_or_another_upgrade_at_any_step_does_no_harm(tmp_path, other, seal):
    intrude = upgrade if other == "upgrade" else lambda path: open_storage(path).seal()
    for path, error in at_each_step(tmp_path, intrude, seal):
        assert (error, records(path), verify(path)) == (None, RECORDS, [])
        assert len(list(path.glob("*.checksums"))) == 2


def test_an_upgrade_at_any_step_of_a_seal_does_no_harm(tmp_path):
    start = version_1(tmp_path / "start", seal=False)
    for step in itertools.count(1):
        path = shutil.copytree(start, tmp_path / str(step))
        storage = open_storage(path)
        with pytest.MonkeyPatch.context() as patch:
            count = fail_at(step, lambda path=path: upgrade(path), patch.setattr)
            storage.seal()
        assert (records(path), verify(path), (path / "manifest.json").exists()) == (RECORDS, [], True)
        if count() < step:
            break


@pytest.mark.slow
def test_a_shard_that_is_added_at_any_step_is_never_hidden(tmp_path):
    for path, _ in at_each_step(tmp_path, lambda path: write(path, 2, [9])):
        assert (records(path), verify(path)) == ([*RECORDS, [9]], [])


@pytest.mark.slow
def test_a_shard_that_is_replaced_at_any_step_is_never_lost_in_silence(tmp_path):
    for path, error in at_each_step(tmp_path, lambda path: write(path, 0, [8], overwrite=True)):
        assert verify(path) == []
        assert records(path) == [[8], [3]] or (records(path) == RECORDS and "written to while" in str(error))


@pytest.mark.parametrize("commit", [False, True])
def test_a_shard_that_is_rewritten_while_it_is_read_keeps_its_writers_record(tmp_path, commit):
    path = version_1(tmp_path)
    with open_storage(path).sync_writer(overwrite=True) as writer:

        def rewrite(done, total):
            if not writer.length(0):
                writer.append(0, {"tokens": [8]})
                if commit:
                    writer.commit(0)

        with pytest.raises(UnfinishedError, match="written to while being upgraded"):
            upgrade(path, progress=rewrite)
        assert len(verify(path)) == 1  # The rewrite shows until its writer has closed.
    assert (upgrade(path), records(path)) == (1, [[8], [3]])


@pytest.mark.parametrize("workers", [0, 2])
def test_readers_loaders_and_checkpoints_go_on(tmp_path, workers):
    counting_storage(tmp_path, [3000] * 4)
    storage = open_storage(by_hand.to_version_1(tmp_path))

    def loader(**options):
        return BatchLoader(
            CausalLMDataset(storage, 8, shift_labels=True), local_batch_size=4, shuffle=True, shuffle_seed=1, **options
        )

    expected, running = [batch["input_ids"].tolist() for batch in loader()], loader(num_workers=workers)
    batches = iter(running)
    seen, state = [next(batches)["input_ids"].tolist()], running.state_dict()
    with storage.sync_reader() as reader:

        def read(done, total):
            seen.append(next(batches)["input_ids"].tolist())
            assert reader.read(2999, 2)["tokens"].tolist() == [2999, 3000]
            assert len(records(tmp_path)) == 4

        assert upgrade(tmp_path, progress=read) == 4
        assert reader.read(11_999, 1)["tokens"].tolist() == [11_999]
    assert seen + [batch["input_ids"].tolist() for batch in batches] == expected
    resumed = loader()
    resumed.load_state_dict(state)
    assert [batch["input_ids"].tolist() for batch in resumed] == expected[1:]


DAMAGE = {"flipped": flip, "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]), "lost": os.unlink}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("part", ["rows", "offsets"])
def test_damaged_data_gets_no_checksums(tmp_path, part, damage):
    (file,) = version_1(tmp_path).glob(f"0000001.*.{part}")
    DAMAGE[damage](file)
    with pytest.raises(ShardCorruptError, match=file.name):
        upgrade(tmp_path)
    assert list(tmp_path.glob("0000001.*.checksums")) == []
    assert [problem.path for problem in verify(tmp_path)] == [str(file)]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checksums_file_is_replaced_and_its_links_are_left(tmp_path, damage):
    token_storage(tmp_path / "data", SHARDS)
    merge([tmp_path / "data"], tmp_path / "merged")
    sound, (file,) = snapshot(tmp_path / "data"), (tmp_path / "data").glob("0000000.*.checksums")
    DAMAGE[damage](file)
    linked = snapshot(tmp_path / "merged")
    (problem,) = verify(tmp_path / "data")
    assert problem.path == str(file) and "`guideloom upgrade`" in problem.message
    assert upgrade(tmp_path / "data") == 1
    assert (snapshot(tmp_path / "data"), snapshot(tmp_path / "merged")) == (sound, linked)


def test_checksums_that_were_written_wrongly_are_found_and_can_be_made_anew(tmp_path):
    token_storage(tmp_path, SHARDS)
    sound, (file,) = snapshot(tmp_path), tmp_path.glob("0000000.*.checksums")
    flip(file)
    checksum = xxhash.xxh3_64_hexdigest(file.read_bytes())
    file = file.rename(tmp_path / f"0000000.{checksum}.checksums")
    for name in ("manifest.json", "0000000.json"):
        content = by_hand.load(tmp_path / name)
        content["shards"][0]["files"]["checksums"]["xxh3"] = checksum
        by_hand.save(tmp_path / name, content)
    (problem,) = verify(tmp_path)
    assert problem.path == str(file) and "Delete it, and run `guideloom upgrade`" in problem.message
    file.unlink()
    assert (upgrade(tmp_path), snapshot(tmp_path)) == (1, sound)


@pytest.mark.parametrize("folder", [".", "validation"])
@pytest.mark.parametrize("shard", [1, 2])
def test_data_with_a_writer_at_work_is_refused_untouched(tmp_path, folder, shard):
    version_1(tmp_path)
    version_1(tmp_path / "validation")
    with open_storage(tmp_path / folder).sync_writer(overwrite=True) as writer:
        writer.append(shard, {"tokens": [8]})
        before = snapshot(tmp_path)
        with pytest.raises(UnfinishedError, match=f"000000{shard}.unfinished"):
            upgrade(tmp_path)
        assert snapshot(tmp_path) == before


def test_a_marker_that_outlived_its_commit_is_no_obstacle(tmp_path):
    (version_1(tmp_path) / "0000000.unfinished").mkdir()
    os.utime(tmp_path / "0000000.unfinished", (0, 0))
    assert (upgrade(tmp_path), verify(tmp_path)) == (2, [])


def test_what_is_not_a_whole_dataset_of_ours_is_refused(tmp_path):
    with pytest.raises(DatasetNotFoundError, match="Check the path"):
        upgrade(tmp_path / "absent")
    np.save(tmp_path / "tokens.npy", np.arange(9, dtype="u2"))
    (tmp_path / "manifest.json").write_text("{}")
    for path in (tmp_path, tmp_path / "tokens.npy"):
        with pytest.raises(SchemaError, match="npy layout.*guideloom convert"):
            upgrade(path)

    data = version_1(tmp_path / "data")
    with pytest.raises(KeyboardInterrupt):
        merge([data], tmp_path / "merged", progress=stop_at_the_end)
    with pytest.raises(UnfinishedError, match="same merge"):
        upgrade(tmp_path / "merged")

    content = by_hand.load(data / "manifest.json")
    by_hand.save(data / "manifest.json", content, version=3)
    with pytest.raises(FormatVersionError):
        upgrade(data)
    by_hand.save(data / "manifest.json", {**content, "shards": content["shards"][:1]})
    with pytest.raises(ManifestError, match="differs from the shards' commit records"):
        upgrade(data)


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES])
def test_a_read_only_folder_names_the_way_out(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    before = snapshot(version_1(tmp_path))
    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(PermissionError, match="cannot be written to.*guideloom merge"):
        upgrade(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_build_is_kept_at_each_stage(tmp_path):
    def run():
        texts = iter([f"Row {number}" for number in range(40)])
        return build(texts, tmp_path, validation=0.3, shard_bytes=300, workers=1)

    shards, built = run().shards, snapshot(tmp_path)
    for change in (by_hand.to_version_1, half_upgrade, upgrade):
        change(tmp_path)
        assert run().shards_kept == shards
    assert snapshot(tmp_path) == built


def test_a_conversion_is_kept_at_each_stage(tmp_path):
    (tmp_path / "source").mkdir()
    for name in "ab":
        np.arange(900, dtype="u2").tofile(tmp_path / "source" / f"{name}.bin")
    convert(tmp_path / "source", tmp_path / "out", dtype="u2")
    for change in (by_hand.to_version_1, half_upgrade, upgrade):
        change(tmp_path / "out")
        before = times(tmp_path / "out")
        convert(tmp_path / "source", tmp_path / "out", dtype="u2")
        assert times(tmp_path / "out") == before


@pytest.mark.parametrize("upgraded", ["old", "out"])
def test_a_merge_of_both_versions_is_kept_after_an_upgrade_of_either_side(tmp_path, upgraded):
    token_storage(tmp_path / "new", [[[9]]])
    inputs, out = [version_1(tmp_path / "old"), tmp_path / "new"], tmp_path / "out"
    merge(inputs, out)
    assert (records(out), verify(out), len(list(out.glob("*.checksums")))) == ([*RECORDS, [9]], [], 1)
    for change in (half_upgrade, upgrade):
        change(tmp_path / upgraded)
        before = times(out)
        merge(inputs, out)
        assert times(out) == before


def test_an_interrupted_merge_goes_on_after_an_upgrade_of_its_input(tmp_path):
    old = version_1(tmp_path / "old")
    with pytest.raises(KeyboardInterrupt):
        merge([old], tmp_path / "out", progress=stop_at_the_end)
    upgrade(old)
    merge([old], tmp_path / "out")
    assert snapshot(tmp_path / "out") == snapshot(old)


def test_the_commands(tmp_path):
    write(version_1(tmp_path), 2, [9])
    assert "in 1 of 3 shards; `guideloom upgrade` adds the rest" in cli("inspect", tmp_path).stdout
    before = json.loads(cli("inspect", tmp_path, "--json").stdout)
    assert cli("upgrade", tmp_path).stdout.startswith(f"Upgraded 2 shards in {tmp_path}. ")
    assert json.loads(cli("upgrade", tmp_path, "--json").stdout) == {"path": str(tmp_path), "shards_changed": 0}
    after = json.loads(cli("inspect", tmp_path, "--json").stdout)
    assert (before["shards_with_checksums"], after["shards_with_checksums"]) == (1, 3)
    assert before["fingerprint"] == after["fingerprint"]
