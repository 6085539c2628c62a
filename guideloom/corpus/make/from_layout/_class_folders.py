"""The layout with a folder for each class: which files are records, and which number each class gets."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from guideloom._ingest import HELD_OUT, TRAINING
from guideloom._ingest.files import MAX_MEDIA_BYTES, InputFile, Records, first_few, is_clutter, printable_name
from guideloom._io import Url
from guideloom.corpus.jobs import Advance
from guideloom.errors import DatasetNotFoundError, RecordError, SchemaError
from guideloom.storage.shards import INCOMPLETE, MANIFEST

# What Windows, WSL and Synology put beside media, beyond the clutter that every reader leaves out.
_BESIDE_MEDIA = re.compile(r"[/\\](thumbs\.db$|desktop\.ini$|@eaDir[/\\])|:Zone\.Identifier$", re.IGNORECASE)
_DESCRIPTION = re.compile(r"metadata\.(jsonl?|csv|parquet)|(README|LICEN[CS]E)(\.(md|txt|rst))?", re.IGNORECASE)
_SUFFIXES = {
    "images": "avif bmp dcm exr gif heic heif jfif jp2 jpe jpeg jpg jxl pbm pgm png pnm ppm svg tga tif tiff webp",
    "sounds": "aac aif aiff amr au caf flac m4a mid midi mp3 oga ogg opus sph wav wma",
    "videos": "3gp avi flv m4v mkv mov mp4 mpeg mpg ogv webm wmv",
    "notes": "csv htm html json jsonl lab log md srt textgrid tsv txt vtt xml yaml yml",
}
_KINDS = {f".{suffix}": kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_OTHER = "other files"
_NO_CLASS = {"images", "imgs", "audio", "videos", "files", "data"}  # Folders for files whose labels are in a list.


def class_files(path: str, found: Sequence[InputFile], output: str) -> tuple[str, list[InputFile], list[str]]:
    """Return the folder that holds the classes, the files that are records, and the classes in their labels' order."""
    found = [file for file in found if not file.is_marker and not _BESIDE_MEDIA.search(file.name)]
    root = _root(path, found[0]) if found else ""
    shown = Url(path).path
    # A glob that ends in a suffix says exactly which files are meant.
    names_its_suffix = not os.path.lexists(path) and bool(re.search(r"[*?\]}].*\.[^/.*]+$", path))
    if not names_its_suffix:
        found = [file for file in found if not _DESCRIPTION.fullmatch(os.path.basename(file.name))]
    places = [_names_from_root(root, file) for file in found]
    files = [file for file, place in zip(found, places, strict=True) if len(place) > 1]
    if not files:
        raise DatasetNotFoundError(f"{shown} has no folders with files. Give the folder that holds the classes.")
    in_folders = [place for place in places if len(place) > 1]
    _refuse_splits(shown, {place[0] for place in in_folders})
    _refuse_classless(files, [file for file, place in zip(found, places, strict=True) if len(place) == 1])
    if not names_its_suffix:
        _refuse_nested(shown, in_folders)
        _refuse_strays(files)
    names = {place[0] for place in in_folders}
    if not found[0].url:  # A class without files keeps its number.
        names |= _local_classes(root, output)
    return root, files, _classes_as_in_training(root, names, found[0], output)


def labelled_record(root: str, labels: dict[str, int], file: InputFile, advance: Advance) -> Records:
    """Yield the one record of a file."""
    if not 0 < (file.size or 0) <= MAX_MEDIA_BYTES:
        yield 1, RecordError(f"it must have from 1 to {MAX_MEDIA_BYTES:,} bytes, not {file.size or 0:,}")
        return
    with file.open(seekable=False) as stream:
        data = file.read(stream, -1)
    advance(len(data))
    place = _names_from_root(root, file)
    yield 1, {"data": data, "label": labels[place[0]], "class": place[0], "id": "/".join(place)}


def _root(path: str, file: InputFile) -> str:
    """Return the folder that holds the classes: all of the path that comes before any glob or braces."""
    path = file.filesystem._strip_protocol(path) if file.url else os.path.expanduser(path.removeprefix("file://"))
    if file.url or not os.path.lexists(path):
        path = "/".join(takewhile(lambda name: not glob.has_magic(name) and "{" not in name, path.split("/")))
    return os.path.abspath(path)


def _names_from_root(root: str, file: InputFile) -> list[str]:
    """Return the names that lead from the root to a file."""
    path = os.path.abspath(file.path if file.url else file.address)
    return printable_name(path[len(root) :]).strip(os.sep).split(os.sep)


def _suffix(file: InputFile) -> str:
    suffix = os.path.splitext(file.name)[1].lower()
    return "" if suffix[1:].isdigit() else suffix


def _refuse_splits(path: str, names: set[str]) -> None:
    """Given the folder above the right one, each split would pass for a class."""
    if len(names) <= 4 and any(map(TRAINING.fullmatch, names)) and any(map(HELD_OUT.fullmatch, names)):
        shown = first_few(sorted(names))
        raise SchemaError(f"The folders in {path} seem to be splits, not classes: {shown}. Convert each by itself.")


