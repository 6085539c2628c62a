"""From what the user typed (a directory, a file, a prefix or a glob) to a layout and its data files, in order.

The order of the files decides which sample has which number, so it must never change.
"""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from itertools import compress, count
from typing import NamedTuple

from guideloom._core import common_folder
from guideloom._io import DeniedError
from guideloom.errors import DatasetNotFoundError, SchemaError
from guideloom.storage.foreign import _guideloom1, _headers, _litdata, _npy, _raw
from guideloom.storage.foreign._probe import Probe
from guideloom.storage.shards import INCOMPLETE, SHARD_FILE, Location

_MDS_INDEX = "index.json"
_DATA = (".bin", ".ds", ".npy")
_SUFFIXES = dict.fromkeys(["megatron", "llm.c", "litdata", "litgpt"], ".bin")
_SUFFIXES |= {"datatrove": ".ds", "npy": ".npy", "dolma": ".npy"}
_SIDECARS = {".idx": ".bin", ".ds.index": ".ds", ".ds.loss": ".ds"}
_IGNORED = re.compile(r"(\.ds\.metadata|\.csv\.gz|(_indexmap_\w+|-(document|sample|shuffle)_index)\.npy)$")
_PURPOSES = {"val", "valid", "validation", "test", "dev", "eval", "mask"}
_GLOB = re.compile(r"[*?[]")
_MAX_DEPTH = 32
TAR_SUFFIX = r"\.(tar(\.(gz|zst|bz2|xz))?|tgz)"
_OF_RECORDS = {  # Layouts that are only converted, and the names that show them.
    "webdataset": re.compile(f".*{TAR_SUFFIX}", re.IGNORECASE),
    "arrow": re.compile(r".*\.(arrow|feather)|dataset_dict\.json", re.IGNORECASE),
}


class Found(NamedTuple):
    layout: str
    paths: list[str]
    is_taken_as_raw: bool = False  # Whether the user has said that the files hold bare tokens.


def find(location: Location, probe: Probe, layout: str | None, *, thorough: bool) -> Found | None:
    """Return None if nothing there is another tool's. With `thorough`, Dolma's sidecars are read, however large."""
    directory, names = location.directory(probe.backend), _names(location, probe)
    if layout is None and any(name == INCOMPLETE or SHARD_FILE.fullmatch(name) for name in names or ()):
        return None
    if layout in (None, "guideloom1") and (paths := guideloom1_files(location, probe, names)):
        return Found("guideloom1", paths)
    if layout in (None, "mds") and _is_mds(probe, directory.file(_MDS_INDEX), names or ()):
        return Found("mds", [directory.file(_MDS_INDEX)])
    if layout in ("guideloom1", "mds"):
        return None
    suffixes = _SUFFIXES.get(layout or "", _DATA)
    if paths := _data_files([directory.file(name) for name in _visible(names or ())], suffixes):
        _refuse_mixed_purposes(location.path, paths)
    else:
        paths = _named(location, probe, suffixes, may_be_file=names is None)
        if not location.path.endswith("*"):
            _refuse_held_out(location.path, paths)
    if old := [path for path in paths if _guideloom1.FILE.fullmatch(os.path.basename(path))]:
        raise SchemaError(f"{old[0]} is part of a GuideLoom 1.x dataset. Give its directory, and leave layout out.")
    return Found(layout or _recognise(probe, paths, thorough), paths, layout == "raw") if paths else None


def records_at(location: Location, probe: Probe) -> str | None:
    """Name the layout of tars or Arrow files, by their names. Whatever might be a dataset of tokens comes first."""
    names = _names(location, probe)
    if names is None:
        name = location.split()[1]
        is_open_ended = name.endswith("*") and not location.is_web
        names = list(map(os.path.basename, _matches(location, probe))) if is_open_ended else [name]
    else:
        names = _visible(names)
    if any(name.endswith(_DATA) or name in (INCOMPLETE, _MDS_INDEX) or SHARD_FILE.fullmatch(name) for name in names):
        return None
    return next((layout for layout, shows in _OF_RECORDS.items() if any(map(shows.fullmatch, names))), None)


