"""Seeding the global random generators, which users' functions draw from."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np


def seed_globals(key: int) -> None:
    """Seed the global generators of Python, NumPy and torch from a 64-bit key."""
    random.seed(key)
    np.random.seed(key % 2**32)
    if torch := sys.modules.get("torch"):
        # torch uses only 32 bits. Given the same bits as NumPy, it would draw the same numbers.
        torch.default_generator.manual_seed(key >> 32)


@contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seed the global generators within a block, and restore them after it. No other thread may use them meanwhile."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch = sys.modules.get("torch")
    with torch.random.fork_rng(devices=[]) if torch else nullcontext():
        seed_globals(key)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
