"""Files that look like bare tokens or like Megatron's and are not quite, and a dtype of the wrong sign."""

import json
import struct

import numpy as np
import pytest
from foreign import files
from foreign.files import DOCUMENTS, documents_in, flat, patch, random_documents, tokens_in

from guideloom import BatchLoader, CausalLMDataset, DocumentDataset, StreamDataset, convert, open_storage, verify
from guideloom.errors import SchemaError, ShardCorruptError


def pythia(folder, name, documents):
    (folder / f"{name}.idx").write_bytes(files.megatron_index(list(map(len, documents)), boundaries=[0]))
    return files.raw(folder, name, documents)


def fairseq(folder, name, documents, code=8, dtype="<u2"):
    lengths = np.array(list(map(len, documents)), "<i4")
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, len(lengths))
    (folder / f"{name}.idx").write_bytes(header + lengths.tobytes() + starts.tobytes())
    np.array(flat(documents), dtype).tofile(folder / f"{name}.bin")


def litdata(folder, name, documents):
    """Add a chunk to a folder's index."""
    path, index = folder / f"chunk-0-{name}.bin", folder / "index.json"
    offsets = 4 * (len(documents) + 2) + 2 * np.cumsum([0, *map(len, documents)])
    path.write_bytes(np.array([len(documents), *offsets], "<u4").tobytes() + np.array(flat(documents), "<u2").tobytes())
    chunks = json.loads(index.read_text())["chunks"] if index.exists() else []
    chunks.append({"filename": path.name, "chunk_size": len(documents), "dim": len(flat(documents))})
    index.write_text(json.dumps({"chunks": chunks, "config": {"data_format": ["no_header_numpy:5"]}}))
    return path


def litgpt(folder, name, tokens):
    header = b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(tokens))
    (folder / f"{name}.bin").write_bytes(header + np.array(tokens, "<u2").tobytes())
    return folder / f"{name}.bin"


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize("write", [pythia, fairseq, litdata])
def test_items_are_records_and_mask_as_converted_data_does(tmp_path, write, held):
    count = 300 if held else 2_100_000 if write is litdata else 700_000  # Larger indexes are searched, not held.
    shards = [DOCUMENTS, [], random_documents(300) + [[7]] * count, [[]]]
    for number, documents in enumerate(shards):
        write(tmp_path, number, documents)
    storage, everything = open_storage(tmp_path), [document for documents in shards for document in documents]
    records, some = DocumentDataset(storage), [*range(300), len(everything) - 2, len(everything) - 1]
    assert len(records) == len(everything)
    with records.sync_reader() as reader:
        assert [reader[number]["tokens"].tolist() for number in some] == [everything[number] for number in some]
    assert verify(tmp_path) == []
    convert(tmp_path, tmp_path / "out")
    views = [
        CausalLMDataset(data, 16, shift_labels=True, document_masking=True)
        for data in (storage, open_storage(tmp_path / "out"))
    ]
    for number in (0, 1, 50, -1):
        np.testing.assert_equal(views[0][number], views[1][number])


def test_fairseq_has_unsigned_types_that_megatron_lacks(tmp_path):
    fairseq(tmp_path, "a", [[2**31, 1], [3]], code=9, dtype="<u4")
    assert documents_in(open_storage(tmp_path / "a")) == [[2**31, 1], [3]]


@pytest.mark.parametrize("write", [pythia, fairseq, files.megatron])
def test_an_index_that_is_cut_anywhere_is_still_damaged(tmp_path, write):
    write(tmp_path, "a", DOCUMENTS)
    index = (tmp_path / "a.idx").read_bytes()
    for size in range(len(index)):
        (tmp_path / "a.idx").write_bytes(index[:size])
        with pytest.raises(ShardCorruptError, match=r"a\.idx"):
            open_storage(tmp_path)


def test_indexes_with_and_without_documents_are_not_blended(tmp_path):
    pythia(tmp_path, "a", DOCUMENTS)
    files.megatron(tmp_path, "b", DOCUMENTS)
    with pytest.raises(SchemaError, match=r"b\.idx lists documents, but .*a\.idx does not"):
        open_storage(tmp_path)


@pytest.mark.parametrize("dtype", [None, "uint16"])
def test_the_header_of_a_litgpt_file_is_not_tokens(tmp_path, dtype):
    litgpt(tmp_path, "train_0000000000", [1, 2, 50000])
    last = litgpt(tmp_path, "train_0000000001", [4, 5, 6])
    assert (tokens_in(open_storage(tmp_path, dtype=dtype)), verify(tmp_path)) == ([1, 2, 50000, 4, 5, 6], [])
    with pytest.raises(SchemaError, match="LitGPT header"):
        open_storage(tmp_path, dtype="uint16", layout="raw")
    last.write_bytes(last.read_bytes()[:-2])
    with pytest.raises(ShardCorruptError, match=last.name):
        open_storage(tmp_path, dtype=dtype)


