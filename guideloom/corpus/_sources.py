"""Other tools' datasets of any records. For each layout: which files belong to it, and how one of them is read."""

import glob
import mimetypes
import os
import re
import warnings
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from guideloom._inputs import (
    KEY,
    MAX_MEDIA_BYTES,
    InputFile,
    Records,
    arrow_records,
    class_names,
    first_few,
    is_clutter,
    printable,
    tar_samples,
)
from guideloom._layouts import TAR_SUFFIX
from guideloom.errors import DatasetNotFoundError, RecordError, SchemaError
from guideloom.io import Url

_TAR = re.compile(f"{TAR_SUFFIX}$", re.IGNORECASE)
_ARROW = re.compile(r"\.(arrow|feather)$", re.IGNORECASE)
_RANGE = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}")
_MAX_RANGE = 10**6
_HELD_OUT = {"val", "valid", "validation", "test", "dev", "eval"}
# What Windows, WSL and Synology put beside media, beyond the clutter that every reader leaves out.
_BESIDE_MEDIA = re.compile(r"[/\\](thumbs\.db$|desktop\.ini$|@eaDir[/\\])|:Zone\.Identifier$", re.IGNORECASE)

Find = Callable[[list[str]], list[InputFile]]


class Source(NamedTuple):
    files: list[InputFile]
    read: Callable[[InputFile, Callable[[int], None]], Records]
    id_field: str
    columns: list[str]  # The fields that say a record's class.
    classes: dict[str, list[str]]  # The names of the classes, for those fields that number them.


def _webdataset(path: str, find: Find, output: str) -> Source:
    files = _only(_TAR, "tar", path, find(_spelled_out(path)))
    with closing(tar_samples(files[0])) as samples:  # type: ignore[type-var]
        first: Any = next((sample for _, sample in samples if isinstance(sample, dict)), {})
    return Source(files, tar_samples, KEY, ["cls"] if "cls" in first else [], {})


def _spelled_out(path: str) -> list[str]:
    """Expand a range of numbers, as in "part-{000..127}.tar", which is how WebDataset's users name their shards."""
    if not (found := _RANGE.search(path)) or os.path.lexists(path):
        return [path]
    first, last = int(found[1]), int(found[2])
    if not 0 <= last - first < _MAX_RANGE:
        raise ValueError(f"{found[0]} must rise, and span at most {_MAX_RANGE:,} files.")
    return [path.replace(found[0], f"{number:0{len(found[1])}d}", 1) for number in range(first, last + 1)]


def _arrow(path: str, find: Find, output: str) -> Source:
    files = _only(_ARROW, "Arrow", path, find([path]))
    folders = sorted({os.path.dirname(file.name) for file in files})
    if len(folders) > 1 and not glob.has_magic(path):
        raise SchemaError(
            f"{Url(path).path} holds several datasets or splits: {first_few(folders)}. Convert each by itself, or name "
            "the files of all with a glob."
        )
    classes = class_names(files[0])
    return Source(files, partial(_rows_with_classes, classes), "id", list(classes), classes)


def _rows_with_classes(classes: dict[str, list[str]], file: InputFile, advance: Callable[[int], None]) -> Records:
    if class_names(file) != classes:
        raise SchemaError(f"{file.name} has other classes than the first file. Convert each dataset by itself.")
    return arrow_records(file, advance)


def _only(suffix: re.Pattern[str], kind: str, path: str, found: list[InputFile]) -> list[InputFile]:
    """Leave out the other files in a folder. Those that the user named are taken whatever they are called."""
    if glob.has_magic(path) or _RANGE.search(path) or len(found) == 1:
        return [file for file in found if not file.is_marker]
    if not (files := [file for file in found if suffix.search(file.name)]):
        raise DatasetNotFoundError(f"{Url(path).path} holds no {kind} files. Check the path and the layout.")
    _warn_of_left_out([file for file in found if not suffix.search(file.name)], f"no {kind} file")
    return files


def _warn_of_left_out(files: list[InputFile], what: str) -> None:
    if names := [file.name for file in files if not file.is_marker]:
        warnings.warn(f"What is {what} is left out: {first_few(names)}.", stacklevel=5)


