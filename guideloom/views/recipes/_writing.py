"""Writing a tree of views as a recipe that gives the same samples, and the same checkpoints."""

import io
import json
import math
import os
import warnings
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from guideloom._core import require
from guideloom.errors import RecipeError
from guideloom.storage import Selection
from guideloom.storage.shards import Location, PathLike, describe_dtype
from guideloom.views._descriptions import hash_of
from guideloom.views._view import View, _MappedView
from guideloom.views.compose import ConcatDataset, Subset, _Shuffled
from guideloom.views.mix import MixedDataset, Stages
from guideloom.views.recipes._file import VERSION, local_file
from guideloom.views.recipes._reading import MAX_LEVELS, MIX_SETTINGS, VIEWS, import_function
from guideloom.views.tokens import Exclusion

_MAX_YAML_BYTES = 2**20  # What reading allows.


def save_recipe(view: View[Any], path: PathLike) -> None:
    """Write a view as a recipe, in JSON if the name ends in .json, and otherwise in YAML. It replaces any file there.

    Selections that are not saved yet go into a folder beside it, named as the file with ".selections" added. Functions
    must be importable. No credentials are written.
    """
    file = local_file(path)
    writer = _Writer(file)
    node = {"version": VERSION, **writer.view(view)}
    if file.lower().endswith(".json"):
        text = json.dumps(node, indent=2) + "\n"
    else:
        text = _yaml_text(node)
        if len(text) > _MAX_YAML_BYTES:
            raise RecipeError(f"The recipe has more than {_MAX_YAML_BYTES:,} bytes. Give it a name that ends in .json.")
    for folder, selection in writer.unsaved.items():
        selection.save(folder, overwrite=True)
    folder, name = os.path.split(file)
    Location(folder).directory().publish(name, text.encode(), replace=True)


def _yaml_text(node: dict[str, Any]) -> str:
    yaml, stream = require("ruamel.yaml", "text").YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False
    yaml.allow_unicode, yaml.default_flow_style, yaml.width = False, False, _MAX_YAML_BYTES
    yaml.dump(node, stream)
    return stream.getvalue()


class _Writer:
    def __init__(self, file: str) -> None:
        self._file = file
        self.unsaved: dict[str, Selection[Any]] = {}

    def view(self, view: Any) -> dict[str, Any]:
        if isinstance(view, _MappedView | Subset | _Shuffled):
            node = self.view(view.view)
            if len(node.get("then", ())) + 1 >= MAX_LEVELS:
                raise RecipeError(f"A recipe holds fewer than {MAX_LEVELS} steps on a view. Join maps into one.")
            return node | {"then": [*node.get("then", ()), _step(view)]}
        if isinstance(view, MixedDataset):
            return self._mix(view)
        if isinstance(view, ConcatDataset):
            return {"concat": list(map(self.view, view.views))}
        for kind, (make, settings) in VIEWS.items():
            if type(view) is make:
                given = {name: getattr(view, name) for name in settings if getattr(view, name) not in ({}, None)}
                if "columns" in given and view.storage._columns_dir:
                    given["columns_dir"] = self._path(view.storage._columns_dir)
                return {**self._storage(view.storage), "view": kind, **given}
        raise RecipeError(f"{view!r} cannot go into a recipe, which holds only views of stored data.")

    def _storage(self, storage: Any) -> dict[str, Any]:
        layout, dtype = storage._foreign or (None, None)
        options = {"layout": layout, "dtype": None if dtype is None else describe_dtype(np.dtype(dtype))}
        is_built_in = type(storage.storage_format).__module__.startswith("guideloom.")
        if not is_built_in or type(storage.storage_format).__name__ == "DocumentPickleFormat":
            raise RecipeError(f"{storage!r} has a format that runs code of your own, which a recipe cannot name.")
        if storage.read_interface is not None or not storage._check:
            warnings.warn(f"A recipe holds no read_interface or check, so {storage!r} gets the defaults.", stacklevel=1)
        if not isinstance(storage, Selection):
            return {
                "path": self._path(storage._location),
                **{name: value for name, value in json.loads(msgspec.json.encode(options)).items() if value},
            }
        if isinstance(storage._list, Location):
            return {"path": self._path(storage._list)}
        # Copies of a dataset have one fingerprint, and may still have other columns.
        places = [self._path(place) for place in (storage._location, storage._columns_dir) if place]
        folder = os.path.join(f"{self._file}.selections", hash_of(storage._facts.fingerprint, places))
        self.unsaved[folder] = storage
        return {"path": self._path(Location(folder))}

    def _path(self, location: Location) -> str:
        if location.is_url:
            return location.path
        path = os.path.relpath(location.path, os.path.dirname(self._file))
        return os.path.join(os.curdir, path) if path.startswith("~") else path

    def _mix(self, mix: MixedDataset[Any]) -> dict[str, Any]:
        first, *later = mix._eras
        settings = {name: getattr(mix, name) for name in MIX_SETTINGS} | {"num_samples": first.num_samples}
        if mix.shuffle is not None:
            settings["shuffle"] = {"block_size": mix.shuffle._block_size, "lanes": mix.shuffle._lanes}
        node = {
            **{name: value for name, value in settings.items() if value},
            "sources": {name: self.view(view) for name, view in mix.sources.items() if name in first.sources},
            "weights": _weights(list(first.sources), first.stages),
        }
        for era in later:
            change = {"at": era.start, **era.change}
            for key in {"add", "append"} & change.keys():
                change[key] = {name: self.view(view) for name, view in era.change[key].items()}
            if "weights" in change:
                change["weights"] = _weights(list(era.sources), era.change["weights"])
            if "exclude" in change:
                change["exclude"] = {
                    name: self._storage(records)
                    if isinstance(records, Selection)
                    else _numbers(era.sources[name].exclusions[-1])
                    for name, records in era.change["exclude"].items()
                }
            node.setdefault("amendments", []).append(change)
        return node


def _numbers(exclusion: Exclusion) -> dict[str, Any]:
    """The fingerprint keeps the numbers from meaning other records once the dataset is rebuilt."""
    node = {"fingerprint": exclusion.dataset, "records": exclusion.records.tolist()}
    return node | {"mask": True} if exclusion.is_mask else node


def _weights(names: list[str], stages: Stages) -> Any:
    """Write shares as whole numbers, which are exact."""
    written = []
    for at, shares in stages:
        common = math.lcm(*(share.denominator for share in shares))
        written.append([at, {name: int(share * common) for name, share in zip(names, shares, strict=True)}])
    return written if len(written) > 1 else written[0][1]


def _step(view: Any) -> dict[str, Any]:
    if isinstance(view, _Shuffled):
        return {"shuffled": view._seed}
    if isinstance(view, Subset):
        if isinstance(view.indices, np.ndarray):
            return {"subset": view.indices.tolist()}
        chosen = range(len(view.view))[view.indices] if isinstance(view.indices, slice) else view.indices
        return {
            "subset": {"start": chosen.start, "stop": None if chosen.stop < 0 else chosen.stop, "step": chosen.step}
        }
    step = (
        {"map": _import_path(view.function)}
        if view.seed is None
        else {"random_map": _import_path(view.function), "seed": view.seed}
    )
    return step if view.name is None else {**step, "name": view.name}


def _import_path(function: Any) -> str:
    module = getattr(function, "__module__", None)
    name = f"{module}:{getattr(function, '__qualname__', '')}"
    with suppress(ValueError):
        if module != "__main__" and import_function(name) is function:
            return name
    raise RecipeError(
        f"A recipe names a function by its import path, and {function!r} has none. Define it in a module."
    )
