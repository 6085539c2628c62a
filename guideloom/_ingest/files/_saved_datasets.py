"""Folders that the `datasets` library saved, of which only the files that `load_from_disk` would read are inputs."""

import os
from collections import defaultdict
from contextlib import suppress

import msgspec

from guideloom._ingest.files._guess import ARROW_CACHE
from guideloom._ingest.files._input_file import REQUEST_BYTES, InputFile, errors_explained


def without_saved_extras(files: list[InputFile]) -> list[InputFile]:
    """In each folder that `datasets` saved, keep only the files that state.json lists. Its caches are Arrow too."""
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
    """Map the name of each file of one folder to the files that are read in its place. Other files are left out."""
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
    own_name = os.path.basename(file.path)
    path = file.path.removesuffix(own_name) + name
    with errors_explained(file.name, file.url):
        exists = file.filesystem.isfile(path) if file.url else os.path.isfile(path)
    return file._replace(name=file.name.removesuffix(own_name) + name, path=path) if exists else None


def _listed_in(state: InputFile) -> list[str]:
    """Return the names of the data files that a state.json lists, or none if it is some other file."""
    with state.open() as file, suppress(msgspec.DecodeError, LookupError, TypeError, RecursionError):
        return [str(each["filename"]) for each in msgspec.json.decode(state.read(file, REQUEST_BYTES))["_data_files"]]
    return []
