"""Keys from seeds. Stored checkpoints depend on every bit of this."""

import numpy as np
import xxhash


def derive_key(*parts: int | str) -> int:
    """Hash the parts into 64 bits. Unlike a sum, (seed 1, epoch 0) has nothing to do with (seed 0, epoch 1)."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, parts)).encode("utf-8", "surrogatepass"))


def generator_for(*parts: int | str) -> "np.random.Generator":
    """Make random numbers that follow from the parts, and that nothing else shares."""
    return np.random.Generator(np.random.PCG64(derive_key(*parts)))
