"""Files that megatron-core and datatrove write themselves, and Megatron's reading of ours."""

import numpy as np
import pytest
import torch
from datatrove.data import Document
from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger
from datatrove.pipeline.tokens.context_shuffler import DocumentTokenizerContextShuffler
from datatrove.pipeline.tokens.megatron_tokenizer import MegatronDocumentTokenizer
from foreign.files import documents_in, flat, random_documents, tokens_in
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from support import token_storage
from tokenizers import Tokenizer, models, pre_tokenizers

from guideloom import CausalLMDataset, StatefulDataLoader, convert, open_storage
from guideloom.errors import SchemaError


def build(prefix, documents, dtype, multimodal=False):
    """Write documents, each a list of sequences."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype, multimodal)
    for sequences in documents:
        for sequence in sequences:
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64, np.float32, np.float64])
def test_megatron_files_read_back(tmp_path, dtype):
    documents = [[token % 128 for token in document] for document in random_documents(50)]
    build(tmp_path / "web_text_document", [[document] for document in documents], dtype)
    for name in ("web_text_document", "web_text_document.bin", "web_text_document.idx", "*_document", ""):
        storage = open_storage(tmp_path / name)
        assert storage.storage_format.stream_dtype == np.dtype([("tokens", dtype)])
        assert documents_in(storage) == documents
        assert tokens_in(storage) == flat(documents)


@pytest.mark.parametrize(
    "documents",
    [
        [[[1, 2], [3]], [], [[4, 5, 6], [7], [8, 9]], [[10]], []],
        [[], [[1, 2], [3]], [[4]]],  # As many documents as sequences, but not one each.
        [],
    ],
)
def test_a_record_is_a_megatron_document_not_a_sentence(tmp_path, documents):
    build(tmp_path / "split", documents, np.uint16)
    assert documents_in(open_storage(tmp_path / "split")) == list(map(flat, documents))


def test_multimodal_megatron_files_are_refused(tmp_path):
    build(tmp_path / "images", [[[1, 2], [3]]], np.int32, multimodal=True)
    with pytest.raises(SchemaError, match=r"images\.idx is multimodal"):
        open_storage(tmp_path / "images")


@pytest.mark.parametrize(("ours", "theirs"), [("<u2", np.uint16), ("<u4", np.int32), ("<i8", np.int64)])
def test_megatron_reads_our_export_and_would_write_the_same_bytes(tmp_path, ours, theirs):
    documents = random_documents(90)
    token_storage(tmp_path / "ours", [documents[:30], [], documents[30:]], np.dtype([("tokens", ours)]))
    convert(tmp_path / "ours", tmp_path / "out" / "web", to="megatron")
    dataset = IndexedDataset(str(tmp_path / "out" / "web"))
    assert [dataset[n].tolist() for n in range(len(dataset))] == documents
    assert dataset.document_indices.tolist() == list(range(91))
    build(tmp_path / "theirs", [[document] for document in documents], theirs)
    for suffix in (".bin", ".idx"):
        assert (tmp_path / "out" / f"web{suffix}").read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()


def test_the_torch_loader_trains_on_megatron_files(tmp_path):
    documents = random_documents(60)
    build(tmp_path / "web", [[document] for document in documents], np.uint16)
    with StatefulDataLoader(
        CausalLMDataset(open_storage(tmp_path / "web"), 16, shift_labels=True), local_batch_size=4
    ) as loader:
        labels = torch.cat([batch["labels"].flatten().cpu() for batch in loader]).tolist()
    assert len(labels) > 900 and labels == flat(documents)[1 : len(labels) + 1]


def corpus(tmp_path, words):
    """Return a tokenizer's file, documents for it, and their tokens."""
    vocabulary = {"<eos>": 0} | {f"w{n}": n for n in range(1, words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<eos>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ids = [[words - 1 - token % 99 for token in document] for document in random_documents(40)]
    texts = [Document(" ".join(f"w{token}" for token in document), str(n)) for n, document in enumerate(ids)]
    return str(tmp_path / "tokenizer.json"), texts, [[*document, 0] for document in ids]


@pytest.mark.parametrize(("words", "dtype"), [(100, "<u2"), (70_000, "<u4")])
@pytest.mark.parametrize("metadata", [True, False])
def test_datatrove_files_read_back(tmp_path, words, dtype, metadata):
    tokenizer, texts, documents = corpus(tmp_path, words)
    options = {"eos_token": "<eos>", "shuffle_documents": False, "save_final_metadata": metadata}
    for rank, part in enumerate([texts[:15], texts[15:]]):
        DocumentTokenizer(str(tmp_path / "out"), tokenizer, **options).run(iter(part), rank, 2)
    storage = open_storage(tmp_path / "out")
    assert storage.storage_format.stream_dtype["tokens"] == dtype
    assert documents_in(storage) == documents
    assert tokens_in(storage) == flat(documents)


def test_datatrove_files_shuffled_merged_and_cut_into_contexts(tmp_path):
    tokenizer, texts, documents = corpus(tmp_path, 100)
    tokens, merged, contexts = (str(tmp_path / name) for name in ("tokens", "merged", "contexts"))
    DocumentTokenizer(tokens, tokenizer, eos_token="<eos>", max_tokens_per_file=200, seed=1).run(iter(texts))
    DocumentTokenizerMerger(tokens, merged, "all", max_tokens_per_file=300, seed=2, progress=False).run()
    for folder in (tokens, merged):
        read = documents_in(open_storage(folder))
        assert read != documents and sorted(read) == sorted(documents)
    DocumentTokenizerContextShuffler(merged, contexts, window_size=8, seed=3).run()
    with pytest.raises(SchemaError, match="Pass dtype"):
        open_storage(contexts)
    stored = b"".join(path.read_bytes() for path in sorted((tmp_path / "contexts").glob("*.ds")))
    assert tokens_in(open_storage(contexts, dtype="uint16")) == np.frombuffer(stored, "<u2").tolist() != []


def test_a_datatrove_loss_mask_reaches_the_labels(tmp_path):
    tokenizer, texts, documents = corpus(tmp_path, 100)
    for text in texts[::2]:
        text.metadata["no_loss_ranges"] = [(0, text.text.rindex("w"))]
    options = {"eos_token": "<eos>", "shuffle_documents": False, "save_loss_metadata": True}
    DocumentTokenizer(str(tmp_path / "out"), tokenizer, **options).run(iter(texts))
    (loss,) = (np.fromfile(path, "u1") for path in (tmp_path / "out").glob("*.loss"))
    assert set(loss) == {0, 1}
    storage = open_storage(tmp_path / "out")
    assert tokens_in(storage, "loss_mask") == loss.tolist()
    with CausalLMDataset(storage, 8, shift_labels=True).sync_reader() as reader:
        labels = reader.read_batch(range(len(reader)))["labels"].ravel()
    assert labels.tolist() == np.where(loss, flat(documents), -100)[1 : len(labels) + 1].tolist()


def test_the_megatron_files_that_datatrove_writes(tmp_path):
    tokenizer, texts, documents = corpus(tmp_path, 100)
    MegatronDocumentTokenizer(str(tmp_path / "out"), "web", tokenizer, "<eos>").run(iter(texts))
    assert documents_in(open_storage(tmp_path / "out")) == documents
