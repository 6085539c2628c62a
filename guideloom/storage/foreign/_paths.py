"""From what the user typed (a directory, a file, a prefix or a glob) to the data files, in order.

The order of the files decides which sample has which number, so it must never change.
"""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

from guideloom.storage.foreign._probe import Probe
from guideloom.storage.foreign.layouts import LAYOUTS
from guideloom.storage.shards import Location

_GLOB = re.compile(r"[*?[]")
_MAX_DEPTH = 32


class FileNaming:
    """What the names of files say, by the suffixes and sidecars of all layouts."""

    def __init__(self) -> None:
        self.data_suffixes = tuple(dict.fromkeys(layout.suffix for layout in LAYOUTS if layout.suffix))
        self.sidecars = {sidecar: layout.suffix for layout in LAYOUTS for sidecar in layout.sidecars}
        # Such as ".idx". A prefix is also tried with these, so that a data file that is lost gets reported.
        self.own_suffixes = [sidecar for sidecar, suffix in self.sidecars.items() if not sidecar.startswith(suffix)]
        self.ignored = re.compile(f"({'|'.join(layout.ignored for layout in LAYOUTS if layout.ignored)})$")

    def data_file(self, path: str) -> str:
        """Return the data file that a sidecar belongs to. Any other path is returned as it is."""
        for sidecar, suffix in self.sidecars.items():
            if path.endswith(sidecar):
                return path.removesuffix(sidecar) + suffix
        return path

    def data_files(self, paths: Iterable[str], suffixes: tuple[str, ...]) -> list[str]:
        """Pick and order the data files. A sidecar stands for its data file, so that a lost data file gets reported."""
        data = {self.data_file(path) for path in paths if not self.ignored.search(path)}
        return sorted((path for path in data if path.lower().endswith(suffixes)), key=_by_number)

    def sidecars_of(self, path: str) -> list[str]:
        """Return the paths of all sidecars that a data file may have."""
        return [
            path.removesuffix(suffix) + sidecar for sidecar, suffix in self.sidecars.items() if path.endswith(suffix)
        ]

    def is_file(self, name: str) -> bool:
        """Say whether a name is known to be that of a file, and not of a folder."""
        return name.endswith((*self.data_suffixes, *self.sidecars)) or bool(self.ignored.search(name))


def _by_number(path: str) -> tuple[list[int | str], str]:
    """Sort part-2 before part-10."""
    parts = re.split(r"([0-9]+)", path.replace(os.sep, "/"))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path


def visible(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith(".")]


def named_files(location: Location, probe: Probe, suffixes: tuple[str, ...], *, may_be_file: bool) -> list[str]:
    """Return the data files that a path names: as a file, or else as a prefix, or else as a glob."""
    naming = FileNaming()
    parent, name = location.split()
    path = parent.directory().file(name)
    if may_be_file and probe.exist([path])[0]:
        return [naming.data_file(path)]
    tried = [path + suffix for suffix in (*naming.own_suffixes, *naming.data_suffixes)]
    if paths := naming.data_files(compress(tried, probe.exist(tried)), suffixes):
        return paths
    matches = glob_matches(location, probe)
    for suffix in naming.own_suffixes:  # The glob may be that of a prefix.
        matches = matches or glob_matches(parent.child(name + suffix), probe)
    return naming.data_files(matches, suffixes) or naming.data_files(matches, ("",))


def glob_matches(location: Location, probe: Probe) -> list[str]:
    """Return the paths that a glob matches, or none if the location is no glob."""
    pattern: list[str] = []
    while _GLOB.search(location.path) and probe.entries(location) is None:  # A folder's own name may have brackets.
        parent, name = location.split()
        if not name:
            break
        location = parent
        pattern.insert(0, name)
    return list(_glob(location, probe, pattern, FileNaming())) if pattern else []


def _glob(folder: Location, probe: Probe, pattern: Sequence[str], naming: FileNaming, depth: int = 0) -> Iterator[str]:
    """Yield what matches a pattern below a folder. The pattern has one step for each name of a path."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"{folder.path} lies more than {_MAX_DEPTH} folders deep. Is there a loop of links?")
    names = probe.entries(folder, must_list=True) or []
    step, *rest = pattern
    matches = [step] if step in names else [name for name in visible(names) if fnmatch.fnmatchcase(name, step)]
    if step == "**":
        yield from _glob(folder, probe, rest or ["*"], naming, depth)
    elif not rest:
        yield from map(folder.directory().file, matches)
        return
    for name in matches:
        if not naming.is_file(name):  # Trying to list every file would be slow.
            yield from _glob(folder.child(name), probe, pattern if step == "**" else rest, naming, depth + 1)
