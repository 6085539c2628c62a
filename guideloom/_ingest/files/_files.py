"""Finding the files that paths, folders, globs and URLs stand for, and opening them."""

import glob
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any, NamedTuple

import msgspec

from guideloom._ingest.files._guess import ARROW_CACHE, CLUTTER, is_clutter, without_metadata_files
from guideloom._ingest.files._text import COMPRESSED
from guideloom._io import Url, is_url, version_in
from guideloom.errors import GuideLoomError, ReadError, RecordError

_TOKEN_FILE = re.compile(r"[0-9]{7}\.[0-9a-f]{16}\.rows")
_HERE = f".{os.sep}"
_BLOCK = 8 * 2**20  # What one request to a store asks for.


class InputFile(NamedTuple):
    """One input file."""

    name: str  # As the user gave it, less any secret. This is what is stored and shown.
    size: int | None
    version: str  # Differs once the file has changed.
    path: str
    address: str  # By which a user's code can open it: its absolute path, with links as they are, or its URL.
    filesystem: Any = None  # fsspec's for a URL, but a `WebFile` for one on a web server.
    url: Url | None = None  # Knows the secrets that must stay out of messages.
    is_marker: bool = False  # An empty object for a folder. It stays an input, since the shards' cuts depend on it.
    inode: tuple[int, int] | None = None  # With its device. Links to one local file share it.
    input_number: int = 0  # Which of the user's paths, folders or globs led to it.

    def can_seek(self) -> bool:
        return self.url is None or not self.url.is_web or self.filesystem.has_ranges()

    def refuse_failed_download(self) -> None:
        """Compressed, Parquet and Arrow files have a header even if they hold nothing, so they are never empty."""
        has_header = COMPRESSED.search(self.name) or self.name.lower().endswith((".parquet", ".arrow", ".feather"))
        if self.size == 0 and has_header and not self.is_marker:
            raise RecordError(
                f"{self.name} has no bytes, so its download or copy failed. Fetch it again, or delete it."
            )

    def open(self, *, seekable: bool = True) -> Any:
        with _reaching(self.name, self.url):
            if self.url is None:
                return open(self.path, "rb", buffering=0)
            if self.url.is_web:
                return self.filesystem.open(in_ranges=seekable)
            return self.filesystem.open(self.path, "rb", block_size=_BLOCK)

    def read(self, stream: IO[bytes], size: int) -> bytes:
        with _reaching(self.name, self.url):
            return stream.read(size)


def find_files(inputs: Iterable[Any], output: str | None, storage_options: Mapping[str, Any]) -> list[InputFile]:
    """List the files in the order of the inputs, and by name within each. The output is never an input."""
    found: dict[tuple[type, str], InputFile] = {}
    real_folder = cache(os.path.realpath)  # It asks the disk about every folder on the way.
    left_out = output or os.devnull
    for number, given in enumerate(map(os.fspath, inputs)):
        path = given.removeprefix("file://")
        matches = _remote(path, left_out, storage_options) if is_url(path) else _local(path, left_out, real_folder)
        if not matches and output is None:
            if os.path.isdir(path):  # What another tool leaves when it has nothing to write.
                continue
            raise FileNotFoundError(f"There is no file at {Url(given).path[:200]!r}. Check the path.")
        if not matches:
            raise FileNotFoundError(
                f"There is no input file at {Url(given).path[:200]!r}. Check the path, and that it is outside the "
                "output. (From Python, a list of strings names files. For a list of texts, pass iter(texts).)"
            )
        for source in _without_saved_extras(matches):
            if source.path.endswith(".rows") and _TOKEN_FILE.fullmatch(os.path.basename(source.path)):
                raise ValueError(
                    f"{source.name} belongs to a GuideLoom dataset, which is no text. Move that out of the inputs, or "
                    "name them with a glob."
                )
            found.setdefault((type(source.filesystem), source.path), source._replace(input_number=number))
    return list(found.values())


