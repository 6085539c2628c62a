"""Other tools' files, written from their byte layouts, and ways to read them back."""

import gzip
import struct
from itertools import pairwise

import numpy as np

from guideloom import DocumentDataset

DOCUMENTS = [[5, 6, 7], [8], [], [9, 10, 11, 12, 13, 14], [65000, 1]]


def flat(documents):
    return [token for document in documents for token in document]


def ends(documents):
    return np.cumsum([len(document) for document in documents], dtype="<i8")


def random_documents(count, longest=40, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 60000, length).tolist() for length in rng.integers(1, longest, count)]


def megatron_index(lengths, boundaries=None, code=8, itemsize=2):
    lengths = np.asarray(lengths, "<i4")
    boundaries = np.asarray(np.arange(len(lengths) + 1) if boundaries is None else boundaries, "<i8")
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(boundaries))
    return header + lengths.tobytes() + starts.tobytes() + boundaries.tobytes()


def megatron(folder, name, documents):
    (folder / f"{name}.idx").write_bytes(megatron_index([len(document) for document in documents]))
    return raw(folder, name, documents)


def raw(folder, name, documents, suffix=".bin"):
    np.array(flat(documents), "<u2").tofile(folder / f"{name}{suffix}")
    return folder / f"{name}{suffix}"


def llmc(folder, name, documents, magic=20240520, version=1, dtype="<u2"):
    tokens = np.array(flat(documents), dtype)
    header = struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0")
    (folder / f"{name}.bin").write_bytes(header + tokens.tobytes())
    return folder / f"{name}.bin"


def datatrove(folder, name, documents, tokenizer="words", loss=False):
    ends(documents).tofile(folder / f"{name}.ds.index")
    (folder / f"{name}.ds.metadata").write_text(f"{tokenizer}|2\n{len(flat(documents))}\n0.0 KT")
    if loss:
        (folder / f"{name}.ds.loss").write_bytes(bytes(token % 2 for token in flat(documents)))
    return raw(folder, name, documents, ".ds")


def npy(folder, name, documents):
    np.save(folder / f"{name}.npy", np.array(flat(documents), "<u2"))
    return folder / f"{name}.npy"


def dolma(folder, name, documents):
    edges = pairwise([0, *ends(documents).tolist()])
    lines = [f'{start},{end},"id, with\na ""break""",source.gz,{n + 1}\r\n' for n, (start, end) in enumerate(edges)]
    (folder / f"{name}.csv.gz").write_bytes(gzip.compress("".join(lines).encode()))
    return raw(folder, name, documents, ".npy")


def old_stream(folder, shards):
    folder.mkdir(exist_ok=True)
    for number, rows in enumerate(shards):
        rows.tofile(folder / f"{number:07d}.in_band.bin")
    return folder


def old_documents(folder, shards):
    folder.mkdir(exist_ok=True)
    for number, payloads in enumerate(shards):
        (folder / f"{number:07d}.out_of_band.bin").write_bytes(b"".join(payloads))
        (folder / f"{number:07d}.out_of_band.index").write_bytes(bytes(8) + ends(payloads).tobytes())
    return folder


def old_spans(folder, shards):
    """Write a stream with metadata. Each shard is a list of (rows, payload)."""
    dtype = next(rows.dtype for spans in shards for rows, _ in spans)
    numbered = [
        b"".join(
            struct.pack("<i", n) + row.tobytes() for n, (rows, _) in enumerate(spans) for row in rows.astype(dtype)
        )
        for spans in shards
    ]
    old_stream(folder, [np.frombuffer(data, "u1") for data in numbered])
    return old_documents(folder, [[payload for _, payload in spans] for spans in shards])


# For each layout: its writer, and what open_storage needs to be told.
WITH_BOUNDARIES = {"megatron": (megatron, {}), "datatrove": (datatrove, {}), "dolma": (dolma, {"dtype": "uint16"})}
WITHOUT_BOUNDARIES = {"llm.c": (llmc, {}), "npy": (npy, {}), "raw": (raw, {"dtype": "uint16"})}
LAYOUTS = WITH_BOUNDARIES | WITHOUT_BOUNDARIES


def tokens_in(storage, field="tokens"):
    with storage.sync_reader() as reader:
        return reader.read(0, reader.total_length)[field].tolist()


def documents_in(storage, field="tokens"):
    with DocumentDataset(storage).sync_reader() as reader:
        return [record[field].tolist() if field else record for record in reader]


def patch(path, offset, data):
    content = bytearray(path.read_bytes())
    content[offset : offset + len(data) or None] = data
    path.write_bytes(content)
