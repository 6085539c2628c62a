"""`ForeignLayout`: everything that GuideLoom knows of one tool's files."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from guideloom.storage.foreign._probe import Probe
from guideloom.storage.shards.directory import Directory
from guideloom.storage.shards.read import ShardTable
from guideloom.storage.shards.write import ChunkSource

FileTest: TypeAlias = Callable[[Probe, str, bytes], bool]  # Takes a file's path, and its first `PAGE` bytes.

NOTHING_TO_CHECK = "has no header, index or checksum"  # The usual answer of `why_unverifiable`.


def _never(probe: Probe, path: str, head: bytes) -> bool:
    return False


class Converter(NamedTuple):
    """How `convert` reads files that cannot be read in place."""

    # Takes the path that the user gave, the probe, the files, and the user's `dtype` and `column`.
    open: Callable[[str, Probe, Sequence[str], np.dtype[Any] | None, str | None], AbstractContextManager[ChunkSource]]
    is_needed: Callable[[Sequence[str]], bool] = lambda paths: True  # Whether these files need the converter.
    takes_column: bool = False


@dataclass(frozen=True, eq=False)
class ForeignLayout:
    """One way to lay out token files. Most layouts need only `name`, `table`, `suffix` and `has_header`.

    With these, the files can be opened, verified and converted.
    """

    name: str  # What users give as `layout`. Recipes, selections and columns store it, so never change it.
    # Checks the data files and the user's dtype against each other, and describes each file as one shard.
    table: Callable[[Probe, Sequence[str], np.dtype[Any] | None], ShardTable]

    # Which files are data.
    suffix: str = ""  # That of the data files. Without one, the suffix of any layout will do.
    # The suffixes of the files beside a data file. Each takes the place of `suffix`, and belongs to one layout alone.
    sidecars: tuple[str, ...] = ()
    ignored: str = ""  # A regular expression for the ends of names that look like data or sidecars, and are not.
    # For a layout that is a whole directory: takes the entries (None if unlisted), and returns the files, if any.
    find_in_directory: Callable[[Probe, Directory, Sequence[str] | None], list[str]] | None = None

    # How a data file is recognised. Either test is enough.
    has_header: FileTest = _never  # Such a file is also never read as bare tokens, whatever layout the user names.
    header_name: str = "a header"  # As that error calls it.
    recognises: FileTest = _never  # For weaker signs, such as the file's name or its sidecars.

    # What else is checked.
    is_bare: bool = False  # Whether the files hold only tokens. They are then checked for text, and for a wrong sign.
    audit: Callable[[Probe, Sequence[str]], None] = lambda probe, paths: None  # What is too slow to check on opening.
    why_unverifiable: Callable[[Probe, Sequence[str]], str | None] = lambda probe, paths: None
    table_to_verify: Callable[[Probe, Sequence[str]], ShardTable] | None = None  # If `table` can need a dtype.

    converter: Converter | None = None