def _without_saved_extras(files: list[InputFile]) -> list[InputFile]:
    """Of a folder that `datasets` saved, take what its state.json lists: its caches are Arrow files too."""
    if len(files) == 1 or not any(file.name.endswith(".arrow") for file in files):
        return files
    by_folder: dict[str, dict[str, InputFile]] = defaultdict(dict)
    for file in files:
        folder, name = os.path.split(file.name)
        if name != "dataset_dict.json":
            by_folder[folder][name] = file
    wanted = {folder: _saved_data(by_name) for folder, by_name in by_folder.items()}
    chosen = []
    for file in files:
        folder, name = os.path.split(file.name)
        chosen += wanted.get(folder, {}).get(name, [])
    return chosen


def _saved_data(by_name: dict[str, InputFile]) -> dict[str, list[InputFile]]:
    """Say which files are read in the place of each file of one folder."""
    state = by_name.get("state.json")
    if state and (listed := _listed_in(state)):
        for name in listed:
            if name not in by_name:
                path = os.path.join(os.path.dirname(state.name), name)
                raise FileNotFoundError(f"{path[:500]!r} is missing, but {state.name} lists it. Copy it again.")
        return {"state.json": [by_name[name] for name in listed]}
    data = [name for name in by_name if name.endswith(".arrow") and not ARROW_CACHE.fullmatch(name)]
    if not data:  # The user asked for the caches themselves.
        return {name: [file] for name, file in by_name.items()}
    extras = set(filter(ARROW_CACHE.fullmatch, by_name))
    state = _beside(by_name[data[0]], "state.json")  # A glob of Arrow files does not match it.
    if state and (listed := _listed_in(state)) and not set(listed).isdisjoint(data):
        extras.update(set(data).difference(listed))  # An earlier save with more shards leaves its files behind.
    return {name: [file] for name, file in by_name.items() if name not in extras}


def _beside(file: InputFile, name: str) -> InputFile | None:
    """Return the file of this name in the same folder, if there is one."""
    own = os.path.basename(file.path)
    path = file.path.removesuffix(own) + name
    with _reaching(file.name, file.url):
        exists = file.filesystem.isfile(path) if file.url else os.path.isfile(path)
    return file._replace(name=file.name.removesuffix(own) + name, path=path) if exists else None


def _listed_in(state: InputFile) -> list[str]:
    with state.open() as file, suppress(msgspec.DecodeError, LookupError, TypeError, RecursionError):
        return [str(each["filename"]) for each in msgspec.json.decode(state.read(file, _BLOCK))["_data_files"]]
    return []


@contextmanager
def _reaching(name: str, url: Url | None) -> Iterator[None]:
    try:
        yield
    except GuideLoomError:
        raise
    except Exception as error:  # Each file system has errors of its own.
        from guideloom._io.remote import explain

        reason = explain(error, url) if url else f"{type(error).__name__}: {error}"
        raise ReadError(f"{name} cannot be read: {reason}") from None