def _refuse_nested(path: str, places: list[list[str]]) -> None:
    """Refuse folders that hold only folders, if the inner folders seem to be the classes."""
    if any(len(place) == 2 for place in places):
        return
    inner: dict[str, set[str]] = defaultdict(set)
    for outer, name, *_ in places:
        inner[outer].add(name)
    has_a_split = len(inner) <= 4 and any(map(TRAINING.search, inner))
    if len(inner) == 1 or has_a_split or len(set.intersection(*inner.values())) > 1:
        outer, name, *_, last = places[0]
        raise SchemaError(
            f"The folders in {path} hold only more folders, such as {outer}/{name}, and those seem to be the classes. "
            f"Give the folder that holds them. If the classes are {first_few(sorted(inner))}, name the files with a "
            f"glob that ends in their suffix, such as '*/**/*{os.path.splitext(last)[1]}'."
        )


def _refuse_classless(files: list[InputFile], beside: list[InputFile]) -> None:
    """Refuse what lies beside the classes' folders and looks like their files. Lists of labels and the like do not."""
    suffixes = set(map(_suffix, files)) if beside else set()
    kinds = {_KINDS.get(suffix) for suffix in suffixes} - {None, "notes"}
    if lost := [file.name for file in beside if _suffix(file) in suffixes or _KINDS.get(_suffix(file)) in kinds]:
        raise SchemaError(
            f"{first_few(lost)} lies in no class's folder. Move it into one, or leave it out with a glob, such as "
            "'train/*/*'."
        )


def _refuse_strays(files: list[InputFile]) -> None:
    """Refuse files of several kinds, such as transcripts beside sounds, since each file becomes a labelled record."""
    by_kind: dict[str, list[InputFile]] = defaultdict(list)
    for file in files:
        if suffix := _suffix(file):
            by_kind[_KINDS.get(suffix, _OTHER)].append(file)
    if len(by_kind) > 1:
        main = max(sorted(by_kind), key=lambda kind: (kind != "notes", len(by_kind[kind])))
        strays = [file.name for kind, some in by_kind.items() if kind != main for file in some]
        suffixes = sorted({os.path.splitext(file.name)[1][1:] for file in by_kind[main]})
        pattern = suffixes[0] if len(suffixes) == 1 else f"{{{','.join(suffixes[:10])}}}"
        raise SchemaError(
            f"Beside {main}, the classes' folders hold {first_few(strays)}, and each file would become a labelled "
            f"record. Name the files that are records with a glob that ends in their suffix, such as "
            f"'train/**/*.{pattern}'."
        )


def _local_classes(root: str, output: str) -> set[str]:
    """List the folders in a folder, apart from the system's folders and GuideLoom datasets."""
    names = set()
    for entry in os.scandir(root):
        is_output = f"{os.path.realpath(output)}{os.sep}".startswith(os.path.realpath(entry) + os.sep)
        is_dataset = any(os.path.exists(os.path.join(entry, name)) for name in (MANIFEST, INCOMPLETE))
        if entry.is_dir() and not (is_output or is_dataset or _is_system_file(f"/{entry.name}/")):
            names.add(printable_name(entry.name))
    return names


def _is_system_file(path: str) -> bool:
    return is_clutter(path) or bool(_BESIDE_MEDIA.search(path))


def _classes_as_in_training(root: str, names: set[str], file: InputFile, output: str) -> list[str]:
    """Give held-out data the classes of the training folder beside it, so that a label means the same in both."""
    if not HELD_OUT.search(os.path.basename(root)):
        return sorted(names)
    for training in _training_folders(root, file):
        classes = _remote_classes(training, file) if file.url else _local_classes(training, output)
        if names.isdisjoint(classes):  # As in few-shot learning, where no label is shared.
            if classes and names <= _NO_CLASS:
                raise SchemaError(
                    f"{os.path.basename(root)} has none of the classes of {os.path.basename(training)} beside it, only "
                    f"{first_few(sorted(names))}. Sort its files into folders by class, or use corpus.write."
                )
            continue
        if unknown := names - classes:
            raise SchemaError(
                f"{os.path.basename(root)} has the classes {first_few(sorted(unknown))}, which "
                f"{os.path.basename(training)} beside it lacks, so their labels would disagree. Correct the names, or "
                "give the training data a folder for every class, even an empty one, and convert both."
            )
        return sorted(classes)
    return sorted(names)


def _training_folders(root: str, file: InputFile) -> list[str]:
    """List the training folders beside a held-out one. Its namesake, as "train2017" is of "val2017", comes first."""
    parent, own = os.path.split(root)
    siblings = []
    with suppress(PermissionError):
        if file.url:
            parent = _in_store(parent, file)
            entries = file.filesystem.ls(parent, detail=True) if parent else []
            siblings = [os.path.basename(each["name"].rstrip("/")) for each in entries if each["type"] == "directory"]
        else:
            siblings = [entry.name for entry in os.scandir(parent) if entry.is_dir()]
    names = sorted(name for name in siblings if TRAINING.search(name) and name != own)
    names.sort(key=lambda name: TRAINING.sub("", name).lower() != HELD_OUT.sub("", own).lower())
    return [os.path.join(parent, name) for name in names]


def _in_store(folder: str, file: InputFile) -> str:
    """Spell a folder above a file as its store does. `_root` has made it absolute, as if it were on this machine."""
    below = os.path.abspath(file.path)[len(folder.rstrip(os.sep)) :]
    return file.path[: -len(below)]


def _remote_classes(folder: str, file: InputFile) -> set[str]:
    """List the folders that hold files, since a store has no empty folders."""
    paths = [path[len(folder) :] for path in file.filesystem.find(folder)]
    return {
        path.split("/")[1] for path in paths if path.count("/") > 1 and path[-1] != "/" and not _is_system_file(path)
    }
