"""The format as docs/format.md gives it, without GuideLoom: to check the page, and to make odd files."""

import json
import struct
from functools import cache

import numpy as np
import xxhash

PARTS = ["rows", "offsets", "spans", "payloads", "payload_offsets", "origins", "origin_offsets"]


def compact(content):
    return json.dumps(content, separators=(",", ":"), ensure_ascii=False).encode()


def version_of(content):
    return 2 if b'"checksums":' in compact(content) else 1


def save(path, content, version=None):
    checksum = xxhash.xxh3_64_hexdigest(compact(content))
    path.write_bytes(
        compact({"guideloom": version or version_of(content), "xxh3": checksum, "content": content}) + b"\n"
    )


def load(path):
    envelope = json.loads(path.read_bytes())
    assert envelope["guideloom"] == version_of(envelope["content"])
    assert envelope["xxh3"] == xxhash.xxh3_64_hexdigest(compact(envelope["content"]))
    return envelope["content"]


def to_version_1(folder):
    """Take the block checksums out of a dataset and its held-out data."""
    for path in [*folder.rglob("manifest.json"), *folder.rglob("[0-9]" * 7 + ".json")]:
        content = load(path)
        for shard in content["shards"]:
            shard["files"].pop("checksums", None)
        save(path, content)
    for path in list(folder.rglob("*.checksums")):
        path.unlink()
    return folder


@cache
def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def block_checksums(files):
    """Return the part "checksums" for the bytes of a shard's other parts."""
    contents = [files[part] for part in PARTS if part in files]
    blocks = [data[start : start + 1024] for data in contents for start in range(0, len(data), 1024)]
    return b"".join(struct.pack("<I", crc32c(block)) for block in blocks)


def renew_checksums(folder, shard):
    """Give a shard the block checksums of the files that it now lists."""
    prefix, files = f"{shard['number']:07d}", shard["files"]
    data = block_checksums(
        {part: (folder / f"{prefix}.{file['xxh3']}.{part}").read_bytes() for part, file in files.items()}
    )
    files["checksums"] = {"size": len(data), "xxh3": xxhash.xxh3_64_hexdigest(data)}
    (folder / f"{prefix}.{files['checksums']['xxh3']}.checksums").write_bytes(data)


def index_of(offsets):
    return [*(np.searchsorted(offsets, np.arange(0, offsets[-1], 2048), "right") - 1).tolist(), len(offsets) - 1]


def read_shard(folder, shard):
    """Return a shard's data parts as bytes, and its tables of offsets as lists."""
    parts, files = {}, {}
    for part, file in shard["files"].items():
        data = files[part] = (folder / f"{shard['number']:07d}.{file['xxh3']}.{part}").read_bytes()
        assert (len(data), xxhash.xxh3_64_hexdigest(data)) == (file["size"], file["xxh3"])
        if part in ("rows", "payloads", "origins", "checksums"):
            parts[part] = data
            continue
        entries = [entry for (entry,) in struct.iter_unpack("<q", data)]
        count = shard["records" if part in ("offsets", "origin_offsets") else "spans"]
        parts[part], index = entries[: count + 1], entries[count + 1 :]
        assert index == (index_of(parts[part]) if part in ("offsets", "spans") else [])
    assert "checksums" not in files or files["checksums"] == block_checksums(files)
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
