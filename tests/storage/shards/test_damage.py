"""Damaged and forged files give errors of ours, and `verify` names them."""

import json
import shutil
import tracemalloc
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from shards import by_hand
from support import TOKENS, cli, token_storage

from guideloom import (
    DocumentDataset,
    GuideLoomError,
    StreamDataset,
    StreamSpanFormat,
    StreamWithMetaStorage,
    open_storage,
    verify,
)
from guideloom.errors import ManifestError, ShardCorruptError

ODD_NUMBERS = st.sampled_from([-1, 0, 1, 2, 2047, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63)]) | st.integers(0, 9000)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    storage = StreamWithMetaStorage(tmp_path_factory.mktemp("damage") / "original", StreamSpanFormat(TOKENS))
    with storage.sync_writer() as writer:
        for number in range(10):
            writer.append(number % 2, {"tokens": [number] * 900, "spans": [(400, number), (500, "rest")]})
    storage.seal()
    return storage.storage_dir


@contextmanager
def copy_of(original):
    folder = Path(shutil.copytree(original, f"{original}-copy"))
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def read_everything(folder):
    storage = open_storage(folder)
    with DocumentDataset(storage).sync_reader() as records, StreamDataset(storage, 700).sync_reader() as windows:
        traces = [(trace.record, trace.length) for index in range(len(windows)) for trace in windows.trace(index)]
        batch = windows.read_batch(range(len(windows)))
        return traces, batch["spans"], [(np.asarray(r["tokens"]).tolist(), r["spans"]) for r in records]


def read_in_little_memory(folder):
    tracemalloc.start()
    try:
        with suppress(GuideLoomError):
            read_everything(folder)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@settings(max_examples=150)
@given(data=st.data())
def test_changed_bytes_of_any_file_are_refused(original, data):
    with copy_of(original) as folder:
        names = sorted(path.name for path in folder.iterdir())
        path = folder / data.draw(st.sampled_from(names))
        content = path.read_bytes().rstrip(b"\n")
        start = data.draw(st.integers(0, len(content) - 1))
        change = data.draw(st.sampled_from(["flip", "cut", "insert"]))
        flipped = bytes([content[start] ^ data.draw(st.integers(1, 255))])
        ending = {"flip": flipped + content[start + 1 :], "cut": b"", "insert": b"7" + content[start:]}[change]
        path.write_bytes(content[:start] + ending)
        if path.name in ("0000000.json", "0000001.json"):
            (folder / "manifest.json").unlink()
        with pytest.raises(GuideLoomError, match=path.name):
            read_everything(folder)


def leaves(value, path=()):
    if path:
        yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from leaves(value[key], (*path, key))


@pytest.mark.slow
@settings(max_examples=200)
@given(data=st.data())
def test_a_forged_manifest_with_a_good_checksum_does_no_harm(original, data):
    with copy_of(original) as folder:
        node = content = by_hand.load(folder / "manifest.json")
        *parents, key = data.draw(st.sampled_from(list(leaves(content))))
        for parent in parents:
            node = node[parent]
        odd = [None, [], {}, "", "|O8", "<u3", "|V8", "<U999999999", ">u2", "pickle", "documents", "stream", 1.5, True]
        node[key] = data.draw(ODD_NUMBERS | st.sampled_from(odd))
        by_hand.save(folder / "manifest.json", content)
        try:
            assert verify(folder) or content == by_hand.load(folder.parent / "original" / "manifest.json")
            open_storage(folder).sync_reader().open().close()
        except GuideLoomError:
            return
        if content["schema"]["row"] == [{"name": "tokens", "type": "<u2"}]:
            read_in_little_memory(folder)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.sampled_from(["offsets", "spans", "payload_offsets"]), st.integers(0, 99), ODD_NUMBERS)
def test_forged_offsets_with_a_good_checksum_do_no_harm(original, part, place, value):
    with copy_of(original) as folder:
        (path,) = folder.glob(f"0000000.*.{part}")
        entries = np.fromfile(path, "<i8")
        entries[place % len(entries)] = value
        checksum = xxhash.xxh3_64_hexdigest(entries.tobytes())
        entries.tofile(folder / f"0000000.{checksum}.{part}")
        for name in ("manifest.json", "0000000.json"):
            content = by_hand.load(folder / name)
            content["shards"][0]["files"][part]["xxh3"] = checksum
            by_hand.renew_checksums(folder, content["shards"][0])
            by_hand.save(folder / name, content)
        read_in_little_memory(folder)
        if not 0 <= value <= 4500:
            assert [problem.path for problem in verify(folder)] == [str(folder / f"0000000.{checksum}.{part}")]


