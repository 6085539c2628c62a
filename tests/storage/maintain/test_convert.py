"""`convert` and its command. The MDS folders were written by MosaicML's own writer: see make_mds.py."""

import json
import pickle
import shutil

import numpy as np
import pytest
from foreign import files, make_mds
from foreign.files import DOCUMENTS, WITH_BOUNDARIES, WITHOUT_BOUNDARIES, documents_in, flat, patch, tokens_in
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli, token_storage

from guideloom import PackedDataset, convert, open_storage, verify
from guideloom.errors import RecordError, SchemaError, ShardCorruptError, ShardExistsError, UnfinishedError

MDS, MDS_DOCUMENTS = make_mds.FOLDER, [document.tolist() for document in make_mds.DOCUMENTS]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def converted(source, output, **options):
    convert(source, output, **options)
    assert verify(output) == []
    return open_storage(output)


@pytest.mark.parametrize("layout", WITH_BOUNDARIES)
def test_the_result_is_what_our_writer_makes_of_the_same_documents(tmp_path, layout):
    (write, needs), shards = WITH_BOUNDARIES[layout], [DOCUMENTS, [], files.random_documents(300)]
    for number, documents in enumerate(shards):
        write(tmp_path, f"part-{number}", documents)
    convert(tmp_path, tmp_path / "out", **needs)
    token_storage(tmp_path / "ours", shards)
    assert contents(tmp_path / "out") == contents(tmp_path / "ours")


@pytest.mark.parametrize("layout", WITHOUT_BOUNDARIES)
def test_converting_does_not_invent_boundaries(tmp_path, layout):
    write, needs = WITHOUT_BOUNDARIES[layout]
    storage = converted(write(tmp_path, "a", DOCUMENTS), tmp_path / "out", **needs)
    assert tokens_in(storage) == flat(DOCUMENTS)
    with pytest.raises(SchemaError, match="--eos-id"):
        len(PackedDataset(storage, 4, shift_labels=True))


@pytest.mark.slow
@given(st.lists(st.lists(st.integers(0, 3), max_size=8), max_size=4), st.sampled_from(["eos_id", "bos_id"]))
@settings(max_examples=40)
def test_a_delimiter_finds_documents_across_files(tmp_path_factory, shards, kind):
    folder, shards = tmp_path_factory.mktemp("delimited"), [*shards, [1, 0], shards[0] if shards else []]
    for number, tokens in enumerate(shards):
        files.llmc(folder, f"train_{number}", [tokens])
    text = "".join(map(str, flat(shards))).replace("0", "0 " if kind == "eos_id" else " 0")
    assert documents_in(converted(folder, folder / "out", **{kind: 0})) == [[*map(int, word)] for word in text.split()]


