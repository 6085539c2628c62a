"""Checking the place that a build, a merge or a conversion is about to write to."""

from pathlib import Path

from guideloom.filesystem._location import Location


def refuse_file(folder: Location) -> None:
    """Raise if a file stands where this directory, or one above it, would have to be."""
    for path in () if folder.is_url else (Path(folder.path), *Path(folder.path).parents):
        if path.is_file():
            raise NotADirectoryError(f"{path} is a file, but the output needs a directory there. Choose another one.")
