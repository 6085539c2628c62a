"""Which files a path means, and the refusal, by name, of those that are damaged or do not fit."""

import gzip
import pickle
import struct

import numpy as np
import pytest
from foreign import files
from foreign.files import DOCUMENTS, LAYOUTS, WITH_BOUNDARIES, documents_in, flat, patch, tokens_in
from hypothesis import given
from hypothesis import strategies as st
from support import token_storage

from guideloom import GuideLoomError, open_storage, verify
from guideloom.errors import ManifestError, SchemaError, ShardCorruptError, UnfinishedError


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_a_prefix_a_glob_or_a_directory(tmp_path, layout):
    write, needs = LAYOUTS[layout]
    folder = tmp_path / "my data [v2]"
    folder.mkdir()
    path, *_ = [write(folder, f"part-{number}", [[number]]) for number in (10, 2, 1)]
    for clutter in ("README.md", "meta.pkl", "._part-1.bin", "manifest.json", "index.json", "total.ds.metadata"):
        (folder / clutter).write_text("{}")
    for named in (None, layout):
        for place, tokens in [
            (path, [10]),
            (folder / "part-2", [2]),
            (folder, [1, 2, 10]),
            (folder / "*", [1, 2, 10]),
            (folder / "part-?.*", [1, 2]),
            (tmp_path / "*" / f"*0{path.suffix}", [10]),
            (tmp_path / "**" / f"*{path.suffix}", [1, 2, 10]),
        ]:
            assert tokens_in(open_storage(place, layout=named, **needs)) == tokens


def test_a_double_star_reaches_any_depth_and_no_further(tmp_path):
    for number, folder in enumerate([tmp_path, tmp_path / "b", tmp_path / "b" / "c"]):
        folder.mkdir(exist_ok=True)
        files.npy(folder, "a", [[number]])
    assert tokens_in(open_storage(tmp_path / "**" / "*.npy")) == [0, 1, 2]
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="loop"):
        open_storage(tmp_path / "**" / "*.npy")


def test_megatrons_own_caches_are_passed_over(tmp_path):
    files.megatron(tmp_path, "web", DOCUMENTS)
    for name in ("web_train_indexmap_80ns_2048sl_1234s_doc_idx", "0a1b-GPTDataset-train-shuffle_index"):
        files.npy(tmp_path, name, [[1]])
    assert documents_in(open_storage(tmp_path)) == DOCUMENTS


@pytest.mark.parametrize("other", ["val", "fineweb_val_000000", "labels_mask_part_0"])
def test_a_directory_does_not_blend_training_data_with_the_rest(tmp_path, other):
    files.raw(tmp_path, "train", [[1]])
    files.raw(tmp_path, other, [[2]])
    with pytest.raises(SchemaError, match=f"{other}.bin.*glob"):
        open_storage(tmp_path, dtype="uint16")
    assert sorted(tokens_in(open_storage(tmp_path / "*", dtype="uint16"))) == [1, 2]


def test_errors_about_our_own_format_stay(tmp_path):
    for place in (tmp_path, tmp_path / "typo", tmp_path / "typo" / "*.bin", tmp_path / "*"):
        for layout in (None, "megatron", "guideloom", "guideloom1"):
            with pytest.raises(FileNotFoundError, match=tmp_path.name):
                open_storage(place, layout=layout)
    storage = token_storage(tmp_path, [DOCUMENTS])
    files.npy(tmp_path, "stray", [[1]])
    assert documents_in(open_storage(tmp_path)) == DOCUMENTS
    (tmp_path / "manifest.json").write_text("{")
    with pytest.raises(ManifestError):
        open_storage(tmp_path)
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(KeyError), storage.sync_writer() as writer:
        writer.append(1, {"tokens": [1]})
        raise KeyError
    with pytest.raises(UnfinishedError, match="Shard 1"):
        open_storage(tmp_path)
    with pytest.raises(ValueError, match="'megatron', 'llm.c'"):
        open_storage(tmp_path, layout="Megatron")


