"""Finding the files that paths, folders, globs and URLs stand for."""

import glob
import os
import re
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from guideloom._ingest.files._guess import CLUTTER, is_clutter, without_metadata_files
from guideloom._ingest.files._input_file import InputFile, errors_explained, printable_name
from guideloom._ingest.files._saved_datasets import without_saved_extras
from guideloom._io import Url, is_url, version_in

_TOKEN_FILE = re.compile(r"[0-9]{7}\.[0-9a-f]{16}\.rows")
_HERE = f".{os.sep}"


def find_files(inputs: Iterable[Any], output: str | None, storage_options: Mapping[str, Any]) -> list[InputFile]:
    """List the files in the order of the inputs, and by name within each input.

    Nothing within `output` is listed. If there is no `output`, an empty folder is no error.
    """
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
        for source in without_saved_extras(matches):
            if source.path.endswith(".rows") and _TOKEN_FILE.fullmatch(os.path.basename(source.path)):
                raise ValueError(
                    f"{source.name} belongs to a GuideLoom dataset, which is no text. Move that out of the inputs, or "
                    "name them with a glob."
                )
            found.setdefault((type(source.filesystem), source.path), source._replace(input_number=number))
    return list(found.values())


def _local(given: str, output: str, real_folder: Callable[[str], str]) -> list[InputFile]:
    """List the local files that a path, a folder or a glob stands for. `real_folder` resolves links, with a cache."""

    def in_real_folder(path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.join(real_folder(folder), name)

    def real(path: str) -> str:
        return real_folder(path) if os.path.islink(path) else os.path.normpath(in_real_folder(path))

    given = os.path.expanduser(given)
    output = real_folder(output)
    if real(given) == output:
        raise ValueError(f"{given} is both an input and the output. Build into a directory of its own.")
    matches = [given] if os.path.lexists(given) else sorted(glob.glob(given, recursive=True))
    names: list[str] = []
    for match in matches:
        is_output = match != given and f"{real(match)}{os.sep}".startswith(output + os.sep)
        if not is_output and not is_clutter(match, given):
            names += sorted(_walk(match, {output})) if os.path.isdir(match) else [match]
    sources = []
    here = os.getcwd()
    # There may be millions of files, so these prefixes are worked out once for each folder.
    prefixes = cache(lambda folder: (os.path.join(real_folder(folder), ""), os.path.join(here, folder, "")))
    for name in without_metadata_files(names):
        status = _status(name)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{name} is not a regular file. Save its content to one, or pass an iterable from Python.")
        shown = (name if name.isascii() else printable_name(name)).removeprefix(_HERE)
        last = name.rpartition(os.sep)[2].rpartition("/")[2]
        real_prefix, prefix = prefixes(name.removesuffix(last))
        # Two links to one file are two files, but two spellings of one name are one.
        path, address = real_prefix + last, prefix + last
        inode = (status.st_dev, status.st_ino) if status.st_ino else None
        sources.append(InputFile(shown, status.st_size, str(status.st_mtime_ns), path, address, inode=inode))
    return sources


def _status(name: str) -> os.stat_result:
    try:
        return os.stat(name)
    except FileNotFoundError:
        if not os.path.islink(name):
            raise
    raise FileNotFoundError(f"{name} is a link to {os.readlink(name)}, which is missing. Fetch that, or leave it out.")


def _walk(folder: str, seen: set[str]) -> list[str]:
    """List the files below a folder, apart from clutter. `seen` has the real paths of the folders to skip."""
    if (real := os.path.realpath(folder)) in seen:  # Links can form a loop.
        return []
    seen.add(real)
    files, folders = list[str](), list[str]()
    for entry in os.scandir(folder):
        if not CLUTTER.fullmatch(entry.name):
            (folders if entry.is_dir() else files).append(entry.path)
    return files + [path for inner in sorted(folders) for path in _walk(inner, seen)]


def _remote(given: str, output: str, options: Mapping[str, Any]) -> list[InputFile]:
    """List the files that a URL, or a glob in a URL, stands for."""
    import fsspec

    url = Url(given, options)
    if url.is_web:
        return _on_web(given, url)
    with errors_explained(url.path, url):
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
    output_folder = filesystem._strip_protocol(output).rstrip("/") + "/" if is_url(output) else "\0"
    folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
    return [
        InputFile(
            name=url.path if name == path else url.without_login(Url(filesystem.unstrip_protocol(name)).path),
            size=files[name].get("size"),
            version=version_in(files[name]) or "",
            path=name,
            address=given if name == path else filesystem.unstrip_protocol(name),
            filesystem=filesystem,
            url=url,
            is_marker=name.rstrip("/") in folders and not files[name].get("size"),
        )
        for name in without_metadata_files(list(files))
        if not name.startswith(output_folder)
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
