"""Paths that may also be URLs, which `os.path.commonpath` would spoil."""

import os
from collections.abc import Sequence


def common_folder(paths: Sequence[str]) -> str:
    """Return the deepest folder that holds all these files, with its final slash."""
    first, last = min(paths, default=""), max(paths, default="")  # All paths share the prefix of these two.
    while not last.startswith(first):
        first = first[:-1]
    return first.removesuffix(os.path.basename(first))
