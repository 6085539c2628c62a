"""`convert` and `merge`, run again as a requeued job does: after an interruption, an edit, or a success."""

import json
import shutil

import numpy as np
import pytest
from foreign import files, make_mds
from foreign.files import DOCUMENTS, documents_in, patch, tokens_in
from support import cli, token_storage

from guideloom import convert, merge, open_storage, verify
from guideloom.corpus import build
from guideloom.errors import ShardExistsError, UnfinishedError

SIZE = 300_000  # Tokens in a file: enough that opening it looks at only some of its pages.


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def stop_in_last_third(done, total):
    if 3 * done > 2 * total:
        raise KeyboardInterrupt


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    for token, name in enumerate("abc", 1):
        np.full(SIZE, token, "u2").tofile(tmp_path / "source" / f"{name}.bin")
    return tmp_path / "source"


@pytest.fixture
def interrupted(source, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "out", dtype="u2", progress=stop_in_last_third)
    return tmp_path / "out"


EDITS = {
    "one token between the sampled pages": lambda source: patch(source / "b.bin", 10_000, b"\x09"),
    "the first token": lambda source: patch(source / "b.bin", 0, b"\x09"),
    "a longer file": lambda source: np.ones(SIZE + 1, "u2").tofile(source / "b.bin"),
    "fewer files": lambda source: [(source / name).unlink() for name in ("b.bin", "c.bin")],
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_resumed_conversion_redoes_what_was_edited_and_keeps_the_rest(source, interrupted, tmp_path, edit):
    kept = times(interrupted)[interrupted / "0000000.json"]
    EDITS[edit](source)
    convert(source, interrupted, dtype="u2")
    convert(source, tmp_path / "clean", dtype="u2")
    assert snapshot(interrupted) == snapshot(tmp_path / "clean")
    assert times(interrupted)[interrupted / "0000000.json"] == kept


def test_an_edit_that_moves_a_boundary_redoes_the_neighbour_too(source, tmp_path):
    patch(source / "b.bin", 20_000, b"\x09")
    patch(source / "c.bin", 20_000, b"\x09")
    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "out", dtype="u2", eos_id=9, progress=stop_in_last_third)
    with pytest.raises(ShardExistsError, match="another job"):
        convert(source, tmp_path / "out", dtype="u2", bos_id=9)
    patch(source / "b.bin", 10_000, b"\x09")
    for output in ("out", "clean"):
        convert(source, tmp_path / output, dtype="u2", eos_id=9)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")


def test_a_conversion_that_the_first_release_began_goes_on_from_a_moved_source(source, interrupted, tmp_path):
    held = json.loads((interrupted / "dataset.unfinished").read_text())
    (interrupted / "dataset.unfinished").write_text(json.dumps({**held, "job": "9ce0e388a04c16874d2c9ff6739878cd"}))
    convert(source.rename(tmp_path / "moved"), interrupted, dtype="u2")
    assert tokens_in(open_storage(interrupted)) == [1] * SIZE + [2] * SIZE + [3] * SIZE


@pytest.mark.parametrize("to", ["guideloom", "megatron"])
def test_a_finished_conversion_succeeds_again_until_its_source_changes(source, tmp_path, to):
    arguments = "convert", source, "-o", tmp_path / "out" / "web", "--dtype", "uint16", "--to", to, "--json"
    first = cli(*arguments).stdout
    before = snapshot(tmp_path / "out"), times(tmp_path / "out")
    assert cli(*arguments).stdout == first
    EDITS["one token between the sampled pages"](source)
    with pytest.raises(ShardExistsError, match="new or empty directory|another prefix"):
        convert(source, tmp_path / "out" / "web", dtype="u2", to=to)
    assert (snapshot(tmp_path / "out"), times(tmp_path / "out")) == before


@pytest.mark.parametrize("kind", ["mds", "spans"])
def test_every_kind_of_source_is_known_again(tmp_path, kind):
    spans = files.old_spans(tmp_path / "old", [[(np.arange(3, dtype="<u2"), b"a"), (np.ones(2, "<u2"), b"bc")]])
    source, options = (make_mds.FOLDER / "mixed", {}) if kind == "mds" else (spans, {"dtype": "<u2"})
    convert(source, tmp_path / "out", **options)
    before = times(tmp_path / "out")
    convert(source, tmp_path / "out", **options)
    assert times(tmp_path / "out") == before


def test_an_export_that_was_killed_before_it_tidied_up_is_finished(tmp_path, monkeypatch):
    token_storage(tmp_path / "ours", [DOCUMENTS])
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "rmtree", lambda *_, **__: None)
        convert(tmp_path / "ours", tmp_path / "out" / "web", to="megatron")
    convert(tmp_path / "ours", tmp_path / "out" / "web", to="megatron")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["web.bin", "web.idx"]


@pytest.fixture
def builds(tmp_path):
    for name, validation in [("a", 0.3), ("b", 0), ("c", 0.3)]:
        build(iter([f"{name} {number}" for number in range(40)]), tmp_path / name, validation=validation, workers=1)
    return [tmp_path / name for name in "abc"]


def test_a_merge_carries_held_out_data_along_and_succeeds_again(builds, tmp_path):
    merge(builds, tmp_path / "out")
    held_out = [document for name in "ac" for document in documents_in(open_storage(tmp_path / name / "validation"))]
    assert held_out and documents_in(open_storage(tmp_path / "out" / "validation")) == held_out
    assert len(documents_in(open_storage(tmp_path / "out"))) == 120 - len(held_out)
    before = times(tmp_path / "out")
    assert "Merged" in cli("merge", *builds, "-o", tmp_path / "out").stdout
    with pytest.raises(ShardExistsError, match="new directory"):
        merge(builds[::-1], tmp_path / "out")
    assert (times(tmp_path / "out"), verify(tmp_path / "out")) == (before, [])


@pytest.mark.parametrize("shards", [1, 2, 3, 5])
def test_a_merge_is_refused_until_its_held_out_data_is_there_too(builds, tmp_path, shards):
    def stop(done, total):
        if done == shards:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        merge(builds, tmp_path / "out", progress=stop)
    with pytest.raises(UnfinishedError):
        open_storage(tmp_path / "out")
    for output in ("out", "clean"):
        merge(builds, tmp_path / output)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")


def test_a_merge_that_lacks_its_held_out_data_gains_it(builds, tmp_path):
    merge(builds, tmp_path / "out")
    before = snapshot(tmp_path / "out")
    shutil.rmtree(tmp_path / "out" / "validation")  # As the first release left it.
    merge(builds, tmp_path / "out")
    assert snapshot(tmp_path / "out") == before
