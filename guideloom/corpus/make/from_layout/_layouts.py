"""The layouts of records that `convert` reads. For each: which files belong to it, and how a file is read."""

import glob
import os
import re
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from braceexpand import braceexpand

from guideloom._ingest.files import (
    KEY,
    InputFile,
    Records,
    arrow_records,
    class_names,
    first_few,
    needs_decoding,
    tar_samples,
)
from guideloom._io import Url
from guideloom.corpus.jobs import Advance
from guideloom.corpus.make.common import BuildOptions, InputListing, list_inputs
from guideloom.corpus.make.from_layout._class_folders import class_files, labelled_record
from guideloom.errors import DatasetNotFoundError, SchemaError
from guideloom.storage.foreign import TAR_SUFFIX

_TAR = re.compile(f"{TAR_SUFFIX}$", re.IGNORECASE)
_ARROW = re.compile(r"\.(arrow|feather)$", re.IGNORECASE)
# The indexes, statistics and notes that tools leave beside tars and Arrow files.
_BESIDE_DATA = re.compile(
    r"\.(idx|index|jsonl?|parquet|csv|tsv|txt|md|ya?ml|lock|log|md5|sha\d+|py|sh)$|(README|LICEN[CS]E|SUMS)$",
    re.IGNORECASE,
)
_MAX_PATHS = 10**6


class LayoutData(NamedTuple):
    """What a layout found at a path."""

    listing: InputListing
    files: list[InputFile]  # The listed files that hold records.
    read: Callable[[InputFile, Advance], Records]
    id_field: str
    class_fields: list[str]  # The fields that say a record's class. By default, they become columns.
    classes: dict[str, list[str]]  # The names of the classes, for each field that numbers them.
    version: str = ""  # Change it when the same files come to give other records, so that a rerun keeps no old shard.


def expand_braces(path: str) -> list[str]:
    """Expand braces, as in "{a,b}/part-{000..127}.tar", which is how WebDataset's users name their shards."""
    if os.path.lexists(path):
        return [path]
    try:
        paths = list(islice(braceexpand(path, escape=False), _MAX_PATHS + 1))
    except ValueError:  # A brace without its partner is part of a name.
        return [path]
    if len(paths) > _MAX_PATHS:
        raise ValueError(f"The braces in {Url(path).path} name more than {_MAX_PATHS:,} files. Convert them in parts.")
    return paths


def _is_pattern(path: str) -> bool:
    return glob.has_magic(path) or expand_braces(path) != [path]


def _webdataset(path: str, options: BuildOptions) -> LayoutData:
    listing = list_inputs(expand_braces(path), options)
    files = _data_files(_TAR, "tar", path, listing.files)
    with closing(tar_samples(files[0])) as samples:  # type: ignore[type-var]
        first: Any = next((sample for _, sample in samples if isinstance(sample, dict)), {})
    return LayoutData(listing, files, tar_samples, KEY, ["cls"] if "cls" in first else [], {})


def _arrow(path: str, options: BuildOptions) -> LayoutData:
    listing = list_inputs(expand_braces(path), options)
    files = _data_files(_ARROW, "Arrow", path, listing.files)
    folders = sorted({os.path.dirname(file.name) for file in files})
    if len(folders) > 1 and not _is_pattern(path):
        raise SchemaError(
            f"{Url(path).path} holds several datasets or splits: {first_few(folders)}. Convert each by itself, or name "
            "them in braces, as in '{a,b}'."
        )
    classes = class_names(files[0])
    version = "decoded" if needs_decoding(files[0]) else ""
    return LayoutData(listing, files, partial(_rows_with_classes, classes), "id", list(classes), classes, version)


def _rows_with_classes(classes: dict[str, list[str]], file: InputFile, advance: Advance) -> Records:
    if class_names(file) != classes:
        raise SchemaError(f"{file.name} has other classes than the first file. Convert each dataset by itself.")
    return arrow_records(file, advance)


def _data_files(suffix: re.Pattern[str], kind: str, path: str, found: list[InputFile]) -> list[InputFile]:
    """Leave out files that only describe the data. A file that the user named counts whatever its suffix."""
    found = [file for file in found if not file.is_marker]
    if len(found) == 1:
        return found
    files = [file for file in found if not _BESIDE_DATA.search(file.name)]
    others = [file.name for file in files if not suffix.search(file.name)]
    if files and _is_pattern(path):
        return files
    if len(others) == len(files):
        raise DatasetNotFoundError(f"{Url(path).path} holds no {kind} files. Check the path and the layout.")
    if others:
        raise SchemaError(
            f"Beside the {kind} files lies {first_few(others)}, which may hold records. Name the files that you mean "
            "with a glob."
        )
    return files


def _folders(path: str, options: BuildOptions) -> LayoutData:
    if Url(path).is_web:
        raise ValueError("A web server lists no folders. Download them first.")
    listing = list_inputs(expand_braces(path), options)
    root, files, classes = class_files(path, listing.files, options.output.path)
    labels = {name: label for label, name in enumerate(classes)}
    return LayoutData(
        listing, files, partial(labelled_record, root, labels), "id", ["label", "class"], {"label": classes}
    )


LAYOUT_READERS: dict[str, Callable[[str, BuildOptions], LayoutData]] = {
    "webdataset": _webdataset,
    "folders": _folders,
    "arrow": _arrow,
}