@pytest.mark.parametrize("checksum", ["../../etc/passwd", "/etc/passwd", "0123456789abcdef\n", "0123456789abcdef/.."])
def test_a_manifest_cannot_name_files_elsewhere(tmp_path, checksum):
    token_storage(tmp_path, [[[1]]])
    content = by_hand.load(tmp_path / "manifest.json")
    content["shards"][0]["files"]["rows"]["xxh3"] = checksum
    by_hand.save(tmp_path / "manifest.json", content)
    with pytest.raises(ManifestError, match="manifest.json"):
        open_storage(tmp_path)


@pytest.mark.parametrize(
    "text", [b"", b"[]", b"{}", b"\xff\xfe", b"[" * 10**6, b'{"guideloom":1,"content":' + b"[" * 10**6], ids=range(6)
)
def test_a_malformed_manifest_says_how_to_make_it_anew(tmp_path, text):
    storage = token_storage(tmp_path, [[[1]]])
    (tmp_path / "manifest.json").write_bytes(text)
    with pytest.raises(ManifestError, match="delete it and call seal"):
        open_storage(tmp_path)
    (tmp_path / "manifest.json").unlink()
    storage.seal()
    assert verify(tmp_path) == []


def test_a_manifest_survives_being_saved_by_an_editor(tmp_path):
    token_storage(tmp_path, [[[1]]])
    pretty = json.dumps(json.loads((tmp_path / "manifest.json").read_text()), indent=2)
    (tmp_path / "manifest.json").write_text(pretty, encoding="utf-8-sig", newline="\r\n")
    assert verify(tmp_path) == []


def test_offsets_too_large_to_checksum_on_opening_are_still_checked_as_they_are_used(tmp_path):
    by_hand.sparse_dataset(tmp_path, 2**33, tail=[1])
    with next(tmp_path.glob("*.offsets")).open("r+b") as stream:
        stream.seek(8)
        stream.write((2**50).to_bytes(8, "little"))
    for index in (0, 1):
        with pytest.raises(ShardCorruptError, match=r"\.offsets holds offsets"):
            DocumentDataset(open_storage(tmp_path))[index]


def test_verify_names_any_file_with_one_flipped_byte(original):
    with copy_of(original) as folder:
        for path in sorted(folder.iterdir()):
            content = bytearray(path.read_bytes())
            content[len(content) // 2] ^= 1
            path.write_bytes(content)
            assert [problem.path for problem in verify(folder)] == [str(path)]
            content[len(content) // 2] ^= 1
            path.write_bytes(content)


def test_verify_reports_every_problem_and_its_progress(tmp_path):
    folder = tmp_path / "\x1b[31m[bold]"
    token_storage(folder, [[[shard]] for shard in range(5)])
    progress = []
    assert verify(folder, progress=lambda *amounts: progress.append(amounts)) == []
    assert progress == sorted(progress) and progress[-1] == (210, 210)
    assert cli("verify", folder).stdout == "No problems found.\n"

    flipped, cut, lost = (next(folder.glob(f"000000{shard}.*.rows")) for shard in range(3))
    flipped.write_bytes(b"xx")
    cut.write_bytes(b"")
    lost.unlink()
    (folder / "0000004.json").unlink()
    (folder / "0000005.unfinished").mkdir()
    names = {flipped.name, cut.name, lost.name, "0000004.json", "0000005.unfinished"}
    result = cli("verify", folder, check=False)
    assert result.returncode == 1
    assert all(name in result.stdout for name in names)
    assert "\x1b" not in result.stdout and r"\x1b[31m[bold]" in result.stdout
    report = json.loads(cli("verify", folder, "--json", check=False).stdout)
    assert {problem["path"] for problem in report["problems"]} == {str(folder / name) for name in names}


def test_a_failure_on_the_command_line_is_one_message(tmp_path):
    result = cli("verify", tmp_path / "mistyped", check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ") and "mistyped" in result.stderr and result.stderr.count("\n") == 1