@pytest.mark.slow
def test_files_larger_than_a_chunk(tmp_path):
    tokens = (np.arange(9_000_000) % 60).astype("<u2")
    tokens.tofile(tmp_path / "train.bin")
    convert(tmp_path / "train.bin", tmp_path / "out", dtype="uint16", eos_id=59)
    convert(tmp_path / "out", tmp_path / "export", to="megatron")
    assert (tmp_path / "export.bin").read_bytes() == tokens.tobytes()
    assert (tmp_path / "export.idx").read_bytes() == files.megatron_index([60] * 150_000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eos_id": 70_000}, "70000 occurs nowhere"),
        ({"eos_id": 1, "bos_id": 1}, "not both"),
        ({"column": "tokens"}, "column is for MDS"),
        ({"to": "mds"}, "to must be"),
        ({"layout": "megatron"}, r"a\.idx is missing"),
    ],
)
def test_wrong_arguments_write_nothing(tmp_path, options, message):
    with pytest.raises((ValueError, ShardCorruptError), match=message):
        convert(files.llmc(tmp_path, "a", DOCUMENTS), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_sources_and_outputs_that_make_no_sense(tmp_path):
    files.megatron(tmp_path, "a", DOCUMENTS)
    with pytest.raises(SchemaError, match="boundaries of its own"):
        convert(tmp_path, tmp_path / "out", eos_id=1)
    with pytest.raises(FileNotFoundError, match="typo"):
        convert(tmp_path / "typo", tmp_path / "out")
    convert(tmp_path, tmp_path / "out")
    with pytest.raises(SchemaError, match="format already"):
        convert(tmp_path / "out", tmp_path / "again")
    with pytest.raises(ShardExistsError, match="not empty"):
        convert(tmp_path, tmp_path)
    with pytest.raises(ValueError, match="Give a prefix"):
        convert(tmp_path / "out", tmp_path, to="megatron")
    with pytest.raises(ShardExistsError, match=r"a\.idx exists"):
        convert(tmp_path / "out", tmp_path / "a.bin", to="megatron")


def stop_at_half(done, total):
    if 2 * done > total:
        raise KeyboardInterrupt


def test_an_interrupted_conversion_is_refused_until_it_is_run_again(tmp_path):
    for name in "abc":
        files.datatrove(tmp_path, name, DOCUMENTS, loss=True)
    with pytest.raises(KeyboardInterrupt):
        convert(tmp_path, tmp_path / "out", progress=stop_at_half)
    with pytest.raises(UnfinishedError, match="same convert again"):
        open_storage(tmp_path / "out")
    with pytest.raises(ShardExistsError, match="another job"):
        convert(tmp_path / "a.ds", tmp_path / "out")
    reports = []
    convert(tmp_path, tmp_path / "out", progress=lambda *report: reports.append(report))
    assert reports[0] == (36, 108) and reports[-1] == (108, 108)
    clean = converted(tmp_path, tmp_path / "clean")
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")
    assert documents_in(clean, "loss_mask") == [[token % 2 for token in document] for document in DOCUMENTS * 3]


def test_an_export_is_whole_or_absent(tmp_path):
    token_storage(tmp_path / "ours", [DOCUMENTS] * 3)
    token_storage(tmp_path / "wide", [[[2**31]]], np.dtype([("tokens", "u4")]))
    with pytest.raises(KeyboardInterrupt):
        convert(tmp_path / "ours", tmp_path / "out" / "web", to="megatron", progress=stop_at_half)
    with pytest.raises(RecordError, match="2147483648"):
        convert(tmp_path / "wide", tmp_path / "out" / "web", to="megatron")
    patch(rows := next((tmp_path / "ours").glob("*1.*.rows")), 0, b"\xff")
    with pytest.raises(ShardCorruptError, match=rows.name):
        convert(tmp_path / "ours", tmp_path / "out" / "web", to="megatron")
    assert contents(tmp_path / "out") == {}


def test_an_export_drops_a_loss_mask_only_if_told_to(tmp_path):
    source = files.datatrove(tmp_path, "a", DOCUMENTS, loss=True)
    with pytest.raises(SchemaError, match="loss_mask.*column"):
        convert(source, tmp_path / "web", to="megatron")
    with pytest.raises(SchemaError, match="no field 'ids'"):
        convert(source, tmp_path / "web", to="megatron", column="ids")
    assert documents_in(converted(source, tmp_path / "web", to="megatron", column="tokens")) == DOCUMENTS


@pytest.mark.parametrize("name", ["plain", "zstd", "gz", "bz2", "br", "snappy", "merged"])
def test_mds_tokens(tmp_path, name):
    with pytest.raises(SchemaError, match="guideloom convert"):
        open_storage(MDS / name)
    storage = converted(MDS / name, tmp_path)
    assert storage.storage_format.stream_dtype["tokens"] == "int32"
    assert documents_in(storage) == MDS_DOCUMENTS


def test_mds_tokens_as_bytes_need_a_dtype(tmp_path):
    with pytest.raises(SchemaError, match="'tokens'.*Pass dtype"):
        convert(MDS / "bytes", tmp_path)
    assert documents_in(converted(MDS / "bytes", tmp_path, dtype="int64")) == MDS_DOCUMENTS


def test_an_mds_column_brings_its_loss_mask(tmp_path):
    with pytest.raises(SchemaError, match="no column 'source' of arrays"):
        convert(MDS / "masked", tmp_path / "out", column="source")
    storage = converted(MDS / "masked", tmp_path / "out", column="input_ids")
    assert documents_in(storage) == MDS_DOCUMENTS
    assert tokens_in(storage, "loss_mask") == [token % 2 for token in flat(MDS_DOCUMENTS)]
    assert documents_in(converted(MDS / "masked", tmp_path / "web", column="input_ids", to="megatron")) == MDS_DOCUMENTS


def test_other_mds_samples_become_documents(tmp_path):
    records = documents_in(converted(MDS / "mixed", tmp_path / "mixed"), None)
    assert len(records) == 3
    for number, record in enumerate(records):
        sample = make_mds.mixed(number)
        assert pickle.loads(record.pop("object")) == sample.pop("object")
        assert record == sample | {"price": str(sample["price"]), "grid": sample["grid"].tolist()}
    records = documents_in(converted(MDS / "arrays", tmp_path / "arrays"), None)
    np.testing.assert_equal(records, [make_mds.arrays(number) for number in range(3)])
    assert [record["any"].dtype for record in records] == ["u1", "f8", "i8"]


@pytest.mark.parametrize("name", ["plain", "zstd", "gz", "bz2", "br", "snappy", "bytes"])
def test_a_damaged_mds_shard_is_named(tmp_path, name):
    shard = min(shutil.copytree(MDS / name, tmp_path / "mds").glob("shard*"))
    whole, options = shard.read_bytes(), {"dtype": "int64"} if name == "bytes" else {}
    for damage in (whole[:-1], whole[:4] + bytes(len(whole) - 4), None):
        shard.unlink() if damage is None else shard.write_bytes(damage)
        with pytest.raises(ShardCorruptError, match=shard.name):
            convert(tmp_path / "mds", tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"shard.00000.mds"', '"../plain/shard.00000.mds"', "outside its directory"),
        ('"format": "mds"', '"format": "json"', "not an index of MDS"),
        ('"samples": 3', '"samples": 2', "the 2 samples"),
        ('"xxh64": "', '"xxh64": "0', "xxh64 checksum"),
        ('"column_sizes": [null]', '"column_sizes": [4]', "do not add up"),
        ('"shards"', '"chunks"', "not an index of MDS"),
        ("]", "", "not an index of MDS"),
    ],
)
def test_a_wrong_mds_index_is_named(tmp_path, old, new, message):
    index = shutil.copytree(MDS / "plain", tmp_path / "mds") / "index.json"
    index.write_text(index.read_text().replace(old, new))
    with pytest.raises(ShardCorruptError, match=message):
        convert(tmp_path / "mds", tmp_path / "out")


