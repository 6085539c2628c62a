"""Format version 1 as docs/format.md gives it, without GuideLoom: to check the page, and to make odd files."""

import json
import struct

import numpy as np
import xxhash


def compact(content):
    return json.dumps(content, separators=(",", ":"), ensure_ascii=False).encode()


def save(path, content):
    path.write_text(
        json.dumps(
            {"guideloom": 1, "xxh3": xxhash.xxh3_64_hexdigest(compact(content)), "content": content}, ensure_ascii=False
        )
    )


def load(path):
    envelope = json.loads(path.read_bytes())
    assert (envelope["guideloom"], envelope["xxh3"]) == (1, xxhash.xxh3_64_hexdigest(compact(envelope["content"])))
    return envelope["content"]


def index_of(offsets):
    return [*(np.searchsorted(offsets, np.arange(0, offsets[-1], 2048), "right") - 1).tolist(), len(offsets) - 1]


def read_shard(folder, shard):
    """Return a shard's data parts as bytes, and its tables of offsets as lists."""
    parts = {}
    for part, file in shard["files"].items():
        data = (folder / f"{shard['number']:07d}.{file['xxh3']}.{part}").read_bytes()
        assert (len(data), xxhash.xxh3_64_hexdigest(data)) == (file["size"], file["xxh3"])
        if part in ("rows", "payloads", "origins"):
            parts[part] = data
            continue
        entries = [entry for (entry,) in struct.iter_unpack("<q", data)]
        count = shard["records" if part in ("offsets", "origin_offsets") else "spans"]
        parts[part], index = entries[: count + 1], entries[count + 1 :]
        assert index == (index_of(parts[part]) if part in ("offsets", "spans") else [])
    return parts


def sparse_dataset(folder, rows, tail):
    """Write a stream of bytes that takes no disk: one record of zeros, then `tail`. Its rows' checksum is a dummy."""
    offsets = [0, rows - len(tail), rows]
    table = np.array([*offsets, *index_of(offsets)], "<i8").tobytes()
    files = {
        "rows": {"size": rows, "xxh3": "0" * 16},
        "offsets": {"size": len(table), "xxh3": xxhash.xxh3_64_hexdigest(table)},
    }
    (folder / f"0000000.{files['offsets']['xxh3']}.offsets").write_bytes(table)
    with (folder / f"0000000.{'0' * 16}.rows").open("wb") as stream:
        stream.seek(offsets[1])
        stream.write(bytes(tail))
    shard = {"number": 0, "rows": rows, "records": 2, "longest": offsets[1], "spans": 0, "files": files}
    save(folder / "0000000.json", {"schema": {"kind": "stream", "row": "|u1", "format": "numpy"}, "shards": [shard]})
    return folder