def guideloom1_files(location: Location, probe: Probe, names: Sequence[str] | None = None) -> list[str]:
    """Return all files of a 1.x dataset. Where nothing can be listed, as over HTTP, their numbers are tried."""
    directory, names = location.directory(probe.backend), _names(location, probe) if names is None else names
    if names is not None:
        return sorted(map(directory.file, filter(_guideloom1.FILE.fullmatch, names)))
    suffixes = (_guideloom1.ROWS, _guideloom1.PAYLOADS, _guideloom1.INDEX)
    if not any(probe.exist([directory.file(f"0000000.{suffix}") for suffix in suffixes])):
        return []
    paths: list[str] = []
    for first in count(0, 32):
        tried = [directory.file(f"{shard:07d}.{suffix}") for shard in range(first, first + 32) for suffix in suffixes]
        if not any(found := probe.exist(tried)):
            break
        paths += compress(tried, found)
    return paths


def _names(location: Location, probe: Probe, *, must_list: bool = False) -> list[str] | None:
    directory = location.directory(probe.backend)
    try:
        names = directory.names()
    except DatasetNotFoundError:
        return None
    except DeniedError as error:  # A file that is named in full needs no listing.
        if must_list:
            raise
        probe.denial = error
        return None
    probe.note_listing(map(directory.file, names))
    return names


def _visible(names: Sequence[str]) -> list[str]:
    return [name for name in names if not name.startswith(".")]


def _is_mds(probe: Probe, index: str, names: Sequence[str]) -> bool:
    if any(re.match(r"shard\.[0-9]+\.mds", name) for name in names):
        return True
    return probe.exist([index])[0] and b'"shards"' in probe.heads([index])[0]


def _data_files(paths: Sequence[str], suffixes: str | tuple[str, ...]) -> list[str]:
    """A sidecar stands for its data file, so that one that is lost gets reported."""
    data = {_data_file(path) for path in paths if not _IGNORED.search(path)}
    return sorted((path for path in data if path.lower().endswith(suffixes)), key=_by_number)


def _data_file(path: str) -> str:
    return next((path.removesuffix(old) + new for old, new in _SIDECARS.items() if path.endswith(old)), path)


def _by_number(path: str) -> tuple[list[int | str], str]:
    """Sort part-2 before part-10."""
    parts = re.split(r"([0-9]+)", path.replace(os.sep, "/"))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path


def _refuse_mixed_purposes(folder: str, paths: Sequence[str]) -> None:
    """Tools put train.bin and val.bin into one directory, and nobody means to train on both."""
    words = {frozenset(_PURPOSES.intersection(re.split("[^a-z]", os.path.basename(p).lower()))): p for p in paths}
    if len(words) > 1:
        one, other, *_ = map(os.path.basename, words.values())
        raise SchemaError(
            f"{folder} holds both {one} and {other}, which seem to serve different purposes. "
            "Name the files that you mean with a glob, such as '*train*', or '*' for all of them."
        )


def _refuse_held_out(pattern: str, paths: Sequence[str]) -> None:
    """A glob such as '*.bin' takes val.bin along with train.bin. One that ends in '*' asks for all files."""
    shared = len(common_folder(paths))
    words = {path: set(re.split("[^a-z]", path[shared:].lower())) for path in paths}
    training = [path for path in paths if "train" in words[path]]
    others = [path for path in paths if "train" not in words[path] and _PURPOSES & words[path]]
    if training and others:
        raise SchemaError(
            f"{pattern} matches both {training[0]} and {others[0]}, which seem to serve different purposes. Name the "
            "files that you mean, as in '*train*', or end the glob with '*' for all of them."
        )