def test_the_command(tmp_path):
    source = files.raw(tmp_path, "train", [[1, 2, 0], [3, 0]])
    refused = cli("convert", source, "-o", tmp_path / "out", check=False)
    assert refused.returncode == 1 and "dtype" in refused.stderr and "Traceback" not in refused.stderr
    assert "--dtype must be" in cli("convert", source, "-o", tmp_path / "out", "--dtype", "[(", check=False).stderr
    assert "--eos-id" in cli("convert", source, "-o", tmp_path / "whole", "--dtype", "[('tokens', 'u2')]").stdout
    done = cli("convert", source, "-o", tmp_path / "out", "--dtype", "uint16", "--eos-id", 0, "--json")
    counts = {"shards": 1, "records": 2, "rows": 5}
    assert (
        json.loads(done.stdout)
        == {"path": str(tmp_path / "out"), "kind": "stream", "document_boundaries": True} | counts
    )
    assert "2 records" in cli("convert", tmp_path / "out", "-o", tmp_path / "web", "--to", "megatron").stdout
    assert documents_in(open_storage(tmp_path / "web.idx")) == [[1, 2, 0], [3, 0]]


@pytest.mark.parametrize(("to", "output"), [("guideloom", "taken"), ("megatron", "taken/prefix")])
def test_a_file_in_the_outputs_way_is_named(tmp_path, to, output):
    np.save(tmp_path / "tokens.npy", np.arange(9, dtype="u2"))
    (tmp_path / "taken").touch()
    with pytest.raises(NotADirectoryError, match="taken is a file"):
        convert(tmp_path / "tokens.npy", tmp_path / output, to=to)
