"""Datasets and comparisons for the tests that read from a server."""

import numpy as np
from support import token_storage

from guideloom import BatchLoader


def random_storage(path, shards=3, records=20, longest=200, seed=0, **options):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(longest, size=(shards, records))
    return token_storage(path, [[rng.integers(60_000, size=size) for size in own] for own in sizes], **options)


def numbered_windows(path, count, length=512, shards=4):
    """Write windows whose tokens are all the window's index."""
    parts = np.array_split(np.arange(count).repeat(length), shards)
    return token_storage(path, [[part] for part in parts])


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def epoch(view, **options):
    with BatchLoader(view, **{"local_batch_size": 8, "shuffle": True, "drop_last": False, **options}) as loader:
        return plain(list(loader))
