"""Bare tokens with no header, as nanoGPT and Dolma write them."""

from collections.abc import Sequence

from guideloom._layouts import _litdata, _litgpt, _llmc, _npy
from guideloom._layouts._assemble import DType, even_table, needed, stream_of, whole_rows
from guideloom._layouts._probe import PAGE, Probe, damaged
from guideloom._shards import ShardTable
from guideloom.errors import SchemaError

_NOT_TOKENS = {
    b"PK\x03\x04": "a zip archive, such as torch.save writes",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PAR1": "a Parquet file",
    b"version https://git-lfs": "a Git LFS pointer",
}


def refuse_lookalike(path: str, head: bytes) -> None:
    """Keep a file that only its name suggests to be tokens from being trained on."""
    for magic, what in _NOT_TOKENS.items():
        if head.startswith(magic):
            raise SchemaError(f"{path} seems to be {what}. If it does hold bare tokens, pass layout='raw'.")


def token_type(probe: Probe, paths: Sequence[str], dtype: DType | None) -> DType:
    for path, head in zip(paths, probe.heads(paths), strict=True):
        if head.startswith(_npy.MAGIC) or (_llmc.recognises(head) and not any(head[12:1024])):
            raise SchemaError(f"{path} has a header, which would be read as tokens. Leave layout out.")
        if head.startswith(_litgpt.MAGIC) or _litdata.recognises(probe, path, head):
            tool = "LitGPT" if head.startswith(_litgpt.MAGIC) else "LitData"
            raise SchemaError(f"{path} has a {tool} header, which would be read as tokens. Leave layout out.")
    hint = "nanoGPT writes 'uint16', and Dolma 'uint32' if the vocabulary is larger than 65,536."
    return needed(dtype, paths[0], hint + " Megatron's files need their .idx instead." * paths[0].endswith(".bin"))


def unused(probe: Probe, paths: Sequence[str]) -> list[str]:
    """Find the files of zeros that Dolma leaves when a writer is given no document."""
    large = {path: size for path, size in zip(paths, probe.part(paths).sizes.tolist(), strict=True) if size > PAGE}
    return [
        path
        for path, size in large.items()
        if path.endswith(".npy")
        and not any(probe.heads([path])[0])
        and not any(b"".join(probe.pages([(path, size // 2), (path, size - PAGE)])))
    ]


def table(probe: Probe, paths: Sequence[str], dtype: DType | None) -> ShardTable:
    token, data = token_type(probe, paths, dtype), probe.part(paths)
    for path in unused(probe, paths):
        raise damaged(path, "seems to hold only zeros, as a file does that Dolma never wrote to", "Leave it out.")
    return even_table(probe, stream_of(token), {"rows": data}, whole_rows(data, token))
