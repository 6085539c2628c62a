"""Bare tokens with no header, as nanoGPT writes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from guideloom.storage.foreign._layout import NOTHING_TO_CHECK, ForeignLayout
from guideloom.storage.foreign._probe import PAGE, Probe, damaged, whole_rows
from guideloom.storage.foreign._tables import even_table, required_dtype, stream_schema
from guideloom.storage.shards.read import ShardTable


def bare_token_type(paths: Sequence[str], dtype: np.dtype[Any] | None) -> np.dtype[Any]:
    """Return the user's dtype, which bare tokens need."""
    hint = "nanoGPT writes 'uint16', and Dolma 'uint32' if the vocabulary is larger than 65,536."
    if paths[0].endswith(".bin"):
        hint += " Megatron's files need their .idx instead."
    return required_dtype(dtype, paths[0], hint)


def unwritten_files(probe: Probe, paths: Sequence[str]) -> list[str]:
    """Find the files of zeros that Dolma leaves when a writer is given no document."""
    large = {path: size for path, size in zip(paths, probe.stat(paths).sizes.tolist(), strict=True) if size > PAGE}
    return [
        path
        for path, size in large.items()
        if path.endswith(".npy")
        and not any(probe.heads([path])[0])
        and not any(b"".join(probe.pages([(path, size // 2), (path, size - PAGE)])))
    ]


def _table(probe: Probe, paths: Sequence[str], dtype: np.dtype[Any] | None) -> ShardTable:
    token = bare_token_type(paths, dtype)
    data = probe.stat(paths)
    if zeros := unwritten_files(probe, paths):
        raise damaged(zeros[0], "seems to hold only zeros, as a file does that Dolma never wrote to", "Leave it out.")
    return even_table(probe, stream_schema(token), {"rows": data}, whole_rows(data, token))


RAW = ForeignLayout("raw", _table, is_bare=True, why_unverifiable=lambda probe, paths: NOTHING_TO_CHECK)
