"""Writing a tree of views as a recipe that gives the same samples, and the same checkpoints."""

import io
import json
import os
import warnings
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from guideloom._core import require
from guideloom.errors import RecipeError
from guideloom.storage import Selection, Storage, spec_of
from guideloom.storage.shards import Location, PathLike, describe_dtype
from guideloom.views._descriptions import hash_of
from guideloom.views._settings import Mark, is_unset, settings_of
from guideloom.views._stored import StorageView
from guideloom.views._value import brief, is_instance_of_a_dataclass
from guideloom.views._view import VIEWS_BY_TAG, View, WrapperView
from guideloom.views.recipes._file import VERSION, local_file
from guideloom.views.recipes._forms import MAX_LEVELS, keys_of
from guideloom.views.recipes._functions import import_path

_MAX_YAML_BYTES = 2**20  # What reading allows.


def save_recipe(view: View[Any], path: PathLike) -> None:
    """Write a view as a recipe, in JSON if the name ends in .json, and otherwise in YAML. It replaces any file there.

    Selections that are not saved yet go into a folder beside it, named as the file with ".selections" added. Functions
    must be importable. No credentials are written.
    """
    file = local_file(path)
    writer = _RecipeFileWriter(file)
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


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith("guideloom.")


class _RecipeFileWriter:
    """Turns views into plain values for one file. `unsaved` gathers the selections to save beside it, by folder."""

    def __init__(self, file: str) -> None:
        self._file = file
        self.unsaved: dict[str, Selection[Any]] = {}

    def view(self, view: Any) -> dict[str, Any]:
        kind = VIEWS_BY_TAG.get(view.recipe_tag or "") if isinstance(view, View) else None
        if kind is None or not (type(view) is kind or _is_ours(view)):
            raise RecipeError(f"{brief(view)} cannot go into a recipe, which holds only views of stored data.")
        below = self.view(view.view) if isinstance(view, WrapperView) else {}
        arguments = view._to_recipe(self)
        node = {}
        for key, setting in keys_of(kind).items():
            if setting is None:
                node[key] = True
            elif setting.name in arguments:
                node[key] = self._plain(arguments[setting.name])
            elif key == view.recipe_tag:
                node[key] = self._plain(setting.default)
        if isinstance(view, StorageView):
            return {**self._storage(view.storage), "view": view.recipe_tag, **node}
        if not isinstance(view, WrapperView):
            return node
        steps = [*below.get("then", ()), node]
        if len(steps) >= MAX_LEVELS:
            raise RecipeError(f"A recipe holds fewer than {MAX_LEVELS} steps on a view. Join maps into one.")
        return below | {"then": steps}

    def arguments(self, value: Any) -> dict[str, Any]:
        arguments = {}
        for setting in settings_of(type(value)):
            given = getattr(value, setting.name)
            if not setting.is_left_out(given) and not (is_unset(given) and setting.is_default(given)):
                arguments[setting.name] = import_path(given) if Mark.USERS_OWN in setting.marks else given
        return arguments

    def _plain(self, value: Any) -> Any:
        """Return a value as lists, dicts and scalars."""
        if isinstance(value, View):
            return self.view(value)
        if isinstance(value, Storage):
            return self._storage(value)
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if is_instance_of_a_dataclass(value):
            value = self.arguments(value)
        if isinstance(value, Mapping):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._plain, value))
        if not isinstance(value, bool | int | float | str | None):
            raise RecipeError(f"{brief(value)} cannot go into a recipe, which holds only numbers, text and lists.")
        return value

    def _storage(self, storage: Storage[Any, Any]) -> dict[str, Any]:
        spec = spec_of(storage)
        if not _is_ours(spec.format) or type(spec.format).__name__ == "DocumentPickleFormat":
            raise RecipeError(f"{spec.as_call()} has a format that runs code of your own, which a recipe cannot name.")
        if spec.backend is not None or not spec.check:
            message = f"A recipe holds no read_interface or check, so {spec.as_call()} gets the defaults."
            warnings.warn(message, stacklevel=1)
        columns = {"columns_dir": self._path(spec.columns_dir)} if spec.columns_dir else {}
        if spec.chosen is None:
            dtype = None if spec.dtype is None else json.loads(msgspec.json.encode(describe_dtype(spec.dtype)))
            options = {name: value for name, value in {"layout": spec.layout, "dtype": dtype}.items() if value}
            return {"path": self._path(spec.location), **options, **columns}
        if isinstance(spec.chosen.records, Location):
            return {"path": self._path(spec.chosen.records), **columns}
        # Copies of a dataset have one fingerprint, and may still have other columns.
        places = [self._path(spec.location), *columns.values()]
        folder = os.path.join(f"{self._file}.selections", hash_of(spec.chosen.facts.fingerprint, places))
        assert isinstance(storage, Selection)
        self.unsaved[folder] = storage
        return {"path": self._path(Location(folder)), **columns}

    def _path(self, location: Location) -> str:
        if location.is_url:
            return location.path
        folder = os.path.dirname(self._file)
        path = os.path.relpath(location.path, folder)
        if os.path.realpath(os.path.join(folder, path)) != os.path.realpath(location.path):
            return location.path  # The folder is behind a link, so where ".." leads depends on how it is reached.
        return os.path.join(os.curdir, path) if path.startswith("~") else path