def _named(location: Location, probe: Probe, suffixes: str | tuple[str, ...], *, may_be_file: bool) -> list[str]:
    """Take the path as that of a file, then as a prefix, then as a glob."""
    parent, name = location.split()
    path = parent.directory().file(name)
    if may_be_file and probe.exist([path])[0]:
        return [_data_file(re.sub(r"(?<=\.ds)\.metadata$", "", path))]
    tried = [path + suffix for suffix in (".idx", *_DATA)]
    if paths := _data_files(list(compress(tried, probe.exist(tried))), suffixes):
        return paths
    matches = _matches(location, probe) or _matches(parent.child(f"{name}.idx"), probe)
    return _data_files(matches, suffixes) or _data_files(matches, "")


def _matches(location: Location, probe: Probe) -> list[str]:
    """Return the paths that a glob names, or none if the location is no glob."""
    pattern: list[str] = []
    while _GLOB.search(location.path) and _names(location, probe) is None and (step := location.split())[1]:
        location = step[0]
        pattern.insert(0, step[1])
    return list(_glob(location, probe, pattern)) if pattern else []


def _glob(folder: Location, probe: Probe, pattern: Sequence[str], depth: int = 0) -> Iterator[str]:
    if depth > _MAX_DEPTH:
        raise ValueError(f"{folder.path} lies more than {_MAX_DEPTH} folders deep. Is there a loop of links?")
    names, (step, *rest) = _names(folder, probe, must_list=True) or [], pattern
    matches = [step] if step in names else [name for name in _visible(names) if fnmatch.fnmatchcase(name, step)]
    if step == "**":
        yield from _glob(folder, probe, rest or ["*"], depth)
    elif not rest:
        yield from map(folder.directory().file, matches)
        return
    for name in matches:
        if not (name.endswith((*_DATA, *_SIDECARS)) or _IGNORED.search(name)):  # Listing each would be slow.
            yield from _glob(folder.child(name), probe, pattern if step == "**" else rest, depth + 1)


def _recognise(probe: Probe, paths: Sequence[str], thorough: bool) -> str:
    indexed = probe.exist([f"{path.removesuffix('.bin')}.idx" for path in paths])
    layouts: dict[str, str] = {}
    for path, head, has_index in zip(paths, probe.heads(paths), indexed, strict=True):
        layouts.setdefault(_layout_of(probe, path, head, has_index), path)
    if len(layouts) > 1:
        (one, first), (other, second), *_ = layouts.items()
        raise SchemaError(
            f"{first} has the {one} layout, but {second} has the {other} layout. "
            "Name the files of one of them with a glob or with layout. If a header or an index was lost, copy it again."
        )
    if layouts.get("raw", "").endswith(".npy") and any(found := probe.exist(sidecars := _raw.dolma_sidecars(paths))):
        return "raw" if all(found) and not (thorough or _raw.is_quick(probe, sidecars)) else "dolma"
    return next(iter(layouts))


def _layout_of(probe: Probe, path: str, head: bytes, has_index: bool) -> str:
    if has_index and path.endswith(".bin"):
        return "megatron"
    if path.endswith(".ds"):
        if not head and not any(probe.exist([f"{path}.index", f"{path}.metadata"])):
            _raw.refuse_lookalike(path, head)
        return "datatrove"
    if head.startswith(_npy.MAGIC):
        return "npy"
    if _headers.is_llmc(head):
        return "llm.c"
    if head.startswith(_headers.LITGPT_MAGIC):
        return "litgpt"
    if _litdata.recognises(probe, path, head):
        return "litdata"
    if not path.lower().endswith(_DATA):
        raise DatasetNotFoundError(
            f"{path} is not a token file of a known layout. Give a dataset's directory, run `guideloom build` if it "
            "holds text or `guideloom convert` if it is a tar or Arrow, or pass layout='raw' and dtype if it holds "
            "bare tokens."
        )
    if head or not probe.exist(_raw.dolma_sidecars([path]))[0]:  # A sidecar says whether it should be empty.
        _raw.refuse_lookalike(path, head)
    return "raw"