def _folders(path: str, find: Find, output: str) -> Source:
    if Url(path).is_web:
        raise ValueError("A web server lists no folders. Download them first.")
    found = [file for file in find([path]) if not file.is_marker and not _BESIDE_MEDIA.search(file.name)]
    root = _root(path, found[0]) if found else ""
    places = [_place(root, file) for file in found]
    files = [file for file, place in zip(found, places, strict=True) if len(place) > 1]
    if not files:
        raise DatasetNotFoundError(
            f"{Url(path).path} has no folders with files. Give the folder that holds the classes."
        )
    names = {place[0] for place in places if len(place) > 1}
    _check_classes(Url(path).path, names, is_nested=all(len(place) != 2 for place in places))
    if not found[0].url:  # A class without files keeps its number, so that all splits have the same numbers.
        inside = os.path.realpath(output) + os.sep
        folders = _class_folders(root)
        names |= {printable(entry.name) for entry in folders if not inside.startswith(os.path.realpath(entry) + os.sep)}
        _warn_of_other_classes(root, names)
    _warn_of_left_out(
        [file for file, place in zip(found, places, strict=True) if len(place) < 2], "in no class's folder"
    )
    _warn_of_strays(files)
    labels = {name: label for label, name in enumerate(sorted(names))}
    return Source(files, partial(_labelled, root, labels), "id", ["label", "class"], {"label": list(labels)})


def _class_folders(root: str) -> list[os.DirEntry[str]]:
    return [entry for entry in os.scandir(root) if entry.is_dir() and not _is_a_systems(entry.name)]


def _is_a_systems(folder: str) -> bool:
    return is_clutter(folder) or bool(_BESIDE_MEDIA.search(f"/{folder}/"))


def _check_classes(path: str, names: set[str], *, is_nested: bool) -> None:
    """Given the folder above the right one, each split would pass for a class. `is_nested`: they hold only folders."""
    if len(names) > 4:
        return
    lower, shown = set(map(str.lower, names)), first_few(sorted(names))
    if {"train", "training"} & lower and _HELD_OUT & lower:
        raise SchemaError(f"The folders in {path} seem to be splits, not classes: {shown}. Convert each by itself.")
    if is_nested and (len(names) == 1 or any("train" in name for name in lower)):
        warnings.warn(
            f"The classes are the folders in {path}: {shown}. If the folders within those are meant, give the one that "
            "holds them.",
            stacklevel=5,
        )


def _warn_of_other_classes(root: str, names: set[str]) -> None:
    """Each split numbers its own classes, so one that lacks a class shifts the labels of all later ones."""
    training = os.path.join(os.path.dirname(root), "train")
    if os.path.basename(root).lower() not in _HELD_OUT or not os.path.isdir(training):
        return
    if differing := names ^ {printable(entry.name) for entry in _class_folders(training)}:
        warnings.warn(
            f"Only one of {root} and {training} has the classes {first_few(sorted(differing))}, so their labels may "
            "disagree. Give both a folder for every class, even an empty one.",
            stacklevel=5,
        )


def _root(path: str, file: InputFile) -> str:
    """Return the folder that holds the classes: all of the path that comes before any glob."""
    path = file.filesystem._strip_protocol(path) if file.url else os.path.expanduser(path.removeprefix("file://"))
    if file.url or not os.path.lexists(path):
        path = "/".join(takewhile(lambda name: not glob.has_magic(name), path.split("/")))
    return os.path.abspath(path)


def _place(root: str, file: InputFile) -> list[str]:
    """Return the names that lead from the root to a file."""
    return printable(os.path.abspath(file.path if file.url else file.address)[len(root) :]).strip(os.sep).split(os.sep)


def _warn_of_strays(files: list[InputFile]) -> None:
    """Warn of the notes and tables that lie among media, since each becomes a record."""
    kinds = [mimetypes.types_map.get(os.path.splitext(file.name)[1].lower(), "").partition("/")[0] for file in files]
    strays = [file.name for file, kind in zip(files, kinds, strict=True) if kind in ("text", "application")]
    if strays and {"image", "audio", "video"}.intersection(kinds):
        warnings.warn(
            f"The classes' folders hold more than media: {first_few(strays)}. If that is no training data, name the "
            "rest with a glob, such as 'train/*/*.jpg'.",
            stacklevel=5,
        )


def _labelled(root: str, labels: dict[str, int], file: InputFile, advance: Callable[[int], None]) -> Records:
    if not 0 < (file.size or 0) <= MAX_MEDIA_BYTES:
        yield 1, RecordError(f"it must have from 1 to {MAX_MEDIA_BYTES:,} bytes, not {file.size or 0:,}")
        return
    with file.open(seekable=False) as stream:
        data = file.read(stream, -1)
    advance(len(data))
    place = _place(root, file)
    yield 1, {"data": data, "label": labels[place[0]], "class": place[0], "id": "/".join(place)}


LAYOUTS: dict[str, Callable[[str, Find, str], Source]] = {
    "webdataset": _webdataset,
    "folders": _folders,
    "arrow": _arrow,
}