def test_a_dtype_is_never_guessed(tmp_path):
    for path in (files.raw(tmp_path, "train", DOCUMENTS), files.dolma(tmp_path, "part-0", DOCUMENTS)):
        with pytest.raises(SchemaError, match=f"{path.name} does not say.*Pass dtype"):
            open_storage(path)
        with pytest.raises(SchemaError, match="big-endian"):
            open_storage(path, dtype=">u2")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_dtype_that_does_not_fit_is_refused(tmp_path, layout):
    path = LAYOUTS[layout][0](tmp_path, "a", [[1, 2], [3]] if layout == "raw" else DOCUMENTS)
    assert tokens_in(open_storage(path, dtype=np.uint16))
    with pytest.raises((SchemaError, ShardCorruptError), match=f"{path.name}.*uint32"):
        open_storage(path, dtype="uint32")


@pytest.mark.parametrize("change", [-1, -2, -8, 1, 2, 8])
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "raw"])
def test_a_file_of_the_wrong_size_is_named(tmp_path, layout, change):
    write, needs = LAYOUTS[layout]
    write(tmp_path, "a", DOCUMENTS)
    write(tmp_path, "b", DOCUMENTS)
    for path in tmp_path.glob("b.*"):
        if path.suffix != ".metadata":
            whole = path.read_bytes()
            path.write_bytes(whole[:change] if change < 0 else whole + b"\1" * change)
            with pytest.raises(ShardCorruptError, match=path.name):
                open_storage(tmp_path, **needs)
            assert any(path.name in problem.message for problem in verify(tmp_path))
            path.write_bytes(whole)
    assert verify(tmp_path) == []


@pytest.mark.parametrize("lost", ["b.bin", "b.idx", "b.ds", "b.ds.index", "b.ds.loss", "b.csv.gz"])
def test_a_lost_file_is_named(tmp_path, lost):
    for name in "ab":
        if ".ds" in lost:
            files.datatrove(tmp_path, name, DOCUMENTS, loss=True)
        else:
            (files.dolma if "csv" in lost else files.megatron)(tmp_path, name, DOCUMENTS)
    (tmp_path / lost).unlink()
    with pytest.raises((ShardCorruptError, SchemaError), match="b.bin has the raw" if lost == "b.idx" else lost):
        open_storage(tmp_path, dtype="uint16")


@pytest.mark.parametrize(
    ("offset", "data", "message"),
    [
        (0, b"TNTIDX\0\0", "retired"),
        (0, b"X", "does not begin"),
        (9, b"\2", "version 2"),
        (17, b"\x09", "dtype code 9"),
        (17, b"\4", "calls for"),
        (18, struct.pack("<Q", 2**63), "calls for"),
        (38, b"\2", "do not follow"),
        (62, b"\4", "do not follow"),
        (-8, b"\4" + bytes(7), "do not cover"),
        (102, b"\4", "out of order"),
        (102, b"\x7f", "out of range"),
    ],
)
def test_a_damaged_megatron_index_is_named(tmp_path, offset, data, message):
    files.megatron(tmp_path, "a", DOCUMENTS)
    patch(tmp_path / "a.idx", offset, data)
    with pytest.raises(GuideLoomError, match=rf"a\.idx.*{message}"):
        documents_in(open_storage(tmp_path))


def test_verify_checks_all_of_an_index_and_lists_each_file(tmp_path):
    for name in "abc":
        files.megatron(tmp_path, name, [[1, 2]] * 5000)
    reports = []
    assert verify(tmp_path, progress=lambda *report: reports.append(report)) == []
    assert reports[-1] == (60_000, 60_000)
    patch(tmp_path / "a.idx", 34 + 4 * 2500, b"\3")
    patch(tmp_path / "c.idx", 34 + 12 * 5000 + 8 * 2500, bytes(8))
    first, second = verify(tmp_path)
    assert "a.idx" in first.message and "c.idx" in second.message
    with pytest.raises(SchemaError, match="cannot be verified"):
        verify(files.raw(tmp_path, "bare", DOCUMENTS))


@given(st.sampled_from(list(LAYOUTS)), st.integers(0, 2), st.integers(0, 140), st.integers(1, 255))
def test_a_flipped_byte_gives_our_error_or_sound_records(tmp_path_factory, layout, file, offset, bits):
    folder, (write, needs) = tmp_path_factory.mktemp("flipped"), LAYOUTS[layout]
    write(folder, "a", DOCUMENTS)
    paths = sorted(folder.iterdir())
    path = paths[file % len(paths)]
    offset %= path.stat().st_size
    patch(path, offset, bytes([path.read_bytes()[offset] ^ bits]))
    try:
        storage = open_storage(folder, **needs)
        tokens = tokens_in(storage)
        assert len(tokens) == len(flat(DOCUMENTS))
        assert layout not in WITH_BOUNDARIES or flat(documents_in(storage)) == tokens
    except GuideLoomError as error:
        assert str(folder / "a.") in str(error)


