"""Checking the place that a writer, a build, a merge or a conversion is about to write to."""

import os
from pathlib import Path

from guideloom._shards._location import Location


def refuse_file(folder: Location) -> None:
    """Raise if a file stands where this directory, or one above it, would have to be."""
    for path in () if folder.is_url else (Path(folder.path), *Path(folder.path).parents):
        if path.is_symlink() and not path.exists():
            raise NotADirectoryError(f"{path} is a link to {os.readlink(path)}, which does not exist. Create that.")
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"{path} is a file, but the output needs a directory there. Choose another one.")
