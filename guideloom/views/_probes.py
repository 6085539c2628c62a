"""Recognising a user's sequence by a few of its samples, so that a checkpoint notices other data.

There are two hashes. `fingerprint_of` also seeds `random_map`, so what it covers can never change. `probe_rows` covers
further kinds of sequence, and only checkpoints compare it. A sequence class of ours registers its own way with either.
"""

import os
import sys
from collections.abc import Mapping
from functools import singledispatch
from typing import Any

import numpy as np
import xxhash

from guideloom._core import is_tensor
from guideloom.views._descriptions import hash_of

_PROBES = 16


def _joint_hash(hashes: list[str]) -> str:
    return hash_of(hashes) if any(hashes) else ""


@singledispatch
def probe_rows(source: Any) -> str:
    """Hash a few stored rows of a dataset of Hugging Face or torch. No transform is run. Empty for any other kind."""
    if _is_instance(source, "datasets", "Dataset"):
        table = source.with_format("arrow")[_probed_indices(source)]
        return fingerprint_of([_without_folders(row) for row in table.to_pylist()])
    if is_tensor(source):
        return fingerprint_of([source[index].flatten()[:256].tolist() for index in _probed_indices(source)])
    if _is_instance(source, "torch.utils.data", "TensorDataset"):
        return _joint_hash([probe_rows(tensor) for tensor in source.tensors])
    if _is_instance(source, "torch.utils.data", "ConcatDataset"):
        return _joint_hash([probe_rows(part) for part in source.datasets])
    if _is_instance(source, "torch.utils.data", "Subset"):  # As `random_split` gives.
        indices = [int(source.indices[index]) for index in _probed_indices(source.indices)]
        return hash_of(indices, fingerprint_of(source.dataset), probe_rows(source.dataset))
    return ""


def _is_instance(source: Any, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(source, kind)


def _without_folders(value: Any) -> Any:
    """Keep only the file names of images and sounds, since a copy of the data elsewhere is the same data."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_folders(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"bytes", "path"}:
        return value["bytes"] or os.path.basename(value["path"] or "")
    return {key: _without_folders(item) for key, item in value.items()}


def _probed_indices(source: Any) -> list[int]:
    return [probe * (len(source) - 1) // (_PROBES - 1) for probe in range(_PROBES if len(source) else 0)]


@singledispatch
def fingerprint_of(source: Any) -> str:
    """Hash a few samples of a list, tuple, range or array.

    Reading any other sequence could be slow, random or have effects, so such a sequence is known by its length alone.
    """
    digest = xxhash.xxh3_128()
    if type(source) in (list, tuple, range) or isinstance(source, np.ndarray):
        for index in _probed_indices(source):
            _feed(digest, source[index], 0)
    return digest.hexdigest()


def _feed(digest: Any, value: Any, depth: int) -> None:
    """Add a sample to a hash. Only what is the same in every process and release counts, so other objects are alike."""
    if isinstance(value, np.ndarray | np.generic):
        value = np.asarray(value).flat[:256].tolist()
    if isinstance(value, Mapping):
        value = sorted(((key, item) for key, item in value.items() if isinstance(key, str)), key=lambda pair: pair[0])
    if isinstance(value, list | tuple) and depth < 8:
        digest.update(b"[%d" % len(value))
        items = value[: 256 >> min(depth, 4)]
        if {*map(type, items)} == {int}:  # Token ids: the same bytes as below, but in one call.
            digest.update(b"%d," * len(items) % tuple(items))
        else:
            for item in items:
                _feed(digest, item, depth + 1)
    elif type(value) in (str, bytes):
        digest.update(ascii(value[:1024]).encode())
    elif type(value) in (int, float, bool):
        digest.update(f"{value!r},".encode())
