"""The argument `inputs`: telling paths from other items, listing the files, and noticing if the files change."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from guideloom._ingest.files import InputFile, find_files
from guideloom.corpus.make.common._options import BuildOptions
from guideloom.errors import UnfinishedError


class InputListing(NamedTuple):
    """The paths that a user gave, and the files that they named when the build began."""

    paths: Sequence[Any]
    files: list[InputFile]


def paths_or_items(
    inputs: Any, check_first_item: Callable[[Any], None] | None = None
) -> tuple[list[Any], Iterable[Any] | None]:
    """Return `(paths, None)` if the inputs name files, and `([], items)` if they are the items themselves."""
    if isinstance(inputs, str | os.PathLike):
        return [inputs], None
    is_data_frame = hasattr(inputs, "iloc") and inputs.ndim > 1
    if isinstance(inputs, Mapping | bytes) or is_data_frame:
        raise TypeError(f"Iterating over a {type(inputs).__name__} gives no records. Pass paths, or its rows as dicts.")
    rest = iter(inputs)
    first = list(islice(rest, 1))
    items = chain(first, rest)
    is_collection = isinstance(inputs, list | tuple | set)
    if is_collection and not first:
        raise ValueError("inputs is empty. Name at least one file.")
    path_types = (str | os.PathLike) if is_collection else os.PathLike
    if first and isinstance(first[0], path_types):
        if isinstance(inputs, list | tuple):
            return list(inputs), None
        return sorted(items, key=os.fspath), None  # A set has no order, and that of Path.glob differs between disks.
    if first and check_first_item:
        check_first_item(first[0])
    return [], items


def list_inputs(paths: Sequence[Any], options: BuildOptions) -> InputListing:
    return InputListing(paths, find_files(paths, options.output.path, options.storage_options))


def refuse_changed_inputs(listing: InputListing, options: BuildOptions) -> None:
    """Raise if a file has come, gone or changed since it was listed."""
    changed = _versions(listing) ^ _versions(list_inputs(listing.paths, options))
    if changed:
        raise UnfinishedError(f"{min(name for name, *_ in changed)} changed during the build. Run the build again.")


def _versions(listing: InputListing) -> set[tuple[Any, ...]]:
    return {(file.name, file.size, file.version) for file in listing.files}