def _local(given: str, output: str, real_folder: Callable[[str], str]) -> list[InputFile]:
    def in_real_folder(path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.join(real_folder(folder), name)

    def real(path: str) -> str:
        return real_folder(path) if os.path.islink(path) else os.path.normpath(in_real_folder(path))

    given, output = os.path.expanduser(given), real_folder(output)
    if real(given) == output:
        raise ValueError(f"{given} is both an input and the output. Build into a directory of its own.")
    matches = [given] if os.path.lexists(given) else sorted(glob.glob(given, recursive=True))
    names: list[str] = []
    for match in matches:
        is_output = match != given and f"{real(match)}{os.sep}".startswith(output + os.sep)
        if not is_output and not is_clutter(match, given):
            names += sorted(_walk(match, {output})) if os.path.isdir(match) else [match]
    sources, here = [], os.getcwd()
    # There may be millions, so all that can be is worked out once for each folder.
    prefixes = cache(lambda folder: (os.path.join(real_folder(folder), ""), os.path.join(here, folder, "")))
    for name in without_metadata_files(names):
        status = _status(name)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{name} is not a regular file. Save its content to one, or pass an iterable from Python.")
        shown = (name if name.isascii() else printable(name)).removeprefix(_HERE)
        last = name.rpartition(os.sep)[2].rpartition("/")[2]
        real_prefix, prefix = prefixes(name.removesuffix(last))
        # Two links to one file are two files, but two spellings of one name are one.
        path, address = real_prefix + last, prefix + last
        inode = (status.st_dev, status.st_ino) if status.st_ino else None
        sources.append(InputFile(shown, status.st_size, str(status.st_mtime_ns), path, address, inode=inode))
    return sources


def printable(name: str) -> str:
    """Spell out the bytes of a name that are no UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _status(name: str) -> os.stat_result:
    try:
        return os.stat(name)
    except FileNotFoundError:
        if not os.path.islink(name):
            raise
    raise FileNotFoundError(f"{name} is a link to {os.readlink(name)}, which is missing. Fetch that, or leave it out.")


def _walk(folder: str, seen: set[str]) -> list[str]:
    if (real := os.path.realpath(folder)) in seen:  # Links can form a loop.
        return []
    seen.add(real)
    files, folders = list[str](), list[str]()
    for entry in os.scandir(folder):
        if not CLUTTER.fullmatch(entry.name):
            (folders if entry.is_dir() else files).append(entry.path)
    return files + [path for inner in sorted(folders) for path in _walk(inner, seen)]


def _remote(given: str, output: str, options: Mapping[str, Any]) -> list[InputFile]:
    import fsspec

    url = Url(given, options)
    if url.is_web:
        return _on_web(given, url)
    with _reaching(url.path, url):
        filesystem, path = fsspec.core.url_to_fs(given, **url.filesystem_options())
        filesystem.invalidate_cache()
        is_glob = glob.has_magic(path)
        matches = filesystem.glob(path, detail=True) if is_glob else _entry(filesystem, path)
        files = {}
        for match, info in sorted(matches.items()):
            if is_glob and is_clutter(match, path):
                continue
            inside = _inside(filesystem, match, info)
            if not inside and info["type"] != "directory":
                files[match] = info
            wanted = (name for name in inside if not is_clutter(name[len(match) :]))
            files |= {name: inside[name] for name in sorted(wanted)}
        filesystem.invalidate_cache()  # Or opening each file would search through the listing of its whole folder.
    own = filesystem._strip_protocol(output).rstrip("/") + "/" if is_url(output) else "\0"
    folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
    return [
        InputFile(
            url.path if name == path else url.without_login(Url(filesystem.unstrip_protocol(name)).path),
            files[name].get("size"),
            version_in(files[name]) or "",
            name,
            given if name == path else filesystem.unstrip_protocol(name),
            filesystem,
            url,
            name.rstrip("/") in folders and not files[name].get("size"),
        )
        for name in without_metadata_files(list(files))
        if not name.startswith(own)
    ]


def _inside(filesystem: Any, path: str, info: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the files below a folder. In a bucket, an empty object may have a folder's name, and hide it."""
    if info["type"] == "directory":
        return dict(filesystem.find(path, detail=True))
    if info.get("size") == 0:
        with suppress(PermissionError):  # A file that is named in full needs no right to list.
            return {name: entry for name, entry in filesystem.find(path, detail=True).items() if name != path}
    return {}


def _on_web(given: str, url: Url) -> list[InputFile]:
    from guideloom._io.remote import WebFile

    try:
        file = WebFile(given, url)
    except FileNotFoundError:
        return []
    return [InputFile(url.path, file.info.size, file.info.version or "", given, given, file, url)]


def _entry(filesystem: Any, path: str) -> dict[str, Any]:
    """Describe the file or folder at a path, if there is one."""
    try:
        return {path: filesystem.info(path)}
    except FileNotFoundError:
        return {}