def test_litdata_chunks_that_do_not_fit_their_index_are_named(tmp_path):
    first, second = (litdata(tmp_path, number, DOCUMENTS) for number in range(2))
    with pytest.raises(SchemaError, match="LitData header"):
        open_storage(tmp_path, dtype="uint16", layout="raw")
    with pytest.raises(SchemaError, match="uint16, but dtype is int32"):
        open_storage(tmp_path, dtype="int32")
    patch(first, 8, bytes([first.read_bytes()[8] + 1]))
    assert [problem.path for problem in verify(tmp_path)] == [str(first)]
    (tmp_path / "chunk-1-0.bin").write_bytes(second.read_bytes())
    with pytest.raises(ShardCorruptError, match="chunk-1-0.bin is not listed"):
        open_storage(tmp_path)
    (tmp_path / "chunk-1-0.bin").unlink()
    first.unlink()
    with pytest.raises(ShardCorruptError, match="chunk-0-0.bin is missing"):
        open_storage(tmp_path)
    (tmp_path / "index.json").unlink()
    with pytest.raises(ShardCorruptError, match="index.json is missing.*LitData"):
        open_storage(second.rename(tmp_path / "tokens.bin"), dtype="uint16")


@pytest.mark.parametrize("start", [[0, 8], [1, 12], [2, 16]])
def test_bare_tokens_may_begin_as_a_litdata_chunk_does(tmp_path, start):
    np.array([*start, 5, 6, 7], "<u4").tofile(tmp_path / "chunk-0-0.bin")
    assert tokens_in(open_storage(tmp_path, dtype="uint32")) == [*start, 5, 6, 7]


def write_with_litdata(folder, items, *, tokens):
    from litdata.streaming import Cache, TokensLoader

    cache = Cache(str(folder), chunk_bytes=5000, item_loader=TokensLoader() if tokens else None)
    for number, item in enumerate(items):
        cache[number] = item
    cache.done()
    cache.merge()


@pytest.fixture
def real_litdata(monkeypatch):
    monkeypatch.setenv("LITDATA_DISABLE_VERSION_CHECK", "1")
    pytest.importorskip("litdata")


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "int64"])
def test_tokens_that_litdata_wrote_read_back(tmp_path, real_litdata, library, dtype):
    documents = [[token % 128 for token in document] for document in random_documents(600) if document]
    module = pytest.importorskip(library)
    write_with_litdata(tmp_path, [module.asarray(d, dtype=getattr(module, dtype)) for d in documents], tokens=True)
    assert len(list(tmp_path.glob("*.bin"))) > 1
    storage = open_storage(tmp_path, dtype=dtype)
    assert (documents_in(storage), tokens_in(storage), verify(tmp_path)) == (documents, flat(documents), [])


@pytest.mark.parametrize("item", [np.arange(3, dtype="u2"), {"input_ids": [1, 2], "text": "a"}])
def test_other_items_that_litdata_wrote_are_refused_by_name(tmp_path, real_litdata, item):
    write_with_litdata(tmp_path, [item] * 3, tokens=False)
    with pytest.raises(SchemaError, match="LitData.*StreamingDataset"):
        open_storage(tmp_path, dtype="uint16")


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
@pytest.mark.parametrize("write", [files.raw, files.dolma])
def test_a_signed_dtype_on_unsigned_tokens_is_named(tmp_path, write, dtype):
    write(tmp_path, "a", [[11, 12, 13, 50256]] * 4)
    with pytest.raises((SchemaError, ShardCorruptError), match=dtype):
        open_storage(tmp_path, dtype=dtype)


def test_one_high_token_that_opening_misses_is_caught_when_it_is_read(tmp_path):
    tokens = np.ones(10**6, "<u2")
    tokens[5000] = 40000
    tokens.tofile(tmp_path / "a.bin")
    storage = open_storage(tmp_path / "a.bin", dtype="int16")
    assert CausalLMDataset(storage, 100, shift_labels=True)[0]["input_ids"].tolist() == [1] * 100

    def load():
        with BatchLoader(CausalLMDataset(storage, 100, shift_labels=True), local_batch_size=8) as loader:
            list(loader)

    for read in (
        load,
        lambda: StreamDataset(storage, 100)[50],
        lambda: tokens_in(storage),
        lambda: convert(tmp_path / "a.bin", tmp_path / "out", dtype="int16"),
    ):
        with pytest.raises(SchemaError, match=r"int16.*a\.bin.*'uint16'"):
            read()


@pytest.mark.parametrize(
    ("values", "dtype"), [([5, 32767], "i2"), ([5, -100, -1], "i4"), ([5, -20000], [("tokens", "i2")])]
)
def test_signed_data_still_opens(tmp_path, values, dtype):
    np.array(values).astype(dtype).tofile(tmp_path / "a.bin")
    assert tokens_in(open_storage(tmp_path, dtype=dtype)) == values