def test_files_that_do_not_belong_together_are_named(tmp_path):
    files.llmc(tmp_path, "a", [[1]])
    files.llmc(tmp_path, "b", [[1]], magic=20240801, version=7, dtype="<u4")
    with pytest.raises(SchemaError, match=r"b\.bin holds uint32, but .*a\.bin holds uint16"):
        open_storage(tmp_path)
    files.llmc(tmp_path, "b", [[1]], magic=20240328)
    with pytest.raises(SchemaError, match=r"b\.bin holds a tokenizer"):
        open_storage(tmp_path)
    files.datatrove(tmp_path, "c", [[1]], tokenizer="org/one|2")
    with pytest.raises(SchemaError, match=r"a\.bin has the llm.c layout, but .*c\.ds has the datatrove"):
        open_storage(tmp_path)
    assert tokens_in(open_storage(tmp_path, layout="datatrove")) == [1]
    files.datatrove(tmp_path, "d", [[1]], tokenizer="org/two")
    with pytest.raises(SchemaError, match=r"'org/one\|2', but .*d\.ds\.metadata names 'org/two'"):
        open_storage(tmp_path / "*.ds")


def test_a_header_is_never_read_as_tokens(tmp_path):
    for path in (files.llmc(tmp_path, "a", DOCUMENTS), files.npy(tmp_path, "b", DOCUMENTS)):
        with pytest.raises(SchemaError, match=f"{path.name} has a header"):
            open_storage(path, layout="raw", dtype="uint16")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.bin", b"version https://git-lfs.github.com/spec/v1\n\n", "Git LFS pointer"),
        ("model.bin", b"PK\3\4", "zip archive"),
        ("train.bin", gzip.compress(b"", mtime=0), "gzip"),
        ("train.jsonl", b'{"text": "ab"}', "guideloom build"),
    ],
)
def test_other_files_are_tokens_only_if_the_user_insists(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(GuideLoomError, match=f"{name}.*{message}"):
        open_storage(tmp_path / name, dtype="uint16")
    assert len(tokens_in(open_storage(tmp_path / name, dtype="uint16", layout="raw"))) == len(content) // 2


class Trap:
    def __reduce__(self):
        return pytest.fail, ("This was unpickled.",)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([Trap()]), "pickled objects"),
        (np.zeros((2, 3), "u2", order="F"), "Fortran order"),
        (np.zeros(3, ">u2"), "big-endian"),
        (np.zeros((2, 2, 0)), r"shape \(2, 2, 0\)"),
        (np.zeros((1, 2, 2), order="F"), "Fortran order"),
        (np.array(3), r"shape \(\)"),
    ],
)
def test_arrays_that_cannot_be_read_in_place(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(SchemaError, match=rf"a\.npy.*{message}"):
        open_storage(tmp_path, allow_pickle=True)


def test_what_lies_beside_nanogpts_tokens_is_left_alone(tmp_path):
    files.raw(tmp_path, "train", DOCUMENTS)
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(Trap()))
    (tmp_path / "train.csv.gz").write_bytes(gzip.compress(b"the text that was tokenized"))
    assert tokens_in(open_storage(tmp_path, dtype="uint16")) == flat(DOCUMENTS)


def test_the_zeros_of_an_unused_dolma_writer_are_not_trained_on(tmp_path):
    files.dolma(tmp_path, "part-0", DOCUMENTS)
    files.dolma(tmp_path, "part-1", []).write_bytes(bytes(100_000))
    assert tokens_in(open_storage(tmp_path, dtype="uint16")) == flat(DOCUMENTS)
    with pytest.raises(ShardCorruptError, match=r"part-1\.npy seems to hold only zeros"):
        open_storage(tmp_path, dtype="uint16", layout="raw")


@pytest.mark.parametrize(("lines", "message"), [("0,3\n4,12\n", "line 2"), ("start,end\n0,12\n", "line 1")])
def test_a_wrong_line_of_a_dolma_sidecar_is_named(tmp_path, lines, message):
    files.dolma(tmp_path, "a", DOCUMENTS)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(lines.encode()))
    with pytest.raises(ShardCorruptError, match=rf"a\.csv\.gz.*{message}"):
        open_storage(tmp_path, dtype="uint16")
